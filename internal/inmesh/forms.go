package inmesh

import (
	"math/bits"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/strategy"
	"github.com/distattr/distattrd/mesh"
)

// This file describes layouts by bit masks, so that many thousands of pairs can be told apart quickly.

// atoms is a set of the prime digits of a mesh's axes. A mesh has fewer than 32 of those.
type atoms uint32

// A form is a layout's cuts, with the atoms along which ranks hold terms of a sum. It is a value's or a gradient's.
type form struct {
	// layout is not partial.
	layout       *strategy.Layout
	cut, partial atoms
	// uneven holds those that cut unevenly.
	uneven atoms
	// places holds where each atom of cut does so.
	places []place
	// aligned is false if the layout uses a part of an axis that is not made of its atoms.
	aligned bool
	// moves remembers those to other forms of the same type, by their index.
	index int
	moves []*move
}

// A place is a dim and the stride in it. For an uneven cut it has minus the number of the cut.
type place struct {
	dim    int
	stride int64
}

func (f *form) used() atoms { return f.cut | f.partial }

func (f *form) bytes() float64 { return float64(f.layout.Bytes) }

type formKey struct {
	layout  *strategy.Layout
	partial atoms
}

// forms interns those of one mesh, and prices the moves between them.
type forms struct {
	work    *budget.Meter
	layouts *strategy.Layouts
	grid    digit.Grid
	types   []flat.Type
	prices  cost.Model
	// spans holds each atom's, and ofAxis each axis's atoms.
	spans  []digit.Span
	ofAxis []atoms

	byKey    map[formKey]*form
	byLayout []*form
	counts   []int // by type
	routes   Routes
	links    map[linkKey]cost.Time
	// isRough says that some move has been priced with no route, and rough lists those that still are.
	isRough bool
	rough   []roughMove
	tiers   []tier
}

func newForms(work *budget.Meter, layouts *strategy.Layouts, m mesh.Mesh, types []flat.Type, prices cost.Model) *forms {
	f := &forms{
		work: work, layouts: layouts, grid: digit.Grid{Mesh: m, Work: work}, types: types, prices: prices,
		ofAxis: make([]atoms, m.NumAxes()), counts: make([]int, len(types)),
		byKey: map[formKey]*form{}, routes: Routes{}, links: map[linkKey]cost.Time{},
	}
	for axis := range m.NumAxes() {
		size := int64(m.Axis(axis).Size)
		for low, prime := int64(1), int64(2); low < size; {
			if size/low%prime != 0 {
				prime++
				continue
			}
			f.ofAxis[axis] |= 1 << len(f.spans)
			f.spans = append(f.spans, digit.Span{Axis: axis, Lo: low, Hi: low * prime})
			low *= prime
		}
	}
	return f
}

// each yields the indexes of the atoms.
func (a atoms) each(yield func(int) bool) {
	for a != 0 && yield(bits.TrailingZeros32(uint32(a))) {
		a &= a - 1
	}
}

// atomsOf returns those that some spans overlap.
func (f *forms) atomsOf(spans ...digit.Span) (set atoms) {
	for i, atom := range f.spans {
		if slices.ContainsFunc(spans, atom.Overlaps) {
			set |= 1 << i
		}
	}
	return set
}

// atomsOfAxes takes a bit for each axis.
func (f *forms) atomsOfAxes(axes uint32) (set atoms) {
	for axis, own := range f.ofAxis {
		if axes&(1<<axis) != 0 {
			set |= own
		}
	}
	return set
}

func (f *forms) digitsOf(set atoms) digit.Set {
	var spans []digit.Span
	for i := range set.each {
		spans = append(spans, f.spans[i])
	}
	return digit.Cover(spans...)
}

// size returns the ranks of a group that differ along some atoms.
func (f *forms) size(set atoms) float64 {
	size := int64(1)
	for i := range set.each {
		size *= f.spans[i].Size()
	}
	return float64(size)
}

// formOf returns that of a value.
func (f *forms) formOf(l *strategy.Layout) *form {
	for len(f.byLayout) <= int(l.ID) {
		f.byLayout = append(f.byLayout, nil)
	}
	if f.byLayout[l.ID] == nil {
		var partial atoms
		for _, p := range l.Partial {
			partial |= f.atomsOf(f.grid.Span(p.Part))
		}
		f.byLayout[l.ID] = f.intern(f.layouts.Reduced(l), partial)
	}
	return f.byLayout[l.ID]
}

// withPartial returns a form with another's cuts, which is partial along some of the atoms that those leave.
func (f *forms) withPartial(like *form, partial atoms) *form {
	partial &^= like.cut
	if partial == like.partial {
		return like
	}
	return f.intern(like.layout, partial)
}

func (f *forms) intern(l *strategy.Layout, partial atoms) *form {
	key := formKey{l, partial}
	if known := f.byKey[key]; known != nil {
		return known
	}
	f.work.Hold(budget.Propagation, 200+16*len(f.spans))
	own := &form{layout: l, partial: partial, places: make([]place, len(f.spans)), aligned: true}
	own.index = f.counts[l.Type]
	for dim, cut := range l.Dims {
		before := own.cut
		for _, d := range cut.Digits {
			f.place(own, d.Span, func(atom digit.Span) place { return place{dim, d.Stride * atom.Lo / d.Lo} })
		}
		if cut.Odd != nil {
			f.placeUneven(own, dim, cut.Odd)
			own.uneven |= own.cut &^ before
		}
	}
	f.counts[l.Type]++
	f.byKey[key] = own
	return own
}

func (f *forms) place(own *form, span digit.Span, at func(atom digit.Span) place) {
	set := f.atomsOf(span)
	own.cut |= set
	own.aligned = own.aligned && f.size(set) == float64(span.Size())
	for i := range set.each {
		own.places[i] = at(f.spans[i])
	}
}

// placeUneven tells cuts apart by their order, their options and the segments that they are in.
func (f *forms) placeUneven(own *form, dim int, d *distattr.Dim) {
	const prime = 1_000_003
	add := func(cuts []distattr.Cut, number int64) {
		for _, c := range cuts {
			number = (number*31 + max(c.Blocks, 1)*7 + max(c.Unit, 1)*3 + int64(len(c.Sizes))) % prime
			if c.Balanced {
				number++
			}
			for _, part := range c.Axes {
				number = (number*31 + int64(part.Axis) + int64(len(c.Axes))) % prime
				f.place(own, f.grid.Span(part), func(digit.Span) place { return place{dim, -1 - number} })
			}
		}
	}
	add(d.Cuts, 0)
	var segments int64
	for _, s := range d.Segments {
		segments = (segments*31 + s.Size + int64(min(len(s.Cuts), 1))) % prime
	}
	for _, s := range d.Segments {
		add(s.Cuts, segments)
	}
}
