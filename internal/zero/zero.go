// Package zero finds the part of a parameter that a rank updates, when its
// replicas share the optimiser's work between them as ZeRO does.
package zero

import (
	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/sharded"
)

// Part returns the sharding of a place, cut further by all that it leaves of
// the named axes, and those digits. Of dp=4, [dp:2, _] leaves two replicas.
func Part(table *sharded.Builder, place int32, axes []string) (s distattr.Sharding, further digit.Set) {
	p, grid := table.Places[place], table.Grid(place)
	s = distattr.Sharding{Dims: p.Sharding.Dims}
	for _, name := range axes {
		axis, err := grid.Index(name)
		if err != nil {
			continue
		}
		parts := []distattr.Part{{Axis: axis}}
		left := digit.Cover(grid.Span(parts[0]))
		if digit.AxesOf(s)&(1<<axis) != 0 {
			left = left.Minus(table.Usage(place).Used())
			parts = parts[:0]
			for _, span := range left {
				parts = append(parts, grid.Part(span))
			}
		}
		for _, part := range parts {
			s = cutFurther(grid, p.Shape, s, part)
		}
		further = further.Plus(left)
	}
	return s, further
}

// cutFurther adds a cut by a part of an axis to the first dim where it leaves a rank the least.
func cutFurther(g digit.Grid, shape []int64, s distattr.Sharding, part distattr.Part) distattr.Sharding {
	best, least := s, int64(-1)
	cut := distattr.Cut{Axes: []distattr.Part{part}}
	for i := range shape {
		tried := s.Clone()
		tried.Dims[i] = digit.CutAgain(tried.Dims[i], cut)
		tried.Dims[i].Auto = false
		l, err := metered.NewLayout(g.Work, g.Mesh, shape, tried)
		if err != nil {
			continue
		}
		if _, largest := metered.Bounds(g.Work, l); least < 0 || digit.Product(largest) < least {
			best = tried
			least = digit.Product(largest)
		}
	}
	return best
}
