package gpu

// An index orders free nodes by size, then address. It is a treap threaded
// through the nodes themselves, so no operation allocates.
type index struct {
	root   *node
	random uint32
}

func (n *node) before(o *node) bool { return n.size < o.size || n.size == o.size && n.at < o.at }

func (x *index) insert(n *node) {
	x.random = x.random*1664525 + 1013904223
	n.weight = x.random
	link := &x.root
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
	link := &x.root
	for t := *link; t != n; t = *link {
		if n.before(t) {
			link = &t.left
		} else {
			link = &t.right
		}
	}
	unlink(link)
}

// unlink replaces the node at link by the merger of its subtrees.
func unlink(link **node) {
	left, right := (*link).left, (*link).right
	for left != nil && right != nil {
		if left.weight >= right.weight {
			*link, link, left = left, &left.right, left.right
		} else {
			*link, link, right = right, &right.left, right.left
		}
	}
	if *link = left; left == nil {
		*link = right
	}
}

// takeBestFit removes and returns the first node of at least size bytes, or nil.
func (x *index) takeBestFit(size int64) *node {
	var best **node
	for link := &x.root; *link != nil; {
		if t := *link; t.size >= size {
			best, link = link, &t.left
		} else {
			link = &t.right
		}
	}
	if best == nil {
		return nil
	}
	n := *best
	unlink(best)
	return n
}

// largest appends the nodes under t to list, largest first, until it has k.
func largest(t *node, list []*node, k int) []*node {
	for ; t != nil && len(list) < k; t = t.left {
		if list = largest(t.right, list, k); len(list) < k {
			list = append(list, t)
		}
	}
	return list
}
