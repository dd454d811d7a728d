package gpu_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/host"
)

func onHost(b *testing.B) *gpu.Manager {
	dev, err := host.Open(0, 80*gib)
	if err != nil {
		b.Skip(err)
	}
	b.Cleanup(func() { ok(b, dev.Close()) })
	return must(gpu.NewManager(dev, nil))
}

// BenchmarkCachedAllocFree asks for random sizes from a pool with a given number
// of free blocks of random sizes.
func BenchmarkCachedAllocFree(b *testing.B) {
	for _, free := range []int{10, 1000} {
		b.Run(fmt.Sprintf("free=%d", free), func(b *testing.B) {
			p, rng := must(onHost(b).NewPool(gpu.PoolOptions{})), rand.New(rand.NewPCG(1, 1))
			blocks := []gpu.Block{must(p.Alloc(mib))}
			for len(blocks) < 2*free {
				blocks = append(blocks, must(p.Alloc(1+rng.Int64N(mib))))
			}
			for i := 0; i < len(blocks); i += 2 {
				ok(b, p.Free(blocks[i]))
			}
			b.ReportAllocs()
			for b.Loop() {
				if err := p.Free(must(p.Alloc(1 + rng.Int64N(mib)))); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// BenchmarkPlaceHostRank places and frees as much as a Llama-3-8B rank holds at tp=8.
func BenchmarkPlaceHostRank(b *testing.B) {
	m := onHost(b)
	for b.Loop() {
		ok(b, placeRank(m, 2_927_370_240, 291).Close())
	}
}
