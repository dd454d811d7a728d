package paddle

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
)

func defineProducts(t table) {
	t.defineDesc("mul", descBinary, func(c *ops.Call) { c.GiveProduct(-1, bindMul(c)) })
	t.define("matmul matmul_v2", descBinary, "matmul", pirBinary, func(c *ops.Call) {
		c.GiveProduct(-1, bindMatmul(c))
	})
}

// bindMatmul binds X and Y, and returns the result's dims.
func bindMatmul(c *ops.Call) []ops.Dim {
	transX := anyFlag(c, "trans_x", "transpose_X", "transpose_x")
	transY := anyFlag(c, "trans_y", "transpose_Y", "transpose_y")
	return c.BindMatmul(transX, transY).Out
}

// bindMul binds X and Y, each flattened to a matrix, and returns the result's dims.
func bindMul(c *ops.Call) []ops.Dim {
	dims := c.BindNew(0)
	xRows, yRows := c.AttrInt("x_num_col_dims", 1), c.AttrInt("y_num_col_dims", 1)
	columns := c.NewDims(c.Shape(1)[yRows:])
	c.Bind(1, slices.Concat(regroup(c, dims[xRows:], c.Shape(1)[:yRows]), columns)...)
	c.ReduceOver(distattr.Sum, dims[xRows:]...)
	c.CountProduct(slices.Concat(dims, columns)...)
	return slices.Concat(dims[:xRows], columns)
}

// regroup returns dims of the given sizes that cover the same elements as dims, for an op that flattens both.
func regroup(c *ops.Call, dims []ops.Dim, sizes []int64) []ops.Dim {
	if len(sizes) == 1 {
		return []ops.Dim{slices.Concat(dims...)}
	}
	if slices.Equal(c.ShapeOf(dims), sizes) {
		return dims
	}
	c.KeepWhole(dims...)
	return c.WholeDims(sizes)
}
