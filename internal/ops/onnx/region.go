package onnx

import (
	"slices"

	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
)

// defineRegions adds the ops that sample, crop or assemble parts of images.
func defineRegions(t ops.Table) {
	t.Define("RoiAlign", func(c *ops.Call) {
		boxes := poolBoxes(c, []int64{c.AttrInt("output_height", 1), c.AttrInt("output_width", 1)})
		c.Bind(2, boxes)
	})
	t.Define("MaxRoiPool", func(c *ops.Call) { poolBoxes(c, c.AttrInts("pooled_shape")) })
	t.Define("AffineGrid", func(c *ops.Call) {
		batch, sizes := c.BindNew(0)[0], c.Sizes(1)
		c.Give(0, c.DType(0), slices.Concat([]ops.Dim{batch}, c.WholeDims(append(sizes[2:], c.Shape(0)[1])))...)
		local := convert.Each(sizes, ops.Fixed)
		local[0] = c.LocalSize(batch)
		c.SetInput(1, local...)
	})
	t.Define("CenterCropPad", func(c *ops.Call) {
		axes := c.Axes(c.AttrInts("axes"), c.Rank(0))
		if len(axes) == 0 {
			axes = ops.Span(0, c.Rank(0))
		}
		shape := sizesOr(c, func() []int64 {
			shape := c.Shape(0)
			for i, size := range c.Ints(1) {
				shape[axes[i]] = size
			}
			return shape
		}, 1)
		c.Resize(shape, func(axis int) bool { return slices.Contains(axes, axis) })
	})
	t.Define("Col2Im", func(c *ops.Call) {
		shape, block := c.Shape(0), digit.Product(c.Ints(2))
		batch, channels := c.NewDim(shape[0]), c.NewDim(shape[1]/block)
		c.Bind(0, batch, slices.Concat(channels, c.WholeDim(block)), c.WholeDim(shape[2]))
		c.Give(0, c.DType(0), append([]ops.Dim{batch, channels}, c.WholeDims(c.Ints(1))...)...)
	})
	t.Define("MaxUnpool", func(c *ops.Call) { // its indices count through the whole tensor
		c.Constant(c.DType(0), sizesOr(c, func() []int64 { return unpooledShape(c) }, 2), nil)
	})
	t.Define("DeformConv", deformedConv)
}

// poolBoxes describes an op that pools each channel of input 0 over the boxes in input 1, and returns their dim.
func poolBoxes(c *ops.Call, spatial []int64) ops.Dim {
	channels, boxes := c.BindNew(0)[1], c.BindNew(1)[0]
	c.Give(0, c.DType(0), append([]ops.Dim{boxes, channels}, c.WholeDims(spatial)...)...)
	return boxes
}

func unpooledShape(c *ops.Call) []int64 {
	if c.Has(2) {
		return c.Ints(2)
	}
	shape, w := c.Shape(0), window(c, c.AttrInts("kernel_shape"))
	for i, kernel := range w.Kernel {
		padding := ops.ItemOr(w.Pads, i, 0) + ops.ItemOr(w.Pads, len(w.Kernel)+i, 0)
		shape[2+i] = (shape[2+i]-1)*ops.ItemOr(w.Strides, i, 1) + kernel - padding
	}
	return shape
}

// deformedConv has the inputs (X, W, offsets, bias, mask).
func deformedConv(c *ops.Call) {
	batch, channels := c.BindNew(0)[0], c.BindNew(1)[0]
	c.KeepNonEmpty(channels)
	if c.AttrInt("group", 1) != 1 {
		c.KeepWhole(channels)
	}
	bindLeading(c, 2, batch)
	c.BindPerChannel(channels, 3)
	bindLeading(c, 4, batch)
	c.CountProductOf([]int{0, 1}, slices.Concat(c.Shape(0)[:1], c.Shape(1), c.Shape(2)[2:])...)
	c.Give(0, c.DType(0), append([]ops.Dim{batch, channels}, c.WholeDims(c.Shape(2)[2:])...)...)
}
