package reshard

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/digit"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Window says where a source lies in its target.
type Window struct {
	// Start is the source's first element, in the target's dims.
	Start []int64
	// SourceDims holds, for each target dim, the source dim that runs along it,
	// or -1 if the source is one element thick there.
	SourceDims []int
}

// Whole returns the window of a source that is the whole target.
func Whole(rank int) Window {
	w := Window{make([]int64, rank), make([]int, rank)}
	for i := range rank {
		w.SourceDims[i] = i
	}
	return w
}

// A Mover lists the point-to-point transfers that fill a window of one layout
// from another. A rank gets each element that it needs once (per term, from a
// partial source), and from itself if it can. It is not safe for concurrent use.
type Mover struct {
	from    *Senders
	to      *Receivers
	window  Window
	holders map[string][][]int // by combination of cells: per term, ascending positions
}

// Senders indexes a source layout by where each element is held.
type Senders struct {
	layout *distattr.Layout
	shape  []int64
	shards []distattr.Shard
	dims   []sourceDim
	// terms holds each position's term of a partial source.
	terms     []int
	termCount int
	reduce    string
}

// A sourceDim divides a dim at the edge of every rank's every range.
type sourceDim struct {
	edges []int64
	// cells holds, for the interval after each edge, an index into covers: the pieces that hold it.
	cells  []int
	covers [][]int
	// A piece is a distinct list of ranges. pieceOf is by position, and members its inverse.
	pieceOf []int
	members [][]int
	before  [][]int64 // per piece, the local offset of each range
}

// distinct numbers the distinct lists of ranges that shards have along a dim.
func distinct(shards []distattr.Shard, dim int) (pieceOf []int, members [][]int) {
	pieceOf = make([]int, len(shards))
	type ends struct{ first, last distattr.Range }
	alike := map[ends][]int{}
	for position, shard := range shards {
		var key ends
		ranges := shard.Dims[dim]
		if len(ranges) > 0 {
			key = ends{ranges[0], ranges[len(ranges)-1]}
		}
		i := slices.IndexFunc(alike[key], func(piece int) bool { return slices.Equal(shards[members[piece][0]].Dims[dim], ranges) })
		if i < 0 {
			i, alike[key], members = len(alike[key]), append(alike[key], len(members)), append(members, nil)
		}
		piece := alike[key][i]
		pieceOf[position], members[piece] = piece, append(members[piece], position)
	}
	return pieceOf, members
}

// NewSenders indexes a layout, in time proportional to its ranks.
func NewSenders(l *distattr.Layout) (*Senders, error) {
	m := l.Mesh()
	s := &Senders{layout: l, shape: l.Shape(), shards: l.Shards(), terms: make([]int, m.Size()), termCount: 1}
	for _, p := range (digit.Grid{Mesh: m}).Partials(l.Sharding().Partial) {
		if s.reduce != "" && s.reduce != p.Op.String() {
			return nil, errors.New("the source has unfinished reductions of different kinds")
		}
		s.reduce = p.Op.String()
		var size int
		for position := range s.terms {
			var coord int
			coords, _ := m.Coords(m.ID(position))
			coord, size = p.Coord(m, coords)
			s.terms[position] = s.terms[position]*size + coord
		}
		s.termCount *= size
	}
	for dim := range s.shape {
		s.dims = append(s.dims, s.indexDim(dim))
	}
	return s, nil
}

func (s *Senders) indexDim(dim int) sourceDim {
	var d sourceDim
	d.pieceOf, d.members = distinct(s.shards, dim)
	for _, members := range d.members {
		var before []int64
		var offset int64
		for _, r := range s.shards[members[0]].Dims[dim] {
			d.edges, before, offset = append(d.edges, r.Start, r.Stop), append(before, offset), offset+r.Len()
		}
		d.before = append(d.before, before)
	}
	slices.Sort(d.edges)
	d.edges = slices.Compact(d.edges)
	// Each piece in turn extends the cover of the intervals that it holds.
	d.cells, d.covers = make([]int, len(d.edges)), [][]int{nil}
	for piece, members := range d.members {
		extended := map[int]int{}
		for _, r := range s.shards[members[0]].Dims[dim] {
			for i, _ := slices.BinarySearch(d.edges, r.Start); d.edges[i] < r.Stop; i++ {
				old := d.cells[i]
				if extended[old] == 0 {
					extended[old], d.covers = len(d.covers), append(d.covers, append(slices.Clip(d.covers[old]), piece))
				}
				d.cells[i] = extended[old]
			}
		}
	}
	return d
}

// local returns where an index lies in the shard at a position that holds it.
func (s *Senders) local(position, dim int, index int64) int64 {
	ranges, d := s.shards[position].Dims[dim], &s.dims[dim]
	i := sort.Search(len(ranges), func(i int) bool { return ranges[i].Stop > index })
	return d.before[d.pieceOf[position]][i] + index - ranges[i].Start
}

// Receivers holds a target layout's shards.
type Receivers struct {
	layout *distattr.Layout
	shards []distattr.Shard
	// turn differs between replicas, and between neighbouring tiles, so that
	// those who want the same elements ask different holders.
	turn []int
}

// NewReceivers indexes a layout, in time proportional to its ranks.
func NewReceivers(l *distattr.Layout) (*Receivers, error) {
	if len((digit.Grid{Mesh: l.Mesh()}).Partials(l.Sharding().Partial)) > 0 {
		return nil, errors.New("transfers cannot make a partial target; use collectives")
	}
	r := &Receivers{layout: l, shards: l.Shards(), turn: make([]int, l.Mesh().Size())}
	tiles := make([]int, len(r.shards))
	for dim := range l.Shape() {
		pieceOf, members := distinct(r.shards, dim)
		for position, piece := range pieceOf {
			tiles[position] = tiles[position]*len(members) + piece
		}
	}
	order := make([]int, len(tiles))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return tiles[a] - tiles[b] })
	for turn, position := range order {
		r.turn[position] = turn
	}
	return r, nil
}

// NewMover joins a source to a window of a target, which it must fit.
func NewMover(from *Senders, to *Receivers, w Window) *Mover {
	return &Mover{from, to, w, map[string][][]int{}}
}

// A run is a stretch of a target dim that lies in one range of the receiver and one cell of the source.
type run struct {
	start, size, toOffset int64
	cell                  int
}

// runs lists the runs of a receiver along a target dim. If sender is a
// position, only those that it holds are listed.
func (m *Mover) runs(receiver, dim, sender int) []run {
	var runs []run
	var offset int64
	start, sourceDim := m.window.Start[dim], m.window.SourceDims[dim]
	for _, r := range m.to.shards[receiver].Dims[dim] {
		if sourceDim < 0 {
			if r.Start <= start && start < r.Stop {
				runs = append(runs, run{start, 1, offset + start - r.Start, 0})
			}
		} else {
			d := &m.from.dims[sourceDim]
			at, stop := max(r.Start-start, 0), min(r.Stop-start, m.from.shape[sourceDim])
			for i := sort.Search(len(d.edges), func(i int) bool { return d.edges[i] > at }) - 1; at < stop; i++ {
				end := min(stop, d.edges[i+1])
				if sender < 0 || slices.Contains(d.covers[d.cells[i]], d.pieceOf[sender]) {
					runs = append(runs, run{start + at, end - at, offset + start + at - r.Start, d.cells[i]})
				}
				at = end
			}
		}
		offset += r.Len()
	}
	return runs
}

// holdersOf returns, per term, the positions that hold a box.
func (m *Mover) holdersOf(box []run) [][]int {
	var key []byte
	for _, r := range box {
		key = append(key, byte(r.cell), byte(r.cell>>8), byte(r.cell>>16), byte(r.cell>>24))
	}
	if holders, ok := m.holders[string(key)]; ok {
		return holders
	}
	var positions []int
	narrowed := false
	for dim, r := range box {
		if sourceDim := m.window.SourceDims[dim]; sourceDim >= 0 {
			d := &m.from.dims[sourceDim]
			if cover := d.covers[r.cell]; !narrowed || len(cover) == 1 && len(d.members[cover[0]]) < len(positions) {
				positions, narrowed = nil, true
				for _, piece := range cover {
					positions = append(positions, d.members[piece]...)
				}
			}
		}
	}
	for position := 0; !narrowed && position < len(m.from.shards); position++ {
		positions = append(positions, position)
	}
	slices.Sort(positions)
	holders := make([][]int, m.from.termCount)
	for _, position := range positions {
		holds := true
		for dim, r := range box {
			if sourceDim := m.window.SourceDims[dim]; sourceDim >= 0 {
				d := &m.from.dims[sourceDim]
				holds = holds && slices.Contains(d.covers[r.cell], d.pieceOf[position])
			}
		}
		if term := m.from.terms[position]; holds {
			holders[term] = append(holders[term], position)
		}
	}
	m.holders[string(key)] = holders
	return holders
}

// ErrTooMany is wrapped when a list would pass its limit.
var ErrTooMany = errors.New("too many transfers")

// List returns the transfers that a process sends or receives, or all of them
// if rank is negative, in the order of the receivers' positions. It refuses to
// look at more than limit.
func (m *Mover) List(rank int, limit int64) ([]*distattrv1.Transfer, error) {
	self, sends := m.from.layout.Mesh().Position(rank)
	var list []*distattrv1.Transfer
	runs := make([][]run, len(m.window.Start))
	box := make([]run, len(runs))
	budget := limit
	for receiver, shard := range m.to.shards {
		sender := -1
		if rank >= 0 && shard.Rank != rank {
			if sender = self; !sends {
				continue
			}
		}
		count := int64(m.from.termCount)
		for dim := range runs {
			runs[dim] = m.runs(receiver, dim, sender)
			count = min(count*int64(len(runs[dim])), limit+1)
		}
		if budget -= count; budget < 0 {
			return nil, fmt.Errorf("%w: the limit is %d; ask for one rank at a time", ErrTooMany, limit)
		}
		own, isHolder := m.from.layout.Mesh().Position(shard.Rank)
		for i := range int(count) / m.from.termCount {
			for dim := len(runs) - 1; dim >= 0; dim-- {
				box[dim], i = runs[dim][i%len(runs[dim])], i/len(runs[dim])
			}
			for _, holders := range m.holdersOf(box) {
				from := holders[m.to.turn[receiver]%len(holders)]
				if _, has := slices.BinarySearch(holders, own); has && isHolder {
					from = own
				}
				if sender < 0 || from == sender {
					list = append(list, m.transfer(from, shard.Rank, box))
				}
			}
		}
	}
	return list, nil
}

func (m *Mover) transfer(from, to int, box []run) *distattrv1.Transfer {
	n, k := len(box), len(m.from.shape)
	numbers := make([]int64, 3*n+2*k)
	t := &distattrv1.Transfer{FromRank: int32(m.from.shards[from].Rank), ToRank: int32(to), Reduce: m.from.reduce,
		Start: numbers[:n:n], Shape: numbers[n : 2*n : 2*n], ToOffset: numbers[2*n : 3*n : 3*n],
		FromOffset: numbers[3*n : 3*n+k : 3*n+k], FromShape: numbers[3*n+k:]}
	for dim, r := range box {
		t.Start[dim], t.Shape[dim], t.ToOffset[dim] = r.start, r.size, r.toOffset
		if sourceDim := m.window.SourceDims[dim]; sourceDim >= 0 {
			t.FromOffset[sourceDim], t.FromShape[sourceDim] = m.from.local(from, sourceDim, r.start-m.window.Start[dim]), r.size
		}
	}
	return t
}

// Missing calls visit with the elements that each receiver gets from other processes.
func (m *Mover) Missing(visit func(rank int, elements int64)) {
	for _, shard := range m.to.shards {
		own, isHolder := m.from.layout.Mesh().Position(shard.Rank)
		needed, held := int64(m.from.termCount), int64(0)
		if isHolder {
			held = 1
		}
		for dim, ranges := range shard.Dims {
			start, sourceDim := m.window.Start[dim], m.window.SourceDims[dim]
			all := []distattr.Range{{Stop: 1}}
			mine := all
			if sourceDim >= 0 {
				if all[0].Stop = m.from.shape[sourceDim]; isHolder {
					mine = m.from.shards[own].Dims[sourceDim]
				}
			}
			needed, held = needed*overlap(ranges, all, start), held*overlap(ranges, mine, start)
		}
		visit(shard.Rank, needed-held)
	}
}

// overlap counts the indexes in both a and b, with b moved up by shift.
func overlap(a, b []distattr.Range, shift int64) (n int64) {
	for len(a) > 0 && len(b) > 0 {
		n += max(0, min(a[0].Stop, b[0].Stop+shift)-max(a[0].Start, b[0].Start+shift))
		if a[0].Stop < b[0].Stop+shift {
			a = a[1:]
		} else {
			b = b[1:]
		}
	}
	return n
}
