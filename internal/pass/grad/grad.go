// Package grad derives the backward pass of a lowered forward graph.
//
// No op needs a gradient rule: each rank differentiates its own local ops. What is
// left to decide is where the ranks' results are added up. Along the digits of the
// mesh on which a value is replicated, its gradient is either whole on every rank, or
// pending: the sum of what the ranks hold. An op that ranks run on different data
// leaves the gradients of its replicated inputs pending. An op that they all run
// alike hands on either kind. A pending sum is finished where that is cheapest.
//
// In a dim that is part cut and part replicated, the gradient of a replicated
// segment is always pending, since the ranks that hold it differ in the rest.
package grad

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/dataflow"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
)

// An Input is a lowered program with its updates.
type Input struct {
	Program lowered.Program
	// Typed and Flow are nil for a plan that is as stated.
	Typed *infer.Result
	Flow  *dataflow.Result
	File  *planfile.File
	// Inputs lists the variables among the program's inputs that need a gradient too.
	Inputs []int32
}

// Run adds the backward pass, and fills in how each update gets its gradient.
func Run(work *budget.Meter, in Input) (lowered.Program, error) {
	d := &deriver{
		Input: in,
		work:  work,
		graph: in.Program.Flat,
		table: in.Program.Extend(work, in.File.Prices),
		out:   in.Program,
		legs:  map[legsKey][]lowered.Leg{},
		forms: map[formKey]int32{},
	}
	d.out.Values = slices.Clone(d.out.Values)
	if len(in.Program.Code) > 0 {
		work.Spend(budget.Program, 600*len(in.Program.Code)+40*d.graph.Operands)
		work.Hold(budget.Program, 200*len(in.Program.Code)+60*len(in.Program.Values))
		d.findActive()
		d.findPinned()
		d.placeSums()
		d.rewrite()
		d.out.Backward = true
	}
	d.finishUpdates()
	d.out.Table = d.table.Table
	return d.out, d.err
}

// A deriver keeps its first error. Its slices have an entry for each value of the forward code.
type deriver struct {
	Input
	work  *budget.Meter
	graph *flat.Graph
	table *sharded.Builder
	out   lowered.Program
	err   error

	// active marks the values that get a gradient, and pinned those whose gradient is always whole.
	active, pinned []bool
	// pending holds the digits over which each value's gradient is yet to be summed.
	pending []digit.Set
	// spread holds, per instruction that runs an op, the digits along which ranks get different gradients from it.
	spread []digit.Set

	// handingOn lists the runs of ops that return their input where no gradient passes.
	handingOn []*lowered.Instruction

	legs  map[legsKey][]lowered.Leg
	forms map[formKey]int32
}

// isActive is false for an omitted operand.
func (d *deriver) isActive(value int32) bool { return value >= 0 && d.active[value] }

// differentiated reports whether the backward pass goes through an instruction.
func (d *deriver) differentiated(in *lowered.Instruction) bool {
	return slices.ContainsFunc(in.Out, d.isActive)
}

// takesGradient reports whether input k of an instruction that runs an op gets a gradient from it.
func (d *deriver) takesGradient(run *lowered.Instruction, k int) bool {
	return d.isActive(run.In[k]) && d.passesGradient(run, k)
}

// finishUpdates takes each parameter's gradient from where the code leaves it to the part that a rank updates.
func (d *deriver) finishUpdates() {
	d.out.Updates = slices.Clone(d.out.Updates)
	for i := range d.out.Updates {
		u := &d.out.Updates[i]
		place := d.Program.VarPlaces[u.Var]
		left := form{place: place, pending: u.Spread, summed: true}
		if d.out.Backward && d.Program.IsVar(u.Var) {
			left = form{place: place, summed: true}
			if d.active[u.Var] {
				left = form{place: place, pending: d.pending[u.Var].Plus(d.stagesOf(place))}
			}
		}
		u.Differentiated = true
		u.Back = d.convertOf(u.Var, left, form{place: d.table.Routes[u.Route].From, summed: true}, -1)
	}
	if !d.out.Backward {
		return
	}
	// A gradient is ready when the backward pass has reached the parameter's first reader.
	firstRead := func(u lowered.Update) int32 {
		if !d.Program.IsVar(u.Var) {
			return -1
		}
		return d.graph.FirstRead(u.Var)
	}
	slices.SortStableFunc(d.out.Updates, func(a, b lowered.Update) int {
		return cmp.Compare(firstRead(b), firstRead(a))
	})
}

// stagesOf returns the digit along which the stages differ that hold a place. Each computes a term of its gradient.
func (d *deriver) stagesOf(place int32) digit.Set {
	if d.File.Pipeline == nil {
		return nil
	}
	return digit.Cover(d.table.Grid(place).Span(distattr.Part{Axis: d.File.Pipeline.Axis}))
}
