package hf

import (
	"github.com/distattr/distattrd/internal/planfile"
)

// In this file queries, keys and values are [batch, heads, length, width].

func (b *builder) attend(l layer, x tensor) tensor {
	defer b.enter(b.attentionModule)()
	var context tensor
	if b.attention.packing == latent {
		context = b.attendLatent(l, x)
	} else {
		q, k, v := b.projectHeads(x)
		q, k = b.rotate(l, q), b.rotate(l, k)
		context = b.attendWithCache(l, q, k, v)
	}
	merge := b.reshape
	if b.options.Attention == planfile.AttentionFused {
		merge = b.view // A fused kernel writes each token's heads side by side.
	}
	merged := merge(b.transpose(context, 1, 2), batch, b.length, fixed(b.attention.heads*context.width()))
	return b.project(b.output, merged, b.hidden, b.attention.outputBias)
}

func (b *builder) projectHeads(x tensor) (q, k, v tensor) {
	a := b.attention
	queries, keys := a.heads*a.width, a.kvHeads*a.width
	if a.packing == separate {
		q = b.heads(b.project("q_proj", x, queries, a.inputBias), a.heads, "q_norm")
		k = b.heads(b.project("k_proj", x, keys, a.inputBias), a.kvHeads, "k_norm")
		return q, k, b.heads(b.project("v_proj", x, keys, a.inputBias), a.kvHeads, "")
	}
	all := b.project(b.packed, x, queries+2*keys, a.inputBias)
	if a.packing == byHead {
		parts := b.split(b.heads(all, a.heads, ""), -1, a.width, a.width, a.width)
		return parts[0], parts[1], parts[2]
	}
	parts := b.split(all, -1, queries, keys, keys)
	return b.heads(parts[0], a.heads, ""), b.heads(parts[1], a.kvHeads, ""), b.heads(parts[2], a.kvHeads, "")
}

// heads parts each row of x into n heads. norm is the module that normalises them in some families, or "".
func (b *builder) heads(x tensor, n int64, norm string) tensor {
	x = b.view(x, batch, b.length, fixed(n), fixed(x.width()/n))
	if norm != "" && b.attention.normsHeads {
		x = b.normalise(norm, x, b.eps)
	}
	return b.transpose(x, 1, 2)
}

func (b *builder) rotate(l layer, x tensor) tensor {
	if l.rotary == nil {
		return x
	}
	angles := b.angles[l.rotary]
	c := b.kernel("rotary").in("input", x).in("cos", angles[0]).in("sin", angles[1])
	return c.setNonZero("interleaved", l.rotary.interleaved).like(x)
}

// core goes from queries, keys and values to the context.
func (b *builder) core(l layer, q, k, v tensor) tensor {
	var sinks tensor
	if b.attention.sinks {
		sinks = b.parameter("sinks", b.attention.heads)
	}
	defer b.enter("core")()
	if b.decodes() {
		l.window = 0 // The cache holds nothing outside it.
	}
	if b.options.Attention == planfile.AttentionUnfused {
		return b.unfusedCore(l, q, k, v, sinks)
	}
	var c call
	if l.window == 0 && b.attention.softcap == 0 && !b.attention.sinks && !b.decodes() {
		c = b.aten("scaled_dot_product_attention.default").in("query", q).in("key", k).in("value", v)
		c.set("scale", l.scale).setNonZero("enable_gqa", q.shape[1] != k.shape[1])
	} else {
		c = b.masking(b.kernel("attention").in("query", q).in("key", k).in("value", v), l, sinks)
	}
	if b.trains() {
		c.setNonZero("dropout_p", b.dropout.attention)
	}
	return c.setNonZero("is_causal", !b.decodes()).gives(q.dtype, q.with(-1, fixed(v.width()))...)
}

// masking gives a kernel what it needs to turn products into weights.
func (b *builder) masking(c call, l layer, sinks tensor) call {
	c.in("positions", b.places).in("sinks", sinks).set("scale", l.scale)
	return c.setNonZero("window", l.window).setNonZero("softcap", b.attention.softcap)
}

func (b *builder) unfusedCore(l layer, q, k, v, sinks tensor) tensor {
	k, v = b.repeatHeads(b.cast(k, q.dtype), q.shape[1]), b.repeatHeads(b.cast(v, q.dtype), q.shape[1])
	scores := b.matmul(q, b.transpose(k, 2, 3))
	weights := b.masking(b.kernel("masked_softmax").in("input", scores), l, sinks).like(scores)
	return b.matmul(b.drop("", weights, b.dropout.attention), v)
}

// repeatHeads gives each query head its keys or values. A product broadcasts a single head itself.
func (b *builder) repeatHeads(x tensor, heads size) tensor {
	own := x.shape[1].n
	if own == heads.n || own == 1 {
		return x
	}
	c := b.aten("repeat_interleave.self_int").in("self", x).set("repeats", heads.n/own).set("dim", 1)
	return c.gives(x.dtype, x.with(1, heads)...)
}
