package onnx

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

// defineFusedLayers adds the ops that onnxruntime makes of a layer and what comes before or after it.
func defineFusedLayers(t ops.Table) {
	t.Define(contrib("BiasAdd BiasGelu FastGelu Gelu QuickGelu"), pointwise("", nil))
	t.Define(contrib("BiasSplitGelu"), func(c *ops.Call) {
		dims := c.NewDims(c.Shape(0))
		last := len(dims) - 1
		half := c.NewDim(c.Size(dims[last]) / 2)
		dims[last] = slices.Concat(c.WholeDim(2), half)
		c.Bind(0, dims...)
		c.Bind(1, dims[last])
		c.Give(0, c.DType(0), ops.Replace(dims, last, half)...)
	})
	t.Define(contrib("FusedMatMul TransposeMatMul"), fusedMatmul)
	t.Define(contrib("FusedGemm GemmFastGelu"), func(c *ops.Call) {
		c.Gemm(c.Flag("transA"), c.Flag("transB"))
		c.NotLinear()
	})
	t.Define(contrib("FusedConv"), func(c *ops.Call) {
		conv := bindConv(c)
		giveConv(c, conv)
		c.BindBroadcast(3, conv.Out...)
		c.NotLinear()
	})
	t.Define(contrib("NhwcMaxPool"), ops.ChannelsLast(func(c *ops.Call) { pool(c) }))
	t.Define(contrib("SkipLayerNormalization SkipSimplifiedLayerNormalization"), skipNorm)
	t.Define(contrib("EmbedLayerNormalization"), func(c *ops.Call) { bindLeading(c, 8, embedNorm(c, c.DType(2))) })
	t.Define(contrib("QEmbedLayerNormalization"), func(c *ops.Call) { embedNorm(c, program.Float32) })
	t.Define(contrib("GroupNorm"), func(c *ops.Call) { c.Normalize(1) })
	t.Define(contrib("SkipGroupNorm"), func(c *ops.Call) {
		dims := c.Normalize(1)
		bindLeading(c, 3, dims[0])
		c.Give(1, c.DType(0), dims...)
	})
	t.Define(contrib("MoE"), func(c *ops.Call) {
		routeTokens(c)
		cutInsideExperts(c)
		countExperts(c, 2, 4, 6)
	})
	t.Define(contrib("QMoE"), func(c *ops.Call) {
		routeTokens(c)
		countExperts(c, 2, 5, 8)
	})
}

// fusedMatmul may first move an operand's dim 0 behind its batch dims.
func fusedMatmul(c *ops.Call) {
	build := func(c *ops.Call) { c.GiveProduct(-1, c.BindMatmul(c.Flag("transA"), c.Flag("transB")).Out) }
	for k, name := range []string{"transBatchA", "transBatchB"} {
		if c.Flag(name) {
			inner, last := build, c.Rank(k)-1
			build = func(c *ops.Call) { c.WithTransposed(k, append(ops.Span(1, last), 0, last), inner) }
		}
	}
	build(c)
}

// skipNorm normalises the sum of its first two inputs. It has the outputs (result, mean, inverse deviation, that sum).
func skipNorm(c *ops.Call) {
	last := c.Rank(0) - 1
	dims := c.Normalize(last, 1)
	c.Give(1, program.Float32, ops.Replace(dims, last, nil)...)
	c.Give(2, program.Float32, ops.Replace(dims, last, nil)...)
	c.Give(3, c.DType(0), dims...)
}

// embedNorm has tokens, segments and a table as its first inputs, and a mask as input 7. It returns the batch.
func embedNorm(c *ops.Call, dtype program.DType) ops.Dim {
	dims := c.BindNew(0)
	c.KeepWhole(dims[1])
	c.BindBroadcast(1, dims...)
	c.BindBroadcast(7, dims...)
	out := []ops.Dim{dims[0], dims[1], c.WholeDim(c.Shape(2)[1])}
	c.Give(0, dtype, out...)
	c.Give(1, program.Int32, dims[0])
	c.Give(2, dtype, out...)
	return dims[0]
}

// routeTokens describes a mixture of experts, whose input 1 has a row of scores for each token of input 0.
func routeTokens(c *ops.Call) {
	last := c.Rank(0) - 1
	bindLeading(c, 1, slices.Concat(c.Along(last)[:last]...))
}

// countExperts counts each token's products with its experts' matrices, which are some inputs.
func countExperts(c *ops.Call, matrices ...int) {
	perElement := int64(1)
	if bits := c.AttrInt("expert_weight_bits", 4); c.DType(2) == program.Uint8 && bits > 0 {
		perElement = 8 / bits
	}
	tokens := c.Shape(0)[:c.Rank(0)-1]
	for _, k := range matrices {
		if c.Has(k) && c.Rank(k) > 0 {
			each := []int64{c.AttrInt("k", 1), perElement}
			c.CountProductOf([]int{0, k}, slices.Concat(tokens, each, c.Shape(k)[1:])...)
		}
	}
}

// cutInsideExperts binds a mixture's weights and biases: up as [experts, inner, width] in inputs 2 and 3, down in
// 4 and 5, and a gate in 6 and 7 or interleaved with up. Older files give the same bytes other shapes, and stay whole.
func cutInsideExperts(c *ops.Call) {
	up, down, width := c.Shape(2), c.Shape(4), c.Shape(0)[c.Rank(0)-1]
	fusion := c.AttrInt("swiglu_fusion", 0)
	if up[1] == width || up[2] != width || down[1] != width || fusion > 1 || up[1] != (1+fusion)*down[2] {
		return
	}
	experts, inner := c.WholeDim(up[0]), c.NewDim(down[2])
	c.KeepNonEmpty(inner)
	c.ReduceOver(distattr.Sum, inner)
	for _, k := range []int{2, 3, 6, 7} {
		bindLeading(c, k, experts, slices.Concat(inner, c.WholeDim(1+fusion)))
	}
	c.Bind(4, experts, c.WholeDim(width), inner)
	addBias(c, 5, experts, c.WholeDim(width))
}
