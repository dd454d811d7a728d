package strategy

import (
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/rule"
)

// This file lets a dim of which an op uses only one range keep its cut, although the
// other segments have no cut of their own.

// A widened is a cut of a whole dim, and the cut of its window that goes with it.
type widened struct {
	factor       int
	dim, ofRange digit.Dim
}

// window returns the factor of a dim's one used range, where it starts, and the dim's size.
func (a *assignment) window(d rule.Dim) (factor int, start, size int64) {
	sizes := a.sizes(d)
	return d.Factors[1], sizes[0], sizes[0] + sizes[1] + sizes[2]
}

// offerWindow offers a dim's cut to its used range, and reports whether that took it as it is.
func (a *assignment) offerWindow(d rule.Dim, cut digit.Dim) bool {
	f, start, size := a.window(d)
	ofRange, ok := a.grid(a.mesh).Window(cut, size, start, a.rule.Factors[f].Size)
	if !ok || !a.factors[f].Whole() {
		return false
	}
	before := a.widened
	a.widened = append(slices.Clip(before), widened{f, cut, ofRange})
	a.offer(f, ofRange)
	if a.factors[f].Whole() || !identical(a.factors[f], ofRange) {
		a.widened = before
		return false
	}
	return true
}

// widen returns the cut of a dim with a window, and false if it has to be put together from its segments.
func (a *assignment) widen(d rule.Dim) (digit.Dim, bool) {
	f, start, size := a.window(d)
	if !a.factors[d.Factors[0]].Whole() || !a.factors[d.Factors[2]].Whole() {
		return digit.Dim{}, false
	}
	for _, w := range a.widened {
		if w.factor == f && identical(w.ofRange, a.factors[f]) {
			return w.dim, true
		}
	}
	return a.grid(a.mesh).Widen(a.factors[f], size, start, a.rule.Factors[f].Size)
}
