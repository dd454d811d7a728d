package weights

import (
	"bytes"
	"flag"
	"fmt"
	"strings"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/cuda"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/internal/weights/weightstest"
)

var useGPU = flag.Bool("gpu", false, "use a real GPU in place of the stand-in driver, and fail without one")

func gpuManager(t testing.TB) *gpu.Manager {
	path := ""
	if !*useGPU {
		path = gputest.NewStandIn(t, gputest.Options{}).Path
	}
	driver, err := cuda.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	dev := must(driver.Open(0))
	m := must(gpu.NewManager(dev, nil))
	t.Cleanup(func() { must(0, m.Close()); must(0, dev.Close()) })
	t.Logf("%s, CUDA %s", dev.Info().Name, driver.Version())
	return m
}

func TestGPULoad(t *testing.T) {
	m, path := gpuManager(t), checkpointOf(t, weightstest.Counting("a", 0, 2001, 1500))
	p := stated(t, nil,
		`{mesh: tp=2, tensors: {r: "i32[2001,1500]", c: "i32[2001,1500]"}, shard: {r: [tp, _], c: [_, tp(blocks=3)]}, sources: {"*": a}}`)
	regions, _, err := loaded(t, m, path, p, p.Ranks(), gpuChunk)
	if err != nil {
		t.Fatal(err)
	}
	checkCounting(t, p, regions)
}

// BenchmarkGPULoad brings 2 GiB to one GPU: from a checkpoint in the page cache
// as eight ranks, a third of it cut by columns; and from one pinned buffer.
func BenchmarkGPULoad(b *testing.B) {
	const size = 32 << 20
	count := int64(64)
	if testing.Short() {
		count = 3
	}
	m, data := gpuManager(b), bytes.Repeat([]byte{1, 2}, size/2)
	var tensors []weightstest.Tensor
	var declared []string
	for i := range count {
		name := fmt.Sprint(i, []string{".rows", ".rows", ".columns"}[i%3])
		tensors = append(tensors, weightstest.Tensor{Name: name, DType: "BF16", Shape: []int64{4096, 4096}, Data: data})
		declared = append(declared, name+`: "bf16[4096,4096]"`)
	}
	c := must(Open(checkpointOf(b, tensors...)))
	defer c.Close()
	p := stated(b, nil, `{mesh: tp=8, shard: {"*.rows": [tp, _], "*": [_, tp]}, tensors: {`+strings.Join(declared, ", ")+"}}")
	b.Run("checkpoint", func(b *testing.B) {
		targets := must(targetsOf(b, m, c, p, p.Ranks()))
		b.SetBytes(count * size)
		for b.Loop() {
			must(0, c.Load(b.Context(), targets, &Progress{}))
		}
		for _, t := range targets {
			must(0, t.Region.Close())
		}
	})
	b.Run("pinned", func(b *testing.B) {
		region, pinned, stream := must(m.NewRegion(count*size)), must(m.NewPinned(count*size)), must(m.Device().NewStream())
		clear(pinned.Bytes())
		b.SetBytes(count * size)
		for b.Loop() {
			must(0, stream.CopyToDevice(region.Addr(), pinned.Bytes()))
			must(0, stream.Synchronize())
		}
		must(0, stream.Close())
	})
}
