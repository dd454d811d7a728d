package onnx

import (
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

func defineShapes(t ops.Table) {
	t.Define("Identity", (*ops.Call).Identity)
	t.Define("Reshape", reshape)
	t.Define("Flatten", func(c *ops.Call) {
		shape, axis := c.Shape(0), c.AttrInt("axis", 1)
		if axis < 0 {
			axis += int64(len(shape))
		}
		c.Reshape([]int64{digit.Product(shape[:axis]), digit.Product(shape[axis:])})
	})
	t.Define("Squeeze", func(c *ops.Call) {
		if axes := inputOrAttr(c, 1, "axes"); axes != nil {
			c.Squeeze(c.Axes(axes, c.Rank(0)))
		} else {
			c.Squeeze(nil)
		}
	})
	t.Define("Unsqueeze", func(c *ops.Call) { c.Unsqueeze(inputOrAttr(c, 1, "axes")) })
	t.Define("Transpose", func(c *ops.Call) {
		order := c.Axes(c.AttrInts("perm"), c.Rank(0))
		if len(order) == 0 {
			order = ops.Span(0, c.Rank(0))
			slices.Reverse(order)
		}
		c.Transpose(order)
	})
	t.Define("Expand", func(c *ops.Call) {
		c.Expand(targetShape(c, 1))
		c.SetInput(1, c.LocalShape(0)...)
	})
	t.Define("Tile", func(c *ops.Call) { c.Tile(c.Ints(1)) })
	t.Define("Concat", func(c *ops.Call) { c.Concat(attrAxis(c, 1), c.Present()...) })
	t.Define("Slice", slice)
	t.Define("Split", split)
	t.Define("SplitToSequence", splitToSequence)
	t.Define("SequenceAt", sequenceAt)
	t.Define("Pad", pad)
	t.Define("Trilu", func(c *ops.Call) {
		c.Along(c.Rank(0)-2, c.Rank(0)-1)
		c.LinearIn(0)
	})
}

// targetShape returns the output shape that input k holds, or the declared one if that is no constant.
func targetShape(c *ops.Call, k int) []int64 {
	if c.IsConstant(k) {
		return c.Sizes(k)
	}
	c.In[k].Use = rule.Size
	return c.DeclaredShape(0)
}

func reshape(c *ops.Call) {
	if !c.Has(1) {
		c.Reshape(c.AttrInts("shape"))
		c.SetAttr("shape", c.LocalShape(0)...)
		return
	}
	shape := targetShape(c, 1)
	for i, size := range shape {
		if size == 0 && c.IsConstant(1) && !c.Flag("allowzero") {
			shape[i] = c.Shape(0)[i]
		}
	}
	c.Reshape(shape)
	c.SetInput(1, c.LocalShape(0)...)
	if since(c, 14) {
		c.SetScalarAttr("allowzero", ops.Fixed(1))
	}
}

// slice has the inputs (data, starts, ends, axes, steps), of which old versions have the last four as attributes.
func slice(c *ops.Call) {
	axes := c.Axes(inputOrAttr(c, 3, "axes"), c.Rank(0))
	if len(axes) == 0 && c.Has(1) {
		axes = ops.Span(0, int(min(c.Shape(1)[0], ops.MaxFolded)))
	}
	if c.Has(1) && (!c.IsConstant(1) || !c.IsConstant(2)) {
		c.Resize(c.DeclaredShape(0), func(axis int) bool { return slices.Contains(axes, axis) })
		return
	}
	starts, ends := c.AttrInts("starts"), c.AttrInts("ends")
	steps := inputOrAttr(c, 4, "steps")
	if c.Has(1) {
		starts, ends = c.Sizes(1), c.Sizes(2)
	} else if len(axes) == 0 {
		axes = ops.Span(0, len(starts))
	}
	var ranges []ops.Range
	for i, axis := range axes {
		ranges = append(ranges, c.SliceRange(axis, starts[i], ends[i], ops.ItemOr(steps, i, 1)))
	}
	c.Slice(ranges)
	localStarts, localEnds := c.LocalRanges(ranges, starts, ends)
	if c.Has(1) {
		c.SetInput(1, localStarts...)
		c.SetInput(2, localEnds...)
	} else {
		c.SetAttr("starts", localStarts...)
		c.SetAttr("ends", localEnds...)
	}
}

func split(c *ops.Call) {
	axis := attrAxis(c, 0)
	sizes := c.AttrInts("split")
	if c.Has(1) {
		sizes = c.Sizes(1)
	}
	n, count := c.Shape(0)[axis], int64(len(c.Outputs))
	if len(sizes) == 0 {
		for i := range count {
			piece := (n + count - 1) / count
			sizes = append(sizes, min(max(n-i*piece, 0), piece))
		}
	}
	c.Split(axis, sizes)
	c.RemoveAttrs("num_outputs", "split")
	if since(c, 13) || c.Has(1) {
		c.SetInput(1, c.LocalSegments(axis, sizes)...)
	} else {
		c.SetAttr("split", c.LocalSegments(axis, sizes)...)
	}
}

// splitToSequence gives a sequence the type and sharding of the tensor that it was split from.
func splitToSequence(c *ops.Call) {
	seq := &ops.Sequence{Axis: attrAxis(c, 0)}
	n := c.Shape(0)[seq.Axis]
	switch {
	case !c.Has(1):
		seq.Sizes = chunks(c, n, 1)
		seq.DropsAxis = !keepDims(c)
	case c.Rank(1) == 0:
		seq.Sizes = chunks(c, n, c.Sizes(1)[0])
	default:
		seq.Sizes = c.Sizes(1)
	}
	dims, _ := c.BindSegments(seq.Axis, seq.Sizes)
	c.GiveMoved(rule.Same, dims)
	c.Out[0].Dims = c.In[0].Dims
	c.Outputs[0].Sequence = seq
	if c.Has(1) {
		c.SetInput(1, c.LocalSegments(seq.Axis, seq.Sizes)...)
	}
	c.StaleShapes = true // the declared shape is that of one item
}

// chunks returns the sizes that divide n into pieces of the given size, the last perhaps shorter.
func chunks(c *ops.Call, n, size int64) []int64 {
	if size <= 0 || n/size > 1<<16 {
		c.NoRule("it splits into too many pieces")
	}
	var sizes []int64
	for ; n > 0; n -= size {
		sizes = append(sizes, min(n, size))
	}
	return sizes
}

func sequenceAt(c *ops.Call) {
	seq := c.Inputs[0].Sequence
	if seq == nil {
		c.NoRule("its sequence was not split from one tensor")
	}
	dims, parts := c.BindSegments(seq.Axis, seq.Sizes)
	dims[seq.Axis] = parts[c.Axis(c.Ints(1)[0], len(parts))]
	if seq.DropsAxis {
		dims = ops.Drop(dims, seq.Axis)
	}
	c.GiveMoved(rule.Strided, dims)
}

// pad has the inputs (data, pads, value, axes).
func pad(c *ops.Call) {
	shape, pads := c.Shape(0), inputOrAttr(c, 1, "pads")
	axes := ops.Span(0, len(shape))
	if c.Has(3) {
		axes = c.Axes(c.Ints(3), len(shape))
	}
	touched := make([]bool, len(shape))
	for i, axis := range axes {
		before, after := pads[i], pads[len(axes)+i]
		shape[axis] += before + after
		touched[axis] = before != 0 || after != 0
	}
	c.Resize(shape, func(axis int) bool { return touched[axis] })
}
