package digit_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/mesh"
)

// allCoords lists the coordinates of each position of a mesh.
func allCoords(m mesh.Mesh) (all [][]int) {
	for _, rank := range m.ProcessIDs() {
		coords, _ := m.Coords(rank)
		all = append(all, coords)
	}
	return all
}

// classes is the naive twin of a set: it numbers the points so that those in which all the spans agree have one number.
func classes(points [][]int, spans ...digit.Span) []int {
	numbers := map[string]int{}
	var all []int
	for _, coords := range points {
		var values []int64
		for _, s := range spans {
			values = append(values, int64(coords[s.Axis])%s.Hi/s.Lo)
		}
		key := fmt.Sprint(values)
		if _, seen := numbers[key]; !seen {
			numbers[key] = len(numbers)
		}
		all = append(all, numbers[key])
	}
	return all
}

// values counts those that the spans take together.
func values(points [][]int, spans ...digit.Span) int64 {
	return int64(slices.Max(classes(points, spans...)) + 1)
}

// determines reports whether the value of a tells that of b.
func determines(points [][]int, a, b []digit.Span) bool {
	return values(points, slices.Concat(a, b)...) == values(points, a...)
}

func drawSpans(r *rand.Rand, m mesh.Mesh) (spans []digit.Span) {
	divisor := func(n int64) int64 {
		for {
			if d := 1 + r.Int64N(n); n%d == 0 {
				return d
			}
		}
	}
	for range r.IntN(4) {
		axis := r.IntN(m.NumAxes())
		hi := divisor(int64(m.Axis(axis).Size))
		spans = append(spans, digit.Span{Axis: axis, Lo: divisor(hi), Hi: hi})
	}
	return spans
}

func TestSetsAgainstCoordinates(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 3))
	// All parts of a power of a prime nest, and so the algebra is exact. Those of 12 and 6 need not.
	for _, text := range []string{"X=16,Y=9", "X=12,Y=6"} {
		exact := text == "X=16,Y=9"
		m := mesh.MustParse(text)
		points := allCoords(m)
		for range 300 {
			spans := drawSpans(r, m)
			a, b := digit.Cover(spans...), digit.Cover(drawSpans(r, m)...)
			sum, rest := a.Plus(b), a.Minus(b)
			for claim, holds := range map[string]bool{
				"a cover has its spans":        determines(points, a, spans),
				"a cover has no more":          !exact || determines(points, spans, a),
				"a cover is in normal form":    slices.Equal(a, digit.Cover(a...)),
				"Size counts the values":       a.Size() == values(points, a...),
				"a sum has both":               determines(points, sum, slices.Concat(a, b)),
				"a sum has no more":            !exact || determines(points, slices.Concat(a, b), sum),
				"a sum has no order":           slices.Equal(sum, b.Plus(a)),
				"the rest is a part":           determines(points, a, rest),
				"the rest is independent":      values(points, slices.Concat(rest, b)...) == rest.Size()*b.Size(),
				"the rest is all that is left": !exact || rest.Size()*b.Size() == sum.Size(),
				"Has is sound":                 !a.Has(b) || determines(points, a, b),
				"Has is complete":              !exact || a.Has(b) == determines(points, a, b),
			} {
				if !holds {
					t.Fatalf("on %s, with a = %v from %v and b = %v, it is false that %s", m, a, spans, b, claim)
				}
			}
			checkIndexes(t, digit.Grid{Mesh: m}, a, points[r.IntN(len(points))])
		}
	}
}

// checkIndexes walks the group of the points that differ from start only in a set's digits.
func checkIndexes(t *testing.T, g digit.Grid, s digit.Set, start []int) {
	t.Helper()
	others := g.All().Minus(s)
	var axes uint32
	for index := range s.Size() {
		at := s.With(start, index)
		if s.Index(at) != index || others.Index(at) != others.Index(start) || !slices.Equal(s.With(at, s.Index(start)), start) {
			t.Fatalf("on %s, index %d of %v takes %v to %v", g.Mesh, index, s, start, at)
		}
		for axis := range at {
			if at[axis] != start[axis] {
				axes |= 1 << axis
			}
		}
	}
	if axes != s.Axes() {
		t.Fatalf("%v moves along the axes %b, but says %b", s, axes, s.Axes())
	}
}

func TestUsageAgainstElements(t *testing.T) {
	r := rand.New(rand.NewPCG(4, 4))
	copied := 0
	for range 1500 {
		g := digit.Grid{Mesh: layouttest.Mesh(r)}
		shape := []int64{1 + r.Int64N(13), 1 + r.Int64N(13)}
		l := layouttest.Layout(r, g.Mesh, shape)
		usage := g.Usage(l.Sharding(), shape)
		// Of the ranks that hold an element, exactly one is first along the unused digits and along those of its copies.
		owners := make([]int, shape[0]*shape[1])
		byDigits := map[[2]int64]string{}
		for _, shard := range l.Shards() {
			coords, _ := g.Coords(shard.Rank)
			for d, ranges := range shard.Dims {
				key := [2]int64{int64(d), usage.Dims[d].Index(coords)}
				if earlier, seen := byDigits[key]; seen && earlier != fmt.Sprint(ranges) {
					t.Fatalf("%s of %v on %s: dim %d depends on more than %v", l, shape, g.Mesh, d, usage.Dims[d])
				}
				byDigits[key] = fmt.Sprint(ranges)
			}
			for _, i := range layouttest.Indexes(shape, shard) {
				if isFirstHolder(g, usage, coords, []int64{i / shape[1], i % shape[1]}) {
					owners[i]++
				}
			}
		}
		if slices.Min(owners) != 1 || slices.Max(owners) != 1 {
			t.Fatalf("%s of %v on %s: by %+v the elements have %v owners", l, shape, g.Mesh, usage, owners)
		}
		for _, c := range usage.Copied {
			copied++
			if most := mostHeld(l, c); c.Most != most {
				t.Fatalf("%s of %v on %s: a rank holds up to %d of %+v", l, shape, g.Mesh, most, c)
			}
		}
	}
	if copied < 50 {
		t.Errorf("only %d segments were copied", copied)
	}
}

func isFirstHolder(g digit.Grid, usage *digit.Usage, coords []int, index []int64) bool {
	isLaterCopy := func(c digit.Copied) bool {
		return c.Start <= index[c.Dim] && index[c.Dim] < c.Stop && c.Along.Index(coords) > 0
	}
	return g.All().Minus(usage.Used()).Index(coords) == 0 && !slices.ContainsFunc(usage.Copied, isLaterCopy)
}

func mostHeld(l *distattr.Layout, c digit.Copied) (most int64) {
	for _, shard := range l.Shards() {
		var held int64
		for _, r := range shard.Dims[c.Dim] {
			held += max(0, min(r.Stop, c.Stop)-max(r.Start, c.Start))
		}
		most = max(most, held)
	}
	return most
}

func TestUsageOfPartialAxes(t *testing.T) {
	g := digit.Grid{Mesh: mesh.MustParse("X=2,Y=3,Z=5")}
	// The sizes are those of the partial, averaged, nonlinear and used digits.
	for _, c := range []struct {
		partial []distattr.Partial
		want    string
	}{
		{nil, "1 1 1 2"},
		{[]distattr.Partial{{Part: distattr.Part{Axis: 1}}}, "3 1 1 6"},
		{[]distattr.Partial{{Part: distattr.Part{Axis: 1}}, {Part: distattr.Part{Axis: 2}, Op: distattr.Avg}}, "15 5 1 30"},
		{[]distattr.Partial{{Part: distattr.Part{Axis: 2}, Op: distattr.Max}}, "5 1 5 10"},
	} {
		s, err := distattr.Parse("[X]", g.Mesh, 1)
		if err != nil {
			t.Fatal(err)
		}
		s.Partial = c.partial
		u := g.Usage(s, []int64{4})
		got := fmt.Sprint(u.Partial.Size(), u.Averaged.Size(), u.Nonlinear.Size(), u.Used().Size())
		if got != c.want || len(u.Nonlinear) > 0 && u.NonlinearOp != distattr.Max {
			t.Errorf("%s: got %s and %v, want %s", s.Text(g.Mesh), got, u.NonlinearOp, c.want)
		}
	}
}
