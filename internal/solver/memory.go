package solver

import (
	"math"
	"slices"
)

// memory is the part of a network that its limit constrains. The zero value constrains nothing.
type memory struct {
	// loads are ordered by node.
	loads []Load
	// room has the bytes that the loads may hold at each instant.
	room []int64
	// instants has each instant's index in the network at the search's root.
	instants []int
}

// newMemory takes loads from [renumber], and reports whether their least bytes fit.
func (e *effort) newMemory(n *network, loads []Load, instants int, limit int64) (memory, bool) {
	e.spend(2*itemSteps*len(loads) + instants)
	all := memory{loads: e.loads.empty(len(loads)), room: e.numbers.take(instants), instants: e.upTo(instants)}
	for _, indices := range e.loadsByNode(len(n.costs), loads) {
		for _, i := range indices {
			all.loads = append(all.loads, loads[i])
		}
	}
	for t := range all.room {
		all.room[t] = limit
	}
	m, fit := e.restrictMemory(all, e.everyOption(n), e.upTo(len(n.costs)))
	m.instants = e.upTo(len(m.room))
	return m, fit
}

// excess returns the bytes by which the choices overfill each instant, negative where room is left.
func (e *effort) excess(m memory, choices []int) []int64 {
	e.spend(rowSteps*len(m.loads) + 2*len(m.room))
	over := usage(m.loads, choices, e.numbers.zeros(len(m.room)+1))[:len(m.room)]
	for t, room := range m.room {
		over[t] -= room
	}
	return over
}

func fits(excess []int64) bool {
	return len(excess) == 0 || slices.Max(excess) <= 0
}

// restrictMemory keeps what the selected options can still change: each load's
// bytes above its least, at the instants that could overflow. It reports whether the least bytes fit.
func (e *effort) restrictMemory(m memory, live selection, renamed []int) (memory, bool) {
	if len(m.room) == 0 {
		return memory{}, true
	}
	e.spend(8 * len(m.room))
	least := e.numbers.zeros(len(m.room) + 1)
	most := e.numbers.zeros(len(m.room) + 1)
	loads := e.loads.empty(len(m.loads))
	for _, l := range m.loads {
		bytes := e.gather(l.Bytes, live[l.Node])
		low, high := slices.Min(bytes), slices.Max(bytes)
		least[l.Start] += low
		least[l.End] -= low
		most[l.Start] += high
		most[l.End] -= high
		if low == high {
			continue
		}
		for option := range bytes {
			bytes[option] -= low
		}
		loads = append(loads, Load{renamed[l.Node], l.Start, l.End, bytes})
	}
	accumulate(least)
	accumulate(most)
	room := least[:len(m.room)]
	for t, limit := range m.room {
		room[t] = limit - least[t]
		if room[t] < 0 {
			return memory{}, false
		}
		if most[t] <= limit {
			room[t] = ample
		}
	}
	return e.mergeInstants(memory{loads, room, m.instants}), true
}

// ample is the room of an instant that no choices can overfill.
const ample = math.MaxInt64

// mergeInstants drops each instant that is ample, or that fits whenever its
// neighbour does because it has no other loads and no less room. It reuses m's loads.
func (e *effort) mergeInstants(m memory) memory {
	starts := e.indices.zeros(len(m.room) + 1)
	ends := e.indices.zeros(len(m.room) + 1)
	for _, l := range m.loads {
		starts[l.Start]++
		ends[l.End]++
	}
	kept := e.indices.empty(len(m.room))
	// These say whether a load has started or ended since the last instant kept.
	started, ended := false, false
	for t, room := range m.room {
		started = started || starts[t] > 0
		ended = ended || ends[t] > 0
		last := len(kept) - 1
		switch {
		case room == ample, last >= 0 && !started && room >= m.room[kept[last]]:
			continue
		case last >= 0 && !ended && room <= m.room[kept[last]]:
			kept[last] = t
		default:
			kept = append(kept, t)
		}
		started, ended = false, false
	}
	merged := memory{loads: m.loads[:0], room: e.gather(m.room, kept), instants: e.indices.take(len(kept))}
	for i, t := range kept {
		merged.instants[i] = m.instants[t]
	}
	before := e.indices.take(len(m.room) + 1)
	count := 0
	for t := range before {
		before[t] = count
		if count < len(kept) && kept[count] == t {
			count++
		}
	}
	for _, l := range m.loads {
		l.Start, l.End = before[l.Start], before[l.End]
		if l.Start < l.End {
			merged.loads = appendLoad(merged.loads, l)
		}
	}
	return merged
}

// appendLoad adds to the bytes of one of the node's last few loads, if that spans the same instants.
func appendLoad(loads []Load, l Load) []Load {
	const lookBack = 16
	for i := len(loads) - 1; i >= max(len(loads)-lookBack, 0) && loads[i].Node == l.Node; i-- {
		if loads[i].Start == l.Start && loads[i].End == l.End {
			addBytes(loads[i].Bytes, l.Bytes)
			return loads
		}
	}
	return append(loads, l)
}

func addBytes(sums, bytes []int64) {
	for option, size := range bytes {
		sums[option] += size
	}
}

// A roomTree finds the least room over a span of instants. Entry i is the lesser of entries 2i and 2i+1.
type roomTree []int64

func (e *effort) newRoomTree(room []int64) roomTree {
	tree := e.numbers.take(2 * len(room))
	copy(tree[len(room):], room)
	for i := len(room) - 1; i > 0; i-- {
		tree[i] = min(tree[2*i], tree[2*i+1])
	}
	return tree
}

func (tree roomTree) least(start, end int) int64 {
	least := int64(ample)
	start += len(tree) / 2
	end += len(tree) / 2
	for start < end {
		least = min(least, tree[start], tree[end-1])
		start = (start + 1) / 2
		end /= 2
	}
	return least
}
