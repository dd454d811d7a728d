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

// A model is an architecture, with every default filled in and every size checked.
type model struct {
	names
	dtype         program.DType
	vocab, hidden int64
	layers        []layer
	// positions is the number of learned positions, or 0 if they are rotary.
	positions int64
	// padding is the token whose embedding gets no gradient, or -1.
	padding int64
	tied    bool
	// embeddingScale multiplies the embeddings, and logitCap soft-caps the logits. 0 is neither.
	embeddingScale, logitCap float64

	norm normKind
	eps  float64
	// sandwich puts a norm after each block too. parallel has both blocks read the layer's input.
	sandwich, parallel bool

	attention attentionSizes
	mlp       mlpSizes
	experts   expertSizes
	dropout   struct{ embedding, attention, residual float64 }
	// transposed says that the layers' weights are [in, out].
	transposed bool

	// quantisation is nil if all weights have the model's dtype.
	quantisation *quantisation
}

// A layer has what differs between layers.
type layer struct {
	// window is how many positions a query sees, its own among them, or 0 for all.
	window int64
	// scale multiplies the scores.
	scale  float64
	rotary *rotary
	routed bool
}

type normKind int

const (
	rmsNorm normKind = iota
	// offsetRMSNorm scales by 1 + weight.
	offsetRMSNorm
	layerNorm
)

// A packing says how the projections to queries, keys and values are stored.
type packing int

const (
	separate packing = iota
	// concatenated is one weight: all queries, then all keys, then all values.
	concatenated
	// byHead is one weight, with each head's query, key and value together.
	byHead
	// latent is DeepSeek's, through a low rank.
	latent
)

type attentionSizes struct {
	packing               packing
	heads, kvHeads, width int64
	inputBias, outputBias bool
	normsHeads, sinks     bool
	softcap               float64
	// Under latent, width is that of a query, whose last rotated elements have positions. queryRank may be 0.
	queryRank, kvRank, rotated, valueWidth int64
}

type mlpSizes struct {
	width      int64
	activation activation
	// gated has a gate beside the up projection, and joined has both in one weight.
	gated, joined, bias bool
}

// A routing is a way to choose a token's experts and weigh them.
type routing int

const (
	softmaxThenTop routing = iota
	topThenSoftmax
	// groupedSigmoid chooses among the experts of the best groups.
	groupedSigmoid
)

type expertSizes struct {
	routing                routing
	count, perToken, width int64
	// normalises makes a token's weights add up to 1.
	normalises bool
	// groups, topGroups and scale are for groupedSigmoid.
	groups, topGroups int64
	scale             float64
	// shared is the width of an MLP that every token passes through as well.
	shared    int64
	hasShared bool
	// clamped is gpt-oss's kind of expert: [in, out] weights with biases, and gates that alternate with their values.
	clamped bool
}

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
		r.dtype, _ = program.ParseDType(s.text(key)) // It gives no float for what it does not know.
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

// noteIgnored warns of the keys that change some family's graph, but that transformers does not read for this one.
func (r reader) noteIgnored(modelType string) {
	for _, key := range []string{
		"attention_bias", "mlp_bias", "lm_head_bias", "qkv_bias", "sliding_window", "attention_chunk_size",
		"attn_logit_softcapping", "final_logit_softcapping", "num_local_experts", "num_experts", "num_key_value_heads",
	} {
		if _, read := r.defaults[key]; !read && r.isSet(key) {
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
