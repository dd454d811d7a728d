package aten

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

func defineAttention(t table) {
	t.define(`scaled_dot_product_attention
		_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
		_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention`,
		ops.Slots("query key value attn_mask|attn_bias", attention))
	t.define(`_scaled_dot_product_flash_attention_backward _scaled_dot_product_flash_attention_for_cpu_backward
		_scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward`,
		ops.Slots("query key value attn_mask|attn_bias grad_out|grad_out_ out logsumexp", attentionBackward))
}

// attention gives the result, and in a fused kernel also the logsumexp and then seeds and offsets.
func attention(c *ops.Call) {
	out := bindAttention(c)
	c.Give(0, c.DType(0), out...)
	for k := 1; k < len(c.Outputs); k++ {
		switch {
		case c.Declared[k] == nil:
		case k == 1:
			c.Give(k, c.DType(0), logsumexpDims(c, out, c.DeclaredShape(k))...)
		default:
			c.GivePassive(k, c.DType(0), c.WholeDims(c.DeclaredShape(k))...)
		}
	}
	c.Random = c.Op.Attrs["dropout_p"] != nil && c.Op.Attrs["dropout_p"] != 0.0
}

// attentionBackward gives the gradients of the query, key, value and mask.
func attentionBackward(c *ops.Call) {
	out := bindAttention(c)
	c.Bind(4, out...)
	c.Bind(5, out...)
	c.Bind(6, logsumexpDims(c, out, c.Shape(6))...)
	for k := range min(len(c.Outputs), 4) {
		c.GiveLike(k, k)
	}
	c.SumOverAll()
	c.CountGradients(2)
}

// bindAttention binds the inputs (query, key, value, mask), each [..., heads, length, width],
// and returns the result's dims.
func bindAttention(c *ops.Call) []ops.Dim {
	q, k, v := c.Shape(0), c.Shape(1), c.Shape(2)
	if len(q) < len(k) { // the query is broadcast
		q = slices.Concat(k[:len(k)-len(q)], q)
	}
	n := len(q) - 2
	queryBatch := c.NewDims(q[:n])
	keyBatch := slices.Clone(queryBatch)
	if n > 0 && q[n-1] != k[n-1] {
		h := c.NewHeads(1, q[n-1], k[n-1])
		queryBatch[n-1] = h.Query
		keyBatch[n-1] = h.KV
	}
	queries := c.NewDim(q[n])
	keys := c.WholeDim(k[len(k)-2])
	keyWidth := c.WholeDim(q[n+1])
	valueWidth := c.WholeDim(v[len(v)-1])
	c.KeepNonEmpty(queryBatch...)
	c.KeepNonEmpty(queries)
	if c.Flag("is_causal") {
		c.NeedImpl(rule.GlobalPositions, queries)
	}
	c.Bind(0, slices.Concat(queryBatch, []ops.Dim{queries, keyWidth})[len(q)-c.Rank(0):]...)
	c.BindBroadcast(1, slices.Concat(keyBatch, []ops.Dim{keys, keyWidth})...)
	c.BindBroadcast(2, slices.Concat(keyBatch, []ops.Dim{keys, valueWidth})...)
	c.BindBroadcast(3, slices.Concat(queryBatch, []ops.Dim{queries, keys})...)
	c.CountAttention(ops.Scores{
		Heads: queryBatch, Queries: queries, KeyWidth: keyWidth, ValueWidth: valueWidth,
		Keys: c.Size(keys), Causal: c.Flag("is_causal"), Window: c.AttrInt("window", 0),
	})
	return slices.Concat(queryBatch, []ops.Dim{queries, valueWidth})
}

// logsumexpDims returns the dims of a tensor of the given shape that has a number for
// each row of the result out. Some kernels pad it, and a padded dim stays whole.
func logsumexpDims(c *ops.Call, out []ops.Dim, shape []int64) []ops.Dim {
	dims := c.WholeDims(shape)
	for i, d := range out[:len(out)-1] {
		if i < len(shape) && shape[i] == c.Size(d) {
			dims[i] = d
		} else {
			c.KeepWhole(d)
		}
	}
	return dims
}
