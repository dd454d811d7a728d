package quant

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/metered"
)

// advise names shardings that have no fault, and are near the one that the codes have.
func (w *Weight) advise(work *budget.Meter, placed []Placed) string {
	if w.Layout == Flat {
		return "a 4-bit weight of bitsandbytes cannot be cut, so leave all its tensors whole"
	}
	dims := placed[0].Layout.Sharding().Dims
	units := w.units()
	// A dim that no cut in whole blocks suits is left whole.
	for dim, size := range placed[0].Layout.Shape() {
		aligned, ok := inUnits(dims[dim], size, units[dim])
		if !ok || units[dim] >= size {
			aligned = distattr.Dim{}
		}
		dims[dim] = aligned
	}
	advised, ok := w.following(work, placed, dims)
	if !ok {
		return "leave all its tensors whole"
	}
	var entries []string
	for i, p := range advised {
		if p.Layout.Mesh().Equal(placed[i].Layout.Mesh()) && metered.Equal(work, p.Layout, placed[i].Layout) {
			continue
		}
		entries = append(entries, fmt.Sprintf("%q: %s", p.Name, p.Layout))
		if !p.Layout.Mesh().Equal(placed[i].Layout.Mesh()) {
			entries[len(entries)-1] += " on the weight's ranks"
		}
	}
	return "use " + strings.Join(entries, ", ")
}

// units returns, for each dim of the codes, what every shard must be a multiple of.
func (w *Weight) units() []int64 {
	units := slices.Repeat([]int64{1}, len(w.Members[0].Links))
	for i := range w.Members {
		m := &w.Members[i]
		for _, l := range m.Links {
			if w.cutWithCodes(m, l) {
				units[l.Dim] = lcm(units[l.Dim], l.Codes)
			}
		}
	}
	return units
}

func (w *Weight) cutWithCodes(m *Member, l Link) bool {
	return l.Dim >= 0 && (!w.ActOrder || !w.indexed(m, l))
}

func lcm(a, b int64) int64 { return a / digit.GCD(a, b) * b }

// following lays out every member to go with codes that are cut as dims say. It reports whether that has no fault.
func (w *Weight) following(work *budget.Meter, placed []Placed, dims []distattr.Dim) ([]Placed, bool) {
	var out []Placed
	for i := range w.Members {
		m, shape := &w.Members[i], placed[i].Layout.Shape()
		s := distattr.Replicated(len(shape))
		for dim, l := range m.Links {
			if w.cutWithCodes(m, l) {
				s.Dims[dim] = l.scaled(dims[l.Dim])
			}
		}
		layout, err := distattr.NewLayout(placed[0].Layout.Mesh(), shape, s)
		if err != nil {
			return nil, false
		}
		out = append(out, Placed{placed[i].Name, withoutUnits(work, layout), true})
	}
	return out, w.worstFault(work, out) == nil
}

// inUnits makes each cut of a dim keep units whole. It reports false if a segment or block is not whole units.
func inUnits(d distattr.Dim, size, unit int64) (distattr.Dim, bool) {
	ok := true
	align := func(cuts []distattr.Cut, size int64) {
		for i := range cuts {
			c := &cuts[i]
			ok = ok && (c.Blocks <= 1 || ceilDiv(size, c.Blocks)%unit == 0)
			if len(c.Sizes) == 0 || slices.ContainsFunc(c.Sizes, func(n int64) bool { return n%unit != 0 }) {
				c.Sizes, c.Unit = nil, lcm(max(c.Unit, 1), unit)
			}
		}
	}
	align(d.Cuts, size)
	for i, s := range d.Segments {
		ok = ok && (s.Size%unit == 0 || i == len(d.Segments)-1)
		align(s.Cuts, s.Size)
	}
	return d, ok
}

// scaled returns the cuts of a member's dim that go with those of the codes, which keep its blocks whole.
func (l Link) scaled(d distattr.Dim) distattr.Dim {
	d = distattr.Sharding{Dims: []distattr.Dim{d}}.Clone().Dims[0]
	own := func(n int64) int64 { return ceilDiv(n, l.Codes) * l.Own }
	scale := func(cuts []distattr.Cut) {
		for i, c := range cuts {
			cuts[i].Unit = own(c.Unit)
			for k, size := range c.Sizes {
				c.Sizes[k] = own(size)
			}
		}
	}
	scale(d.Cuts)
	for i, s := range d.Segments {
		d.Segments[i].Size = own(s.Size)
		scale(s.Cuts)
	}
	return d
}

// withoutUnits drops the units of the dims where they make no difference.
func withoutUnits(work *budget.Meter, l *distattr.Layout) *distattr.Layout {
	for dim := range l.Shape() {
		s := l.Sharding()
		lists := [][]distattr.Cut{s.Dims[dim].Cuts}
		for _, segment := range s.Dims[dim].Segments {
			lists = append(lists, segment.Cuts)
		}
		for _, cuts := range lists {
			for i := range cuts {
				cuts[i].Unit = 0
			}
		}
		if plain, err := metered.NewLayout(work, l.Mesh(), l.Shape(), s); err == nil && metered.Equal(work, plain, l) {
			l = plain
		}
	}
	return l
}
