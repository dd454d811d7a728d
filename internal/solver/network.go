package solver

import "slices"

// A network is a problem in the solver's working form. Each pass takes a network
// and gives a smaller or an equivalent one, which shares the tables that it leaves alone.
//
// Invariant: every cost is in [0, Forbidden], and no edge joins a node to itself.
type network struct {
	// base is paid whatever is chosen.
	base  int64
	costs [][]int64
	edges []Edge
	memory

	// lift turns this network's choices into choices of the same cost for parent. project goes
	// the other way, and replaces options that are gone. Both are nil if the two have the same options.
	parent        *network
	lift, project func(choices []int) []int
}

// newNetwork returns the problem without its loads, and a cost above that of any allowed choices.
func (e *effort) newNetwork(p *Problem) (net *network, ceiling int64) {
	net = &network{costs: e.rows.take(len(p.Costs)), edges: e.edges.empty(len(p.Edges))}
	ceiling = 1
	for node, own := range p.Costs {
		capped := e.capTable(own)
		net.costs[node] = e.numbers.clone(capped.costs)
		ceiling = add(ceiling, capped.largest)
	}
	type identity struct {
		first *int64
		size  int
	}
	seen := make(map[identity]cappedTable)
	for _, edge := range p.Edges {
		id := identity{&edge.Costs[0], len(edge.Costs)}
		capped, ok := seen[id]
		if !ok {
			capped = e.capTable(edge.Costs)
			seen[id] = capped
		}
		ceiling = add(ceiling, capped.largest)
		if edge.A != edge.B {
			net.edges = append(net.edges, Edge{edge.A, edge.B, capped.costs})
			continue
		}
		own := net.costs[edge.A]
		for option := range own {
			own[option] = add(own[option], capped.costs[option*len(own)+option])
		}
	}
	return net, ceiling
}

type cappedTable struct {
	costs []int64
	// largest is the greatest cost below Forbidden.
	largest int64
}

func (e *effort) capTable(costs []int64) cappedTable {
	e.spend(len(costs) + itemSteps)
	table := cappedTable{costs: costs}
	over := false
	for _, cost := range costs {
		if cost < Forbidden {
			table.largest = max(table.largest, cost)
		} else if cost > Forbidden {
			over = true
		}
	}
	if over {
		table.costs = e.numbers.take(len(costs))
		for i, cost := range costs {
			table.costs[i] = min(cost, Forbidden)
		}
	}
	return table
}

// items counts nodes, edges and loads.
func (n *network) items() int {
	return len(n.costs) + len(n.edges) + len(n.loads)
}

// size is about the steps that one pass over the network takes.
func (n *network) size() int64 {
	size := itemSteps*n.items() + len(n.room)
	for _, e := range n.edges {
		size += len(e.Costs)
	}
	for _, l := range n.loads {
		size += len(l.Bytes)
	}
	return int64(size)
}

func (n *network) cost(choices []int) int64 {
	return add(n.base, costOf(n.costs, n.edges, choices))
}

// A view is an edge as one of its nodes sees it.
type view struct {
	other int
	costs []int64
	// The cost of the node's option a with the other's option b is at a*stride + b*otherStride.
	stride, otherStride int
}

func (n *network) view(e Edge, node int) view {
	if e.A == node {
		return view{e.B, e.Costs, len(n.costs[e.B]), 1}
	}
	return view{e.A, e.Costs, 1, len(n.costs[e.B])}
}

func (v view) at(own, other int) int64 {
	return v.costs[own*v.stride+other*v.otherStride]
}

// addTo adds to each of the node's options what it costs beside one option of the other node.
func (v view) addTo(costs []int64, other int) {
	at := other * v.otherStride
	for option, cost := range costs {
		costs[option] = add(cost, v.costs[at])
		at += v.stride
	}
}

// edgesByNode lists the indices of each node's edges.
func (e *effort) edgesByNode(n *network) [][]int {
	counts := e.indices.zeros(len(n.costs))
	for _, edge := range n.edges {
		counts[edge.A]++
		counts[edge.B]++
	}
	lists := e.emptyLists(counts)
	for i, edge := range n.edges {
		lists[edge.A] = append(lists[edge.A], i)
		lists[edge.B] = append(lists[edge.B], i)
	}
	return lists
}

// loadsByNode lists the indices of each node's loads.
func (e *effort) loadsByNode(nodes int, loads []Load) [][]int {
	counts := e.indices.zeros(nodes)
	for _, l := range loads {
		counts[l.Node]++
	}
	lists := e.emptyLists(counts)
	for i, l := range loads {
		lists[l.Node] = append(lists[l.Node], i)
	}
	return lists
}

func (e *effort) emptyLists(capacities []int) [][]int {
	lists := e.lists.take(len(capacities))
	for i, capacity := range capacities {
		lists[i] = e.indices.empty(capacity)
	}
	return lists
}

// upTo returns 0, 1, ..., n-1.
func (e *effort) upTo(n int) []int {
	indices := e.indices.take(n)
	for i := range indices {
		indices[i] = i
	}
	return indices
}

func (e *effort) cloneRows(rows [][]int64) [][]int64 {
	clones := e.rows.take(len(rows))
	for i, row := range rows {
		clones[i] = e.numbers.clone(row)
	}
	return clones
}

// cheapest returns the index of the first of the least costs.
func cheapest(costs []int64) int {
	return slices.Index(costs, slices.Min(costs))
}

// normalize subtracts the least cost from all that are allowed, and returns it.
func normalize(costs []int64) int64 {
	least := slices.Min(costs)
	for i, cost := range costs {
		if cost < Forbidden {
			costs[i] = cost - least
		}
	}
	return least
}
