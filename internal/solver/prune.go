package solver

import "slices"

// A pruner removes options that the best choices below a ceiling can do without.
type pruner struct {
	*effort
	net              *network
	edgesOf, loadsOf [][]int
	live             selection
	// slack is the ceiling less the network's base.
	slack int64
}

// prune selects the options that have room, that can be part of choices cheaper
// than the ceiling, and that no other option beats. A node may be left with none.
func (e *effort) prune(n *network, ceiling int64) selection {
	live := e.everyOption(n)
	defer e.release(e.mark())
	p := pruner{e, n, e.edgesByNode(n), e.loadsByNode(len(n.costs), n.loads), live, ceiling - n.base}
	p.dropOversized()
	queue := e.upTo(len(live))
	queued := slices.Repeat([]bool{true}, len(live))
	// The queue is a ring, which never holds a node twice.
	for head, tail := 0, len(live); head < tail && !e.spent(); head++ {
		node := queue[head%len(queue)]
		queued[node] = false
		before := len(live[node])
		p.revise(node, head < len(live))
		if len(live[node]) == 0 {
			break
		}
		// A small loss seldom repays another look at the neighbours.
		if 4*len(live[node]) > 3*before {
			continue
		}
		for _, i := range p.edgesOf[node] {
			other := n.view(n.edges[i], node).other
			if !queued[other] {
				queued[other] = true
				queue[tail%len(queue)] = other
				tail++
			}
		}
	}
	return live
}

func (p *pruner) dropOversized() {
	tree := p.newRoomTree(p.net.room)
	for _, l := range p.net.loads {
		p.spend(itemSteps + len(l.Bytes))
		room := tree.least(l.Start, l.End)
		p.live[l.Node] = slices.DeleteFunc(p.live[l.Node], func(option int) bool { return l.Bytes[option] > room })
	}
}

// revise drops the node's options that cost too much even beside the neighbours'
// best. If thorough, it also drops those that the most promising option always beats.
func (p *pruner) revise(node int, thorough bool) {
	if len(p.live[node]) == 0 {
		return
	}
	defer p.release(p.mark())
	floors := p.floors(node)
	best := p.live[node][cheapest(p.gather(floors, p.live[node]))]
	p.live[node] = slices.DeleteFunc(p.live[node], func(option int) bool { return floors[option] >= p.slack })
	if !thorough || len(p.live[node]) < 2 {
		return
	}
	savings := p.savings(node, best)
	p.live[node] = slices.DeleteFunc(p.live[node], func(option int) bool {
		return option != best && savings[option] >= 0 && p.holdsNoMore(node, best, option)
	})
}

// floors returns the least that each option costs with its edges.
func (p *pruner) floors(node int) []int64 {
	floors := p.numbers.clone(p.net.costs[node])
	least := p.numbers.take(len(floors))
	for _, i := range p.edgesOf[node] {
		edge := p.net.edges[i]
		p.leastBeside(edge, node, p.mask(edge.A+edge.B-node), least)
		addInto(floors, least)
	}
	return floors
}

// savings returns the least that is saved by taking best in place of each option.
func (p *pruner) savings(node, best int) []int64 {
	savings := p.numbers.clone(p.net.costs[node])
	for option := range savings {
		savings[option] -= p.net.costs[node][best]
	}
	least := p.numbers.take(len(savings))
	for _, i := range p.edgesOf[node] {
		v := p.net.view(p.net.edges[i], node)
		offsets := p.mask(v.other)
		for _, other := range p.live[v.other] {
			// An option that pays the slack more than best can go in any case.
			offsets[other] = -min(v.at(best, other), p.slack)
		}
		p.leastBeside(p.net.edges[i], node, offsets, least)
		for option, saving := range savings {
			if saving > -Forbidden {
				savings[option] = add(saving, least[option])
			}
		}
	}
	return savings
}

// mask has zero for each of the node's options that is live, and deadShift for the rest.
func (p *pruner) mask(node int) []int64 {
	mask := p.numbers.take(len(p.net.costs[node]))
	p.spend(itemSteps + 2*len(mask))
	for option := range mask {
		mask[option] = deadShift
	}
	for _, option := range p.live[node] {
		mask[option] = 0
	}
	return mask
}

func (p *pruner) holdsNoMore(node, best, option int) bool {
	for _, i := range p.loadsOf[node] {
		p.spend(rowSteps)
		bytes := p.net.loads[i].Bytes
		if bytes[best] > bytes[option] {
			return false
		}
	}
	return true
}
