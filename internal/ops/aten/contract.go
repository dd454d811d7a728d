package aten

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
)

// defineContractions adds the products of tensors other than the plain product of matrices.
func defineContractions(t table) {
	t.define("vdot", (*ops.Call).Matmul)
	t.define("inner", func(c *ops.Call) {
		if c.Rank(0) == 0 || c.Rank(1) == 0 {
			contract(c, nil, nil)
			return
		}
		contract(c, []int{c.Rank(0) - 1}, []int{c.Rank(1) - 1})
	})
	t.define("tensordot", func(c *ops.Call) {
		contract(c, c.Axes(c.AttrInts("dims_self"), c.Rank(0)), c.Axes(c.AttrInts("dims_other"), c.Rank(1)))
	})
	t.define("linalg_vecdot", func(c *ops.Call) {
		dims := bindTogether(c)
		axis := c.Axis(c.AttrInt("dim", -1), len(dims))
		c.ReduceOver(distattr.Sum, dims[axis])
		c.CountProduct(dims...)
		c.GiveProduct(-1, ops.Drop(dims, axis))
	})
	t.define("linalg_multi_dot", multiDot)
	t.define("kron", kron)
	t.define("cross linalg_cross", cross)
	t.define("addr", ops.Slots("vec1 vec2 self", func(c *ops.Call) {
		out := slices.Concat(c.BindNew(0), c.BindNew(1))
		c.BindBroadcast(2, out...)
		c.Give(0, outType(c), out...)
	}))
	t.define("addbmm", ops.Slots("batch1 batch2 self", func(c *ops.Call) {
		out := c.BindMatmul(false, false).Out
		c.ReduceOver(distattr.Sum, out[0])
		c.BindBroadcast(2, out[1:]...)
		c.GiveProduct(2, out[1:])
	}))
	t.define("bilinear", ops.Slots("input1 input2 weight bias", bilinear))
}

// contract sums the product of two tensors over pairs of their axes. One of a pair may have size 1.
func contract(c *ops.Call, left, right []int) {
	a, b := c.NewDims(c.Shape(0)), c.NewDims(c.Shape(1))
	for i, axis := range left {
		if c.Size(a[axis]) == c.Size(b[right[i]]) {
			b[right[i]] = a[axis]
			c.ReduceOver(distattr.Sum, a[axis])
		}
	}
	c.Bind(0, a...)
	c.Bind(1, b...)
	c.CountContraction(0, 1)
	c.GiveProduct(-1, slices.Concat(ops.Drop(a, left...), ops.Drop(b, right...)))
}

// multiDot multiplies a chain of matrices, of which the first and the last may be vectors.
func multiDot(c *ops.Call) {
	dims := c.BindNew(0)
	for k := 1; k < len(c.Inputs); k++ {
		last := len(dims) - 1
		columns := c.NewDims(c.Shape(k)[1:])
		c.ReduceOver(distattr.Sum, dims[last])
		c.Bind(k, slices.Concat(dims[last:], columns)...)
		dims = slices.Concat(dims[:last], columns)
	}
	c.Give(0, outType(c), dims...)
	c.LinearInEach()
	c.CountContraction(c.Present()...)
}

// kron gives dims that each have a factor of both inputs, which are aligned at their last dims.
func kron(c *ops.Call) {
	out := make([]ops.Dim, max(c.Rank(0), c.Rank(1)))
	for k := range 2 {
		for i, d := range c.BindNew(k) {
			axis := len(out) - c.Rank(k) + i
			out[axis] = slices.Concat(out[axis], d)
		}
	}
	c.GiveProduct(-1, out)
}

func cross(c *ops.Call) {
	dims := bindTogether(c)
	axis := c.Axis(c.AttrInt("dim", -1), len(dims))
	if c.Op.Type == "aten.cross.default" && c.Op.Attrs["dim"] == nil {
		// It takes the first dim of size 3, which in a shard may be another.
		axis = slices.Index(c.Shape(0), 3)
		c.SetScalarAttr("dim", ops.Fixed(int64(axis)))
	}
	c.KeepWhole(dims[axis])
	c.GiveProduct(-1, dims)
}

// bilinear has inputs [..., i] and [..., j], a weight [o, i, j] and a bias [o].
func bilinear(c *ops.Call) {
	batch := c.NewDims(c.Shape(0)[:c.Rank(0)-1])
	weight := c.BindNew(2)
	c.Bind(0, slices.Concat(batch, weight[1:2])...)
	c.Bind(1, slices.Concat(batch, weight[2:])...)
	c.BindBroadcast(3, weight[0])
	c.KeepNonEmpty(weight...)
	c.ReduceOver(distattr.Sum, weight[1:]...)
	c.CountContraction(0, 2, 1)
	c.GiveProduct(3, slices.Concat(batch, weight[:1]))
}
