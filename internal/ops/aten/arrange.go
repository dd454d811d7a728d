package aten

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

// defineArrangements adds the ops that copy elements into another order.
func defineArrangements(t table) {
	t.define("tile", repeat)
	t.define("flipud", func(c *ops.Call) { c.Along(0) })
	t.define("fliplr", func(c *ops.Call) { c.Along(1) })
	t.define("rot90", func(c *ops.Call) { along(c, attrAxes(c, "dims", 0, 1)...) })
	t.define("hstack", func(c *ops.Call) { join(c, min(1, len(c.DeclaredShape(0))-1), 0) })
	t.define("vstack", func(c *ops.Call) { join(c, 0, 1) })
	t.define("dstack", func(c *ops.Call) { join(c, 2, 1) })
	t.define("column_stack", func(c *ops.Call) { join(c, 1, 0) })
	t.define("_chunk_cat", func(c *ops.Call) {
		leading := c.NewDims(c.Shape(0)[:c.AttrDim("dim", 0)])
		for _, k := range c.Present() {
			c.Bind(k, slices.Concat(leading, c.WholeDims(c.Shape(k)[len(leading):]))...)
		}
		giveBatch(c, leading)
	})
	t.define("cartesian_prod", func(c *ops.Call) {
		var rows ops.Dim
		for _, k := range c.Present() {
			rows = append(rows, c.BindNew(k)[0]...)
		}
		giveBatch(c, []ops.Dim{rows})
	})
	t.define("diag_embed", diagonalEmbed)
	t.define("diagonal_scatter", func(c *ops.Call) {
		axes := []int{c.AttrDim("dim1", 0), c.AttrDim("dim2", 1)}
		others := ops.Drop(c.Along(axes...), axes...)
		c.Bind(1, append(others, c.WholeDim(c.Shape(1)[len(others)]))...)
		c.LinearInAll()
	})
	// A cut of any dim would move a diagonal, or change which elements meet.
	t.define("block_diag combinations diag diagflat trace", whole)
	t.define("logspace tril_indices triu_indices", whole)
}

// join concatenates along an axis, after it has given all inputs the result's rank.
// A vector lies along vectorAxis of the result, and a matrix along the first two.
func join(c *ops.Call, axis, vectorAxis int) {
	shape := c.DeclaredShape(0)
	if !slices.ContainsFunc(c.Present(), func(k int) bool { return c.Rank(k) != len(shape) }) {
		c.Concat(axis, c.Present()...)
		return
	}
	dims := c.NewDims(shape)
	c.KeepWhole(dims[axis])
	for _, k := range c.Present() {
		own := c.WholeDims(c.Shape(k))
		for i := range own {
			at := i
			if len(own) == 1 {
				at = vectorAxis
			}
			if at != axis {
				own[i] = dims[at]
			}
		}
		c.Bind(k, own...)
	}
	c.Give(0, outType(c), dims...)
}

// diagonalEmbed lays the last dim along the diagonal of two new ones.
func diagonalEmbed(c *ops.Call) {
	shape := c.DeclaredShape(0)
	axes := c.Axes([]int64{c.AttrInt("dim1", -2), c.AttrInt("dim2", -1)}, len(shape))
	dims := c.BindNew(0)[:c.Rank(0)-1]
	for _, axis := range slices.Sorted(slices.Values(axes)) {
		dims = slices.Insert(dims, axis, c.WholeDim(shape[axis]))
	}
	c.GiveMoved(rule.Copies, dims)
}
