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
	p := pruner{e, n, e.edgesByNode(n), e.loadsByNode(n), live, ceiling - n.base}
	p.dropOversized()
	queue := e.indices.take(len(live))
	queued := e.indices.take(len(live))
	for node := range live {
		queue[node] = node
		queued[node] = 1
	}
	// The queue is a ring, which never holds a node twice.
	for head, tail := 0, len(live); head < tail && !e.spent(); head++ {
		node := queue[head%len(queue)]
		queued[node] = 0
		before := len(live[node])
		p.revise(node)
		if len(live[node]) == 0 {
			break
		}
		if len(live[node]) == before {
			continue
		}
		for _, i := range p.edgesOf[node] {
			other := n.view(n.edges[i], node).other
			if queued[other] == 0 {
				queued[other] = 1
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
// best, and those that its most promising option beats.
func (p *pruner) revise(node int) {
	defer p.release(p.mark())
	options := p.live[node]
	floors := p.gather(p.net.costs[node], options)
	for _, i := range p.edgesOf[node] {
		v := p.net.view(p.net.edges[i], node)
		others := p.live[v.other]
		p.spend(itemSteps + len(options)*(len(others)+rowSteps))
		for k, option := range options {
			row := v.costs[option*v.stride:]
			least := Forbidden
			for _, other := range others {
				least = min(least, row[other*v.otherStride])
			}
			floors[k] = add(floors[k], least)
		}
	}
	if len(options) == 0 {
		return
	}
	best := options[cheapest(floors)]
	kept := options[:0]
	for k, option := range options {
		if floors[k] < p.slack && (option == best || !p.beats(node, best, option)) {
			kept = append(kept, option)
		}
	}
	p.live[node] = kept
}

// beats reports whether best costs and holds no more than option, whatever the neighbours choose.
func (p *pruner) beats(node, best, option int) bool {
	for _, i := range p.loadsOf[node] {
		bytes := p.net.loads[i].Bytes
		if bytes[best] > bytes[option] {
			return false
		}
	}
	saving := p.net.costs[node][option] - p.net.costs[node][best]
	for _, i := range p.edgesOf[node] {
		v := p.net.view(p.net.edges[i], node)
		others := p.live[v.other]
		p.spend(2*len(others) + rowSteps)
		least := Forbidden
		for _, other := range others {
			cost := v.at(option, other)
			if cost < p.slack {
				least = min(least, cost-v.at(best, other))
			}
		}
		saving = add(saving, least)
		if saving < -Forbidden/2 {
			return false
		}
	}
	return saving >= 0
}
