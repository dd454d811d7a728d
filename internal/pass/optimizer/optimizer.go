// Package optimizer adds what training needs and the graph lacks: each trained
// parameter's optimiser state, its gradient if the graph has no backward pass,
// and the reshards before and after the step.
package optimizer

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/pass/pipeline"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// An Input is a program to train.
type Input struct {
	Program sharded.Program
	// Typed is nil for a plan that is as stated, and Stages without a pipeline.
	Typed  *infer.Result
	Stages *pipeline.Stages
	File   *planfile.File
}

// A Result is the program with the optimiser's tensors and reshards.
type Result struct {
	Program sharded.Program
	// LacksBackward says that the program trains but has no backward pass, which is thus not counted.
	LacksBackward bool
}

// Run adds the optimiser. If the plan file has none, it gives the program back as it is.
func Run(work *budget.Meter, in Input) (*Result, error) {
	if in.File.Optimizer == nil {
		return &Result{Program: in.Program}, nil
	}
	g := in.Program.Flat
	g.Charge(work)
	hasGradient := map[int32]bool{}
	for _, v := range g.Vars {
		if parameter, ok := g.Names[v.GradientOf]; ok {
			hasGradient[parameter] = true
		}
	}
	t := newTrainer(work, in)
	t.lacksBackward = len(hasGradient) == 0
	dataAxes := findDataAxes(work, in)
	// Gradients become ready in about the reverse of the parameters' order.
	for _, v := range slices.Backward(in.Program.Persistent()) {
		if !trainable(&in.Program.Tensors, v) || !t.lacksBackward && !hasGradient[v] {
			continue
		}
		if err := t.train(v, dataAxes[v]); err != nil {
			err = fmt.Errorf("parameter %q: %w", in.Program.Name(v), err)
			return nil, in.File.At("optimizer", planfile.Whole, err)
		}
	}
	t.out.Table = t.table.Table
	t.out.Reshards = slices.Concat(in.Program.Reshards, t.beforeStep, t.afterStep)
	return &Result{Program: t.out, LacksBackward: t.lacksBackward}, nil
}

func trainable(t *sharded.Tensors, v int32) bool {
	p := t.PlaceOf(v)
	return t.Role(v) == program.Parameter.String() && p.DType.IsFloat() && p.Layout != nil
}

type trainer struct {
	work          *budget.Meter
	settings      *planfile.Optimizer
	lacksBackward bool
	table         *sharded.Builder
	out           sharded.Program
	// Gradients are reduced before the step, and parameters gathered after it.
	beforeStep, afterStep []sharded.Reshard
}

func newTrainer(work *budget.Meter, in Input) *trainer {
	out := in.Program
	out.Tensors = in.Program.Clone()
	return &trainer{work: work, settings: in.File.Optimizer, table: out.Extend(work, in.File.Prices), out: out}
}

// train adds what parameter v needs. Ranks that differ along dataAxes use it on different data.
func (t *trainer) train(v int32, dataAxes []digit.Span) error {
	p := t.out.PlaceOf(v)
	grid := digit.Grid{Mesh: t.table.Meshes[p.Mesh], Work: t.work}
	ofState := distattr.Sharding{Dims: p.Sharding.Dims}
	for _, name := range t.settings.Shard {
		if axis, err := grid.Index(name); err == nil && digit.AxesOf(ofState)&(1<<axis) == 0 {
			ofState = cutFurther(grid, p.Shape, ofState, axis)
			// Cutting the state over an axis says that the batch is spread over it.
			dataAxes = append(dataAxes, grid.Span(distattr.Part{Axis: axis}))
		}
	}
	// The step updates the part of the parameter whose state a rank holds.
	stepped, err := t.table.Place(p.Type, p.Mesh, ofState)
	if err != nil {
		return err
	}
	if t.lacksBackward {
		if err := t.addGradient(v, unreduced(grid, p, dataAxes), stepped); err != nil {
			return err
		}
	}
	if err := t.addState(v, ofState); err != nil {
		return err
	}
	t.afterStep, err = t.appendReshard(t.afterStep, v, stepped, t.out.VarPlaces[v])
	return err
}

// addGradient adds v's gradient, which each rank computes as local and the step needs in place stepped.
func (t *trainer) addGradient(v int32, local distattr.Sharding, stepped int32) error {
	p := t.out.PlaceOf(v)
	gradient, err := t.addTensor(v, "grad", flat.RoleGradient, p.DType, distattr.Sharding{Dims: p.Sharding.Dims})
	if err != nil {
		return err
	}
	computed, err := t.table.Place(p.Type, p.Mesh, local)
	if err != nil {
		return err
	}
	t.beforeStep, err = t.appendReshard(t.beforeStep, gradient, computed, stepped)
	return err
}

// addState adds v's moments. A parameter of fewer than 32 bits has them in float32, with a master copy.
func (t *trainer) addState(v int32, s distattr.Sharding) error {
	dtype, suffixes := t.out.PlaceOf(v).DType, t.settings.Moments
	if dtype.Bits() < 32 {
		dtype = program.Float32
		suffixes = append([]string{"master"}, suffixes...)
	}
	for _, suffix := range suffixes {
		if _, err := t.addTensor(v, suffix, flat.RoleOptimizer, dtype, s); err != nil {
			return err
		}
	}
	return nil
}

// addTensor adds a tensor of parameter v's shape and mesh, and returns its number.
func (t *trainer) addTensor(v int32, suffix, role string, dtype program.DType, s distattr.Sharding) (int32, error) {
	p := t.out.PlaceOf(v)
	id, err := t.table.Place(flat.Type{DType: dtype, Shape: p.Shape}, p.Mesh, s)
	if err != nil {
		return 0, err
	}
	extra := flat.Extra{Name: t.out.Name(v) + "." + suffix, Role: role, OriginalDims: t.out.OriginalDims(v)}
	return t.out.Add(t.work, extra, id)
}

// appendReshard appends the reshard of v between two places, if it communicates.
func (t *trainer) appendReshard(list []sharded.Reshard, v, from, to int32) ([]sharded.Reshard, error) {
	id, err := t.table.Route(from, to)
	if err != nil || !t.table.Routes[id].Moves() {
		return list, err
	}
	t.work.Spend(budget.Reshards, 1000)
	return append(list, sharded.Reshard{Op: sharded.OptimizerOp, Var: v, Route: id}), nil
}

// cutFurther adds a cut by an axis to the first dim where it leaves a rank the least.
func cutFurther(g digit.Grid, shape []int64, s distattr.Sharding, axis int) distattr.Sharding {
	best, least := s, int64(-1)
	cut := distattr.Cut{Axes: []distattr.Part{{Axis: axis}}}
	for i := range shape {
		tried := s.Clone()
		dim := &tried.Dims[i]
		dim.Auto = false
		for j := range dim.Segments {
			dim.Segments[j].Cuts = append(dim.Segments[j].Cuts, cut)
		}
		if len(dim.Segments) == 0 {
			dim.Cuts = append(dim.Cuts, cut)
		}
		l, err := metered.NewLayout(g.Work, g.Mesh, shape, tried)
		if err != nil {
			continue
		}
		if _, largest := metered.Bounds(g.Work, l); least < 0 || digit.Product(largest) < least {
			best = tried
			least = digit.Product(largest)
		}
	}
	return best
}

// unreduced returns the sharding of a parameter's gradient before it is summed over the spans.
func unreduced(g digit.Grid, p *sharded.Place, spans []digit.Span) distattr.Sharding {
	var s distattr.Sharding
	for _, span := range spans {
		s.Partial = append(s.Partial, distattr.Partial{Part: g.Part(span)})
	}
	s.Partial = g.Partials(s.Partial)
	for i, dim := range p.Sharding.Dims {
		cut := g.Of(dim, p.Shape[i])
		for _, span := range spans {
			if digit.AnyOverlap(g.Spans(cut), []digit.Span{span}) {
				cut = g.Without(cut, p.Shape[i], 1<<span.Axis)
			}
		}
		s.Dims = append(s.Dims, g.Dim(cut, p.Shape[i]))
	}
	return s
}
