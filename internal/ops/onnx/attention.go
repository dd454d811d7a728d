package onnx

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
)

// defineFusedAttention adds onnxruntime's attention ops. Their batch and heads can be cut.
func defineFusedAttention(t ops.Table) {
	t.Define(contrib("Attention"), projectedAttention)
	t.Define(contrib("QAttention"), ops.Reordered(projectedAttention, 0, 1, 2, 5, 8, -1, 4, 7))
	t.Define(contrib("MultiHeadAttention"), multiHeadAttention)
	t.Define(contrib("GroupQueryAttention"), groupQueryAttention)
	t.Define(contrib("RotaryEmbedding"), rotaryByPosition)
}

// projectedAttention has the inputs (x, the weights of Q, K and V side by side, their bias, mask, past keys and values,
// bias of the scores). If it is quantised, the weights' scales and zero points follow.
func projectedAttention(c *ops.Call) {
	x, count := c.BindNew(0), c.AttrInt("num_heads", 0)
	batch, length, heads := x[0], x[1], c.NewDim(count)
	c.KeepWhole(x[1:]...)
	c.KeepNonEmpty(heads)
	sizes := c.AttrInts("qkv_hidden_sizes")
	width := c.UnitDim("head", ops.ItemOr(sizes, 2, c.Shape(1)[1]/3)/count)
	hidden := slices.Concat(heads, width)
	dtype := c.DType(0)
	if !dtype.IsFloat() {
		dtype = c.DType(2)
	}
	c.Give(0, dtype, batch, length, hidden)
	if 3*c.Size(hidden) == c.Shape(1)[1] {
		columns := slices.Concat(c.WholeDim(3), hidden)
		c.Bind(1, x[2], columns)
		bindScales(c, []ops.Dim{columns}, 0, 2, 6, 7)
		localHeads(c, "num_heads", heads, width)
		if len(sizes) > 0 {
			c.SetAttr("qkv_hidden_sizes", c.LocalSize(hidden), c.LocalSize(hidden), c.LocalSize(hidden))
		}
	} else {
		c.KeepWhole(heads)
	}
	bindKeyMask(c, 3, batch, length)
	bindLeading(c, 5, batch, heads)
	both, total := c.WholeDim(2), c.Size(length)
	if c.Has(4) {
		bindLeading(c, 4, both, batch, heads)
		total += c.Shape(4)[3]
		if c.Flag("past_present_share_buffer") {
			total = c.Shape(4)[3]
		}
	}
	c.CountProductOf([]int{0, 1}, c.Size(batch), c.Size(length), c.Size(x[2]), c.Shape(1)[1])
	c.CountAttention(ops.Scores{
		Heads: []ops.Dim{batch, heads}, Queries: length, KeyWidth: width, ValueWidth: width,
		Keys: total, Causal: c.Flag("unidirectional"),
	})
	c.Give(1, dtype, both, batch, heads, c.WholeDim(total), width)
}

// bindKeyMask binds a mask, which may be omitted. A vector holds each sample's length, or all ends and then all starts.
func bindKeyMask(c *ops.Call, k int, batch, queries ops.Dim) {
	switch {
	case !c.Has(k):
	case c.Rank(k) == 3:
		bindLeading(c, k, batch, queries)
	case c.Rank(k) > 1 || c.Shape(k)[0] == c.Size(batch):
		bindLeading(c, k, batch)
	case c.Shape(k)[0] == 2*c.Size(batch):
		c.Bind(k, slices.Concat(c.WholeDim(2), batch))
	default:
		c.KeepWhole(batch, queries)
	}
}

// multiHeadAttention has the inputs (Q, K, V, their bias, mask, bias of the scores, past K, past V,
// past length, beams).
func multiHeadAttention(c *ops.Call) {
	q := c.Shape(0)
	batch, queries, heads := c.NewDim(q[0]), c.NewDim(q[1]), c.NewDim(c.AttrInt("num_heads", 0))
	c.KeepNonEmpty(heads, queries)
	keys, keyWidth := bindHeads(c, 0, batch, queries, heads)
	valueWidth := keyWidth
	for k := 1; k <= 2 && c.Has(k); k++ {
		keys, valueWidth = bindHeads(c, k, batch, nil, heads)
	}
	if c.Flag("unidirectional") || !c.Has(1) || c.Has(8) {
		c.KeepWhole(queries)
	}
	if c.Has(9) {
		c.KeepWhole(batch)
	}
	if c.Size(keyWidth) == c.Size(valueWidth) {
		c.BindBroadcast(3, slices.Concat(c.WholeDim(3), heads, keyWidth))
	} else if c.Has(3) {
		c.KeepWhole(heads)
	}
	bindKeyMask(c, 4, batch, queries)
	bindLeading(c, 5, batch, heads, queries)
	bindLeading(c, 6, batch, heads)
	bindLeading(c, 7, batch, heads)
	c.Give(0, c.DType(0), batch, queries, slices.Concat(heads, valueWidth))
	localHeads(c, "num_heads", heads, valueWidth)
	total := c.Size(keys)
	if c.Has(8) {
		total = c.Shape(6)[2]
	} else if c.Has(6) {
		total += c.Shape(6)[2]
	}
	c.CountAttention(ops.Scores{
		Heads: []ops.Dim{batch, heads}, Queries: queries, KeyWidth: keyWidth, ValueWidth: valueWidth,
		Keys: total, Causal: c.Flag("unidirectional"),
	})
	c.GivePassive(1, c.DType(0), batch, heads, c.WholeDim(total), keyWidth)
	c.GivePassive(2, c.DType(0), batch, heads, c.WholeDim(total), valueWidth)
	if hasOutput(c, 3) {
		c.Give(3, c.DType(0), batch, heads, queries, c.WholeDim(c.DeclaredShape(3)[3]))
	}
}

// bindHeads binds input k as [batch, length, heads*width], [batch, heads, length, width], or with several tensors
// in [batch, length, heads, tensors, width]. A nil length stays whole. It returns the length and the width.
func bindHeads(c *ops.Call, k int, batch, length, heads ops.Dim) (_, width ops.Dim) {
	shape := c.Shape(k)
	if len(shape) == 4 {
		bindLeading(c, k, batch, heads)
		return c.WholeDim(shape[2]), c.UnitDim("head", shape[3])
	}
	if length == nil {
		length = c.WholeDim(shape[1])
	}
	if len(shape) == 5 {
		bindLeading(c, k, batch, length, heads)
		return length, c.UnitDim("head", shape[4])
	}
	width = c.UnitDim("head", shape[2]/c.Size(heads))
	c.Bind(k, batch, length, slices.Concat(heads, width))
	return length, width
}

// groupQueryAttention has the inputs (Q, K, V, past K, past V, each sample's length, the longest, cos, sin, positions,
// bias of the scores, sinks). Without K and V, all three lie side by side in Q.
func groupQueryAttention(c *ops.Call) {
	q, count, kvCount := c.Shape(0), c.AttrInt("num_heads", 0), c.AttrInt("kv_num_heads", 0)
	h, length := c.NewHeads(q[0], count, kvCount), c.WholeDim(q[1])
	var width ops.Dim
	switch {
	case c.Has(1):
		_, width = bindHeads(c, 0, h.Batch, length, h.Query)
		bindLeading(c, 1, h.Batch, c.WholeDim(c.Shape(1)[1]), slices.Concat(h.KV, width))
		bindLeading(c, 2, h.Batch, c.WholeDim(c.Shape(2)[1]), slices.Concat(h.KV, width))
		localHeads(c, "kv_num_heads", h.KV, width)
	case count == kvCount:
		h.Query = h.KV
		width = c.UnitDim("head", q[2]/(3*count))
		c.Bind(0, h.Batch, length, slices.Concat(c.WholeDim(3), h.KV, width))
		localHeads(c, "kv_num_heads", h.KV, width)
	default:
		width = c.UnitDim("head", q[2]/(count+2*kvCount))
		c.KeepWhole(h.Query)
		bindLeading(c, 0, h.Batch)
	}
	if slices.Max(c.Present()) > 11 { // the scales of a quantised cache
		c.KeepWhole(h.Query)
	}
	bindLeading(c, 5, h.Batch)
	bindLeading(c, 9, h.Batch)
	bindLeading(c, 10, h.Batch, h.Query)
	bindLeading(c, 11, h.Query)
	c.Give(0, c.DType(0), h.Batch, length, slices.Concat(h.Query, width))
	localHeads(c, "num_heads", h.Query, width)
	keys := q[1]
	if c.Has(3) {
		keys = max(keys, c.Shape(3)[2])
	}
	c.CountAttention(ops.Scores{
		Heads: []ops.Dim{h.Batch, h.Query}, Queries: length, KeyWidth: width, ValueWidth: width,
		Keys: keys, Causal: true, Window: c.AttrInt("local_window_size", 0),
	})
	for k := 1; k <= 2; k++ {
		bindLeading(c, k+2, h.Batch, h.KV)
		giveCache(c, k, h, width)
	}
	if hasOutput(c, 3) {
		c.Give(3, c.DType(0), h.Batch, h.Query, length, c.WholeDim(c.DeclaredShape(3)[3]))
	}
}

// giveCache gives output k of a groupQueryAttention: input k+2, grown to the longest sample if that is longer.
func giveCache(c *ops.Call, k int, h ops.HeadDims, width ops.Dim) {
	if !hasOutput(c, k) {
		return
	}
	dtype, length := c.DType(0), int64(0)
	if c.Has(k + 2) {
		past := c.Shape(k + 2)
		dtype, length, width = c.DType(k+2), past[2], c.UnitDim("head", past[3])
	}
	if c.IsConstant(6) && !c.Declared[k].Known() {
		length = max(length, c.Ints(6)[0])
	} else {
		length = c.DeclaredShape(k)[2]
	}
	c.GivePassive(k, dtype, h.Batch, h.KV, c.WholeDim(length), width)
}

// rotaryByPosition has the inputs (x, positions or only the first of them, cos, sin).
func rotaryByPosition(c *ops.Call) {
	shape, count := c.Shape(0), c.AttrInt("num_heads", 0)
	dims := c.NewDims(shape)
	batch, length := dims[0], dims[len(dims)-2]
	heads, width := dims[1], ops.Dim(nil)
	if len(dims) == 3 {
		size := 2 * c.Shape(2)[1]
		if count > 0 {
			size = shape[2] / count
		}
		heads, width = c.NewDim(shape[2]/size), c.UnitDim("head", size)
		dims[2] = slices.Concat(heads, width)
	} else {
		c.KeepWhole(dims[3])
	}
	c.KeepNonEmpty(heads)
	c.Bind(0, dims...)
	c.Give(0, c.DType(0), dims...)
	if count > 0 {
		localHeads(c, "num_heads", heads, width)
	}
	switch {
	case c.Flag("is_packed_batching"):
		c.KeepWhole(batch, length)
	case c.Rank(1) == 2 && c.Shape(1)[1] == c.Size(length):
		c.BindBroadcast(1, batch, length)
	default:
		c.KeepWhole(length)
	}
}
