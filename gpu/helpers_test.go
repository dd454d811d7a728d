package gpu_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/gputest"
)

const (
	mib = 1 << 20
	gib = 1 << 30
)

// must is for set-up whose failure is not what a test is about.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func second[T any](_ T, err error) error { return err }

func ok(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func is(t testing.TB, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: got error %v, want %v", what, err, want)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func used(m *gpu.Manager, a gpu.Account) int64 { return must(m.Ledger().Usage(a)).Used }

// group is where m's device memory counts, besides the device.
func group(m *gpu.Manager) gpu.Account {
	if m.Device().Info().Host {
		return gpu.HostGroup
	}
	return gpu.DeviceGroup
}

// each runs f on a 1 GiB device of both back ends, and checks that closing the
// manager then empties the ledger.
func each(t *testing.T, f func(t *testing.T, m *gpu.Manager)) {
	gputest.EachBackend(t, gib, func(t *testing.T, dev gpu.Device) {
		m := must(gpu.NewManager(dev, nil))
		f(t, m)
		ok(t, m.Close())
		equal(t, "bytes counted after Close", used(m, 0)+used(m, gpu.HostGroup)+used(m, gpu.DeviceGroup), 0)
	})
}

func pattern(seed uint64, size int64) []byte {
	rng := rand.New(rand.NewPCG(seed, 0))
	// A prime period shows a shift by any multiple of the pool's alignment.
	period := make([]byte, 1009)
	for i := range period {
		period[i] = byte(rng.Uint32())
	}
	return bytes.Repeat(period, int(size)/len(period)+1)[:size]
}

func fill(m *gpu.Manager, b gpu.Block, seed uint64) error {
	at, err := b.Pin()
	if err != nil {
		return err
	}
	return errors.Join(m.Write(at, pattern(seed, b.Size())), b.Unpin())
}

func intact(m *gpu.Manager, b gpu.Block, seed uint64) error {
	at, err := b.Pin()
	if err != nil {
		return err
	}
	got := make([]byte, b.Size())
	if err := errors.Join(m.Read(got, at), b.Unpin()); err != nil {
		return err
	}
	if !bytes.Equal(got, pattern(seed, b.Size())) {
		return errors.New("a block lost its contents")
	}
	return nil
}
