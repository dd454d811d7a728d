package ops

import "slices"

// This file has small functions on lists of axes, dims and sizes.

// Span returns from, from+1, ... up to but not including to.
func Span(from, to int) []int {
	var list []int
	for i := from; i < to; i++ {
		list = append(list, i)
	}
	return list
}

// Replace returns a copy of dims that has d at index i.
func Replace(dims []Dim, i int, d Dim) []Dim {
	dims = slices.Clone(dims)
	dims[i] = d
	return dims
}

// Pick returns the dims at the axes, in their order.
func Pick(dims []Dim, axes []int) []Dim {
	picked := make([]Dim, len(axes))
	for i, a := range axes {
		picked[i] = dims[a]
	}
	return picked
}

// Drop returns dims without those at the axes.
func Drop(dims []Dim, axes ...int) []Dim { return Reduced(dims, axes, false) }

// Reduced returns the dims that a reduction over the axes leaves. With keepDims, those axes remain with size 1.
func Reduced(dims []Dim, axes []int, keepDims bool) []Dim {
	var out []Dim
	for i, d := range dims {
		if !slices.Contains(axes, i) {
			out = append(out, d)
		} else if keepDims {
			out = append(out, nil)
		}
	}
	return out
}

// ItemOr returns list[i], or otherwise if the list is empty.
func ItemOr(list []int64, i int, otherwise int64) int64 {
	if len(list) == 0 {
		return otherwise
	}
	return list[i]
}
