package plan_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/plantest"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// The sizes in blocks: an activation between two blocks, and one weight.
const (
	streamBytes = 64 * 16 * 4
	weightBytes = 16 * 32 * 4
)

// blocks returns so many MLPs in a row, from x to the last one's y, as the modules blocks.0 and so on.
func blocks(count int) *program.Program {
	g, x := newGraph().input("x", 64, 16), "x"
	for i := range count {
		name := fmt.Sprint("blocks.", i)
		g.weight(name+".up.weight", 16, 32).weight(name+".down.weight", 32, 16)
		addOp(&g.Block, fmt.Sprintf("h%d = MatMul %s %s.up.weight", i, x, name)).Scope = name + ".up"
		addOp(&g.Block, fmt.Sprintf("a%d = Relu h%[1]d", i)).Scope = name
		addOp(&g.Block, fmt.Sprintf("y%d = MatMul a%[1]d %s.down.weight", i, name)).Scope = name + ".down"
		x = fmt.Sprint("y", i)
	}
	return g.Program
}

const cutWeights = `"*.up.weight": [_, tp], "*.down.weight": [tp, _]`

func tinyJoint() *program.Program {
	return must(format.ReadFile("../testdata/tiny-llama.joint.json.gz"))
}

// received returns the bytes of one kind of collective.
func received(p *plan.Plan, kind string) int64 {
	for _, c := range p.Summary().Collectives {
		if c.Kind == kind {
			return c.RecvBytes
		}
	}
	return 0
}

// trainWith is train with an optimizer of its own.
func trainWith(t *testing.T, p *program.Program, spec string) (*plan.Plan, *plan.RankProgram) {
	t.Helper()
	planned := complete(t, p, spec)
	return planned, lowerAll(t, planned, plan.LowerOptions{})[0]
}

func TestZeROStagesWithMicrobatches(t *testing.T) {
	const spec = "{mesh: dp=2, microbatches: 3, shard: {x: [dp, _]}, optimizer: {kind: sgd, shard: dp, stage: %d}}"
	const half = weightBytes // of the two weights
	p, own := trainWith(t, blocks(1), fmt.Sprintf(spec, 1))
	expect(t, totals(p), "2 all_gather; 2 reduce_scatter", p.Summary().Stages[0].GradientBytes, 2*half,
		own.RecvBytes, 2*half, p.Summary().StepRecvBytes, 2*half, p.Summary().Stages[0].MicrobatchesInFlight, 1)
	p, own = trainWith(t, blocks(1), fmt.Sprintf(spec, 2))
	expect(t, p.Summary().Stages[0].GradientBytes, half, own.RecvBytes, 4*half, p.Summary().StepRecvBytes, 4*half)
}

func TestZeROScattersAJointGraphsGradients(t *testing.T) {
	const spec = "{mesh: dp=2, microbatches: 3, shard: {'{input_ids,labels}': [dp, _]}, optimizer: {kind: sgd, shard: dp, stage: %d}}"
	for stage, times := range map[int]int64{1: 1, 2: 3} {
		p, own := trainWith(t, tinyJoint(), fmt.Sprintf(spec, stage))
		s := p.Summary()
		half, ofLoss := s.ParameterBytes/2, received(p, "all_reduce")
		expect(t, received(p, "reduce_scatter"), half, received(p, "all_gather"), half, ofLoss < 100, true,
			s.Stages[0].GradientBytes, s.ParameterBytes/int64(stage), own.RecvBytes, (1+times)*half+3*ofLoss)
	}
}

func TestTheOptimizerCutsByWhatAParameterLeavesOfAnAxis(t *testing.T) {
	p := complete(t, &program.Program{}, `{mesh: dp=4, tensors: {w: "float32[2,8,8]"}, shard: {w: "[dp:2, _, _]"},
		optimizer: {kind: sgd, shard: dp}}`)
	const whole = 2 * 8 * 8 * 4
	expect(t, p.Summary().Stages[0].OptimizerBytes, whole/4, received(p, "reduce_scatter"), whole/4,
		received(p, "all_gather"), whole/4, p.Collectives()[0].Step.GroupSize, 2)
}

// asFirstStored returns a plan as it is read from a store that was written before plans had a revision.
func asFirstStored(p *plan.Plan) *plan.Plan {
	parts, msg := must(p.Parts()), &distattrv1.FrozenPlan{}
	must(0, proto.Unmarshal(parts[1], msg))
	msg.Revision = 0
	parts[1] = must(proto.Marshal(msg))
	return must(plan.FromParts(parts, p.Graph()))
}

func TestAStoredPlanIsLoweredAsItWasCounted(t *testing.T) {
	p, _ := train(t, plantest.MLP(), "mesh: tp=2, shard: {x: [tp, _], up: [_, tp], h: [_, tp], down: [tp, _], y: [tp, _]}")
	expect(t, steps(must(asFirstStored(p).Lower(0)), "backward"), "all_gather[8 16]")
	p = complete(t, plantest.MLP(), `{mesh: dp=4, shard: {up: "[_, dp:2]", down: "[dp:2, _]"}, optimizer: {kind: sgd, shard: dp}}`)
	expect(t, steps(must(asFirstStored(p).Lower(0)), "step"), "", strings.Count(steps(must(p.Lower(0)), "step"), "all_gather"), 2)
}

func TestAModulesInputAndOutput(t *testing.T) {
	p, _ := train(t, blocks(2), `mesh: tp=2, shard: {"blocks.*:input": [tp, _], "blocks.*:output": [tp, _], `+cutWeights+`,
		"*.up:output": [_, tp]}`)
	expect(t, sharding(p, "x"), "[tp, _]", sharding(p, "y1"), "[tp, _]", sharding(p, "a0"), "[_, tp]",
		must(p.Explain("y1")).Reason, "it is stated by shard: blocks.*:output")
}

func TestAGatheredInputIsNotKept(t *testing.T) {
	const shard = `mesh: tp=2, shard: {"{x,y*}": [tp, _], "h*": [_, tp], ` + cutWeights + "}"
	p, _ := train(t, blocks(2), shard)
	// Each block gathers its input, its output's gradient, and its input again.
	expect(t, received(p, "all_gather"), 2*3*streamBytes/2)
	for _, b := range must(p.Buffers(0)) {
		if b.Kind == "copy" && b.End-b.Start > 3 {
			t.Errorf("%v outlives its op", b)
		}
	}
	// Only a weight's gradient reads it.
	p, _ = train(t, blocks(2), `frozen: "blocks.1.up.weight", `+shard)
	expect(t, received(p, "all_gather"), 5*streamBytes/2)
}

func TestAJointGraphUnderSequenceParallelism(t *testing.T) {
	folder := corpus.Path(t, "torch")
	spec := must(plan.ReadSpec(filepath.Join(folder, "qwen3.sp.yaml")))
	p := must(plan.New(t.Context(), must(format.ReadFile(filepath.Join(folder, "qwen3.joint.json.gz"))), spec))
	// Two layers and the head have five inputs. Each is gathered for both passes, and five gradients are too.
	expect(t, received(p, "all_gather")>>20, 15*224, received(p, "reduce_scatter")>>20, 10*224, received(p, "all_to_all"), 0)
}

func TestReshapesOfOneTensorShareAGather(t *testing.T) {
	g := newGraph().input("x", 2, 8, 16).ints("rows", 16, 16)
	for _, name := range []string{"q", "k"} {
		g.weight(name+".w", 16, 16).op(name + ".x = Reshape x rows").op(fmt.Sprintf("%s = MatMul %[1]s.x %[1]s.w", name))
	}
	p, _ := train(t, g.op("y = Mul q k").Program, `mesh: tp=2, shard: {x: [_, tp, _], "{q,k,*.w}": [_, tp]}`)
	expect(t, communication(p), "all_gather q.x; all_gather q.x")
}

func TestRecompute(t *testing.T) {
	const shard = `mesh: tp=2, shard: {"y*": [_, _], ` + cutWeights + "}"
	plain, _ := train(t, blocks(8), shard)
	p, programs := train(t, blocks(8), "recompute: blocks.*, "+shard)
	// A block no longer keeps its Relu's result, but one block at a time needs that and its product's.
	expect(t, p.Summary().RecvBytes-plain.Summary().RecvBytes, 8*streamBytes, programs[0].RecvBytes, p.Summary().RecvBytes,
		plain.Summary().ActivationLowerBound-p.Summary().ActivationLowerBound >= 6*streamBytes, true,
		len(programs[0].Sections), 8, programs[0].Sections[7].Recomputed, "blocks.7")
}

func TestFSDPGathersOnceForRecomputingAndTheBackwardPass(t *testing.T) {
	p, _ := train(t, blocks(8), `mesh: dp=2, fsdp: dp, recompute: blocks.*, shard: {"{x,*.weight}": [dp, _]}`)
	// Each block's two weights are a bucket.
	expect(t, received(p, "all_gather"), 2*16*weightBytes/2, p.Summary().Collectives[0].Calls, 2*8)
}

func TestFrozenParameters(t *testing.T) {
	model := blocks(2)
	model.Var("blocks.0.up.weight").Frozen = true
	p, programs := train(t, model, `mesh: dp=2, frozen: ["*.down.weight"], shard: {x: [dp, _]}`)
	stage := p.Summary().Stages[0]
	expect(t, communication(p), "all_reduce blocks.1.up.weight.grad", stage.GradientBytes, weightBytes,
		stage.OptimizerBytes, weightBytes, kept(programs[0]), "3: y0; 4: a1; 5: blocks.1.down.weight")
	restored := must(plan.FromParts(must(p.Parts()), nil))
	expect(t, len(must(restored.Lower(0)).Updates), 1)
}

func TestPrecision(t *testing.T) {
	const fsdp = `mesh: dp=2, fsdp: dp, shard: {"{x,*.weight}": [dp, _]}, `
	plain, _ := train(t, blocks(2), fsdp)
	p, _ := train(t, blocks(2), fsdp+"precision: {compute: bfloat16, reduce: float32}")
	// A parameter has its copy for computing besides its master, and its gradient stays as wide.
	stage := p.Summary().Stages[0]
	expect(t, 2*received(p, "all_gather"), received(plain, "all_gather"), received(p, "reduce_scatter"), received(plain, "reduce_scatter"),
		stage.ParameterBytes, weightBytes, stage.GradientBytes, 2*weightBytes, stage.OptimizerBytes, 4*weightBytes,
		must(p.Tensor("y1")).Dtype, "bfloat16", strings.Contains(p.Warnings()[0], "export the model in bfloat16"), true)

	g := newGraph().input("x", 4, 4).weight("w", 4, 4).op("h = MatMul x w").op("wide = Cast h", "to", int64(1))
	p = complete(t, g.op("e = Exp wide").op("y = Mul e w").Program, "{mesh: dp=2, precision: bfloat16}")
	expect(t, must(p.Tensor("e")).Dtype, "float32", must(p.Tensor("y")).Dtype, "bfloat16")

	for _, more := range []string{"optimizer: sgd", "optimizer: {kind: sgd, shard: dp}"} {
		spec := "{mesh: dp=2, shard: {'{input_ids,labels}': [dp, _]}, " + more
		own := complete(t, tinyJoint(), spec+"}").Summary()
		wide, _ := trainWith(t, tinyJoint(), spec+", precision: {reduce: float64}}")
		want := own.ParameterBytes
		if strings.Contains(more, "shard") {
			want /= 2
		}
		expect(t, wide.Summary().RecvBytes-own.RecvBytes, want)
	}
}

func TestChunksAreDealtRoundRobin(t *testing.T) {
	const spec = "mesh: pp=2, microbatches: 8, pipeline: {axis: pp, chunks: 2, split_before: [blocks.1.*, blocks.2.*, blocks.3.*]%s}"
	p, programs := train(t, blocks(4), fmt.Sprintf(spec, ""))
	var held []string
	for _, tensor := range programs[1].Tensors {
		held = append(held, tensor.Name[:len("blocks.0")])
	}
	stages := p.Summary().Stages
	expect(t, slices.Compact(held), "[blocks.1 blocks.3]", totals(p), "6 send", programs[0].RecvBytes, 8*3*streamBytes,
		programs[0].Schedule.Warmup, 4, programs[1].Schedule.Warmup, 2, stages[0].MicrobatchesInFlight, 3)
	// A chunk keeps its input and twice as much again. Stage 0 holds 5 chunks at once, and under GPipe 16.
	all, _ := train(t, blocks(4), fmt.Sprintf(spec, ", schedule: gpipe"))
	expect(t, all.Summary().Stages[0].GraphLowerBound-stages[0].GraphLowerBound, (16-5)*3*streamBytes)

	joint := complete(t, tinyJoint(), "{mesh: pp=2, optimizer: sgd, pipeline: {axis: pp, chunks: 2}}")
	lowerAll(t, joint, plan.LowerOptions{})
}

func TestTheKeysForTrainingAreStored(t *testing.T) {
	p := complete(t, blocks(4), `{mesh: "pp=2,dp=2", microbatches: 4, pipeline: {axis: pp, chunks: 2, schedule: gpipe},
		recompute: blocks.*, frozen: blocks.0.*, precision: {compute: float16, reduce: float32},
		optimizer: {kind: adam, shard: dp, stage: 2}, shard: {"blocks.0:input": [dp, _]}}`)
	restored := must(plan.FromParts(must(p.Parts()), nil))
	again := complete(t, blocks(4), string(must(protojson.Marshal(restored.Spec()))))
	want := must(p.Lower(3))
	for _, other := range []*plan.Plan{restored, again} {
		got := must(other.Lower(3))
		got.Spec = want.Spec // its lines differ
		expect(t, proto.Equal(other.Summary(), p.Summary()), true, proto.Equal(got, want), true)
	}
}

func TestKeysThatNeedABackwardPassSaySo(t *testing.T) {
	p := complete(t, blocks(1), "{mesh: dp=2, recompute: blocks.0, frozen: '*.up.weight', precision: {reduce: float64}}")
	expect(t, len(p.Warnings()), 3, must(p.LowerContext(t.Context(), 0, plan.LowerOptions{Backward: true})).Warnings, "[]")
	p = complete(t, blocks(1), "{mesh: dp=2, optimizer: sgd, frozen: '*'}")
	expect(t, p.Warnings(), "[optimizer: every parameter is frozen, so nothing is trained]")
}

func TestKeysForTrainingRefused(t *testing.T) {
	for text, want := range map[string]string{
		"microbatches: 0": "at least 1",
		"microbatches: 2\npipeline: {axis: x, microbatches: 4}": "only one of them",
		"pipeline: {axis: x, chunks: 0}":                        "from 1 to 1024",
		"pipeline: {axis: x, chunks: 3}":                        "2 stages of 3 chunks need as many uses",
		"pipeline: {axis: x, chunks: 2, split_before: [a]}":     "need 3",
		"pipeline: {axis: x, schedule: zb}":                     "or gpipe",
		"optimizer: {kind: sgd, shard: x, stage: 3}":            "use fsdp",
		"optimizer: {kind: sgd, stage: 2}":                      "needs shard",
		"precision: {compute: int8}":                            "use bfloat16",
		"precision: {reduse: float32}":                          `nearest: "reduce"`,
		"precision: bfloat16\ntensors: {w: 'float32[2]'}":       "declare it as bfloat16",
		"frozen:\n- blocks.0.*\n- y0":                           `line 4: frozen: pattern "y0" matches no parameter`,
		"recompute: block.0":                                    `matches no module (nearest: "blocks.0`,
		"shard: {'block.0:output': [x, _]}":                     "matches no module",
		"shard: {'blocks.0:output': [x, _, _]}":                 `on tensor "y0"`,
	} {
		refused(t, blocks(2), "mesh: x=2\n"+text, want)
	}
	for text, want := range map[string]string{
		"recompute: '*'":           "plan the forward graph",
		"frozen: '*norm.weight'":   "freeze it before the export",
		"shard: {'*:output': [x]}": "does not say which module",
	} {
		refused(t, tinyJoint(), "mesh: x=2\n"+text, want)
	}
	for _, text := range []string{"recompute: blocks.0", "precision: float16"} {
		_, err := must(plan.Prepare(blocks(1))).AsStated(t.Context(), must(plan.ParseSpec([]byte("mesh: x=2\n"+text))))
		expect(t, strings.Contains(fmt.Sprint(err), "cannot be stored as stated"), true)
	}
}
