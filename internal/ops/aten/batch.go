package aten

import (
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
)

// This file has what the ops share that work on some dims, and treat the others as a batch.

// along describes an op that works along some axes of the operands that have input 0's rank.
func along(c *ops.Call, axes ...int) []ops.Dim {
	isWorkedOn := func(a int) bool { return slices.Contains(axes, a) }
	return batchedOver(c, slices.DeleteFunc(ops.Span(0, c.Rank(0)), isWorkedOn)...)
}

// whole describes an op of which no rank can do a part.
func whole(c *ops.Call) {
	for _, k := range c.Present() {
		c.Bind(k, c.WholeDims(c.Shape(k))...)
	}
	giveBatch(c, nil)
}

// bindBatch binds inputs whose leading dims broadcast together, and returns those dims.
// The last cores[k] dims of input k are not among them, and stay whole.
func bindBatch(c *ops.Call, cores ...int) []ops.Dim {
	var shapes [][]int64
	for _, k := range c.Present() {
		shapes = append(shapes, c.Shape(k)[:c.Rank(k)-cores[k]])
	}
	batch := c.NewDims(c.BroadcastShapes(shapes...))
	for _, k := range c.Present() {
		c.BindBroadcast(k, slices.Concat(batch, c.WholeDims(c.Shape(k)[c.Rank(k)-cores[k]:]))...)
	}
	return batch
}

// giveBatch gives each output the leading dims, and keeps its others whole.
// One that has other leading sizes keeps them whole too, unless it is an empty placeholder.
func giveBatch(c *ops.Call, leading []ops.Dim) {
	for k, declared := range c.Declared {
		if declared == nil {
			continue
		}
		shape := c.DeclaredShape(k)
		switch n := len(leading); {
		case len(shape) >= n && slices.Equal(shape[:n], c.ShapeOf(leading)):
			c.Give(k, declared.DType, slices.Concat(leading, c.WholeDims(shape[n:]))...)
		case digit.Product(shape) == 0:
			c.GivePassive(k, declared.DType, c.WholeDims(shape)...)
		default:
			c.Give(k, declared.DType, c.WholeDims(shape)...)
		}
	}
}

// batched returns the builder of an op that works on the last cores[k] dims of input k.
func batched(cores ...int) ops.Builder {
	return func(c *ops.Call) { giveBatch(c, bindBatch(c, cores...)) }
}

// bindTogether binds inputs that broadcast together, and returns the dims of the result.
func bindTogether(c *ops.Call) []ops.Dim { return bindBatch(c, make([]int, len(c.Inputs))...) }

// inputDims returns the dims to which input k has been bound.
func inputDims(c *ops.Call, k int) []ops.Dim {
	dims := make([]ops.Dim, len(c.In[k].Dims))
	for i, d := range c.In[k].Dims {
		dims[i] = d.Factors
	}
	return dims
}

// attrAxes returns the axes of input 0 that an attribute lists, or otherwise if it is left out.
func attrAxes(c *ops.Call, name string, otherwise ...int64) []int {
	if c.Op.Attrs[name] != nil {
		otherwise = c.AttrInts(name)
	}
	return c.Axes(otherwise, max(c.Rank(0), 1))
}

// attrNumber returns an attribute that PyTorch takes as an integer or as a float.
func attrNumber(c *ops.Call, name string, otherwise float64) float64 {
	if v, ok := c.Op.Attrs[name].(float64); ok {
		return v
	}
	if c.Op.Attrs[name] == nil {
		return otherwise
	}
	return float64(c.AttrInt(name, 0))
}

// attrLength returns the length of a list of sizes, which may be symbolic.
func attrLength(c *ops.Call, name string) int {
	expressions, _ := c.Op.Attrs[name].([]string)
	sizes, _ := c.Op.Attrs[name].([]int64)
	return len(expressions) + len(sizes)
}
