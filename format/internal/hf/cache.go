package hf

import (
	"fmt"

	"github.com/distattr/distattrd/program"
)

// attendWithCache is core, with the keys and values of earlier tokens if the task is decoding.
func (b *builder) attendWithCache(l layer, q, k, v tensor) tensor {
	if !b.decodes() {
		return b.core(l, q, k, v)
	}
	keyScale, valueScale := b.cacheScale(ofKeys), b.cacheScale(ofValues)
	k, v = b.remember(l, "key_cache", k, keyScale), b.remember(l, "value_cache", v, valueScale)
	// An 8-bit cache is read as it is, and its scales multiply the query and the context, which are small.
	return b.scaled(b.core(l, b.scaled(q, keyScale), k, v), valueScale)
}

// The places of a cache's two scales in cacheScales.
const (
	ofKeys = iota
	ofValues
)

// cacheScale declares the scale of the keys or of the values. It is omitted unless the cache has 8 bits.
func (b *builder) cacheScale(which int) tensor {
	if b.quantisation == nil || b.quantisation.cacheScales == nil {
		return tensor{}
	}
	scale := b.quantisation.cacheScales[which]
	t, v := b.stored(scale.name, program.Parameter, scale.dtype, scale.shape...)
	v.Frozen = true
	if scale.shape == nil {
		return t // In PyTorch, a tensor without dims does not change the dtype of a product.
	}
	return b.cast(t, b.compute)
}

// scaled takes a scale that may be omitted.
func (b *builder) scaled(x, scale tensor) tensor {
	if scale.name == "" {
		return x
	}
	return b.mul(x, scale)
}

// remember writes x into a cache, and returns that. A layer with a window has a ring of so many positions.
func (b *builder) remember(l layer, name string, x, scale tensor) tensor {
	if scale.name != "" {
		x = b.cast(b.combine("div.Tensor", x, scale), program.Float8E4M3FN)
	}
	held := seq
	if l.window > 0 {
		held = symbolic(fmt.Sprintf("Min(seq, %d)", l.window))
	}
	cache := b.declare(b.path(name), program.State, x.dtype, x.with(2, held)...)
	c := b.aten("index_copy_.default").in("self", cache).in("index", b.slots[l.window]).in("source", x)
	return c.set("dim", 2).like(cache)
}
