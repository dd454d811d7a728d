// Package optimizer adds what training needs and the graph lacks: each trained
// parameter's optimiser state, its gradient if the graph has no backward pass,
// and its update.
package optimizer

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// An Input is a program to train.
type Input struct {
	Program lowered.Program
	File    *planfile.File
	// Anyway asks for the updates even if the plan file has no optimiser. No tensor is then added.
	Anyway bool
}

// A Result is the program with the optimiser's tensors and updates.
type Result struct {
	Program lowered.Program
	// LacksBackward says that the program trains, and has no backward pass of its own.
	LacksBackward bool
}

// Run adds the optimiser. If the plan file has none, it gives the program back as it is.
func Run(work *budget.Meter, in Input) (*Result, error) {
	if in.File.Optimizer == nil && !in.Anyway {
		return &Result{Program: in.Program}, nil
	}
	g := in.Program.Flat
	g.Charge(work)
	gradients := map[int32]int32{} // by parameter
	for v, source := range g.Vars {
		if parameter, ok := g.Names[source.GradientOf]; ok {
			gradients[parameter] = int32(v)
		}
	}
	t := &trainer{work: work, settings: in.File.Optimizer, out: in.Program}
	t.table = in.Program.Extend(work, in.File.Prices)
	t.out.Tensors = in.Program.Clone()
	// Gradients become ready in about the reverse of the parameters' order.
	for _, v := range slices.Backward(in.Program.Persistent()) {
		gradient, hasGradient := gradients[v]
		if !trainable(&in.Program.Tensors, v) || len(gradients) > 0 && !hasGradient {
			continue
		}
		if !hasGradient {
			gradient = -1
		}
		if err := t.train(v, gradient); err != nil {
			err = fmt.Errorf("parameter %q: %w", in.Program.Name(v), err)
			return nil, in.File.At("optimizer", planfile.Whole, err)
		}
	}
	t.out.Table = t.table.Table
	return &Result{Program: t.out, LacksBackward: len(gradients) == 0}, nil
}

func trainable(t *sharded.Tensors, v int32) bool {
	p := t.PlaceOf(v)
	return t.Role(v) == program.Parameter.String() && p.DType.IsFloat() && p.Layout != nil
}

type trainer struct {
	work *budget.Meter
	// settings is nil if the plan file has no optimiser.
	settings *planfile.Optimizer
	table    *sharded.Builder
	out      lowered.Program
}

// train adds what parameter v needs. gradient is the graph's own, or -1.
func (t *trainer) train(v, gradient int32) error {
	t.work.Spend(budget.Reshards, 2000)
	t.work.Hold(budget.Reshards, 200)
	ofState, spread := t.stateSharding(v)
	// The step updates the part of the parameter whose state a rank holds.
	stepped, err := t.table.With(t.out.VarPlaces[v], ofState)
	if err != nil {
		return err
	}
	u := lowered.Update{Gradient: gradient, Spread: spread}
	u.Reshard = sharded.Reshard{Op: sharded.OptimizerOp, Var: v}
	u.Route, err = t.table.Route(stepped, t.out.VarPlaces[v])
	if err != nil {
		return err
	}
	if gradient >= 0 {
		err = t.useGradient(&u, stepped)
	} else if t.settings != nil {
		p := t.out.PlaceOf(v)
		u.Gradient, err = t.addTensor(v, "grad", flat.RoleGradient, p.DType, distattr.Sharding{Dims: p.Sharding.Dims})
	}
	t.out.Updates = append(t.out.Updates, u)
	if err != nil || t.settings == nil {
		return err
	}
	return t.addState(v, ofState)
}

// stateSharding returns the sharding of parameter v's state, and the axes that cut that further than v.
func (t *trainer) stateSharding(v int32) (s distattr.Sharding, further digit.Set) {
	p, grid := t.out.PlaceOf(v), t.table.Grid(t.out.VarPlaces[v])
	s = distattr.Sharding{Dims: p.Sharding.Dims}
	if t.settings == nil {
		return s, nil
	}
	for _, name := range t.settings.Shard {
		if axis, err := grid.Index(name); err == nil && digit.AxesOf(s)&(1<<axis) == 0 {
			s = cutFurther(grid, p.Shape, s, axis)
			further = further.Plus(digit.Cover(grid.Span(distattr.Part{Axis: axis})))
		}
	}
	return s, further
}

// useGradient has an update take the graph's own gradient to the part that a rank updates.
func (t *trainer) useGradient(u *lowered.Update, stepped int32) error {
	from, own := t.out.VarPlaces[u.Gradient], t.out.PlaceOf(u.Gradient)
	part := t.table.Places[stepped]
	if !own.Known() || !slices.Equal(own.Shape, part.Shape) {
		return nil
	}
	to, err := t.table.Place(own.Type, part.Mesh, part.Sharding)
	if err != nil {
		return err
	}
	route, err := t.table.Route(from, to)
	u.Differentiated = true
	u.Back = []lowered.Leg{{Kind: lowered.Routed, From: from, To: to, Route: route}}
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
