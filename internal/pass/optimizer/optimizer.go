// Package optimizer adds what training needs and the graph lacks: each trained
// parameter's optimiser state, its gradient if the graph has no backward pass,
// and its update.
package optimizer

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/freeze"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/zero"
	"github.com/distattr/distattrd/program"
)

// An Input is a program to train.
type Input struct {
	Program lowered.Program
	// Typed is nil for a plan that is as stated.
	Typed *infer.Result
	File  *planfile.File
	// Anyway asks for the updates even if the plan file has no optimiser. No tensor is then added.
	Anyway bool
}

// A Result is the program with the optimiser's tensors and updates.
type Result struct {
	Program lowered.Program
	// LacksBackward says that the program trains, and has no backward pass of its own.
	LacksBackward bool
}

// Run adds the optimiser. If the plan file has none, it adds no tensor and no update.
func Run(work *budget.Meter, in Input) (*Result, error) {
	trains := in.File.Optimizer != nil || in.Anyway
	if !trains && len(in.File.Frozen) == 0 && in.File.Precision.Reduce == "" {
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
	frozen, err := freeze.Find(work, in.Program.Roster, in.File, gradients)
	if err != nil {
		return nil, err
	}
	t := &trainer{work: work, file: in.File, settings: in.File.Optimizer, out: in.Program}
	t.table = in.Program.Extend(work, in.File.Prices)
	t.out.Tensors = in.Program.Clone()
	if err := t.convertSums(in.Typed, gradients); err != nil {
		return nil, in.File.At("precision", planfile.Whole, err)
	}
	// Gradients become ready in about the reverse of the parameters' order.
	for _, v := range slices.Backward(in.Program.Persistent()) {
		gradient, hasGradient := gradients[v]
		if !trains || frozen[v] || !trainable(&in.Program.Tensors, v) || len(gradients) > 0 && !hasGradient {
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
	return &Result{Program: t.out, LacksBackward: trains && len(gradients) == 0}, nil
}

func trainable(t *sharded.Tensors, v int32) bool {
	p := t.PlaceOf(v)
	continuous := p.DType.IsFloat() || strings.HasPrefix(string(p.DType), "complex")
	return t.Role(v) == program.Parameter.String() && continuous && p.Layout != nil
}

type trainer struct {
	work *budget.Meter
	file *planfile.File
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
		err = t.addGradient(&u, ofState)
	}
	t.out.Updates = append(t.out.Updates, u)
	if err != nil || t.settings == nil {
		return err
	}
	return t.addState(v, ofState)
}

// stateSharding returns the sharding of parameter v's state, and the axes that cut that further than v.
func (t *trainer) stateSharding(v int32) (s distattr.Sharding, further digit.Set) {
	var axes []string
	if t.settings != nil {
		axes = t.settings.Shard
	}
	place := t.out.VarPlaces[v]
	if t.out.FirstRevision {
		axes = slices.DeleteFunc(slices.Clone(axes), func(name string) bool {
			axis, err := t.table.Grid(place).Index(name)
			return err == nil && digit.AxesOf(t.out.PlaceOf(v).Sharding)&(1<<axis) != 0
		})
	}
	return zero.Part(t.table, place, axes)
}

// addGradient adds the tensor in which an update's gradient is added up over the microbatches.
func (t *trainer) addGradient(u *lowered.Update, ofState distattr.Sharding) (err error) {
	p := t.out.PlaceOf(u.Var)
	// Stages that share a parameter would have to wait for each other to sum every microbatch.
	shared := t.file.Pipeline != nil && t.out.Meshes[p.Mesh].Axis(t.file.Pipeline.Axis).Size > 1
	u.EachMicrobatch = t.settings.CutsGradients && len(u.Spread) > 0 && !shared
	s := distattr.Sharding{Dims: p.Sharding.Dims}
	if u.EachMicrobatch {
		s = ofState
	}
	dtype := p.DType
	for _, wider := range []program.DType{t.out.Var(u.Var).DType, t.file.Precision.Reduce} {
		if wider.Bits() > dtype.Bits() {
			dtype = wider
		}
	}
	u.Gradient, err = t.addTensor(u.Var, "grad", flat.RoleGradient, dtype, s)
	return err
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
	if err != nil {
		return err
	}
	route, err = t.summing(route)
	taken := &t.table.Routes[route]
	u.Differentiated = true
	u.Back = []lowered.Leg{{Kind: lowered.Routed, From: taken.From, To: taken.To, Route: route}}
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
