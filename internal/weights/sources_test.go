package weights

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/internal/weights/weightstest"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// An array is a tensor of int32, whole.
type array struct{ shape, values []int64 }

func (a array) text() string { return "i32" + strings.ReplaceAll(fmt.Sprint(a.shape), " ", ",") }

// joined puts arrays of one shape together along a dim, and adds pad zeros to that dim.
func joined(how string, parts []array, dim int, pad int64) array {
	shape, count := slices.Clone(parts[0].shape), int64(len(parts))
	if how == "stack" {
		shape = slices.Insert(shape, dim, 1)
	}
	rows, inner := shape[dim], digit.Product(shape[dim+1:])
	shape[dim] = rows*count + pad
	out := array{shape: shape}
	for outer := range digit.Product(shape[:dim]) {
		for i := range rows * count {
			part, row := i/rows, i%rows
			if how == "interleave" {
				part, row = i%count, i/count
			}
			out.values = append(out.values, parts[part].values[(outer*rows+row)*inner:][:inner]...)
		}
		out.values = append(out.values, make([]int64, pad*inner)...)
	}
	return out
}

// randomJoin joins the parts, which are called p0, p1 and so on, in a random way and order.
func randomJoin(r *rand.Rand, parts []array, ways []string, mostPadding int64) (array, string) {
	how, dim, pad := ways[r.IntN(len(ways))], r.IntN(len(parts[0].shape)), r.Int64N(mostPadding+1)
	var names []string
	var ordered []array
	for _, i := range r.Perm(len(parts)) {
		names, ordered = append(names, fmt.Sprint("p", i)), append(ordered, parts[i])
	}
	return joined(how, ordered, dim, pad), fmt.Sprintf("{%s: [%s], dim: %d, pad: %t}", how, strings.Join(names, ", "), dim, pad > 0)
}

// writeSaved writes one tensor as a plan with these sources would save it.
func writeSaved(t *testing.T, path, name string, a array, sources string) {
	spec := &plan.Spec{Sources: must(plan.ParseSpec([]byte("sources: " + sources))).Sources}
	tensors := []safetensors.Tensor{{Name: name, DType: program.Int32, Shape: a.shape}}
	header := must(safetensors.Header(tensors, map[string]string{SourcesKey: protojson.Format(spec)}))
	must(0, os.WriteFile(path, append(header, weightstest.Int32s(a.values)...), 0o600))
}

// The parts come from a checkpoint that has them apart, or from one that a plan saved with them joined in another way.
func TestLoadsJoinedAndPaddedTensors(t *testing.T) {
	gputest.EachBackend(t, 1<<30, func(t *testing.T, dev gpu.Device) {
		m, r, path := must(gpu.NewManager(dev, nil)), rand.New(rand.NewPCG(11, 4)), checkpointOf(t)
		defer m.Close()
		for range map[bool]int{true: 600, false: 100}[dev.Info().Host] {
			shape := []int64{1 + r.Int64N(6), 1 + r.Int64N(6), 1 + r.Int64N(6)}[r.IntN(3):]
			var parts []array
			var apart []weightstest.Tensor
			for i := range 1 + r.Int64N(3) {
				part := array{shape: shape}
				for k := range digit.Product(shape) {
					part.values = append(part.values, 1+1000*i+k)
				}
				parts, apart = append(parts, part), append(apart, weightstest.Counting(fmt.Sprint("p", i), 1+1000*i, shape...))
			}
			weightstest.Write(t, path, apart...)
			var before string
			if r.IntN(2) == 0 {
				var saved array
				saved, before = randomJoin(r, parts, []string{"stack", "interleave"}, 0)
				writeSaved(t, path, "w", saved, "{w: "+before+"}")
			}
			want, entry := randomJoin(r, parts, []string{"concat", "stack", "interleave"}, 2)
			l := layouttest.Layout(r, layouttest.Mesh(r), want.shape)
			text := fmt.Sprintf("{mesh: %q, tensors: {w: %q}, shard: {w: %q}, sources: {w: %s}}", l.Mesh(), want.text(), l, entry)
			regions, _, err := loaded(t, m, path, stated(t, nil, text), l.Mesh().ProcessIDs(), 8<<r.IntN(8))
			if err != nil {
				t.Fatalf("%s from %s: %v", text, before, err)
			}
			for i, shard := range l.Shards() {
				var values []int64
				for _, index := range layouttest.Indexes(want.shape, shard) {
					values = append(values, want.values[index])
				}
				region := make([]byte, len(regions[i]))
				copy(region, weightstest.Int32s(values))
				if !bytes.Equal(regions[i], region) {
					t.Fatalf("%s from %s: rank %d is wrong", text, before, shard.Rank)
				}
			}
		}
	})
}

// loadedTensors returns the shards of one rank by name.
func loadedTensors(t *testing.T, path string, p *plan.Plan, rank int) (map[string][]byte, error) {
	m := must(gpu.NewManager(gputest.NewStandIn(t, gputest.Options{}).Open(t, 0), nil))
	defer m.Close()
	regions, _, err := loaded(t, m, path, p, []int{rank}, 256)
	if err != nil {
		return nil, err
	}
	shards := map[string][]byte{}
	for _, view := range must(p.Rank(rank)).Tensors {
		shards[view.Name] = regions[0][view.Offset:][:view.Bytes]
	}
	return shards, nil
}

func float32s(values ...float32) (data []byte) {
	for _, v := range values {
		data = binary.LittleEndian.AppendUint32(data, math.Float32bits(v))
	}
	return data
}

func TestSplitsASavedTensor(t *testing.T) {
	path := filepath.Join(t.TempDir(), "saved.safetensors")
	writeSaved(t, path, "qk", array{[]int64{4}, []int64{1, 2, 3, 4}}, "{qk: {concat: [q, k]}, unsaved: ignore}")
	got := must(loadedTensors(t, path, stated(t, nil, `{mesh: x=2, tensors: {q: "i32[3]", k: "i32[1]"}, shard: {q: [x]}}`), 1))
	if !bytes.Equal(got["q"], weightstest.Int32s([]int64{3})) || !bytes.Equal(got["k"], weightstest.Int32s([]int64{4})) {
		t.Errorf("rank 1 has %v", got)
	}
}

func TestMasterStartsAsItsWeight(t *testing.T) {
	// The checkpoint's 1+2⁻¹⁰ is too fine for the weight, but not for its master.
	path := checkpointOf(t,
		weightstest.Tensor{Name: "gate", DType: "BF16", Shape: []int64{2}, Data: []byte{0x80, 0x3f, 0x00, 0x40}},
		weightstest.Tensor{Name: "up", DType: "F32", Shape: []int64{2}, Data: float32s(1+0x1p-10, 4)})
	p := stated(t, nil,
		`{mesh: dp=2, optimizer: {kind: adam, shard: dp}, tensors: {w: "bf16[4]"}, sources: {w: {concat: [up, gate], cast: true}}}`)
	for rank, want := range [][]byte{float32s(1+0x1p-10, 4), float32s(1, 2)} {
		got := must(loadedTensors(t, path, must(plan.FromParts(must(p.Parts()))), rank))
		if !bytes.Equal(got["w.master"], want) || !bytes.Equal(got["w.exp_avg"], float32s(0, 0)) {
			t.Errorf("rank %d has %v", rank, got)
		}
	}
}

func TestCopiesOfATiedWeightMustAgree(t *testing.T) {
	prog := &program.Program{}
	prog.AddVar("embed", program.Parameter, program.Int32, 4).Aliases = []string{"head"}
	tied, chosen := stated(t, prog, "mesh: x=1"), stated(t, prog, "{mesh: x=1, sources: {embed: head}}")
	embed, head := weightstest.Counting("embed", 0, 4), weightstest.Counting("head", 9, 4)
	equalCopies := checkpointOf(t, embed, weightstest.Counting("head", 0, 4))
	if got := must(loadedTensors(t, equalCopies, tied, 0)); !bytes.Equal(got["embed"], embed.Data) {
		t.Errorf("equal copies give %v", got)
	}
	if _, err := loadedTensors(t, checkpointOf(t, embed, head), tied, 0); err == nil || !strings.Contains(err.Error(), "which differ") {
		t.Errorf("got %v for copies that differ", err)
	}
	if got := must(loadedTensors(t, checkpointOf(t, embed, head), chosen, 0)); !bytes.Equal(got["embed"], head.Data) {
		t.Errorf("the chosen copy gives %v", got)
	}
}

func TestATiedWeightIsLoadedUnderAnyOfItsNames(t *testing.T) {
	prog := &program.Program{}
	prog.AddVar("embed", program.Parameter, program.Int32, 4).Aliases = []string{"head"}
	for entries, name := range map[string]string{
		`head: ignore`:                 "embed",
		`embed: ignore`:                "head",
		`"*": "x.*"`:                   "x.head",
		`head: x.head, embed: x.embed`: "x.embed",
	} {
		want := weightstest.Counting(name, 1, 4)
		got, err := loadedTensors(t, checkpointOf(t, want), stated(t, prog, "{mesh: x=1, sources: {"+entries+"}}"), 0)
		if err != nil || !bytes.Equal(got["embed"], want.Data) {
			t.Errorf("%s: got %v, %v", entries, got, err)
		}
	}
	apart := checkpointOf(t, weightstest.Counting("x.embed", 0, 4), weightstest.Counting("x.head", 9, 4))
	if _, err := loadedTensors(t, apart, stated(t, prog, "{mesh: x=1, sources: {head: ignore}}"), 0); err != nil {
		t.Errorf("got %v for a weight that is ignored and absent", err)
	}
	_, err := loadedTensors(t, apart, stated(t, prog, `{mesh: x=1, sources: {"*": "x.*"}}`), 0)
	if err == nil || !strings.Contains(err.Error(), "which differ") {
		t.Errorf("got %v for renamed copies that differ", err)
	}
}

// Together the layers have more rows than a transfer list may have boxes.
func TestManyInterleavedLayersCanBeLoaded(t *testing.T) {
	const layers, rows = 80, 28672
	var tensors []weightstest.Tensor
	prog := &program.Program{}
	for i := range layers {
		prog.AddVar(fmt.Sprint(i, ".w"), program.Parameter, program.Int32, 2*rows)
		tensors = append(tensors, weightstest.Counting(fmt.Sprint(i, ".gate"), 0, rows),
			weightstest.Counting(fmt.Sprint(i, ".up"), rows, rows))
	}
	p := stated(t, prog, `{mesh: x=1, sources: {"*.w": {interleave: ["*.gate", "*.up"]}}}`)
	c := must(Open(checkpointOf(t, tensors...)))
	defer c.Close()
	fills, err := c.Fills(t.Context(), p, []*plan.RankView{must(p.Rank(0))})
	if err != nil || fills[0]["79.w"].Bytes() != 2*rows*4 {
		t.Errorf("the last layer is not filled: %v", err)
	}
}

func TestStridedWeightsTakeOneCopyForEachChunk(t *testing.T) {
	path := checkpointOf(t, weightstest.Counting("a", 0, 512, 256), weightstest.Counting("b", 0, 512, 256))
	for text, chunks := range map[string]int64{
		`tensors: {w: "i32[256,512]"}, sources: {w: {rename: a, transpose: true}}`:   8,
		`tensors: {w: "i32[1024,256]"}, sources: {w: {interleave: [a, b]}}`:          16,
		`tensors: {w: "i32[512,512]"}, sources: {w: {interleave: [a, b], dim: 1}}`:   16,
		`tensors: {w: "i32[512,512]"}, sources: {w: {concat: [a, b], dim: 1}}`:       16,
		`tensors: {w: "i32[512,2,256]"}, sources: {w: {stack: [a, b], dim: 1}}`:      16,
		`tensors: {w: "i32[512,300]"}, sources: {w: {rename: a, pad: true, dim: 1}}`: 8,
	} {
		standIn := gputest.NewStandIn(t, gputest.Options{})
		m := must(gpu.NewManager(standIn.Open(t, 0), nil))
		_, _, err := loaded(t, m, path, stated(t, nil, "{mesh: x=1, "+text+"}"), []int{0}, 64<<10)
		copies := standIn.CallsTo("cuMemcpyHtoDAsync_v2") + standIn.CallsTo("cuMemcpy2DAsync_v2")
		if err != nil || copies != chunks {
			t.Errorf("%s: %d copies for %d chunks: %v", text, copies, chunks, err)
		}
		must(0, m.Close())
	}
}
