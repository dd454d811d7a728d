package pack

import (
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

func conflict(a, b Buffer) bool {
	return a.Size > 0 && b.Size > 0 && max(a.Start, b.Start) < min(a.End, b.End)
}

// check verifies a result by sweeping over the buffers, with none of the packer's code.
func check(t testing.TB, buffers []Buffer, res Result) {
	t.Helper()
	order := make([]int, len(buffers))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(i, j int) int { return buffers[i].Start - buffers[j].Start })
	var live []int
	var height, bound int64
	for _, i := range order {
		b, at := buffers[i], res.Offsets[i]
		if b.Size == 0 || b.Start == b.End {
			continue
		}
		live = slices.DeleteFunc(live, func(j int) bool { return !conflict(b, buffers[j]) })
		load := b.Size
		for _, j := range live {
			load += buffers[j].Size
			if at < res.Offsets[j]+buffers[j].Size && res.Offsets[j] < at+b.Size {
				t.Fatalf("%v at %d overlaps %v at %d", b, at, buffers[j], res.Offsets[j])
			}
		}
		if at < 0 {
			t.Fatalf("%v lies at %d", b, at)
		}
		live = append(live, i)
		height, bound = max(height, at+b.Size), max(bound, load)
	}
	if res.Height != height || res.LowerBound != bound {
		t.Fatalf("height %d and bound %d, want %d and %d", res.Height, res.LowerBound, height, bound)
	}
}

func mustPack(t testing.TB, buffers []Buffer, opts Options) Result {
	t.Helper()
	res, err := Pack(context.Background(), buffers, opts)
	if err != nil {
		t.Fatal(err)
	}
	return res
}

func random(rng *rand.Rand, n, times int, sizes, unit int64) []Buffer {
	buffers := make([]Buffer, n)
	for i := range buffers {
		start := rng.IntN(times) - 3
		buffers[i] = Buffer{start, start + rng.IntN(times/2+1), unit * rng.Int64N(sizes)}
	}
	return buffers
}

func TestRandomPackingsAreValidAlignedAndRepeatable(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	for round := range 200 {
		buffers := random(rng, rng.IntN(80), 1+rng.IntN(1<<(2+round%12)), 40, 512)
		res := mustPack(t, buffers, Options{Steps: 100_000})
		check(t, buffers, res)
		if slices.ContainsFunc(res.Offsets, func(o int64) bool { return o%512 != 0 }) {
			t.Fatalf("offsets %v are not aligned", res.Offsets)
		}
		if again := mustPack(t, buffers, Options{Steps: 100_000}); !slices.Equal(res.Offsets, again.Offsets) {
			t.Fatalf("two runs differ on %v", buffers)
		}
	}
}

// fits tries every offset for every buffer.
func fits(buffers []Buffer, offsets []int64, height int64) bool {
	i := len(offsets)
	if i == len(buffers) {
		return true
	}
next:
	for at := int64(0); at+buffers[i].Size <= height; at++ {
		for j, o := range offsets {
			if conflict(buffers[i], buffers[j]) && at < o+buffers[j].Size && o < at+buffers[i].Size {
				continue next
			}
		}
		if fits(buffers, append(offsets, at), height) {
			return true
		}
	}
	return false
}

// tight makes buffers that keep exactly height bytes alive at every moment,
// which is where the lower bound is sometimes out of reach.
func tight(rng *rand.Rand, times int, height int64) []Buffer {
	var buffers []Buffer
	for now := range times {
		free := height
		for _, b := range buffers {
			if b.End > now {
				free -= b.Size
			}
		}
		for free > 0 {
			size := 1 + rng.Int64N(min(free, 3))
			buffers = append(buffers, Buffer{now, now + 1 + rng.IntN(3), size})
			free -= size
		}
	}
	return buffers
}

func TestExactAgreesWithBruteForce(t *testing.T) {
	rng := rand.New(rand.NewPCG(2, 2))
	answers := map[bool]int{}
	for range 1500 {
		buffers := tight(rng, 12, 5)
		if rng.IntN(2) == 0 {
			buffers = slices.Delete(buffers, 5, 6)
		}
		p := newProblem(buffers)
		l, ok := p.exact(p.bound, &allowance{left: math.MaxInt64})
		if want := fits(buffers, nil, p.bound); ok != want {
			t.Fatalf("%v in %d: found %v, brute force %v", buffers, p.bound, ok, want)
		}
		answers[ok]++
		if ok {
			res := Result{Offsets: make([]int64, len(buffers)), Height: p.bound, LowerBound: p.bound}
			for i, it := range p.items {
				res.Offsets[it.index] = l.offsets[i]
			}
			check(t, buffers, res)
		}
	}
	if answers[true] == 0 || answers[false] == 0 {
		t.Fatalf("the inputs must give both answers, got %v", answers)
	}
}

func TestBadInput(t *testing.T) {
	for want, buffers := range map[string][]Buffer{
		"buffer 1: size -1 is negative": {{0, 1, 1}, {0, 1, -1}},
		"[3,2) ends before it starts":   {{3, 2, 1}},
		"buffer 1: sizes overflow":      {{0, 1, 1}, {0, 1, math.MaxInt64}},
	} {
		if _, err := Pack(t.Context(), buffers, Options{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := Pack(t.Context(), nil, Options{Steps: -1}); err == nil {
		t.Error("negative steps were accepted")
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := Pack(ctx, []Buffer{{0, 1, 1}}, Options{}); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled: got %v", err)
	}
}

func TestExtremeTimes(t *testing.T) {
	res := mustPack(t, []Buffer{{math.MinInt, math.MaxInt, 4}, {math.MinInt, 0, 2}, {math.MaxInt - 1, math.MaxInt, 2}}, Options{})
	if res.Height != 6 {
		t.Errorf("height %d, want 6", res.Height)
	}
}

// transformer imitates a stack of equal layers. In training, half of each
// layer's buffers live until the mirrored point of a backward pass.
func transformer(n int, training bool) []Buffer {
	sizes := []int64{32, 1, 32, 8, 8, 256, 256, 32, 32, 112, 112, 112, 32}
	lives := []int{9, 2, 4, 3, 4, 2, 2, 2, 6, 3, 2, 2, 2}
	buffers := make([]Buffer, n)
	for i := range buffers {
		k := i % len(sizes)
		buffers[i] = Buffer{i, i + lives[k], sizes[k] << 20}
		if training && i < n/2 && k%2 == 0 {
			buffers[i].End = n - i + lives[k]
		}
	}
	return buffers
}

func TestTransformersAreWithinOnePercent(t *testing.T) {
	for _, training := range []bool{false, true} {
		buffers := transformer(4000, training)
		res := mustPack(t, buffers, Options{})
		check(t, buffers, res)
		if excess(res) > 1 {
			t.Errorf("training=%v: %.2f%% over the bound", training, excess(res))
		}
	}
}

func excess(res Result) float64 {
	return 100 * float64(res.Height-res.LowerBound) / float64(res.LowerBound)
}

func corpus(t testing.TB, pattern string) []string {
	root := os.Getenv("DISTATTR_CORPUS")
	if root == "" {
		t.Skip("DISTATTR_CORPUS is not set")
	}
	files, _ := filepath.Glob(filepath.Join(root, "data", "packing", pattern))
	if len(files) == 0 {
		t.Fatalf("no data/packing/%s under %s", pattern, root)
	}
	return files
}

func readTrace(t testing.TB, path string) []Buffer {
	f, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	rows, err := csv.NewReader(f).ReadAll()
	if err != nil {
		t.Fatal(err)
	}
	var buffers []Buffer
	for _, row := range rows[1:] {
		var v [3]int64
		for k := range v {
			v[k], err = strconv.ParseInt(row[k+1], 10, 64)
			if err != nil {
				t.Fatal(err)
			}
		}
		buffers = append(buffers, Buffer{int(v[0]), int(v[1]), v[2]})
	}
	return buffers
}

func TestModelTraces(t *testing.T) {
	for _, path := range corpus(t, "models/*.csv") {
		buffers := readTrace(t, path)
		res := mustPack(t, buffers, Options{})
		check(t, buffers, res)
		if excess(res) > 1 {
			t.Errorf("%s: %.2f%% over the bound", filepath.Base(path), excess(res))
		}
	}
}

func benchmark(b *testing.B, buffers []Buffer, opts Options) Result {
	var res Result
	for b.Loop() {
		res = mustPack(b, buffers, opts)
	}
	check(b, buffers, res)
	b.ReportMetric(excess(res), "%over")
	return res
}

func BenchmarkTransformer(b *testing.B) {
	for _, training := range []bool{false, true} {
		for _, n := range []int{20_000, 200_000} {
			b.Run(fmt.Sprintf("training=%v/%d", training, n), func(b *testing.B) { benchmark(b, transformer(n, training), Options{}) })
		}
	}
}

func BenchmarkModelTraces(b *testing.B) {
	for _, path := range corpus(b, "models/*.csv") {
		b.Run(filepath.Base(path), func(b *testing.B) { benchmark(b, readTrace(b, path), Options{}) })
	}
}

// BenchmarkMiniMalloc allows each file 20 to 30 s: run it with -benchtime 1x.
func BenchmarkMiniMalloc(b *testing.B) {
	const capacity = 1 << 20
	for _, path := range corpus(b, "minimalloc/?.1048576.csv") {
		b.Run(filepath.Base(path)[:1], func(b *testing.B) {
			fit := 0.0
			if benchmark(b, readTrace(b, path), Options{Capacity: capacity, Steps: 20_000_000_000}).Height <= capacity {
				fit = 1
			}
			b.ReportMetric(fit, "fits")
		})
	}
}
