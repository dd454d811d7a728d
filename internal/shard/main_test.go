package shard_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/cuda"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/gpu/host"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/plan"
)

var useGPU = flag.Bool("gpu", false, "use a real GPU in place of the stand-in driver, and fail without one")

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func stated(t testing.TB, text string) *plan.Plan {
	t.Helper()
	p, err := must(plan.Prepare(nil)).AsStated(t.Context(), must(plan.ParseSpec([]byte(text))))
	if err != nil {
		t.Fatalf("%s: %v", text, err)
	}
	return p
}

func managerOf(t testing.TB, dev gpu.Device) *gpu.Manager {
	m := must(gpu.NewManager(dev, nil))
	t.Cleanup(func() {
		must(0, m.Close())
		must(0, dev.Close())
	})
	return m
}

func hostManager(t testing.TB) *gpu.Manager {
	if runtime.GOOS != "linux" {
		t.Skip("host devices need Linux")
	}
	return managerOf(t, must(host.Open(0, 16<<30)))
}

// gpuManagers opens up to two GPUs: real ones under -gpu, and otherwise a stand-in's.
func gpuManagers(t testing.TB) []*gpu.Manager {
	path := ""
	if !*useGPU {
		path = gputest.NewStandIn(t, gputest.Options{Devices: 2}).Path
	}
	driver, err := cuda.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	var managers []*gpu.Manager
	for ordinal := range min(2, len(must(driver.Devices()))) {
		managers = append(managers, managerOf(t, must(driver.Open(ordinal))))
	}
	return managers
}

func newLane(t testing.TB) *shard.Lane {
	lane := shard.NewLane()
	t.Cleanup(func() { must(0, lane.Close()) })
	return lane
}

// A place is a memory that tests can fill and read without the code under test.
type place struct {
	shard.Memory
	store, load func(data []byte)
}

func regionOn(m *gpu.Manager, size int64) *shard.Region {
	return must(shard.NewRegion(m, must(m.NewRegion(size))))
}

func placeOn(m *gpu.Manager, size int64) place {
	r := regionOn(m, size)
	return place{
		Memory: r,
		store:  func(data []byte) { must(0, m.Write(r.Addr(), data)) },
		load:   func(data []byte) { must(0, m.Read(data, r.Addr())) },
	}
}

func placeOnDisk(t testing.TB, size int64) place {
	f := must(os.Create(filepath.Join(t.TempDir(), "rank")))
	t.Cleanup(func() { must(0, f.Close()) })
	return place{
		Memory: shard.File{File: f, Bytes: size},
		store:  func(data []byte) { must(f.WriteAt(data, 0)) },
		load:   func(data []byte) { must(f.ReadAt(data, 0)) },
	}
}

// pair returns a plan of one tensor w on two ranks.
func pair(t testing.TB, kind, sharding string) *plan.Plan {
	return stated(t, fmt.Sprintf(`{mesh: x=2, tensors: {w: %q}, shard: {w: %q}}`, kind, sharding))
}
