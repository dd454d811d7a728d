package weights

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/internal/weights/weightstest"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func stated(t testing.TB, prog *program.Program, text string) *plan.Plan {
	return must(must(plan.Prepare(prog)).AsStated(t.Context(), must(plan.ParseSpec([]byte(text)))))
}

func checkpointOf(t testing.TB, tensors ...weightstest.Tensor) string {
	path := filepath.Join(t.TempDir(), "w.safetensors")
	weightstest.Write(t, path, tensors...)
	return path
}

// targetsOf allocates ranks. The caller closes the regions.
func targetsOf(t testing.TB, m *gpu.Manager, c *Checkpoint, p *plan.Plan, ranks []int) (targets []Target, err error) {
	var views []*plan.RankView
	for _, rank := range ranks {
		views = append(views, must(p.Rank(rank)))
	}
	fills, err := c.Fills(t.Context(), p, views)
	for i, f := range fills {
		targets = append(targets, Target{m, must(m.NewRegion(views[i].VariableRegionBytes)), slices.Collect(maps.Values(f))})
	}
	return targets, err
}

// loaded returns each rank's whole region, and the bytes read.
func loaded(
	t testing.TB, m *gpu.Manager, path string, p *plan.Plan, ranks []int, chunkBytes int64,
) (regions [][]byte, read int64, err error) {
	c, err := Open(path)
	if err != nil {
		return nil, 0, err
	}
	defer c.Close()
	targets, err := targetsOf(t, m, c, p, ranks)
	var progress Progress
	if err == nil {
		err = c.load(t.Context(), targets, &progress, chunkBytes)
	}
	for _, target := range targets {
		data := make([]byte, target.Region.Size())
		must(0, m.Read(data, target.Region.Addr()))
		must(0, target.Region.Close())
		regions = append(regions, data)
	}
	return regions, progress.Read.Load(), err
}

// reorder returns an array with its dim order[i] as dim i.
func reorder(values, shape []int64, order []int) (out, outShape []int64) {
	strides, indexes := denseStrides(shape, nil, 1), []int64{0}
	for _, dim := range order {
		var next []int64
		for _, at := range indexes {
			for i := range shape[dim] {
				next = append(next, at+i*strides[dim])
			}
		}
		indexes, outShape = next, append(outShape, shape[dim])
	}
	for _, at := range indexes {
		out = append(out, values[at])
	}
	return out, outShape
}

// randomSources cuts a tensor whose elements are their indexes into the
// tensors of a checkpoint, and returns the entry that joins them again.
func randomSources(r *rand.Rand, shape []int64) (tensors []weightstest.Tensor, entry string) {
	start := make([]int64, len(shape))
	if len(shape) == 0 || slices.Contains(shape, 0) {
		return []weightstest.Tensor{weightstest.Counting("a", 0, shape...)}, "{rename: a, cast: true}"
	}
	dim, stack, rank := r.IntN(len(shape)), r.IntN(3) == 0, len(shape)
	if stack {
		rank--
	}
	order := r.Perm(rank)
	var names, transpose []string
	for size := slices.Clone(shape); start[dim] < shape[dim]; start[dim] += size[dim] {
		size[dim] = 1
		if !stack {
			size[dim] += r.Int64N(shape[dim] - start[dim])
		}
		partShape := slices.Clone(size)
		if stack {
			partShape = slices.Delete(partShape, dim, dim+1)
		}
		values, fileShape := reorder(layouttest.Box(shape, start, size), partShape, order)
		names = append(names, fmt.Sprint("s", len(names)))
		tensors = append(tensors, weightstest.Tensor{
			Name: names[len(names)-1], DType: "I32", Shape: fileShape, Data: weightstest.Int32s(values),
		})
	}
	for i := range order {
		transpose = append(transpose, fmt.Sprint(slices.Index(order, i)))
	}
	return tensors, fmt.Sprintf("{%s: [%s], dim: %d, transpose: [%s], cast: true}",
		map[bool]string{true: "stack", false: "concat"}[stack], strings.Join(names, ", "), dim, strings.Join(transpose, ", "))
}

func TestLoadsEveryElementOnce(t *testing.T) {
	gputest.EachBackend(t, 1<<30, func(t *testing.T, dev gpu.Device) {
		m, r, path := must(gpu.NewManager(dev, nil)), rand.New(rand.NewPCG(7, 1)), checkpointOf(t)
		defer m.Close()
		for range map[bool]int{true: 600, false: 100}[dev.Info().Host] {
			shape := layouttest.Shape(r)
			l, stored := layouttest.Layout(r, layouttest.Mesh(r), shape), r.Perm(len(shape))
			tensors, entry := randomSources(r, shape)
			weightstest.Write(t, path, tensors...)
			if r.IntN(2) == 0 {
				slices.Sort(stored)
			}
			_, storedShape := reorder(layouttest.Box(shape, make([]int64, len(shape)), shape), shape, stored)
			dtype, prog := []program.DType{program.Int32, program.Int32, program.Int16, program.Int64}[r.IntN(4)], &program.Program{}
			v := prog.AddVar("val_1", program.Parameter, dtype, storedShape...)
			v.OriginalName, v.OriginalDims = "w", stored
			text := fmt.Sprintf("{mesh: %q, shard: {w: %q}, sources: {w: %s}}", l.Mesh(), l, entry)
			ranks := l.Mesh().ProcessIDs()[r.IntN(l.Mesh().Size()):]
			regions, read, err := loaded(t, m, path, stated(t, prog, text), ranks, 8<<r.IntN(12))
			if err != nil {
				t.Fatalf("%v %s: %v", shape, text, err)
			}
			needed := map[int64]bool{}
			for i, rank := range ranks {
				shard, _ := l.Shard(rank)
				values, _ := reorder(layouttest.Indexes(shape, shard), shard.Shape(), stored)
				want := make([]byte, len(regions[i]))
				for k, value := range values {
					needed[value] = true
					copy(want[k*dtype.Bits()/8:], []byte{byte(value), byte(value >> 8)})
				}
				if !bytes.Equal(regions[i], want) {
					t.Fatalf("%s%v stored as %v, %s: rank %d is wrong", dtype, shape, stored, text, rank)
				}
			}
			if read != 4*int64(len(needed)) {
				t.Fatalf("%v %s: read %d bytes for %d elements", shape, text, read, len(needed))
			}
		}
	})
}

// checkCounting checks the regions of a plan whose tensors were all loaded from a [weightstest.Counting] that starts at 0.
func checkCounting(t *testing.T, p *plan.Plan, regions [][]byte) {
	t.Helper()
	for rank, region := range regions {
		for _, view := range must(p.Rank(rank)).Tensors {
			shard, _ := must(p.Layout(view.Name)).Shard(rank)
			if !bytes.Equal(region[view.Offset:][:view.Bytes], weightstest.Int32s(layouttest.Indexes(view.Shape, shard))) {
				t.Errorf("%s is wrong on rank %d", view.Name, rank)
			}
		}
	}
}

// The shards are large enough to be written through a host device's files.
func TestLoadsLargeAndTiedTensors(t *testing.T) {
	path := checkpointOf(t, weightstest.Counting("embed", 0, 700, 601))
	prog := &program.Program{}
	prog.AddVar("head", program.Parameter, program.Int32, 700, 601).Aliases = []string{"embed"}
	prog.AddVar("embed_again", program.Parameter, program.Int32, 700, 601)
	p := stated(t, prog, "{mesh: tp=3, shard: {head: [tp, _], embed_again: [_, tp]}, sources: {embed_again: embed}}")
	gputest.EachBackend(t, 1<<30, func(t *testing.T, dev gpu.Device) {
		m := must(gpu.NewManager(dev, nil))
		defer m.Close()
		regions, read, err := loaded(t, m, path, p, p.Ranks(), 256<<10)
		if err != nil || read != 700*601*4 {
			t.Fatalf("read %d bytes: %v", read, err)
		}
		checkCounting(t, p, regions)
	})
}

func TestSubByteAndBadCheckpoints(t *testing.T) {
	path := checkpointOf(t, weightstest.Tensor{Name: "q", DType: "F4", Shape: []int64{2, 4}, Data: []byte{1, 2, 3, 4}},
		weightstest.Counting("w", 0, 4, 2))
	short := filepath.Join(t.TempDir(), "short.safetensors")
	must(0, os.WriteFile(short, must(os.ReadFile(path))[:must(os.Stat(path)).Size()-1], 0o600))
	index := filepath.Join(t.TempDir(), "m.safetensors.index.json")
	must(0, os.WriteFile(index, []byte(`{"weight_map": {"w": "../w.safetensors"}}`), 0o600))
	m := must(gpu.NewManager(gputest.NewStandIn(t, gputest.Options{}).Open(t, 0), nil))
	defer m.Close()
	regions, _, err := loaded(t, m, path,
		stated(t, nil, `{mesh: x=2, tensors: {q: "parameter f4[2,4]"}, shard: {q: [_, x]}}`), []int{1}, 64)
	if err != nil || !bytes.HasPrefix(regions[0], []byte{2, 4, 0}) {
		t.Errorf("4-bit columns: %v", err)
	}
	for _, c := range [][3]string{
		{path, `tensors: {q: "parameter f4[2,4]"}, shard: {q: [_, x(sizes=1+3)]}`,
			`"q": a shard of float4_e2m1[2 4] must be cut between whole bytes`},
		{path, `tensors: {ww: "parameter i32[4,2]"}`, `no tensor "ww" (nearest: "w"`},
		{path, `tensors: {w: "parameter i32[2,4]"}`, `tensor "w": it has shape [2 4], but its source "w" has shape [4 2]`},
		{path, `tensors: {w: "parameter f32[4,2]"}`, `tensor "w": it is float32, but its source "w" is int32`},
		{path, `tensors: {w: "parameter f32[4,2]"}, sources: {w: {cast: true}}`, `int32 cannot be cast to float32`},
		{short, ``, `truncated: tensor "w" ends at byte`},
		{index, ``, `outside its folder`},
	} {
		if _, read, err := loaded(t, m, c[0], stated(t, nil, "{mesh: x=2, "+c[1]+"}"), []int{0}, 64); err == nil ||
			read > 0 || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s: read %d bytes and got %v, want %s", c[1], read, err, c[2])
		}
	}
}

func TestFailuresWhileLoading(t *testing.T) {
	standIn := gputest.NewStandIn(t, gputest.Options{})
	m, path := must(gpu.NewManager(standIn.Open(t, 0), nil)), checkpointOf(t, weightstest.Counting("w", 0, 8, 8))
	defer m.Close()
	c := must(Open(path))
	defer c.Close()
	targets := must(targetsOf(t, m, c, stated(t, nil, `{mesh: x=2, tensors: {w: "i32[8,8]"}, shard: {w: [_, x]}}`), []int{0, 1}))
	before := standIn.Calls()
	must(0, c.load(t.Context(), targets, &Progress{}, 64))
	for skip := range standIn.Calls() - before {
		standIn.Fail(skip, 1, 999)
		if c.load(t.Context(), targets, &Progress{}, 64) == nil {
			t.Errorf("a failure of driver call %d went unnoticed", skip)
		}
	}
	standIn.Fail(0, 0, 0)
	must(0, os.Truncate(path, must(os.Stat(path)).Size()-4))
	if err := c.Load(t.Context(), targets, &Progress{}); err == nil || !strings.Contains(err.Error(), `cut short while tensor "w"`) {
		t.Errorf("got %v for a file that shrank", err)
	}
}
