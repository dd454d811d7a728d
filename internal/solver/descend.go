package solver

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
