package pack

import (
	"cmp"
	"math/rand/v2"
	"slices"
)

// An item is a buffer that takes space, alive in sections [start, end).
type item struct {
	start, end int32
	index      int32 // in the caller's slice
	size       int64
}

// A problem is the input with time reduced to sections: the moments at which
// the set of live buffers is maximal. Two items conflict exactly when they
// share a section.
type problem struct {
	items []item  // ordered by start
	first []int32 // items[first[s]:first[s+1]] start in section s
	load  []int64 // bytes alive in each section
	bound int64   // the largest load
}

func newProblem(buffers []Buffer) *problem {
	live := make([]int32, 0, len(buffers))
	for i, b := range buffers {
		if b.Size > 0 && b.End > b.Start {
			live = append(live, int32(i))
		}
	}
	starts := sortByTime(live, func(i int32) int { return buffers[i].Start })
	ends := sortByTime(live, func(i int32) int { return buffers[i].End })

	p := &problem{items: make([]item, 0, len(live))}
	position := make([]int32, len(buffers))
	var load int64
	for len(ends) > 0 {
		p.first = append(p.first, int32(len(p.items)))
		for len(starts) > 0 && buffers[starts[0]].Start < buffers[ends[0]].End {
			i := starts[0]
			position[i] = int32(len(p.items))
			p.items = append(p.items, item{start: int32(len(p.load)), index: i, size: buffers[i].Size})
			load += buffers[i].Size
			starts = starts[1:]
		}
		p.load = append(p.load, load)
		p.bound = max(p.bound, load)
		for len(ends) > 0 && (len(starts) == 0 || buffers[ends[0]].End <= buffers[starts[0]].Start) {
			p.items[position[ends[0]]].end = int32(len(p.load))
			load -= buffers[ends[0]].Size
			ends = ends[1:]
		}
	}
	p.first = append(p.first, int32(len(p.items)))
	return p
}

// sortByTime returns ids in stable order of time. Times that are op numbers
// are dense, and take a counting sort.
func sortByTime(ids []int32, time func(int32) int) []int32 {
	out := slices.Clone(ids)
	if len(ids) == 0 {
		return out
	}
	lo, hi := time(ids[0]), time(ids[0])
	for _, i := range ids {
		t := time(i)
		lo, hi = min(lo, t), max(hi, t)
	}
	if uint(hi-lo) > 16*uint(len(ids)) {
		slices.SortFunc(out, func(i, j int32) int { return cmp.Or(cmp.Compare(time(i), time(j)), int(i-j)) })
		return out
	}
	next := make([]int32, hi-lo+2)
	for _, i := range ids {
		next[time(i)-lo+1]++
	}
	for t := 1; t < len(next); t++ {
		next[t] += next[t-1]
	}
	for _, i := range ids {
		t := time(i) - lo
		out[next[t]] = i
		next[t]++
	}
	return out
}

// share is an item's size as a fraction below 1, for breaking ties between
// whole numbers.
func (p *problem) share(it item) float64 { return float64(it.size) / (2 * float64(p.bound)) }

// bySize orders the items largest first, then longest lived first.
func (p *problem) bySize() []int32 {
	order := make([]int32, len(p.items))
	for i := range order {
		order[i] = int32(i)
	}
	slices.SortFunc(order, func(i, j int32) int {
		a, b := &p.items[i], &p.items[j]
		if a.size != b.size {
			return cmp.Compare(b.size, a.size)
		}
		if d := (b.end - b.start) - (a.end - a.start); d != 0 {
			return int(d)
		}
		return int(i - j)
	})
	return order
}

// newRand has a fixed seed, because packings must be reproducible.
func newRand() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }
