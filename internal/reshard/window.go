package reshard

import (
	"encoding/binary"
	"slices"

	"github.com/distattr/distattrd/distattr"
)

// A Window says which elements of a source go where in a target.
type Window struct {
	// Dims has an entry for each dim of the target.
	Dims []WindowDim
	// SourceStart is the first element taken, in the source's dims. Along a
	// source dim that no entry of Dims names, only that index is taken.
	SourceStart []int64
}

// A WindowDim is Size indexes of a target dim, Step apart from Start on.
type WindowDim struct {
	Start, Size, Step int64
	// Source is the source dim that runs along it, with indexes that are
	// SourceStep apart, or -1 if the window is one element thick.
	Source     int
	SourceStep int64
}

// Whole returns the window of a source that is the whole target.
func Whole(shape []int64) Window {
	w := Window{make([]WindowDim, len(shape)), make([]int64, len(shape))}
	for i, size := range shape {
		w.Dims[i] = WindowDim{Size: size, Step: 1, Source: i, SourceStep: 1}
	}
	return w
}

// Equal reports whether two windows are written alike.
func (w Window) Equal(other Window) bool {
	return slices.Equal(w.Dims, other.Dims) && slices.Equal(w.SourceStart, other.SourceStart)
}

// AppendKey appends bytes that tell w from any other window between the same tensors.
func (w Window) AppendKey(key []byte) []byte {
	for _, d := range w.Dims {
		for _, n := range [...]int64{d.Start, d.Size, d.Step, int64(d.Source), d.SourceStep} {
			key = binary.AppendVarint(key, n)
		}
	}
	for _, start := range w.SourceStart {
		key = binary.AppendVarint(key, start)
	}
	return key
}

func (w Window) fixedDims() (fixed []int) {
	for dim := range w.SourceStart {
		if !slices.ContainsFunc(w.Dims, func(d WindowDim) bool { return d.Source == dim }) {
			fixed = append(fixed, dim)
		}
	}
	return fixed
}

// strided reports whether neighbours at one end are apart at the other, so that each index is a box of its own.
func (d WindowDim) strided() bool { return d.Step > 1 || d.SourceStep > 1 }

// steps returns the i below count for which start+i*step lies in r.
func steps(r distattr.Range, start, step, count int64) distattr.Range {
	before := func(index int64) int64 { return min((max(index-start, 0)+step-1)/step, count) }
	return distattr.Range{Start: before(r.Start), Stop: before(r.Stop)}
}

func allSteps(ranges []distattr.Range, start, step, count int64) []distattr.Range {
	out := make([]distattr.Range, len(ranges))
	for i, r := range ranges {
		out[i] = steps(r, start, step, count)
	}
	return out
}
