//go:build linux

package gpu_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/host"
)

// A pool keeps freed memory for the next request, until it is trimmed.
func ExamplePool() {
	dev := must(host.Open(0, 1<<30))
	defer dev.Close()
	m := must(gpu.NewManager(dev, nil))
	defer m.Close()
	pool := must(m.NewPool(gpu.PoolOptions{}))
	report := func(when string) {
		stats := pool.Stats()
		fmt.Printf("%s: %d MiB in blocks, %d MiB reserved\n", when, stats.Allocated>>20, stats.Reserved>>20)
	}

	block := must(pool.Alloc(8 << 20))
	report("allocated")
	if err := pool.Free(block); err != nil {
		log.Fatal(err)
	}
	report("freed")
	must(pool.Trim())
	report("trimmed")
	// Output:
	// allocated: 8 MiB in blocks, 8 MiB reserved
	// freed: 0 MiB in blocks, 8 MiB reserved
	// trimmed: 0 MiB in blocks, 0 MiB reserved
}

// Compaction moves a block with its contents, unless the block is pinned.
func ExamplePool_Compact() {
	dev := must(host.Open(0, 1<<30))
	defer dev.Close()
	m := must(gpu.NewManager(dev, nil))
	defer m.Close()
	pool := must(m.NewPool(gpu.PoolOptions{}))

	below, block := must(pool.Alloc(8<<20)), must(pool.Alloc(4<<20))
	before := must(block.Pin())
	if err := errors.Join(m.Write(before, []byte("logits")), pool.Free(below)); err != nil {
		log.Fatal(err)
	}
	fmt.Println("blocks moved while pinned:", must(pool.Compact()).Blocks)

	if err := block.Unpin(); err != nil {
		log.Fatal(err)
	}
	fmt.Println("blocks moved afterwards:", must(pool.Compact()).Blocks)

	after, contents := must(block.Addr()), make([]byte, 6)
	if err := m.Read(contents, after); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s, %d MiB lower\n", contents, (before-after)>>20)
	// Output:
	// blocks moved while pinned: 0
	// blocks moved afterwards: 1
	// logits, 8 MiB lower
}

// Two gradients are written side by side, so that one all-reduce can take both.
func ExampleStep() {
	dev := must(host.Open(0, 1<<30))
	defer dev.Close()
	m := must(gpu.NewManager(dev, nil))
	defer m.Close()

	const stepID, scopeID = 1, 10
	fields, total, err := gpu.LayOutFields(scopeID, []int64{100, 40})
	if err != nil {
		log.Fatal(err)
	}
	bucket := must(m.NewRegion(total))
	step := m.Step(stepID)
	if err := step.AddScope(scopeID, must(bucket.Slice(0, total)), fields, len(fields)); err != nil {
		log.Fatal(err)
	}
	for _, field := range fields {
		at := must(step.Alloc(field.ID, field.Size))
		fmt.Printf("field %d: %d bytes at offset %d of %d\n", field.ID, field.Size, at-bucket.Addr(), total)
	}
	if err := m.EndStep(stepID); err != nil {
		log.Fatal(err)
	}
	// Output:
	// field 11: 100 bytes at offset 0 of 192
	// field 12: 40 bytes at offset 128 of 192
}

// With no plan to give offsets, a job finds room for each variable itself.
func ExampleJob_Assign() {
	dev := must(host.Open(0, 1<<30))
	defer dev.Close()
	m := must(gpu.NewManager(dev, nil))
	defer m.Close()
	job := must(m.NewJob("trainer", gpu.DefaultBudget(dev.Info().Memory)))

	must(job.Assign("weight", "float32", gpu.HBM, 4000))
	bias := must(job.Assign("bias", "float32", gpu.HBM, 40))
	region := must(job.VariableRegion())
	fmt.Println("bias is at offset", must(job.Translate(gpu.HBM, bias.Addr))-region.Addr())

	staging := must(job.Assign("staging", "", gpu.PinnedHost, 4096))
	fmt.Println(len(staging.Host), "bytes on the host;", job.Used(), "of the budget used")
	// Output:
	// bias is at offset 5120
	// 4096 bytes on the host; 6656 of the budget used
}

// RDMA variables share one range, which is registered with a network adapter once.
func ExampleManager_ReserveRDMA() {
	dev := must(host.Open(0, 1<<30))
	defer dev.Close()
	m := must(gpu.NewManager(dev, nil))
	defer m.Close()
	registered := must(m.ReserveRDMA(2 << 20))
	job := must(m.NewJob("trainer", gpu.Budget{}))

	for _, name := range []string{"send", "receive"} {
		v := must(job.Assign(name, "", gpu.RDMA, 1000))
		fmt.Println(name, "is at offset", v.Addr-registered)
	}
	_, err := job.Assign("too large", "", gpu.RDMA, 2<<20)
	fmt.Println(errors.Is(err, gpu.ErrOutOfMemory))
	// Output:
	// send is at offset 0
	// receive is at offset 1024
	// true
}

// An option replaces one part of the default budget.
func ExampleParseBudget() {
	const memory = 32 << 30
	for _, budget := range []gpu.Budget{
		gpu.DefaultBudget(memory),
		must(gpu.ParseBudget(memory, map[string]string{"graph": "20 * 1024*1024*1024"})),
	} {
		fmt.Printf("graph %d GiB, variables %d GiB\n", budget.Graph>>30, budget.Variable>>30)
	}
	// Output:
	// graph 26 GiB, variables 5 GiB
	// graph 20 GiB, variables 5 GiB
}

// Memory from another allocator, such as a library's workspace, can count against the same limit.
func ExampleLedger_Reserve() {
	dev := must(host.Open(0, 1<<30))
	defer dev.Close()
	ledger := gpu.NewLedger(1)
	if err := ledger.SetLimit(0, 64<<20); err != nil {
		log.Fatal(err)
	}
	m := must(gpu.NewManager(dev, ledger))
	defer m.Close()

	workspace := must(ledger.Reserve(48<<20, 0))
	fmt.Println(must(m.Available())>>20, "MiB available")
	workspace.Release()
	fmt.Println(must(m.Available())>>20, "MiB available")
	// Output:
	// 16 MiB available
	// 64 MiB available
}
