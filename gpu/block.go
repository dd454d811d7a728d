package gpu

// A Block is an allocation from a [Pool]. It is a handle and not an address,
// because compaction may move the memory. Copies of a Block are the same block,
// and the zero Block is none.
type Block struct {
	pool   *Pool
	node   *node
	serial uint64 // tells this use of node from later ones
	size   int64
}

// Size is the size that was asked for.
func (b Block) Size() int64 { return b.size }

// with runs f on the node of a live block, with the pool locked.
func (b Block) with(f func(*node) error) (Ptr, error) {
	if b.pool == nil {
		return 0, invalid("the zero Block has no memory")
	}
	b.pool.mu.Lock()
	defer b.pool.mu.Unlock()
	if err := b.pool.check(b); err != nil {
		return 0, err
	}
	if err := f(b.node); err != nil {
		return 0, err
	}
	return b.node.at, nil
}

// Addr returns the block's address, which is good until the next compaction.
// Use Pin if another goroutine may compact.
func (b Block) Addr() (Ptr, error) { return b.with(func(*node) error { return nil }) }

// Pin returns the block's address and keeps it there until a matching Unpin. It
// is enough to pin while queueing work, since compaction waits for that.
func (b Block) Pin() (Ptr, error) {
	return b.with(func(n *node) error {
		n.pins++
		return nil
	})
}

// Unpin undoes one Pin.
func (b Block) Unpin() error {
	_, err := b.with(func(n *node) error {
		if n.pins == 0 {
			return invalid("the block at %#x is not pinned", n.at)
		}
		n.pins--
		return nil
	})
	return err
}

func (b Block) hold() (Ptr, func() error, error) {
	at, err := b.with(func(n *node) error {
		n.holds++
		return nil
	})
	return at, b.letGo, err
}

// letGo works on a closed pool too, so that holders can be closed in any order.
func (b Block) letGo() error {
	b.pool.mu.Lock()
	defer b.pool.mu.Unlock()
	b.node.holds--
	return nil
}

// Export offers the block to another process, and keeps it in place until the
// share is closed. The importer can also reach other blocks that lie in the same
// physical allocations; where that matters, use a [Region].
func (b Block) Export() (s *Share, err error) {
	_, err = b.with(func(n *node) error {
		var pages []*page
		for _, r := range n.arena.pages.Overlapping(uint64(n.at), b.size) {
			pages = append(pages, r.Value)
		}
		s, err = b.pool.m.export(pages)
		if err != nil {
			return err
		}
		n.holds++
		s.Offset, s.Size, s.release = int64(n.at-pages[0].at), b.size, b.letGo
		return nil
	})
	return s, err
}
