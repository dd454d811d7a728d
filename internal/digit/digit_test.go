package digit_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/layouttest"
)

// held lists each rank's indexes of a tensor with the given dims.
func held(t *testing.T, g digit.Grid, dims []digit.Dim, shape []int64) (all [][]int64) {
	t.Helper()
	var s distattr.Sharding
	for i, d := range dims {
		s.Dims = append(s.Dims, g.Dim(d, shape[i]))
	}
	l, err := distattr.NewLayout(g.Mesh, shape, s)
	if err != nil {
		t.Fatalf("%s of %v: %v", s.Text(g.Mesh), shape, err)
	}
	for _, shard := range l.Shards() {
		all = append(all, layouttest.Indexes(shape, shard))
	}
	return all
}

func within(a, b [][]int64) bool {
	return slices.EqualFunc(a, b, func(x, y []int64) bool {
		return !slices.ContainsFunc(x, func(i int64) bool { _, ok := slices.BinarySearch(y, i); return !ok })
	})
}

func same(a, b [][]int64) bool { return within(a, b) && within(b, a) }

func TestAlgebraAgainstElements(t *testing.T) {
	r := rand.New(rand.NewPCG(2, 2))
	exact := 0
	for range 2000 {
		g := digit.Grid{Mesh: layouttest.Mesh(r)}
		sizes := make([]int64, 2+r.IntN(2))
		n, total := int64(1), int64(0)
		for i := range sizes {
			sizes[i] = []int64{1, 2, 3, 4, 5, 6, 8, 12}[r.IntN(8)]
			n, total = n*sizes[i], total+sizes[i]
		}
		draw := func(n int64) (digit.Dim, [][]int64, *distattr.Layout) {
			l := layouttest.Layout(r, g.Mesh, []int64{n})
			d := g.Of(l.Sharding().Dims[0], n)
			elements := held(t, g, []digit.Dim{d}, []int64{n})
			if !same(elements, held(t, g, []digit.Dim{{Odd: &l.Sharding().Dims[0]}}, []int64{n})) {
				t.Fatalf("%s of %d on %s changes on conversion", l, n, g.Mesh)
			}
			return d, elements, l
		}
		of := func(d digit.Dim, n int64) [][]int64 { return held(t, g, []digit.Dim{d}, []int64{n}) }
		a, inA, la := draw(n)
		b, inB, lb := draw(n)
		if meet := of(g.Meet(a, b, n), n); !within(inA, meet) || !within(inB, meet) || g.Contains(a, b, n) && !within(inA, inB) ||
			g.Equal(a, b, n) && !same(inA, inB) || !within(of(g.Union(a, b, n, nil), n), inA) {
			t.Fatalf("%s and %s of %d on %s combine wrongly", la, lb, n, g.Mesh)
		}
		parts := g.Split(a, sizes)
		joined, ok := g.Join(parts, sizes)
		if grid := held(t, g, parts, sizes); !ok || !within(inA, grid) || !same(of(joined, n), grid) {
			t.Fatalf("%s on %s splits wrongly into %v", la, g.Mesh, sizes)
		} else if !a.Whole() && same(inA, grid) {
			exact++
		}

		l := layouttest.Layout(r, g.Mesh, sizes)
		for i, d := range l.Sharding().Dims {
			parts[i] = g.Of(d, sizes[i])
		}
		if joined, ok := g.Join(parts, sizes); ok && !same(of(joined, n), held(t, g, parts, sizes)) {
			t.Fatalf("%s of %v on %s joins wrongly", l, sizes, g.Mesh)
		}
		c, inC, lc := draw(total)
		if again, ok := g.Concat(g.Slice(c, sizes), sizes); !ok || !within(inC, of(again, total)) {
			t.Fatalf("%s on %s slices wrongly into %v", lc, g.Mesh, sizes)
		}
	}
	if exact < 150 {
		t.Errorf("only %d cuts passed through a split", exact)
	}
}
