package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/metered"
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
	grid := digit.Grid{Mesh: d.meshes[pl.mesh], Work: d.work}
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
	for _, name := range d.cfg.Optimizer.Shard {
		if axis, err := grid.Index(name); err == nil && axesOf(finer)&(1<<axis) == 0 {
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
		if l, err := metered.NewLayout(g.Work, g.Mesh, shape, tried); err == nil {
			if _, most := metered.Bounds(g.Work, l); least < 0 || product(most) < least {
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

// spreadOver returns, per parameter, the spans along which ranks use it, or what
// is made of it and constants alone, on different data, so that their gradients
// must be summed.
func (d *draft) spreadOver() map[int32][]digit.Span {
	spread := map[int32][]digit.Span{}
	if d.completion == nil {
		return spread
	}
	g, free := d.graph.flat, d.freeOfInputs()
	// A span means nothing on a mesh of other axes.
	alike := func(a, b int32) bool { return d.stages != nil || d.places[a].mesh == d.places[b].mesh }
	for i, op := range slices.Backward(g.Ops) {
		places := d.frozen.OperandPlaces[op.First:]
		for k, v := range op.In {
			if v < 0 || !free[v] || d.Rules[i].In[k].Use != rule.Data || !alike(places[k], d.frozen.VarPlaces[v]) {
				continue
			}
			add := func(spans, except []digit.Span) {
				d.work.Spend(budget.Propagation, 20+5*len(spans)*(len(except)+len(spread[v])))
				for _, span := range spans {
					if span.Size() > 1 && !slices.ContainsFunc(except, span.Overlaps) && !slices.Contains(spread[v], span) {
						spread[v] = append(spread[v], span)
					}
				}
			}
			// Ranks that use slices of what they all hold each get a part of its gradient.
			used := d.cutSpans(places[k])
			add(used, d.cutSpans(d.frozen.VarPlaces[v]))
			for j, out := range op.Out {
				if out < 0 {
					continue
				}
				if add(d.cutSpans(places[len(op.In)+j]), used); alike(places[k], d.frozen.VarPlaces[out]) {
					add(spread[out], nil)
				}
			}
		}
	}
	for _, v := range d.graph.persistent {
		if d.stages != nil && len(d.stages.vars[v]) > 1 {
			spread[v] = append(spread[v], digit.Grid{Mesh: d.meshes[d.placeOf(v).mesh]}.Span(distattr.Part{Axis: d.cfg.stageAxis}))
		}
	}
	return spread
}

// freeOfInputs marks the variables whose elements depend only on persistent tensors and shapes.
func (d *draft) freeOfInputs() []bool {
	g := d.graph.flat
	free := make([]bool, len(g.Vars))
	for _, v := range d.graph.persistent {
		free[v] = true
	}
	for i, op := range g.Ops {
		all := len(op.Bodies) == 0
		for k, v := range op.In {
			all = all && (v < 0 || free[v] || d.Rules[i].In[k].Use != rule.Data)
		}
		for _, v := range op.Out {
			if v >= 0 && all {
				free[v] = true
			}
		}
	}
	return free
}

// cutSpans lists the spans that cut a place.
func (d *draft) cutSpans(id int32) (spans []digit.Span) {
	pl := &d.places[id]
	d.work.Spend(budget.Propagation, 50*metered.Terms(pl.sharding.Dims...))
	for _, dim := range pl.sharding.Dims {
		for _, p := range dim.Parts() {
			spans = append(spans, digit.Grid{Mesh: d.meshes[pl.mesh]}.Span(p))
		}
	}
	return spans
}
