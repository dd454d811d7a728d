package aten

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
)

// groupedFallback is transformers' own grouped product, which it exports outside bfloat16.
const groupedFallback = "transformers.grouped_mm_fallback.default"

func defineGroupedProducts(t table) {
	t.define("_grouped_mm", groupedProduct)
	t.builders.Define(groupedFallback, groupedProduct)
}

// groupedProduct multiplies two operands group by group. One of three dims has a matrix for each
// group. One of two is parted into groups by the offsets in input 2, along a dim that stays whole.
func groupedProduct(c *ops.Call) {
	a, b := c.Shape(0), c.Shape(1)
	if len(a) == 3 && len(b) == 3 && len(c.Present()) == 2 {
		c.Matmul()
		return
	}
	if len(c.Present()) != 3 || c.Rank(2) != 1 {
		c.NoRule("it has a bias, or no offsets")
	}
	groups := c.WholeDim(c.Shape(2)[0])
	rows, inner, columns := c.NewDim(a[len(a)-2]), c.NewDim(a[len(a)-1]), c.NewDim(b[len(b)-1])
	left, right, out := []ops.Dim{rows, inner}, []ops.Dim{inner, columns}, []ops.Dim{rows, columns}
	switch {
	case len(b) == 3:
		c.KeepWhole(rows)
		right = slices.Insert(right, 0, groups)
	case len(a) == 3:
		c.KeepWhole(columns)
		left = slices.Insert(left, 0, groups)
	default:
		c.KeepWhole(inner)
		out = slices.Insert(out, 0, groups)
	}
	c.KeepNonEmpty(rows, inner, columns)
	c.ReduceOver(distattr.Sum, inner)
	c.CountProduct(rows, inner, columns)
	c.Bind(0, left...)
	c.Bind(1, right...)
	c.Bind(2, groups)
	c.Give(0, outType(c), out...)
	c.LinearIn(0)
	c.LinearIn(1)
}
