package gpu

import (
	"slices"

	"github.com/distattr/distattrd/gpu/internal/ranges"
)

const (
	blockAlignment = 256
	// poolPageSize caps a pool's physical allocations. Larger ones would cost
	// fewer driver calls, but one live block keeps a whole page from Trim.
	poolPageSize = 32 << 20
)

type state uint8

const (
	stateHole state = iota // no memory behind it
	stateFree
	stateUsed
)

// A node is a contiguous range of an arena's addresses.
type node struct {
	at          Ptr
	size        int64
	left, right *node // in the index, if free
	weight      uint32
	state       state
	pins, holds int32  // by Pin; by shares and scopes
	serial      uint64 // of the Block that uses it, else 0
	prev, next  *node  // by address
	arena       *arena
}

func (n *node) end() Ptr { return n.at.Add(n.size) }

func (n *node) is(s state) bool { return n != nil && n.state == s }

// An arena is a reserved address range, tiled by nodes. Neighbours are never both free or both
// holes, and holes (ranges with no memory behind them) start and end on page boundaries. The arena
// only does the bookkeeping; the pool calls the driver.
type arena struct {
	at    Ptr
	size  int64 // 0 until addresses are reserved
	first *node
	free  index
	holes []*node // by address
	pages ranges.Set[*page]
	spare *node // recycled nodes, linked by next, so that the hot path does not allocate
}

func (a *arena) init(at Ptr, size int64) {
	*a = arena{at: at, size: size, first: &node{at: at, size: size, arena: a}}
	a.holes = []*node{a.first}
}

// cut ends n after size bytes and returns the rest, in the same state. Neither
// is in the index.
func (a *arena) cut(n *node, size int64) *node {
	rest := a.spare
	if rest == nil {
		rest = &node{arena: a}
	} else {
		a.spare = rest.next
	}
	rest.at, rest.size, rest.state, rest.prev, rest.next = n.at.Add(size), n.size-size, n.state, n, n.next
	if n.next != nil {
		n.next.prev = rest
	}
	n.size, n.next = size, rest
	return rest
}

// absorb extends n over its successor.
func (a *arena) absorb(n *node) {
	gone := n.next
	n.size, n.next = n.size+gone.size, gone.next
	if n.next != nil {
		n.next.prev = n
	}
	gone.next, a.spare = a.spare, gone
}

// splits reports whether what a request leaves of a free block is worth keeping.
func splits(block, request int64) bool { return block-request > blockAlignment }

// take uses the low end of the best-fitting free node, or returns nil.
func (a *arena) take(size int64) *node {
	n := a.free.takeBestFit(size)
	if n == nil {
		return nil
	}
	if splits(n.size, size) {
		a.free.insert(a.cut(n, size))
	}
	n.state = stateUsed
	return n
}

// release makes n, which is not in the index, free.
func (a *arena) release(n *node) {
	n.state, n.serial = stateFree, 0
	if n.next.is(stateFree) {
		a.free.remove(n.next)
		a.absorb(n)
	}
	if n.prev.is(stateFree) {
		n = n.prev
		a.free.remove(n)
		a.absorb(n)
	}
	a.free.insert(n)
}

// A fill is the first size bytes of a hole.
type fill struct {
	hole *node
	size int64
}

// cheapestGrowth returns the holes to fill, with the fewest bytes, for a free
// block of the given size to appear. It returns nil if the range is used up.
func (a *arena) cheapestGrowth(size, granularity int64) (best []fill, bestCost int64) {
	for _, n := range a.holes {
		if n.prev.is(stateFree) {
			n = n.prev
		}
		var fills []fill
		need, cost := size, int64(0)
		for ; need > 0 && n != nil && n.state != stateUsed; n = n.next {
			if n.state == stateHole {
				f := fill{n, min(n.size, roundUp(need, granularity))}
				fills, cost = append(fills, f), cost+f.size
			}
			need -= n.size
		}
		if need <= 0 && (best == nil || cost < bestCost) {
			best, bestCost = fills, cost
		}
	}
	return best, bestCost
}

// filled records that f now has memory.
func (a *arena) filled(f fill) {
	i := slices.Index(a.holes, f.hole)
	if f.size < f.hole.size {
		a.holes[i] = a.cut(f.hole, f.size)
	} else {
		a.holes = slices.Delete(a.holes, i, i+1)
	}
	a.release(f.hole)
}

// freeNodeOf returns the free node that has all of p, or nil. It looks from n
// on, and also returns where to look for a later page.
func freeNodeOf(p *page, n *node) (holder, from *node) {
	for n.end() <= p.at {
		n = n.next
	}
	if n.state == stateFree && n.end() >= p.at.Add(p.size) {
		return n, n
	}
	return nil, n
}

// emptied turns p, which lies in the free node n, into a hole, and returns it.
func (a *arena) emptied(p *page, n *node) *node {
	a.pages.Remove(uint64(p.at))
	a.free.remove(n)
	if n.at < p.at {
		rest := a.cut(n, int64(p.at-n.at))
		a.free.insert(n)
		n = rest
	}
	if n.size > p.size {
		a.free.insert(a.cut(n, p.size))
	}
	n.state = stateHole
	i, _ := slices.BinarySearchFunc(a.holes, n.at, func(h *node, at Ptr) int { return int(int64(h.at - at)) })
	if n.next.is(stateHole) {
		a.holes = slices.Delete(a.holes, i, i+1)
		a.absorb(n)
	}
	if n.prev.is(stateHole) {
		n = n.prev
		a.absorb(n)
	} else {
		a.holes = slices.Insert(a.holes, i, n)
	}
	return n
}
