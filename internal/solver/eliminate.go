package solver

import (
	"math/bits"
	"slices"
)

// mostGrowth bounds the steps of eliminating a node, as a multiple of its tables'
// size. A dearer node waits until pruning has made it smaller.
const mostGrowth = 48

// An eliminator removes nodes that have no loads and at most two neighbours. It
// leaves the neighbours the cost of the node's best answer to each of their options.
type eliminator struct {
	*effort
	// net is changed in place. An edge that has been removed has no table.
	net *network
	// slack is the ceiling less the base. A cost that reaches it may be taken as forbidden.
	slack int64
	// Edge i has the ends 2i at A and 2i+1 at B. Each node's ends form a list, from
	// first through next, which may hold those of removed edges.
	first, next []int
	degree      []int
	state       []int
	// waiting holds nodes by the logarithm of the steps that they take, so that the cheap go first.
	waiting [64][]int
	// order lists the eliminated nodes, and spokes has two edges for each, with no table where it had fewer.
	order  []int
	spokes []Edge
}

// The states of a node.
const (
	free = iota
	loaded
	eliminated
)

// eliminate returns a network without parallel edges whose best choices, if
// they cost less than the ceiling, lift to the best of n.
func (e *effort) eliminate(n *network, ceiling int64) *network {
	e.spend(2 * itemSteps * n.items())
	nodes, edges := len(n.costs), len(n.edges)+len(n.costs)
	el := &eliminator{
		effort: e,
		net:    &network{base: n.base, costs: e.cloneRows(n.costs), edges: e.edges.empty(edges)},
		slack:  ceiling - n.base,
		first:  e.indices.take(nodes),
		next:   e.indices.empty(2 * edges),
		degree: e.indices.zeros(nodes),
		state:  e.indices.zeros(nodes),
		order:  e.indices.empty(nodes),
		spokes: e.edges.empty(2 * nodes),
	}
	for node := range nodes {
		el.first[node] = gone
	}
	for _, l := range n.loads {
		el.state[l.Node] = loaded
	}
	for _, edge := range n.edges {
		el.connect(edge)
	}
	for node := range nodes {
		el.enqueue(node)
	}
	for node := el.dequeue(); node != gone && !e.spent(); node = el.dequeue() {
		el.remove(node)
	}
	return el.remainder(n)
}

// connect adds an edge, or adds its table to that of an edge between the same nodes.
func (el *eliminator) connect(edge Edge) {
	from, to := edge.A, edge.B
	if el.degree[to] < el.degree[from] {
		from, to = to, from
	}
	for end := el.first[from]; end != gone; end = el.next[end] {
		old := &el.net.edges[end/2]
		if old.Costs != nil && (old.A == to || old.B == to) {
			sum := el.numbers.clone(el.rowsOf(edge, old.A))
			el.spend(2 * len(sum))
			addInto(sum, old.Costs)
			old.Costs = sum
			return
		}
	}
	el.net.edges = append(el.net.edges, edge)
	for _, node := range [2]int{edge.A, edge.B} {
		el.next = append(el.next, el.first[node])
		el.first[node] = len(el.next) - 1
		el.degree[node]++
	}
}

// rowsOf returns the edge's table with a row for each option of the node.
func (el *eliminator) rowsOf(edge Edge, node int) []int64 {
	if edge.A == node {
		return edge.Costs
	}
	el.spend(len(edge.Costs))
	height, width := len(el.net.costs[edge.A]), len(el.net.costs[edge.B])
	turned := el.numbers.take(len(edge.Costs))
	for a := range height {
		for b, cost := range edge.Costs[a*width:][:width] {
			turned[b*height+a] = cost
		}
	}
	return turned
}

// edgesOf returns the indices of the edges of a node that has at most two.
func (el *eliminator) edgesOf(node int) (indices [2]int) {
	link := &el.first[node]
	for found := 0; found < el.degree[node]; {
		end := *link
		if el.net.edges[end/2].Costs == nil {
			*link = el.next[end]
			continue
		}
		indices[found] = end / 2
		found++
		link = &el.next[end]
	}
	return indices
}

// rank returns the node's place in waiting, or gone if it cannot be eliminated now.
func (el *eliminator) rank(node int) int {
	if el.state[node] != free || el.degree[node] > 2 {
		return gone
	}
	if el.degree[node] < 2 {
		return 0
	}
	indices := el.edgesOf(node)
	left, right := len(el.net.edges[indices[0]].Costs), len(el.net.edges[indices[1]].Costs)
	steps := left * (right / len(el.net.costs[node]))
	if steps > mostGrowth*(left+right) {
		return gone
	}
	return bits.Len(uint(steps))
}

func (el *eliminator) enqueue(node int) {
	if rank := el.rank(node); rank != gone {
		el.waiting[rank] = append(el.waiting[rank], node)
	}
}

func (el *eliminator) dequeue() int {
	for rank := range el.waiting {
		for len(el.waiting[rank]) > 0 {
			last := len(el.waiting[rank]) - 1
			node := el.waiting[rank][last]
			el.waiting[rank] = el.waiting[rank][:last]
			if el.rank(node) == rank {
				return node
			}
		}
	}
	return gone
}

func (el *eliminator) remove(node int) {
	el.spend(4 * itemSteps)
	net := el.net
	var spokes [2]Edge
	var others [2]int
	degree := el.degree[node]
	indices := el.edgesOf(node)
	for k, i := range indices[:degree] {
		spokes[k] = net.edges[i]
		others[k] = net.view(spokes[k], node).other
		net.edges[i].Costs = nil
		el.degree[others[k]]--
	}
	el.state[node] = eliminated
	el.order = append(el.order, node)
	el.spokes = append(el.spokes, spokes[:]...)
	least := normalize(net.costs[node])
	net.base = add(net.base, least)
	el.slack -= min(least, max(el.slack, 0))
	switch degree {
	case 1:
		el.absorb(node, spokes[0], others[0])
	case 2:
		el.connect(Edge{others[0], others[1], el.bridge(node, spokes)})
	}
	for _, other := range others[:degree] {
		el.enqueue(other)
	}
}

// absorb passes a leaf's costs to its neighbour.
func (el *eliminator) absorb(leaf int, edge Edge, other int) {
	defer el.release(el.mark())
	least := el.numbers.take(len(el.net.costs[other]))
	el.leastBeside(edge, other, el.net.costs[leaf], least)
	addInto(el.net.costs[other], least)
}

// bridge returns the table between a node's two neighbours that stands for the node and its edges.
func (el *eliminator) bridge(node int, spokes [2]Edge) []int64 {
	own := el.net.costs[node]
	left := el.net.view(spokes[0], node)
	height, width := len(spokes[0].Costs)/len(own), len(spokes[1].Costs)/len(own)
	table := el.numbers.take(height * width)
	defer el.release(el.mark())
	right := el.rowsOf(spokes[1], node)
	// floors has the least that each option costs with the right edge.
	floors := el.numbers.take(len(own))
	for option, cost := range own {
		floors[option] = cost + slices.Min(right[option*width:][:width])
	}
	reach := el.numbers.take(len(own))
	for a := range height {
		for option, floor := range floors {
			reach[option] = floor + left.at(option, a)
		}
		row := table[a*width:][:width]
		for b := range row {
			row[b] = Forbidden
		}
		// The most promising option goes first, so that most others cannot lower even the row's worst entry.
		best := cheapest(reach)
		worst := lowerRow(row, right[best*width:], own[best]+left.at(best, a))
		reach[best] = Forbidden
		tried := 1
		for option, floor := range reach {
			if floor < min(worst, el.slack) {
				worst = lowerRow(row, right[option*width:], own[option]+left.at(option, a))
				tried++
			}
		}
		el.spend(tried*(width+rowSteps) + 4*len(own))
	}
	return table
}

// lowerRow lowers each entry of row to at most offset plus that of costs, and returns the greatest.
func lowerRow(row, costs []int64, offset int64) (worst int64) {
	costs = costs[:len(row)]
	for i, old := range row {
		least := min(old, costs[i]+offset)
		row[i] = least
		worst = max(worst, least)
	}
	return worst
}

// remainder returns the network of the nodes that are left.
func (el *eliminator) remainder(parent *network) *network {
	net := el.net
	rest := &network{base: net.base, parent: parent, memory: parent.memory}
	rest.costs = el.rows.empty(len(net.costs) - len(el.order))
	renamed := el.indices.take(len(net.costs))
	for node, own := range net.costs {
		renamed[node] = gone
		if el.state[node] != eliminated {
			renamed[node] = len(rest.costs)
			rest.costs = append(rest.costs, own)
			rest.base = add(rest.base, normalize(own))
		}
	}
	rest.edges = net.edges[:0]
	for _, edge := range net.edges {
		if edge.Costs != nil {
			rest.edges = append(rest.edges, Edge{renamed[edge.A], renamed[edge.B], edge.Costs})
		}
	}
	rest.loads = el.loads.clone(parent.loads)
	for i, l := range rest.loads {
		rest.loads[i].Node = renamed[l.Node]
	}
	rest.lift = func(choices []int) []int { return el.restore(renamed, choices) }
	rest.project = func(choices []int) []int {
		projected := el.indices.take(len(rest.costs))
		for node, name := range renamed {
			if name != gone {
				projected[name] = choices[node]
			}
		}
		return projected
	}
	return rest
}

// restore gives each eliminated node, last first, its best answer to its neighbours' choices.
func (el *eliminator) restore(renamed, choices []int) []int {
	lifted := el.indices.take(len(renamed))
	for node, name := range renamed {
		if name != gone {
			lifted[node] = choices[name]
		}
	}
	defer el.release(el.mark())
	for k, node := range slices.Backward(el.order) {
		costs := el.numbers.clone(el.net.costs[node])
		el.spend(itemSteps + 4*len(costs))
		for _, spoke := range el.spokes[2*k:][:2] {
			if spoke.Costs != nil {
				v := el.net.view(spoke, node)
				v.addTo(costs, lifted[v.other])
			}
		}
		lifted[node] = cheapest(costs)
	}
	return lifted
}
