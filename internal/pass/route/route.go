// Package route lists the reshards, wherever an op needs a tensor in another
// place than the tensor's own. A copy that took communication serves later ops
// too, until its tensor is written again.
package route

import (
	"fmt"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/pass/dataflow"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/pass/pipeline"
	"github.com/distattr/distattrd/internal/pass/spmd"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
)

// An Input is a sharded graph, with what earlier passes know of it.
type Input struct {
	Graph     sharded.Graph
	Typed     *infer.Result
	Mutations []dataflow.Mutation
	Solution  *spmd.Result
	// Stages is nil without a pipeline.
	Stages *pipeline.Stages
	File   *planfile.File
}

// A Result is the graph with its reshards.
type Result struct {
	Program  sharded.Program
	Warnings []string
}

// Run adds the reshards.
func Run(work *budget.Meter, in Input) (*Result, error) {
	g := in.Graph.Flat
	g.Charge(work)
	r := &router{
		Input:  in,
		work:   work,
		graph:  g,
		table:  in.Graph.Extend(work, in.File.Prices),
		copies: map[int32][]sharded.Reshard{},
	}
	for i := range int32(len(g.Ops)) {
		if err := r.routeOp(i); err != nil {
			return nil, fmt.Errorf("%s: %w", g.Label(i), err)
		}
	}
	out := sharded.Program{Graph: in.Graph, Reshards: r.reshards}
	out.Table = r.table.Table
	var warnings []string
	if r.communicatesInLoop() {
		warnings = append(warnings, "collectives inside a loop are counted for one round")
	}
	return &Result{Program: out, Warnings: append(warnings, r.writesToCopies(&out)...)}, nil
}

type router struct {
	Input
	work     *budget.Meter
	graph    *flat.Graph
	table    *sharded.Builder
	reshards []sharded.Reshard
	// copies holds, per variable, the reshards whose results are still its value.
	copies map[int32][]sharded.Reshard
}

func (r *router) routeOp(i int32) error {
	op := &r.graph.Ops[i]
	if len(op.Bodies) > 0 {
		// A body may run again, and then finds what it wrote in the iteration before.
		for _, inner := range r.graph.Ops[i:op.End] {
			r.dropCopies(inner.Out...)
		}
	}
	for k, v := range op.In {
		takesAnyPlace := r.Typed.Rules[i].In[k].Use == rule.Any && len(op.Bodies) == 0
		if takesAnyPlace || !r.differs(v, op.InputIndex(k)) {
			continue
		}
		if err := r.routeInput(i, k); err != nil {
			return fmt.Errorf("input %q: %w", r.graph.Name(v), err)
		}
	}
	r.dropCopies(op.Out...)
	for k, v := range op.Out {
		if !r.differs(v, op.OutputIndex(k)) {
			continue
		}
		if err := r.routeOutput(i, k); err != nil {
			return fmt.Errorf("output %q: %w", r.graph.Name(v), err)
		}
	}
	return nil
}

// differs reports whether variable v is a tensor whose place is not that of an operand.
func (r *router) differs(v int32, operand int) bool {
	return v >= 0 && r.Graph.OperandPlaces[operand] != r.Graph.VarPlaces[v] && !r.graph.Vars[v].Opaque
}

func (r *router) dropCopies(vars ...int32) {
	for _, v := range vars {
		delete(r.copies, v)
	}
}

func (r *router) add(reshard sharded.Reshard) {
	r.work.Spend(budget.Reshards, 1000)
	r.reshards = append(r.reshards, reshard)
}

func (r *router) routeOutput(i int32, k int) error {
	op := &r.graph.Ops[i]
	v, operand := op.Out[k], op.OutputIndex(k)
	id, err := r.table.Route(r.Graph.OperandPlaces[operand], r.Graph.VarPlaces[v])
	if err == nil && len(r.table.Routes[id].Steps) > 0 {
		r.add(sharded.Reshard{Op: i, Operand: int32(k), Output: true, Var: v, Route: id})
	}
	return err
}

// routeInput reshards from the tensor itself or from an earlier copy, whichever is cheaper.
func (r *router) routeInput(i int32, k int) error {
	op := &r.graph.Ops[i]
	v, operand := op.In[k], op.InputIndex(k)
	need := r.Graph.OperandPlaces[operand]
	from, err := r.nearestPlace(v, i, r.table.Places[need].Mesh)
	if err != nil {
		return err
	}
	best, err := r.table.Route(from, need)
	if err != nil || len(r.table.Routes[best].Steps) == 0 {
		return err
	}
	for _, earlier := range r.copies[v] {
		r.work.Spend(budget.Reshards, 200)
		// A copy made in one body is not there in another.
		if r.graph.BlockOf(earlier.Op) != r.graph.BlockOf(i) {
			continue
		}
		id, err := r.table.Route(r.table.Routes[earlier.Route].To, need)
		if err == nil && r.price(id).Less(r.price(best)) {
			best = id
		}
	}
	made := sharded.Reshard{Op: i, Operand: int32(k), Var: v, Route: best}
	r.add(made)
	// What FSDP gathers is freed after its op.
	if r.table.Routes[best].Moves() && !r.Solution.Gathered[operand] {
		r.copies[v] = append(r.copies[v], made)
	}
	return nil
}

func (r *router) price(id int32) cost.Price { return r.table.Routes[id].Price(r.File.Prices) }

// nearestPlace returns v's place for op i, which runs on mesh m. A tensor that
// several stages hold, the op's among them, is taken from the op's own.
func (r *router) nearestPlace(v, i, m int32) (int32, error) {
	if r.Stages == nil || r.Graph.PlaceOf(v).Mesh == m || !r.Stages.Holds(v, i) {
		return r.Graph.VarPlaces[v], nil
	}
	return r.table.PlaceShared(r.Graph.TypeOf(v), m, &r.Solution.Layouts[r.Solution.Vars[v]].Sharding)
}

func (r *router) communicatesInLoop() bool {
	loops := map[int32]bool{}
	for _, i := range r.Typed.Loops {
		loops[i] = true
	}
	for _, reshard := range r.reshards {
		for owner := r.graph.Ops[reshard.Op].Owner; owner >= 0; owner = r.graph.Ops[owner].Owner {
			if loops[owner] && r.table.Routes[reshard.Route].Moves() {
				return true
			}
		}
	}
	return false
}

// writesToCopies warns of writes in place that land in a resharded copy, since a plan has no step that copies back.
func (r *router) writesToCopies(p *sharded.Program) (warnings []string) {
	if len(r.Mutations) == 0 {
		return nil
	}
	uses := p.Uses(r.work)
	count := 0
	for _, m := range r.Mutations {
		op := &r.graph.Ops[m.Op]
		if uses.ByOperand[op.InputIndex(0)] < 0 {
			continue
		}
		count++
		if count <= sharded.MaxWarnings {
			const format = "%s writes into a resharded copy of %q; copy %q back into it, or shard it as the op needs"
			warning := fmt.Sprintf(format, r.graph.Label(m.Op), r.graph.Name(m.Tensor), r.graph.Name(op.Out[0]))
			warnings = append(warnings, warning)
		}
	}
	if more := count - sharded.MaxWarnings; more > 0 {
		warnings = append(warnings, fmt.Sprintf("%d more ops write into resharded copies", more))
	}
	return warnings
}
