package hf

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
)

// This file chooses a config's family, and checks the keys that mean the same in all.

// A reader fills in a model from a config.
type reader struct {
	settings
	*model
	options Options
	work    *budget.Meter
}

func readModel(work *budget.Meter, config Object, options Options) (_ *model, notes []string, _ error) {
	outer := settings{report: &report{}, values: config}
	s, modelType := outer, outer.text("model_type")
	if modelType == "gemma3" {
		s, modelType = outer.object("text_config"), "gemma3_text"
		s.note("only the text model of gemma3 is planned, without its vision tower")
	}
	f, known := families[modelType]
	if !known {
		types := append(slices.Collect(maps.Keys(families)), "gemma3")
		slices.Sort(types)
		s.fail("%s; the known types are %s. For any other, %s",
			s.describe("model_type"), strings.Join(types, ", "), exportInstead)
		return nil, nil, s.err
	}
	s.defaults = f.defaults
	r := reader{settings: s, model: &model{names: f.names, padding: -1}, options: options, work: work}
	r.refuseOtherModels(outer)
	f.read(r)
	r.noteIgnored(modelType)
	if outer.states("tie_word_embeddings") && outer.flag("tie_word_embeddings") != r.tied {
		r.note("%s, and that is followed, although %s", r.describe("tie_word_embeddings"),
			outer.describe("tie_word_embeddings"))
	}
	r.readDType(outer, cmp.Or(f.dtype, program.BFloat16))
	r.readQuantisation(outer)
	return r.model, s.notes, s.err
}

func (r reader) readDType(outer settings, otherwise program.DType) {
	for _, s := range []settings{r.settings, outer} {
		key := s.spelling("dtype", "torch_dtype")
		if !s.has(key) || s.get(key) == "auto" {
			continue
		}
		r.dtype = s.dtypeOf(key)
		if !r.dtype.IsFloat() || r.dtype.Bits() < 16 {
			s.expect(key, "bfloat16, float16, float32 or float64")
		}
		return
	}
	r.dtype = otherwise
	r.note("it has no dtype, so its weights are taken to be %s", otherwise)
}

// refuseOtherModels handles the keys that make any family's model something else than a causal decoder.
func (r reader) refuseOtherModels(outer settings) {
	for _, other := range [][2]string{
		{"use_bidirectional_attention", "attention to later tokens"},
		{"add_cross_attention", "cross-attention"},
		{"is_encoder_decoder", "an encoder"},
		{"pruned_heads", "pruning"},
		{"per_layer_config", "a config for each layer"},
	} {
		if r.isSet(other[0]) {
			r.refuse(other[0], other[1])
		}
	}
	if _, stated := r.values["is_causal"]; stated && !r.flag("is_causal") {
		r.refuse("is_causal", "attention to later tokens")
	}
	for _, name := range listOf[string](outer, "architectures", "names") {
		generates := func(ending string) bool { return strings.HasSuffix(name, ending) }
		if !slices.ContainsFunc([]string{"ForCausalLM", "LMHeadModel", "ForConditionalGeneration"}, generates) {
			r.note("it names the architecture %.100q, but the causal language model is planned, with its head", name)
			break
		}
	}
}

// foreignKeys change the graph of some model. A family that reads one has it among its defaults.
var foreignKeys = strings.Fields(`
	attention_bias mlp_bias lm_head_bias qkv_bias bias use_bias
	sliding_window attention_chunk_size attn_logit_softcapping final_logit_softcapping clip_qkv
	num_key_value_heads multi_query kv_lora_rank use_qk_norm qk_layernorm qk_norm
	alibi use_alibi rotary_pct no_rope_layers use_parallel_residual parallel_attn
	num_local_experts num_experts n_routed_experts n_shared_experts num_shared_experts
	embedding_multiplier attention_multiplier residual_multiplier logits_scaling logit_scale scale_emb scale_depth`)

// noteIgnored warns of the keys that would change the graph, but that transformers does not read for this family.
func (r reader) noteIgnored(modelType string) {
	// A key that agrees with what the family always has needs no warning, and one that denies it does.
	biased, normed := r.attention.inputBias, r.attention.normsHeads
	always := map[string]bool{
		"attention_bias": biased, "qkv_bias": biased, "mlp_bias": r.mlp.bias,
		"use_qk_norm": normed, "qk_layernorm": normed, "qk_norm": normed,
	}
	for _, key := range foreignKeys {
		_, read := r.defaults[key]
		if !read && r.states(key) && r.isSet(key) != always[key] {
			r.note("%s, which is ignored, as transformers ignores it for %s", r.describe(key), modelType)
		}
	}
}

// refuseInTraining refuses a setting that only the graph for training would show.
func (r reader) refuseInTraining(key, feature string) {
	if r.options.Task == planfile.TaskTrain && r.isSet(key) {
		r.fail("%s, but %s is not modelled; turn it off, or %s", r.describe(key), feature, exportInstead)
	}
}
