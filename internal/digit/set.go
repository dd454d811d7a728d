package digit

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/convert"
)

// A Set is some digits of the mesh's coordinates. Its spans are sorted by axis,
// major first, and no two of them overlap or touch. It is immutable.
type Set []Span

// Cover returns the least set that has each of the spans as a part.
func Cover(spans ...Span) Set {
	var set Set
	for _, s := range spans {
		if s.Size() == 1 {
			continue
		}
		joins := func(t Span) bool { return s.Overlaps(t) || s.Axis == t.Axis && (s.Lo == t.Hi || s.Hi == t.Lo) }
		for i := slices.IndexFunc(set, joins); i >= 0; i = slices.IndexFunc(set, joins) {
			s.Lo = GCD(s.Lo, set[i].Lo)
			s.Hi = s.Hi / GCD(s.Hi, set[i].Hi) * set[i].Hi
			set = slices.Delete(set, i, i+1)
		}
		set = append(set, s)
	}
	slices.SortFunc(set, func(a, b Span) int { return cmp.Or(a.Axis-b.Axis, cmp.Compare(b.Hi, a.Hi)) })
	return set
}

// Plus returns the cover of both sets.
func (s Set) Plus(t Set) Set {
	switch {
	case len(t) == 0 || slices.Equal(s, t):
		return s
	case len(s) == 0:
		return t
	}
	return Cover(slices.Concat(s, t)...)
}

// Minus returns the digits of s that are independent of t. Where two spans divide
// an axis in ways that do not nest, as 2x3 and 3x2 do, that is none of them.
func (s Set) Minus(t Set) Set {
	for _, taken := range t {
		if !slices.ContainsFunc(s, taken.Overlaps) {
			continue
		}
		var rest Set
		for _, span := range s {
			inside := func(edge int64) bool { return edge%span.Lo == 0 && span.Hi%edge == 0 }
			if !span.Overlaps(taken) {
				rest = append(rest, span)
				continue
			}
			if taken.Hi < span.Hi && inside(taken.Hi) {
				rest = append(rest, Span{span.Axis, taken.Hi, span.Hi})
			}
			if taken.Lo > span.Lo && inside(taken.Lo) {
				rest = append(rest, Span{span.Axis, span.Lo, taken.Lo})
			}
		}
		s = rest
	}
	return s
}

// Has reports whether each span of t is a part of one of s.
func (s Set) Has(t Set) bool { return slices.Equal(s.Plus(t), s) }

// Size returns the number of values that the digits take together.
func (s Set) Size() int64 {
	n := int64(1)
	for _, span := range s {
		n *= span.Size()
	}
	return n
}

// Axes returns a bit for each axis that the set has a part of.
func (s Set) Axes() (axes uint32) {
	for _, span := range s {
		axes |= 1 << span.Axis
	}
	return axes
}

// Index returns the number that the digits form at some coordinates, from 0 up to Size.
func (s Set) Index(coords []int) (index int64) {
	for _, span := range s {
		index = index*span.Size() + int64(coords[span.Axis])/span.Lo%span.Size()
	}
	return index
}

// With returns the coordinates that differ from coords only in the set's digits, and in which those form index.
func (s Set) With(coords []int, index int64) []int {
	coords = slices.Clone(coords)
	for _, span := range slices.Backward(s) {
		old := int64(coords[span.Axis]) / span.Lo % span.Size()
		coords[span.Axis] += int((index%span.Size() - old) * span.Lo)
		index /= span.Size()
	}
	return coords
}

// All returns every digit of the mesh.
func (g Grid) All() Set {
	spans := make([]Span, g.NumAxes())
	for axis := range spans {
		spans[axis] = g.Span(distattr.Part{Axis: axis})
	}
	return Cover(spans...)
}

// Pending returns the digits as partial axes that await op.
func (g Grid) Pending(s Set, op distattr.Reduce) []distattr.Partial {
	return convert.Each(s, func(span Span) distattr.Partial { return distattr.Partial{Part: g.Part(span), Op: op} })
}

// A Usage says what a sharding does with the digits of its mesh. Along all the others it is replicated.
type Usage struct {
	// Dims holds the digits that cut each dim, and Cut those of all dims.
	Dims []Set
	Cut  Set
	// Partial holds all the partial digits, Averaged those that await a mean,
	// and Nonlinear those that await another reduction than that or a sum.
	Partial, Averaged, Nonlinear Set
	// NonlinearOp is that other reduction.
	NonlinearOp distattr.Reduce
	// Copied lists the segments that are replicated along digits which cut other segments of their dim.
	Copied []Copied
}

// A Copied is a segment of which several ranks hold the same part, although they differ in the rest of its dim.
type Copied struct {
	Dim int
	distattr.Range
	// Along holds the digits in which those ranks differ, and Most is the most that a rank holds of the segment.
	Along Set
	Most  int64
}

// Used returns the digits along which ranks hold different things.
func (u *Usage) Used() Set { return u.Cut.Plus(u.Partial) }

// Usage analyses a checked sharding of a shape.
func (g Grid) Usage(s distattr.Sharding, shape []int64) *Usage {
	u := &Usage{Dims: make([]Set, len(s.Dims))}
	for i, written := range s.Dims {
		d := g.Of(written, shape[i])
		u.Dims[i] = Cover(g.Spans(d)...)
		u.Cut = u.Cut.Plus(u.Dims[i])
		if d.Odd == nil {
			continue
		}
		var start int64
		for _, segment := range d.Odd.Segments {
			own := g.Of(distattr.Dim{Cuts: segment.Cuts}, segment.Size)
			if along := u.Dims[i].Minus(Cover(g.Spans(own)...)); len(along) > 0 {
				_, most := g.Bounds(own, segment.Size)
				indexes := distattr.Range{Start: start, Stop: start + segment.Size}
				u.Copied = append(u.Copied, Copied{i, indexes, along, most})
			}
			start += segment.Size
		}
	}
	for _, p := range s.Partial {
		digits := Cover(g.Span(p.Part))
		u.Partial = u.Partial.Plus(digits)
		switch p.Op {
		case distattr.Sum:
		case distattr.Avg:
			u.Averaged = u.Averaged.Plus(digits)
		default:
			u.Nonlinear = u.Nonlinear.Plus(digits)
			u.NonlinearOp = p.Op
		}
	}
	return u
}
