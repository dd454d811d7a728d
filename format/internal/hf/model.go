package hf

import "github.com/distattr/distattrd/program"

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
