package gpu

import "math/bits"

// An index orders free nodes by size, then address. Each class of sizes has a
// treap threaded through the nodes themselves, so the trees stay shallow and no
// operation allocates.
type index struct {
	roots    [classes]*node
	occupied [classes / 64]uint64 // a bit for each root that is not nil
	random   uint32
}

const classes = 64 << 5

// class divides each power of two into 32. Sizes are at least blockAlignment.
func class(size int64) int {
	shift := bits.Len64(uint64(size)) - 6
	return shift<<5 | int(size>>shift)&31
}

func (n *node) before(o *node) bool { return n.size < o.size || n.size == o.size && n.at < o.at }

func (x *index) insert(n *node) {
	x.random = x.random*1664525 + 1013904223
	n.weight = x.random
	c := class(n.size)
	x.occupied[c/64] |= 1 << (c % 64)
	link := &x.roots[c]
	for t := *link; t != nil && t.weight >= n.weight; t = *link {
		if n.before(t) {
			link = &t.left
		} else {
			link = &t.right
		}
	}
	// n takes this place, and the subtree that was here is parted round it.
	t, left, right := *link, &n.left, &n.right
	*link = n
	for t != nil {
		if t.before(n) {
			*left, left, t = t, &t.right, t.right
		} else {
			*right, right, t = t, &t.left, t.left
		}
	}
	*left, *right = nil, nil
}

func (x *index) remove(n *node) {
	link := &x.roots[class(n.size)]
	for t := *link; t != n; t = *link {
		if n.before(t) {
			link = &t.left
		} else {
			link = &t.right
		}
	}
	x.unlink(link)
}

// unlink replaces the node at link by the merger of its subtrees.
func (x *index) unlink(link **node) {
	c, left, right := class((*link).size), (*link).left, (*link).right
	for left != nil && right != nil {
		if left.weight >= right.weight {
			*link, link, left = left, &left.right, left.right
		} else {
			*link, link, right = right, &right.left, right.left
		}
	}
	*link = left
	if left == nil {
		*link = right
	}
	if x.roots[c] == nil {
		x.occupied[c/64] &^= 1 << (c % 64)
	}
}

// takeBestFit removes and returns the first node of at least size bytes, or nil.
func (x *index) takeBestFit(size int64) *node {
	for c := class(size); c < classes; c++ {
		rest := x.occupied[c/64] >> (c % 64)
		if rest == 0 {
			c |= 63
			continue
		}
		c += bits.TrailingZeros64(rest)
		var best **node
		for link := &x.roots[c]; *link != nil; {
			if t := *link; t.size >= size {
				best, link = link, &t.left
			} else {
				link = &t.right
			}
		}
		if best != nil {
			n := *best
			x.unlink(best)
			return n
		}
	}
	return nil
}

// largest returns up to k nodes, largest first.
func (x *index) largest(k int) (list []*node) {
	for w := len(x.occupied) - 1; w >= 0; w-- {
		for rest := x.occupied[w]; rest != 0 && len(list) < k; {
			bit := bits.Len64(rest) - 1
			list, rest = descending(x.roots[w*64+bit], list, k), rest&^(1<<bit)
		}
	}
	return list
}

// descending appends the nodes under t to list, largest first, until it has k.
func descending(t *node, list []*node, k int) []*node {
	for ; t != nil && len(list) < k; t = t.left {
		list = descending(t.right, list, k)
		if len(list) < k {
			list = append(list, t)
		}
	}
	return list
}
