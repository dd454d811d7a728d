package web

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
)

// Past these, a tensor is listed without its tiles.
const (
	maxDrawnRanks = 1 << 17
	maxDimRanges  = 1 << 19
	maxPlanRanges = 1 << 23
)

// geometry says who holds what, in tables that the page only looks up. Nothing
// in it is per tensor, and a dim's table spans only the axes that cut it.
type geometry struct {
	// Meshes starts with the plan's.
	Meshes  []meshView `json:"meshes"`
	Layouts []layout   `json:"layouts"`
	Dims    []dim      `json:"dims"`

	work                  *budget.Meter
	meshes, layouts, dims map[string]int
	tables                []dimTable
	ranges                int64
}

type meshView struct {
	Text  string   `json:"text"`
	Names []string `json:"names"`
	Sizes []int    `json:"sizes"`
	// IDs has the process ids, delta-encoded. It is empty for a mesh too large to draw.
	IDs  []int `json:"ids"`
	axes string
}

// A layout serves every mesh that has the same axes.
type layout struct {
	Shape    []int64 `json:"shape"`
	Sharding string  `json:"sharding"`
	// Dims indexes geometry.Dims, unless Undrawn says why not.
	Dims    []int  `json:"dims"`
	Undrawn string `json:"undrawn,omitempty"`
	Uneven  bool   `json:"uneven"`
	Strided bool   `json:"strided"`
	// Terms is the number of partial terms that make up a value, or 1 if it is not partial. Copies
	// is how many ranks hold a term of an element, on average.
	Terms  int     `json:"terms"`
	Copies float64 `json:"copies"`
}

// A dim is the distinct pieces of one tensor dim. Its lists hold differences,
// which regular cuts make constant, so they compress to almost nothing.
type dim struct {
	Axes []int `json:"axes"`
	// Index has the piece at each coordinate of Axes, row-major and delta-encoded.
	Index []int `json:"index"`
	// Pieces has the start and stop of each range, delta-encoded as one sequence across all pieces.
	Pieces [][]int64 `json:"pieces"`
}

// A dimTable has the elements held at each coordinate of its dim's axes.
type dimTable struct {
	held    []int64
	strided bool
}

func newGeometry(work *budget.Meter, m mesh.Mesh) geometry {
	g := geometry{work: work, meshes: map[string]int{m.String(): 0}, layouts: map[string]int{}, dims: map[string]int{}}
	g.addMesh(m)
	return g
}

func (g *geometry) addMesh(m mesh.Mesh) {
	v := meshView{Text: m.String(), axes: m.AxesText()}
	for _, a := range m.Axes() {
		v.Names, v.Sizes = append(v.Names, a.Name), append(v.Sizes, a.Size)
	}
	if m.Size() <= maxDrawnRanks {
		g.work.Hold(budget.Ranks, 32*m.Size())
		g.work.Spend(budget.Ranks, 200*m.Size())
		last := 0
		for _, id := range m.ProcessIDs() {
			v.IDs, last = append(v.IDs, id-last), id
		}
	}
	g.Meshes = append(g.Meshes, v)
}

// place returns the indexes of a tensor's mesh and layout, adding them if they are new.
func (g *geometry) place(p *plan.Plan, t *plan.TensorInfo) (meshIndex, layoutIndex int) {
	meshIndex, ok := g.meshes[t.Mesh]
	if !ok {
		// Only a plan with no mesh has text that does not parse, and the zero Mesh says so.
		m, _ := mesh.Parse(t.Mesh)
		meshIndex, g.meshes[t.Mesh] = len(g.Meshes), len(g.Meshes)
		g.addMesh(m)
	}
	key := fmt.Sprint(g.Meshes[meshIndex].axes, t.Shape, t.Sharding)
	layoutIndex, ok = g.layouts[key]
	if !ok {
		v := layout{Shape: t.Shape, Sharding: t.Sharding, Terms: 1, Undrawn: "its shape is not known"}
		if l, err := p.Layout(t.Name); err == nil {
			v.Undrawn = g.describe(&v, l)
		}
		layoutIndex, g.layouts[key] = len(g.Layouts), len(g.Layouts)
		g.Layouts = append(g.Layouts, v)
	}
	return meshIndex, layoutIndex
}

// describe fills in v, and returns why it cannot be drawn, or "".
func (g *geometry) describe(v *layout, l *distattr.Layout) string {
	m, s, shape := l.Mesh(), l.Sharding(), l.Shape()
	least, most := metered.Bounds(g.work, l)
	v.Uneven = !slices.Equal(least, most)
	for _, p := range s.Partial {
		if p.Size > 0 {
			v.Terms *= p.Size
		} else {
			v.Terms *= m.Axis(p.Axis).Size
		}
	}
	if m.Size() > maxDrawnRanks {
		return fmt.Sprintf("its mesh has more than %d ranks", maxDrawnRanks)
	}
	for i, d := range s.Dims {
		id, ok := g.dim(m, shape[i], d)
		if !ok {
			return "it is cut into too many ranges"
		}
		v.Dims, v.Strided = append(v.Dims, id), v.Strided || g.tables[id].strided
	}
	if slices.Contains(shape, 0) {
		return "it has no elements"
	}
	strides := stridesOf(m)
	for position := range m.Size() {
		g.work.Spend(budget.Ranks, 10+10*(len(v.Dims)+m.NumAxes()))
		share := 1.0
		for i, id := range v.Dims {
			at := 0
			for _, a := range g.Dims[id].Axes {
				size := m.Axis(a).Size
				at = at*size + position/strides[a]%size
			}
			share *= float64(g.tables[id].held[at]) / float64(shape[i])
		}
		v.Copies += share / float64(v.Terms)
	}
	return ""
}

func stridesOf(m mesh.Mesh) []int {
	strides := make([]int, m.NumAxes())
	for a, step := len(strides)-1, 1; a >= 0; a-- {
		strides[a], step = step, step*m.Axis(a).Size
	}
	return strides
}

// dim returns the index of the table for size elements cut as d, or false if it would pass a limit.
func (g *geometry) dim(m mesh.Mesh, size int64, d distattr.Dim) (int, bool) {
	l, err := metered.NewLayout(g.work, m, []int64{size}, distattr.Sharding{Dims: []distattr.Dim{d}})
	if err != nil {
		return 0, false
	}
	key := fmt.Sprint(m.AxesText(), " ", size, l.String())
	if id, ok := g.dims[key]; ok {
		return id, true
	}
	var v dim
	for _, p := range d.Parts() {
		v.Axes = append(v.Axes, p.Axis)
	}
	slices.Sort(v.Axes)
	v.Axes = slices.Compact(v.Axes)
	count := 1
	for _, a := range v.Axes {
		count *= m.Axis(a).Size
	}
	ranges := min(l.RangeBound(), maxDimRanges+1) * int64(count)
	if ranges > maxDimRanges || g.ranges+ranges > maxPlanRanges {
		return 0, false
	}
	g.ranges += ranges

	table, strides, pieces := dimTable{held: make([]int64, count)}, stridesOf(m), map[string]int{}
	var lastPiece int
	var lastBound int64
	for at := range count {
		position, rest := 0, at
		for _, a := range slices.Backward(v.Axes) {
			position, rest = position+rest%m.Axis(a).Size*strides[a], rest/m.Axis(a).Size
		}
		g.work.Hold(budget.Ranks, 100+64*int(l.RangeBound()))
		g.work.Spend(budget.Ranks, 1000+500*int(l.RangeBound())+100*metered.Terms(d))
		shard, _ := l.Shard(m.ID(position))
		table.held[at], table.strided = shard.Shape()[0], table.strided || len(shard.Dims[0]) > 1
		text := fmt.Sprint(shard.Dims[0])
		piece, ok := pieces[text]
		if !ok {
			bounds := []int64{}
			for _, r := range shard.Dims[0] {
				bounds, lastBound = append(bounds, r.Start-lastBound, r.Len()), r.Stop
			}
			piece, pieces[text] = len(v.Pieces), len(v.Pieces)
			v.Pieces = append(v.Pieces, bounds)
		}
		v.Index, lastPiece = append(v.Index, piece-lastPiece), piece
	}
	g.dims[key], g.Dims, g.tables = len(g.Dims), append(g.Dims, v), append(g.tables, table)
	return len(g.Dims) - 1, true
}
