package inmesh

import (
	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
)

// This file prices the moves between forms. Searching for each route would take too long, but those that do
// the same with each atom take the same steps. So one of each kind is planned, and the others are scaled from it.

// A move takes a tensor from one form to another.
type move struct {
	// Time adds up its collectives, of which there are so many calls. alone is their time as calls of their own.
	cost.Time
	alone, calls float64
	// slices holds the atoms along which it only slices.
	slices atoms
	// gathers says that that is all it does.
	gathers    bool
	impossible bool
	// floor is nil unless the price is rough.
	floor *move
}

func (m *move) add(t cost.Time) {
	m.Seconds += t.Seconds
	m.Latency += t.Latency
	m.alone += t.Alone()
	m.calls++
}

// An effect is what a move does with each atom, wherever those cut.
type effect struct{ sliced, gathered, scattered, reduced, exchanged atoms }

// A routeKey is equal for moves that take the same steps.
type routeKey struct {
	effect
	// within holds the exchanged atoms that stay in their dim, and buried those that come or go above one that stays.
	within, buried, uneven atoms
	// left and reached describe the places of those that go, and of those that come.
	left, reached arrangement
	// tiny says that rounding matters to the bytes.
	tiny bool
	// order is zero for a small tensor, whose move takes about as long whatever its bytes.
	order routeOrder
}

// A routeOrder holds what decides which steps can come first, and so how large the tensor is in the others.
type routeOrder struct {
	// waiting holds the atoms that come to a dim which another has yet to leave. unsummed ones turn partial.
	waiting, unsummed atoms
	// oddFrom and oddTo are the kinds of uneven cut that go and that come: segments take other steps than blocks.
	oddFrom, oddTo int64
}

// An arrangement holds, of some atoms, those in the same dim as the first, and those above another.
type arrangement struct{ withFirst, above atoms }

// A route holds the collectives of a move of one byte. It is nil if there is none.
type route []cost.Time

// Routes holds one route of each kind.
type Routes map[routeKey]*route

var stay = &move{}

func (f *forms) move(from, to *form) *move {
	if from == to {
		return stay
	}
	if to.index >= len(from.moves) {
		count := f.counts[from.layout.Type]
		f.work.Hold(budget.Reshards, 8*(count-len(from.moves)))
		from.moves = append(from.moves, make([]*move, count-len(from.moves))...)
	}
	if from.moves[to.index] == nil {
		f.work.Hold(budget.Reshards, 100)
		from.moves[to.index] = f.newMove(from, to)
	}
	return from.moves[to.index]
}

func (f *forms) newMove(from, to *form) *move {
	key := keyOf(from, to)
	others := key.scattered | key.reduced | key.exchanged
	m := &move{slices: key.sliced}
	if others|key.gathered == 0 || from.layout.Bytes == 0 {
		return m
	}
	m.gathers = others|key.sliced == 0
	steps := f.routes[key]
	if steps == nil && len(f.routes) >= mostRoutes && !key.isPlain() {
		f.isRough = true
		f.rough = append(f.rough, roughMove{from, to})
		return f.roughly(from, to, key)
	}
	if steps == nil {
		steps = f.plan(from, to)
	}
	if steps == nil {
		return &move{impossible: true}
	}
	f.routes[key] = steps
	for _, step := range *steps {
		m.add(cost.Time{Seconds: step.Seconds * from.bytes(), Latency: step.Latency})
	}
	return m
}

func keyOf(from, to *form) routeKey {
	const tinyBytes, smallBytes = 1 << 10, 64 << 10
	var within atoms
	stays := from.sharedWith(to)
	for i := range (from.cut & to.cut &^ stays).each {
		if from.places[i].dim == to.places[i].dim {
			within |= 1 << i
		}
	}
	leaves, arrives, summed := from.cut&^stays, to.cut&^stays, from.partial&^to.partial
	key := routeKey{
		effect: effect{
			sliced:    arrives &^ leaves &^ summed,
			gathered:  leaves &^ arrives,
			scattered: summed & arrives,
			reduced:   summed &^ arrives,
			exchanged: leaves & arrives,
		},
		within:  within,
		buried:  from.above(leaves, stays) | to.above(arrives, stays),
		uneven:  from.uneven&leaves | to.uneven&arrives,
		left:    arrangement{from.withFirst(leaves), from.above(leaves, leaves)},
		reached: arrangement{to.withFirst(arrives), to.above(arrives, arrives)},
		tiny:    from.layout.Bytes < tinyBytes,
	}
	if max(from.layout.Bytes, to.layout.Bytes) >= smallBytes {
		key.order = routeOrder{
			waiting:  to.inDimsOf(arrives, from, leaves),
			unsummed: to.partial &^ from.partial,
			oddFrom:  from.kindOfUneven(leaves),
			oddTo:    to.kindOfUneven(arrives),
		}
	}
	return key
}

// kindOfUneven returns a number for how some atoms cut, which is 0 if they all do so evenly.
func (f *form) kindOfUneven(set atoms) (kind int64) {
	for i := range (f.uneven & set).each {
		kind += f.places[i].stride
	}
	return kind
}

// sharedWith returns the atoms that cut two forms at the same place.
func (f *form) sharedWith(other *form) (shared atoms) {
	for i := range (f.cut & other.cut).each {
		if f.places[i] == other.places[i] {
			shared |= 1 << i
		}
	}
	return shared
}

// above returns the atoms of a set that are major, in their dim, to one of another set.
func (f *form) above(set, others atoms) (found atoms) {
	for i := range set.each {
		for j := range others.each {
			if f.places[i].dim == f.places[j].dim && f.places[i].stride > f.places[j].stride {
				found |= 1 << i
			}
		}
	}
	return found
}

// inDimsOf returns the atoms of a set that cut a dim which one of some others cuts in another form.
func (f *form) inDimsOf(set atoms, other *form, others atoms) (found atoms) {
	var dims uint64
	for j := range others.each {
		dims |= 1 << other.places[j].dim
	}
	for i := range set.each {
		if dims&(1<<f.places[i].dim) != 0 {
			found |= 1 << i
		}
	}
	return found
}

// withFirst returns the atoms of a set that cut the same dim as its first.
func (f *form) withFirst(set atoms) (found atoms) {
	dim := -1
	for i := range set.each {
		if dim < 0 || f.places[i].dim == dim {
			dim = f.places[i].dim
			found |= 1 << i
		}
	}
	return found
}

// plan returns the route that a plan would take, or nil.
func (f *forms) plan(from, to *form) *route {
	typ := f.types[from.layout.Type]
	layoutOf := func(own *form) (*distattr.Layout, error) {
		s := f.layouts.Sharding(own.layout)
		s.Partial = f.grid.Pending(f.digitsOf(own.partial), distattr.Sum)
		return metered.NewLayout(f.work, f.grid.Mesh, typ.Shape, s)
	}
	a, errFrom := layoutOf(from)
	b, errTo := layoutOf(to)
	if errFrom != nil || errTo != nil {
		return nil
	}
	planned, err := sharded.NewRoute(f.work, a, b, reshard.Options{Bits: typ.DType.Bits()}, f.prices)
	if err != nil {
		return nil
	}
	steps := route{}
	for _, step := range planned.Steps {
		if step.Kind.Moves() {
			steps = append(steps, cost.Time{Seconds: step.Seconds / from.bytes(), Latency: step.Latency})
		}
	}
	return &steps
}

type linkKey struct {
	pattern cost.Pattern
	group   atoms
}

// collective returns a move in which each rank of a group receives so many bytes.
func (f *forms) collective(pattern cost.Pattern, group atoms, bytes float64) *move {
	if group == 0 {
		return stay
	}
	key := linkKey{pattern, group}
	perByte, known := f.links[key]
	if !known {
		perByte = f.prices.Collective(f.work, pattern, f.grid.Mesh, f.digitsOf(group), 1)
		f.links[key] = perByte
	}
	m := &move{}
	m.add(cost.Time{Seconds: perByte.Seconds * bytes, Latency: perByte.Latency})
	return m
}
