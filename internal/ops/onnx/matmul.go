package onnx

import (
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func defineProducts(t ops.Table) {
	t.Define("MatMul", (*ops.Call).Matmul)
	t.Define("Gemm", func(c *ops.Call) { c.Gemm(c.Flag("transA"), c.Flag("transB")) })
	t.Define("MatMulInteger", func(c *ops.Call) {
		m := c.BindMatmul(false, false)
		if c.Has(2) && c.Rank(2) == 1 && len(m.A) == 2 {
			c.BindPerChannel(m.A[0], 2) // a zero point for each row
		} else {
			c.BindBroadcast(2, m.A...)
		}
		c.BindBroadcast(3, m.B...)
		c.Give(0, program.Int32, m.Out...)
	})
	t.Define("Einsum", func(c *ops.Call) { c.Einsum(c.AttrText("equation", "")) })
}
