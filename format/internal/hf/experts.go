package hf

import (
	"fmt"
	"math"

	"github.com/distattr/distattrd/program"
)

// The constants of gpt-oss's gate.
const (
	gateLimit     = 7.0
	gateSharpness = 1.702
)

// mixture is an MLP of routed experts.
func (b *builder) mixture(x tensor) tensor {
	defer b.enter("mlp")()
	tokens := b.view(x, b.tokens, fixed(b.hidden))
	weights, chosen := b.route(tokens)
	y := b.view(b.runExperts(tokens, weights, chosen), x.shape...)
	if b.experts.hasShared {
		y = b.add(y, b.feedForward("shared_experts", x, b.experts.shared))
	}
	return y
}

// route returns each token's experts, and their weights.
func (b *builder) route(tokens tensor) (weights, chosen tensor) {
	e := b.experts
	if e.routing == topThenSoftmax {
		defer b.enter("router")()
		router := b.router()
		weights, chosen = b.top(b.linear(tokens, router, b.parameter("bias", e.count)), e.perToken)
		return b.softmax(weights), chosen
	}
	defer b.enter("gate")()
	if e.routing == groupedSigmoid {
		weights, chosen = b.routeByGroup(tokens)
	} else {
		logits := b.cast(b.linear(tokens, b.router(), tensor{}), program.Float32)
		weights, chosen = b.top(b.softmax(logits), e.perToken)
	}
	if e.normalises {
		total := b.unsqueeze(b.sum(weights, 1), 1)
		if e.routing == groupedSigmoid {
			total = b.plus(total, 1e-20) // Every sigmoid may round to 0.
		}
		weights = b.combine("div.Tensor", weights, total)
	}
	if e.routing == groupedSigmoid {
		weights = b.times(weights, e.scale)
	}
	return b.cast(weights, b.compute), chosen
}

// router declares its weight, which is never quantised.
func (b *builder) router() weight {
	return weight{values: b.parameter("weight", b.experts.count, b.hidden), outputs: b.experts.count}
}

// routeByGroup scores in float32. A bias steers the choice, and is no part of the weights.
func (b *builder) routeByGroup(tokens tensor) (weights, chosen tensor) {
	e, router := b.experts, b.router()
	router.values = b.cast(router.values, program.Float32)
	scores := b.apply("sigmoid.default", b.linear(b.cast(tokens, program.Float32), router, tensor{}))
	bias, _ := b.stored("e_score_correction_bias", program.Buffer, program.Float32, e.count)
	steered := b.add(b.apply("detach.default", scores), bias)
	if e.topGroups < e.groups {
		byGroup := b.view(steered, b.tokens, fixed(e.groups), fixed(e.count/e.groups))
		bestTwo, _ := b.top(byGroup, 2)
		groupScores := b.sum(bestTwo, 2)
		_, best := b.top(groupScores, e.topGroups)
		fill := b.aten("full_like.default").in("self", groupScores).set("fill_value", -math.MaxFloat32)
		closed := fill.like(groupScores)
		open := b.aten("scatter.value").in("self", closed).in("index", best).set("dim", 1).set("value", 0.0)
		steered = b.view(b.add(byGroup, b.unsqueeze(open.like(closed), 2)), scores.shape...)
	}
	_, chosen = b.top(steered, e.perToken)
	gather := b.aten("gather.default").in("self", scores).in("index", chosen).set("dim", 1)
	return gather.gives(scores.dtype, chosen.shape...), chosen
}

// runExperts sorts a row for each token and chosen expert by expert, multiplies the rows group by group, and
// puts them back. The planner finds the region by these ops.
func (b *builder) runExperts(tokens, weights, chosen tensor) tensor {
	defer b.enter("experts")()
	e := b.experts
	count := symbolic(fmt.Sprintf("%d*%s", e.perToken, b.tokens))
	weights, chosen = b.reshape(weights, count), b.reshape(chosen, count)
	sort := b.aten("sort.default").in("self", chosen)
	experts, order := sort.like(chosen), sort.like(chosen)
	rows := b.rows(tokens, b.aten("floor_divide.default").in("self", order).set("other", e.perToken).like(order))
	weights = b.unsqueeze(b.rows(weights, order), 1)
	ends := b.endsOf(experts)
	project := func(name string, x tensor, outputs int64) tensor {
		y := b.projectByExpert(name, x, ends, outputs)
		if e.clamped {
			y = b.add(y, b.rows(b.parameter(name+"_bias", e.count, outputs), experts))
		}
		return y
	}
	gate := b.gate
	if e.clamped {
		gate = b.clampedGate
	}
	rows = gate(project("gate_up_proj", rows, 2*e.width))
	// Without a bias, a row may be weighed on either side of the last product. It is done where the row is narrower.
	if !e.clamped && e.width < b.hidden {
		rows = project("down_proj", b.mul(rows, weights), b.hidden)
	} else {
		rows = b.mul(project("down_proj", rows, b.hidden), weights)
	}
	rows = b.rows(rows, b.apply("argsort.default", order))
	return b.sum(b.view(rows, b.tokens, fixed(e.perToken), fixed(b.hidden)), 1)
}

// endsOf returns where each expert's rows end, given the expert of each.
func (b *builder) endsOf(experts tensor) tensor {
	n, ids := b.experts.count, b.cast(experts, program.Int32)
	histogram := b.aten("histc.default").in("self", ids).set("bins", n).set("min", 0).set("max", n)
	counts := histogram.gives(program.Int32, fixed(n))
	return b.aten("cumsum.default").in("self", counts).set("dim", 0).set("dtype", string(program.Int32)).like(counts)
}

// clampedGate takes rows in which gates and values alternate.
func (b *builder) clampedGate(x tensor) tensor {
	everyOther := func(start int) tensor {
		c := b.aten("slice.Tensor").in("self", x).set("dim", 1).set("start", start).set("end", x.width()).set("step", 2)
		return c.gives(x.dtype, x.with(-1, fixed(x.width()/2))...)
	}
	gate, up := everyOther(0), everyOther(1)
	gate = b.aten("clamp.default").in("self", gate).set("max", gateLimit).like(gate)
	up = b.aten("clamp.default").in("self", up).set("min", -gateLimit).set("max", gateLimit).like(up)
	gate = b.mul(gate, b.apply("sigmoid.default", b.times(gate, gateSharpness)))
	return b.mul(b.plus(up, 1), gate)
}
