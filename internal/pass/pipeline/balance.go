package pipeline

import (
	"cmp"
	"slices"
	"sort"

	"github.com/distattr/distattrd/internal/budget"
)

// balance chooses the splits for a plan file that names none. Of those that keep
// the heaviest stage within 5% of the least possible, it takes the one whose
// largest crossing is smallest. It fills the first stages first, unless evenly is set.
func balance(work *budget.Meter, uses []use, stages int, evenly bool) []int {
	b := balancer{work: work, uses: uses, stages: stages, before: make([]int64, len(uses)+1)}
	crossings := make([]int64, len(uses))
	for i, u := range uses {
		b.before[i+1] = b.before[i] + u.load
		crossings[i] = u.crossing
	}
	slices.Sort(crossings)
	least := b.leastWeight(slices.Max(crossings))
	crossing := crossings[sort.Search(len(crossings)-1, func(k int) bool {
		_, ok := b.fill(least+least/20, crossings[k])
		return ok
	})]
	if evenly {
		return b.spread(b.leastWeight(crossing), crossing)
	}
	firsts, _ := b.fill(b.leastWeight(crossing), crossing)
	return firsts
}

type balancer struct {
	work   *budget.Meter
	uses   []use
	stages int
	// before holds the load of the uses before each, and last that of all.
	before []int64
}

func (b *balancer) total() int64 { return b.before[len(b.uses)] }

// leastWeight returns the least load that the heaviest stage can have, if no split may have more than crossing.
func (b *balancer) leastWeight(crossing int64) int64 {
	return int64(sort.Search(int(b.total()), func(weight int) bool {
		_, ok := b.fill(int64(weight), crossing)
		return ok
	}))
}

// fill gives each stage a load of up to weight, splitting only where at most
// crossing bytes cross. It reports whether the last stage is within weight too.
func (b *balancer) fill(weight, crossing int64) (firsts []int, ok bool) {
	b.work.Spend(budget.Program, 20*len(b.uses)+50*b.stages)
	allowed, start := b.allowed(crossing), 0
	for left := b.stages - 1; left > 0; left-- {
		fitting := sort.Search(len(allowed), func(k int) bool { return b.before[allowed[k]]-b.before[start] > weight })
		// Each later split needs a place of its own.
		k := min(fitting, len(allowed)-left+1) - 1
		if k < 0 {
			return nil, false
		}
		start = allowed[k]
		firsts = append(firsts, start)
		allowed = allowed[k+1:]
	}
	return firsts, b.total()-b.before[start] <= weight
}

// allowed lists the uses before which at most crossing bytes cross, but for the first.
func (b *balancer) allowed(crossing int64) (allowed []int) {
	for i, u := range b.uses {
		if i > 0 && u.crossing <= crossing {
			allowed = append(allowed, i)
		}
	}
	return allowed
}

// spread is fill for a weight that is known to suffice, but gives each stage about an even share of what is left.
// That matters where one use, such as a large head, sets the weight.
func (b *balancer) spread(weight, crossing int64) (firsts []int) {
	b.work.Spend(budget.Program, 200*len(b.uses))
	// A stage starts at one of the places, and the last of those is the end.
	places := slices.Concat([]int{0}, b.allowed(crossing), []int{len(b.uses)})
	end := len(places) - 1
	load := func(from, to int) int64 { return b.before[places[to]] - b.before[places[from]] }
	// earliest holds, by the number of stages that follow, the first place from which those can take the rest.
	earliest := []int{end}
	for left := 1; left < b.stages; left++ {
		to := earliest[left-1]
		earliest = append(earliest, sort.Search(to, func(from int) bool { return load(from, to) <= weight }))
	}
	// In working out the shares, no stretch counts for more than a whole one.
	shares := make([]int64, len(places))
	for range 4 {
		share := cmp.Or(shares[end], b.total()) / int64(b.stages)
		for k := range end {
			shares[k+1] = shares[k] + min(load(k, k+1), max(share, 1))
		}
	}
	for at, left := 0, b.stages-1; left > 0; left-- {
		target := shares[at] + (shares[end]-shares[at])/int64(left+1)
		nearest := sort.Search(end, func(k int) bool { return shares[k]+shares[k+1] > 2*target })
		latest := sort.Search(end, func(k int) bool { return load(at, k) > weight }) - 1
		at = min(max(nearest, earliest[left], at+1), latest, end-left)
		firsts = append(firsts, places[at])
	}
	return firsts
}
