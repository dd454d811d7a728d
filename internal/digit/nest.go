package digit

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
)

// CutAgain returns a dim with more cuts after its own, or after those of each of its segments. It leaves d as it is.
func CutAgain(d distattr.Dim, cuts ...distattr.Cut) distattr.Dim {
	if len(d.Segments) == 0 {
		d.Cuts = slices.Concat(d.Cuts, cuts)
		return d
	}
	d.Segments = slices.Clone(d.Segments)
	for i := range d.Segments {
		d.Segments[i].Cuts = slices.Concat(d.Segments[i].Cuts, cuts)
	}
	return d
}

// Nest returns a dim of n elements that has the cuts of both a and b, which are by different spans. Where they
// would cut the same digits of the index, b cuts each of a's pieces. It reports false if no sharding says that.
func (g Grid) Nest(a, b Dim, n int64) (Dim, bool) {
	if a.Whole() {
		return b, true
	}
	if a.Odd == nil && b.Odd == nil {
		if digits, ok := nestDigits(a.Digits, b.Digits); ok {
			return Even(digits...), true
		}
	}
	outer, inner := g.Dim(a, n), g.Dim(b, n)
	if len(inner.Segments) > 0 {
		return Dim{}, false
	}
	outer = CutAgain(outer, inner.Cuts...)
	if (distattr.Sharding{Dims: []distattr.Dim{outer}}).Check(g.Mesh, []int64{n}) != nil {
		return Dim{}, false
	}
	return g.Of(outer, n), true
}

// nestDigits moves each inner digit below the ones that it would overlap.
func nestDigits(outer, inner []Digit) ([]Digit, bool) {
	all := slices.Clone(outer)
	for _, d := range inner {
		top := d.Top()
		for _, e := range Even(all...).Digits {
			if e.Stride < top && top < e.Top()*d.Size() {
				top = e.Stride
			}
		}
		d.Stride = top / d.Size()
		clashes := func(e Digit) bool { return e.Stride%top != 0 && d.Stride%e.Top() != 0 }
		if top%d.Size() != 0 || slices.ContainsFunc(all, clashes) {
			return nil, false
		}
		all = append(all, d)
	}
	return all, true
}
