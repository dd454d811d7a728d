package aten

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/ops"
)

// defineForEach adds the element-wise ops on lists of tensors, of which optimisers are made.
func defineForEach(t table) {
	const names = `abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1
		floor frac lerp lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin
		sinh sqrt sub tan tanh trunc zero`
	for name := range strings.FieldsSeq(names) {
		t.define("_foreach_"+name, forEach)
	}
	t.define("_foreach_max _foreach_norm", func(c *ops.Call) {
		for k := range c.Outputs {
			c.Give(k, c.Declared[k].DType)
		}
	})
}

// forEach describes an op that combines item i of each list. In place, it writes into the first list and gives nothing.
func forEach(c *ops.Call) {
	n := len(c.Op.Inputs[0].Vars)
	var lists [][]int
	for _, slot := range c.Op.Inputs {
		// A tensor that all items share, or that holds a number for each, stays whole.
		if len(slot.Vars) == n && slot.Name != "scalars" {
			lists = append(lists, ops.Operands(c.Op.Inputs, slot.Name+"*"))
		}
	}
	shapes := make([][]int64, n)
	for i := range shapes {
		for _, list := range lists {
			shapes[i] = c.BroadcastShapes(shapes[i], c.Shape(list[i]))
		}
	}
	dimsOf := sharedDims
	if inPlace(c.Op.Type) {
		dimsOf = separateDims
		c.Updates = lists[0]
	}
	for i, dims := range dimsOf(c, shapes) {
		for _, list := range lists {
			c.BindBroadcast(list[i], dims...)
		}
		if i < len(c.Outputs) {
			c.Give(i, c.Declared[i].DType, dims...)
		}
	}
}

// separateDims returns dims for tensors that are each cut in their own way, except that an axis
// cuts the same dim in all that it cuts. That suits only an op in place, into which the backward pass
// lets no gradient pass: that of an input which is not cut would be summed over the ranks that cut another.
func separateDims(c *ops.Call, shapes [][]int64) [][]ops.Dim {
	var groups []int
	all := make([][]ops.Dim, len(shapes))
	for i, shape := range shapes {
		all[i] = c.NewDims(shape)
		for axis, d := range all[i] {
			if axis == len(groups) {
				groups = append(groups, d[0])
			}
			c.Factors[d[0]].Group = groups[axis]
		}
	}
	return all
}

// sharedDims returns dims for tensors that are all cut alike, in the dims in which they all have one size.
func sharedDims(c *ops.Call, shapes [][]int64) [][]ops.Dim {
	all := make([][]ops.Dim, len(shapes))
	for i, shape := range shapes {
		all[i] = c.WholeDims(shape)
	}
	for axis, size := range shapes[0] {
		differs := func(shape []int64) bool { return axis >= len(shape) || shape[axis] != size }
		if slices.ContainsFunc(shapes, differs) {
			continue
		}
		shared := c.NewDim(size)
		for _, dims := range all {
			dims[axis] = shared
		}
	}
	return all
}
