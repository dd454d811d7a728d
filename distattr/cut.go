package distattr

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/mesh"
)

// A Range is the half-open interval [Start, Stop) of indexes along a dim.
type Range struct {
	Start, Stop int64
}

// Len returns the number of indexes.
func (r Range) Len() int64 { return r.Stop - r.Start }

func ceilDiv(a, b int64) int64 { return (a + b - 1) / b }

// piece returns piece i of k of one block of n elements.
func (c Cut) piece(n, i, k int64) Range {
	if len(c.Sizes) > 0 {
		var start int64
		for _, size := range c.Sizes[:i] {
			start += size
		}
		return Range{start, start + c.Sizes[i]}
	}
	unit := c.unit()
	units := ceilDiv(n, unit)
	edge := func(i int64) int64 {
		if c.Balanced {
			return min((i*(units/k)+min(i, units%k))*unit, n)
		}
		return min(min(i*ceilDiv(units, k), units)*unit, n)
	}
	return Range{edge(i), edge(i + 1)}
}

// length returns how many of n elements piece i of k holds, over all blocks.
func (c Cut) length(n, i, k int64) int64 {
	if n == 0 {
		return 0
	}
	if len(c.Sizes) > 0 {
		return c.Sizes[i] * c.blocks()
	}
	block := ceilDiv(n, c.blocks())
	return n/block*c.piece(block, i, k).Len() + c.piece(n%block, i, k).Len()
}

// lengthsAfter returns the distinct lengths that c leaves of the given ones, ascending.
func (c Cut) lengthsAfter(work *budget.Meter, lengths []int64, k int64) []int64 {
	var out []int64
	for _, n := range lengths {
		if len(c.Sizes) > 0 {
			work.Spend(budget.Shardings, 100*len(c.Sizes))
			for i := range k {
				out = append(out, c.length(n, i, k))
			}
			continue
		}
		// Lengths never grow with i, so bisection finds each change.
		var visit func(lo, hi int64)
		visit = func(lo, hi int64) {
			work.Spend(budget.Shardings, 200)
			a, b := c.length(n, lo, k), c.length(n, hi, k)
			out = append(out, a, b)
			if a != b && hi-lo > 1 {
				visit(lo, (lo+hi)/2)
				visit((lo+hi)/2, hi)
			}
		}
		visit(0, k-1)
	}
	slices.Sort(out)
	return slices.Compact(out)
}

// index returns which piece, of how many, the process at coords gets.
func (c Cut) index(m mesh.Mesh, coords []int) (i, k int64) {
	k = 1
	for _, p := range c.Axes {
		coord, size := p.Coord(m, coords)
		i, k = i*int64(size)+int64(coord), k*int64(size)
	}
	return i, k
}

// apply cuts the elements of held, taken as one sequence.
func (c Cut) apply(held []Range, i, k int64) []Range {
	var n int64
	for _, r := range held {
		n += r.Len()
	}
	var out []Range
	var next int     // the first range of held that is not used up
	var before int64 // the elements ahead of it
	block := ceilDiv(n, c.blocks())
	var want Range
	for base := int64(0); base < n; base += block {
		// Only the last block can be shorter than the first.
		if base == 0 || n-base < block {
			want = c.piece(min(block, n-base), i, k)
		}
		for at, stop := base+want.Start, base+want.Stop; at < stop; {
			r := held[next]
			if at >= before+r.Len() {
				before += r.Len()
				next++
				continue
			}
			end := min(stop, before+r.Len())
			out = appendRange(out, Range{r.Start + at - before, r.Start + end - before})
			at = end
		}
	}
	return out
}

func appendRange(ranges []Range, r Range) []Range {
	if last := len(ranges) - 1; last >= 0 && ranges[last].Stop == r.Start {
		ranges[last].Stop = r.Stop
		return ranges
	}
	return append(ranges, r)
}

// ranges returns what the process at coords holds of a dim of n elements.
func (d Dim) ranges(m mesh.Mesh, n int64, coords []int) []Range {
	var out []Range
	var start int64
	for _, seg := range d.segments(n) {
		if seg.Size == 0 {
			continue
		}
		held := []Range{{start, start + seg.Size}}
		for _, c := range seg.Cuts {
			i, k := c.index(m, coords)
			held = c.apply(held, i, k)
		}
		for _, r := range held {
			out = appendRange(out, r)
		}
		start += seg.Size
	}
	return out
}

// steps returns about what it costs to find one process's length of d, and its ranges.
func (d Dim) steps(n int64) (length, ranges int) {
	for _, seg := range d.segments(n) {
		length += 30
		blocks := 1
		for _, c := range seg.Cuts {
			length += 50 + 25*len(c.Axes)
			blocks += int(min(c.blocks(), seg.Size, MaxRanges))
			ranges += 150 + 70*blocks + len(c.Sizes)
		}
	}
	return length, length + ranges
}

func (d Dim) length(m mesh.Mesh, n int64, coords []int) int64 {
	var total int64
	for _, seg := range d.segments(n) {
		length := seg.Size
		for _, c := range seg.Cuts {
			i, k := c.index(m, coords)
			length = c.length(length, i, k)
		}
		total += length
	}
	return total
}

// bounds returns the least and the most that any process holds of d.
func (d Dim) bounds(work *budget.Meter, m mesh.Mesh, n int64) (least, most int64) {
	uneven := 0
	for _, seg := range d.segments(n) {
		lengths := []int64{seg.Size}
		for _, c := range seg.Cuts {
			lengths = c.lengthsAfter(work, lengths, c.ways(m))
		}
		least, most = least+lengths[0], most+lengths[len(lengths)-1]
		uneven += min(len(lengths)-1, 1)
	}
	if uneven <= 1 {
		return least, most
	}
	// Segments share axes, so their extremes need not meet on one process.
	least, most = n, 0
	steps, _ := d.steps(n)
	for coords := range eachCoord(m, d.Parts()) {
		work.Spend(budget.Ranks, steps)
		length := d.length(m, n, coords)
		least, most = min(least, length), max(most, length)
	}
	return least, most
}

// eachCoord yields every combination of coordinates on the parts' axes, with 0
// on the others. It reuses the slice that it yields.
func eachCoord(m mesh.Mesh, parts []Part) func(func([]int) bool) {
	varies := make([]bool, m.NumAxes())
	for _, p := range parts {
		varies[p.Axis] = true
	}
	return func(yield func([]int) bool) {
		coords := make([]int, m.NumAxes())
		for yield(coords) {
			a := len(coords) - 1
			for ; a >= 0 && (!varies[a] || coords[a] == m.Axis(a).Size-1); a-- {
				coords[a] = 0
			}
			if a < 0 {
				return
			}
			coords[a]++
		}
	}
}
