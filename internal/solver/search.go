package solver

import (
	"math"
	"slices"
)

// worthwhile is the share to which a network must shrink for another round of the same passes to pay.
const worthwhile = 0.7

// A search looks for the cheapest choices of a network by branch and bound.
//
// Its methods return bounds on the choices that are cheaper than its best so
// far. The lesser of such a bound and cost is a bound on all choices.
type search struct {
	*effort
	root *network
	// best is nil until choices that fit and cost less than the first value of cost have been found.
	best []int
	cost int64
	// A bound is good enough once cost <= bound*(1+gap) + tolerance.
	gap       float64
	tolerance int64
	// prices holds the latest prices of a byte, by the root's instants.
	prices []price
	// bounded, if set, is called each time that a network has been bounded. It may move the deadline.
	bounded func()
}

func (s *search) closed(bound int64) bool {
	if bound >= s.cost {
		return true
	}
	return s.best != nil && float64(s.cost-bound-s.tolerance) <= float64(bound)*s.gap
}

// lift turns choices for a network that derives from the root into the root's.
func (s *search) lift(n *network, choices []int) []int {
	for ; n != s.root; n = n.parent {
		if n.lift != nil {
			choices = n.lift(choices)
		}
	}
	return choices
}

// project turns the root's choices into similar ones for a network that derives from it.
func (s *search) project(n *network, choices []int) []int {
	if n == s.root {
		return choices
	}
	choices = s.project(n.parent, choices)
	if n.project == nil {
		return choices
	}
	return n.project(choices)
}

// offer takes choices that fit, and keeps them if they are the cheapest yet.
func (s *search) offer(n *network, choices []int) {
	s.spend(rowSteps * n.items())
	if n.cost(choices) >= s.cost {
		return
	}
	defer s.release(s.mark())
	s.spend(rowSteps * s.root.items())
	lifted := s.lift(n, choices)
	s.best = append(make([]int, 0, len(lifted)), lifted...)
	s.cost = s.root.cost(lifted)
}

// simplify prunes and eliminates while that pays. It returns nil if nothing in the network beats the best.
func (s *search) simplify(n *network) *network {
	for before := int64(math.MaxInt64); n != nil && n.base < s.cost; {
		n = s.eliminate(n, s.cost)
		size := n.size()
		if len(n.costs) == 0 || s.spent() || float64(size) > worthwhile*float64(before) {
			return n
		}
		before = size
		live := s.prune(n, s.cost)
		if live.share(n) > 0.9 && len(n.loads) == 0 && live.decidesNothing() {
			return n
		}
		n = s.restrict(n, live)
	}
	return nil
}

// explore searches a network, which may be nil, of which a bound is already known, and returns a bound.
func (s *search) explore(n *network, bound int64) int64 {
	defer s.release(s.mark())
	for {
		n = s.simplify(n)
		if n == nil {
			return Forbidden
		}
		bound = max(bound, n.base)
		if len(n.costs) == 0 {
			s.offer(n, nil)
			return bound
		}
		var r relaxation
		if len(n.loads) == 0 {
			r = s.relaxByMessages(n)
		} else {
			r = s.relaxByPrices(n, bound)
		}
		bound = max(bound, r.bound)
		if s.bounded != nil {
			s.bounded()
		}
		if s.closed(bound) || s.spent() {
			return bound
		}
		if r.few == 0 || r.few == len(r.order) || r.live.share(n) < worthwhile {
			n = s.restrict(r.net, r.live)
			continue
		}
		return min(s.branch(r, r.order[:r.few], bound), s.branch(r, r.order[r.few:], bound))
	}
}

func (s *search) branch(r relaxation, options []int, bound int64) int64 {
	if s.closed(bound) || s.spent() {
		return bound
	}
	defer s.release(s.mark())
	slices.Sort(options)
	r.live[r.node] = options
	return s.explore(s.restrict(r.net, r.live), bound)
}
