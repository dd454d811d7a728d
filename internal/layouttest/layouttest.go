// Package layouttest draws random layouts for property tests, and lists their
// elements one by one.
package layouttest

import (
	"fmt"
	"math/rand/v2"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/mesh"
)

// Shape returns a small shape of up to three dims, now and then an empty one.
func Shape(r *rand.Rand) []int64 {
	shape := make([]int64, r.IntN(4))
	for i := range shape {
		shape[i] = 1 + r.Int64N(13)
		if r.IntN(40) == 0 {
			shape[i] = 0
		}
	}
	return shape
}

// Mesh returns a mesh of up to 16 processes, whose ids are shuffled and have gaps.
func Mesh(r *rand.Rand) mesh.Mesh {
	var axes []mesh.Axis
	size := 1
	for _, name := range []string{"X", "Y", "Z"}[:1+r.IntN(3)] {
		n := 1 + r.IntN(min(4, 16/size))
		axes, size = append(axes, mesh.Axis{Name: name, Size: n}), size*n
	}
	m, err := mesh.New(axes, r.Perm(size + 3)[:size])
	if err != nil {
		panic(err)
	}
	return m
}

// Layout returns a layout with no partial axis that may use any other part of the notation.
func Layout(r *rand.Rand, m mesh.Mesh, shape []int64) *distattr.Layout {
	cuts := make([][]string, len(shape))
	for _, i := range r.Perm(m.NumAxes()) {
		name, dim := m.Axis(i).Name, r.IntN(len(shape)+1)
		if m.Axis(i).Size == 4 && r.IntN(3) == 0 {
			name += ":2"
		}
		if dim < len(shape) {
			cuts[dim] = append(cuts[dim], name)
		}
	}
	text := func(axes []string) string {
		if len(axes) == 0 {
			return "_"
		}
		options := []string{"", "", "", "(blocks=2)", "(blocks=3)", "(unit=2)", "(balanced)"}
		return strings.Join(axes, []string{"*", "/"}[r.IntN(2)]) + options[r.IntN(len(options))]
	}
	dims := make([]string, len(shape))
	for i, axes := range cuts {
		dims[i] = text(axes)
		if len(axes) > 0 && shape[i] > 1 && r.IntN(4) == 0 {
			first := 1 + r.Int64N(shape[i]-1)
			dims[i] = fmt.Sprintf("%d@%s + %d@%s", first, dims[i], shape[i]-first, text(axes[r.IntN(len(axes)+1):]))
		}
	}
	l, err := distattr.ParseLayout(m, shape, "["+strings.Join(dims, ", ")+"]")
	if err != nil {
		panic(err)
	}
	return l
}

// Indexes returns the row-major index in the whole tensor of each element of a shard, in local order.
func Indexes(shape []int64, s distattr.Shard) []int64 {
	indexes := []int64{0}
	for dim, ranges := range s.Dims {
		var next []int64
		for _, outer := range indexes {
			for _, r := range ranges {
				for i := r.Start; i < r.Stop; i++ {
					next = append(next, outer*shape[dim]+i)
				}
			}
		}
		indexes = next
	}
	return indexes
}

// Box is Indexes for a box.
func Box(shape, start, size []int64) []int64 {
	var s distattr.Shard
	for dim := range shape {
		if start[dim] < 0 || start[dim]+size[dim] > shape[dim] {
			panic(fmt.Sprintf("the box of %v at %v lies outside %v", size, start, shape))
		}
		s.Dims = append(s.Dims, []distattr.Range{{Start: start[dim], Stop: start[dim] + size[dim]}})
	}
	return Indexes(shape, s)
}
