package solver

import (
	"cmp"
	"slices"
)

// A move gives a node another option, and frees bytes at one instant for a cost per byte.
type move struct {
	node, option int
	freed        int64
	rate         float64
}

// repair moves single nodes to lighter options, the cheapest per byte first, and
// offers the result if it comes to fit. It leaves the choices that it is given alone.
func (s *search) repair(n *network, choices []int) {
	const mostRounds = 24
	defer s.release(s.mark())
	choices = s.indices.clone(choices)
	edgesOf := s.edgesByNode(n)
	loadsOf := s.loadsByNode(len(n.costs), n.loads)
	for range mostRounds {
		excess := s.excess(n.memory, choices)
		if fits(excess) {
			s.offer(n, choices)
			return
		}
		over := slices.Max(excess)
		instant := slices.Index(excess, over)
		var moves []move
		for node := range n.costs {
			if m := s.lighten(n, edgesOf[node], loadsOf[node], node, choices, instant, over); m.freed > 0 {
				moves = append(moves, m)
			}
		}
		if len(moves) == 0 {
			return
		}
		slices.SortStableFunc(moves, func(a, b move) int { return cmp.Compare(a.rate, b.rate) })
		// A move changes the costs of its neighbours' moves, so those wait for the next round.
		stale := s.indices.zeros(len(n.costs))
		for _, m := range moves[:(len(moves)+1)/2] {
			if stale[m.node] > 0 || over <= 0 {
				continue
			}
			choices[m.node] = m.option
			over -= m.freed
			for _, i := range edgesOf[m.node] {
				stale[n.view(n.edges[i], m.node).other]++
			}
		}
	}
}

// lighten returns the node's best move towards freeing so many bytes at an instant. It frees none if there is no move.
func (e *effort) lighten(n *network, edges, loads []int, node int, choices []int, instant int, over int64) move {
	defer e.release(e.mark())
	best := move{node: node}
	held := e.numbers.zeros(len(n.costs[node]))
	e.spend(rowSteps*len(loads) + len(held))
	for _, i := range loads {
		if l := n.loads[i]; l.Start <= instant && instant < l.End {
			e.spend(len(held))
			addBytes(held, l.Bytes)
		}
	}
	current := choices[node]
	if held[current] == slices.Min(held) {
		return best
	}
	costs := e.costsBeside(n, edges, node, choices)
	for option, cost := range costs {
		freed := held[current] - held[option]
		if freed <= 0 || cost == Forbidden {
			continue
		}
		rate := float64(cost-costs[current]) / float64(min(freed, over))
		if best.freed == 0 || rate < best.rate {
			best = move{node, option, freed, rate}
		}
	}
	return best
}
