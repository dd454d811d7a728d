package aten

import (
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

// The fused kernels that graphs built from a config use, and that ATen has no op for. docs/configs.md defines them.
const (
	attentionKernel = "distattr.attention.default"
	softmaxKernel   = "distattr.masked_softmax.default"
	rotaryKernel    = "distattr.rotary.default"
)

func defineKernels(t table) {
	t.builders.Define(attentionKernel, ops.Slots("query key value attn_mask positions sinks", placedAttention))
	t.builders.Keeping(rule.KeepsInputsAndOutput, attentionKernel)
	t.builders.Define(softmaxKernel, ops.Slots("input positions sinks", maskedSoftmax))
	t.builders.Define(rotaryKernel, ops.Slots("input cos sin", rotary))
}

// placedAttention masks by the position that it is given for each query, so a rank needs no mask for its own.
func placedAttention(c *ops.Call) {
	out := bindAttention(c)
	heads, queries := out[len(out)-3], out[len(out)-2]
	c.NeedImpl("", queries)
	c.Bind(4, queries)
	c.BindBroadcast(5, heads)
	c.Give(0, c.DType(0), out...)
	c.Random = c.Op.Attrs["dropout_p"] != nil
}

// maskedSoftmax scales, masks and normalises scores of shape [..., heads, queries, keys].
func maskedSoftmax(c *ops.Call) {
	dims := c.Along(c.Rank(0) - 1)
	c.Bind(1, dims[len(dims)-2])
	c.BindBroadcast(2, dims[len(dims)-3])
	c.Keeps = rule.KeepsOutput
	if c.Op.Attrs["softcap"] != nil {
		c.Keeps = rule.KeepsInputsAndOutput
	}
}

// rotary turns pairs of each head's elements, in a tensor of shape [..., length, width].
func rotary(c *ops.Call) {
	last := c.Rank(0) - 1
	dims := append(c.NewDims(c.Shape(0)[:last]), c.UnitDim("head", c.Shape(0)[last]))
	c.Bind(0, dims...)
	angles := c.WholeDim(c.Shape(1)[1])
	c.Bind(1, dims[last-1], angles)
	c.Bind(2, dims[last-1], angles)
	c.Give(0, c.DType(0), dims...)
	c.LinearIn(0)
	c.Elementwise = true
}
