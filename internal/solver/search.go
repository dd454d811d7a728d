package solver

import "slices"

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
	for n != nil && n.base < s.cost {
		before := n.size()
		n = s.restrict(n, s.prune(n, s.cost))
		if n == nil {
			break
		}
		n = s.eliminate(n, s.cost)
		if len(n.costs) == 0 || s.spent() || 4*n.size() > 3*before {
			return n
		}
	}
	return nil
}

// A relaxation is what bounding a network has shown.
type relaxation struct {
	bound int64
	// net has the same nodes and options as the network bounded, and live those that may still beat the best.
	net  *network
	live selection
	// The search should branch on node, and try its options in this order, the first few apart from the rest.
	node  int
	order []int
	few   int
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
		if s.closed(bound) || s.spent() {
			return bound
		}
		if r.few == 0 || r.few == len(r.order) || r.live.share(n) < 0.7 {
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

// relaxByMessages bounds a network without loads, and offers the choices that the messages suggest.
// It gives only the bound if that ends the search.
func (s *search) relaxByMessages(n *network) relaxation {
	const mostPasses = 12
	m := s.newMessages(n)
	for pass := range mostPasses {
		before := m.bound
		m.pass(s.cost)
		if m.bound < s.cost {
			choices := m.round()
			s.descend(n, m.edgesOf, choices)
			s.offer(n, choices)
		}
		if s.closed(m.bound) || s.spent() {
			return relaxation{bound: m.bound}
		}
		if pass > 0 && m.bound-before <= (s.cost-m.bound)/16 {
			break
		}
	}
	r := relaxation{bound: m.bound, net: m.network(), live: m.survivors()}
	// Fixing the node with the most edges breaks the most cycles.
	most := -1
	for node, edges := range m.edgesOf {
		if len(r.live[node]) > 1 && len(edges) > most {
			r.node = node
			most = len(edges)
		}
	}
	r.order = s.sortedBy(r.live[r.node], m.beliefs[r.node])
	r.few = 1
	return r
}

// descend moves one node at a time to its best option beside its neighbours', for a few rounds. It ignores loads.
func (e *effort) descend(n *network, edgesOf [][]int, choices []int) {
	const mostRounds = 3
	for range mostRounds {
		moved := false
		for node := range n.costs {
			mark := e.mark()
			costs := e.costsBeside(n, edgesOf[node], node, choices)
			if best := cheapest(costs); costs[best] < costs[choices[node]] {
				choices[node] = best
				moved = true
			}
			e.release(mark)
		}
		if !moved {
			return
		}
	}
}

// costsBeside returns what each option of a node costs with its edges, if its neighbours keep their choices.
func (e *effort) costsBeside(n *network, edges []int, node int, choices []int) []int64 {
	costs := e.numbers.clone(n.costs[node])
	e.spend((len(edges) + 1) * (itemSteps/2 + 2*len(costs)))
	for _, i := range edges {
		v := n.view(n.edges[i], node)
		v.addTo(costs, choices[v.other])
	}
	return costs
}
