package solver

import (
	"math"
	"slices"
)

const (
	// mostShift bounds a shift either way, so that sums cannot overflow.
	mostShift = 2 * Forbidden
	// deadShift is the shift of an option that has been ruled out. No other shift can make up for it.
	deadShift = 2 * mostShift
)

// messages raise a network's lower bound by sequential tree-reweighted message
// passing (TRW-S). They move cost between edges, nodes and the bound, and leave
// the sum of any choices as it was. Loads play no part.
//
// Invariant: beliefs and shifted tables are >= 0, which makes bound a lower bound.
type messages struct {
	*effort
	net     *network
	edgesOf [][]int
	bound   int64
	// beliefs are the nodes' costs after the moves: Forbidden for an option that has been ruled out.
	beliefs [][]int64
	// regrets are the beliefs as each node last gathered them, before it shared them out.
	regrets [][]int64
	// shifts has, at 2i and 2i+1, what has been added to each row and each column of edge i.
	shifts [][]int64
}

func (e *effort) newMessages(n *network) *messages {
	e.spend(itemSteps * n.items())
	m := &messages{
		effort:  e,
		net:     n,
		edgesOf: e.edgesByNode(n),
		bound:   n.base,
		beliefs: e.cloneRows(n.costs),
		regrets: e.cloneRows(n.costs),
		shifts:  e.rows.take(2 * len(n.edges)),
	}
	for i, edge := range n.edges {
		m.shifts[2*i] = e.numbers.zeros(len(n.costs[edge.A]))
		m.shifts[2*i+1] = e.numbers.zeros(len(n.costs[edge.B]))
	}
	return m
}

// shiftsOf returns an edge's shifts at a node and at its other end.
func (m *messages) shiftsOf(edge, node int) (own, other []int64) {
	if m.net.edges[edge].A == node {
		return m.shifts[2*edge], m.shifts[2*edge+1]
	}
	return m.shifts[2*edge+1], m.shifts[2*edge]
}

// pass sweeps to the last node and back, and rules out options that cannot cost less than the ceiling.
func (m *messages) pass(ceiling int64) {
	for node := range m.beliefs {
		m.visit(node, true, ceiling)
	}
	for node := range slices.Backward(m.beliefs) {
		m.visit(node, false, ceiling)
	}
}

// visit gathers cost from the edges behind a node, and shares it among those ahead.
func (m *messages) visit(node int, forward bool, ceiling int64) {
	belief := m.beliefs[node]
	edges := m.edgesOf[node]
	m.spend((len(edges) + 1) * (itemSteps + 2*len(belief)))
	isAhead := func(i int) bool {
		edge := m.net.edges[i]
		return (edge.A+edge.B-node > node) == forward
	}
	behind := 0
	for _, i := range edges {
		if !isAhead(i) {
			m.pull(i, node)
			behind++
		}
	}
	m.bound = add(m.bound, normalize(belief))
	copy(m.regrets[node], belief)
	ways := int64(max(behind, len(edges)-behind, 1))
	defer m.release(m.mark())
	shares := m.numbers.take(len(belief))
	for option, cost := range belief {
		if m.bound+cost >= ceiling {
			belief[option] = Forbidden
		}
		shares[option] = cost / ways
	}
	for _, i := range edges {
		if !isAhead(i) {
			continue
		}
		shifts, _ := m.shiftsOf(i, node)
		for option, shift := range shifts {
			if belief[option] == Forbidden {
				shifts[option] = deadShift
				continue
			}
			share := min(shares[option], mostShift-shift)
			shifts[option] += share
			belief[option] -= share
		}
	}
}

// pull moves all the cost that it can from an edge to one of its nodes.
func (m *messages) pull(edge, node int) {
	defer m.release(m.mark())
	belief := m.beliefs[node]
	own, other := m.shiftsOf(edge, node)
	least := m.numbers.take(len(belief))
	m.leastBeside(m.net.edges[edge], node, other, least)
	for option, low := range least {
		if belief[option]+low+own[option] >= Forbidden {
			belief[option] = Forbidden
			own[option] = deadShift
			continue
		}
		low = min(low, mostShift)
		belief[option] += low + own[option]
		own[option] = -low
	}
}

// leastBeside sets least[a], for each option a of the node, to the least over b
// of the edge's cost of (a, b) plus other[b].
func (e *effort) leastBeside(edge Edge, node int, other, least []int64) {
	e.spend(len(edge.Costs) + rowSteps*len(least))
	if edge.A == node {
		for a := range least {
			row := edge.Costs[a*len(other):][:len(other)]
			low := int64(math.MaxInt64)
			for b, offset := range other {
				low = min(low, row[b]+offset)
			}
			least[a] = low
		}
		return
	}
	for a := range least {
		least[a] = deadShift
	}
	for b, offset := range other {
		if offset == deadShift {
			continue
		}
		row := edge.Costs[b*len(least):][:len(least)]
		for a, low := range least {
			least[a] = min(low, row[a]+offset)
		}
	}
}

// round chooses for each node in turn its best option beside those already chosen. It follows a pass.
func (m *messages) round() []int {
	choices := m.indices.take(len(m.beliefs))
	defer m.release(m.mark())
	for node, belief := range m.beliefs {
		costs := m.numbers.clone(belief)
		for _, i := range m.edgesOf[node] {
			v := m.net.view(m.net.edges[i], node)
			if v.other > node {
				continue
			}
			m.spend(itemSteps + 2*len(costs))
			own, other := m.shiftsOf(i, node)
			chosen := choices[v.other]
			for option, cost := range costs {
				costs[option] = add(cost, shifted(v.at(option, chosen), own[option], other[chosen]))
			}
		}
		choices[node] = cheapest(costs)
	}
	return choices
}

func shifted(cost, rowShift, columnShift int64) int64 {
	if cost == Forbidden || rowShift == deadShift || columnShift == deadShift {
		return Forbidden
	}
	return min(cost+rowShift+columnShift, Forbidden)
}

// survivors selects the options that have not been ruled out.
func (m *messages) survivors() selection {
	live := m.everyOption(m.net)
	for node, belief := range m.beliefs {
		live[node] = slices.DeleteFunc(live[node], func(option int) bool { return belief[option] == Forbidden })
	}
	return live
}

// network returns the costs as they have been moved, so that later passes start where these ended.
func (m *messages) network() *network {
	moved := &network{base: m.bound, costs: m.beliefs, edges: m.edges.clone(m.net.edges), parent: m.net}
	for i, edge := range m.net.edges {
		m.spend(2 * len(edge.Costs))
		table := m.numbers.take(len(edge.Costs))
		columns := m.shifts[2*i+1]
		for a, rowShift := range m.shifts[2*i] {
			at := a * len(columns)
			for b, columnShift := range columns {
				table[at+b] = shifted(edge.Costs[at+b], rowShift, columnShift)
			}
		}
		moved.edges[i].Costs = table
	}
	return moved
}
