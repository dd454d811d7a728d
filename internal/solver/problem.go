package solver

import "slices"

// Forbidden is the least cost that rules a choice or a pair out. Sums of costs
// saturate at it, so choices that reach it together are ruled out too.
const Forbidden int64 = 1 << 59

// A Problem asks for one option for each node, at the least sum of node and
// edge costs, with no more than Limit bytes held at any instant.
type Problem struct {
	// Costs has a cost >= 0 for each option of each node. Every node has an option.
	Costs [][]int64
	Edges []Edge
	// Loads must sum to less than 1<<62 bytes, whatever is chosen.
	Loads []Load
	// Limit is in bytes, and >= 0. Zero means no limit.
	Limit int64
}

// An Edge prices the options of two nodes together. Two nodes may have several
// edges, in either orientation. If A == B, only the table's diagonal counts.
type Edge struct {
	A, B int
	// Costs is row-major over A's options and then B's, and >= 0. Edges may share
	// a table, which the solver never changes.
	Costs []int64
}

// A Load is memory that a node holds over the instants [Start, End).
type Load struct {
	Node       int
	Start, End int
	// Bytes has a size >= 0 for each option of the node. Loads may share it.
	Bytes []int64
}

// Evaluate returns the cost of one option for each node, which saturates at
// [Forbidden], and the most memory that they hold at any instant.
func (p *Problem) Evaluate(choices []int) (cost, peak int64) {
	loads, instants := renumber(p.Loads)
	return costOf(p.Costs, p.Edges, choices), peakOf(loads, instants, choices)
}

func costOf(costs [][]int64, edges []Edge, choices []int) int64 {
	var sum int64
	for node, own := range costs {
		sum = add(sum, min(own[choices[node]], Forbidden))
	}
	for _, e := range edges {
		pair := e.Costs[choices[e.A]*len(costs[e.B])+choices[e.B]]
		sum = add(sum, min(pair, Forbidden))
	}
	return sum
}

func peakOf(loads []Load, instants int, choices []int) int64 {
	return slices.Max(usage(loads, choices, make([]int64, instants+1)))
}

// usage fills in the bytes held at each instant. It takes zeros, one for each
// instant and one more.
func usage(loads []Load, choices []int, held []int64) []int64 {
	for _, l := range loads {
		bytes := l.Bytes[choices[l.Node]]
		held[l.Start] += bytes
		held[l.End] -= bytes
	}
	accumulate(held)
	return held
}

func accumulate(changes []int64) {
	var sum int64
	for i, change := range changes {
		sum += change
		changes[i] = sum
	}
}

// renumber returns equivalent loads with 0 <= Start <= End <= instants, where
// instants is small enough to index by. It copies only if it must.
func renumber(loads []Load) (_ []Load, instants int) {
	ordered := true
	for _, l := range loads {
		ordered = ordered && 0 <= l.Start && l.Start <= l.End
		instants = max(instants, l.End)
	}
	if ordered && instants <= 64*len(loads) {
		return loads, instants
	}
	times := make([]int, 0, 2*len(loads))
	for _, l := range loads {
		times = append(times, l.Start, l.End)
	}
	slices.Sort(times)
	times = slices.Compact(times)
	ranked := make([]Load, 0, len(loads))
	for _, l := range loads {
		if l.Start < l.End {
			l.Start, _ = slices.BinarySearch(times, l.Start)
			l.End, _ = slices.BinarySearch(times, l.End)
			ranked = append(ranked, l)
		}
	}
	return ranked, len(times)
}

// add is the saturating sum of two costs, neither far above Forbidden.
func add(a, b int64) int64 {
	return min(a+b, Forbidden)
}
