package aten

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

func defineSlices(t table) {
	t.define("slice", func(c *ops.Call) {
		axis := c.AttrDim("dim", 0)
		if hasSymbolicBounds(c) {
			batchedOver(c, except(c.Rank(0), axis)...)
			c.View = rule.Strided
			return
		}
		start, end := c.AttrInt("start", 0), c.AttrInt("end", math.MaxInt64)
		r := c.SliceRange(axis, start, end, c.AttrInt("step", 1))
		c.Slice([]ops.Range{r})
		localBounds(c, r)
	})
	t.define("slice_backward", func(c *ops.Call) {
		batchedOver(c, except(c.Rank(0), c.AttrDim("dim", 0))...)
		c.LinearIn(0)
		localShape(c, "input_sizes")
	})
	t.define("slice_scatter", sliceScatter)
	t.define("select", selectOne)
	t.define("select_backward", func(c *ops.Call) {
		axis := c.Axis(c.AttrInt("dim", 0), c.Rank(0)+1)
		c.GiveMoved(rule.Copies, slices.Insert(c.BindNew(0), axis, c.WholeDim(c.DeclaredShape(0)[axis])))
		localShape(c, "input_sizes")
	})
	t.define("select_scatter", func(c *ops.Call) {
		axis := c.AttrDim("dim", 0)
		c.Bind(1, ops.Drop(c.Along(axis), axis)...)
		c.LinearInAll()
	})
	t.define("split split_with_sizes chunk unsafe_split", func(c *ops.Call) {
		axis := c.AttrDim("dim", 0)
		sizes := make([]int64, len(c.Outputs))
		for k := range sizes {
			sizes[k] = c.DeclaredShape(k)[axis]
		}
		c.Split(axis, sizes)
		c.RunAs("aten.split_with_sizes.default")
		c.RemoveAttrs("split_size", "chunks")
		c.SetAttr("split_sizes", c.LocalSegments(axis, sizes)...)
	})
	t.define("unbind", func(c *ops.Call) {
		axis := c.AttrDim("dim", 0)
		dims := ops.Drop(c.BindNew(0), axis)
		for k := range c.Outputs {
			c.Give(k, c.DType(0), dims...)
		}
		c.View = rule.Strided
	})
	t.define("cat concat", func(c *ops.Call) {
		// PyTorch passes over a tensor of shape [0], whatever the others' ranks.
		inputs := slices.DeleteFunc(c.Present(), func(k int) bool { return slices.Equal(c.Shape(k), []int64{0}) })
		if len(inputs) == 0 {
			c.Give(0, c.DType(0), c.WholeDim(0))
			return
		}
		c.Concat(c.Axis(c.AttrInt("dim", 0), c.Rank(inputs[0])), inputs...)
	})
	t.define("stack", func(c *ops.Call) { c.Stack(c.AttrInt("dim", 0)) })
}

// selectOne drops a dim at one index. If that dim is cut, the rank that has the index gives it, and the others zeros.
func selectOne(c *ops.Call) {
	axis, dims := c.AttrDim("dim", 0), c.BindNew(0)
	c.GiveMoved(rule.Strided, ops.Drop(dims, axis))
	if _, known := c.Op.Attrs["index"].(int64); known {
		c.LookUp(dims[axis])
		c.KeepNonEmpty(dims[axis])
		c.IndexedBy(dims[axis], -1).IndexAttr = "index"
	}
}

// localBounds has a rank take its own part of a range of input 0.
func localBounds(c *ops.Call, r ops.Range) {
	if c.CanCut(r) {
		start, end := c.LocalBounds(r)
		c.SetScalarAttr("start", start)
		c.SetScalarAttr("end", end)
	}
}

// hasSymbolicBounds reports whether a slice's start, end or step is an expression over sizes.
func hasSymbolicBounds(c *ops.Call) bool {
	return c.AttrText("start", "") != "" || c.AttrText("end", "") != "" || c.AttrText("step", "") != ""
}

// sliceScatter writes input 1 over a slice of input 0.
func sliceScatter(c *ops.Call) {
	axis := c.AttrDim("dim", 0)
	c.LinearInAll()
	r := c.SliceRange(axis, c.AttrInt("start", 0), c.AttrInt("end", math.MaxInt64), c.AttrInt("step", 1))
	if hasSymbolicBounds(c) || !c.CanCut(r) {
		batchedOver(c, except(c.Rank(0), axis)...)
		return
	}
	var dims, parts []ops.Dim
	if r.Step == 1 {
		dims, parts = c.BindSegments(axis, []int64{r.Start, r.Count, c.Shape(0)[axis] - r.Start - r.Count})
		c.UseOnly(axis, parts[1])
		c.Bind(1, ops.Replace(dims, axis, parts[1])...)
	} else {
		dims = c.BindNew(0)
		c.Bind(1, ops.Replace(dims, axis, c.BindSteps(r))...)
	}
	c.Give(0, c.DType(0), dims...)
	c.Out[0].Dims = c.In[0].Dims
	localBounds(c, r)
}
