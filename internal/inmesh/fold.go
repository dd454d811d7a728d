package inmesh

import (
	"cmp"
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
)

// This file finds repeated layers, by the order of the ops alone.

const (
	// minPeriod is the fewest ops that count as a layer. Shorter repeats may alternate, as columns and rows do.
	minPeriod = 16
	// maxPeriods bounds the lengths of layers that are tried.
	maxPeriods = 12
)

// fold returns, for each element, the first that has the same position in an earlier repeat of a run, or else itself.
// Only equal elements are ever put together.
func fold(work *budget.Meter, kinds []int32) []int32 {
	work.Spend(budget.Program, (100+10*maxPeriods)*len(kinds))
	first := make([]int32, len(kinds))
	for i := range first {
		first[i] = int32(i)
	}
	root := func(i int32) int32 {
		for first[i] != i {
			first[i] = first[first[i]]
			i = first[i]
		}
		return i
	}
	for _, period := range likelyPeriods(kinds) {
		for start, end := 0, 0; start+period < len(kinds); start = end + 1 {
			end = start
			for end+period < len(kinds) && kinds[end] == kinds[end+period] {
				end++
			}
			// The first layer often starts otherwise than the rest, so most of a second one is enough.
			for i := start; i < end && 4*(end-start) >= 3*period; i++ {
				a, b := root(int32(i)), root(int32(i+period))
				first[max(a, b)] = min(a, b)
			}
		}
	}
	for i := range first {
		first[i] = root(int32(i))
	}
	return first
}

// likelyPeriods returns the commonest distances at which a stretch of elements comes again.
func likelyPeriods(kinds []int32) []int {
	const multiplier = 0x9e3779b97f4a7c15
	last, votes := map[uint64]int{}, map[int]int{}
	for i := 0; i+minPeriod <= len(kinds); i++ {
		var hash uint64
		for _, kind := range kinds[i : i+minPeriod] {
			hash = (hash + uint64(kind) + 1) * multiplier
		}
		if before, seen := last[hash]; seen {
			// A short repeat counts as an even number of them.
			period := i - before
			if period < minPeriod {
				period *= 2 * ((minPeriod + 2*period - 1) / (2 * period))
			}
			votes[period]++
		}
		last[hash] = i
	}
	periods := slices.SortedFunc(maps.Keys(votes), func(a, b int) int { return cmp.Or(votes[b]-votes[a], a-b) })
	return periods[:min(len(periods), maxPeriods)]
}
