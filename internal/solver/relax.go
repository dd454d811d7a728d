package solver

import (
	"cmp"
	"math"
	"slices"
)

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

// relaxByMessages bounds a network without loads, and offers the choices that the messages suggest.
// It gives only the bound if that ends the search.
func (s *search) relaxByMessages(n *network) relaxation {
	const mostPasses, roundEvery = 12, 3
	m := s.newMessages(n)
	for pass := range mostPasses {
		before := m.bound
		m.pass(s.cost)
		if m.bound < s.cost && pass%roundEvery == 0 {
			choices := m.round()
			s.descend(n, m.edgesOf, choices)
			s.offer(n, choices)
		}
		if s.closed(m.bound) || s.spent() {
			return relaxation{bound: m.bound}
		}
		// Branching gains more than passes that close so little of the gap.
		if pass > 0 && m.bound-before <= min(s.cost-m.bound, m.bound)/16 {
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
	r.order = s.sortedBy(r.live[r.node], m.regrets[r.node])
	r.few = 1
	return r
}

// relaxByPrices bounds a network with loads. It gives only the bound if that ends the search.
func (s *search) relaxByPrices(n *network, bound int64) relaxation {
	const trials = 12
	m := s.newMarket(n, bound)
	m.settle(trials)
	if s.closed(m.bound) || s.spent() {
		return relaxation{bound: m.bound}
	}
	s.prices = m.rootPrices()
	r := relaxation{bound: m.bound, net: n, live: m.survivors()}
	m.chooseBranch(&r)
	return r
}

// survivors selects the options that could beat the best even when they pay for their bytes.
func (m *market) survivors() selection {
	const passes = 3
	priced, refund := m.priced(m.center)
	if m.cost+refund > Forbidden {
		return m.everyOption(m.net)
	}
	messages := m.newMessages(priced)
	for range passes {
		messages.pass(m.cost + refund)
	}
	return messages.survivors()
}

// chooseBranch takes the node on whose charge the mixture's samples differ most,
// and parts its light options from its heavy ones.
func (m *market) chooseBranch(r *relaxation) {
	charges := m.charges(m.center)
	var widest, threshold float64
	for node, own := range charges {
		if own == nil || len(r.live[node]) < 2 {
			continue
		}
		m.spend(4 * len(m.samples))
		var mean, spread float64
		for _, s := range m.samples {
			mean += times(s.weight, float64(own[s.choices[node]]))
		}
		for _, s := range m.samples {
			spread += times(s.weight, math.Abs(float64(own[s.choices[node]])-mean))
		}
		if spread > widest {
			r.node = node
			widest = spread
			threshold = mean
		}
	}
	if widest < 0.5 {
		m.branchOnLargest(r)
		return
	}
	own := charges[r.node]
	r.order = m.sortedBy(r.live[r.node], own)
	for r.few < len(r.order) && float64(own[r.order[r.few]]) < threshold {
		r.few++
	}
	r.few = max(min(r.few, len(r.order)-1), 1)
}

// branchOnLargest halves the options of the load whose size is least settled.
// If every load is settled it leaves no branch, and restricting the network drops them.
func (m *market) branchOnLargest(r *relaxation) {
	var widest int64
	for _, l := range m.net.loads {
		if len(r.live[l.Node]) < 2 {
			continue
		}
		bytes := m.gather(l.Bytes, r.live[l.Node])
		if spread := slices.Max(bytes) - slices.Min(bytes); spread > widest {
			widest = spread
			r.node = l.Node
			r.order = m.sortedBy(r.live[l.Node], l.Bytes)
			r.few = len(r.order) / 2
		}
	}
}

func (e *effort) sortedBy(options []int, keys []int64) []int {
	sorted := e.indices.clone(options)
	slices.SortStableFunc(sorted, func(a, b int) int { return cmp.Compare(keys[a], keys[b]) })
	return sorted
}
