package memory

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
)

// A backwardTracer follows the code in reverse, as a derived backward pass does.
type backwardTracer struct {
	*tracer
	defined []int32
	// gradients holds the location of each value's, once some reader has given it one.
	gradients []location
	// again describes the recomputed section that the pass is in, or is nil.
	again *recomputation
}

func (t *tracer) traceBackward() {
	p := &t.Program
	t.work.Spend(budget.Program, 200*len(p.Code))
	b := &backwardTracer{tracer: t, defined: p.Definitions(), gradients: make([]location, len(p.Values))}
	b.seed()
	for i := len(p.Code) - 1; i >= 0; i-- {
		in := &p.Code[i]
		tick := sharded.BackwardTick(in.Tick, len(t.graph.Ops))
		if b.again != nil && b.again.section != in.Section {
			b.endRecomputation()
		}
		if code := p.RecomputedUntil(i); code != nil {
			b.recompute(code)
		}
		switch {
		case in.Derivative != nil:
			b.keepForBackward(in, tick)
			b.undoRun(in, tick)
		case in.Kind == lowered.Transfer && in.Move.Differentiated:
			b.undoTransfer(in, tick)
		case in.Kind == lowered.Assign && len(in.Out) > 0:
			b.accumulate(in.In[0], b.gradients[in.Out[0]], tick)
		}
	}
	if b.again != nil {
		b.endRecomputation()
	}
	b.addImbalance(b.gradients)
}

// seed gives the results their gradients. If one is a single number, that is taken to be the loss,
// and the only one that has a gradient.
func (b *backwardTracer) seed() {
	p := &b.Program
	isLoss := func(r lowered.Port) bool {
		return r.Differentiated && digit.Product(p.PlaceOfValue(r.Value).Shape) == 1
	}
	hasLoss := slices.ContainsFunc(p.Results, isLoss)
	for _, r := range p.Results {
		if isLoss(r) || r.Differentiated && !hasLoss {
			b.gradients[r.Value] = b.allocateGradient(r.Value, sharded.InputTick(int32(len(b.graph.Ops))))
		}
	}
}

func (b *backwardTracer) allocateGradient(value, tick int32) location {
	return b.allocate(b.Program.Values[value].Var, Gradient, b.Program.Values[value].Place, tick)
}

// accumulate adds one reader's term to a value's gradient.
func (b *backwardTracer) accumulate(value int32, term location, tick int32) {
	b.keep(term, tick+1)
	if b.gradients[value].buffer == 0 {
		b.gradients[value] = term
	}
}

// keepForBackward keeps alive what an op's backward pass reads.
func (b *backwardTracer) keepForBackward(run *lowered.Instruction, tick int32) {
	for _, value := range run.Derivative.Regathers {
		gather := &b.Program.Code[b.defined[value]]
		b.keep(b.values[gather.In[0]], tick)
		b.addScratch(gather.Move.Var, gather.Move.Route, tick-1)
		b.values[value] = b.allocate(gather.Move.Var, Copy, b.Program.Values[value].Place, tick-1)
	}
	for _, value := range run.Derivative.Keeps {
		b.keep(b.kept(value), tick+1)
	}
	if b.Typed.Rules[run.Op].Keeps == rule.KeepsMask && run.Out[0] >= 0 {
		value, place := b.Program.Values[run.Out[0]], b.Program.PlaceOfValue(run.Out[0])
		bytes := place.Bytes * 8 / int64(max(place.DType.Bits(), 8))
		mask := Buffer{Var: value.Var, Kind: Activation, Start: run.Tick, End: tick + 1, Bytes: bytes}
		if b.again != nil {
			mask.Start = b.again.tick
		}
		b.add(mask, place.Mesh)
	}
}

func (b *backwardTracer) undoRun(run *lowered.Instruction, tick int32) {
	r := b.Typed.Rules[run.Op]
	for _, value := range run.Out {
		if value >= 0 {
			b.keep(b.gradients[value], tick+1)
		}
	}
	if r.Keeps == rule.KeepsSoftmax {
		b.keep(b.allocateGradient(run.In[0], tick), tick+1)
	}
	// A view or a sum hands its output's gradient on as it is.
	handsOn := len(run.Out) == 1 && len(run.Derivative.Keeps) == 0 && r.Keeps != rule.KeepsMask &&
		(r.View != rule.Copies || r.Elementwise)
	for _, k := range run.Derivative.Inputs {
		value := run.In[k]
		if handsOn && b.Program.PlaceOfValue(value).Bytes == b.Program.PlaceOfValue(run.Out[0]).Bytes {
			b.accumulate(value, b.gradients[run.Out[0]], tick)
		} else {
			b.accumulate(value, b.allocateGradient(value, tick), tick)
		}
	}
	for _, body := range b.graph.Ops[run.Op].Bodies {
		for _, v := range body.Out {
			b.keep(b.gradients[v], tick+1)
		}
	}
}

func (b *backwardTracer) undoTransfer(in *lowered.Instruction, tick int32) {
	gradient := b.gradients[in.Out[0]]
	if in.Move.Exchange != nil {
		b.keep(gradient, tick+1)
		gradient = b.allocateGradient(in.In[0], tick)
	}
	for _, leg := range in.Move.Back {
		b.keep(gradient, tick+1)
		if leg.Kind == lowered.Routed {
			b.addScratch(in.Move.Var, leg.Route, tick)
		}
		if leg.Kind == lowered.Weighed {
			b.keep(b.kept(in.In[0]), tick+1)
			bytes := b.Program.Routes[leg.Route].PeakBytes
			terms := Buffer{Var: in.Move.Var, Kind: Scratch, Start: tick, End: tick + 1, Bytes: bytes}
			b.add(terms, b.Program.Places[leg.To].Mesh)
		}
		gradient = b.allocate(in.Move.Var, Gradient, leg.To, tick)
	}
	b.accumulate(in.In[0], gradient, tick)
}
