package search

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

// slowest returns the load of the busiest stage, and fails unless every part has a block.
func slowest(t *testing.T, seconds []float64, bounds []int, stages int) float64 {
	loads := make([]float64, stages)
	for part, start := range bounds[:len(bounds)-1] {
		if start >= bounds[part+1] || bounds[0] != 0 || bounds[len(bounds)-1] != len(seconds) {
			t.Fatalf("%d blocks are split as %v", len(seconds), bounds)
		}
		for _, own := range seconds[start:bounds[part+1]] {
			loads[part%stages] += own
		}
	}
	return slices.Max(loads)
}

func leastSlowest(t *testing.T, seconds []float64, bounds []int, stages, parts int) float64 {
	if len(bounds) == parts {
		return slowest(t, seconds, append(bounds, len(seconds)), stages)
	}
	least := math.Inf(1)
	for next := bounds[len(bounds)-1] + 1; next <= len(seconds)-(parts-len(bounds)); next++ {
		least = min(least, leastSlowest(t, seconds, append(slices.Clip(bounds), next), stages, parts))
	}
	return least
}

// With chunks, the split is best only if the layers between the ends are alike.
func TestSplitEqualsBruteForce(t *testing.T) {
	random := rand.New(rand.NewPCG(17, 3))
	for range 300 {
		stages, chunks := 1+random.IntN(3), 1+random.IntN(2)
		if stages == 1 {
			chunks = 1
		}
		seconds := slices.Repeat([]float64{1}, stages*chunks+random.IntN(7))
		for k := range seconds {
			if chunks == 1 || k == 0 || k == len(seconds)-1 {
				seconds[k] = float64(random.IntN(30)) / 10
			}
		}
		got, want := slowest(t, seconds, split(seconds, stages, chunks), stages), leastSlowest(t, seconds, []int{0}, stages, stages*chunks)
		if math.Abs(got-want) > 1e-3 {
			t.Errorf("%v in %d stages of %d chunks: got %v, want %v", seconds, stages, chunks, got, want)
		}
	}
}
