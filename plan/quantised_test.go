package plan_test

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// One weight in each layout, of 384 outputs and 384 inputs unless its last block is short.
const (
	fp8Blocks  = `weight: "f8_e4m3[384,384]", weight_scale_inv: "f32[3,3]"`
	fp8Ragged  = `weight: "f8_e4m3[576,256]", weight_scale_inv: "f32[5,2]"`
	fp8Channel = `weight: "f8_e4m3[384,384]", weight_scale: "f32[384,1]"`
	fp8Scalar  = `weight: "f8_e4m3[384,384]", weight_scale: "f32[1]", input_scale: "f32[]"`
	int8Groups = `weight: "i8[384,384]", weight_scale: "bf16[384,3]", weight_zero_point: "i8[384,3]"`
	packedInt4 = `weight_packed: "i32[384,48]", weight_scale: "bf16[384,3]", weight_zero_point: "i32[48,3]", weight_shape: "i64[2]"`
	gptq4      = `qweight: "i32[48,384]", scales: "f16[3,384]", qzeros: "i32[3,48]", g_idx: "i32[384]"`
	gptq3      = `qweight: "i32[36,384]", scales: "f16[1,384]", qzeros: "i32[1,36]", g_idx: "i32[384]"`
	gptqRagged = `qweight: "i32[120,384]", scales: "f16[8,384]", qzeros: "i32[8,48]", g_idx: "i32[960]"`
	awq        = `qweight: "i32[384,48]", scales: "f16[3,384]", qzeros: "i32[3,48]"`
	nvfp4      = `weight: "u8[384,192]", weight_scale: "f8_e4m3[384,24]", weight_scale_2: "f32[]"`
	mxfp4      = `gate_up_proj_blocks: "u8[4,384,12,16]", gate_up_proj_scales: "u8[4,384,12]"`
	bnb4       = `weight: "u8[73728,1]", weight.absmax: "f32[2304]", weight.quant_map: "f32[16]"`
	bnb8       = `weight: "i8[384,384]", SCB: "f32[384]"`
)

func TestStrictKeepsAQuantisedWeightTogether(t *testing.T) {
	for _, c := range []struct {
		ranks                   int
		tensors, shard, finding string
	}{
		{2, fp8Blocks, `"*": [tp, _]`,
			`rank 1 holds [192,384) of its dim 0, which needs [1,3) of its scale "weight_scale_inv", but has [2,3) of that; ` +
				`use "weight": [tp(unit=128), _]`},
		{2, fp8Blocks, `weight: "[tp(unit=128), _]", "*": [tp, _]`, ""},
		{3, fp8Blocks, `"*": [_, tp]`, ""},
		{3, fp8Blocks, `weight: [tp, _]`,
			`is not cut with it: rank 0 needs [0,1) of dim 0, but has [0,3); use "weight_scale_inv": [tp, _]`},
		{3, fp8Blocks, `weight: [tp, _], "*": [_, _]`, ""},
		{2, fp8Blocks, `weight: [tp, _], "*": [_, _]`, "cuts through a block of 128"},
		{3, fp8Blocks, `weight: [tp, _], "*": [_, tp]`, "needs [0,3) of its scale"},
		{2, fp8Blocks, `weight: "[256@tp + 128@_, _]", "*": "[2@tp + 1@_, _]"`, ""},
		{2, fp8Blocks, `weight: "[256@tp + 128@tp, _]"`,
			`use "weight": [256@tp(unit=128) + 128@tp(unit=128), _], "weight_scale_inv": [2@tp + 1@tp, _]`},
		{2, fp8Ragged, `"*": [_, tp]`, ""},
		{2, `weight: "f8_e4m3[192,192]", weight_scale_inv: "f32[2,2]"`, `"*": [tp, _]`, "a block of 128 (the size of a block is assumed"},
		{5, fp8Channel, `"*": [tp, _]`, ""},
		{2, fp8Channel, `weight: [_, tp]`, ""},
		{2, fp8Channel, `"*": [_, tp]`, `rank 1 needs all of dim 1 of its scale "weight_scale"; use "weight_scale": [_, _]`},
		{5, fp8Scalar, `weight: [tp, _]`, ""},
		{2, fp8Scalar, `weight_scale: [tp]`, "rank 1 needs all of dim 0"},
		{3, int8Groups, `"*": [_, tp]`, ""},
		{3, int8Groups, `"{weight,weight_scale}": [_, tp]`, `use "weight_zero_point": [_, tp]`},
		{2, packedInt4, `weight_shape: [_], "*": [tp, _]`, ""},
		{5, packedInt4, `weight_shape: [_], "*": [tp, _]`, `"weight_packed": [tp(unit=8), _]`},
		{2, packedInt4, `weight_shape: [_], "*": [_, tp]`, `"weight_packed": [_, tp(unit=16)]`},
		{3, packedInt4 + `, weight_g_idx: "i32[384]"`,
			`weight_shape: [_], weight_g_idx: [tp], "*": [_, tp]`, "not in the order of their groups"},
		{2, packedInt4 + `, weight_g_idx: "i32[384]"`, `weight_g_idx: [tp], weight_packed: [_, tp]`, ""},
		{3, gptq4, `g_idx: [tp], "*": [tp, _]`, ""},
		{2, gptq4, `g_idx: [tp], "*": [tp, _]`, `use "qweight": [tp(unit=16), _], "g_idx": [tp(unit=128)]`},
		{2, gptq4, `g_idx: [tp], qweight: [tp, _]`, ""},
		{4, gptq4, `g_idx: [_], "*": [_, tp]`, ""},
		{2, gptq4, `g_idx: [tp], "*": [_, tp]`, `needs [0,384) of its group index`},
		{2, gptqRagged, `g_idx: [tp], "*": [tp, _]`, `use "qweight": [tp(unit=16), _], "g_idx": [tp(unit=128)]`},
		{4, gptq3, `g_idx: [tp], qweight: [tp, _]`, ""},
		{8, gptq3, `g_idx: [tp], qweight: [tp, _]`, `use "qweight": [tp(unit=3), _], "g_idx": [tp(unit=32)]`},
		{8, gptq3, `g_idx: [_], "*": [_, tp]`, `"qweight": [_, tp(unit=32)]`},
		{4, awq, `"*": [_, tp]`, ""},
		{5, awq, `"*": [_, tp]`, `use "scales": [_, tp(unit=8)]`},
		{2, awq, `"*": [tp, _]`, `use "qweight": [tp(unit=128), _]`},
		{8, nvfp4, `"{weight,weight_scale}": [_, tp]`, ""},
		{16, nvfp4, `"{weight,weight_scale}": [_, tp]`, `use "weight": [_, tp(unit=8)]`},
		{5, mxfp4, `"*blocks": [_, _, tp, _], "*": [_, _, tp]`, ""},
		{5, mxfp4, `"*blocks": [_, tp, _, _], "*": [_, tp, _]`, `[_, tp(unit=2), _, _]`},
		{2, mxfp4, `"*blocks": [_, _, _, tp]`, "cuts through a block of 16"},
		{2, bnb4, `weight: [tp, _]`, "bitsandbytes cannot be cut"},
		{2, bnb8, `weight: [tp, _], SCB: [tp]`, ""},
		{2, bnb8, `weight: [_, tp], SCB: [tp]`, `use "SCB": [_]`},
		{2, `q: "f4[2,6]"`, `q: [_, tp]`, "between whole bytes; give the cuts of its last dim unit=2"},
		{2, `q: "f4[2,6]"`, `q: "[_, tp(unit=2)]"`, ""},
		{2, `w: "f32[2]"`, `w: "[_] partial(tp)"`, "no checkpoint can fill"},
	} {
		spec := fmt.Sprintf("{mesh: tp=%d, strict: true, tensors: {%s}, shard: {%s}}", c.ranks, c.tensors, c.shard)
		_, err := tryPlan(t, nil, spec)
		if c.finding == "" && err != nil || c.finding != "" && (err == nil || !strings.Contains(err.Error(), c.finding)) {
			t.Errorf("%s\n got %v\nwant %s", spec, err, c.finding)
		}
		if _, advice, ok := strings.Cut(fmt.Sprint(err), "; use "); ok {
			// The first entry that matches wins, and the earlier ones go behind patterns that differ in spelling.
			advice = regexp.MustCompile(`"([^"]*)": (\[[^]]*\])`).ReplaceAllString(advice, `"{$1,$1}": "$2"`)
			complete(t, nil, strings.Replace(spec, "shard: {", "shard: {"+advice+", ", 1))
		}
	}
}

func TestStrictFindsEntriesThatCannotFit(t *testing.T) {
	for entry, finding := range map[string]string{
		"{stack: [a, b]}":              "stacks 2 tensors along dim 0",
		"{interleave: [a, b]}":         "interleaves 2 tensors along dim 0",
		"{transpose: [0, 2, 1]}":       "does not suit its shape [3 4]",
		"{pad: true, dim: 2}":          "does not suit its shape [3 4]",
		"{rename: a, transpose: true}": "rearranges the last dim",
	} {
		refused(t, nil, `{mesh: x=1, strict: true, tensors: {w: "f4[3,4]"}, sources: {w: `+entry+"}}", finding)
	}
}

func TestStrictFindsEntriesThatPartCodesFromScales(t *testing.T) {
	const even, odd = `w: "f8_e4m3[512,128]", w_scale: "f32[4,1]"`, `w: "f8_e4m3[384,128]", w_scale: "f32[3,1]"`
	const experts = `w: "f8_e4m3[2,384,128]", w_scale: "f32[2,3,1]"`
	for _, c := range []struct{ tensors, entries, finding string }{
		{even, `w: {concat: [gate, up]}, w_scale: {concat: [gate_scale, up_scale]}`, ""},
		{even, `w: {concat: [gate, up]}, w_scale: {concat: [up_scale, gate_scale]}`, "in another order than its codes"},
		{even, `w: {interleave: [gate, up]}`, "interleaves rows of dim 0"},
		{fp8Channel, `weight: {interleave: [gate, up]}`, ""},
		{even, `w_scale: ignore`, `"w_scale" is ignored`},
		{even, `"*": ignore`, ""},
		{even + `, v: "bf16[512,128]"`, `v: {rename: w, cast: true}`, "would be raw codes"},
		{`w: "bf16[512,128]", w_scale_inv: "f32[4,1]"`, `w: {cast: true}`, "leave the scale out"},
		{`w: "bf16[512,128]", w_scale_inv: "f32[4,1]"`, `w: {cast: true}, w_scale_inv: ignore`, ""},
		{odd, `w: {concat: [q, k, v]}`, ""},
		{odd, `w: {concat: [gate, up]}`, `its part "gate" has 192 along dim 0, which ends inside a block of 128`},
		{experts, `w: {stack: ["e.{0,1}"]}, "e.*": {concat: ["*.w1", "*.w3"]}`, `its part "0.w1" has 192`},
	} {
		spec := fmt.Sprintf("{mesh: x=1, strict: true, tensors: {%s}, sources: {%s}}", c.tensors, c.entries)
		_, err := tryPlan(t, nil, spec)
		if (err == nil) != (c.finding == "") || err != nil && !strings.Contains(err.Error(), c.finding) {
			t.Errorf("%s\n got %v\nwant %s", spec, err, c.finding)
		}
	}
}

func TestActOrderIsKeptWithTheProgram(t *testing.T) {
	prog := &program.Program{}
	prog.AddVar("qweight", program.Parameter, program.Int32, 32, 8).ActOrder = true
	prog.AddVar("scales", program.Parameter, program.Float16, 2, 8)
	prog.AddVar("g_idx", program.Parameter, program.Int32, 256)
	prog.AddVar("weight", program.Parameter, program.Float8E4M3FN, 6, 1).ScaleBlock = []int64{3, 1}
	prog.AddVar("weight_scale_inv", program.Parameter, program.Float32, 2, 1)
	stored := must(plan.FromParts(must(complete(t, must(program.FromProto(prog.Proto())), "mesh: x=1").Parts()))).Graph().Program()
	p := complete(t, stored, `{mesh: x=2, shard: {g_idx: [x], "*": [x, _]}}`)
	expect(t, len(p.Warnings()), 1, strings.HasSuffix(p.Warnings()[0], `use "scales": [_, _]`), true)
}

func TestGroupsAreCutOnlyIfKnownToBeInOrder(t *testing.T) {
	declared := func(ranks int, shard string) *plan.Plan {
		return statedPlan(t, nil, fmt.Sprintf(`{mesh: x=%d, shard: {%s},
  tensors: {qweight: "i32[4,8]", scales: "f16[4,8]", qzeros: "i32[4,1]", g_idx: "i32[32]"}}`, ranks, shard))
	}
	const cut, whole = `g_idx: [x], "*": [x, _]`, `g_idx: [x], qweight: [x, _]`
	for _, c := range []struct {
		from, to string
		refused  bool
	}{{whole, cut, true}, {cut, cut, false}, {whole, whole, false}, {cut, whole, false}} {
		_, rest := carryAll(t, declared(2, c.from), declared(4, c.to))
		why := fmt.Sprint(rest["qweight"])
		if strings.Contains(why, "only its checkpoint can show") != c.refused || !c.refused && len(rest) > 0 {
			t.Errorf("from %s to %s: %v", c.from, c.to, rest)
		}
	}
}

func TestScalesFollowTheirCodes(t *testing.T) {
	const apart = `tensors: {gate: "f8_e4m3[2,1]", gate_scale: "f32[1,1]", up: "f8_e4m3[2,1]", up_scale: "f32[1,1]"}`
	const fused = `tensors: {w: "f8_e4m3[4,1]", w_scale: "f32[2,1]"}`
	const gptq = `tensors: {q.qweight: "i32[1,8]", q.scales: "f16[1,8]", q.qzeros: "i32[1,1]", q.g_idx: "i32[8]",
  k.qweight: "i32[1,8]", k.scales: "f16[1,8]", k.qzeros: "i32[1,1]", k.g_idx: "i32[8]"}`
	for name, c := range map[string]struct {
		from, to string
		want     wants
	}{
		"joined": {apart, fused + `, sources: {w: {concat: [up, gate]}}`,
			wants{"w": "up0 up1 gate0 gate1", "w_scale": "up_scale0 gate_scale0"}},
		"swapped": {fused + `, sources: {w: {concat: [gate, up]}}`, fused + `, sources: {w: {concat: [up, gate]}}`,
			wants{"w": "w2 w3 w0 w1", "w_scale": "w_scale1 w_scale0"}},
		"split": {fused + `, sources: {w: {concat: [gate, up]}}`, apart,
			wants{"up": "w2 w3", "up_scale": "w_scale1"}},
		"transposed": {`tensors: {w: "f8_e4m3[4,4]", w_scale: "f32[2,2]"}`,
			`tensors: {w: "f8_e4m3[4,4]", w_scale: "f32[2,2]"}, sources: {w: {transpose: true}}`,
			wants{"w_scale": "w_scale0 w_scale2 w_scale1 w_scale3"}},
		"stacked": {apart, `tensors: {w: "f8_e4m3[2,2,1]", w_scale: "f32[2]"}, sources: {w: {stack: [up, gate]}}`,
			wants{"w_scale": "up_scale0 gate_scale0"}},
		"padded": {fused, `tensors: {w: "f8_e4m3[6,1]", w_scale: "f32[3,1]"}, sources: {w: {pad: true}}`,
			wants{"w_scale": "w_scale0 w_scale1 0"}},
		"one scale for each part": {apart, `tensors: {w: "f8_e4m3[4,1]", w_scale: "f32[2]"}, sources: {w: {concat: [up, gate]}}`,
			wants{"w_scale": "up_scale0 gate_scale0"}},
		"the scale has a name of its own": {apart, `tensors: {w: "f8_e4m3[2,1]", s: "f32[1,1]"}, sources: {w: up, s: up_scale}`,
			wants{"w": "up0 up1", "s": "up_scale0"}},
		"GPTQ": {gptq, `tensors: {qweight: "i32[1,16]", scales: "f16[1,16]", qzeros: "i32[1,2]", g_idx: "i32[8]"}, sources: {qweight: ` +
			`{concat: [k.qweight, q.qweight], dim: 1}}`,
			wants{"qzeros": "k.qzeros0 q.qzeros0", "g_idx": "k.g_idx0 k.g_idx1 k.g_idx2 k.g_idx3 k.g_idx4 k.g_idx5 k.g_idx6 k.g_idx7"}},
		"GPTQ along its inputs": {gptq, `tensors: {qweight: "i32[2,8]", scales: "f16[2,8]", qzeros: "i32[2,1]", g_idx: ` +
			`"i32[16]"}, sources: {qweight: {concat: [k.qweight, q.qweight]}}`,
			wants{"qweight": "refused: groups are numbered within one tensor"}},
		"the entries disagree": {apart, fused + `, sources: {w: {concat: [up, gate]}, w_scale: {concat: [gate_scale, up_scale]}}`,
			wants{"w": "refused: leave the entry out", "w_scale": "refused: leave the entry out"}},
		"one scale for two parts": {apart,
			`tensors: {w: "f8_e4m3[4,1]", w_scale: "f32[]"}, sources: {w: {concat: [up, gate]}, w_scale: up_scale}`,
			wants{"w": "refused: each has its own in the source"}},
		"a part ends inside a block": {`tensors: {a: "f8_e4m3[3,1]", a_scale: "f32[2,1]", b: "f8_e4m3[3,1]", b_scale: "f32[2,1]"}`,
			`tensors: {w: "f8_e4m3[6,1]", w_scale: "f32[3,1]"}, sources: {w: {concat: [a, b]}}`,
			wants{"w": "refused: start at 3 of dim 0, inside a block of 2"}},
		"blocks are interleaved": {apart, fused + `, sources: {w: {interleave: [gate, up]}}`, wants{"w": "refused: several elements"}},
		"the scale is ignored":   {fused, fused + `, sources: {w_scale: ignore}`, wants{"w": "refused: raw codes"}},
		"the scale is dropped":   {fused, `tensors: {w: "f8_e4m3[4,1]"}`, wants{"w": "refused: raw codes"}},
		"the codes are cast":     {fused, `tensors: {w: "bf16[4,1]"}, sources: {w: {cast: true}}`, wants{"w": "refused: raw codes"}},
		"floats are cast": {`tensors: {w: "bf16[4,1]", w_scale: "f32[2,1]"}`, fused + `, sources: {w: {cast: true}}`,
			wants{"w": "refused: a cast works out no scales"}},
		"a master would be codes": {fused, fused + `, optimizer: {kind: sgd}`, wants{"w.master": "refused: raw codes"}},
		"a rank lacks its scale":  {fused, fused + `, shard: {w_scale: [x, _]}`, wants{"w": "refused: rank 0 holds [0,4)"}},
	} {
		t.Run(name, func(t *testing.T) {
			from, to := statedPlan(t, nil, "{mesh: x=2, "+c.from+"}"), statedPlan(t, nil, "{mesh: x=3, "+c.to+"}")
			expectCarried(t, carried(t, from, to), c.want)
		})
	}
}

// A blocked is the shape of a quantised tensor, and the rows and columns that share a scale.
type blocked struct {
	shape []int64
	block [2]int64
}

func (b blocked) grid() []int64 {
	grid, n := slices.Clone(b.shape), len(b.shape)
	for i, size := range b.block {
		grid[n-2+i] = (grid[n-2+i] + size - 1) / size
	}
	return grid
}

// scaleOf returns the index of the scale of an element.
func (b blocked) scaleOf(index int64) int64 {
	n, grid := len(b.shape), b.grid()
	column, row, matrix := index%b.shape[n-1], index/b.shape[n-1]%b.shape[n-2], index/b.shape[n-1]/b.shape[n-2]
	return (matrix*grid[n-2]+row/b.block[0])*grid[n-1] + column/b.block[1]
}

func (b blocked) declare(prog *program.Program, name string) {
	prog.AddVar(name, program.Parameter, program.Float8E4M3FN, b.shape...).ScaleBlock = b.block[:]
	prog.AddVar(name+"_scale", program.Parameter, program.Float32, b.grid()...)
}

// joinAtRandom returns the two parts gate and up as they are, or as one tensor w.
func (b blocked) joinAtRandom(t *testing.T, r *rand.Rand) (blocked, *plan.Plan) {
	prog := &program.Program{}
	how := []string{"apart", "concat", "concat", "stack", "interleave"}[r.IntN(5)]
	if how == "apart" {
		b.declare(prog, "gate")
		b.declare(prog, "up")
		return b, statedPlan(t, must(plan.Prepare(prog)), "mesh: x=1")
	}
	dim, transpose := r.IntN(2), r.IntN(3) == 0
	b.shape = slices.Clone(b.shape)
	if transpose {
		slices.Reverse(b.shape)
		slices.Reverse(b.block[:])
	}
	if how == "stack" {
		b.shape, dim = slices.Insert(b.shape, 0, 1), 0
	}
	b.shape[dim] *= 2
	if r.IntN(8) == 0 {
		b.block[r.IntN(2)] *= 2
	}
	b.declare(prog, "w")
	order := []string{"gate, up", "up, gate"}[r.IntN(2)]
	spec := fmt.Sprintf("{mesh: x=1, sources: {w: {%s: [%s], dim: %d, transpose: %t}}}", how, order, dim, transpose)
	return b, statedPlan(t, must(plan.Prepare(prog)), spec)
}

func TestEveryCodeThatIsCarriedKeepsItsScale(t *testing.T) {
	r, checked := rand.New(rand.NewPCG(5, 6)), 0
	for range 3000 {
		part := blocked{[]int64{1 + r.Int64N(8), 1 + r.Int64N(8)}, [2]int64{1 << r.IntN(4), 1 << r.IntN(4)}}
		before, from := part.joinAtRandom(t, r)
		after, to := part.joinAtRandom(t, r)
		lists, _ := carryAll(t, from, to)
		got := carryOut(t, from, to, lists, func(name string, i int64) string { return fmt.Sprint(name, " ", i) })
		for _, name := range []string{"w", "gate", "up"} {
			for i, element := range got[name] {
				var source string
				var index int64
				must(fmt.Sscan(element, &source, &index))
				if want := fmt.Sprint(source, "_scale ", before.scaleOf(index)); got[name+"_scale"][after.scaleOf(int64(i))] != want {
					t.Fatalf("from %v %v to %v %v: element %d of %s lacks %s",
						before, from.Spec().Sources, after, to.Spec().Sources, i, name, want)
				}
			}
			checked += min(len(got[name]), 1)
		}
	}
	if checked < 1000 {
		t.Errorf("only %d weights were carried", checked)
	}
}
