package gputest

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"sync"
	"testing"

	"github.com/distattr/distattrd/gpu"
)

// TestDevice checks that dev keeps the contract of [gpu.Device], and that a
// manager works over it. It needs 256 MiB of the device, and leaves it open.
func TestDevice(t *testing.T, dev gpu.Device) {
	for _, c := range []struct {
		name string
		run  func(*fixture)
	}{
		{"Copies", (*fixture).copies}, {"Events", (*fixture).events}, {"Aliases", (*fixture).aliases},
		{"Sharing", (*fixture).sharing}, {"Mistakes", (*fixture).mistakes}, {"OutOfMemory", (*fixture).outOfMemory},
		{"Goroutines", (*fixture).goroutines}, {"Compaction", (*fixture).compaction},
		{"Rows", (*fixture).rows}, {"RowMistakes", (*fixture).rowMistakes}, {"Available", (*fixture).available},
	} {
		t.Run(c.name, func(t *testing.T) { c.run(newFixture(t, dev)) })
	}
}

type fixture struct {
	*testing.T
	dev     gpu.Device
	m       *gpu.Manager
	granule int64
}

func newFixture(t *testing.T, dev gpu.Device) *fixture {
	f := &fixture{T: t, dev: dev, granule: dev.Info().Granularity}
	var err error
	f.m, err = gpu.NewManager(dev, nil)
	f.ok(err)
	t.Cleanup(func() { f.ok(f.m.Close()) })
	return f
}

func (f *fixture) ok(errs ...error) {
	f.Helper()
	if err := errors.Join(errs...); err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) region(size int64) *gpu.Region {
	f.Helper()
	r, err := f.m.NewRegion(size)
	f.ok(err)
	return r
}

func (f *fixture) pinned(contents []byte) []byte {
	f.Helper()
	p, err := f.m.NewPinned(int64(len(contents)))
	f.ok(err)
	copy(p.Bytes(), contents)
	return p.Bytes()
}

func (f *fixture) stream() gpu.Stream {
	f.Helper()
	s, err := f.dev.NewStream()
	f.ok(err)
	f.Cleanup(func() { f.ok(s.Close()) })
	return s
}

func (f *fixture) holds(at gpu.Ptr, want []byte) {
	f.Helper()
	got := make([]byte, len(want))
	f.ok(f.m.Read(got, at))
	if !bytes.Equal(got, want) {
		f.Fatalf("the %d bytes at %#x are wrong", len(want), at)
	}
}

func pattern(seed byte, size int64) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // It never fails.
	return b
}

func (f *fixture) copies() {
	g := f.granule
	r, s, want := f.region(2*g), f.stream(), pattern(1, g-3)
	f.holds(r.Addr(), make([]byte, 2*g))
	up, down := f.pinned(want), f.pinned(make([]byte, g-3))
	f.ok(s.CopyToDevice(r.Addr()+1, up), s.Copy(r.Addr().Add(g), r.Addr()+1, g-3))
	f.ok(s.Zero(r.Addr().Add(g+5), 20_000), s.Zero(r.Addr().Add(g+30_000), 7), s.Zero(0, 0), s.CopyToDevice(0, nil))
	f.ok(s.CopyToHost(down, r.Addr().Add(g)), s.Synchronize())
	clear(want[5:][:20_000])
	clear(want[30_000:][:7])
	if !bytes.Equal(down, want) {
		f.Fatal("the bytes that came back are wrong")
	}
}

func (f *fixture) events() {
	r, want := f.region(f.granule), pattern(2, f.granule)
	producer, consumer, down := f.stream(), f.stream(), f.pinned(make([]byte, f.granule))
	f.ok(producer.CopyToDevice(r.Addr(), f.pinned(want)))
	written, err := producer.Record()
	f.ok(err, producer.Close())
	f.ok(consumer.After(written), consumer.CopyToHost(down, r.Addr()))
	read, err := consumer.Record()
	f.ok(err)
	for done := false; !done; runtime.Gosched() {
		done, err = read.Done()
		f.ok(err)
	}
	if !bytes.Equal(down, want) {
		f.Fatal("the consumer did not wait for the producer")
	}
	f.ok(written.Wait(), written.Close(), read.Close(), read.Close())
	f.refused(map[string]error{
		"closed event":         read.Wait(),
		"after a closed event": consumer.After(read),
		"closed stream":        producer.Synchronize(),
	})
}

// aliases maps one handle twice, side by side, and then moves it with no copy.
func (f *fixture) aliases() {
	g, want := f.granule, pattern(3, f.granule)
	at, err := f.dev.Reserve(3 * g)
	f.ok(err)
	h, err := f.dev.Create(g)
	f.ok(err)
	f.ok(f.dev.Map(at, g, h), f.dev.Map(at.Add(g), g, h), f.m.Write(at, want))
	f.holds(at, append(want[:g:g], want...))
	f.ok(f.dev.Unmap(at, g), f.dev.Unmap(at.Add(g), g), f.dev.Map(at.Add(2*g), g, h))
	f.holds(at.Add(2*g), want)
	f.ok(f.dev.Unmap(at.Add(2*g), g), f.dev.Release(h), f.dev.Unreserve(at, 3*g))
}

func (f *fixture) sharing() {
	owner, want := f.region(f.granule+1), pattern(4, f.granule+1)
	share, err := owner.Export()
	f.ok(err)
	imported, err := f.m.Import(share.Pieces)
	f.ok(err)
	f.ok(f.m.Write(owner.Addr(), want), share.Close(), owner.Close())
	f.holds(imported.Addr(), append(want, make([]byte, f.granule-1)...))
}

func (f *fixture) refused(cases map[string]error) {
	f.Helper()
	for name, err := range cases {
		if !errors.Is(err, gpu.ErrInvalid) {
			f.Errorf("%s: got %v, want an invalid argument", name, err)
		}
	}
}

func second[T any](_ T, err error) error { return err }

func (f *fixture) mistakes() {
	d, g, s, pinned := f.dev, f.granule, f.stream(), f.pinned(make([]byte, 64))
	at, err := d.Reserve(4 * g)
	f.ok(err)
	h, err := d.Create(2 * g)
	f.ok(err)
	stale, err := d.Create(g)
	f.ok(err)
	f.ok(d.Release(stale), d.Map(at, 2*g, h))
	f.refused(map[string]error{
		"empty allocation":       second(d.Create(0)),
		"negative allocation":    second(d.Create(-g)),
		"ragged allocation":      second(d.Create(g + 1)),
		"overflowing range":      second(d.Reserve(math.MaxInt64 / g * g)),
		"double release":         d.Release(stale),
		"release while mapped":   d.Release(h),
		"export of stale handle": second(d.Export(stale)),
		"import of no file":      second(d.Import(nil, g)),
		"map of part":            d.Map(at.Add(2*g), g, h),
		"map over a mapping":     d.Map(at.Add(g), 2*g, h),
		"map past the range":     d.Map(at.Add(3*g), 2*g, h),
		"unmap of part":          d.Unmap(at, g),
		"unreserve of part":      d.Unreserve(at.Add(2*g), 2*g),
		"unreserve while mapped": d.Unreserve(at, 4*g),
		"copy past the mapping":  s.CopyToDevice(at.Add(2*g-1), pinned),
		"copy from nowhere":      s.CopyToHost(pinned, 0),
		"copy round the end":     s.Copy(at, math.MaxUint64-3, 8),
		"copy of Go memory":      s.CopyToDevice(at, make([]byte, 64)),
		"overlapping copy":       s.Copy(at, at+8, 16),
		"negative size":          s.Zero(at, -1),
		"empty pinned buffer":    second(d.AllocPinned(0)),
		"free of Go memory":      d.FreePinned(make([]byte, 64)),
		"free of part":           d.FreePinned(pinned[1:]),
	})
	foreign, err := os.Open(os.DevNull)
	f.ok(err)
	defer foreign.Close()
	if _, err := d.Import(foreign, g); err == nil {
		f.Error("a foreign file was imported")
	}
	f.ok(s.Zero(at, 2*g), d.Unmap(at, 2*g), d.Release(h), d.Unreserve(at, 4*g))
}

func (f *fixture) outOfMemory() {
	if _, err := f.dev.Create((f.dev.Info().Memory/f.granule + 1) * f.granule); !errors.Is(err, gpu.ErrOutOfMemory) {
		f.Fatalf("allocating more than the device: got %v", err)
	}
	f.region(f.granule)
}

// available expects no exact figure from the device, which others may be using.
func (f *fixture) available() {
	f.region(f.granule)
	got, err := f.m.Available()
	f.ok(err)
	if most := f.dev.Info().Memory - f.granule; got < 3*f.granule || got > most {
		f.Fatalf("%d bytes are available, want %d to %d", got, 3*f.granule, most)
	}
	f.ok(f.m.Ledger().SetLimit(gpu.Account(f.dev.Info().Ordinal), 3*f.granule))
	got, err = f.m.Available()
	f.ok(err)
	if got != 2*f.granule {
		f.Fatalf("%d bytes are available under a limit, want %d", got, 2*f.granule)
	}
}

// goroutines changes threads between calls, which loses a thread's context.
func (f *fixture) goroutines() {
	const workers, size = 8, 4096
	r := f.region(workers * size)
	var wg sync.WaitGroup
	for w := range workers {
		s, up, down := f.stream(), f.pinned(pattern(byte(w), size)), f.pinned(make([]byte, size))
		wg.Go(func() {
			at := r.Addr().Add(int64(w) * size)
			for range 50 {
				up[0]++
				err := s.CopyToDevice(at, up)
				runtime.Gosched()
				err = errors.Join(err, s.CopyToHost(down, at), s.Synchronize())
				if err != nil || !bytes.Equal(up, down) {
					f.Errorf("worker %d: wrong bytes, or %v", w, err)
					return
				}
			}
		})
	}
	wg.Wait()
}

func (f *fixture) compaction() {
	g, want := f.granule, pattern(5, 5*f.granule)
	pool, err := f.m.NewPool(gpu.PoolOptions{})
	f.ok(err)
	blocks, _, err := pool.AllocBatch([]int64{2 * g, 3 * g, 2 * g})
	f.ok(err)
	f.ok(pool.Free(blocks[1]), pool.Free(blocks[2]))
	live, err := pool.Alloc(5 * g)
	f.ok(err)
	from, err := live.Addr()
	f.ok(err, f.m.Write(from, want), pool.Free(blocks[0]), second(pool.Compact()))
	freed, err := pool.Trim()
	f.ok(err)
	to, err := live.Addr()
	f.ok(err)
	if to != from.Add(-2*g) || freed != 2*g {
		f.Fatalf("the block moved by %d and %d bytes were freed, want %d for both", from-to, freed, 2*g)
	}
	f.holds(to, want)
}
