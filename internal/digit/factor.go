package digit

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
)

// Product multiplies sizes, which gives the number of elements of a shape. It does not check for overflow.
func Product(sizes []int64) int64 {
	n := int64(1)
	for _, size := range sizes {
		n *= size
	}
	return n
}

// GCD returns the greatest common divisor.
func GCD(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}

// Split views a dim as a row-major grid of the given sizes, and returns the
// cuts of each. Cuts that have no such form are left out.
func (g Grid) Split(d Dim, sizes []int64) []Dim {
	g.Work.Spend(budget.Shardings, len(sizes)*(100+2*len(sizes)))
	out := make([]Dim, len(sizes))
	switch {
	case len(sizes) == 1:
		out[0] = d
	case d.Whole() || slices.Contains(sizes, 0):
	case d.Odd != nil:
		g.splitOdd(d, sizes, out)
	default:
		for f := range sizes {
			low, high := Product(sizes[f+1:]), Product(sizes[f:])
			var digits []Digit
			for _, digit := range d.Digits {
				// Keep the largest part of the digit that falls within this factor and divides it evenly.
				from := digit.Stride / GCD(digit.Stride, low) * low
				if part, ok := digit.Within(from, GCD(digit.Top(), high)); ok && high%part.Top() == 0 {
					part.Stride /= low
					digits = append(digits, part)
				}
			}
			out[f] = Even(digits...)
		}
	}
	return out
}

// splitOdd is Split for an uneven dim. It tries each factor as the one that takes the uneven cuts,
// with the even cuts before them on that factor or earlier ones. It accepts a factor if joining the
// result gives d again.
func (g Grid) splitOdd(d Dim, sizes []int64, out []Dim) {
	n, cuts := Product(sizes), d.Odd.Cuts
	even := 0
	for even < len(cuts) && g.Of(distattr.Dim{Cuts: cuts[:even+1]}, n).Odd == nil {
		even++
	}
	copy(out, g.Split(g.Of(distattr.Dim{Cuts: cuts[:even]}, n), sizes))
	blocks := int64(1)
	for f, size := range sizes {
		g.charge(*d.Odd)
		rest, ok := rescale(distattr.Dim{Cuts: cuts[even:], Segments: d.Odd.Segments}, func(v int64) (int64, bool) {
			inner := Product(sizes[f+1:])
			return v / inner, v%inner == 0
		}, func(b int64) (int64, bool) { return b / blocks, b%blocks == 0 })
		rest.Cuts = append(g.Dim(out[f], size).Cuts, rest.Cuts...)
		if ok && (distattr.Sharding{Dims: []distattr.Dim{rest}}).Check(g.Mesh, []int64{size}) == nil {
			tried := slices.Clone(out)
			tried[f] = g.Of(rest, size)
			if joined, ok := g.Join(tried, sizes); ok && g.Equal(joined, d, n) {
				copy(out, tried)
				return
			}
		}
		local, _ := g.Bounds(out[f], size)
		blocks *= local
	}
}

// rescale returns d with its lengths and its numbers of blocks converted. A
// unit that does not convert becomes 1.
func rescale(d distattr.Dim, length, blocks func(int64) (int64, bool)) (out distattr.Dim, ok bool) {
	ok = true
	must := func(v int64, fits bool) int64 {
		ok = ok && fits
		return v
	}
	convert := func(cuts []distattr.Cut) (converted []distattr.Cut) {
		for _, c := range cuts {
			next := distattr.Cut{Axes: c.Axes, Balanced: c.Balanced, Blocks: must(blocks(max(c.Blocks, 1)))}
			if unit, fits := length(max(c.Unit, 1)); fits && (len(c.Sizes) == 0 || c.Unit > 1) {
				next.Unit = unit
			}
			for _, size := range c.Sizes {
				next.Sizes = append(next.Sizes, must(length(size)))
			}
			converted = append(converted, next)
		}
		return converted
	}
	out.Cuts = convert(d.Cuts)
	for _, seg := range d.Segments {
		out.Segments = append(out.Segments, distattr.Segment{Size: must(length(seg.Size)), Cuts: convert(seg.Cuts)})
	}
	return out, ok
}

// Join is the inverse of Split. It reports false if no sharding can express the result: an uneven
// factor can be followed only by whole ones.
func (g Grid) Join(parts []Dim, sizes []int64) (Dim, bool) {
	if len(parts) == 1 {
		return parts[0], true
	}
	g.Work.Spend(budget.Shardings, len(sizes)*(100+2*len(sizes)))
	n := Product(sizes)
	var digits []Digit
	blocks := int64(1)
	for f, part := range parts {
		inner := Product(sizes[f+1:])
		if n == 0 && !part.Whole() {
			return Dim{}, false
		}
		if part.Odd == nil {
			for _, d := range part.Digits {
				d.Stride *= inner
				digits = append(digits, d)
			}
			if !part.Whole() && blocks > distattr.MaxRanges/4 {
				return Dim{}, false
			}
			local, _ := g.Bounds(part, sizes[f])
			blocks *= local
			continue
		}
		if slices.ContainsFunc(parts[f+1:], func(d Dim) bool { return !d.Whole() }) ||
			!g.scales(*part.Odd, sizes[f], blocks) {
			return Dim{}, false
		}
		rest, _ := rescale(*part.Odd,
			func(v int64) (int64, bool) { return v * inner, true },
			func(b int64) (int64, bool) { return b * blocks, true })
		rest.Cuts = append(g.Dim(Even(digits...), n).Cuts, rest.Cuts...)
		if g.layout(Dim{Odd: &rest}, n) == nil {
			return Dim{}, false
		}
		return g.Of(rest, n), true
	}
	return Even(digits...), true
}

// scales reports whether d keeps its meaning when each element becomes several,
// and it is repeated in so many blocks. Blocks of unequal length would not.
func (g Grid) scales(d distattr.Dim, n, blocks int64) bool {
	if len(d.Segments) > 0 {
		return blocks == 1 && !slices.ContainsFunc(d.Segments, func(s distattr.Segment) bool {
			return !g.scales(distattr.Dim{Cuts: s.Cuts}, s.Size, 1)
		})
	}
	for i, c := range d.Cuts {
		if c.Blocks > 1 {
			least, most := g.Bounds(g.Of(distattr.Dim{Cuts: d.Cuts[:i]}, n), n)
			if least != most || most%c.Blocks != 0 {
				return false
			}
		}
	}
	return true
}

// Slice views a dim as consecutive ranges of the given sizes laid end to end, and returns the cuts
// of each. Cuts that have no such form are left out.
func (g Grid) Slice(d Dim, sizes []int64) []Dim {
	g.Work.Spend(budget.Shardings, 200*len(sizes))
	out := make([]Dim, len(sizes))
	var n int64
	for _, size := range sizes {
		n += size
	}
	if i := slices.Index(sizes, n); i >= 0 {
		out[i] = d
		return out
	}
	if d.Odd == nil {
		// A digit applies to the slices only if its period divides the size of each, so that each
		// starts at digit 0.
		kept := slices.DeleteFunc(slices.Clone(d.Digits), func(digit Digit) bool {
			return slices.ContainsFunc(sizes, func(size int64) bool { return size%digit.Top() != 0 })
		})
		for i, size := range sizes {
			if size > 0 {
				out[i] = Dim{Digits: kept}
			}
		}
		return out
	}
	segments := d.Odd.Segments
	if cuts := d.Odd.Cuts; len(cuts) == 1 && cuts[0].Blocks > 1 && cuts[0].Blocks <= 256 && n%cuts[0].Blocks == 0 {
		one := cuts[0]
		one.Blocks = 0
		block := distattr.Segment{Size: n / cuts[0].Blocks, Cuts: []distattr.Cut{one}}
		segments = slices.Repeat([]distattr.Segment{block}, int(cuts[0].Blocks))
	}
	pieces := make([][]distattr.Segment, len(sizes))
	var start int64
	for _, seg := range segments {
		overlaps := make([]int64, len(sizes))
		var at int64
		for i, size := range sizes {
			overlaps[i] = max(0, min(at+size, start+seg.Size)-max(at, start))
			at += size
		}
		for i, part := range g.Slice(g.Of(distattr.Dim{Cuts: seg.Cuts}, seg.Size), overlaps) {
			if overlaps[i] > 0 {
				pieces[i] = append(pieces[i], g.segments(part, overlaps[i])...)
			}
		}
		start += seg.Size
	}
	for i := range out {
		out[i] = g.ofSegments(pieces[i])
	}
	return out
}

func (g Grid) segments(d Dim, n int64) []distattr.Segment {
	if d.Odd != nil && len(d.Odd.Segments) > 0 {
		return d.Odd.Segments
	}
	return []distattr.Segment{{Size: n, Cuts: g.Dim(d, n).Cuts}}
}

// Concat is the inverse of Slice. It reports false if the result is past a limit.
func (g Grid) Concat(parts []Dim, sizes []int64) (Dim, bool) {
	var segments []distattr.Segment
	var n int64
	for i, part := range parts {
		g.Work.Spend(budget.Shardings, 200)
		segments, n = append(segments, g.segments(part, sizes[i])...), n+sizes[i]
	}
	d := g.ofSegments(segments)
	return d, d.Odd == nil || g.layout(d, n) != nil
}

// bySegment combines two dims segment by segment. It reports false unless one
// has segments, and both can be said exactly in the same ones.
func (g Grid) bySegment(a, b Dim, n int64, combine func(a, b Dim, n int64) Dim) (Dim, bool) {
	var edges, sizes []int64
	for _, d := range []Dim{a, b} {
		var at int64
		for _, seg := range g.segments(d, n) {
			at += seg.Size
			edges = append(edges, at)
		}
	}
	slices.Sort(edges)
	var last int64
	for _, edge := range slices.Compact(edges) {
		sizes, last = append(sizes, edge-last), edge
	}
	if len(sizes) < 2 {
		return Dim{}, false
	}
	parts := [][]Dim{g.Slice(a, sizes), g.Slice(b, sizes)}
	for i, d := range []Dim{a, b} {
		if again, ok := g.Concat(parts[i], sizes); !ok || !g.Equal(again, d, n) {
			return Dim{}, false
		}
	}
	for i, size := range sizes {
		parts[0][i] = combine(parts[0][i], parts[1][i], size)
	}
	return g.Concat(parts[0], sizes)
}
