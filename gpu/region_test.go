package gpu_test

import (
	"fmt"
	"math"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/cuda"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/gpu/host"
)

// TestMain also plays the worker of TestAnotherProcessAttaches.
func TestMain(m *testing.M) {
	backend := os.Getenv("GPU_TEST_WORKER")
	if backend == "" {
		os.Exit(m.Run())
	}
	open := func() (gpu.Device, error) { return host.Open(0, gib) }
	if backend == "cuda" {
		open = func() (gpu.Device, error) { return must(cuda.Load("")).Open(0) }
	}
	worker := must(gpu.NewManager(must(open()), nil))
	r := must(worker.Import([]gpu.Piece{{File: os.NewFile(3, ""), Size: gib}, {File: os.NewFile(4, ""), Size: 2 * mib}}))
	text := make([]byte, 6)
	must(0, worker.Read(text, r.Addr()+gib-3))
	slices.Reverse(text)
	must(0, worker.Write(r.Addr()+gib-3, text))
	must(0, worker.Close())
}

func TestAnotherProcessAttaches(t *testing.T) {
	attach := func(t *testing.T, dev gpu.Device, env ...string) {
		m := must(gpu.NewManager(dev, nil))
		r := must(m.NewRegion(gib + 3))
		ok(t, m.Write(r.Addr()+gib-3, []byte("shards")))
		share := must(r.Export())
		equal(t, "pieces", len(share.Pieces), 2)
		cmd := exec.Command(must(os.Executable()))
		cmd.Env, cmd.ExtraFiles = append(os.Environ(), env...), []*os.File{share.Pieces[0].File, share.Pieces[1].File}
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("worker: %v\n%s", err, out)
		}
		text := make([]byte, 6)
		ok(t, m.Read(text, r.Addr()+gib-3), m.Close(), share.Close())
		equal(t, "what the worker wrote", string(text), "sdrahs")
	}
	t.Run("standin", func(t *testing.T) {
		s := gputest.NewStandIn(t, gputest.Options{})
		attach(t, s.Open(t, 0), "GPU_TEST_WORKER=cuda", "LD_LIBRARY_PATH="+s.Dir)
	})
	t.Run("host", func(t *testing.T) {
		dev, err := host.Open(0, 2*gib)
		if err != nil {
			t.Skip(err)
		}
		defer dev.Close()
		attach(t, dev, "GPU_TEST_WORKER=host")
	})
}

func TestSharedRegionOutlivesClose(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		j := must(m.NewJob("v1", gpu.Budget{Variable: 3 * mib}))
		r := must(j.VariableRegion())
		a, b := must(r.Export()), must(r.Export())
		ok(t, j.Close(), a.Close(), a.Close())
		equal(t, "counted while attached", used(m, 0), 4*mib)
		is(t, "exporting after Close", second(r.Export()), gpu.ErrInvalid)
		ok(t, b.Close())
		equal(t, "counted after detaching", used(m, 0), 0)
	})
}

func TestRegionEdges(t *testing.T) {
	each(t, func(t *testing.T, m *gpu.Manager) {
		empty := must(must(m.NewRegion(0)).Export())
		equal(t, "an empty import", must(m.Import(empty.Pieces)).Size(), 0)
		is(t, "negative", second(m.NewRegion(-1)), gpu.ErrInvalid)
		is(t, "overflow", second(m.NewRegion(math.MaxInt64)), gpu.ErrInvalid)
		is(t, "beyond the device", second(m.NewRegion(gib+1)), gpu.ErrOutOfMemory)
		is(t, "ragged piece", second(m.Import([]gpu.Piece{{Size: 1}})), gpu.ErrInvalid)
		must(m.NewRegion(gib - 2*mib))
		is(t, "a full device", second(m.NewRegion(4*mib)), gpu.ErrOutOfMemory)
		equal(t, "counted", used(m, 0), gib-2*mib)
		ok(t, m.Close())
		is(t, "closed manager", second(m.NewRegion(1)), gpu.ErrInvalid)
	})
}

// placeRank does what the agent does for one rank, with equal tensors.
func placeRank(m *gpu.Manager, size, tensors int64) *gpu.Job {
	j := must(m.NewJob("rank", gpu.Budget{Variable: size}))
	slot := size / tensors / 512 * 512
	for i := range tensors {
		must(j.Place(fmt.Sprint(i), i*slot, slot))
	}
	must(j.VariableRegion())
	return j
}

func TestDriverCallsFollowGigabytes(t *testing.T) {
	s := gputest.NewStandIn(t, gputest.Options{})
	m := must(gpu.NewManager(s.Open(t, 0), nil))
	for _, c := range [][2]int64{{1, 1}, {3, 1}, {3, 10_000}, {12, 291}} {
		before := s.Calls()
		j := placeRank(m, c[0]*gib, c[1])
		// Reserve and synchronise; then create, map, set access and zero for each GiB.
		// Every call comes with one that sets the context.
		equal(t, fmt.Sprintf("calls for %d GiB in %d tensors", c[0], c[1]), s.Calls()-before, 2*(2+4*c[0]))
		ok(t, j.Close())
	}
	ok(t, m.Close())
}
