package gpu_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/cuda"
	"github.com/distattr/distattrd/gpu/gputest"
)

const unknownError = 999

// A world is one run of a program that makes every kind of driver call.
type world struct {
	driver *cuda.Driver
	ledger *gpu.Ledger
	dev    gpu.Device
	m      *gpu.Manager
	job    *gpu.Job
	pool   *gpu.Pool
	blocks []gpu.Block
	share  *gpu.Share
	guest  *gpu.Region
	pinned *gpu.Pinned
	stream gpu.Stream
	event  gpu.Event
}

type action struct {
	name string
	// A failed action that gives memory back keeps its progress. Any other must
	// change nothing.
	givesBack bool
	run       func() error
}

func into[T any](dst *T, f func() (T, error)) func() error {
	return func() error {
		v, err := f()
		if err == nil {
			*dst = v
		}
		return err
	}
}

func (w *world) actions() []action {
	batch := func(sizes ...int64) ([]gpu.Block, error) {
		blocks, _, err := w.pool.AllocBatch(sizes)
		return blocks, err
	}
	return []action{
		{"devices", false, func() error { return second(w.driver.Devices()) }},
		{"open", false, into(&w.dev, func() (gpu.Device, error) { return w.driver.Open(0) })},
		{"manager", false, into(&w.m, func() (*gpu.Manager, error) { return gpu.NewManager(w.dev, w.ledger) })},
		{"job", false, into(&w.job, func() (*gpu.Job, error) { return w.m.NewJob("j", gpu.Budget{Variable: gib + 1}) })},
		{"region", false, func() error { return second(w.job.VariableRegion()) }},
		{"reserve RDMA", false, func() error { return second(w.m.ReserveRDMA(mib)) }},
		{"RDMA variable", false, func() error { return second(w.job.Assign("r", "", gpu.RDMA, 1)) }},
		{"pinned variable", false, func() error { return second(w.job.Assign("p", "", gpu.PinnedHost, 1)) }},
		{"export", false, into(&w.share, func() (*gpu.Share, error) { return must(w.job.VariableRegion()).Export() })},
		{"import", false, into(&w.guest, func() (*gpu.Region, error) { return w.m.Import(w.share.Pieces) })},
		{"pinned", false, into(&w.pinned, func() (*gpu.Pinned, error) { return w.m.NewPinned(64) })},
		{"stream", false, into(&w.stream, func() (gpu.Stream, error) { return w.dev.NewStream() })},
		{"upload", false, func() error { return w.stream.CopyToDevice(w.guest.Addr(), w.pinned.Bytes()) }},
		{"record", false, into(&w.event, func() (gpu.Event, error) { return w.stream.Record() })},
		{"after", false, func() error { return w.stream.After(w.event) }},
		{"poll", false, func() error { return second(w.event.Done()) }},
		{"wait", false, func() error { return w.event.Wait() }},
		{"read", true, func() error { return w.m.Read(make([]byte, 8), w.guest.Addr()) }},
		{"pool", false, into(&w.pool, func() (*gpu.Pool, error) { return w.m.NewPool(gpu.PoolOptions{SmallSize: 4096}) })},
		{"batch", false, into(&w.blocks, func() ([]gpu.Block, error) { return batch(64<<10, 160<<10, 100, 96<<10, 40*mib) })},
		{"fill", true, func() error { return errors.Join(fill(w.m, w.blocks[1], 1), fill(w.m, w.blocks[3], 3)) }},
		{"free", true, func() error { return errors.Join(w.pool.Free(w.blocks[0]), w.pool.Free(w.blocks[4])) }},
		{"compact", false, func() error { return second(w.pool.Compact()) }},
		{"export block", false, func() error {
			s, err := w.blocks[3].Export()
			if err != nil {
				return err
			}
			return s.Close()
		}},
		{"trim", true, func() error { return second(w.pool.Trim()) }},
		{"regrow", false, func() error { return second(w.pool.Alloc(6 * mib)) }},
		{"close import", true, func() error { return w.guest.Close() }},
		{"close job", true, func() error { return w.job.Close() }},
		{"close share", true, func() error { return w.share.Close() }},
		{"close manager", true, func() error { return w.m.Close() }},
		{"close device", true, func() error { return w.dev.Close() }},
	}
}

func (w *world) state() (s string) {
	for _, a := range []gpu.Account{0, gpu.HostGroup, gpu.DeviceGroup} {
		s += fmt.Sprint(must(w.ledger.Usage(a)).Used, " ")
	}
	if w.pool != nil {
		s += fmt.Sprint(w.pool.Stats())
	}
	for _, b := range w.blocks {
		at, _ := b.Addr()
		s += fmt.Sprint(" ", at)
	}
	return s
}

func TestFailureAtEveryDriverCall(t *testing.T) {
	s := gputest.NewStandIn(t, gputest.Options{})
	driver := must(cuda.Load(s.Path))
	for target := int64(0); ; target++ {
		w := &world{driver: driver, ledger: gpu.NewLedger(1)}
		left, failures, filled := target, 0, false // left counts down the calls before the failure
		for _, a := range w.actions() {
			what := fmt.Sprintf("call %d, in %s", target, a.name)
			before, calls := w.state(), s.Calls()
			if left >= 0 {
				s.Fail(left, 1, unknownError)
			}
			err := a.run()
			s.Fail(0, 0, 0)
			left -= s.Calls() - calls
			filled = filled && a.name != "close manager"
			if err != nil {
				failures++
				if e := (*gpu.DriverError)(nil); !errors.As(err, &e) || e.Code != unknownError {
					t.Fatalf("%s: got %v, want the injected error", what, err)
				}
				if !a.givesBack {
					equal(t, what+": state", w.state(), before)
				}
				live, _ := s.Live()
				equal(t, what+": ledger against driver", must(w.ledger.Usage(0)).Used, live)
				if filled {
					w.pool.Layout()
					ok(t, intact(w.m, w.blocks[1], 1), intact(w.m, w.blocks[3], 3))
				}
				if err := a.run(); err != nil {
					t.Fatalf("%s: second attempt: %v", what, err)
				}
			}
			filled = filled || a.name == "fill"
			if filled && a.name == "regrow" {
				ok(t, intact(w.m, w.blocks[1], 1), intact(w.m, w.blocks[3], 3))
			}
		}
		bytes, objects := s.Live()
		if host := must(w.ledger.Usage(gpu.HostGroup)).Used; bytes != 0 || objects != 0 || host != 0 || t.Failed() {
			t.Fatalf("call %d: %d bytes, %d driver objects and %d pinned bytes are left", target, bytes, objects, host)
		}
		if left >= 0 {
			t.Logf("failed each of %d driver calls", target)
			return
		}
		equal(t, fmt.Sprintf("errors reported for call %d", target), failures, 1)
	}
}

// A driver that keeps failing defeats the undoing too.
func TestLastingFailure(t *testing.T) {
	s := gputest.NewStandIn(t, gputest.Options{})
	m := must(gpu.NewManager(s.Open(t, 0), nil))
	p, live := arrange(t, m, eager, "F4 U10")

	s.Fail(8, 1000, unknownError) // once the first page is mapped
	if _, err := m.NewRegion(2 * gib); err == nil {
		t.Fatal("the region was made")
	}
	equal(t, "what could not be freed stays counted", used(m, 0), gib+14*mib)

	s.Fail(6, 1000, unknownError) // after two of three copies
	is(t, "compaction", second(p.Compact()), gpu.ErrBroken)
	s.Fail(0, 0, 0)
	is(t, "later use", second(live[0].Addr()), gpu.ErrBroken)

	ok(t, m.Close())
	bytes, _ := s.Live()
	equal(t, "left after Close", bytes+used(m, 0), 0)
}
