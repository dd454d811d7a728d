package onnx

import (
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func defineQuantization(t ops.Table) {
	t.Define("QuantizeLinear", quantizeLinear)
	t.Define("DequantizeLinear", dequantizeLinear)
	t.Define("DynamicQuantizeLinear", func(c *ops.Call) {
		c.Give(0, program.Uint8, c.BindNew(0)...)
		c.Give(1, program.Float32)
		c.Give(2, program.Uint8)
	})
}

func quantizeLinear(c *ops.Call) {
	dtype := program.Uint8
	if c.Has(2) {
		dtype = c.DType(2)
	}
	quantize(c, attrDType(c, "output_dtype", dtype))
}

func dequantizeLinear(c *ops.Call) { quantize(c, attrDType(c, "output_dtype", c.DType(1))) }

// quantize has the inputs (x, scale, zero point). There is one scale for the
// tensor, for each index of an axis, or for each block along it.
func quantize(c *ops.Call, dtype program.DType) {
	dims := c.BindNew(0)
	scales := c.WholeDims(c.Shape(1))
	if block := c.AttrInt("block_size", 0); block > 0 {
		axis := c.Axis(c.AttrInt("axis", 1), len(dims))
		n := c.Size(dims[axis])
		blocks := c.NewDim((n + block - 1) / block)
		if n%block == 0 {
			dims[axis] = slices.Concat(blocks, c.UnitDim("block", block))
		} else {
			c.KeepWhole(dims[axis], blocks)
		}
		c.Bind(0, dims...)
		scales = ops.Replace(dims, axis, blocks)
	} else if digit.Product(c.Shape(1)) > 1 {
		scales = []ops.Dim{dims[c.Axis(c.AttrInt("axis", 1), len(dims))]}
	}
	c.BindBroadcast(1, scales...)
	if c.Has(2) && digit.Product(c.Shape(2)) > 1 {
		c.Bind(2, scales...)
	}
	c.Give(0, dtype, dims...)
}
