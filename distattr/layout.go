package distattr

import (
	"context"
	"errors"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/mesh"
)

// A Layout is a sharding of a known shape on a mesh. It is immutable.
type Layout struct {
	mesh     mesh.Mesh
	shape    []int64
	sharding Sharding
}

// A Shard is the part of a tensor that one process holds: the Cartesian
// product of its ranges along each dim, stored densely in row-major order.
type Shard struct {
	// Rank is the process id.
	Rank int
	// Dims lists each dim's ranges in local order, which is ascending. Ranges
	// that touch are merged and empty ones left out.
	Dims [][]Range
}

// Shape returns the shape of the local tensor.
func (s Shard) Shape() []int64 {
	shape := make([]int64, len(s.Dims))
	for i, ranges := range s.Dims {
		for _, r := range ranges {
			shape[i] += r.Len()
		}
	}
	return shape
}

// NewLayout checks that s can shard a tensor of the given shape on m.
func NewLayout(m mesh.Mesh, shape []int64, s Sharding) (*Layout, error) {
	if m.IsZero() {
		return nil, errors.New("a layout needs a mesh")
	}
	if _, err := Elements(shape); err != nil {
		return nil, err
	}
	if err := s.Check(m, shape); err != nil {
		return nil, err
	}
	return &Layout{m, slices.Clone(shape), s.Clone()}, nil
}

// ParseLayout is Parse followed by NewLayout.
func ParseLayout(m mesh.Mesh, shape []int64, sharding string) (*Layout, error) {
	s, err := Parse(sharding, m, len(shape))
	if err != nil {
		return nil, err
	}
	return NewLayout(m, shape, s)
}

// Mesh returns the mesh.
func (l *Layout) Mesh() mesh.Mesh { return l.mesh }

// Shape returns a copy of the whole tensor's shape.
func (l *Layout) Shape() []int64 { return slices.Clone(l.shape) }

// Sharding returns a copy of the sharding.
func (l *Layout) Sharding() Sharding { return l.sharding.Clone() }

// String returns the sharding's text.
func (l *Layout) String() string { return l.sharding.Text(l.mesh) }

// Shard returns what a process holds, in time that does not depend on the
// mesh's size. It reports false if the process is not in the mesh.
func (l *Layout) Shard(rank int) (Shard, bool) {
	coords, ok := l.mesh.Coords(rank)
	if !ok {
		return Shard{}, false
	}
	s := Shard{rank, make([][]Range, len(l.shape))}
	for i, d := range l.sharding.Dims {
		s.Dims[i] = d.ranges(l.mesh, l.shape[i], coords)
	}
	return s, true
}

// Shards returns every process's shard, in mesh order. Processes that hold the
// same ranges of a dim may share the slice, so it must not be changed.
func (l *Layout) Shards() []Shard { return l.shards(nil) }

// ShardsContext is Shards, but gives up when ctx ends.
func (l *Layout) ShardsContext(ctx context.Context) (shards []Shard, err error) {
	err = budget.Run(ctx, func(work *budget.Meter) { shards = l.shards(work) })
	return shards, err
}

func (l *Layout) shards(work *budget.Meter) []Shard {
	m, rank := l.mesh, len(l.shape)
	work.Hold(budget.Ranks, m.Size()*(32+24*rank))
	shards := make([]Shard, m.Size())
	dims := make([][]Range, len(shards)*rank)
	for i := range shards {
		work.Spend(budget.Ranks, 10*m.NumAxes())
		shards[i] = Shard{m.ID(i), dims[i*rank : (i+1)*rank : (i+1)*rank]}
	}
	coords := make([]int, m.NumAxes())
	for i, d := range l.sharding.Dims {
		used := make([]bool, len(coords))
		for _, p := range d.Parts() {
			used[p.Axis] = true
		}
		_, steps := d.steps(l.shape[i])
		bytes := 32 * int(d.rangeBound(l.shape[i]))
		// fill covers the n processes from first, which share their coordinates before axis a.
		var fill func(a, first, n int)
		fill = func(a, first, n int) {
			if a == len(coords) {
				work.Spend(budget.Ranks, steps)
				work.Hold(budget.Ranks, bytes)
				dims[first*rank+i] = d.ranges(m, l.shape[i], coords)
				return
			}
			step, done := n/m.Axis(a).Size, 0
			for ; done < n && (used[a] || done == 0); done += step {
				coords[a] = done / step
				fill(a+1, first+done, step)
			}
			// Along an axis that d ignores, each process repeats the one before it.
			for p := first + done; p < first+n; p++ {
				dims[p*rank+i] = dims[(p-step)*rank+i]
			}
		}
		fill(0, 0, len(shards))
	}
	return shards
}

// LocalShape returns the shape of a process's shard without listing its ranges.
func (l *Layout) LocalShape(rank int) ([]int64, bool) {
	coords, ok := l.mesh.Coords(rank)
	if !ok {
		return nil, false
	}
	shape := make([]int64, len(l.shape))
	for i, d := range l.sharding.Dims {
		shape[i] = d.length(l.mesh, l.shape[i], coords)
	}
	return shape, true
}

// Bounds returns, for each dim, the least and the most that any process holds.
func (l *Layout) Bounds() (least, most []int64) { return l.bounds(nil) }

// BoundsContext is Bounds, but gives up when ctx ends. A dim with several
// unevenly cut segments takes a pass over the mesh.
func (l *Layout) BoundsContext(ctx context.Context) (least, most []int64, err error) {
	err = budget.Run(ctx, func(work *budget.Meter) { least, most = l.bounds(work) })
	return least, most, err
}

func (l *Layout) bounds(work *budget.Meter) (least, most []int64) {
	least, most = make([]int64, len(l.shape)), make([]int64, len(l.shape))
	for i, d := range l.sharding.Dims {
		least[i], most[i] = d.bounds(work, l.mesh, l.shape[i])
	}
	return least, most
}

// RangeBound returns at least the number of ranges in any one shard, so that a
// caller can refuse to list too many.
func (l *Layout) RangeBound() int64 {
	var total int64
	for i, d := range l.sharding.Dims {
		total += d.rangeBound(l.shape[i])
	}
	return total
}

// Equal reports whether two layouts on equal meshes put the same elements and
// the same unfinished reductions in the same places, however they are written.
func (l *Layout) Equal(other *Layout) bool { return l.equal(nil, other) }

// EqualContext is Equal, but gives up when ctx ends. A dim that is written in
// two ways takes a pass over the mesh.
func (l *Layout) EqualContext(ctx context.Context, other *Layout) (equal bool, err error) {
	err = budget.Run(ctx, func(work *budget.Meter) { equal = l.equal(work, other) })
	return equal, err
}

func (l *Layout) equal(work *budget.Meter, other *Layout) bool {
	if l == nil || other == nil {
		return l == other
	}
	if !l.mesh.Equal(other.mesh) || !slices.Equal(l.shape, other.shape) ||
		!slices.Equal(l.mergedPartial(), other.mergedPartial()) {
		return false
	}
	for i, a := range l.sharding.Dims {
		b := other.sharding.Dims[i]
		if a.equal(b) {
			continue
		}
		if !a.sameRanges(work, b, l.mesh, l.shape[i]) {
			return false
		}
	}
	return true
}

// sameRanges reports whether every process holds the same of n elements under both dims.
func (d Dim) sameRanges(work *budget.Meter, other Dim, m mesh.Mesh, n int64) bool {
	defer work.Scratch()()
	work.Hold(budget.Shardings, 64*int(d.rangeBound(n)+other.rangeBound(n)))
	_, steps := d.steps(n)
	_, otherSteps := other.steps(n)
	for coords := range eachCoord(m, append(d.Parts(), other.Parts()...)) {
		work.Spend(budget.Ranks, steps+otherSteps)
		if !slices.Equal(d.ranges(m, n, coords), other.ranges(m, n, coords)) {
			return false
		}
	}
	return true
}

// mergedPartial returns the partial parts in order, with neighbours joined.
func (l *Layout) mergedPartial() []Partial {
	var parts, out []Partial
	for _, p := range l.sharding.Partial {
		p.Major, p.Size = p.resolve(l.mesh)
		if p.Size > 1 {
			parts = append(parts, p)
		}
	}
	slices.SortFunc(parts, comparePartials)
	for _, p := range parts {
		n := len(out) - 1
		if n >= 0 && out[n].Axis == p.Axis && out[n].Op == p.Op && out[n].Major*out[n].Size == p.Major {
			out[n].Size *= p.Size
		} else {
			out = append(out, p)
		}
	}
	return out
}
