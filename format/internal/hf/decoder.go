package hf

import (
	"strconv"

	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/program"
)

// ignoredLabel is the label that the loss leaves out.
const ignoredLabel = -100

var (
	batch = symbolic("batch")
	seq   = symbolic("seq")
)

// A builder writes a model's graph.
type builder struct {
	*graph
	*model
	options Options
	// compute is the dtype of the activations, and that in which ops see the parameters.
	compute program.DType

	// length is the number of new tokens in each sequence, and tokens that in all of them.
	length, tokens size
	// places holds the position of each new token.
	places tensor
	// angles holds the cosines and sines of each table.
	angles map[*rotary][2]tensor
	// slots holds, by window, where a cache takes the new token.
	slots map[int64]tensor
	// quantises says that some weight so far is quantised.
	quantises bool
}

func (b *builder) decodes() bool { return b.options.Task == planfile.TaskDecode }

func (b *builder) trains() bool { return b.options.Task == planfile.TaskTrain }

func (b *builder) languageModel() {
	b.length, b.tokens = seq, symbolic("batch*seq")
	if b.decodes() {
		b.length, b.tokens = fixed(1), batch
	}
	ids := b.declare("input_ids", program.Input, program.Int64, batch, b.length)
	leave := b.enter(b.root)
	x, table := b.embed(ids)
	b.prepareLayers()
	for i := 0; i < len(b.layers) && b.err == nil; i++ {
		x = b.layer(i, x)
	}
	x = b.normalise(b.finalNorm, x, b.eps)
	leave()
	result := b.head(x, table)
	if b.trains() {
		result = b.loss(result)
	}
	b.block.Outputs = []string{result.name}
}

// parameter declares one of the current module's, and returns it as ops see it.
func (b *builder) parameter(name string, shape ...int64) tensor {
	t, _ := b.stored(name, program.Parameter, b.dtype, shape...)
	t.dtype = b.compute
	return t
}

// embed also returns the table of tokens.
func (b *builder) embed(ids tensor) (x, table tensor) {
	leave := b.enter(b.embedding)
	table = b.parameter("weight", b.vocab, b.hidden)
	lookup := b.aten("embedding.default").in("weight", table).in("indices", ids)
	if b.padding >= 0 {
		lookup.set("padding_idx", b.padding)
	}
	x = lookup.gives(b.compute, batch, b.length, fixed(b.hidden))
	if b.embeddingScale != 0 {
		x = b.times(x, b.embeddingScale)
	}
	leave()
	if b.decodes() {
		b.places = b.declare("cache_position", program.Input, program.Int64, b.length)
	} else {
		b.places = b.aten("arange.default").set("end", seq.String()).gives(program.Int64, seq)
	}
	if b.positions > 0 {
		x = b.add(x, b.embedPositions())
	}
	return b.drop(b.embeddingDropout, x, b.dropout.embedding), table
}

func (b *builder) embedPositions() tensor {
	defer b.enter("wpe")()
	lookup := b.aten("embedding.default").in("weight", b.parameter("weight", b.positions, b.hidden))
	return lookup.in("indices", b.places).gives(b.compute, b.length, fixed(b.hidden))
}

// prepareLayers works out once what the layers share.
func (b *builder) prepareLayers() {
	b.angles, b.slots = map[*rotary][2]tensor{}, map[int64]tensor{0: b.places}
	for _, l := range b.layers {
		if _, done := b.angles[l.rotary]; !done && l.rotary != nil {
			b.angles[l.rotary] = b.rotaryAngles(l.rotary)
		}
		if _, done := b.slots[l.window]; !done && b.decodes() {
			b.slots[l.window] = b.aten("remainder.Scalar").in("self", b.places).set("other", l.window).like(b.places)
		}
	}
}

func (b *builder) rotaryAngles(table *rotary) (cosAndSin [2]tensor) {
	defer b.enter("rotary_emb")()
	frequencies, _ := b.stored(table.prefix+"inv_freq", program.Const, program.Float32, table.pairs)
	places := b.unsqueeze(b.cast(b.places, program.Float32), 1)
	product := b.aten("mul.Tensor").in("self", places).in("other", frequencies)
	angles := product.gives(program.Float32, b.length, fixed(table.pairs))
	for i, opType := range []string{"cos.default", "sin.default"} {
		cosAndSin[i] = b.cast(b.times(b.apply(opType, angles), table.factor), b.compute)
	}
	return cosAndSin
}

func (b *builder) layer(i int, x tensor) tensor {
	defer b.enter(b.stack + "." + strconv.Itoa(i))()
	l, mlpNorm := b.layers[i], b.mlpNorm
	attended := b.attend(l, b.normalise(b.attentionNorm, x, b.eps))
	if b.sandwich {
		attended = b.normalise("post_attention_layernorm", attended, b.eps)
		mlpNorm = "pre_feedforward_layernorm"
	}
	attended = b.drop(b.attentionDropout, attended, b.dropout.residual)
	if !b.parallel {
		x = b.add(x, attended)
	}
	y := b.normalise(mlpNorm, x, b.eps)
	if l.routed {
		y = b.mixture(y)
	} else {
		y = b.feedForward("mlp", y, b.mlp.width)
	}
	if b.sandwich {
		y = b.normalise("post_feedforward_layernorm", y, b.eps)
	}
	y = b.drop(b.mlpDropout, y, b.dropout.residual)
	if b.parallel {
		y = b.add(y, attended)
	}
	return b.add(x, y)
}

func (b *builder) normalise(module string, x tensor, eps float64) tensor {
	defer b.enter(module)()
	opType, weight, bias := "rms_norm.default", b.parameter("weight", x.width()), tensor{}
	switch b.norm {
	case rmsNorm:
	case offsetRMSNorm:
		weight = b.plus(weight, 1)
	case layerNorm:
		opType, bias = "layer_norm.default", b.parameter("bias", x.width())
	}
	c := b.aten(opType).in("input", x).in("weight", weight).in("bias", bias)
	return c.set("normalized_shape", []int64{x.width()}).set("eps", eps).like(x)
}

// drop adds a dropout if the task and the rate call for one. module may be "" for the current one.
func (b *builder) drop(module string, x tensor, rate float64) tensor {
	if !b.trains() || rate == 0 {
		return x
	}
	if module != "" {
		defer b.enter(module)()
	}
	return b.aten("dropout.default").in("input", x).set("p", rate).set("train", true).like(x)
}

func (b *builder) feedForward(module string, x tensor, width int64) tensor {
	defer b.enter(module)()
	var y tensor
	switch {
	case b.mlp.joined:
		y = b.gate(b.project("gate_up_proj", x, 2*width, b.mlp.bias))
	case b.mlp.gated:
		y = b.activate(b.project("gate_proj", x, width, b.mlp.bias))
		y = b.mul(y, b.project(b.up, x, width, b.mlp.bias))
	default:
		y = b.activate(b.project(b.up, x, width, b.mlp.bias))
	}
	return b.project(b.down, y, b.hidden, b.mlp.bias)
}

// gate multiplies the second half of each row by the activation of the first.
func (b *builder) gate(x tensor) tensor {
	halves := b.split(x, -1, x.width()/2, x.width()/2)
	return b.mul(b.activate(halves[0]), halves[1])
}

func (b *builder) activate(x tensor) tensor {
	defer b.enter(b.activation)()
	c := b.aten(b.mlp.activation.opType).in("self", x)
	if b.mlp.activation.tanh {
		c.set("approximate", "tanh")
	}
	return c.like(x)
}

// head returns the logits. table is that of the embedding.
func (b *builder) head(x, table tensor) tensor {
	leave := b.enter("lm_head")
	w := weight{values: table, outputs: b.vocab}
	if b.tied {
		b.block.Var(table.name).Aliases = []string{b.path("weight")}
	} else {
		w = b.weight(b.vocab, b.hidden)
	}
	logits := b.linear(x, w, tensor{})
	leave()
	if b.logitCap != 0 {
		logits = b.times(b.apply("tanh.default", b.times(logits, 1/b.logitCap)), b.logitCap)
	}
	return logits
}

// loss is the mean over the tokens that have a next label. It shifts the labels, which are small, and not the logits.
func (b *builder) loss(logits tensor) tensor {
	labels := b.declare("labels", program.Input, program.Int64, batch, seq)
	defer b.enter("loss_function")()
	pad := b.aten("constant_pad_nd.default").in("self", labels).set("pad", []int64{-1, 1}).set("value", ignoredLabel)
	targets := b.view(pad.like(labels), b.tokens)
	if b.options.Loss == planfile.LossFloat32 {
		logits = b.cast(logits, program.Float32)
	}
	scores := b.view(logits, b.tokens, fixed(b.vocab))
	return b.aten("cross_entropy_loss.default").in("self", scores).in("target", targets).gives(scores.dtype)
}
