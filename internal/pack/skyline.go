package pack

import (
	"math"
	"math/bits"
)

// A ledge is a run of sections [start, end) filled up to the same height.
type ledge struct {
	start, end int32
	height     int64
}

// skyline fills the region from the bottom. It takes a valley, a ledge lower
// than both neighbours, and puts on it the item of highest priority whose
// lifetime lies within it; if there is none, the valley rises to its lower
// neighbour. Each placement adds at most two ledges and each rise removes one,
// so there are O(n) steps. Priorities must be positive, and not fall as lifetime
// or size grows. It gives up if b runs out.
func (p *problem) skyline(priority func(item) float64, b *allowance) (layout, bool) {
	w := newWaiting(p, priority)
	l := layout{offsets: make([]int64, len(p.items))}

	// Valleys do not affect each other, so the leftmost is always taken. Then
	// the ledges to its left descend, and both sides are stacks.
	wall := ledge{height: math.MaxInt64}
	left, right := []ledge{wall}, []ledge{wall}
	cur := ledge{end: int32(len(p.load))}
	for todo := len(p.items); todo > 0; {
		before, after := left[len(left)-1], right[len(right)-1]
		switch {
		case before.height == cur.height:
			cur.start, left = before.start, left[:len(left)-1]
			continue
		case after.height == cur.height:
			cur.end, right = after.end, right[:len(right)-1]
			continue
		case before.height < cur.height:
			cur, left, right = before, left[:len(left)-1], append(right, cur)
			continue
		case after.height < cur.height:
			cur, left, right = after, append(left, cur), right[:len(right)-1]
			continue
		}
		i := w.take(p.first[cur.start], p.first[cur.end], cur.end)
		if !b.spend(w.visits) {
			return layout{}, false
		}
		if i < 0 {
			cur.height = min(before.height, after.height)
			continue
		}
		todo--
		it := p.items[i]
		l.offsets[i] = cur.height
		top := ledge{it.start, it.end, cur.height + it.size}
		l.height = max(l.height, top.height)
		if it.end < cur.end {
			right = append(right, ledge{it.end, cur.end, cur.height})
		}
		if cur.start < it.start {
			right = append(right, top)
			cur.end = it.start
		} else {
			cur = top
		}
	}
	return l, true
}

// waiting holds the unplaced items in a tournament tree ordered by start.
type waiting struct {
	p        *problem
	priority func(item) float64
	nodes    []contest
	leaves   int
	// The latest query's best answer so far, and its cost.
	found  contest
	visits int
}

// A contest sums up a subtree: its winner, and the earliest end of any item.
type contest struct {
	priority    float64
	item, end   int32
	earliestEnd int32
}

var noContest = contest{item: -1, earliestEnd: math.MaxInt32}

func newWaiting(p *problem, priority func(item) float64) *waiting {
	leaves := 1 << bits.Len(uint(len(p.items)-1))
	w := &waiting{p: p, priority: priority, nodes: make([]contest, 2*leaves), leaves: leaves}
	for i := range leaves {
		w.nodes[leaves+i] = noContest
	}
	for i, it := range p.items {
		w.nodes[leaves+i] = contest{priority(it), int32(i), it.end, it.end}
	}
	for n := leaves - 1; n > 0; n-- {
		w.replay(n)
	}
	return w
}

// replay recomputes node n and reports whether it changed.
func (w *waiting) replay(n int) bool {
	a, b, c := &w.nodes[2*n], &w.nodes[2*n+1], &w.nodes[n]
	earliest := min(a.earliestEnd, b.earliestEnd)
	if b.priority > a.priority {
		a = b
	}
	changed := c.item != a.item || c.earliestEnd != earliest
	c.priority, c.item, c.end, c.earliestEnd = a.priority, a.item, a.end, earliest
	return changed
}

// take removes and returns the best of items [from, to) that ends by end, or -1.
func (w *waiting) take(from, to, end int32) int32 {
	w.found, w.visits = noContest, 0
	for l, r := int(from)+w.leaves, int(to)+w.leaves; l < r; l, r = l/2, r/2 {
		if l&1 == 1 {
			w.visit(l, end)
			l++
		}
		if r&1 == 1 {
			r--
			w.visit(r, end)
		}
	}
	if w.found.item >= 0 {
		n := w.leaves + int(w.found.item)
		w.nodes[n] = noContest
		for n > 1 && w.replay(n/2) {
			n /= 2
		}
	}
	return w.found.item
}

func (w *waiting) visit(n int, end int32) {
	w.visits++
	c := &w.nodes[n]
	switch {
	case c.earliestEnd > end || c.priority <= w.found.priority:
	case c.end <= end:
		w.found = *c
	case w.ceiling(n, end) > w.found.priority:
		w.visit(2*n, end)
		w.visit(2*n+1, end)
	}
}

// ceiling bounds the priority of any item under n that ends by end. Without it,
// items that are too long to fit would keep every subtree worth a visit.
func (w *waiting) ceiling(n int, end int32) float64 {
	first := n<<(bits.Len(uint(w.leaves))-bits.Len(uint(n))) - w.leaves
	return w.priority(item{start: w.p.items[first].start, end: end, size: w.p.bound})
}
