// Package regather frees the inputs that sequence parallelism gathers, for a derived backward pass to gather again.
//
// Such an input is gathered along its rows for products with weights that the same ranks
// cut. Those need it again for the weights' gradients, and until then a rank keeps only its shard.
package regather

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/dataflow"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
)

// An Input is a program with its sections.
type Input struct {
	Program lowered.Program
	// Typed and Flow are nil for a plan that is as stated.
	Typed *infer.Result
	Flow  *dataflow.Result
	File  *planfile.File
}

// A gather is a move that may be made again.
type gather struct {
	// at is its index in the code, and keepers those of the ops whose backward passes read its result.
	at      int
	keepers []int
	along   digit.Set
	// needed says that something else keeps the result alive, so that nothing would be saved.
	needed bool
}

type finder struct {
	Input
	table   *sharded.Builder
	gathers []*gather
	// of holds the gather whose result each value is, or is a dense view of.
	of map[int32]*gather
}

// Run marks the gathers.
func Run(work *budget.Meter, in Input) lowered.Program {
	p := &in.Program
	if !p.Backward || p.FirstRevision {
		return in.Program
	}
	work.Spend(budget.Program, 50*len(p.Code)+40*p.Flat.Operands)
	f := &finder{Input: in, table: p.Extend(work, in.File.Prices), of: map[int32]*gather{}}
	for i := range p.Code {
		f.follow(i)
	}
	for _, result := range p.Results {
		f.need(result.Value)
	}
	if len(f.gathers) == 0 {
		return in.Program
	}
	for value, g := range f.of {
		_, written := in.Typed.Overwritten[p.Values[value].Var]
		g.needed = g.needed || written
	}
	work.Hold(budget.Program, 100*len(p.Code))
	p.Code = slices.Clone(p.Code)
	for _, g := range f.gathers {
		if !g.needed && len(g.keepers) > 0 {
			f.free(p.Code, g)
		}
	}
	return in.Program
}

func (f *finder) need(values ...int32) {
	for _, value := range values {
		if g := f.of[value]; g != nil {
			g.needed = true
		}
	}
}

// follow notes what the instruction with an index does with the results of gathers, or that it is one.
func (f *finder) follow(i int) {
	in := &f.Program.Code[i]
	op := &f.Program.Flat.Ops[in.Op]
	switch {
	case op.Owner >= 0 || f.Program.Recomputed(in) || in.Kind == lowered.Assign:
		f.need(in.In...)
	case in.Kind == lowered.Transfer:
		f.followMove(i, in)
	case len(op.Bodies) > 0:
		f.need(in.In...)
	case len(f.of) > 0:
		f.followRun(i, in)
	}
}

func (f *finder) followMove(i int, in *lowered.Instruction) {
	route := &f.Program.Routes[in.Move.Route]
	if g := f.of[in.In[0]]; g != nil {
		f.of[in.Out[0]] = g
		g.needed = g.needed || len(route.Steps) > 0
		return
	}
	if f.Program.MovesRows(in) { // only the forward pass knows their number
		return
	}
	if along := lowered.GatheredRows(f.table, in.Move.Route); len(along) > 0 && !f.Flow.Weight[in.Move.Var] {
		g := &gather{at: i, along: along}
		f.gathers = append(f.gathers, g)
		f.of[in.Out[0]] = g
	}
}

func (f *finder) followRun(i int, run *lowered.Instruction) {
	r := f.Typed.Rules[run.Op]
	for k, value := range run.In {
		switch g := f.of[value]; {
		case g == nil:
		case k == 0 && (r.View == rule.Same || r.View == rule.Reshaped) && run.Out[0] >= 0:
			f.of[run.Out[0]] = g
		case r.SharesMemory():
			g.needed = true
		case run.Derivative == nil || !slices.Contains(run.Derivative.Keeps, value):
		case f.Program.WeightCuts(f.table, f.Flow.Weight, r, run.Op, k).Has(g.along):
			g.keepers = append(g.keepers, i)
		default:
			g.needed = true
		}
	}
}

// free has the last of a gather's keepers, whose backward pass is first, make it again.
func (f *finder) free(code []lowered.Instruction, g *gather) {
	move := &code[g.at]
	move.Move = new(*move.Move)
	move.Move.Regather = true
	for _, i := range g.keepers {
		d := *code[i].Derivative
		d.Keeps = slices.Clone(d.Keeps)
		for k, value := range d.Keeps {
			if f.of[value] == g {
				d.Keeps[k] = move.Out[0]
			}
		}
		code[i].Derivative = &d
	}
	last := code[g.keepers[len(g.keepers)-1]].Derivative
	last.Regathers = append(slices.Clip(last.Regathers), move.Out[0])
}
