package hf

import (
	"maps"
	"math"
	"slices"
	"strings"
)

// This file reads the groups of keys that several families share.

func (r reader) readStack(hiddenKey, layersKey string) {
	r.vocab, r.hidden = r.size("vocab_size"), r.size(hiddenKey)
	r.layers = make([]layer, r.whole(layersKey, 1, maxLayers))
	r.tied = r.flag("tie_word_embeddings")
}

// readShared reads what a model like Llama has outside its attention.
func (r reader) readShared(activationKey string) {
	r.readStack("hidden_size", "num_hidden_layers")
	r.eps = r.positive("rms_norm_eps")
	r.mlp = mlpSizes{width: r.size("intermediate_size"), activation: r.readActivation(activationKey), gated: true}
	r.dropout.attention = r.rate("attention_dropout")
	// A padding token outside the vocabulary has no effect, and a negative one counts from the end.
	token, ok := r.get("pad_token_id").(float64)
	if ok && -float64(r.vocab) <= token && token < float64(r.vocab) {
		r.padding = (int64(token) + r.vocab) % r.vocab
	}
}

// readDecoder reads a model like Llama, and leaves its biases and windows to the caller.
func (r reader) readDecoder(activationKey string) {
	r.readShared(activationKey)
	r.readHeads()
	r.setRotary(r.readWholeRotary(r.rotarySettings(), r.attention.width, "head_dim"))
}

func (r reader) readHeads() {
	a := &r.attention
	a.heads = r.size("num_attention_heads")
	a.kvHeads = r.sizeOr("num_key_value_heads", a.heads)
	if r.has("num_key_value_heads") {
		r.divide("num_attention_heads", "num_key_value_heads")
	}
	a.width = r.sizeOr("head_dim", 0)
	if a.width == 0 {
		a.width = r.divide("hidden_size", "num_attention_heads")
	}
	r.setScale(1 / math.Sqrt(float64(a.width)))
}

func (r reader) readAttentionBias() {
	r.attention.inputBias = r.flag("attention_bias")
	r.attention.outputBias = r.attention.inputBias
}

func (r reader) setScale(scale float64) {
	for i := range r.layers {
		r.layers[i].scale = scale
	}
}

// window returns the size of a window, or 0.
func (r reader) window() int64 {
	if !r.has("sliding_window") {
		return 0
	}
	return r.whole("sliding_window", 1, 1<<50)
}

// optionalWindow is window for a family that has to turn it on.
func (r reader) optionalWindow() int64 {
	if !r.flag("use_sliding_window") {
		return 0
	}
	return r.window()
}

const (
	fullLayer    = "full_attention"
	slidingLayer = "sliding_attention"
)

// layerTypes returns an entry for each layer, or nil if the config has none.
func (r reader) layerTypes() []string {
	types := listOf[string](r.settings, "layer_types", "texts")
	if r.has("layer_types") && len(types) != len(r.layers) {
		r.fail("layer_types has %d entries, but there are %d layers; give one for each, or remove the key",
			len(types), len(r.layers))
		return nil
	}
	for _, kind := range types {
		if kind != fullLayer && kind != slidingLayer {
			r.fail("layer_types has %.100q, but only %s and %s are modelled; %s",
				kind, fullLayer, slidingLayer, exportInstead)
			return nil
		}
	}
	return types
}

// readWindows gives a window to the layers that layer_types marks, or else to those that slide by default.
func (r reader) readWindows(window int64, slidesByDefault func(layer int64) bool) {
	types := r.layerTypes()
	for i := range r.layers {
		slides := types == nil && slidesByDefault(int64(i)) || types != nil && types[i] == slidingLayer
		if slides && window == 0 {
			r.fail("layer %d has %s, but no sliding_window is in use; give one, or set layer_types", i, slidingLayer)
			return
		}
		if slides {
			r.layers[i].window = window
		}
	}
}

// fixWindows gives all layers one window, in a family that does not go by layer_types.
func (r reader) fixWindows(window int64) {
	if slices.ContainsFunc(r.layerTypes(), func(kind string) bool { return (kind == slidingLayer) != (window > 0) }) {
		r.refuse("layer_types", "a window that goes by the layer in this family")
	}
	for i := range r.layers {
		r.layers[i].window = window
	}
}

// An activation is an element-wise ATen op.
type activation struct {
	opType string
	// tanh says that a GELU is approximated.
	tanh bool
}

var (
	exactGELU   = activation{opType: "gelu.default"}
	tanhGELU    = activation{opType: "gelu.default", tanh: true}
	activations = map[string]activation{
		"silu": {opType: "silu.default"}, "swish": {opType: "silu.default"},
		"gelu": exactGELU, "gelu_python": exactGELU,
		"gelu_new": tanhGELU, "gelu_fast": tanhGELU, "gelu_accurate": tanhGELU,
		"gelu_pytorch_tanh": tanhGELU, "gelu_python_tanh": tanhGELU,
		"relu": {opType: "relu.default"}, "relu6": {opType: "relu6.default"},
		"leaky_relu": {opType: "leaky_relu.default"}, "hardswish": {opType: "hardswish.default"},
		"mish": {opType: "mish.default"}, "sigmoid": {opType: "sigmoid.default"}, "tanh": {opType: "tanh.default"},
	}
)

func (r reader) readActivation(key string) activation {
	a, known := activations[r.text(key)]
	if !known {
		r.refuse(key, "an activation other than "+strings.Join(slices.Sorted(maps.Keys(activations)), ", "))
	}
	return a
}

// readExperts gives experts to the layers that are routed. If none is, their keys are not read.
func (r reader) readExperts(countKey, widthKey string, isRouted func(layer int64) bool) {
	routed := false
	for i := range r.layers {
		r.layers[i].routed = isRouted(int64(i))
		routed = routed || r.layers[i].routed
	}
	if !routed {
		return
	}
	r.experts.count, r.experts.width = r.size(countKey), r.size(widthKey)
	r.experts.perToken = r.atMost("num_experts_per_tok", r.experts.count, "experts")
	r.refuseInTraining("output_router_logits", "the loss that balances the experts")
}

// readGroupedExperts reads DeepSeek's.
func (r reader) readGroupedExperts() {
	count, dense := r.spelling("num_local_experts", "n_routed_experts"), r.count("first_k_dense_replace")
	r.readExperts(count, "moe_intermediate_size", func(i int64) bool { return i >= dense })
	e := &r.experts
	if e.count == 0 {
		return
	}
	// DeepSeek's own code reads these keys, and transformers has only these values.
	for _, only := range []struct {
		key   string
		value any
	}{{"scoring_func", "sigmoid"}, {"topk_method", "noaux_tc"}, {"moe_layer_freq", 1.0}} {
		if r.has(only.key) && r.get(only.key) != only.value {
			r.refuse(only.key, "routing other than DeepSeek-V3's")
		}
	}
	e.routing, e.normalises = groupedSigmoid, r.nullableFlag("norm_topk_prob")
	e.scale = r.positive("routed_scaling_factor")
	e.shared, e.hasShared = r.count("n_shared_experts")*e.width, true
	e.groups = r.size("n_group")
	if r.divide(count, "n_group") < 2 {
		r.fail("%s and %s, but a group is scored by its two best experts; the nearest that works is %s %d",
			r.describe(count), r.describe("n_group"), count, 2*e.groups)
	}
	e.topGroups = r.atMost("topk_group", e.groups, "groups")
}
