package onnx

import (
	"math"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func defineImages(t ops.Table) {
	t.Define("Conv", func(c *ops.Call) { giveConv(c, bindConv(c)) })
	t.Define("ConvTranspose", func(c *ops.Call) {
		giveConv(c, c.BindConv(c.AttrInt("group", 1), true, transposedSizes(c)))
	})
	t.Define("MaxPool AveragePool LpPool", func(c *ops.Call) {
		dims := pool(c)
		c.Give(1, program.Int64, dims...)
		if len(c.Outputs) > 1 && c.Outputs[1] != nil {
			c.KeepWhole(dims...) // its indices count through the whole tensor
		}
	})
	t.Define("GlobalAveragePool", globalPool(distattr.Avg))
	t.Define("GlobalMaxPool", globalPool(distattr.Max))
	t.Define("GlobalLpPool", globalPool(ops.NoPartial))
	t.Define("Resize", func(c *ops.Call) {
		if since(c, 11) {
			resize(c, 2, 3)
		} else {
			resize(c, 1, -1)
		}
	})
	t.Define("Upsample", func(c *ops.Call) { resize(c, 1, -1) })
	t.Define("DepthToSpace SpaceToDepth", func(c *ops.Call) {
		s, b := c.Shape(0), c.AttrInt("blocksize", 1)
		shape := []int64{s[0], s[1] / (b * b), s[2] * b, s[3] * b}
		if c.Op.Type == "SpaceToDepth" {
			shape = []int64{s[0], s[1] * b * b, s[2] / b, s[3] / b}
		}
		c.Resize(shape, func(axis int) bool { return axis > 0 })
	})
	t.Define("GridSample", func(c *ops.Call) {
		dims := c.BindNew(0)
		grid := c.Shape(1)
		points := c.NewDims(grid[1 : len(grid)-1])
		c.Bind(1, slices.Concat(dims[:1], points, c.WholeDims(grid[len(grid)-1:]))...)
		c.Give(0, c.DType(0), slices.Concat(dims[:2], points)...)
	})
}

func bindConv(c *ops.Call) ops.ConvDims {
	return c.BindConv(c.AttrInt("group", 1), false, window(c, c.Shape(1)[2:]).OutputSizes(c.Shape(0)[2:]))
}

// pool describes pooling by a window, and returns the result's dims.
func pool(c *ops.Call) []ops.Dim {
	return c.Pool(window(c, c.AttrInts("kernel_shape")).OutputSizes(c.Shape(0)[2:]))
}

func giveConv(c *ops.Call, conv ops.ConvDims) {
	c.GiveConv(conv)
	c.SetScalarAttr("group", conv.Groups)
}

func window(c *ops.Call, kernel []int64) ops.Window {
	w := ops.Window{
		Kernel:    kernel,
		Strides:   c.AttrInts("strides"),
		Dilations: c.AttrInts("dilations"),
		Ceil:      c.Flag("ceil_mode"),
	}
	if mode := c.AttrText("auto_pad", "NOTSET"); mode != "VALID" {
		w.Pads = c.AttrInts("pads")
		w.Same = strings.HasPrefix(mode, "SAME")
	}
	return w
}

// transposedSizes returns the spatial sizes of a ConvTranspose's result.
func transposedSizes(c *ops.Call) []int64 {
	sizes := c.Shape(0)[2:]
	w := window(c, c.Shape(1)[2:])
	if stated := c.AttrInts("output_shape"); stated != nil {
		return stated[len(stated)-len(sizes):]
	}
	for i, n := range sizes {
		stride := ops.ItemOr(w.Strides, i, 1)
		if w.Same {
			sizes[i] = n * stride
			continue
		}
		reach := (w.Kernel[i]-1)*ops.ItemOr(w.Dilations, i, 1) + 1
		extra := ops.ItemOr(c.AttrInts("output_padding"), i, 0)
		padding := ops.ItemOr(w.Pads, i, 0) + ops.ItemOr(w.Pads, len(sizes)+i, 0)
		sizes[i] = (n-1)*stride + reach + extra - padding
	}
	return sizes
}

func globalPool(op distattr.Reduce) ops.Builder {
	return func(c *ops.Call) { c.PlainReduce(c.DType(0), op, ops.Span(2, c.Rank(0)), true) }
}

// resize describes an interpolation, given which inputs hold its scales and its sizes.
func resize(c *ops.Call, scales, sizes int) {
	from := c.Shape(0)
	shape := slices.Clone(from)
	axes := c.Axes(c.AttrInts("axes"), len(from))
	if len(axes) == 0 {
		axes = ops.Span(0, len(from))
	}
	mode := c.AttrText("coordinate_transformation_mode", "")
	stretches := c.AttrText("keep_aspect_ratio_policy", "stretch") == "stretch"
	touched := make([]bool, len(from))
	for _, axis := range axes {
		// These modes move an index even along a dim that keeps its size.
		touched[axis] = strings.HasPrefix(mode, "tf_") || !stretches
	}
	switch {
	case c.IsConstant(sizes) && len(c.Inputs[sizes].Elements) > 0 && stretches:
		for i, size := range c.Sizes(sizes) {
			shape[axes[i]] = size
		}
	case c.IsConstant(scales) && len(c.Inputs[scales].Elements) > 0:
		for i, scale := range c.Inputs[scales].Elements {
			axis := axes[i]
			scaled := float32(float64(from[axis]) * scale.Float)
			shape[axis] = ops.FromFloat(math.Floor(float64(scaled))).Int
			touched[axis] = touched[axis] || scale.Float != 1
		}
	default:
		shape = c.DeclaredShape(0)
		for _, axis := range axes {
			touched[axis] = true
		}
	}
	dims := c.Resize(shape, func(axis int) bool { return touched[axis] })
	c.KeepNonEmpty(dims...)
	if c.Has(sizes) && digit.Product(c.Shape(sizes)) > 0 && stretches {
		c.SetInput(sizes, convert.Each(ops.Pick(dims, axes), c.LocalSize)...)
	}
}
