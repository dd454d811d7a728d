package onnx

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
)

func defineSequenceModels(t ops.Table) {
	t.Define("Attention", attention)
	t.Define("RotaryEmbedding", rotaryEmbedding)
	t.Define("RNN GRU LSTM", recurrent)
}

// attention has the inputs (Q, K, V, mask, past K, past V, lengths). Q, K and V are [batch, heads,
// length, width], or packed as [batch, length, heads*width].
func attention(c *ops.Call) {
	q, k, v := c.Shape(0), c.Shape(1), c.Shape(2)
	packed := len(q) == 3
	if packed {
		unpack := func(s []int64, heads int64) []int64 { return []int64{s[0], heads, s[1], s[2] / heads} }
		q = unpack(q, c.AttrInt("q_num_heads", 0))
		k = unpack(k, c.AttrInt("kv_num_heads", 0))
		v = unpack(v, c.AttrInt("kv_num_heads", 0))
	}
	h := c.NewHeads(q[0], q[1], k[1])
	queries := c.NewDim(q[2])
	keys := c.WholeDim(k[2])
	keyWidth := c.UnitDim("head", q[3])
	valueWidth := c.UnitDim("head", v[3])
	c.KeepNonEmpty(queries)
	if c.Flag("is_causal") || c.Has(6) {
		c.KeepWhole(queries)
	}
	layout := func(heads, length, width ops.Dim) []ops.Dim {
		if packed {
			return []ops.Dim{h.Batch, length, slices.Concat(heads, width)}
		}
		return []ops.Dim{h.Batch, heads, length, width}
	}
	c.Bind(0, layout(h.Query, queries, keyWidth)...)
	c.Bind(1, layout(h.KV, keys, keyWidth)...)
	c.Bind(2, layout(h.KV, keys, valueWidth)...)
	c.Give(0, c.DType(0), layout(h.Query, queries, valueWidth)...)
	if packed {
		localHeads(c, "q_num_heads", h.Query, keyWidth)
		localHeads(c, "kv_num_heads", h.KV, keyWidth)
	}
	if c.Has(3) {
		c.BindBroadcast(3, h.Batch, h.Query, queries, c.WholeDim(c.Shape(3)[c.Rank(3)-1]))
	}
	if c.Has(4) {
		past := c.WholeDim(c.Shape(4)[2])
		c.Bind(4, h.Batch, h.KV, past, keyWidth)
		c.Bind(5, h.Batch, h.KV, past, valueWidth)
		keys = c.WholeDim(c.Size(past) + k[2])
	}
	c.CountAttention(ops.Scores{
		Heads: []ops.Dim{h.Batch, h.Query}, Queries: queries, KeyWidth: keyWidth, ValueWidth: valueWidth,
		Keys: c.Size(keys), Causal: c.Flag("is_causal"),
	})
	c.BindPerChannel(h.Batch, 6)
	c.GivePassive(1, c.DType(1), h.Batch, h.KV, keys, keyWidth)
	c.GivePassive(2, c.DType(2), h.Batch, h.KV, keys, valueWidth)
	c.Give(3, c.DType(0), h.Batch, h.Query, queries, keys)
}

// localHeads has a rank put in an attribute how many heads it holds of a dim that packs them.
func localHeads(c *ops.Call, name string, heads, width ops.Dim) {
	count := c.LocalSize(slices.Concat(heads, width))
	count.Per = width
	c.SetScalarAttr(name, count)
}

// rotaryEmbedding has the inputs (X, cos, sin, positions).
func rotaryEmbedding(c *ops.Call) {
	dims := c.Along(c.Rank(0) - 1)
	batch, length := dims[0], dims[len(dims)-2]
	heads := c.AttrInt("num_heads", 0)
	if len(dims) == 3 {
		dims[2] = slices.Concat(c.NewDim(heads), c.UnitDim("head", c.Size(dims[2])/heads))
		c.KeepNonEmpty(dims[2])
		localHeads(c, "num_heads", dims[2][:1], dims[2][1:])
		c.Bind(0, dims...)
		c.Give(0, c.DType(0), dims...)
	}
	if c.Has(3) {
		c.BindBroadcast(3, batch, length)
		return
	}
	angles := c.WholeDim(c.Shape(1)[2])
	c.BindBroadcast(1, batch, length, angles)
	c.BindBroadcast(2, batch, length, angles)
}

// recurrent has the inputs (X, W, R, B, lengths, initial state, initial cell). Only its batch can be cut.
func recurrent(c *ops.Call) {
	dims := c.BindNew(0)
	r := c.Shape(2)
	directions := c.WholeDim(r[0])
	hidden := c.WholeDim(r[2])
	batch, steps := dims[1], dims[0]
	all := []ops.Dim{steps, directions, batch, hidden}
	state := []ops.Dim{directions, batch, hidden}
	if c.Flag("layout") {
		batch, steps = steps, batch
		all = []ops.Dim{batch, steps, directions, hidden}
		state = []ops.Dim{batch, directions, hidden}
	}
	c.KeepWhole(steps, dims[2])
	c.CountProductOf([]int{0, 1}, c.Size(steps), c.Size(batch), r[0], r[1], c.Size(dims[2])+r[2])
	c.BindPerChannel(batch, 4)
	c.BindBroadcast(5, state...)
	c.BindBroadcast(6, state...)
	c.Give(0, c.DType(0), all...)
	c.Give(1, c.DType(0), state...)
	c.Give(2, c.DType(0), state...)
}
