package plan_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

func TestPaddleProgramsPlanByBatch(t *testing.T) {
	for file, c := range map[string]struct {
		unknown     []int64 // what to put for an input's -1 dims
		collectives string
	}{
		"ppocrv4_rec.pdmodel": {[]int64{8, 320}, ""}, "ppocrv5_rec.json": {[]int64{8, 320}, ""}, "se_resnext50.pdmodel": {[]int64{8}, ""},
		"slanet_while.pdmodel": {[]int64{8, 488, 488}, ""}, "lac_v26.pdmodel": {[]int64{8, 64}, ""}, "ifelse.json": {nil, ""},
		// Its batch is sequences laid end to end, which a cut would break.
		"lac_v16.pdmodel": {[]int64{512}, "2 all_gather"},
		// One for each parameter, and one for the loss.
		"ctr_train.pdmodel": {[]int64{32}, "20 all_reduce"},
	} {
		t.Run(file, func(t *testing.T) {
			model := must(format.ReadFile(corpus.Path(t, "paddle", file)))
			spec := &plan.Spec{Mesh: "dp=4"}
			for _, name := range model.Inputs {
				shape, unknown := slices.Clone(model.Var(name).Shape), c.unknown
				for i, size := range shape {
					if size == -1 {
						shape[i], unknown = unknown[0], unknown[1:]
					}
				}
				spec.Shapes = append(spec.Shapes, &plan.InputShape{Name: name, Shape: shape})
				if len(shape) > 0 {
					spec.Shard = append(spec.Shard, &plan.ShardPattern{Match: name, Sharding: "P('dp')"})
				}
			}
			p, err := plan.New(t.Context(), model, spec)
			if err != nil {
				t.Fatal(err)
			}
			checkMemory(t, p)
			expect(t, totals(p), c.collectives, p.Summary().OpsWithoutRule, 0, p.Summary().NotCounted, "[]")
			if t.Failed() {
				t.Log(p.Warnings(), communication(p))
			}
			for _, v := range model.Vars {
				if reduced := strings.Count(communication(p)+";", "all_reduce "+v.Name+";"); v.GradientOf != "" && reduced != 1 {
					t.Errorf("%s is reduced %d times", v.Name, reduced)
				}
			}
		})
	}
}

func count(p *plan.Plan, kind string, phase program.Phase) (n int) {
	var ops []*program.Op
	for b := range p.Graph().Program().Blocks() {
		ops = append(ops, b.Ops...)
	}
	for _, c := range p.Collectives() {
		if c.Step.Kind == kind && ops[c.OpIndex].Phase == phase {
			n++
		}
	}
	return n
}

func TestTorchExports(t *testing.T) {
	for _, file := range []string{"tiny-llama.pt2", "tiny-llama.joint.json.gz"} {
		checkComplete(t, complete(t, corpusModel(t, file), "mesh: tp=2\nshard:"+tensorParallel))
	}
	p := complete(t, corpusModel(t, "llama-3-8b.forward.json.gz"), corpusSpec(t, "llama"))
	checkComplete(t, p)
	expect(t, totals(p), "64 all_reduce", p.Summary().RecvBytes, 7_516_192_768, p.Summary().ParameterBytes, 2_927_370_240)

	joint := corpusModel(t, "llama-3-8b.joint.json.gz")
	p = complete(t, joint, "mesh: tp=8\nshard:"+tensorParallel)
	checkComplete(t, p)
	// Beyond two for each layer, the loss needs three statistics and one for its gradient, and lm_head its input's gradient.
	forward, backward := count(p, "all_reduce", program.Forward), count(p, "all_reduce", program.Backward)
	if forward != 67 || backward != 66 || len(p.Collectives()) != 133 {
		t.Errorf("%d all-reduces forward and %d backward, in %s", forward, backward, totals(p))
	}

	p = complete(t, joint, corpusSpec(t, "llama-fsdp"))
	checkComplete(t, p)
	reductions := map[string][]string{}
	for _, c := range p.Collectives() {
		reductions[c.Tensor] = append(reductions[c.Tensor], c.Step.Kind)
	}
	for _, v := range joint.Vars {
		if v.GradientOf != "" {
			want := []string{"all_reduce", "reduce_scatter"}[strings.Count(sharding(p, v.GradientOf), "dp")]
			expect(t, reductions[v.Name], []string{want}, sharding(p, v.Name), sharding(p, v.GradientOf))
		}
	}
	turn := 3 * int32(slices.IndexFunc(joint.Ops, func(op *program.Op) bool { return op.Phase == program.Backward }))
	for _, b := range must(p.Buffers(0)) {
		if b.Kind == "copy" && b.Bytes > mib && b.Start < turn && b.End > turn {
			t.Errorf("%v lasts into the backward pass", b)
		}
	}
	if total := p.Summary().Collectives[0]; total.Kind != "all_reduce" || total.Calls > 3 {
		t.Errorf("the small gradients are not bucketed: %v", total)
	}
}

func TestBackwardOpsAreOnTheirForwardOpsStage(t *testing.T) {
	joint := must(format.ReadFile("../testdata/tiny-llama.joint.json.gz"))
	const spec = "mesh: pp=2\noptimizer: adam\npipeline: {axis: pp, split_before: [model.layers.1.*], microbatches: %d}"
	p := complete(t, joint, fmt.Sprintf(spec, 1))
	// One activation goes forward, and its gradient comes back.
	expect(t, count(p, "send", program.Forward), 1, count(p, "send", program.Backward), 1, p.Summary().NotCounted, "[]")
	for _, v := range joint.Vars {
		if v.GradientOf != "" {
			expect(t, must(p.Tensor(v.Name)).Mesh, must(p.Tensor(v.GradientOf)).Mesh)
		}
	}
	one, many := p.Summary().Stages, complete(t, joint, fmt.Sprintf(spec, 4)).Summary().Stages
	extra := many[0].GraphRegionBytes - one[0].GraphRegionBytes
	if extra <= 0 || extra >= one[0].GraphRegionBytes || many[1].PeakBytes != one[1].PeakBytes ||
		one[0].GradientBytes != one[0].ParameterBytes || one[0].OptimizerBytes != 2*one[0].ParameterBytes {
		t.Error(one, many)
	}
}

func TestAWriteThroughAViewKeepsItsTensorCutUnlessItMayCopy(t *testing.T) {
	g := newGraph().input("x", 8, 4)
	for _, name := range []string{"a", "view", "written", "y"} {
		g.AddVar(name, program.Activation, program.Float32, 8, 4)
	}
	g.op("a = aten.neg.default x").op("view = aten.alias.default a").op("written = aten.relu_.default view").op("y = aten.neg.default a")
	p := complete(t, g.Program, "{mesh: dp=2, shard: {x: [dp, _]}}")
	expect(t, sharding(p, "a"), "[dp, _]", sharding(p, "written"), "[dp, _]", p.Summary().OpsWithoutRule, 0)
	g.Ops[1].Type = "aten.reshape.default"
	p = complete(t, g.Program, "{mesh: dp=2, shard: {x: [dp, _]}}")
	expect(t, sharding(p, "a"), "[_, _]", sharding(p, "written"), "[_, _]", p.Summary().OpsWithoutRule, 0)
	g.Ops[3].Inputs[0].Vars[0] = "written"
	expect(t, sharding(complete(t, g.Program, "{mesh: dp=2, shard: {x: [dp, _]}}"), "y"), "[dp, _]")
}

func TestCatOfEmptyTensors(t *testing.T) {
	p := complete(t, newGraph().input("a", 0).input("b", 0).op("y = aten.cat.default a b", "dim", int64(0)).Program, "mesh: x=2")
	expect(t, p.Warnings(), "[]", must(p.Tensor("y")).Shape, "[0]", must(p.Tensor("y")).Dtype, "float32")
}

func TestFailedRuleIsNotBlamedOnTheModel(t *testing.T) {
	p := complete(t, newGraph().input("a").op("y = aten.embedding_dense_backward.default a").Program, "mesh: x=2")
	if warnings := fmt.Sprint(p.Warnings()); !strings.Contains(warnings, "distattrd's own rule failed (runtime error: slice bounds") {
		t.Error(warnings)
	}
}
