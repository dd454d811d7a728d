package hf

// latentEps is that of the norms inside latent attention, whatever the config gives the others.
const latentEps = 1e-6

// attendLatent is DeepSeek's attention. Each head's keys and values come from one narrow vector for each token.
// Only part of a key has a position, and all heads share that part.
func (b *builder) attendLatent(l layer, x tensor) tensor {
	a := b.attention
	plain := a.width - a.rotated
	query := b.split(b.heads(b.latentQueries(x), a.heads, ""), -1, plain, a.rotated)
	query[1] = b.rotate(l, query[1])
	compressed := b.split(b.project("kv_a_proj_with_mqa", x, a.kvRank+a.rotated, a.inputBias), -1, a.kvRank, a.rotated)
	vector := b.normalise("kv_a_layernorm", compressed[0], latentEps)
	sharedKey := b.rotate(l, b.unsqueeze(compressed[1], 1))
	if b.decodes() {
		return b.decodeLatent(l, query, b.join(b.unsqueeze(vector, 1), sharedKey))
	}
	expanded := b.heads(b.project("kv_b_proj", vector, a.heads*(plain+a.valueWidth), false), a.heads, "")
	own := b.split(expanded, -1, plain, a.valueWidth)
	key := b.join(own[0], b.expand(sharedKey, sharedKey.with(1, fixed(a.heads))...))
	return b.core(l, b.join(query[0], query[1]), key, own[1])
}

func (b *builder) latentQueries(x tensor) tensor {
	a := b.attention
	if a.queryRank == 0 {
		return b.project("q_proj", x, a.heads*a.width, false)
	}
	x = b.normalise("q_a_layernorm", b.project("q_a_proj", x, a.queryRank, a.inputBias), latentEps)
	return b.project("q_b_proj", x, a.heads*a.width, false)
}

// decodeLatent attends to the cached vectors themselves, as serving engines do. It applies kv_b_proj to the
// one query and to its result, where transformers applies it to the whole cache at every step.
func (b *builder) decodeLatent(l layer, query []tensor, entry tensor) tensor {
	a := b.attention
	plain := a.width - a.rotated
	leave := b.enter("kv_b_proj")
	matrix := b.matrix(b.weight(a.heads*(plain+a.valueWidth), a.kvRank))
	byHead := b.view(matrix, fixed(a.heads), fixed(plain+a.valueWidth), fixed(a.kvRank))
	parts := b.split(byHead, 1, plain, a.valueWidth)
	absorbed := b.matmul(query[0], parts[0])
	leave()
	scale := b.cacheScale(ofKeys)
	cache := b.remember(l, "latent_cache", entry, scale)
	slice := b.aten("slice.Tensor").in("self", cache).set("dim", 3).set("start", 0).set("end", a.kvRank)
	vectors := slice.gives(cache.dtype, cache.with(-1, fixed(a.kvRank))...)
	context := b.scaled(b.core(l, b.scaled(b.join(absorbed, query[1]), scale), cache, vectors), scale)
	defer b.enter("kv_b_proj")()
	return b.matmul(context, b.transpose(parts[1], 1, 2))
}
