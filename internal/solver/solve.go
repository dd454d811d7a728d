// Package solver chooses one option for each node of a graph, at the least sum of
// node and edge costs, while memory stays within a limit at every instant.
//
// It first solves without the limit, which often does not bind. Nodes with at most
// two neighbours are eliminated, options that cannot be best are pruned, message
// passing bounds and rounds what is left, and branch and bound closes the gap.
//
// If the result holds too much, bytes get prices at the few instants that peak.
// Each set of prices gives a problem without a limit, whose optimum is a lower
// bound. The choices at different prices are repaired and mixed until they fit,
// and then improved one region at a time. Branch and bound on the prices' bound
// takes turns with that, and solves small problems exactly.
//
// The solver uses no clock and no goroutines, and equal input gives equal output.
package solver

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
)

// A call that states no effort gets the greater of these steps and these passes over its tables.
const (
	defaultSteps  = 100_000_000
	defaultPasses = 150
)

// Options say where to start and when to stop.
type Options struct {
	// Start is nil, or has an option for each node. If it fits, the result costs no
	// more, and keeps parts of it that are as good as any found.
	Start []int
	// Steps bounds the effort, in steps of about one table entry visited. A call may
	// go over by some passes over the problem, so that it has a result. Zero means
	// 100 million, or 150 passes over the tables if that is more.
	Steps int64
	// Gap stops the search as soon as Cost <= Bound*(1+Gap). Zero asks for the optimum.
	Gap float64
}

// A Solution is the best that a search found.
type Solution struct {
	// Choices has an option for each node. The caller owns it.
	Choices []int
	// Cost is Forbidden if no allowed choices were found. No allowed choices that
	// fit cost less than Bound, which is Forbidden if it is proved that there are none.
	Cost, Bound int64
	// Peak is the most memory held at any instant.
	Peak int64
	// Fits says that the choices are allowed and within the limit. If none such were
	// found, Choices are the allowed ones with the least peak found, and the cheapest of those.
	Fits bool
	// Steps is the effort that was taken.
	Steps int64
}

// Solve searches until it reaches the gap or runs out of steps. It charges its
// steps and tables to work, which may be nil, and does not change the problem.
func Solve(work *budget.Meter, p *Problem, o Options) Solution {
	defer work.Scratch()()
	s := &solver{effort: newEffort(work, o.Steps), gap: max(o.Gap, 0), limit: p.Limit}
	if p.Limit == 0 {
		s.limit = math.MaxInt64
	}
	s.net, s.ceiling = s.newNetwork(p)
	if o.Steps <= 0 {
		s.deadline = max(defaultSteps, defaultPasses*s.net.size())
	}
	s.held, s.instants = renumber(p.Loads)
	s.result = s.evaluate(s.firstChoices(o.Start))
	bound := s.solve()
	if o.Start != nil {
		s.keepTies(o.Start)
	}
	s.result.Bound = bound
	if bound >= s.ceiling {
		s.result.Bound = Forbidden
	}
	s.result.Steps = s.steps
	return s.result
}

// A solver holds one call of Solve.
type solver struct {
	*effort
	// net is the problem without its loads. Allowed choices cost less than ceiling.
	net      *network
	ceiling  int64
	held     []Load
	instants int
	limit    int64
	gap      float64
	result   Solution
	// cheapest is nil, or the best choices that were found without the limit.
	cheapest []int
}

func (s *solver) firstChoices(start []int) []int {
	choices := make([]int, len(s.net.costs))
	for node, own := range s.net.costs {
		choices[node] = cheapest(own)
	}
	copy(choices, start)
	return choices
}

func (s *solver) evaluate(choices []int) Solution {
	s.spend(rowSteps*(s.net.items()+len(s.held)) + 2*s.instants)
	found := Solution{Choices: choices, Cost: s.net.cost(choices), Peak: peakOf(s.held, s.instants, choices)}
	found.Fits = found.Cost < Forbidden && found.Peak <= s.limit
	return found
}

// consider takes choices, which may be nil, as the result if they are better.
func (s *solver) consider(choices []int) {
	if choices == nil {
		return
	}
	found := s.evaluate(choices)
	if found.Cost == Forbidden {
		return
	}
	over, oldOver := max(found.Peak, s.limit), max(s.result.Peak, s.limit)
	if s.result.Cost == Forbidden || over < oldOver || over == oldOver && found.Cost < s.result.Cost {
		s.result = found
	}
}

// newSearch starts from the result if its peak is within the limit.
func (s *solver) newSearch(root *network, limit int64) *search {
	found := &search{effort: s.effort, root: root, cost: s.ceiling, gap: s.gap}
	if s.result.Cost < Forbidden && s.result.Peak <= limit {
		found.best = s.result.Choices
		found.cost = s.result.Cost
	}
	return found
}

// solve improves the result and returns a bound.
func (s *solver) solve() int64 {
	bound := s.solveUnlimited()
	if s.result.Fits && s.newSearch(s.net, s.limit).closed(bound) || bound >= s.ceiling {
		return bound
	}
	proved := s.solveWithin(s.limit, s.gap, bound)
	if proved >= s.ceiling && s.limit < math.MaxInt64 {
		s.lowerPeak(bound)
	}
	return proved
}

// solveUnlimited searches without the limit until it finds cheaper choices that break it, and returns a bound.
func (s *solver) solveUnlimited() (bound int64) {
	unlimited := s.newSearch(s.net, math.MaxInt64)
	checked := unlimited.cost
	unlimited.bounded = func() {
		if unlimited.cost == checked {
			return
		}
		checked = unlimited.cost
		s.consider(unlimited.best)
		if !s.result.Fits || s.result.Cost > unlimited.cost {
			s.deadline = s.steps
		}
	}
	s.within(s.left()/3*2, func() { bound = unlimited.explore(s.net, 0) })
	s.consider(unlimited.best)
	s.cheapest = unlimited.best
	return min(bound, unlimited.cost)
}

// solveWithin improves the result under a limit, and returns a bound for that limit.
func (s *solver) solveWithin(limit int64, gap float64, bound int64) int64 {
	if s.spent() && s.result.Fits {
		return bound
	}
	defer s.release(s.mark())
	root := *s.net
	var fit bool
	root.memory, fit = s.newMemory(s.net, s.held, s.instants, limit)
	if !fit {
		return Forbidden
	}
	limited := s.newSearch(&root, limit).newImprover()
	limited.gap = gap
	bound = limited.run(bound, s.cheapest)
	s.consider(limited.best)
	if limited.best == nil {
		for _, guide := range limited.guides {
			s.consider(guide)
		}
	}
	return bound
}

// lowerPeak bisects for the least limit that some choices fit, and then looks for the cheapest of them.
func (s *solver) lowerPeak(bound int64) {
	least := make([]int64, s.instants+1)
	for _, l := range s.held {
		bytes := slices.Min(l.Bytes)
		least[l.Start] += bytes
		least[l.End] -= bytes
	}
	accumulate(least)
	low := max(slices.Max(least), s.limit+1)
	// The lightest option of every load is often allowed, so that goes first.
	var proved int64
	s.within(s.left()/2, func() { proved = s.solveWithin(low, s.gap, bound) })
	if s.result.Peak <= low && s.newSearch(s.net, low).closed(proved) {
		return
	}
	for float64(s.result.Peak-low) > float64(low)*s.gap && !s.spent() {
		limit := low + (s.result.Peak-low)/2
		s.within(s.left()/3, func() { s.solveWithin(limit, anyGap, max(bound, 1)) })
		if s.result.Peak > limit {
			low = limit + 1
		}
	}
	s.solveWithin(s.result.Peak, s.gap, bound)
}

// anyGap makes a search stop at the first choices that fit.
const anyGap = math.MaxFloat32
