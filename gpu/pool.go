package gpu

import (
	"errors"
	"fmt"
	"slices"
	"sync"
)

// PoolOptions configure a pool. With the zero value it has one address range and
// compacts only when [Pool.Compact] is called.
type PoolOptions struct {
	// Requests of up to SmallSize bytes get an address range of their own, so
	// that they do not break up the large blocks. 1 MiB is a good value.
	SmallSize int64
	// Compact lets [Pool.AllocBatch] compact. The remaining options say when;
	// see [Rule].
	Compact                               bool
	ReservedThreshold, AllocatedThreshold int64
	DryRun, PreferGrowth                  bool
}

// A Pool serves blocks by best fit from memory that it caches. It grows when
// nothing fits, and shrinks only by [Pool.Trim].
//
// It knows nothing of streams: free a block only when the work on it has
// finished, or when its next user will be ordered after that work.
type Pool struct {
	m    *Manager
	opts PoolOptions

	mu           sync.Mutex
	err          error // why the pool can no longer be used
	small, large arena
	serial       uint64
	stats        PoolStats
	// loose pages belong to no arena but could not be freed. They stay
	// counted, and the next growth, Trim or Close tries again.
	loose []*page
}

// PoolStats are in bytes.
type PoolStats struct {
	// Reserved is the device memory that the pool serves from, and Allocated
	// the part of it in blocks.
	Reserved, PeakReserved, Allocated int64
	LargestFree                       int64
}

// NewPool returns an empty pool.
func (m *Manager) NewPool(opts PoolOptions) (*Pool, error) {
	if min(opts.SmallSize, opts.ReservedThreshold, opts.AllocatedThreshold) < 0 {
		return nil, invalid("pool options %+v: sizes must not be negative", opts)
	}
	p := &Pool{m: m, opts: opts}
	if err := m.own(p); err != nil {
		return nil, err
	}
	return p, nil
}

// Stats reports on the pool.
func (p *Pool) Stats() PoolStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := p.stats
	for _, a := range p.arenas() {
		for _, n := range a.free.largest(1) {
			s.LargestFree = max(s.LargestFree, n.size)
		}
	}
	return s
}

func (p *Pool) arenas() [2]*arena { return [2]*arena{&p.small, &p.large} }

// Alloc returns a block with unspecified contents, aligned to 256 bytes. If a
// cached block fits, it makes no driver call. After [ErrOutOfMemory], Compact
// and Trim may make room.
func (p *Pool) Alloc(size int64) (Block, error) {
	if size < 1 || size > maxSize {
		return Block{}, checkSize("block", size, 1)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil {
		return Block{}, p.err
	}
	b, _, err := p.alloc(size)
	return b, err
}

// alloc also returns the pages that it added.
func (p *Pool) alloc(size int64) (_ Block, added []*page, err error) {
	a, rounded := &p.large, roundUp(size, blockAlignment)
	if size <= p.opts.SmallSize {
		a = &p.small
	}
	n := a.take(rounded)
	if n == nil {
		added, err = p.grow(a, rounded)
		if err != nil {
			return Block{}, nil, err
		}
		n = a.take(rounded)
	}
	p.serial++
	n.serial = p.serial
	p.stats.Allocated += n.size
	return Block{pool: p, node: n, serial: n.serial, size: size}, added, nil
}

// grow adds memory to a so that size bytes fit.
func (p *Pool) grow(a *arena, size int64) (added []*page, err error) {
	m := p.m
	if size > m.info.Memory {
		_, err := m.charge(size)
		return nil, err
	}
	// A loose page may still be mapped where the new ones will go.
	p.loose, err = freePages(m.dev, p.loose)
	if err != nil {
		return nil, err
	}
	if a.size == 0 {
		// Twice the device, so that holes left by Trim do not use the range up.
		span := roundUp(2*m.info.Memory, m.info.Granularity)
		at, err := m.dev.Reserve(span)
		if err != nil {
			return nil, err
		}
		a.init(at, span)
	}
	fills, cost := a.cheapestGrowth(size, m.info.Granularity)
	if fills == nil {
		return nil, fmt.Errorf("%w: the pool's %d bytes of addresses have no gap of %d", ErrOutOfMemory, a.size, size)
	}
	charge, err := m.charge(cost)
	if err != nil {
		return nil, err
	}
	defer charge.Release() // whatever the pages did not take
	for _, f := range fills {
		pages, err := m.back(f.hole.at, f.size, poolPageSize, charge)
		added = append(added, pages...)
		if err != nil {
			var undo error
			p.loose, undo = freePages(m.dev, added)
			return nil, errors.Join(err, undo)
		}
	}
	for _, f := range fills {
		a.filled(f)
	}
	for _, pg := range added {
		a.pages.Add(uint64(pg.at), pg.size, pg)
	}
	p.stats.Reserved += cost
	p.stats.PeakReserved = max(p.stats.PeakReserved, p.stats.Reserved)
	return added, nil
}

// Free gives a block back to the pool. One that is pinned, shared or backing a
// scope is refused.
func (p *Pool) Free(b Block) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.check(b); err != nil {
		return err
	}
	if n := b.node; n.pins > 0 || n.holds > 0 {
		return invalid("the block at %#x is still pinned, shared or backing a scope", n.at)
	}
	p.release(b.node)
	return nil
}

func (p *Pool) release(n *node) {
	p.stats.Allocated -= n.size
	n.arena.release(n)
}

func (p *Pool) check(b Block) error {
	switch {
	case b.pool != p:
		return invalid("the block is not from this pool")
	case p.err != nil:
		return p.err
	case b.node.serial != b.serial:
		return invalid("the block of %d bytes has already been freed", b.size)
	}
	return nil
}

// AllocBatch allocates an op's outputs, all or none. It first compacts if
// [Pool.Check] says so, and holds the pool from the check to the last block.
// A size of 0 or less, which stands for an empty or unknown tensor, gets the zero
// Block. A compaction that finished is kept even if the batch then fails.
func (p *Pool) AllocBatch(sizes []int64) ([]Block, Decision, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	d, moves, err := p.decide(sizes)
	if err == nil && d.Compact {
		_, err = p.compact(moves)
	}
	if err != nil {
		return nil, d, err
	}
	blocks, peak := make([]Block, len(sizes)), p.stats.PeakReserved
	added := map[*page]bool{}
	for i, size := range sizes {
		if size <= 0 {
			continue
		}
		b, pages, err := p.alloc(size)
		if err != nil {
			for _, b := range blocks[:i] {
				if b.node != nil {
					p.release(b.node)
				}
			}
			_, undo := p.trim(func(pg *page) bool { return added[pg] })
			p.stats.PeakReserved = peak
			return nil, d, errors.Join(err, undo)
		}
		blocks[i] = b
		for _, pg := range pages {
			added[pg] = true
		}
	}
	return blocks, d, nil
}

// Trim unmaps every physical allocation, at most 32 MiB each, that has no block
// in it, and returns how many bytes left the pool. Nothing is copied or moved.
func (p *Pool) Trim() (int64, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil {
		return 0, p.err
	}
	return p.trim(func(*page) bool { return true })
}

func (p *Pool) trim(want func(*page) bool) (freed int64, err error) {
	p.loose, err = freePages(p.m.dev, p.loose)
	if err != nil {
		return 0, err
	}
	for _, a := range p.arenas() {
		from := a.first
		for _, r := range slices.Clone(a.pages) {
			pg := r.Value
			var holder *node
			holder, from = freeNodeOf(pg, from)
			if holder == nil || !want(pg) {
				continue
			}
			err := pg.free(p.m.dev)
			if !pg.mapped {
				from = a.emptied(pg, holder)
				p.stats.Reserved -= pg.size
				freed += pg.size
				if pg.held {
					p.loose = append(p.loose, pg)
				}
			}
			if err != nil {
				return freed, err
			}
		}
	}
	return freed, nil
}

// Close frees the pool's memory, and with it every block, pinned or not. Closing
// again does nothing.
func (p *Pool) Close() error { return p.destroy() }

func (p *Pool) destroy() (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.err = invalid("the pool is closed")
	p.stats.Reserved, p.stats.Allocated = 0, 0
	for _, a := range p.arenas() {
		for _, r := range a.pages {
			p.loose = append(p.loose, r.Value)
		}
		*a = arena{at: a.at, size: a.size}
	}
	p.loose, err = freePages(p.m.dev, p.loose)
	if err != nil {
		return err
	}
	for _, a := range p.arenas() {
		if a.size > 0 {
			if err := p.m.dev.Unreserve(a.at, a.size); err != nil {
				return err
			}
			a.size = 0
		}
	}
	p.m.disown(p)
	return nil
}
