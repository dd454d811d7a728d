package pack

import (
	"math/bits"
	"slices"
)

// A span is the addresses [lo, hi).
type span struct{ lo, hi int64 }

// spans is a set of addresses: sorted, with touching spans merged.
type spans []span

// add puts [lo, hi) in the set and reports whether the set grew.
func (s *spans) add(lo, hi int64) bool {
	v := *s
	i, n := 0, len(v)
	for i < n {
		if mid := (i + n) / 2; v[mid].hi < lo {
			i = mid + 1
		} else {
			n = mid
		}
	}
	if i < len(v) && v[i].lo <= lo && hi <= v[i].hi {
		return false
	}
	j := i
	for ; j < len(v) && v[j].lo <= hi; j++ {
		lo, hi = min(lo, v[j].lo), max(hi, v[j].hi)
	}
	*s = slices.Replace(v, i, j, span{lo, hi})
	return true
}

// A fitter puts each item in turn at the lowest address that is free for its
// whole lifetime. It keeps a segment tree over the sections, so that it looks
// at a few merged address sets and not at every conflicting item.
type fitter struct {
	p      *problem
	leaves int
	// A lifetime splits into O(log n) whole nodes. own[n] has the addresses of
	// the items that n is such a node of, and below[n] the union of own over
	// n's subtree.
	own, below []spans
	taken      []spans // scratch
}

func newFitter(p *problem) *fitter {
	leaves := 1 << bits.Len(uint(len(p.load)-1))
	f := &fitter{p: p, leaves: leaves, own: make([]spans, 2*leaves), below: make([]spans, 2*leaves)}
	// Most sets stay tiny; one arena spares an allocation for each.
	arena := make(spans, 8*leaves)
	for n := range f.own {
		f.own[n], f.below[n] = arena[4*n:4*n:4*n+2], arena[4*n+2:4*n+2:4*n+4]
	}
	return f
}

// run places the items in the given order. It gives up if b runs out.
func (f *fitter) run(order []int32, b *allowance) (layout, bool) {
	for n := range f.own {
		f.own[n], f.below[n] = f.own[n][:0], f.below[n][:0]
	}
	l := layout{offsets: make([]int64, len(order))}
	var nodes []int
	for _, i := range order {
		it := f.p.items[i]
		nodes = nodes[:0]
		for lo, hi := int(it.start)+f.leaves, int(it.end)+f.leaves; lo < hi; lo, hi = lo/2, hi/2 {
			if lo&1 == 1 {
				nodes = append(nodes, lo)
				lo++
			}
			if hi&1 == 1 {
				hi--
				nodes = append(nodes, hi)
			}
		}
		at, steps := f.lowest(it, nodes)
		if !b.spend(steps) {
			return layout{}, false
		}
		l.offsets[i] = at
		l.height = max(l.height, at+it.size)
		for _, n := range nodes {
			f.own[n].add(at, at+it.size)
			for n > 0 && f.below[n].add(at, at+it.size) {
				n /= 2
			}
		}
	}
	return l, true
}

// lowest finds the first gap for it, whose lifetime splits into nodes.
func (f *fitter) lowest(it item, nodes []int) (at int64, steps int) {
	taken := f.taken[:0]
	for lo, hi := (int(it.start)+f.leaves)/2, (int(it.end)-1+f.leaves)/2; lo > 0; lo, hi = lo/2, hi/2 {
		if len(f.own[lo]) > 0 {
			taken = append(taken, f.own[lo])
		}
		if hi != lo && len(f.own[hi]) > 0 {
			taken = append(taken, f.own[hi])
		}
		steps += 4
	}
	for _, n := range nodes {
		if len(f.below[n]) > 0 {
			taken = append(taken, f.below[n])
		}
		steps += 16
	}
	f.taken = taken
	for moved := true; moved; {
		moved = false
		for k, s := range taken {
			n := 0
			for ; n < len(s) && s[n].lo < at+it.size; n++ {
				if s[n].hi > at {
					at, moved = s[n].hi, true
				}
			}
			taken[k] = s[n:]
			steps += 1 + n
		}
	}
	return at, steps
}
