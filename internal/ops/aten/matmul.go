package aten

import "github.com/distattr/distattrd/internal/ops"

func defineProducts(t table) {
	t.define("mm bmm matmul mv dot", (*ops.Call).Matmul)
	t.define("linear", ops.Slots("input weight bias", func(c *ops.Call) { c.Gemm(false, true) }))
	t.define("addmm baddbmm addmv", ops.Slots("mat1|batch1|mat mat2|batch2|vec self", func(c *ops.Call) {
		c.Gemm(false, false)
	}))
	t.define("outer", func(c *ops.Call) { c.Einsum("i,j->ij") })
	t.define("einsum", func(c *ops.Call) { c.Einsum(c.AttrText("equation", "")) })
}
