package ops

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/rule"
)

// This file has the shared builders of ops that give the elements of input 0 another shape or order.

// GiveMoved gives the output of an op that only moves input 0's elements. view says how the two share memory.
func (c *Call) GiveMoved(view rule.View, dims []Dim) {
	c.Give(0, c.DType(0), dims...)
	c.LinearIn(0)
	c.View = view
}

// Identity describes an op that returns its input.
func (c *Call) Identity() {
	c.GiveMoved(rule.Same, c.BindNew(0))
	c.KeepElements()
	if c.Outputs[0] != nil {
		c.Outputs[0].Sequence = c.Inputs[0].Sequence
	}
}

// Reshape describes a reshape to the target, in which one size may be -1.
func (c *Call) Reshape(target []int64) {
	from, to := c.Shape(0), c.resolveTarget(target)
	if digit.Product(from) == 0 {
		c.GiveMoved(rule.Reshaped, c.WholeDims(to))
		return
	}
	in, out := c.commonFactors(from, to)
	// Splitting the last dim is how a model makes its heads.
	if len(in) > 0 && len(out) > 1 {
		split, last := in[len(in)-1], out[len(out)-1]
		if len(split) > 1 && len(last) == 1 && slices.Contains(split, last[0]) {
			c.Factors[last[0]].Unit = "head"
		}
	}
	c.Bind(0, in...)
	view := rule.Reshaped
	isOne := func(size int64) bool { return size == 1 }
	if slices.Equal(slices.DeleteFunc(from, isOne), slices.DeleteFunc(to, isOne)) {
		view = rule.Same
	}
	c.GiveMoved(view, out)
	c.KeepElements()
}

// resolveTarget fills in the -1 of a reshape's target.
func (c *Call) resolveTarget(target []int64) []int64 {
	from, shape := c.Shape(0), slices.Clone(target)
	free := slices.Index(shape, -1)
	if free >= 0 {
		shape[free] = 1
	}
	n, err := distattr.Elements(shape)
	if free >= 0 && n > 0 {
		shape[free] = digit.Product(from) / n
		n *= shape[free]
	}
	if err != nil || n != digit.Product(from) {
		c.Fail("it cannot reshape %v to %v", from, target)
	}
	return shape
}

// commonFactors returns dims for two shapes with the same number of elements, which
// share factors from the major end: [4, 6] and [8, 3] become (a, b c) and (a b, c).
func (c *Call) commonFactors(from, to []int64) (in, out []Dim) {
	in, out = make([]Dim, len(from)), make([]Dim, len(to))
	// left and right hold the part of each size that has no factor yet.
	left, right := slices.Clone(from), slices.Clone(to)
	for i, j := 0, 0; i < len(left) && j < len(right); {
		common := digit.GCD(left[i], right[j])
		switch {
		case from[i] == 1 && to[j] == 1:
			// A cut of one element leaves the other ranks nothing, on both sides alike.
			d := c.NewDim(1)
			c.Factors[d[0]].Whole = false
			in[i], out[j] = d, d
			i++
			j++
		case left[i] == 1:
			i++
		case right[j] == 1:
			j++
		case common > 1:
			d := c.NewDim(common)
			in[i] = append(in[i], d...)
			out[j] = append(out[j], d...)
			left[i] /= common
			right[j] /= common
		default:
			// Nothing lines up until both sides have covered the same number of elements.
			for a, b := int64(1), int64(1); a != b || a == 1; {
				if a <= b {
					in[i] = append(in[i], c.WholeDim(left[i])...)
					a *= left[i]
					i++
				} else {
					out[j] = append(out[j], c.WholeDim(right[j])...)
					b *= right[j]
					j++
				}
			}
		}
	}
	return in, out
}

// Squeeze drops the given dims, which must have size 1, or for nil all that do.
func (c *Call) Squeeze(axes []int) {
	for _, a := range axes {
		if c.Shape(0)[a] != 1 {
			c.Fail("it cannot squeeze dim %d of shape %v", a, c.Shape(0))
		}
	}
	if axes == nil {
		axes = Span(0, c.Rank(0))
	}
	c.SqueezeAmong(axes)
}

// SqueezeAmong drops those of the given dims that have size 1. It changes axes.
func (c *Call) SqueezeAmong(axes []int) {
	dims := c.BindNew(0)
	// A rank whose shard had size 1 in one of the larger dims would drop that too.
	c.KeepWhole(Pick(dims, axes)...)
	ones := slices.DeleteFunc(axes, func(a int) bool { return c.Size(dims[a]) != 1 })
	c.GiveMoved(rule.Same, Drop(dims, ones...))
	c.KeepElements()
}

// Unsqueeze inserts dims of size 1, at the given axes of the result.
func (c *Call) Unsqueeze(axes []int64) {
	dims := c.BindNew(0)
	for _, a := range slices.Sorted(slices.Values(c.Axes(axes, len(dims)+len(axes)))) {
		dims = slices.Insert(dims, a, nil)
	}
	c.GiveMoved(rule.Same, dims)
	c.KeepElements()
}

// Transpose describes a permutation of dims: dim i of the result is dim order[i] of the input.
func (c *Call) Transpose(order []int) {
	if !slices.Equal(slices.Sorted(slices.Values(order)), Span(0, c.Rank(0))) {
		c.Fail("%v is no order of %d dims", order, c.Rank(0))
	}
	view := rule.Strided
	if slices.IsSorted(order) {
		view = rule.Same
	}
	c.GiveMoved(view, Pick(c.BindNew(0), order))
	c.Fold(0, []int{0}, func(index []int64) Num {
		from := make([]int64, len(index))
		for i, a := range order {
			from[a] = index[i]
		}
		return c.Inputs[0].At(from)
	})
}

// Expand broadcasts the input with a shape.
func (c *Call) Expand(shape []int64) {
	dims := c.NewDims(c.BroadcastShapes(c.Shape(0), shape))
	c.BindBroadcast(0, dims...)
	view := rule.Strided
	if digit.Product(c.ShapeOf(dims)) == digit.Product(c.Shape(0)) {
		view = rule.Same
	}
	c.GiveMoved(view, dims)
	c.Fold(0, []int{0}, c.Inputs[0].At)
}

// Tile repeats the input along each dim.
func (c *Call) Tile(repeats []int64) {
	dims := c.BindNew(0)
	for i := range dims {
		dims[i] = slices.Concat(c.WholeDim(repeats[i]), dims[i])
	}
	c.GiveMoved(rule.Copies, dims)
}

// Resize describes an op that gives the input another shape of the same rank, as padding
// does. A dim can be cut if it keeps its size and is not touched. It returns the result's dims.
func (c *Call) Resize(shape []int64, touched func(axis int) bool) []Dim {
	dims := c.BindNew(0)
	for i, size := range shape {
		if touched(i) || size != c.Size(dims[i]) {
			c.KeepWhole(dims[i])
			dims[i] = c.WholeDim(size)
		}
	}
	c.Give(0, c.DType(0), dims...)
	return dims
}
