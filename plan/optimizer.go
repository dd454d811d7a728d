package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// addOptimizer adds each trained parameter's gradient and optimiser state, and
// the communication that the graph does not already have.
func (d *draft) addOptimizer() error {
	if d.cfg.Optimizer == nil {
		return nil
	}
	g := d.graph.flat
	trained := map[int32]bool{}
	for _, v := range g.Vars {
		if p, ok := g.Names[v.GradientOf]; ok {
			trained[p] = true
		}
	}
	joint := len(trained) > 0
	if !joint {
		d.notCounted("what the backward pass keeps and exchanges: the graph has none")
	}
	spread := d.spreadOver()
	var gathers []*distattrv1.FrozenReshard
	for _, v := range slices.Backward(d.persistent()) {
		pl := *d.placeOf(v)
		if d.role(v) != program.Parameter.String() || !pl.dtype.IsFloat() || pl.layout == nil || joint && !trained[v] {
			continue
		}
		gather, err := d.train(v, pl, spread[v], joint)
		if err != nil {
			return at(d.cfg.Spec, "optimizer", -1, fmt.Errorf("parameter %q: %w", d.name(v), err))
		}
		if gather != nil {
			gathers = append(gathers, gather)
		}
	}
	for _, r := range gathers {
		d.addReshard(r, -1)
	}
	return nil
}

// train adds what one parameter needs, and returns the reshard that gathers it after the step, if any.
func (d *draft) train(v int32, pl place, spread []digit.Span, joint bool) (*distattrv1.FrozenReshard, error) {
	grid := digit.Grid{Mesh: d.meshes[pl.mesh]}
	add := func(suffix, role string, dtype program.DType, s distattr.Sharding) (int32, error) {
		kind := tensorKind{dtype: dtype, shape: pl.shape}
		id, err := d.place(kind, pl.mesh, s)
		if err != nil {
			return 0, err
		}
		d.frozen.VarPlaces, d.frozen.VarOrigins = append(d.frozen.VarPlaces, id), append(d.frozen.VarOrigins, byNobody)
		return d.addExtra(d.name(v)+"."+suffix, role, d.originalDims(v), kind)
	}
	own := distattr.Sharding{Dims: pl.sharding.Dims}
	finer := own
	for _, axis := range d.cfg.optimizerAxes {
		if axis < grid.NumAxes() && grid.Axis(axis).Name == d.cfg.mesh.Axis(axis).Name && axesOf(finer)&(1<<axis) == 0 {
			finer = cutFurther(grid, pl.shape, finer, axis)
			// Cutting the state over an axis says that the batch is spread over it.
			spread = append(spread, grid.Span(distattr.Part{Axis: axis}))
		}
	}
	stepped, err := d.place(pl.tensorKind, pl.mesh, finer)
	if err != nil {
		return nil, err
	}
	if !joint {
		gradient, err := add("grad", roleGradient, pl.dtype, own)
		if err != nil {
			return nil, err
		}
		local, err := d.place(pl.tensorKind, pl.mesh, unreduced(grid, pl, spread))
		if err != nil {
			return nil, err
		}
		if r, err := d.optimizerReshard(gradient, local, stepped); err != nil {
			return nil, err
		} else if r != nil {
			d.addReshard(r, -1)
		}
	}
	state := optimizerMoments[strings.ToLower(d.cfg.Optimizer.Kind)]
	dtype := program.Float32
	if pl.dtype.Bits() < 32 {
		state = append([]string{"master"}, state...)
	} else {
		dtype = pl.dtype
	}
	for _, suffix := range state {
		if _, err := add(suffix, roleOptimizer, dtype, finer); err != nil {
			return nil, err
		}
	}
	return d.optimizerReshard(v, stepped, d.frozen.VarPlaces[v])
}

func (d *draft) optimizerReshard(v, from, to int32) (*distattrv1.FrozenReshard, error) {
	route, err := d.route(from, to)
	if err != nil || !slices.ContainsFunc(d.steps(route), moves) {
		return nil, err
	}
	return &distattrv1.FrozenReshard{Op: -1, Var: v, Route: route}, nil
}

// cutFurther adds a cut by an axis to the first dim where it leaves the least.
func cutFurther(g digit.Grid, shape []int64, s distattr.Sharding, axis int) distattr.Sharding {
	best, least := s, int64(-1)
	cut := distattr.Cut{Axes: []distattr.Part{{Axis: axis}}}
	for i := range shape {
		tried := s.Clone()
		dim := &tried.Dims[i]
		for j := range dim.Segments {
			dim.Segments[j].Cuts = append(dim.Segments[j].Cuts, cut)
		}
		if dim.Auto = false; len(dim.Segments) == 0 {
			dim.Cuts = append(dim.Cuts, cut)
		}
		if l, err := distattr.NewLayout(g.Mesh, shape, tried); err == nil {
			if _, most := l.Bounds(); least < 0 || product(most) < least {
				best, least = tried, product(most)
			}
		}
	}
	return best
}

// unreduced returns how a parameter's gradient lies before it is summed over the spans.
func unreduced(g digit.Grid, pl place, spans []digit.Span) distattr.Sharding {
	var s distattr.Sharding
	for _, span := range spans {
		s.Partial = append(s.Partial, distattr.Partial{Part: g.Part(span)})
	}
	s.Partial = g.Partials(s.Partial)
	for i, dim := range pl.sharding.Dims {
		cut := g.Of(dim, pl.shape[i])
		for _, span := range spans {
			if digit.AnyOverlap(g.Spans(cut), []digit.Span{span}) {
				cut = g.Without(cut, pl.shape[i], 1<<span.Axis)
			}
		}
		s.Dims = append(s.Dims, g.Dim(cut, pl.shape[i]))
	}
	return s
}

// spreadOver returns, per parameter, the spans along which ranks use the same
// elements of it on different data, so that their gradients must be summed.
func (d *draft) spreadOver() map[int32][]digit.Span {
	spread := map[int32][]digit.Span{}
	if d.completion == nil {
		return spread
	}
	g := d.graph.flat
	behind := map[int32]int32{} // the parameter that a variable is a view of
	for _, v := range d.graph.persistent {
		behind[v] = v
	}
	cuts := func(id int32) (spans []digit.Span) {
		pl := &d.places[id]
		for _, dim := range pl.sharding.Dims {
			for _, p := range dim.Parts() {
				spans = append(spans, digit.Grid{Mesh: d.meshes[pl.mesh]}.Span(p))
			}
		}
		return spans
	}
	for i, op := range g.Ops {
		for k, v := range op.In {
			p, ok := behind[v]
			if !ok || d.Rules[i].In[k].Use != rule.Data {
				continue
			}
			places := d.frozen.OperandPlaces[op.First:]
			for j, out := range op.Out {
				if out < 0 || d.places[places[k]].mesh != d.placeOf(p).mesh && d.stages == nil {
					continue
				}
				if k == 0 && (d.Rules[i].View != rule.Copies || d.Rules[i].Converts) {
					behind[out] = p
				}
				for _, span := range cuts(places[len(op.In)+j]) {
					if span.Size() > 1 && !slices.ContainsFunc(cuts(places[k]), span.Overlaps) && !slices.Contains(spread[p], span) {
						spread[p] = append(spread[p], span)
					}
				}
			}
		}
	}
	return spread
}
