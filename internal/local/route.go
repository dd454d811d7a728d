package local

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file turns routes, and the legs of gradients, into the rank's steps.

// The kinds of step that package reshard does not have.
const (
	kindCopy  = "copy"
	kindPad   = "pad"
	kindScale = "scale"
	kindWeigh = "weigh"
)

// A routeKey is a table's route, a list of legs by its first, or a place that is copied or left as it is.
type routeKey struct {
	route, place int32
	legs         *lowered.Leg
	copies       bool
}

// intern returns the index of a route between two places. steps is called if it is new.
func (b *builder) intern(key routeKey, from, to int32, steps func() []*distattrv1.LocalStep) int32 {
	if id, ok := b.routes[key]; ok {
		return id
	}
	msg := &distattrv1.LocalRoute{From: b.table.Places[from].Text, To: b.table.Places[to].Text, Steps: steps()}
	b.work.Hold(budget.Answer, 150+len(msg.From)+len(msg.To)+300*len(msg.Steps))
	b.routes[key] = int32(len(b.out.Routes))
	b.out.Routes = append(b.out.Routes, msg)
	return b.routes[key]
}

// route returns the index of the rank's part of a route in the table.
func (b *builder) route(id int32) int32 {
	r := b.table.Routes[id]
	return b.intern(routeKey{route: id, place: -1}, r.From, r.To, func() []*distattrv1.LocalStep { return b.steps(&r) })
}

func (b *builder) copyRoute(place int32) int32 {
	return b.intern(routeKey{place: place, copies: true}, place, place, func() []*distattrv1.LocalStep {
		return []*distattrv1.LocalStep{b.localStep(kindCopy, place)}
	})
}

// legs returns the index of the route that some legs make up. With none, the gradient stays as it is in a place.
func (b *builder) legs(legs []lowered.Leg, place int32) int32 {
	if len(legs) == 0 {
		return b.intern(routeKey{place: place}, place, place, func() []*distattrv1.LocalStep { return nil })
	}
	from, to := legs[0].From, legs[len(legs)-1].To
	return b.intern(routeKey{legs: &legs[0]}, from, to, func() (steps []*distattrv1.LocalStep) {
		for _, leg := range legs {
			steps = append(steps, b.legSteps(leg)...)
		}
		return steps
	})
}

func (b *builder) legSteps(leg lowered.Leg) []*distattrv1.LocalStep {
	if leg.Kind == lowered.Routed {
		return b.steps(new(b.table.Routes[leg.Route]))
	}
	if !b.holds(leg.To) {
		return nil
	}
	var step *distattrv1.LocalStep
	switch leg.Kind {
	case lowered.Summed:
		return b.sumsOfCopies(leg)
	case lowered.Padded:
		step = b.localStep(kindPad, leg.To)
		held := b.shard(leg.From)
		step.Dims = changedDims(held, b.shard(leg.To))
		step.Sends = pieces(b.piece(b.rank, held, held.Dims))
		step.Receives = pieces(b.piece(b.rank, b.shard(leg.To), held.Dims))
	case lowered.Shared:
		step = b.localStep(reshard.ToPartial.String(), leg.To)
		step.Sends = pieces(b.firstCopies(leg.To))
		step.Receives = step.Sends
	case lowered.Scaled:
		step = b.localStep(kindScale, leg.To)
		step.Number = leg.Scale
	default:
		gather, grid := b.table.Routes[leg.Route].Steps[0], b.table.Grid(leg.To)
		step = b.localStep(kindWeigh, leg.To)
		step.Axes, step.Reduce = gather.Axes, gather.Reduce
		step.Group = int32s(b.group(grid, b.digitsOf(grid, gather.Axes)))
		step.RecvBytes = cost.ReduceScatterBytes(bytesOf(step), int64(len(step.Group)))
	}
	return []*distattrv1.LocalStep{step}
}

// localStep returns a step whose result is the rank's shard of a place.
func (b *builder) localStep(kind string, place int32) *distattrv1.LocalStep {
	t := b.out.Types[b.typeOf(place)]
	return &distattrv1.LocalStep{Kind: kind, Dtype: t.Dtype, Shape: t.Shape}
}

// sumsOfCopies returns an all-reduce of each copied segment of which the rank holds something.
func (b *builder) sumsOfCopies(leg lowered.Leg) (steps []*distattrv1.LocalStep) {
	shard := b.shard(leg.To)
	for k, c := range b.table.Usage(leg.To).Copied {
		dims := slices.Clone(shard.Dims)
		dims[c.Dim] = b.intersect(dims[c.Dim], []distattr.Range{c.Range})
		if elements(dims) == 0 {
			continue
		}
		step := b.localStep(reshard.AllReduce.String(), leg.To)
		step.Axes, step.Reduce = b.table.Routes[leg.Route].Steps[k].Axes, distattr.Sum.String()
		step.Group = int32s(b.group(b.table.Grid(leg.To), c.Along))
		step.Receives = pieces(b.piece(b.rank, shard, dims))
		step.RecvBytes = cost.AllReduceBytes(program.DType(step.Dtype).Bytes(elements(dims)), c.Along.Size())
		steps = append(steps, step)
	}
	return steps
}

// steps returns those of a route that the rank takes part in.
func (b *builder) steps(r *sharded.Route) (steps []*distattrv1.LocalStep) {
	at := r.From
	for _, s := range r.Steps {
		next := b.placeAfter(s, at, r.To)
		if b.err != nil {
			return nil
		}
		if b.holds(at) || b.holds(next) {
			steps = append(steps, b.step(s, at, next))
		}
		at = next
	}
	return steps
}

// placeAfter returns where a step leaves a tensor that is on its way from a place to the last.
func (b *builder) placeAfter(s sharded.Step, at, last int32) int32 {
	p := b.table.Places[at]
	if s.Kind == reshard.Send {
		p.Mesh = b.table.Places[last].Mesh
	}
	metered.ShardingText(b.work, s.Sharding)
	sharding, err := distattr.Parse(s.Sharding, b.table.Meshes[p.Mesh], p.Rank())
	b.fail(err)
	if b.err != nil {
		return at
	}
	next, err := b.table.Place(p.Type, p.Mesh, sharding)
	b.fail(err)
	return next
}

// digitsOf reads the axes of a step.
func (b *builder) digitsOf(g digit.Grid, axes []string) (digits digit.Set) {
	for _, text := range axes {
		s, err := distattr.Parse("[] partial("+text+")", g.Mesh, 0)
		b.fail(err)
		for _, p := range s.Partial {
			digits = digits.Plus(digit.Cover(g.Span(p.Part)))
		}
	}
	return digits
}

// group returns the ranks that differ from this one only in some digits, ascending.
func (b *builder) group(g digit.Grid, digits digit.Set) []int {
	return slices.Sorted(slices.Values(b.groupByCoords(g, digits)))
}

// groupByCoords is group in the order of the digits.
func (b *builder) groupByCoords(g digit.Grid, digits digit.Set) []int {
	b.work.Spend(budget.Ranks, (100+20*g.NumAxes())*int(digits.Size()))
	b.work.Hold(budget.Ranks, 16*int(digits.Size()))
	coords, _ := g.Coords(b.rank)
	ranks := make([]int, digits.Size())
	for i := range ranks {
		ranks[i] = rankAt(g.Mesh, digits.With(coords, int64(i)))
	}
	return ranks
}

// rankAt returns the rank at some coordinates, each of which counts round its axis.
func rankAt(m mesh.Mesh, coords []int) int {
	position := 0
	for axis, c := range coords {
		size := m.Axis(axis).Size
		position = position*size + c%size
	}
	return m.ID(position)
}

func bytesOf(step *distattrv1.LocalStep) int64 {
	return program.DType(step.Dtype).Bytes(digit.Product(step.Shape))
}

func changedDims(before, after distattr.Shard) (dims []int32) {
	for d := range before.Dims {
		if !slices.Equal(before.Dims[d], after.Dims[d]) {
			dims = append(dims, int32(d))
		}
	}
	return dims
}

// pieces lists a piece, unless it is nil.
func pieces(p *distattrv1.Piece) []*distattrv1.Piece {
	if p == nil {
		return nil
	}
	return []*distattrv1.Piece{p}
}
