package reshard

import (
	"errors"
	"fmt"
	"slices"
	"sort"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/metered"
)

// maxIndexed bounds the ranges of all of a layout's shards together.
const maxIndexed = 1 << 24

// pieces numbers the distinct lists of ranges that a layout's shards have along one dim.
type pieces struct {
	// pieceOf is by position in the mesh, and members is its inverse.
	pieceOf []int
	members [][]int
	ranges  [][]distattr.Range
}

func newPieces(work *budget.Meter, shards []distattr.Shard, dim int) pieces {
	work.Hold(budget.Ranks, 24*len(shards))
	p := pieces{pieceOf: make([]int, len(shards))}
	type ends struct{ first, last distattr.Range }
	alike := map[ends][]int{}
	for position, shard := range shards {
		var key ends
		ranges := shard.Dims[dim]
		if len(ranges) > 0 {
			key = ends{ranges[0], ranges[len(ranges)-1]}
		}
		work.Spend(budget.Ranks, 60+(10+2*len(ranges))*len(alike[key]))
		i := slices.IndexFunc(alike[key], func(piece int) bool { return slices.Equal(p.ranges[piece], ranges) })
		if i < 0 {
			work.Hold(budget.Ranks, 200)
			i, alike[key] = len(alike[key]), append(alike[key], len(p.members))
			p.members, p.ranges = append(p.members, nil), append(p.ranges, ranges)
		}
		piece := alike[key][i]
		p.pieceOf[position], p.members[piece] = piece, append(p.members[piece], position)
	}
	return p
}

func shardsOf(work *budget.Meter, l *distattr.Layout) ([]distattr.Shard, error) {
	if l.RangeBound() > maxIndexed/int64(l.Mesh().Size()) {
		return nil, fmt.Errorf("%w: the shards of %s have more than the limit of %d ranges", ErrTooMany, l, maxIndexed)
	}
	return metered.Shards(work, l), nil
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
	pieces
	edges []int64
	// cells holds, for the interval after each edge, an index into covers.
	cells  []int
	covers []cover
	before [][]int64 // per piece, the local offset of each range
}

// A cover is a set of pieces: one, and those of an earlier cover. Cover 0 is empty.
type cover struct {
	piece, rest int
	// positions counts the members of all its pieces.
	positions int
}

// NewSenders indexes a layout, in time proportional to its ranks.
func NewSenders(work *budget.Meter, l *distattr.Layout) (*Senders, error) {
	shards, err := shardsOf(work, l)
	if err != nil {
		return nil, err
	}
	m := l.Mesh()
	work.Hold(budget.Ranks, 8*m.Size())
	s := &Senders{layout: l, shape: l.Shape(), shards: shards, terms: make([]int, m.Size()), termCount: 1}
	for _, p := range (digit.Grid{Mesh: m}).Partials(l.Sharding().Partial) {
		if s.reduce != "" && s.reduce != p.Op.String() {
			return nil, errors.New("the source has unfinished reductions of different kinds")
		}
		s.reduce = p.Op.String()
		var size int
		for position := range s.terms {
			work.Spend(budget.Ranks, 50+30*m.NumAxes())
			var coord int
			coords, _ := m.Coords(m.ID(position))
			coord, size = p.Coord(m, coords)
			s.terms[position] = s.terms[position]*size + coord
		}
		s.termCount *= size
	}
	for dim := range s.shape {
		s.dims = append(s.dims, newSourceDim(work, newPieces(work, shards, dim)))
	}
	return s, nil
}

func newSourceDim(work *budget.Meter, p pieces) sourceDim {
	d := sourceDim{pieces: p}
	for _, ranges := range p.ranges {
		work.Hold(budget.Ranks, 100+80*len(ranges))
		work.Spend(budget.Ranks, 400*len(ranges))
		var before []int64
		var offset int64
		for _, r := range ranges {
			d.edges, before, offset = append(d.edges, r.Start, r.Stop), append(before, offset), offset+r.Len()
		}
		d.before = append(d.before, before)
	}
	slices.Sort(d.edges)
	d.edges = slices.Compact(d.edges)
	// Each piece in turn extends the cover of the intervals that it holds.
	d.cells, d.covers = make([]int, len(d.edges)), []cover{{}}
	extended := map[int]int{}
	for piece, ranges := range p.ranges {
		clear(extended)
		for _, r := range ranges {
			for i, _ := slices.BinarySearch(d.edges, r.Start); d.edges[i] < r.Stop; i++ {
				work.Spend(budget.Ranks, 20)
				old := d.cells[i]
				if extended[old] == 0 {
					work.Hold(budget.Ranks, 64)
					extended[old] = len(d.covers)
					d.covers = append(d.covers, cover{piece, old, d.covers[old].positions + len(p.members[piece])})
				}
				d.cells[i] = extended[old]
			}
		}
	}
	return d
}

// local returns where an index lies in the shard at a position, if it does.
func (d *sourceDim) local(position int, index int64) (offset int64, held bool) {
	piece := d.pieceOf[position]
	ranges := d.ranges[piece]
	i := sort.Search(len(ranges), func(i int) bool { return ranges[i].Stop > index })
	if i == len(ranges) || ranges[i].Start > index {
		return 0, false
	}
	return d.before[piece][i] + index - ranges[i].Start, true
}

// Receivers indexes a target layout.
type Receivers struct {
	layout *distattr.Layout
	shards []distattr.Shard
	dims   []pieces
	// replica numbers the positions that hold the same shard; there are at most replicas of each.
	replica  []int
	replicas int
}

// NewReceivers indexes a layout, in time proportional to its ranks.
func NewReceivers(work *budget.Meter, l *distattr.Layout) (*Receivers, error) {
	if len((digit.Grid{Mesh: l.Mesh()}).Partials(l.Sharding().Partial)) > 0 {
		return nil, errors.New("transfers cannot make a partial target; use collectives")
	}
	shards, err := shardsOf(work, l)
	if err != nil {
		return nil, err
	}
	work.Hold(budget.Ranks, 16*len(shards))
	r := &Receivers{layout: l, shards: shards, replica: make([]int, len(shards))}
	tiles := make([]int, len(shards))
	for dim := range l.Shape() {
		p := newPieces(work, shards, dim)
		for position, piece := range p.pieceOf {
			tiles[position] = tiles[position]*len(p.members) + piece
		}
		r.dims = append(r.dims, p)
	}
	seen := map[int]int{}
	for position, tile := range tiles {
		work.Spend(budget.Ranks, 100)
		r.replica[position] = seen[tile]
		seen[tile]++
		r.replicas = max(r.replicas, seen[tile])
	}
	return r, nil
}
