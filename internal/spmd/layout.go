package spmd

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/rule"
)

// A layout is a sharding of a type on a mesh. Layouts are interned, so those
// that place the same elements are the same pointer.
type layout struct {
	id, mesh, kind int32
	dims           []digit.Dim
	partial        []distattr.Partial
	bytes          int64 // of the largest shard
}

// A target is the layout that a variable must have, but for its open dims.
type target struct {
	*layout
	open uint64
}

// A price is what a reshard costs.
type price struct {
	cost  float64
	calls int
}

func (p price) plus(q price) price { return price{p.cost + q.cost, p.calls + q.calls} }

func (p price) less(q price) bool {
	return reshard.Less(p.cost, q.cost) || !reshard.Less(q.cost, p.cost) && p.calls < q.calls
}

type oddDim struct {
	mesh int32
	size int64
	dim  *distattr.Dim
}

type layouts struct {
	e      *engine
	all    []*layout
	byKey  map[string]*layout
	wholes map[[2]int32]*layout
	// odd holds one spelling of each uneven cut, and oddIDs finds it from any.
	odd    []oddDim
	oddIDs map[string]int
	prices map[[2]int32]price
	meets  map[[2]int32]*layout
}

func newLayouts(e *engine) layouts {
	return layouts{e: e, byKey: map[string]*layout{}, wholes: map[[2]int32]*layout{}, oddIDs: map[string]int{},
		prices: map[[2]int32]price{}, meets: map[[2]int32]*layout{}}
}

func sameShape(a, b rule.Type) bool { return a.Known == b.Known && slices.Equal(a.Shape, b.Shape) }

func (t *layouts) grid(m int32) digit.Grid { return digit.Grid{Mesh: t.e.Meshes[m], Work: t.e.work} }

func (t *layouts) shape(l *layout) []int64 { return t.e.types[l.kind].Shape }

// intern takes ownership of dims, which may be nil for a whole tensor.
func (t *layouts) intern(m, kind int32, dims []digit.Dim, partial []distattr.Partial) *layout {
	typ, g := t.e.types[kind], t.grid(m)
	t.e.work.Spend(budget.Propagation, 300+50*len(typ.Shape))
	if dims == nil || !typ.Known {
		dims = make([]digit.Dim, len(typ.Shape))
	}
	if partial = g.Partials(partial); !typ.Known {
		partial = nil
	}
	key := appendInts(make([]byte, 0, 64), int64(m), int64(kind))
	for i, d := range dims {
		if d.Odd != nil {
			id := t.oddID(m, typ.Shape[i], d)
			dims[i].Odd, key = t.odd[id].dim, appendInts(key, -1-int64(id))
			continue
		}
		key = appendInts(key, int64(len(d.Digits)))
		for _, d := range d.Digits {
			key = appendInts(key, int64(d.Axis), d.Lo, d.Hi, d.Stride)
		}
	}
	for _, p := range partial {
		key = appendInts(key, int64(p.Axis), int64(p.Major), int64(p.Size), int64(p.Op))
	}
	if l := t.byKey[string(key)]; l != nil {
		return l
	}
	t.e.work.Hold(budget.Propagation, 300+150*len(dims))
	l := &layout{id: int32(len(t.all)), mesh: m, kind: kind, dims: dims, partial: partial}
	if elements := int64(1); typ.Known {
		for i, d := range dims {
			_, most := g.Bounds(d, typ.Shape[i])
			elements *= most
		}
		l.bytes = (elements*int64(typ.Bits) + 7) / 8
	}
	t.all, t.byKey[string(key)] = append(t.all, l), l
	return l
}

func appendInts(key []byte, values ...int64) []byte {
	for _, v := range values {
		key = binary.AppendVarint(key, v)
	}
	return key
}

func (t *layouts) oddID(m int32, size int64, d digit.Dim) int {
	written := distattr.Sharding{Dims: []distattr.Dim{*d.Odd}}
	metered.Sharding(t.e.work, written)
	key := fmt.Sprint(m, size, written)
	id, ok := t.oddIDs[key]
	if !ok {
		t.e.work.Hold(budget.Shardings, len(key)+100*metered.Terms(*d.Odd))
		t.e.work.Spend(budget.Shardings, 5*len(t.odd))
		id = slices.IndexFunc(t.odd, func(o oddDim) bool {
			return o.mesh == m && o.size == size && t.grid(m).Equal(d, digit.Dim{Odd: o.dim}, size)
		})
		if id < 0 {
			id, t.odd = len(t.odd), append(t.odd, oddDim{m, size, d.Odd})
		}
		t.oddIDs[key] = id
	}
	return id
}

func (t *layouts) replicated(m, kind int32) *layout {
	l := t.wholes[[2]int32{m, kind}]
	if l == nil {
		l = t.intern(m, kind, nil, nil)
		t.wholes[[2]int32{m, kind}] = l
	}
	return l
}

// reduced returns l with no partial axes.
func (t *layouts) reduced(l *layout) *layout {
	if len(l.partial) == 0 {
		return l
	}
	return t.intern(l.mesh, l.kind, slices.Clone(l.dims), nil)
}

// on returns l as it is after a send to mesh m.
func (t *layouts) on(l *layout, m int32) *layout {
	switch {
	case l.mesh == m:
		return l
	case reshard.SameGrid(t.e.Meshes[l.mesh], t.e.Meshes[m]):
		return t.intern(m, l.kind, slices.Clone(l.dims), nil)
	}
	return t.replicated(m, l.kind)
}

// without returns l gathered over the given axes.
func (t *layouts) without(l *layout, axes uint32) *layout {
	dims := make([]digit.Dim, len(l.dims))
	for i, d := range l.dims {
		dims[i] = t.grid(l.mesh).Without(d, t.shape(l)[i], axes)
	}
	return t.intern(l.mesh, l.kind, dims, l.partial)
}

func (t *layouts) target(st *Statement, kind int32) target {
	typ := t.e.types[kind]
	if !typ.Known {
		return target{layout: t.replicated(st.Mesh, kind)}
	}
	var open uint64
	dims := make([]digit.Dim, len(typ.Shape))
	for i, d := range st.Sharding.Dims {
		if dims[i] = t.grid(st.Mesh).Of(d, typ.Shape[i]); d.Auto {
			open |= 1 << i
		}
	}
	l := t.intern(st.Mesh, kind, dims, st.Sharding.Partial)
	// A cut of no elements leaves no trace in the layout, but its axis is still taken.
	for _, d := range st.Sharding.Dims {
		for _, p := range d.Parts() {
			if span := t.grid(st.Mesh).Span(p); open != 0 && span.Size() > 1 && !slices.ContainsFunc(t.spans(l), span.Overlaps) {
				open = 0
			}
		}
	}
	return target{l, open}
}

// fill returns the target's layout with those of offer's cuts that fit its open dims.
func (t *layouts) fill(want target, offer *layout) *layout {
	if want.open == 0 || want.layout == offer {
		return want.layout
	}
	offer = t.on(offer, want.mesh)
	g, dims := t.grid(want.mesh), slices.Clone(want.dims)
	for i := range dims {
		if want.open&(1<<i) != 0 {
			t.e.work.Spend(budget.Propagation, 200+50*len(dims))
			others := slices.Concat(dims[:i], dims[i+1:])
			dims[i] = g.Union(dims[i], offer.dims[i], t.shape(offer)[i], spansOf(g, others, want.partial))
		}
	}
	return t.intern(want.mesh, want.kind, dims, want.partial)
}

func spansOf(g digit.Grid, dims []digit.Dim, partial []distattr.Partial) []digit.Span {
	var spans []digit.Span
	for _, d := range dims {
		spans = append(spans, g.Spans(d)...)
	}
	for _, p := range partial {
		spans = append(spans, g.Span(p.Part))
	}
	return spans
}

func (t *layouts) spans(l *layout) []digit.Span { return spansOf(t.grid(l.mesh), l.dims, l.partial) }

func (t *layouts) axes(l *layout) (axes uint32) {
	for _, s := range t.spans(l) {
		axes |= 1 << s.Axis
	}
	return axes
}

// contains reports whether a has all of b's cuts, on the same mesh.
func (t *layouts) contains(a, b *layout) bool {
	t.e.work.Spend(budget.Propagation, 50*len(a.dims))
	for i := range a.dims {
		if a.mesh != b.mesh || !t.grid(a.mesh).Contains(a.dims[i], b.dims[i], t.shape(a)[i]) {
			return false
		}
	}
	return true
}

// meet returns the cuts that two layouts share, on the first's mesh.
func (t *layouts) meet(a, b *layout) *layout {
	if a == b {
		return a
	}
	key := [2]int32{a.id, b.id}
	if t.meets[key] == nil {
		b = t.on(b, a.mesh)
		dims := make([]digit.Dim, len(a.dims))
		for i := range dims {
			dims[i] = t.grid(a.mesh).Meet(a.dims[i], b.dims[i], t.shape(a)[i])
		}
		t.meets[key] = t.intern(a.mesh, a.kind, dims, nil)
	}
	return t.meets[key]
}

func (t *layouts) sharding(l *layout) distattr.Sharding {
	s := distattr.Sharding{Dims: make([]distattr.Dim, len(l.dims)), Partial: l.partial}
	for i, d := range l.dims {
		s.Dims[i] = t.grid(l.mesh).Dim(d, t.shape(l)[i])
	}
	return s
}

func (t *layouts) text(l *layout) string {
	text := t.sharding(l).Text(t.e.Meshes[l.mesh])
	t.e.work.Hold(budget.Shardings, 16*len(text))
	return text
}

// price returns the cost of the best reshard between two layouts of one type.
func (t *layouts) price(from, to *layout) price {
	if from == to || !t.e.types[from.kind].Known {
		return price{}
	}
	key := [2]int32{from.id, to.id}
	p, ok := t.prices[key]
	if ok || len(from.partial) == 0 && from.mesh == to.mesh && t.contains(to, from) {
		return p
	}
	a, errFrom := metered.NewLayout(t.e.work, t.e.Meshes[from.mesh], t.shape(from), t.sharding(from))
	b, errTo := metered.NewLayout(t.e.work, t.e.Meshes[to.mesh], t.shape(to), t.sharding(to))
	// What cannot be planned is priced out here, and reported if it is needed all the same.
	if p = (price{cost: 1e30}); errFrom == nil && errTo == nil {
		if steps, err := reshard.Plan(t.e.work.Context(), a, b, reshard.Options{Bits: t.e.types[from.kind].Bits, Rates: t.e.Rates[from.mesh]}); err == nil {
			p = price{}
			for _, step := range steps {
				if step.Kind.Moves() {
					p = p.plus(price{step.Cost, 1})
				}
			}
		}
	}
	t.prices[key] = p
	return p
}
