package solver

import "slices"

// A selection lists, for each node of a network, the options that remain, in rising order.
type selection [][]int

func (e *effort) everyOption(n *network) selection {
	live := e.lists.take(len(n.costs))
	for node, own := range n.costs {
		live[node] = e.upTo(len(own))
	}
	return live
}

// union selects the options that any of the choices take.
func (e *effort) union(n *network, chosen [][]int) selection {
	live := e.lists.take(len(n.costs))
	e.spend(rowSteps * len(live) * len(chosen))
	for node := range live {
		options := e.indices.take(len(chosen))
		for i, choices := range chosen {
			options[i] = choices[node]
		}
		slices.Sort(options)
		live[node] = slices.Compact(options)
	}
	return live
}

// share returns the part of the network's options that are selected.
func (live selection) share(n *network) float64 {
	kept, all := 0, 0
	for node, own := range n.costs {
		kept += len(live[node])
		all += len(own)
	}
	return float64(kept) / float64(max(all, 1))
}

// decidesNothing reports whether every node still has a choice to make.
func (live selection) decidesNothing() bool {
	return !slices.ContainsFunc(live, func(options []int) bool { return len(options) < 2 })
}

// restrict returns the network of the selected options. A node with one option
// goes, and its costs pass to its neighbours. The result is nil if a node has
// no option or the loads cannot fit.
func (e *effort) restrict(n *network, live selection) *network {
	e.spend(itemSteps * n.items())
	sub := &network{base: n.base, parent: n, costs: e.rows.empty(len(n.costs)), edges: e.edges.empty(len(n.edges))}
	renamed := e.indices.take(len(n.costs))
	for node, options := range live {
		switch len(options) {
		case 0:
			return nil
		case 1:
			renamed[node] = gone
			sub.base = add(sub.base, n.costs[node][options[0]])
		default:
			renamed[node] = len(sub.costs)
			sub.costs = append(sub.costs, e.gather(n.costs[node], options))
		}
	}
	for _, edge := range n.edges {
		a, b := renamed[edge.A], renamed[edge.B]
		table := e.subtable(edge.Costs, len(n.costs[edge.B]), live[edge.A], live[edge.B])
		switch {
		case a == gone && b == gone:
			sub.base = add(sub.base, table[0])
		case a == gone:
			addInto(sub.costs[b], table)
		case b == gone:
			addInto(sub.costs[a], table)
		default:
			sub.edges = append(sub.edges, Edge{a, b, table})
		}
	}
	for _, own := range sub.costs {
		sub.base = add(sub.base, normalize(own))
	}
	var fits bool
	sub.memory, fits = e.restrictMemory(n.memory, live, renamed)
	if !fits {
		return nil
	}
	sub.lift = func(choices []int) []int {
		lifted := e.indices.take(len(live))
		for node, options := range live {
			lifted[node] = options[0]
			if renamed[node] != gone {
				lifted[node] = options[choices[renamed[node]]]
			}
		}
		return lifted
	}
	sub.project = func(choices []int) []int {
		projected := e.indices.take(len(sub.costs))
		for node, name := range renamed {
			if name != gone {
				projected[name] = max(slices.Index(live[node], choices[node]), 0)
			}
		}
		return projected
	}
	return sub
}

// gone stands for the index of something that has been removed.
const gone = -1

func (e *effort) gather(values []int64, indices []int) []int64 {
	e.spend(len(indices))
	picked := e.numbers.take(len(indices))
	for i, index := range indices {
		picked[i] = values[index]
	}
	return picked
}

// subtable returns the table itself if all of it is asked for.
func (e *effort) subtable(table []int64, width int, rows, columns []int) []int64 {
	size := len(rows) * len(columns)
	if size == len(table) {
		return table
	}
	e.spend(size + rowSteps*len(rows))
	sub := e.numbers.take(size)
	for i, row := range rows {
		from := table[row*width:][:width]
		to := sub[i*len(columns):][:len(columns)]
		for j, column := range columns {
			to[j] = from[column]
		}
	}
	return sub
}

func addInto(sums, costs []int64) {
	for i, cost := range costs {
		sums[i] = add(sums[i], cost)
	}
}
