package hf

import (
	"maps"
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
)

// A family is one model_type.
type family struct {
	names names
	// defaults has transformers' value for each absent key. nil marks a key that is read, and has none.
	defaults Object
	// dtype is that of a config which has none, if not bfloat16.
	dtype program.DType
	read  func(reader)
}

// Names are the paths of modules. Those of a layer's are relative to their parent's.
type names struct {
	root, embedding, embeddingDropout, stack, finalNorm string
	attentionNorm, attentionModule, packed, output      string
	mlpNorm, up, down, activation                       string
	attentionDropout, mlpDropout                        string
}

var llamaNames = names{
	root: "model", embedding: "embed_tokens", stack: "layers", finalNorm: "norm",
	attentionNorm: "input_layernorm", attentionModule: "self_attn", packed: "qkv_proj", output: "o_proj",
	mlpNorm: "post_attention_layernorm", up: "up_proj", down: "down_proj", activation: "act_fn",
	attentionDropout: "resid_attn_dropout", mlpDropout: "resid_mlp_dropout",
}

// llamaDefaults returns the defaults that most families share, with some changed or added.
func llamaDefaults(changes ...Object) Object {
	defaults := Object{
		"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
		"num_attention_heads": 32, "num_key_value_heads": nil, "hidden_act": "silu", "rms_norm_eps": 1e-6,
		"max_position_embeddings": 2048,
	}
	for _, change := range changes {
		maps.Copy(defaults, change)
	}
	return defaults
}

var (
	mistralDefaults = Object{
		"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096,
	}
	qwenDefaults = Object{
		"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32, "max_position_embeddings": 32768,
		"sliding_window": 4096, "max_window_layers": 28,
	}
	gemmaDefaults = Object{
		"vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
		"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
		"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true, "attention_bias": false,
		"query_pre_attn_scalar": 256, "sliding_window": 4096, "pad_token_id": 0,
		"final_logit_softcapping": 30, "attn_logit_softcapping": 50,
	}
)

var families = map[string]family{
	"llama": {
		names: llamaNames, read: readLlama,
		defaults: llamaDefaults(Object{"attention_bias": false, "mlp_bias": false}),
	},
	"mistral": {names: llamaNames, read: readMistral, defaults: llamaDefaults(mistralDefaults)},
	"qwen2":   {names: llamaNames, read: readQwen2, defaults: llamaDefaults(qwenDefaults)},
	"qwen3": {
		names: llamaNames, read: readQwen3,
		defaults: llamaDefaults(qwenDefaults, Object{"head_dim": 128, "attention_bias": false}),
	},
	"gemma2": {names: llamaNames, read: readGemma2, defaults: llamaDefaults(gemmaDefaults)},
	"gemma3_text": {
		names: llamaNames, read: readGemma3,
		defaults: llamaDefaults(gemmaDefaults, Object{
			"vocab_size": 262208, "max_position_embeddings": 131072, "sliding_window_pattern": 6,
			"final_logit_softcapping": nil, "attn_logit_softcapping": nil,
		}),
	},
	"phi3": {
		names: llamaNames, read: readPhi3,
		defaults: llamaDefaults(Object{
			"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
			"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "sliding_window": nil,
			"pad_token_id": 32000,
		}),
	},
	"gpt2": {
		read: readGPT2, dtype: program.Float32,
		names: names{
			root: "transformer", embedding: "wte", embeddingDropout: "drop", stack: "h", finalNorm: "ln_f",
			attentionNorm: "ln_1", attentionModule: "attn", packed: "c_attn", output: "c_proj",
			mlpNorm: "ln_2", up: "c_fc", down: "c_proj", activation: "act",
			attentionDropout: "attn.resid_dropout", mlpDropout: "mlp.dropout",
		},
		defaults: Object{
			"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
			"activation_function": "gelu_new", "resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1,
			"layer_norm_epsilon": 1e-5, "scale_attn_weights": true, "tie_word_embeddings": true,
		},
	},
	"gpt_neox": {
		read: readNeoX,
		names: names{
			root: "gpt_neox", embedding: "embed_in", embeddingDropout: "emb_dropout", stack: "layers",
			finalNorm:     "final_layer_norm",
			attentionNorm: "input_layernorm", attentionModule: "attention", packed: "query_key_value", output: "dense",
			mlpNorm: "post_attention_layernorm", up: "dense_h_to_4h", down: "dense_4h_to_h", activation: "act",
			attentionDropout: "post_attention_dropout", mlpDropout: "post_mlp_dropout",
		},
		defaults: Object{
			"vocab_size": 50432, "hidden_size": 6144, "intermediate_size": 24576, "num_hidden_layers": 44,
			"num_attention_heads": 64, "hidden_act": "gelu", "layer_norm_eps": 1e-5, "max_position_embeddings": 2048,
			"use_parallel_residual": true, "attention_bias": true, "rotary_pct": 0.25,
		},
	},
	"mixtral": {
		names: llamaNames, read: readMixtral,
		defaults: llamaDefaults(mistralDefaults, Object{
			"rms_norm_eps": 1e-5, "sliding_window": nil,
			"num_local_experts": 8, "num_experts": nil, "num_experts_per_tok": 2,
		}),
	},
	"qwen3_moe": {
		names: llamaNames, read: readQwen3MoE,
		defaults: llamaDefaults(qwenDefaults, Object{
			"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4,
			"attention_bias": false, "decoder_sparse_step": 1, "moe_intermediate_size": 768,
			"num_experts": 128, "num_local_experts": nil, "num_experts_per_tok": 8,
		}),
	},
	"deepseek_v3": {
		names: llamaNames, read: readDeepSeek,
		defaults: llamaDefaults(Object{
			"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
			"num_attention_heads": 128, "max_position_embeddings": 4096, "attention_bias": false,
			"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
			"v_head_dim": 128, "rope_interleave": true, "first_k_dense_replace": 3, "moe_intermediate_size": 2048,
			"n_routed_experts": 256, "num_local_experts": nil, "n_shared_experts": 1, "num_experts_per_tok": 8,
			"n_group": 8, "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
		}),
	},
	"gpt_oss": {
		names: llamaNames, read: readGPTOSS,
		defaults: llamaDefaults(Object{
			"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
			"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5,
			"max_position_embeddings": 131072, "attention_bias": true, "sliding_window": 128,
			"num_local_experts": 128, "num_experts": nil, "num_experts_per_tok": 4,
			"rope_parameters": map[string]any{"rope_type": "yarn", "factor": 32.0},
		}),
	},
}

func readLlama(r reader) {
	r.readDecoder("hidden_act")
	r.divide("hidden_size", "num_attention_heads")
	r.readAttentionBias()
	r.mlp.bias = r.flag("mlp_bias")
	r.fixWindows(0)
}

func readMistral(r reader) {
	r.readDecoder("hidden_act")
	r.readWindows(r.window(), func(int64) bool { return r.has("sliding_window") })
}

func readQwen2(r reader) {
	r.readQwen()
	r.attention.inputBias = true
}

func readQwen3(r reader) {
	r.readQwen()
	r.readAttentionBias()
	r.attention.normsHeads = true
}

func (r reader) readQwen() {
	r.readDecoder("hidden_act")
	window := r.optionalWindow()
	r.readWindows(window, func(i int64) bool { return window > 0 && i >= r.count("max_window_layers") })
}

func readGemma2(r reader) {
	r.readGemma(func(i int64) bool { return i%2 == 0 })
	r.attention.softcap = r.number("attn_logit_softcapping", 0)
}

func readGemma3(r reader) {
	r.readGemma(func(i int64) bool { return (i+1)%r.size("sliding_window_pattern") != 0 })
	r.attention.normsHeads = true
	if r.isSet("attn_logit_softcapping") {
		r.refuse("attn_logit_softcapping", "soft-capping in gemma3, which transformers does not apply,")
	}
	r.readRotaryByLayerType()
}

func (r reader) readGemma(slidesByDefault func(layer int64) bool) {
	r.readDecoder("hidden_activation")
	r.divide("hidden_size", "num_attention_heads")
	r.readAttentionBias()
	r.norm, r.sandwich = offsetRMSNorm, true
	r.embeddingScale = math.Sqrt(float64(r.hidden))
	r.logitCap = r.number("final_logit_softcapping", 0)
	r.setScale(1 / math.Sqrt(r.positive("query_pre_attn_scalar")))
	r.readWindows(r.window(), slidesByDefault)
}

func readPhi3(r reader) {
	r.readShared("hidden_act")
	r.readHeads()
	r.setRotary(r.readPartialRotary("partial_rotary_factor", map[string]string{"su": "longrope", "yarn": "longrope"}))
	r.attention.packing = concatenated
	r.mlp.joined = true
	r.activation = "activation_fn"
	r.dropout.residual = r.rate("resid_pdrop")
	r.fixWindows(r.window())
}

func readGPT2(r reader) {
	hidden, heads := r.spelling("hidden_size", "n_embd"), r.spelling("num_attention_heads", "n_head")
	r.readStack(hidden, r.spelling("num_hidden_layers", "n_layer"))
	r.positions = r.size(r.spelling("max_position_embeddings", "n_positions"))
	r.norm, r.eps, r.transposed = layerNorm, r.positive("layer_norm_epsilon"), true
	r.attention = attentionSizes{
		packing: concatenated, heads: r.size(heads), kvHeads: r.size(heads), width: r.divide(hidden, heads),
		inputBias: true, outputBias: true,
	}
	r.mlp = mlpSizes{width: r.sizeOr("n_inner", 4*r.hidden), bias: true}
	r.mlp.activation = r.readActivation("activation_function")
	r.dropout.embedding, r.dropout.residual = r.rate("embd_pdrop"), r.rate("resid_pdrop")
	r.dropout.attention = r.rate("attn_pdrop")
	r.setScale(1)
	if r.flag("scale_attn_weights") {
		r.setScale(1 / math.Sqrt(float64(r.attention.width)))
	}
	if r.flag("scale_attn_by_inverse_layer_idx") {
		for i := range r.layers {
			r.layers[i].scale /= float64(i + 1)
		}
	}
	if r.flag("reorder_and_upcast_attn") && r.options.Attention == planfile.AttentionUnfused {
		r.refuse("reorder_and_upcast_attn", "unfused attention in float32")
	}
	r.fixWindows(0)
}

func readNeoX(r reader) {
	r.readStack("hidden_size", "num_hidden_layers")
	r.norm, r.eps, r.parallel = layerNorm, r.positive("layer_norm_eps"), r.flag("use_parallel_residual")
	heads, width := r.size("num_attention_heads"), r.divide("hidden_size", "num_attention_heads")
	if r.sizeOr("head_dim", width) != width {
		r.fail("%s, but the heads of gpt_neox are hidden_size / num_attention_heads = %d wide",
			r.describe("head_dim"), width)
	}
	r.attention = attentionSizes{packing: byHead, heads: heads, kvHeads: heads, width: width}
	r.readAttentionBias()
	r.setScale(1 / math.Sqrt(float64(width)))
	r.setRotary(r.readPartialRotary("rotary_pct", nil))
	r.mlp = mlpSizes{width: r.size("intermediate_size"), activation: r.readActivation("hidden_act"), bias: true}
	r.dropout.embedding, r.dropout.residual = r.rate("hidden_dropout"), r.rate("hidden_dropout")
	r.dropout.attention = r.rate("attention_dropout")
	r.fixWindows(0)
}

func readMixtral(r reader) {
	r.readDecoder("hidden_act")
	r.fixWindows(r.window())
	r.readExperts(r.spelling("num_experts", "num_local_experts"), "intermediate_size", func(int64) bool { return true })
	r.experts.normalises = true
	r.refuseInTraining("router_jitter_noise", "noise before the router")
}

func readQwen3MoE(r reader) {
	r.readDecoder("hidden_act")
	r.readAttentionBias()
	r.attention.normsHeads = true
	r.fixWindows(r.optionalWindow())
	if r.isSet("shared_expert_intermediate_size") {
		r.refuse("shared_expert_intermediate_size", "a shared expert in qwen3_moe")
	}
	count := r.spelling("num_local_experts", "num_experts")
	if r.count(count) == 0 {
		return
	}
	dense, step := listOf[float64](r.settings, "mlp_only_layers", "layers' numbers"), r.size("decoder_sparse_step")
	slices.Sort(dense)
	r.readExperts(count, "moe_intermediate_size", func(i int64) bool {
		_, listed := slices.BinarySearch(dense, float64(i))
		return !listed && (i+1)%step == 0
	})
	r.experts.normalises = r.flag("norm_topk_prob")
}

func readDeepSeek(r reader) {
	r.readShared("hidden_act")
	heads, rotated := r.size("num_attention_heads"), r.size("qk_rope_head_dim")
	if r.sizeOr("num_key_value_heads", heads) != heads {
		r.fail("%s, but latent attention gives keys to each of the %d heads; the nearest that works is %[2]d",
			r.describe("num_key_value_heads"), heads)
	}
	r.attention = attentionSizes{
		packing: latent, heads: heads, kvHeads: heads, width: r.size("qk_nope_head_dim") + rotated,
		queryRank: r.sizeOr("q_lora_rank", 0), kvRank: r.size("kv_lora_rank"),
		rotated: rotated, valueWidth: r.size("v_head_dim"),
	}
	r.readAttentionBias()
	r.readLatentRotary()
	r.fixWindows(0)
	r.readGroupedExperts()
	if r.isSet("num_nextn_predict_layers") && r.options.Task == planfile.TaskTrain {
		r.note("%s; those layers are left out, as transformers leaves them out", r.describe("num_nextn_predict_layers"))
	}
}

func readGPTOSS(r reader) {
	r.readDecoder("hidden_act")
	r.readAttentionBias()
	r.attention.sinks = true
	r.readWindows(r.window(), func(i int64) bool { return i%2 == 0 })
	r.readExperts(r.spelling("num_experts", "num_local_experts"), "intermediate_size", func(int64) bool { return true })
	r.experts.routing, r.experts.clamped = topThenSoftmax, true
	if r.number("swiglu_limit", gateLimit) != gateLimit {
		r.refuse("swiglu_limit", "a limit other than the 7 that transformers uses")
	}
}
