package distattr_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/mesh"
)

func Example() {
	l, err := distattr.ParseLayout(mesh.MustParse("tp=2"), []int64{12, 4}, "[tp(blocks=3), _]")
	if err != nil {
		panic(err)
	}
	for _, shard := range l.Shards() {
		fmt.Println(shard.Rank, shard.Shape(), shard.Dims[0])
	}
	// Output:
	// 0 [6 4] [{0 2} {4 6} {8 10}]
	// 1 [6 4] [{2 4} {6 8} {10 12}]
}

func layout(t testing.TB, m string, sharding string, shape ...int64) *distattr.Layout {
	t.Helper()
	l, err := distattr.ParseLayout(mesh.MustParse(m), shape, sharding)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

// lastDim writes each rank's ranges of the last dim.
func lastDim(l *distattr.Layout) string {
	var ranks []string
	for _, s := range l.Shards() {
		ranks = append(ranks, strings.NewReplacer("[", "", "]", "", "{", "", "}", "", "} {", "+", " ", ":").Replace(
			strings.ReplaceAll(fmt.Sprint(s.Dims[len(s.Dims)-1]), "} {", "+")))
	}
	return strings.Join(ranks, " ")
}

func TestNotation(t *testing.T) {
	for _, c := range []struct {
		mesh, sharding string
		shape          []int64
		want           string
	}{
		{"dp=2,tp=2", "[dp*tp]", []int64{10}, "0:3 3:6 6:9 9:10"},
		{"dp=2,tp=2", "[dp/tp]", []int64{10}, "0:3 3:5 5:8 8:10"},
		{"dp=2,tp=2", "[tp/dp]", []int64{5}, "0:2 3:4 2:3 4:5"},
		{"tp=4", "[tp]", []int64{5}, "0:2 2:4 4:5 "},
		{"tp=4", "[tp(balanced)]", []int64{10}, "0:3 3:6 6:8 8:10"},
		{"x=2", "[_, x]", []int64{3, 9}, "0:5 5:9"},
		{"x=4", "[_, x(sizes=2+3+4+5)]", []int64{2, 14}, "0:2 2:5 5:9 9:14"},
		{"tp=2", "[tp(blocks=3)]", []int64{12}, "0:2+4:6+8:10 2:4+6:8+10:12"},
		{"tp=4", "[tp(blocks=3)]", []int64{10}, "0:1+4:5+8:9 1:2+5:6+9:10 2:3+6:7 3:4+7:8"},
		{"tp=2", "[tp(unit=4)]", []int64{10}, "0:8 8:10"},
		{"tp=4", "[tp:2]", []int64{4}, "0:2 0:2 2:4 2:4"},
		{"tp=4", "[tp:2:2]", []int64{4}, "0:2 2:4 0:2 2:4"},
		{"tp=4", "[8@tp + 4@tp:2 + 1@_]", []int64{13}, "0:2+8:10+12:13 2:4+8:10+12:13 4:6+10:13 6:8+10:13"},
		{"tp=2", "[auto] partial(tp=max)", []int64{3}, "0:3 0:3"},
	} {
		l := layout(t, c.mesh, c.sharding, c.shape...)
		if got := lastDim(l); got != c.want || l.String() != c.sharding {
			t.Errorf("%s of %v on %s: got %s as %s, want %s", c.sharding, c.shape, c.mesh, got, l, c.want)
		}
	}
}

func TestAnEmptyPieceIsNoCopy(t *testing.T) {
	if got := lastDim(layout(t, "x=30", "[x]", 512)); !strings.HasPrefix(got, "0:18 18:36") ||
		!strings.HasSuffix(got, " 486:504 504:512 ") {
		t.Error(got)
	}
}

func TestLocalShapesAreTheRanksOwn(t *testing.T) {
	shards := layout(t, "x=2", "[_, x]", 3, 9).Shards()
	if got := fmt.Sprint(shards[0].Shape(), shards[1].Shape()); got != "[3 5] [3 4]" {
		t.Error(got)
	}
}

func TestBalancedUnits(t *testing.T) {
	for rank, s := range layout(t, "tp=32", "[tp(unit=128 balanced)]", 18432).Shards() {
		if want := int64(640 - rank/16*128); s.Shape()[0] != want {
			t.Errorf("rank %d holds %d rows, want %d", rank, s.Shape()[0], want)
		}
	}
}

func TestEqualLayouts(t *testing.T) {
	for _, c := range []struct {
		a, b  string
		size  int64
		equal bool
	}{
		{"[tp:8*tp:8:2]", "[tp]", 32, true},
		{"[dp/tp]", "[dp*tp]", 64, true},
		{"[dp/tp]", "[dp*tp]", 70, false},
		{"[dp(blocks=16)/tp]", "[tp*dp]", 64, true},
		{"[16@tp + 16@tp]", "[tp(blocks=2)]", 32, true},
		{"[_] partial(tp:8 tp:8:2)", "[_] partial(tp)", 4, true},
		{"[_] partial(tp)", "[_] partial(tp=max)", 4, false},
		{"[_] partial(tp)", "[_]", 4, false},
	} {
		if layout(t, "dp=2,tp=16", c.a, c.size).Equal(layout(t, "dp=2,tp=16", c.b, c.size)) != c.equal {
			t.Errorf("%s and %s on %d: want equal = %t", c.a, c.b, c.size, c.equal)
		}
	}
}

type peerCase struct {
	Shape []int64
	Mesh  struct {
		Shape []int
		Names []string
		IDs   []int `json:"process_ids"`
	}
	Placements, Short, Spec, HLO, Sdy string
	SdyMesh                           string `json:"sdy_mesh"`
	Ranks                             []struct {
		ID     int
		Local  []int64 `json:"local_shape"`
		Ranges [][][2]int64
	}
}

func TestPeersCases(t *testing.T) {
	cases := append(corpus.Read[peerCase](t, "layout", "torch.jsonl"), corpus.Read[peerCase](t, "layout", "jax.jsonl")...)
	if len(cases) != 1200 {
		t.Fatalf("the corpus has %d cases", len(cases))
	}
	for _, c := range cases {
		var axes []mesh.Axis
		for i, name := range c.Mesh.Names {
			axes = append(axes, mesh.Axis{Name: name, Size: c.Mesh.Shape[i]})
		}
		m, err := mesh.New(axes, c.Mesh.IDs)
		if err != nil {
			t.Fatal(err)
		}
		var want []distattr.Shard
		for _, r := range c.Ranks {
			s := distattr.Shard{Rank: r.ID, Dims: make([][]distattr.Range, len(r.Ranges))}
			for d, ranges := range r.Ranges {
				for _, pair := range ranges {
					s.Dims[d] = append(s.Dims[d], distattr.Range{Start: pair[0], Stop: pair[1]})
				}
			}
			want = append(want, s)
			if !slices.Equal(s.Shape(), r.Local) {
				t.Fatalf("local shape %v, want %v", s.Shape(), r.Local)
			}
		}
		spellings := []string{c.Placements, c.Short}
		if c.Spec != "" {
			spellings = []string{c.Spec, c.HLO, c.Sdy, c.SdyMesh + "\n" + c.Sdy}
		}
		var first *distattr.Layout
		for _, text := range spellings {
			l, err := distattr.ParseLayout(m, c.Shape, text)
			if err != nil {
				t.Fatalf("%s on %s: %v", text, m, err)
			}
			if diff := cmp.Diff(want, l.Shards(), cmpopts.EquateEmpty()); diff != "" {
				t.Fatalf("%s of %v on %s:\n%s", text, c.Shape, m, diff)
			}
			if first == nil {
				first = l
			}
			if partial := strings.Contains(c.Placements+c.Spec, "Partial") || strings.Contains(c.Spec, "unreduced"); !l.Equal(first) ||
				partial != (len(first.Sharding().Partial) > 0) {
				t.Fatalf("%s reads as %s, but %s as %s", text, l, spellings[0], first)
			}
		}
	}
}

// naive deals out a dim's indexes one by one.
func naive(m mesh.Mesh, coords []int, d distattr.Dim, n int64) (held []int64) {
	segments := d.Segments
	if segments == nil {
		segments = []distattr.Segment{{Size: n, Cuts: d.Cuts}}
	}
	var next int64
	for _, seg := range segments {
		var items []int64
		for range seg.Size {
			items, next = append(items, next), next+1
		}
		for _, c := range seg.Cuts {
			me, ways := 0, 1
			for _, p := range c.Axes {
				coord, size := coords[p.Axis], m.Axis(p.Axis).Size
				if p.Size > 0 {
					coord, size = coord*p.Major*p.Size/size%p.Size, p.Size
				}
				me, ways = me*size+coord, ways*size
			}
			var kept []int64
			blocks := int(max(c.Blocks, 1))
			for block := range slices.Chunk(items, max((len(items)+blocks-1)/blocks, 1)) {
				units := slices.Collect(slices.Chunk(block, int(max(c.Unit, 1))))
				shares := slices.Repeat([]int{(len(units) + ways - 1) / ways}, ways)
				if c.Balanced {
					clear(shares)
					for i := range units {
						shares[i%ways]++
					}
				}
				owner := 0
				for _, unit := range units {
					for shares[owner] == 0 {
						owner++
					}
					shares[owner]--
					if owner == me {
						kept = append(kept, unit...)
					}
				}
			}
			items = kept
		}
		held = append(held, items...)
	}
	return held
}

func TestGeometryAgainstANaiveTwin(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for range 1500 {
		m, shape := layouttest.Mesh(r), layouttest.Shape(r)
		for i := range shape {
			shape[i] *= 1 + r.Int64N(5)
		}
		l := layouttest.Layout(r, m, shape)
		least, most := slices.Clone(shape), make([]int64, len(shape))
		for _, s := range l.Shards() {
			coords, _ := m.Coords(s.Rank)
			alone, _ := l.Shard(s.Rank)
			local, _ := l.LocalShape(s.Rank)
			for i, d := range l.Sharding().Dims {
				got := layouttest.Indexes(shape[i:i+1], distattr.Shard{Dims: s.Dims[i : i+1]})
				want := naive(m, coords, d, shape[i])
				if !slices.Equal(got, want) || !slices.Equal(alone.Dims[i], s.Dims[i]) || local[i] != int64(len(want)) {
					t.Fatalf("%s of %v on %s, rank %d, dim %d: got %v of %d, want %v", l, shape, m, s.Rank, i, got, local[i], want)
				}
				least[i], most[i] = min(least[i], local[i]), max(most[i], local[i])
			}
		}
		if low, high := l.Bounds(); !slices.Equal(low, least) || !slices.Equal(high, most) {
			t.Fatalf("%s of %v on %s: bounds %v %v, want %v %v", l, shape, m, low, high, least, most)
		}
		if back, err := distattr.Parse(l.String(), m, len(shape)); err != nil || !back.Equal(l.Sharding()) {
			t.Fatalf("%s reads back as %s, %v", l, back.Text(m), err)
		}
	}
}

func BenchmarkShards(b *testing.B) {
	m := mesh.MustParse("x=128,y=16,z=8")
	for b.Loop() {
		l, _ := distattr.ParseLayout(m, []int64{16384, 8192}, "[x*y, z]")
		l.Shards()
	}
}

func BenchmarkShard(b *testing.B) {
	for _, m := range []string{"x=2,y=2,z=2", "x=128,y=16,z=8", "x=2048,y=64,z=8"} {
		l := layout(b, m, "[x*y, z]", 1<<20, 8192)
		b.Run(fmt.Sprint(l.Mesh().Size()), func(b *testing.B) {
			for b.Loop() {
				l.Shard(l.Mesh().Size() - 1)
			}
		})
	}
}
