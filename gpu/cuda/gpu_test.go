package cuda_test

import (
	"flag"
	"fmt"
	"testing"
	"unsafe"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/cuda"
	"github.com/distattr/distattrd/gpu/gputest"
)

var useGPU = flag.Bool("gpu", false, "run the tests and benchmarks that need a real GPU, and fail without one")

func realDriver(t testing.TB) *cuda.Driver {
	if !*useGPU {
		t.Skip("needs a GPU: run make test-gpu or make bench-gpu")
	}
	driver, err := cuda.Load("")
	ok(t, err)
	return driver
}

func open(t testing.TB, driver *cuda.Driver, ordinal int) gpu.Device {
	dev, err := driver.Open(ordinal)
	ok(t, err)
	t.Cleanup(func() { ok(t, dev.Close()) })
	t.Logf("%s, CUDA %s", dev.Info().Name, driver.Version())
	return dev
}

func TestGPU(t *testing.T) {
	driver := realDriver(t)
	infos, err := driver.Devices()
	if err != nil || len(infos) == 0 {
		t.Fatalf("no GPU: %v", err)
	}
	for _, info := range infos {
		t.Run(fmt.Sprint(info.Ordinal), func(t *testing.T) { gputest.TestDevice(t, open(t, driver, info.Ordinal)) })
	}
}

// llamaRank is the sizes of Llama-3-8B's bfloat16 weights on one rank at tp=8,
// with the embedding table replicated.
func llamaRank() (sizes []int64, total int64) {
	const row = 4096 * 2
	sizes = []int64{128256 * row, 128256 / 8 * row, row}
	for range 32 {
		sizes = append(sizes, 512*row, 128*row, 128*row, 512*row, 1792*row, 1792*row, 1792*row, row, row)
	}
	for _, size := range sizes {
		total += size
	}
	return sizes, total
}

// BenchmarkPlaceRank allocates and frees one rank. The region is also zeroed and
// can be exported; the baseline is neither.
func BenchmarkPlaceRank(b *testing.B) {
	driver := realDriver(b)
	m := must(gpu.NewManager(open(b, driver, 0), nil))
	sizes, total := llamaRank()
	b.Run("region", func(b *testing.B) {
		for b.Loop() {
			job, offset := must(m.NewJob("rank", gpu.Budget{Variable: total})), int64(0)
			for i, size := range sizes {
				must(job.Place(fmt.Sprint(i), offset, size))
				offset += size
			}
			must(job.VariableRegion())
			ok(b, job.Close())
		}
	})
	b.Run("cuMemAlloc", func(b *testing.B) {
		var context uintptr
		ok(b, driver.Call(0, "cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&context)), 0))
		tensors := make([]uintptr, len(sizes))
		for b.Loop() {
			for i, size := range sizes {
				must(0, driver.Call(context, "cuMemAlloc_v2", uintptr(unsafe.Pointer(&tensors[i])), uintptr(size)))
			}
			for _, at := range tensors {
				must(0, driver.Call(context, "cuMemFree_v2", at))
			}
		}
		ok(b, driver.Call(0, "cuDevicePrimaryCtxRelease_v2", 0))
	})
}

// BenchmarkCompact moves 1 GiB: as 32 blocks that alternate with free ones of a
// quarter their size, and as one plain copy.
func BenchmarkCompact(b *testing.B) {
	const blocks, size = 32, 32 << 20
	dev := open(b, realDriver(b), 0)
	m := must(gpu.NewManager(dev, nil))
	b.Run("pool", func(b *testing.B) {
		pool := must(m.NewPool(gpu.PoolOptions{}))
		b.SetBytes(blocks * size)
		for b.Loop() {
			b.StopTimer()
			var gaps, live []gpu.Block
			for range blocks {
				gaps, live = append(gaps, must(pool.Alloc(size/4))), append(live, must(pool.Alloc(size)))
			}
			for _, gap := range gaps {
				ok(b, pool.Free(gap))
			}
			b.StartTimer()
			if c := must(pool.Compact()); c.Bytes != blocks*size {
				b.Fatalf("moved %d bytes", c.Bytes)
			}
			for _, block := range live {
				ok(b, pool.Free(block))
			}
		}
		ok(b, pool.Close())
	})
	b.Run("copy", func(b *testing.B) {
		r, stream := must(m.NewRegion(2*blocks*size)), must(dev.NewStream())
		b.SetBytes(blocks * size)
		for b.Loop() {
			ok(b, stream.Copy(r.Addr(), r.Addr()+blocks*size, blocks*size), stream.Synchronize())
		}
		ok(b, r.Close())
	})
}
