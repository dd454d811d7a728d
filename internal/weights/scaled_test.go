package weights

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/gpu/host"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/internal/weights/weightstest"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// quantised has a weight in each layout, and the values that PyTorch gives it.
const quantised = "testdata/quantised"

func TestScalesEveryLayoutAsPyTorchDoes(t *testing.T) {
	m, r := must(gpu.NewManager(gputest.NewStandIn(t, gputest.Options{}).Open(t, 0), nil)), rand.New(rand.NewPCG(3, 8))
	defer m.Close()
	file := must(os.ReadFile(filepath.Join(quantised, "model.safetensors")))
	layouts := 0
	for _, want := range must(safetensors.Open(quantised)) {
		name, ok := strings.CutSuffix(want.Name, ".want")
		if !ok {
			continue
		}
		layouts++
		for range 6 {
			l := layouttest.Layout(r, layouttest.Mesh(r), want.Shape)
			text := fmt.Sprintf("{mesh: %q, tensors: {w: %q}, shard: {w: %q}, sources: {w: {rename: %s.weight, cast: true}}}",
				l.Mesh(), "bf16"+strings.ReplaceAll(fmt.Sprint(want.Shape), " ", ","), l, name)
			regions, _, err := loaded(t, m, quantised, stated(t, nil, text), l.Mesh().ProcessIDs(), 64<<r.IntN(8))
			if err != nil {
				t.Fatalf("%s: %v", text, err)
			}
			for i, shard := range l.Shards() {
				var values []byte
				for _, index := range layouttest.Indexes(want.Shape, shard) {
					values = append(values, file[want.Offset+2*index:][:2]...)
				}
				if !bytes.HasPrefix(regions[i], values) {
					t.Fatalf("%s: rank %d is wrong", text, shard.Rank)
				}
			}
		}
	}
	if layouts != 15 {
		t.Errorf("the file has %d layouts", layouts)
	}
}

// fp8 returns a weight whose codes are all 448, with one column and a scale for each block of rows.
func fp8(name string, rows int, scales ...float32) []weightstest.Tensor {
	return []weightstest.Tensor{
		{Name: name, DType: "F8_E4M3", Shape: []int64{int64(rows), 1}, Data: bytes.Repeat([]byte{0x7e}, rows)},
		{Name: name + "_scale_inv", DType: "F32", Shape: []int64{int64(len(scales)), 1}, Data: float32s(scales...)},
	}
}

func TestScaledWeightsAreJoinedAndStartTheirMasters(t *testing.T) {
	path := checkpointOf(t, append(fp8("gate", 3, 1.0/448, 2.0/448), fp8("up", 1, 0.5)...)...)
	p := stated(t, nil, `{mesh: x=1, optimizer: {kind: sgd}, tensors: {w: "bf16[4,1]"}, sources: {w: {concat: [up, gate], cast: true}}}`)
	got := must(loadedTensors(t, path, p, 0))
	one, two := float32(1.0/448)*448, float32(2.0/448)*448
	if !bytes.Equal(got["w"], []byte{0x60, 0x43, 0x80, 0x3f, 0x80, 0x3f, 0x00, 0x40}) ||
		!bytes.Equal(got["w.master"], float32s(224, one, one, two)) {
		t.Errorf("got %x", got)
	}
}

func TestTheMasterOfCodesStartsAsTheirValues(t *testing.T) {
	path := checkpointOf(t, append(fp8("gate", 1, 2), fp8("up", 1, 0.5)...)...)
	p := stated(t, nil,
		`{mesh: x=1, optimizer: {kind: sgd}, tensors: {w: "f8_e4m3[2,1]", w_scale_inv: "f32[2,1]"}, sources: {w: {concat: [up, gate]}}}`)
	got := must(loadedTensors(t, path, p, 0))
	if !bytes.Equal(got["w"], []byte{0x7e, 0x7e}) || !bytes.Equal(got["w.master"], float32s(224, 896)) {
		t.Errorf("got %x", got)
	}
}

func TestPartsShareAScaleOnlyIfTheirsAreEqual(t *testing.T) {
	for _, entry := range []string{"", ", w_scale_inv: up_scale_inv"} {
		p := stated(t, nil,
			`{mesh: x=1, tensors: {w: "f8_e4m3[2,1]", w_scale_inv: "f32[1,1]"}, sources: {w: {concat: [gate, up]}`+entry+"}}")
		got, err := loadedTensors(t, checkpointOf(t, append(fp8("gate", 1, 2), fp8("up", 1, 2)...)...), p, 0)
		if err != nil || !bytes.Equal(got["w_scale_inv"], float32s(2)) {
			t.Errorf("equal scales give %x, %v", got, err)
		}
		_, err = loadedTensors(t, checkpointOf(t, append(fp8("gate", 1, 2), fp8("up", 1, 3)...)...), p, 0)
		if err == nil || !strings.Contains(err.Error(), "each has its own") {
			t.Errorf("got %v for scales that differ", err)
		}
	}
}

func TestTheConfigSettlesTheBlock(t *testing.T) {
	path := checkpointOf(t, fp8("w", 6, 1, 2)...)
	p := stated(t, nil, `{mesh: x=1, tensors: {w: "f32[6,1]"}, sources: {w: {cast: true}}}`)
	if _, err := loadedTensors(t, path, p, 0); err == nil || !strings.Contains(err.Error(), "more than one size of block") {
		t.Errorf("got %v without a config", err)
	}
	config := filepath.Join(filepath.Dir(path), "config.json")
	const text = `{"time_step_limit": [0.0, Infinity], "quantization_config": {"weight_block_size": [%d, 128]}}`
	for block, want := range map[int][]byte{3: float32s(448, 448, 448, 896, 896, 896), 4: float32s(448, 448, 448, 448, 896, 896)} {
		must(0, os.WriteFile(config, fmt.Appendf(nil, text, block), 0o600))
		if got := must(loadedTensors(t, path, p, 0)); !bytes.Equal(got["w"], want) {
			t.Errorf("blocks of %d give %x", block, got)
		}
	}
	must(0, os.WriteFile(config, []byte("{"), 0o600))
	if _, err := loadedTensors(t, path, p, 0); err == nil || !strings.Contains(err.Error(), "config.json should say how") {
		t.Errorf("got %v for a malformed config", err)
	}
	asItIs := stated(t, must(format.ReadFile(path)), "mesh: x=1")
	if got := must(loadedTensors(t, path, asItIs, 0)); !bytes.Equal(got["w_scale_inv"], float32s(1, 2)) {
		t.Errorf("beside a malformed config, the scales load as %x", got)
	}
}

func TestRawCodesAreRefused(t *testing.T) {
	bare := filepath.Join(t.TempDir(), "model.safetensors")
	must(0, os.WriteFile(bare, must(os.ReadFile(filepath.Join(quantised, "model.safetensors"))), 0o600))
	const reordered = `tensors: {gptq3_reordered.qweight: "i32[6,32]", gptq3_reordered.scales: "f16[2,32]", ` +
		`gptq3_reordered.qzeros: "i32[2,3]"`
	const cast = `, sources: {"*": {cast: true}}`
	for text, want := range map[string]string{
		`tensors: {fp8_block.weight: "f32[32,64]"}`:     "cast: true",
		`tensors: {awq.weight: "f16[32,64]"}`:           `only its quantised codes "awq.qweight"`,
		`tensors: {fp8_block.weight: "f8_e4m3[32,64]"}`: "no tensor takes its scale",

		`tensors: {fp8_block.weight: "f8_e5m2[32,64]"}` + cast:                                 "would give raw codes",
		`tensors: {ct_int8.weight: "i32[32,64]"}` + cast:                                       "would give raw codes",
		`tensors: {gptq4.weight: "f16[32,64]"}` + cast:                                         "zero points in two ways",
		`tensors: {fp8_scalar.weight: "bf16[32,64]", fp8_scalar.weight_scale: "f32[]"}` + cast: "would give raw codes",

		reordered + `}`: "needs a g_idx too",
		reordered + `, gptq3_reordered.g_idx: "i32[64]"}, shard: {"*.g_idx": [x], "*": [x, _]}`: "not in the order of their groups",
	} {
		_, err := loadedTensors(t, bare, stated(t, nil, "{mesh: x=2, "+text+"}"), 0)
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s:\n got %v\nwant %s", text, err, want)
		}
	}
}

// Each tensor of the checkpoint is cut along each dim in turn, with the others whole.
func TestStrictRefusesWhatLoadingWould(t *testing.T) {
	graph, c := must(plan.Prepare(must(format.ReadFile(quantised)))), must(Open(quantised))
	defer c.Close()
	refusals := 0
	for _, tensor := range c.listed {
		for dim := range tensor.Shape {
			sharding := "[" + strings.Repeat("_, ", dim) + "x" + strings.Repeat(", _", len(tensor.Shape)-dim-1) + "]"
			spec := must(plan.ParseSpec(fmt.Appendf(nil, "{mesh: x=2, shard: {%s: %q}}", tensor.Name, sharding)))
			p := must(graph.Plan(t.Context(), spec))
			if _, err := c.Fills(t.Context(), p, []*plan.RankView{must(p.Rank(1))}); err == nil {
				continue
			}
			refusals++
			spec.Strict = true
			if _, err := graph.Plan(t.Context(), spec); err == nil {
				t.Errorf("%s as %s is refused only when it is loaded", tensor.Name, sharding)
			}
		}
	}
	if refusals < 40 {
		t.Errorf("only %d cuts were refused", refusals)
	}
}

// misshapen returns the tensors of one weight of the test data, all zero, with a few shapes and dtypes changed.
func misshapen(r *rand.Rand, all []safetensors.Tensor, name string) (tensors []safetensors.Tensor, size int64) {
	dtypes := []program.DType{program.Uint8, program.Int8, program.Int32, program.Float8E4M3FN, program.Float32, program.Bool}
	for _, t := range all {
		if !strings.HasPrefix(t.Name, name+".") || strings.HasSuffix(t.Name, ".want") {
			continue
		}
		t.Shape = slices.Clone(t.Shape)
		switch change := r.IntN(12); {
		case change == 0:
			continue
		case change == 1:
			t.DType = dtypes[r.IntN(len(dtypes))]
		case change == 2:
			t.Shape = slices.Insert(t.Shape, r.IntN(len(t.Shape)+1), r.Int64N(3))
		case change == 3 && len(t.Shape) > 0:
			t.Shape = t.Shape[1:]
		case change < 7 && len(t.Shape) > 0:
			t.Shape[r.IntN(len(t.Shape))] = []int64{0, 1, 2, 3, 5, 8, 31, 64, 100}[r.IntN(9)]
		}
		tensors, size = append(tensors, t), size+t.DType.Bytes(digit.Product(t.Shape))
	}
	return tensors, size
}

func TestMisshapenWeightsAreLoadedOrRefused(t *testing.T) {
	dev, r := must(host.Open(0, 1<<30)), rand.New(rand.NewPCG(2, 9))
	defer dev.Close()
	m, all, path := must(gpu.NewManager(dev, nil)), must(safetensors.Open(quantised)), checkpointOf(t)
	defer m.Close()
	config := must(os.ReadFile(filepath.Join(quantised, "config.json")))
	must(0, os.WriteFile(filepath.Join(filepath.Dir(path), "config.json"), config, 0o600))
	try := func(p *plan.Plan) {
		if _, _, err := loaded(t, m, path, p, p.Ranks()[:1], 1024); err != nil && strings.Contains(err.Error(), "internal error") {
			t.Fatalf("%v: %v", must(safetensors.Open(path)), err)
		}
	}
	for range 600 {
		name, _, _ := strings.Cut(all[r.IntN(len(all))].Name, ".")
		tensors, size := misshapen(r, all, name)
		must(0, os.WriteFile(path, append(must(safetensors.Header(tensors, nil)), make([]byte, size)...), 0o600))
		c, err := Open(path)
		if err != nil {
			continue
		}
		for _, w := range c.quantised.Weights {
			codes := c.listed[w.Codes()]
			l := layouttest.Layout(r, layouttest.Mesh(r), codes.Shape)
			try(stated(t, c.quantised.Program(), fmt.Sprintf("{mesh: %q, shard: {%s: %q}}", l.Mesh(), codes.Name, l)))
			try(stated(t, doubled(c.quantised.Program()), fmt.Sprintf("{mesh: x=1, sources: {%s: {concat: [%[1]s, %[1]s]}}}", codes.Name)))
			if values, err := c.quantised.Values(w, c.read); err == nil {
				prog := &program.Program{}
				addScaled(prog, map[string]*quant.Values{w.Name: values})
				try(stated(t, prog, `{mesh: x=1, sources: {"*": {cast: true}}}`))
			}
		}
		c.Close()
	}
}

// doubled makes the first dim of every tensor twice as long.
func doubled(prog *program.Program) *program.Program {
	for _, v := range prog.Vars {
		if len(v.Shape) > 0 {
			v.Shape = append([]int64{2 * v.Shape[0]}, v.Shape[1:]...)
		}
	}
	return prog
}
