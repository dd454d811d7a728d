package inmesh

import (
	"slices"

	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/planfile"
)

// This file prices the moves for whose routes there is no time. Each gets a price that is seldom too low,
// with which layouts are found, and a floor, with which they are bounded.

// mostRoutes is how many kinds are planned before only plain ones are. A search for one takes milliseconds,
// and a mesh whose axes divide few dims has tens of thousands.
const mostRoutes = 3000

// A roughMove holds the ends of a move that has been priced with no route.
type roughMove struct{ from, to *form }

// isPlain reports whether a move does one thing, with atoms that cut evenly.
func (k routeKey) isPlain() bool {
	all := k.sliced | k.gathered | k.scattered | k.reduced | k.exchanged
	return k.uneven == 0 && slices.Contains([]atoms{k.gathered, k.scattered, k.reduced, k.exchanged}, all)
}

// roughly prices a move with no search. It sums, exchanges, gathers and only then slices, so it errs on the dear side.
func (f *forms) roughly(from, to *form, key routeKey) *move {
	m, bytes := &move{slices: key.sliced, floor: f.floor(from, to, key)}, from.bytes()
	add := func(pattern cost.Pattern, group atoms, times float64) {
		if group != 0 {
			m.add(f.collective(pattern, group, times*bytes*(1-1/f.size(group))).Time)
		}
	}
	// Cuts that are uneven, or in each other's way, go through the whole tensor.
	waiting := to.inDimsOf(key.scattered|key.exchanged, from, key.gathered|key.exchanged)
	if key.uneven|key.buried|waiting != 0 {
		key.reduced, key.gathered, key.scattered, key.exchanged = key.reduced|key.scattered, from.cut, 0, 0
	}
	add(cost.Ring, key.scattered, 1)
	bytes /= f.size(key.scattered)
	add(cost.AllReduce, key.reduced, 2)
	add(cost.AllToAll, key.exchanged, 1)
	add(cost.Ring, key.gathered, f.size(key.gathered))
	return m
}

// A tier is the links along one atom, with all that are not much faster.
type tier struct {
	// Time is the least that any collective takes for one byte.
	cost.Time
	// near holds the atoms whose links are several times as fast.
	near atoms
}

func (f *forms) listTiers() []tier {
	least := func(group atoms) cost.Time {
		ring, direct := f.collective(cost.Ring, group, 1), f.collective(cost.AllToAll, group, 1)
		return cost.Time{Seconds: min(ring.Seconds, direct.Seconds), Latency: min(ring.Latency, direct.Latency)}
	}
	tiers := make([]tier, len(f.spans))
	for i := range tiers {
		own := tier{Time: least(1 << i)}
		var far atoms
		for k := range tiers {
			if other := least(1 << k).Seconds; 4*other < least(1<<i).Seconds {
				own.near |= 1 << k
			} else {
				far |= 1 << k
				own.Seconds = min(own.Seconds, other)
			}
		}
		// Where an atom's groups straddle nodes, a larger group can be faster.
		own.Seconds = min(own.Seconds, least(far).Seconds)
		tiers[i] = own
	}
	return tiers
}

// floor returns the least that a move could take: one call, and the traffic that it cannot spare its slowest links.
func (f *forms) floor(from, to *form, key routeKey) *move {
	if f.tiers == nil {
		f.tiers = f.listTiers()
	}
	summed := key.scattered | key.reduced
	// Two cuts of the same dim may differ in only a few elements.
	fetched := (key.gathered | key.exchanged) &^ key.within
	var least cost.Time
	for i, t := range f.tiers {
		// Ranks that are near each other can share what they fetch, and the work of sending their sums.
		received := to.bytes() / f.size(t.near&^to.cut) * (1 - 1/f.size((fetched|key.reduced)&^t.near))
		sent := from.bytes() / f.size((t.near|key.sliced)&^from.cut) * (1 - 1/f.size(summed&^t.near))
		least.Seconds = max(least.Seconds, t.Seconds*(sent+received))
		if (summed|fetched)&(1<<i) != 0 {
			least.Latency = max(least.Latency, t.Latency)
		}
	}
	m := &move{slices: key.sliced}
	m.add(least)
	return m
}

// move is that of the forms, or its floor if the problem takes those.
func (p *Problem) move(from, to *form) *move {
	m := p.forms.move(from, to)
	if !p.takesFloors || m.floor == nil {
		return m
	}
	if p.onFloor != nil {
		p.onFloor(from, to)
	}
	return m.floor
}

// mostFloors bounds how often Floor solves.
const mostFloors = 12

// Floor returns a goal's bound under a file's settings, with every rough price at its floor.
// Until that is enough, it plans the routes whose floors the solution has taken, and solves again.
func (s *Space) Floor(file *planfile.File, goal Goal, enough float64) (bound float64, err error) {
	for range mostFloors {
		own, taken, err := s.solveFloors(file, goal)
		if err != nil {
			return 0, err
		}
		bound = max(bound, own)
		if bound >= enough || len(taken) == 0 {
			break
		}
		s.planRoutes(taken)
	}
	return bound, nil
}

// solveFloors returns a goal's bound at the floors, and the effects of the moves whose floors its solution takes.
func (s *Space) solveFloors(file *planfile.File, goal Goal) (bound float64, taken map[effect]bool, err error) {
	defer s.work.Scratch()()
	p, err := s.problem(file, true)
	if err != nil {
		return 0, nil, err
	}
	solution := p.Solve(goal)
	taken = map[effect]bool{}
	p.onFloor = func(from, to *form) { taken[keyOf(from, to).effect] = true }
	for _, e := range p.edges {
		p.edgeTime(e, solution.choices[e.from.node.index], solution.choices[e.to.node.index])
	}
	return solution.Bound, taken, nil
}

// planRoutes plans the route of every rough move that has one of some effects. It forgets all rough prices.
func (f *forms) planRoutes(effects map[effect]bool) {
	for _, own := range f.rough {
		own.from.moves[own.to.index] = nil
		if key := keyOf(own.from, own.to); effects[key.effect] && f.routes[key] == nil {
			f.routes[key] = f.plan(own.from, own.to)
		}
	}
	f.rough = nil
}
