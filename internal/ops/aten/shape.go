package aten

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

func defineShapes(t table) {
	t.define("alias lift_fresh", (*ops.Call).Identity)
	t.define("detach", func(c *ops.Call) {
		c.Identity()
		c.NoGradient = true
	})
	t.define("reshape flatten unflatten", reshape)
	t.define("view _unsafe_view", func(c *ops.Call) {
		if c.DType(0) != outType(c) {
			batchedOver(c, ops.Span(0, c.Rank(0)-1)...)
			return
		}
		reshape(c)
		c.View = rule.Same // PyTorch has made sure that it needs no copy
	})
	t.define("view_as_real", func(c *ops.Call) { c.Give(0, outType(c), append(c.BindNew(0), c.WholeDim(2))...) })
	t.define("view_as_complex", func(c *ops.Call) { c.Give(0, outType(c), c.BindNew(0)[:c.Rank(0)-1]...) })
	t.define("unsqueeze", func(c *ops.Call) { c.Unsqueeze([]int64{c.AttrInt("dim", 0)}) })
	t.define("squeeze", func(c *ops.Call) {
		if c.Op.Attrs["dim"] == nil || c.Rank(0) == 0 {
			c.Squeeze(nil)
			return
		}
		c.SqueezeAmong(c.Axes(c.AttrInts("dim"), c.Rank(0)))
	})
	t.define("permute", func(c *ops.Call) { c.Transpose(c.Axes(c.AttrInts("dims"), c.Rank(0))) })
	t.define("transpose", func(c *ops.Call) {
		c.Transpose(swapped(c.Rank(0), c.AttrDim("dim0", 0), c.AttrDim("dim1", 0)))
	})
	t.define("t", func(c *ops.Call) { c.Transpose(swapped(c.Rank(0), 0, 1)) })
	t.define("expand broadcast_to", func(c *ops.Call) {
		c.Expand(c.DeclaredShape(0))
		localShape(c, "size")
	})
	t.define("broadcast_tensors", func(c *ops.Call) {
		dims := c.Pointwise(c.DType(0), c.Present()...)
		for k := range c.Outputs {
			c.Give(k, c.DType(k), dims...)
		}
		c.Elementwise = false
	})
	t.define("repeat", repeat)
	t.define("repeat_interleave", repeatInterleave)
	t.define("pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d", pad)
}

// reshape runs as aten.reshape, since a shard may have strides that a view refuses.
func reshape(c *ops.Call) {
	c.Reshape(c.DeclaredShape(0))
	c.RunAs("aten.reshape.default")
	c.RemoveAttrs("size", "sizes", "dim", "start_dim", "end_dim", "dtype")
	c.SetAttr("shape", c.LocalShape(0)...)
}

// swapped returns the order of dims in which a and b have changed places.
func swapped(rank, a, b int) []int {
	order := ops.Span(0, rank)
	if rank > 1 {
		order[a], order[b] = order[b], order[a]
	}
	return order
}

func repeat(c *ops.Call) {
	shape := c.DeclaredShape(0)
	dims := c.BindNew(0)
	added := len(shape) - len(dims)
	for i, d := range dims {
		repeats := shape[added+i] / max(c.Size(d), 1)
		dims[i] = slices.Concat(c.WholeDim(repeats), d)
	}
	c.GiveMoved(rule.Copies, append(c.WholeDims(shape[:added]), dims...))
}

func repeatInterleave(c *ops.Call) {
	if len(c.Inputs) > 1 || c.Op.Attrs["dim"] == nil {
		batchedOver(c)
		return
	}
	dims := c.BindNew(0)
	axis := c.AttrDim("dim", 0)
	repeated := slices.Concat(dims[axis], c.WholeDim(c.AttrInt("repeats", 1)))
	c.GiveMoved(rule.Copies, ops.Replace(dims, axis, repeated))
	c.RemoveAttrs("output_size")
}

// pad has a pair of sizes for each of the last dims, starting with the very last.
func pad(c *ops.Call) {
	rank := c.Rank(0)
	name := "pad"
	if c.Op.Attrs[name] == nil {
		name = "padding"
	}
	if expressions, ok := c.Op.Attrs[name].([]string); ok {
		batchedOver(c, ops.Span(0, rank-len(expressions)/2)...)
		return
	}
	pads := c.AttrInts(name)
	c.Resize(c.DeclaredShape(0), func(axis int) bool {
		i := 2 * (rank - 1 - axis)
		return i < len(pads) && (pads[i] != 0 || pads[i+1] != 0)
	})
}
