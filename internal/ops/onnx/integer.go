package onnx

import (
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

// defineIntegerOps adds the ops that compute on quantised tensors. A scale or zero point for a whole tensor is not
// mentioned, and so is replicated.
func defineIntegerOps(t ops.Table) {
	t.Define("QLinearMatMul", ops.Reordered(quantizedMatmul, 0, 3, 1, 2, 4, 5, 6, 7))
	t.Define("ConvInteger", func(c *ops.Call) {
		conv := bindConv(c)
		c.BindPerChannel(conv.Out[1], 3)
		c.Give(0, program.Int32, conv.Out...)
		c.SetScalarAttr("group", conv.Groups)
	})
	t.Define("QLinearConv "+contrib("QLinearConv"), ops.Reordered(anyLayout(quantizedConv), 0, 3, 8, 4, 5, 7))
	t.Define(contrib("QGemm"), ops.Reordered(quantizedGemm, 0, 3, 6, 4, 5, 8))
	t.Define(contrib("MatMulInteger16"), func(c *ops.Call) {
		dtype := program.Int32
		if c.DType(0) == program.Uint16 && c.DType(1) == program.Uint16 {
			dtype = program.Uint32
		}
		c.Give(0, dtype, c.BindMatmul(false, false).Out...)
	})
	t.Define(contrib("MatMulIntegerToFloat"), func(c *ops.Call) {
		m := scaledProduct(c, 3, 5, 6)
		keepWholeIfScaled(c, slices.Concat(m.A, m.B), 2, 4)
	})
	t.Define(contrib("DynamicQuantizeMatMul"), func(c *ops.Call) {
		c.KeepWhole(scaledProduct(c, 2, 3, 4).A...) // its scale comes from all its elements
	})
	t.Define(contrib("QuantizeLinear"), quantizeLinear)
	t.Define(contrib("DequantizeLinear"), dequantizeLinear)
	t.Define(contrib("QLinearAdd QLinearMul"), func(c *ops.Call) { c.Pointwise(c.DType(0), 0, 3) })
	t.Define(contrib("QLinearLeakyRelu QLinearSigmoid"), func(c *ops.Call) { c.Pointwise(c.DType(0), 0) })
	t.Define(contrib("QLinearWhere"), func(c *ops.Call) { c.Pointwise(c.DType(1), 0, 1, 4) })
	t.Define(contrib("QLinearSoftmax"), func(c *ops.Call) {
		if c.AttrInt("opset", 13) >= 13 {
			c.Along(attrAxis(c, -1))
		} else {
			c.Normalize(attrAxis(c, 1))
		}
	})
	t.Define(contrib("QLinearAveragePool"), anyLayout(func(c *ops.Call) { pool(c) }))
	t.Define(contrib("QLinearGlobalAveragePool"), anyLayout(globalPool(ops.NoPartial)))
	t.Define(contrib("QLinearConcat"), quantizedConcat)
}

// anyLayout adapts a builder for [N, C, ...] to an op with the attribute channels_last.
func anyLayout(b ops.Builder) ops.Builder {
	return func(c *ops.Call) {
		if c.Flag("channels_last") {
			ops.ChannelsLast(b)(c)
		} else {
			b(c)
		}
	}
}

// isScaledInParts reports whether input k has more than one scale or zero point.
func isScaledInParts(c *ops.Call, k int) bool { return c.Has(k) && digit.Product(c.Shape(k)) > 1 }

// bindScales binds the scales and zero points of a tensor with the given dims. A vector of them lies along an axis.
func bindScales(c *ops.Call, dims []ops.Dim, axis int, inputs ...int) {
	for _, k := range inputs {
		switch {
		case !isScaledInParts(c, k):
		case c.Rank(k) == 1:
			c.Bind(k, dims[axis])
		default:
			c.BindBroadcast(k, dims...)
		}
	}
}

// keepWholeIfScaled keeps the dims whole if one of the inputs has several elements, on whose order runtimes differ.
func keepWholeIfScaled(c *ops.Call, dims []ops.Dim, inputs ...int) {
	if slices.ContainsFunc(inputs, func(k int) bool { return isScaledInParts(c, k) }) {
		c.KeepWhole(dims...)
	}
}

// scaledProduct describes a product in floating point, given which inputs have the matrix's scales, its zero points
// and the bias.
func scaledProduct(c *ops.Call, scales, zeros, bias int) ops.MatmulDims {
	m := c.BindMatmul(false, false)
	bindScales(c, m.B, len(m.B)-1, scales, zeros)
	c.Give(0, c.DType(scales), m.Out...)
	addBias(c, bias, m.Out...)
	return m
}

// addBias binds an input, which may be omitted, that is added to a sum with the given dims.
func addBias(c *ops.Call, k int, dims ...ops.Dim) {
	if c.Has(k) {
		c.BindBroadcast(k, dims...)
		c.Addends = append(c.Addends, k)
	}
}

// quantizedConv has the inputs (x, w, bias, w's scales, w's zero points, the result's zero point).
func quantizedConv(c *ops.Call) {
	conv := bindConv(c)
	giveConv(c, conv)
	c.BindPerChannel(conv.Out[1], 3, 4)
	c.Outputs[0].DType = c.DType(5)
	c.NotLinear()
}

// quantizedGemm has the inputs of quantizedConv. Without the last, its result is in floating point.
func quantizedGemm(c *ops.Call) {
	out := c.BindMatmul(c.Flag("transA"), c.Flag("transB")).Out
	c.BindBroadcast(2, out...)
	bindScales(c, out, 1, 3, 4)
	dtype := program.Float32
	if c.Has(5) {
		dtype = c.DType(5)
	}
	c.Give(0, dtype, out...)
	c.NotLinear()
}

// quantizedConcat has the result's scale and zero point, and then each tensor with its own two.
func quantizedConcat(c *ops.Call) {
	var tensors []int
	for k := 2; k < len(c.Inputs); k += 3 {
		tensors = append(tensors, k)
	}
	c.Concat(c.Axis(c.AttrInt("axis", 0), c.Rank(2)), tensors...)
	c.Outputs[0].Elements = nil
	c.NotLinear()
}

// quantizedMatmul has the inputs (a, b), and then a scale and a zero point for each of them and for the result.
func quantizedMatmul(c *ops.Call) {
	m := c.BindMatmul(false, false)
	bindScales(c, m.A, max(len(m.A)-2, 0), 2, 3)
	bindScales(c, m.B, len(m.B)-1, 4, 5)
	keepWholeIfScaled(c, m.Out, 6, 7)
	c.Give(0, c.DType(7), m.Out...)
	c.NotLinear()
}
