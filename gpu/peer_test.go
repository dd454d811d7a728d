package gpu_test

import (
	"errors"
	"sync"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/gpu/host"
)

func manage(t *testing.T, dev gpu.Device) *gpu.Manager {
	m := must(gpu.NewManager(dev, nil))
	t.Cleanup(func() { ok(t, m.Close(), dev.Close()) })
	return m
}

func hostDevice(t *testing.T, ordinal int) gpu.Device {
	dev, err := host.Open(ordinal, 4*gib)
	if err != nil {
		t.Skip(err)
	}
	return dev
}

// eachPair runs f on two devices of each back end.
func eachPair(t *testing.T, f func(t *testing.T, a, b *gpu.Manager)) {
	t.Run("host", func(t *testing.T) { f(t, manage(t, hostDevice(t, 0)), manage(t, hostDevice(t, 1))) })
	t.Run("standin", func(t *testing.T) {
		s := gputest.NewStandIn(t, gputest.Options{Devices: 2})
		f(t, manage(t, s.Open(t, 0)), manage(t, s.Open(t, 1)))
	})
}

func TestPeerConformance(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b *gpu.Manager) {
		equal(t, "opened", must(must(a.NewRegion(1)).OpenTo(b)), true)
		gputest.TestPeers(t, a.Device(), b.Device())
	})
}

func TestWhoARegionOpensTo(t *testing.T) {
	s := gputest.NewStandIn(t, gputest.Options{Devices: 2, NoPeerAccess: true})
	m := manage(t, s.Open(t, 0))
	r := must(m.NewRegion(1))
	equal(t, "its own manager", must(r.OpenTo(m)), true)
	equal(t, "another manager of its device", must(r.OpenTo(must(gpu.NewManager(m.Device(), nil)))), true)
	equal(t, "its GPU, opened again", must(r.OpenTo(manage(t, s.Open(t, 0)))), true)
	equal(t, "a GPU with no access", must(r.OpenTo(manage(t, s.Open(t, 1)))), false)
	other := gputest.NewStandIn(t, gputest.Options{})
	equal(t, "another driver", must(r.OpenTo(manage(t, other.Open(t, 0)))), false)
	onHost := manage(t, hostDevice(t, 0))
	equal(t, "a host device", must(r.OpenTo(onHost)), false)
	equal(t, "host memory to a GPU", must(must(onHost.NewRegion(1)).OpenTo(m)), false)
	is(t, "no manager", second(r.OpenTo(nil)), gpu.ErrInvalid)
}

func TestPeerCopyAcrossAllocations(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b *gpu.Manager) {
		from, to := must(a.NewRegion(gib+3)), must(b.NewRegion(6))
		stream, got := must(b.Device().NewStream()), make([]byte, 6)
		ok(t, a.Write(from.Addr()+gib-3, []byte("shards")), second(from.OpenTo(b)))
		ok(t, stream.Copy(to.Addr(), from.Addr()+gib-3, 6), stream.Synchronize(), b.Read(got, to.Addr()))
		equal(t, "copied", string(got), "shards")
	})
}

func TestOpeningIsResumedAndThenFree(t *testing.T) {
	s := gputest.NewStandIn(t, gputest.Options{Devices: 2})
	a, b := manage(t, s.Open(t, 0)), manage(t, s.Open(t, 1))
	for skip := range int64(6) { // three calls for each of two allocations
		r := must(a.NewRegion(gib + 1))
		s.Fail(skip, 1, unknownError)
		if opened, err := r.OpenTo(b); opened || err == nil {
			t.Fatalf("with call %d failing: %v, %v", skip, opened, err)
		}
		equal(t, "second attempt", must(r.OpenTo(b)), true)
		calls := s.Calls()
		equal(t, "third attempt", must(r.OpenTo(b)), true)
		equal(t, "its driver calls", s.Calls()-calls, 0)
		ok(t, r.Close())
	}
}

func TestReaderClosesFirst(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b *gpu.Manager) {
		from, to := must(a.NewRegion(8)), must(b.NewRegion(8))
		ok(t, second(from.OpenTo(b)), must(b.Device().NewStream()).Copy(to.Addr(), from.Addr(), 8))
		ok(t, b.Close(), b.Device().Close(), from.Close())
		equal(t, "counted", used(a, 0), 0)
		is(t, "opening to a closed device", second(must(a.NewRegion(1)).OpenTo(b)), gpu.ErrInvalid)
	})
}

// Each device lends to the other, and frees what is being copied.
func TestPeersRace(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b *gpu.Manager) {
		var all sync.WaitGroup
		for _, pair := range [][2]*gpu.Manager{{a, b}, {b, a}} {
			owner, reader := pair[0], pair[1]
			to, stream := must(reader.NewRegion(mib)), must(reader.Device().NewStream())
			all.Go(func() {
				for range 50 {
					from := must(owner.NewRegion(mib))
					var round sync.WaitGroup
					round.Go(func() { must(0, from.Close()) })
					_, err := from.OpenTo(reader)
					if err == nil {
						err = stream.Copy(to.Addr(), from.Addr(), mib)
					}
					if err != nil && !errors.Is(err, gpu.ErrInvalid) {
						t.Errorf("got %v, want a copy or a refusal", err)
					}
					round.Wait()
				}
			})
		}
		all.Wait()
		equal(t, "counted", used(a, 0)+used(b, 1), 4*mib)
	})
}

func TestAvailable(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		must(m.NewRegion(3 * mib))
		equal(t, "after a region", must(m.Available()), gib-4*mib)
		must(m.Device().Create(2 * mib))
		equal(t, "with memory that the ledger has not seen", must(m.Available()), gib-6*mib)
		ok(t, m.Ledger().SetLimit(group(m), 9*mib))
		equal(t, "under a limit", must(m.Available()), 4*mib)
		ok(t, m.Ledger().SetLimit(0, mib))
		equal(t, "over a limit", must(m.Available()), 0)
	})

	s := gputest.NewStandIn(t, gputest.Options{Memory: gib, Taken: gib - 7*mib})
	m := manage(t, s.Open(t, 0))
	equal(t, "beside another process", must(m.Available()), 6*mib)
	equal(t, "allocations made to find out", s.CallsTo("cuMemCreate"), 0)
	is(t, "a byte more", second(m.NewRegion(6*mib+1)), gpu.ErrOutOfMemory)
	must(m.NewRegion(6 * mib))
	s.Fail(1, 1, 700)
	is(t, "a failing driver", second(m.Available()), gpu.ErrBroken)
}
