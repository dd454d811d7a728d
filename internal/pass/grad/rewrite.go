package grad

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/sharded"
)

// This file writes the code again, with a move wherever a gradient has to change its form.

func (d *deriver) rewrite() {
	d.out.Code = make([]lowered.Instruction, 0, len(d.Program.Code)+len(d.Program.Code)/8)
	d.out.Inputs = slices.Clone(d.out.Inputs)
	d.out.Results = slices.Clone(d.out.Results)
	for i := range d.out.Inputs {
		d.rewriteInput(&d.out.Inputs[i])
	}
	defined := d.Program.Definitions()
	// at holds where each instruction is in the new code.
	at := make([]int, len(d.Program.Code))
	for i, in := range d.Program.Code {
		at[i] = len(d.out.Code)
		switch {
		case !d.differentiated(&in) || in.Kind == lowered.Assign:
			d.out.Code = append(d.out.Code, in)
		case in.Kind == lowered.Transfer:
			d.rewriteTransfer(in)
		default:
			derivative := d.rewriteRun(in, d.spread[i])
			for _, value := range in.In {
				// A weight that FSDP gathered is gathered again, in place of being kept.
				if value >= 0 && d.canRegather(defined[value]) && slices.Contains(derivative.Keeps, value) {
					gather := &d.out.Code[at[defined[value]]]
					gather.Move = new(*gather.Move)
					gather.Move.Regather = true
					derivative.Regathers = append(derivative.Regathers, value)
				}
			}
		}
	}
	for i := range d.out.Results {
		d.rewriteResult(&d.out.Results[i])
	}
}

// canRegather reports whether the instruction with an index, which may be -1, gathers a weight for FSDP within
// one mesh. The ranks of another do not run the op, and so would not know when to send the weight again.
func (d *deriver) canRegather(i int32) bool {
	if i < 0 || d.Program.Code[i].Kind != lowered.Transfer {
		return false
	}
	move := d.Program.Code[i].Move
	route := &d.table.Routes[move.Route]
	return move.Gathered && d.table.Places[route.From].Mesh == d.table.Places[route.To].Mesh
}

// formOf returns the form of a value's gradient, taken to be in a place that holds the same as the value's own.
func (d *deriver) formOf(value, place int32) form {
	return form{place: place, pending: d.pending[value]}
}

// relay returns a move that leaves a value as it is, and takes its gradient along some legs.
func (d *deriver) relay(reshard sharded.Reshard, place int32, back []lowered.Leg) *lowered.Move {
	d.work.Hold(budget.Reshards, 250)
	reshard.Route = d.route(place, place)
	reshard.Cause = sharded.ForGradient
	return &lowered.Move{Reshard: reshard, Differentiated: true, Back: back}
}

func (d *deriver) rewriteTransfer(in lowered.Instruction) {
	move, route := *in.Move, d.table.Routes[in.Move.Route]
	if move.Exchange != nil {
		d.rewriteExchange(in)
		return
	}
	if d.active[in.In[0]] {
		move.Differentiated = true
		from, to := d.formOf(in.Out[0], route.To), d.formOf(in.In[0], route.From)
		move.Back = d.convertOf(move.Var, from, to, move.Route)
	}
	in.Move = &move
	d.out.Code = append(d.out.Code, in)
}

// rewriteExchange adds an exchange of rows, whose gradient goes back as it is, and changes its form only then.
func (d *deriver) rewriteExchange(in lowered.Instruction) {
	source, place := in.In[0], d.table.Routes[in.Move.Route].From
	in.Move = new(*in.Move)
	in.Move.Differentiated = d.active[source]
	if back := d.convert(d.formOf(in.Out[0], place), d.formOf(source, place), -1); len(back) > 0 {
		in.In = []int32{d.out.AddValue(in.Move.Var, place), in.In[1]}
		relay := d.relay(in.Move.Reshard, place, back)
		d.out.Code = append(d.out.Code, lowered.NewTransfer(in.Op, in.Tick, source, in.In[0], relay))
	}
	d.out.Code = append(d.out.Code, in)
}

// rewriteRun adds an op between the moves that its gradients need.
func (d *deriver) rewriteRun(run lowered.Instruction, spread digit.Set) *lowered.Derivative {
	op, r, old := &d.graph.Ops[run.Op], d.Typed.Rules[run.Op], run
	run.Derivative = &lowered.Derivative{}
	for k := range run.In {
		if d.takesGradient(&old, k) {
			run.Derivative.Inputs = append(run.Derivative.Inputs, k)
		}
	}
	if len(op.Bodies) > 0 { // all that passes in and out of a body is pinned
		d.out.Code = append(d.out.Code, run)
		return run.Derivative
	}
	run.Derivative.Keeps = d.keptInputs(&run)
	run.In, run.Out = slices.Clone(run.In), slices.Clone(run.Out)
	for _, k := range run.Derivative.Inputs {
		place, value := d.Program.OperandPlace(run.Op, k), run.In[k]
		given := form{place: place, pending: spread.Minus(d.table.Usage(place).Used())}
		if back := d.convertOf(op.In[k], given, d.formOf(value, place), -1); len(back) > 0 {
			run.In[k] = d.out.AddValue(op.In[k], place)
			move := d.relay(sharded.Reshard{Op: run.Op, Operand: int32(k), Var: op.In[k]}, place, back)
			before := lowered.NewTransfer(run.Op, sharded.InputTick(run.Op), value, run.In[k], move)
			d.out.Code = append(d.out.Code, before)
		}
	}
	after := d.relayOutputs(&run, spread)
	if r.KeepsOutput() && run.Out[0] >= 0 {
		run.Derivative.Keeps = append(run.Derivative.Keeps, run.Out[0])
	}
	d.out.Code = append(append(d.out.Code, run), after...)
	return run.Derivative
}

// keptInputs returns the inputs of an op that its backward pass reads.
func (d *deriver) keptInputs(run *lowered.Instruction) (kept []int32) {
	r, differentiated := d.Typed.Rules[run.Op], run.Derivative.Inputs
	// No input of a linear group that has all the differentiated ones is read. That settles a long sum at once.
	var needless []int
	linear := 0
	for _, group := range r.Linear {
		d.work.Spend(budget.Program, 2*len(run.In)*len(group))
		linear += len(group)
		if !slices.ContainsFunc(differentiated, func(k int) bool { return !slices.Contains(group, k) }) {
			needless = append(needless, group...)
		}
	}
	for j, value := range run.In {
		needs := func(k int) bool {
			d.work.Spend(budget.Program, 10+2*linear)
			return r.GradientNeeds(k, j)
		}
		if value >= 0 && !slices.Contains(needless, j) && slices.ContainsFunc(differentiated, needs) {
			kept = append(kept, value)
		}
	}
	return kept
}

// relayOutputs returns the moves that bring the gradients of an op's outputs into the form that it needs.
func (d *deriver) relayOutputs(run *lowered.Instruction, spread digit.Set) (moves []lowered.Instruction) {
	// A rank works out its own share of the gradient of a mean or a softmax, from the whole gradient of that.
	if stats := d.Program.Statistics[run.Op]; stats != nil && !stats.Differentiated() {
		spread = spread.Minus(stats.Over)
	}
	for k, value := range run.Out {
		if !d.isActive(value) {
			continue
		}
		v, place := d.graph.Ops[run.Op].Out[k], d.Program.OperandPlace(run.Op, len(run.In)+k)
		needed := form{place: place, pending: spread.Minus(d.table.Usage(place).Used())}
		if back := d.convertOf(v, d.formOf(value, place), needed, -1); len(back) > 0 {
			run.Out[k] = d.out.AddValue(v, place)
			move := d.relay(sharded.Reshard{Op: run.Op, Operand: int32(k), Output: true, Var: v}, place, back)
			moves = append(moves, lowered.NewTransfer(run.Op, sharded.OutputTick(run.Op), run.Out[k], value, move))
		}
	}
	return moves
}

// rewriteInput makes an input's gradient whole.
func (d *deriver) rewriteInput(port *lowered.Port) {
	v := port.Value
	if !d.active[v] {
		return
	}
	place := d.Program.VarPlaces[v]
	if back := d.convert(d.formOf(v, place), form{place: place, summed: true}, -1); len(back) > 0 {
		port.Value = d.out.AddValue(v, place)
		move := d.relay(sharded.Reshard{Op: sharded.OptimizerOp, Var: v}, place, back)
		d.out.Code = append(d.out.Code, lowered.NewTransfer(0, 0, port.Value, v, move))
	}
	d.differentiatePort(port)
}

// rewriteResult takes the whole gradient of a result into the form that its other readers leave.
func (d *deriver) rewriteResult(port *lowered.Port) {
	v := port.Value
	if !d.active[v] {
		return
	}
	place := d.Program.VarPlaces[v]
	// If several stages hold the result, only one may start from its gradient.
	needed := d.formOf(v, place)
	needed.pending = needed.pending.Plus(d.stagesOf(place))
	if back := d.convert(form{place: place, summed: true}, needed, -1); len(back) > 0 {
		port.Value = d.out.AddValue(v, place)
		move := d.relay(sharded.Reshard{Op: sharded.OptimizerOp, Output: true, Var: v}, place, back)
		last := int32(len(d.graph.Ops) - 1)
		end := lowered.NewTransfer(d.graph.Outermost(last), sharded.OutputTick(last), v, port.Value, move)
		d.out.Code = append(d.out.Code, end)
	}
	d.differentiatePort(port)
}

func (d *deriver) differentiatePort(port *lowered.Port) {
	port.Differentiated = true
	if port.Whole == nil {
		return
	}
	move := *port.Whole
	route := d.table.Routes[move.Route]
	move.Differentiated = true
	move.Back = d.convert(form{place: route.To, summed: true}, form{place: route.From, summed: true}, move.Route)
	port.Whole = &move
}
