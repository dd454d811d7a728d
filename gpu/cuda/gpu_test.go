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

// TestGPUPeers has each GPU read from the next. A single GPU is opened twice.
func TestGPUPeers(t *testing.T) {
	driver := realDriver(t)
	count := len(must(driver.Devices()))
	for reader := range count {
		owner := (reader + 1) % count
		t.Run(fmt.Sprintf("%d_from_%d", reader, owner), func(t *testing.T) {
			gputest.TestPeers(t, open(t, driver, owner), open(t, driver, reader))
		})
	}
}

// TestGPUWideRows copies rows whose pitch is above any device's limit, and which
// lie in different physical allocations.
func TestGPUWideRows(t *testing.T) { wideRows(t, open(t, realDriver(t), 0)) }

func wideRows(t *testing.T, dev gpu.Device) {
	m := must(gpu.NewManager(dev, nil))
	defer func() { ok(t, m.Close()) }()
	stream := must(dev.NewStream()).(gpu.RowStream)
	from, to := must(m.NewRegion(1<<31+4)), must(m.NewRegion(8))
	for _, pitch := range []int64{1 << 30, 1 << 31} {
		want, got := fmt.Sprintf("%08x", pitch+pitch>>16), make([]byte, 8)
		ok(t, m.Write(from.Addr(), []byte(want[:4])), m.Write(from.Addr().Add(pitch), []byte(want[4:])))
		ok(t, stream.CopyRows(to.Addr(), from.Addr(), gpu.Rows{Width: 4, Height: 2, DstPitch: 4, SrcPitch: pitch}))
		ok(t, stream.Synchronize(), m.Read(got, to.Addr()))
		if string(got) != want {
			t.Errorf("pitch %d: got %q, want %q", pitch, got, want)
		}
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

// BenchmarkGPUPlaceRank allocates and frees one rank. The region is also zeroed and
// can be exported; the baseline is neither.
func BenchmarkGPUPlaceRank(b *testing.B) {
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

// BenchmarkGPUCompact moves 1 GiB: as 32 blocks that alternate with free ones of a
// quarter their size, and as one plain copy.
func BenchmarkGPUCompact(b *testing.B) {
	const size = 32 << 20
	blocks := int64(32)
	if testing.Short() {
		blocks = 2
	}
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
			ok(b, stream.Copy(r.Addr(), r.Addr().Add(blocks*size), blocks*size), stream.Synchronize())
		}
		ok(b, r.Close())
	})
}

// BenchmarkGPURows gathers 8,192 rows of 282 bytes on a device: as one strided
// copy, and as one copy for each row.
func BenchmarkGPURows(b *testing.B) {
	rows := gpu.Rows{Width: 282, Height: 8192, DstPitch: 282, SrcPitch: 2256}
	dev := open(b, realDriver(b), 0)
	m := must(gpu.NewManager(dev, nil))
	from := must(m.NewRegion(rows.Height * rows.SrcPitch)).Addr()
	to := must(m.NewRegion(rows.Height * rows.DstPitch)).Addr()
	stream := must(dev.NewStream()).(gpu.RowStream)
	b.Run("strided", func(b *testing.B) {
		b.SetBytes(rows.Width * rows.Height)
		for b.Loop() {
			ok(b, stream.CopyRows(to, from, rows), stream.Synchronize())
		}
	})
	b.Run("each", func(b *testing.B) {
		b.SetBytes(rows.Width * rows.Height)
		for b.Loop() {
			for row := range rows.Height {
				must(0, stream.Copy(to.Add(row*rows.DstPitch), from.Add(row*rows.SrcPitch), rows.Width))
			}
			ok(b, stream.Synchronize())
		}
	})
}
