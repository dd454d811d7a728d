package reshard

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// ErrTooMany is wrapped when a list would pass its limit.
var ErrTooMany = errors.New("too many transfers")

// A Mover lists the point-to-point transfers that fill a window of one layout
// from another. A rank gets each element that it needs once (per term, from a
// partial source), and from itself if it can. It lasts as long as its meter.
type Mover struct {
	work   *budget.Meter
	from   *Senders
	to     *Receivers
	window Window
	// fixed lists the source dims that run along no target dim.
	fixed []int
	// runs holds the runs of each piece of each target dim, and wanted how many
	// of a dim's pieces have a run in each cell.
	runs    [][][]run
	wanted  []map[int]int
	holders map[string][][]int // by combination of cells: per term, ascending positions
}

// NewMover joins a source to a window of a target, which it must fit.
func NewMover(work *budget.Meter, from *Senders, to *Receivers, w Window) *Mover {
	return &Mover{work: work, from: from, to: to, window: w, fixed: w.fixedDims(), holders: map[string][][]int{}}
}

// A run is a stretch of a target dim that lies in one range of the receiver and one cell of the source.
type run struct {
	start, size, toOffset int64
	sourceStart           int64
	// turn counts the earlier pieces of the target dim that want some of the cell.
	cell, turn int
}

// index cuts every piece of the target into runs.
func (m *Mover) index() error {
	for _, d := range m.window.Dims {
		if d.strided() && d.Size > maxIndexed {
			return fmt.Errorf("%w: more than the limit of %d rows are interleaved", ErrTooMany, maxIndexed)
		}
	}
	m.runs, m.wanted = make([][][]run, len(m.to.dims)), make([]map[int]int, len(m.to.dims))
	total := 0
	for dim, p := range m.to.dims {
		wanted, last := map[int]int{}, map[int]int{}
		for piece, ranges := range p.ranges {
			m.work.Hold(budget.Ranks, 32)
			runs := m.cut(ranges, dim)
			for i, r := range runs {
				if last[r.cell] != piece+1 {
					last[r.cell] = piece + 1
					wanted[r.cell]++
				}
				runs[i].turn = wanted[r.cell] - 1
			}
			total += len(runs)
			if total > maxIndexed {
				return fmt.Errorf("%w: the two layouts cut each other into more than the limit of %d ranges",
					ErrTooMany, maxIndexed)
			}
			m.runs[dim] = append(m.runs[dim], runs)
		}
		m.wanted[dim] = wanted
	}
	return nil
}

func (m *Mover) cut(ranges []distattr.Range, dim int) []run {
	var runs []run
	var offset int64
	w := m.window.Dims[dim]
	for _, r := range ranges {
		m.work.Spend(budget.Ranks, 50)
		inside := steps(r, w.Start, w.Step, w.Size)
		for i := inside.Start; i < inside.Stop; {
			next := run{start: w.Start + i*w.Step, size: 1}
			next.toOffset = offset + next.start - r.Start
			if w.Source >= 0 {
				d := &m.from.dims[w.Source]
				next.sourceStart = m.window.SourceStart[w.Source] + i*w.SourceStep
				edge := sort.Search(len(d.edges), func(k int) bool { return d.edges[k] > next.sourceStart })
				next.cell = d.cells[edge-1]
				if !w.strided() {
					next.size = min(inside.Stop-i, d.edges[edge]-next.sourceStart)
				}
			}
			m.work.Hold(budget.Transfers, 100)
			m.work.Spend(budget.Transfers, 100)
			runs = append(runs, next)
			i += next.size
		}
		offset += r.Len()
	}
	return runs
}

// local returns where a run of a target dim starts in the source's shard at a position, if that holds it.
func (m *Mover) local(position, dim int, r run) (offset int64, held bool) {
	if sourceDim := m.window.Dims[dim].Source; sourceDim >= 0 {
		return m.from.dims[sourceDim].local(position, r.sourceStart)
	}
	return 0, true
}

// holdsFixed reports whether a position holds the window's index along every fixed dim.
func (m *Mover) holdsFixed(position int) bool {
	for _, dim := range m.fixed {
		if _, held := m.from.dims[dim].local(position, m.window.SourceStart[dim]); !held {
			return false
		}
	}
	return true
}

// candidates returns the positions that hold a box along the dim where they are fewest.
func (m *Mover) candidates(box []run) []int {
	var best *sourceDim
	var cell int
	for dim, r := range box {
		if sourceDim := m.window.Dims[dim].Source; sourceDim >= 0 {
			if d := &m.from.dims[sourceDim]; best == nil || d.covers[r.cell].positions < best.covers[cell].positions {
				best, cell = d, r.cell
			}
		}
	}
	var positions []int
	for position := 0; best == nil && position < len(m.from.shards); position++ {
		positions = append(positions, position)
	}
	for ; cell != 0; cell = best.covers[cell].rest {
		positions = append(positions, best.members[best.covers[cell].piece]...)
	}
	slices.Sort(positions)
	return positions
}

// holdersOf returns, per term, the positions that hold a box.
func (m *Mover) holdersOf(box []run) [][]int {
	key := make([]byte, 0, 32)
	for _, r := range box {
		key = binary.AppendUvarint(key, uint64(r.cell))
	}
	if holders, ok := m.holders[string(key)]; ok {
		return holders
	}
	candidates := m.candidates(box)
	m.work.Hold(budget.Transfers, 100+len(key)+24*m.from.termCount)
	holders := make([][]int, m.from.termCount)
	for _, position := range candidates {
		m.work.Spend(budget.Transfers, 60+20*len(m.from.dims))
		holds := m.holdsFixed(position)
		for dim := 0; holds && dim < len(box); dim++ {
			_, holds = m.local(position, dim, box[dim])
		}
		if term := m.from.terms[position]; holds {
			m.work.Hold(budget.Transfers, 12)
			holders[term] = append(holders[term], position)
		}
	}
	m.holders[string(key)] = holders
	return holders
}

// turn gives consecutive numbers to the receivers that want part of one source
// shard, so that they ask its replicas in rotation. Each shard starts elsewhere.
func (m *Mover) turn(receiver int, box []run) uint {
	var turn uint
	for _, r := range box {
		turn += uint(r.cell)
	}
	for dim, r := range box {
		turn = turn*uint(m.wanted[dim][r.cell]) + uint(r.turn)
	}
	return turn*uint(m.to.replicas) + uint(m.to.replica[receiver])
}

// List returns the transfers that a process sends or receives, or all of them
// if rank is negative, in the order of the receivers' positions. It refuses to
// look at more than limit.
func (m *Mover) List(rank int, limit int64) ([]*distattrv1.Transfer, error) {
	return m.list(rank, limit, true)
}

// Received is List without what the process sends to others.
func (m *Mover) Received(rank int, limit int64) ([]*distattrv1.Transfer, error) {
	if _, receives := m.to.layout.Mesh().Position(rank); rank >= 0 && !receives {
		return nil, nil
	}
	return m.list(rank, limit, false)
}

func (m *Mover) list(rank int, limit int64, withSends bool) ([]*distattrv1.Transfer, error) {
	if err := m.index(); err != nil {
		return nil, err
	}
	self, sends := m.from.layout.Mesh().Position(rank)
	var list []*distattrv1.Transfer
	runs, box := make([][]run, len(m.runs)), make([]run, len(m.runs))
	offered := make([]map[int][]run, len(m.runs)) // by dim and piece: the runs that self holds
	left := limit
	for receiver, shard := range m.to.shards {
		m.work.Spend(budget.Ranks, 10+20*len(runs))
		onlySelf := rank >= 0 && shard.Rank != rank
		if onlySelf && (!sends || !withSends) {
			continue
		}
		boxes := int64(1)
		for dim := range runs {
			piece := m.to.dims[dim].pieceOf[receiver]
			runs[dim] = m.runs[dim][piece]
			if onlySelf {
				runs[dim] = m.offered(&offered[dim], self, dim, piece)
			}
			boxes = min(boxes*int64(len(runs[dim])), limit+1)
		}
		cost := boxes
		if !onlySelf {
			cost *= int64(m.from.termCount)
		}
		left -= cost
		if left < 0 {
			return nil, fmt.Errorf("%w: the limit is %d; ask for one rank at a time", ErrTooMany, limit)
		}
		own, isHolder := m.from.layout.Mesh().Position(shard.Rank)
		for i := range int(boxes) {
			for dim := len(runs) - 1; dim >= 0; dim-- {
				box[dim], i = runs[dim][i%len(runs[dim])], i/len(runs[dim])
			}
			m.work.Spend(budget.Transfers, 100+50*len(box))
			terms, turn := m.holdersOf(box), m.turn(receiver, box)
			if onlySelf {
				terms = terms[m.from.terms[self]:][:1]
			}
			for _, holders := range terms {
				from := holders[turn%uint(len(holders))]
				if _, has := slices.BinarySearch(holders, own); has && isHolder {
					from = own
				}
				if !onlySelf || from == self {
					list = append(list, m.transfer(from, shard.Rank, box))
				}
			}
		}
	}
	return list, nil
}

// offered returns the runs of a target piece that a sender holds, through a cache.
func (m *Mover) offered(cache *map[int][]run, sender, dim, piece int) []run {
	runs, ok := (*cache)[piece]
	if ok {
		return runs
	}
	for _, r := range m.runs[dim][piece] {
		m.work.Spend(budget.Transfers, 100)
		if _, held := m.local(sender, dim, r); held {
			runs = append(runs, r)
		}
	}
	if *cache == nil {
		*cache = map[int][]run{}
	}
	(*cache)[piece] = runs
	return runs
}

func (m *Mover) transfer(from, to int, box []run) *distattrv1.Transfer {
	n, k := len(box), len(m.from.shape)
	m.work.Hold(budget.Transfers, 220+8*(3*n+2*k))
	numbers := make([]int64, 3*n+2*k)
	t := &distattrv1.Transfer{FromRank: int32(m.from.shards[from].Rank), ToRank: int32(to), Reduce: m.from.reduce,
		Start: numbers[:n:n], Shape: numbers[n : 2*n : 2*n], ToOffset: numbers[2*n : 3*n : 3*n],
		FromOffset: numbers[3*n : 3*n+k : 3*n+k], FromShape: numbers[3*n+k:]}
	for dim, r := range box {
		t.Start[dim], t.Shape[dim], t.ToOffset[dim] = r.start, r.size, r.toOffset
		if sourceDim := m.window.Dims[dim].Source; sourceDim >= 0 {
			t.FromOffset[sourceDim], _ = m.local(from, dim, r)
			t.FromShape[sourceDim] = r.size
		}
	}
	for _, dim := range m.fixed {
		t.FromOffset[dim], _ = m.from.dims[dim].local(from, m.window.SourceStart[dim])
		t.FromShape[dim] = 1
	}
	return t
}

// Missing calls visit with the elements that each receiver gets from other processes.
func (m *Mover) Missing(visit func(rank int, elements int64)) {
	for _, shard := range m.to.shards {
		own, isHolder := m.from.layout.Mesh().Position(shard.Rank)
		m.work.Spend(budget.Ranks, 100)
		needed, held := int64(1), int64(0)
		if isHolder && m.holdsFixed(own) {
			held = 1
		}
		for dim, ranges := range shard.Dims {
			w := m.window.Dims[dim]
			all := []distattr.Range{{Stop: w.Size}}
			wanted, mine := allSteps(ranges, w.Start, w.Step, w.Size), all
			if w.Source >= 0 && isHolder {
				mine = allSteps(m.from.shards[own].Dims[w.Source], m.window.SourceStart[w.Source], w.SourceStep, w.Size)
			}
			m.work.Spend(budget.Ranks, 50+30*(len(wanted)+len(mine)))
			needed *= overlap(wanted, all)
			held *= overlap(wanted, mine)
		}
		// The count saturates where a tensor's size does, so that its bytes cannot overflow.
		terms := int64(m.from.termCount)
		if needed > distattr.MaxElements/terms {
			needed, terms = distattr.MaxElements, 1
		}
		visit(shard.Rank, needed*terms-held)
	}
}

// overlap counts the indexes in both a and b.
func overlap(a, b []distattr.Range) (n int64) {
	for len(a) > 0 && len(b) > 0 {
		n += max(0, min(a[0].Stop, b[0].Stop)-max(a[0].Start, b[0].Start))
		if a[0].Stop < b[0].Stop {
			a = a[1:]
		} else {
			b = b[1:]
		}
	}
	return n
}
