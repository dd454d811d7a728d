package gpu

import (
	"errors"
	"fmt"
	"slices"
)

// A block that overlaps its destination is copied in pieces as long as the
// distance it moves. If that makes more than stormCopies pieces, each under
// stormPiece, the gap is not worth closing: it is under 1/16 of the block.
const (
	stormCopies = 16
	stormPiece  = 2 << 20
)

// Compaction is what [Pool.Compact] did.
type Compaction struct {
	// Blocks were moved, holding Bytes, by Copies device copies.
	Blocks, Copies int
	Bytes          int64
}

// A move slides a block down.
type move struct {
	n  *node
	to Ptr
}

// An extent is a free stretch, as a simulation sees it.
type extent struct {
	at   Ptr
	size int64
}

// plan returns the moves that slide every movable block as low as it goes, and the free extents
// they would leave. No block moves across a hole or a pinned block.
func (a *arena) plan() (moves []move, free []extent) {
	next := a.at
	for n := a.first; n != nil; n = n.next {
		if n.state == stateFree {
			continue
		}
		gap := int64(n.at - next)
		storm := gap < stormPiece && n.size > stormCopies*gap
		if n.state == stateUsed && n.pins == 0 && n.holds == 0 && !storm {
			moves = append(moves, move{n, next})
			next = next.Add(n.size)
			continue
		}
		if gap > 0 {
			free = append(free, extent{next, gap})
		}
		next = n.end()
	}
	if end := a.at.Add(a.size); next < end {
		free = append(free, extent{next, int64(end - next)})
	}
	return moves, free
}

// Compact slides blocks down so that the free space comes together, keeping
// their contents. It waits for the device before and after, unless there is
// nothing to move. Pinned, shared and scope-backing blocks stay put.
//
// If a copy fails, those before it are undone. If that fails too, the pool
// answers [ErrBroken] from then on.
func (p *Pool) Compact() (Compaction, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil {
		return Compaction{}, p.err
	}
	small, _ := p.small.plan()
	large, _ := p.large.plan()
	return p.compact(append(small, large...))
}

func (p *Pool) compact(moves []move) (Compaction, error) {
	if len(moves) == 0 {
		return Compaction{}, nil
	}
	if err := p.m.dev.Synchronize(); err != nil {
		return Compaction{}, err
	}
	type piece struct {
		to, from Ptr
		size     int64
	}
	var queued []piece
	stream, result := p.m.stream, Compaction{Blocks: len(moves)}
	copyAll := func() error {
		for _, mv := range moves {
			distance := int64(mv.n.at - mv.to)
			for done := int64(0); done < mv.n.size; done += distance {
				c := piece{mv.to.Add(done), mv.n.at.Add(done), min(distance, mv.n.size-done)}
				if err := stream.Copy(c.to, c.from, c.size); err != nil {
					return err
				}
				queued = append(queued, c)
			}
			result.Bytes += mv.n.size
		}
		return stream.Synchronize()
	}
	// Each copy overwrote only free space or what earlier copies had saved, so
	// running them backwards restores every block.
	undoAll := func() error {
		for _, c := range slices.Backward(queued) {
			if err := stream.Copy(c.from, c.to, c.size); err != nil {
				return err
			}
		}
		return stream.Synchronize()
	}
	if err := copyAll(); err != nil {
		if undo := undoAll(); undo != nil && len(queued) > 0 {
			p.err = fmt.Errorf("%w: a compaction could not be undone: %w", ErrBroken, errors.Join(err, undo))
			return Compaction{}, p.err
		}
		return Compaction{}, err
	}
	for _, mv := range moves {
		mv.n.arena.slide(mv.n)
	}
	result.Copies = len(queued)
	return result, nil
}

// slide makes n change places with the free node below it.
func (a *arena) slide(n *node) {
	gap := n.prev
	a.free.remove(gap)
	n.at, gap.at = gap.at, gap.at.Add(n.size)
	n.prev, gap.next = gap.prev, n.next
	n.next, gap.prev = gap, n
	if n.prev == nil {
		a.first = n
	} else {
		n.prev.next = n
	}
	if gap.next != nil {
		gap.next.prev = gap
	}
	a.release(gap)
}
