package reshard_test

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/mesh"
)

var float32s = reshard.Options{Bits: 32, Borrow: true}

// An array holds each rank's elements by their index in the whole tensor.
type array map[int]map[int64]int64

// group lists the ranks that differ from rank only along the parts.
func group(m mesh.Mesh, rank int, parts []distattr.Part) []int {
	rest := func(id int) []int {
		coords, _ := m.Coords(id)
		others := slices.Clone(coords)
		for _, p := range parts {
			coord, size := p.Coord(m, coords)
			others[p.Axis] -= coord * (m.Axis(p.Axis).Size / max(p.Major, 1) / size)
		}
		return others
	}
	return slices.DeleteFunc(m.ProcessIDs(), func(id int) bool { return !slices.Equal(rest(id), rest(rank)) })
}

func partialParts(l *distattr.Layout) (parts []distattr.Part) {
	for _, p := range l.Sharding().Partial {
		parts = append(parts, p.Part)
	}
	return parts
}

// fill gives every term of every element a value of its own.
func fill(l *distattr.Layout) array {
	a := array{}
	for _, s := range l.Shards() {
		term := int64(slices.Index(group(l.Mesh(), s.Rank, partialParts(l)), s.Rank))
		a[s.Rank] = map[int64]int64{}
		for _, i := range layouttest.Indexes(l.Shape(), s) {
			a[s.Rank][i] = (i*7919 + 13) * (term*term*31 + 1)
		}
	}
	return a
}

// reduced returns what each rank's elements sum to.
func (a array) reduced(l *distattr.Layout) array {
	out := array{}
	for rank := range a {
		out[rank] = map[int64]int64{}
		for _, member := range group(l.Mesh(), rank, partialParts(l)) {
			for i, v := range a[member] {
				out[rank][i] += v
			}
		}
	}
	return out
}

// run carries out one step, with only what its kind and its group allow.
func (a array) run(step reshard.Step, shape []int64) (array, error) {
	l, err := distattr.NewLayout(step.Mesh, shape, step.Sharding)
	if err != nil {
		return nil, err
	}
	out := array{}
	for _, s := range l.Shards() {
		members, indexes := group(step.Mesh, s.Rank, step.Parts), layouttest.Indexes(shape, s)
		if len(members) != step.Group && step.Kind != reshard.Send {
			return nil, fmt.Errorf("the group has %d ranks, not %d", len(members), step.Group)
		}
		switch step.Kind {
		case reshard.Slice, reshard.ToPartial:
			if step.Kind == reshard.ToPartial && members[0] != s.Rank {
				out[s.Rank] = map[int64]int64{}
				for _, i := range indexes {
					out[s.Rank][i] = 0
				}
				continue
			}
			members = []int{s.Rank}
		case reshard.Permute:
			k := slices.IndexFunc(members, func(m int) bool { return slices.Equal(slices.Sorted(maps.Keys(a[m])), indexes) })
			members = members[max(k, 0) : k+1]
		}
		out[s.Rank] = map[int64]int64{}
		var received int64
		for _, i := range indexes {
			holders := slices.DeleteFunc(slices.Clone(members), func(m int) bool { _, ok := a[m][i]; return !ok })
			sums := step.Kind == reshard.AllReduce || step.Kind == reshard.ReduceScatter
			if len(holders) == 0 || sums && len(holders) != len(members) {
				return nil, fmt.Errorf("rank %d cannot get element %d", s.Rank, i)
			} else if !sums {
				holders = holders[:1]
			}
			for _, m := range holders {
				out[s.Rank][i] += a[m][i]
			}
			if _, had := a[s.Rank][i]; !had {
				received += 4
			}
		}
		if received > step.Recv || int64(4*len(indexes)) > step.Local {
			return nil, fmt.Errorf("rank %d receives %d bytes and holds %d elements, but the step says %d and %d bytes",
				s.Rank, received, len(indexes), step.Recv, step.Local)
		}
		if step.Kind == reshard.AllGather && len(out[s.Rank]) < len(a[s.Rank]) {
			return nil, fmt.Errorf("rank %d loses elements in a gather", s.Rank)
		}
	}
	return out, nil
}

// execute plans a reshard and proves it on arrays.
func execute(t *testing.T, from, to *distattr.Layout, o reshard.Options) []reshard.Step {
	t.Helper()
	steps, err := reshard.Plan(t.Context(), from, to, o)
	a := fill(from)
	sums := map[int64]int64{}
	for _, elements := range a.reduced(from) {
		maps.Copy(sums, elements)
	}
	for i := 0; i < len(steps) && err == nil; i++ {
		a, err = a.run(steps[i], from.Shape())
	}
	if err != nil {
		t.Fatalf("%v on %s from %s to %s by %s: %v", from.Shape(), from.Mesh(), from, to, describe(steps), err)
	}
	a = a.reduced(to)
	for _, s := range to.Shards() {
		indexes := layouttest.Indexes(to.Shape(), s)
		if len(indexes) != len(a[s.Rank]) || slices.ContainsFunc(indexes, func(i int64) bool { return a[s.Rank][i] != sums[i] }) {
			t.Fatalf("%v on %s from %s to %s by %s: rank %d ends wrong", from.Shape(), from.Mesh(), from, to, describe(steps), s.Rank)
		}
	}
	return steps
}

func describe(steps []reshard.Step) string {
	var parts []string
	for _, s := range steps {
		parts = append(parts, fmt.Sprintf("%s %s %d", s.Kind, s.Sharding.Text(s.Mesh), s.Recv))
	}
	return strings.Join(parts, "; ")
}

func received(steps []reshard.Step) (total int64) {
	for _, s := range steps {
		total += s.Recv
	}
	return total
}

func TestRandomReshardsOnArrays(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 3))
	for range 2500 {
		m, shape := layouttest.Mesh(r), layouttest.Shape(r)
		for i := range shape {
			if r.IntN(2) == 0 {
				shape[i] = []int64{4, 6, 8, 12}[r.IntN(4)]
			}
		}
		draw := func() *distattr.Layout {
			s := layouttest.Layout(r, m, shape).Sharding()
			for axis := range m.NumAxes() {
				tried := s.Clone()
				tried.Partial = append(tried.Partial, distattr.Partial{Part: distattr.Part{Axis: axis}})
				if r.IntN(3) == 0 && tried.Check(m, shape) == nil {
					s = tried
				}
			}
			l, _ := distattr.NewLayout(m, shape, s)
			return l
		}
		o := reshard.Options{Bits: 32, Borrow: r.IntN(2) == 0}
		if r.IntN(4) == 0 {
			o.Rates = []float64{1, 9, 3}[:m.NumAxes()]
		}
		execute(t, draw(), draw(), o)
	}
}

func layouts(t testing.TB, m, from, to string, shape ...int64) (a, b *distattr.Layout) {
	t.Helper()
	a, err := distattr.ParseLayout(mesh.MustParse(m), shape, from)
	if err == nil {
		b, err = distattr.ParseLayout(mesh.MustParse(m), shape, to)
	}
	if err != nil {
		t.Fatal(err)
	}
	return a, b
}

func TestKnownReshards(t *testing.T) {
	for _, c := range []struct {
		mesh, from, to string
		shape          []int64
		want           string
	}{
		{"x=2,y=2", "[x/y]", "[x*y]", []int64{8}, ""},
		{"x=4", "[_] partial(x)", "[_]", []int64{8}, "all_reduce [_] 48"},
		{"x=2,y=2", "[_] partial(x y)", "[x]", []int64{4}, "reduce_scatter [x] partial(y) 8; all_reduce [x] 8"},
		{"x=2,y=2", "[x, y]", "[_, _]", []int64{4, 4}, "all_gather [_, _] 48"},
		{"x=2,y=2", "[x, y]", "[y, x]", []int64{4, 4}, "permute [y, x] 16"},
		{"x=4", "[x, _]", "[_, x]", []int64{4, 4}, "all_to_all [_, x] 12"},
		{"x=4", "[x:2]", "[x]", []int64{8}, "slice [x] 0"},
		{"x=2", "[_]", "[_] partial(x)", []int64{8}, "to_partial [_] partial(x) 0"},
		{"x=2", "[x, _]", "[_, _]", []int64{1001, 16}, fmt.Sprint("all_gather [_, _] ", 501*16*4)},
		{"x=6", "[x:2, _]", "[_, x:3]", []int64{6, 6}, "all_gather [_, _] 72; slice [_, x:3] 0"},
	} {
		from, to := layouts(t, c.mesh, c.from, c.to, c.shape...)
		if got := describe(execute(t, from, to, float32s)); got != c.want {
			t.Errorf("%s to %s: got %q, want %q", c.from, c.to, got, c.want)
		}
	}
}

func TestNoStepHoldsTheWholeTensor(t *testing.T) {
	from, to := layouts(t, "x=4,y=2", "[y, _, x]", "[_, x*y, _]", 16, 16, 16)
	steps := execute(t, from, to, float32s)
	got := received(steps)
	if got < 448*4 || got > 640*4 || slices.ContainsFunc(steps, func(s reshard.Step) bool { return s.Local > 512*4 }) {
		t.Error(describe(steps))
	}
}

func TestPeakCap(t *testing.T) {
	from, to := layouts(t, "x=2", "[x]", "[x(blocks=3)]", 6)
	_, err := reshard.Plan(t.Context(), from, to, reshard.Options{Bits: 32, MaxPeak: 12})
	if err == nil || !strings.Contains(err.Error(), "within 12 bytes") {
		t.Errorf("got %v", err)
	}
	from, to = layouts(t, "x=2,y=4", "[x, y]", "[y, x]", 8, 8)
	capped := execute(t, from, to, reshard.Options{Bits: 32, MaxPeak: 32, Borrow: true})
	if slices.ContainsFunc(capped, func(s reshard.Step) bool { return s.Local > 32 }) {
		t.Error(describe(capped))
	}
}

func TestSlowAxesCarryLess(t *testing.T) {
	from, to := layouts(t, "slow=2,fast=4", "[slow, fast]", "[_, _]", 8, 8)
	want := "all_gather [_, fast] 32; all_gather [_, _] 192"
	if got := describe(execute(t, from, to, reshard.Options{Bits: 32, Rates: []float64{1, 10}})); got != want {
		t.Error(got)
	}
}

func TestManyAxesEnd(t *testing.T) {
	from, to := layouts(t, "a=2,b=2,c=2,d=2,e=2,f=2,g=2,h=2,i=2", "[a*b*c, d*e*f, g*h*i]", "[i*d*b, a*h*f, e*c*g]", 64, 64, 64)
	if steps, err := reshard.Plan(t.Context(), from, to, float32s); err != nil || len(steps) == 0 {
		t.Error(steps, err)
	}
}

type peerCase struct {
	Shape []int64
	Mesh  struct {
		Shape []int
		Names []string
	}
	Src, Dst struct {
		Dims    [][]string
		Partial []string
	}
	Bound  *int64 `json:"lower_bound_bytes"`
	Greedy *struct {
		Recv int64 `json:"recv_bytes"`
	} `json:"torch_greedy"`
	Graph *struct {
		Recv int64 `json:"recv_bytes"`
	} `json:"torch_graph"`
}

func (c peerCase) layouts(t testing.TB) (from, to *distattr.Layout) {
	var axes []string
	for i, name := range c.Mesh.Names {
		axes = append(axes, fmt.Sprint(name, "=", c.Mesh.Shape[i]))
	}
	text := func(dims [][]string, partial []string) string {
		return strings.ReplaceAll(fmt.Sprint(dims), " ", ",") + " partial(" + strings.Join(partial, " ") + ")"
	}
	return layouts(t, strings.Join(axes, ","), text(c.Src.Dims, c.Src.Partial), text(c.Dst.Dims, c.Dst.Partial), c.Shape...)
}

func TestAgainstThePeers(t *testing.T) {
	var logs, count float64
	for _, c := range corpus.Read[peerCase](t, "layout", "reshard.jsonl") {
		from, to := c.layouts(t)
		steps, err := reshard.Plan(t.Context(), from, to, float32s)
		if n, _ := distattr.Elements(c.Shape); n <= 1024 {
			execute(t, from, to, float32s)
		}
		got := received(steps)
		if err != nil || c.Greedy != nil && got > c.Greedy.Recv || c.Graph != nil && got > c.Graph.Recv ||
			c.Bound != nil && (got < *c.Bound || *c.Bound == 0 && got > 0) {
			t.Errorf("%s to %s on %s: %s, %v; PyTorch %v %v", from, to, from.Mesh(), describe(steps), err, c.Greedy, c.Graph)
		}
		if c.Bound != nil && *c.Bound > 0 {
			logs, count = logs+math.Log(float64(got)/float64(*c.Bound)), count+1
		}
	}
	mean := math.Exp(logs / count)
	t.Logf("geometric mean over the lower bound: %.3f in %v cases", mean, count)
	if !(mean < 1.26) {
		t.Error("the best of the peers, case by case, reaches 1.26")
	}
}

func BenchmarkSearch(b *testing.B) {
	var times []time.Duration
	cases := corpus.Read[peerCase](b, "layout", "reshard.jsonl")
	for b.Loop() {
		for _, c := range cases {
			from, to := c.layouts(b)
			start := time.Now()
			if _, err := reshard.Plan(b.Context(), from, to, float32s); err != nil {
				b.Fatal(err)
			}
			times = append(times, time.Since(start))
		}
	}
	slices.Sort(times)
	b.ReportMetric(float64(times[len(times)/2]), "median-ns")
	b.ReportMetric(float64(times[len(times)*99/100]), "p99-ns")
}
