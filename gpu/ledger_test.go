package gpu_test

import (
	"errors"
	"math"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/distattr/distattrd/gpu"
)

func refusal(t *testing.T, err error) gpu.LimitError {
	t.Helper()
	var e *gpu.LimitError
	if !errors.As(err, &e) || !errors.Is(err, gpu.ErrOutOfMemory) {
		t.Fatalf("got %v, want a LimitError", err)
	}
	return *e
}

// The numbered cases are those of libnd4j's memory counter. A pinned buffer is
// counted to the byte, as there. Device memory is on purpose counted as the device
// spends it, in whole granules.
func TestN1ToN3(t *testing.T) {
	const size, rounded = 100_000_000, 100_663_296
	each(t, func(t *testing.T, m *gpu.Manager) {
		l, accounts := m.Ledger(), []gpu.Account{0, group(m)}
		limit := func(n int64) { ok(t, l.SetLimit(0, n), l.SetLimit(group(m), n)) }
		counts := func(what string, want int64) {
			t.Helper()
			equal(t, what, [2]int64{used(m, 0), used(m, group(m))}, [2]int64{want, want})
		}
		limit(157_286_400)
		charge := must(l.Reserve(size, accounts...))
		counts("N1", size)
		limit(99_999_900)
		equal(t, "N2", refusal(t, second(l.Reserve(size, accounts...))), gpu.LimitError{
			What: "device 0", Limit: 99_999_900, Used: size, Request: size,
		})
		equal(t, "N2 on the device", refusal(t, second(m.NewRegion(size))).Request, rounded)
		counts("N3", size)
		limit(157_286_400)
		charge.Release()
		charge.Release()
		counts("N3 freed", 0)

		r := must(m.NewRegion(size))
		counts("N1 on the device", rounded)
		ok(t, r.Close(), second(m.NewPinned(size)))
		equal(t, "N1 pinned", [2]int64{used(m, 0), used(m, gpu.HostGroup)}, [2]int64{0, size})
	})
}

func TestN4(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		ok(t, m.Ledger().SetLimit(gpu.HostGroup, 1000), second(m.NewPinned(600)))
		equal(t, "401", refusal(t, second(m.NewPinned(401))), gpu.LimitError{What: "host memory", Limit: 1000, Used: 600, Request: 401})
		ok(t, second(m.NewPinned(400)))
		for _, none := range []int64{0, -1} {
			ok(t, m.Ledger().SetLimit(gpu.HostGroup, none), second(m.NewPinned(mib)))
		}
	})
}

// On purpose: libnd4j checks only one of the two limits.
func TestEachLimitHoldsAlone(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		for _, a := range []gpu.Account{0, group(m)} {
			ok(t, m.Ledger().SetLimit(a, 3*mib))
			equal(t, "refused by", refusal(t, second(m.NewRegion(3*mib))).What, a.String())
			equal(t, "counted", used(m, 0)+used(m, group(m)), 0)
			ok(t, m.Ledger().SetLimit(a, 0))
		}
	})
}

func TestRacersDoNotOvershoot(t *testing.T) {
	l := gpu.NewLedger(8)
	ok(t, l.SetLimit(gpu.DeviceGroup, 1000))
	var granted atomic.Int64
	var wg sync.WaitGroup
	for device := range gpu.Account(8) {
		wg.Go(func() {
			for range 200 {
				if _, err := l.Reserve(3, device, gpu.DeviceGroup); err == nil {
					granted.Add(3)
				}
			}
		})
	}
	wg.Wait()
	equal(t, "granted", granted.Load(), 999)
	equal(t, "usage", must(l.Usage(gpu.DeviceGroup)), gpu.Usage{Used: 999, Peak: 999, Limit: 1000})
}

func TestLedgerBadInput(t *testing.T) {
	l := gpu.NewLedger(1)
	is(t, "unknown device", second(l.Reserve(1, 0, 1)), gpu.ErrInvalid)
	is(t, "unknown group", l.SetLimit(-3, 1), gpu.ErrInvalid)
	is(t, "negative", second(l.Reserve(-1, 0)), gpu.ErrInvalid)
	is(t, "huge", second(l.Reserve(math.MaxInt64, 0)), gpu.ErrInvalid)
	is(t, "twice", second(l.Reserve(1, 0, 0)), gpu.ErrInvalid)
	equal(t, "usage", must(l.Usage(0)), gpu.Usage{})
	for range 127 {
		must(l.Reserve(1<<56, 0))
	}
	is(t, "overflowing count", second(l.Reserve(1<<56, 0)), gpu.ErrInvalid)
	each(t, func(t *testing.T, m *gpu.Manager) {
		is(t, "device not in the ledger", second(gpu.NewManager(m.Device(), gpu.NewLedger(0))), gpu.ErrInvalid)
	})
}
