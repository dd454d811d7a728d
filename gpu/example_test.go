//go:build linux

package gpu_test

import (
	"fmt"
	"log"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/host"
)

// A job's variables get logical addresses first, and memory afterwards.
//
//nolint:revive // Checked output cannot be wrapped.
func Example() {
	dev, err := host.Open(0, 80<<30) // or, for a GPU, cuda.Load and Open
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	ledger := gpu.NewLedger(1)
	if err := ledger.SetLimit(0, 4<<30); err != nil {
		log.Fatal(err)
	}
	m, err := gpu.NewManager(dev, ledger)
	if err != nil {
		log.Fatal(err)
	}
	defer m.Close()

	job, err := m.NewJob("llama/rank0", gpu.Budget{Variable: 3 << 30, Graph: 2 << 30})
	if err != nil {
		log.Fatal(err)
	}
	weight, err := job.Place("lm_head.weight", 1<<20, 128<<20)
	if err != nil {
		log.Fatal(err)
	}
	region, err := job.VariableRegion()
	if err != nil {
		log.Fatal(err)
	}
	at, err := job.Translate(gpu.HBM, weight.Addr)
	fmt.Println(at-region.Addr(), err)

	_, err = job.GraphRegion()
	fmt.Println(err)
	// Output:
	// 1048576 <nil>
	// job "llama/rank0": graph region: device 0: out of memory: 2147483648 bytes requested, with 3221225472 in use and a limit of 4294967296
}

// Sixty MiB are free, but in two blocks, so the batch fits only after compaction.
func ExamplePool_AllocBatch() {
	dev := must(host.Open(0, 1<<30))
	defer dev.Close()
	m := must(gpu.NewManager(dev, nil))
	defer m.Close()
	pool := must(m.NewPool(gpu.PoolOptions{Compact: true, DryRun: true}))

	a, _, c := must(pool.Alloc(40<<20)), must(pool.Alloc(8<<20)), must(pool.Alloc(20<<20))
	fmt.Println(pool.Free(a), pool.Free(c))
	_, decision, err := pool.AllocBatch([]int64{44 << 20, 8 << 20})
	fmt.Println(decision.Compact, decision.Rule, pool.Stats().Reserved>>20, err)
	// Output:
	// <nil> <nil>
	// true rule 6 (dry run) 68 <nil>
}
