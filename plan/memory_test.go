package plan_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

const mib = 1 << 20

func buffers(p *plan.Plan) (all []string) {
	for _, b := range must(p.Buffers(0)) {
		all = append(all, fmt.Sprintf("%s %s %d-%d", b.Kind, b.Name, b.Start, b.End))
	}
	return all
}

func TestViewsShareAndElementwiseOpsReuse(t *testing.T) {
	g := newGraph().input("x", 16, 16).ints("flat", 256).op("a = Relu x").op("b = Neg a").op("v = Reshape b flat").op("y = Exp v")
	expect(t, buffers(complete(t, g.Program, "mesh: x=1")), "[activation x 0-5 activation a 4-15]",
		buffers(complete(t, g.Program, "{mesh: x=1, reuse_inputs: false}")),
		"[activation x 0-5 activation a 4-8 activation b 7-14 activation y 13-15]")
	// Writing over a tensor while reading its transpose would be wrong, and a reshape of a transpose is a copy.
	g = newGraph().input("x", 16, 16).ints("flat", 256).
		op("a = Relu x").op("t = Transpose a").op("b = Add a t").op("u = Transpose b").op("y = Reshape u flat")
	expect(t, buffers(complete(t, g.Program, "mesh: x=1")), "[activation x 0-5 activation a 4-11 activation b 10-17 activation y 16-18]")
}

func TestGatheredWeightsDoNotLast(t *testing.T) {
	g := newGraph().input("x", 4, 16).weight("w", 16, 16).op("h = MatMul x w").op("t = Transpose w").op("y = MatMul h t")
	p := complete(t, g.Program, "{mesh: dp=2, fsdp: [dp], shard: {x: [dp, _], w: [dp, _]}}")
	expect(t, communication(p), "all_gather w; all_gather t", sharding(p, "t"), "[_, dp]",
		buffers(p), "[activation x 0-2 copy w 0-2 activation h 1-8 copy t 6-8 activation y 7-9]")
}

func layers(n int) graph {
	g := newGraph().input("h0", 8, 512)
	for i := range n {
		g.weight(fmt.Sprintf("layers.%d.w", i), 512, 512).
			op(fmt.Sprintf("m%d = MatMul h%d layers.%d.w", i, i, i)).op(fmt.Sprintf("h%d = Add m%d h%d", i+1, i, i))
	}
	return g
}

func stageParameters(p *plan.Plan) (all []int64) {
	for _, s := range p.Summary().Stages {
		all = append(all, s.ParameterBytes/mib)
	}
	return all
}

func TestTheHeaviestStageMustFit(t *testing.T) {
	const spec = "mesh: pp=4\nmemory: 2.5MiB\npipeline: {axis: pp, split_before: [layers.1.*, layers.3.*, layers.5.*]}\n"
	p := complete(t, layers(8).Program, spec)
	s := p.Summary()
	expect(t, stageParameters(p), "[1 2 2 3]", s.ParameterBytes, 3*mib, s.Fits, "no", s.OverBytes, s.Stages[3].PeakBytes-5*mib/2,
		communication(p), "send h1; send h3; send h5", must(p.Op("7")).Attr.ProcessMesh.ProcessIds, "[2]")
	declared := spec + "tensors:\n"
	for i := range 8 {
		declared += fmt.Sprintf("  layers.%d.w: float32[512,512]\n", i)
	}
	expect(t, stageParameters(complete(t, nil, declared)), "[1 2 2 3]",
		stageParameters(complete(t, layers(8).Program, "{mesh: pp=4, memory: 2.5MiB, pipeline: pp}")), "[2 2 2 2]")
	refused(t, layers(8).Program, strings.Replace(spec, "layers.3.*", "layer.3.*", 1),
		"line 3", `"layer.3.*" matches no parameter`, `"layers.3.w"`)
	refused(t, layers(8).Program, strings.Replace(spec, "layers.5.*", "layers.2.*", 1), "order of execution")
	refused(t, layers(8).Program, strings.Replace(spec, "pp=4", "pp=3", 1), "3 stages need 2")
	refused(t, layers(2).Program, "{mesh: pp=4, pipeline: pp}", "there are 2")
	refused(t, layers(2).Program, "{mesh: pp=2, pipeline: pp, shard: {h0: [pp, _]}}", "is the pipeline's")
}

func TestATiedWeightLivesOnEachStageThatUsesIt(t *testing.T) {
	g := layers(3).op("t = Transpose layers.0.w").op("y = MatMul h3 t")
	p := complete(t, g.Program, `{mesh: "tp=2,pp=3", pipeline: {axis: pp, split_before: [layers.1.*, layers.2.*]}, shard: {h0: [tp, _]}}`)
	expect(t, stageParameters(p), "[1 1 2]", must(p.Tensor("layers.0.w")).Mesh, "tp=2,pp=2@0,2-3,5", communication(p), "send h1; send h2")
}

func TestMicrobatchesInFlight(t *testing.T) {
	regions := func(microbatches int) (all []int64) {
		spec := fmt.Sprintf("{mesh: pp=4, pipeline: {axis: pp, microbatches: %d}}", microbatches)
		for _, s := range complete(t, layers(8).Program, spec).Summary().Stages {
			all = append(all, s.GraphRegionBytes)
		}
		return all
	}
	one := regions(1)
	expect(t, regions(8), []int64{4 * one[0], 3 * one[1], 2 * one[2], one[3]}, regions(2)[0], 2*one[0])
}

func TestOptimizerState(t *testing.T) {
	p := complete(t, nil, `
mesh: dp=2,ep=8
memory: 80GiB
tensors: {experts: "bfloat16[8,3,4096,14336]"}
shard: {experts: [ep, _, _, _]}
optimizer: {kind: adam, shard: dp}`)
	s := p.Summary().Stages[0]
	expect(t, s.ParameterBytes, 336*mib, s.OptimizerBytes, 1008*mib, s.GradientBytes, 336*mib, p.Summary().Fits, "unknown",
		communication(p), "reduce_scatter experts.grad; all_gather experts")
	s = complete(t, layers(2).Program, "{mesh: dp=2, optimizer: sgd}").Summary().Stages[0]
	expect(t, s.OptimizerBytes, 2*mib, s.GradientBytes, 2*mib)
}

func TestGradientsAreReducedInBuckets(t *testing.T) {
	const spec = "mesh: dp=4\nmemory: 1GiB\noptimizer: adam\nshard: {h0: [dp, _]}\n"
	p := complete(t, layers(8).Program, spec+"bucket: 3MiB")
	total := p.Summary().Collectives[0]
	expect(t, totals(p), "8 all_reduce", total.Calls, 3, p.Summary().Fits, "yes", len(p.Summary().NotCounted), 0,
		complete(t, layers(8).Program, spec+"bucket: 0").Summary().Collectives[0].Calls, 8)

	// A bucket's fields have the offsets that gpu.LayOutFields gives.
	g := newGraph().input("x", 4, 3).weight("a", 3, 3).weight("b", 3, 17).weight("c", 17, 1).
		op("h = MatMul x a").op("i = MatMul h b").op("y = MatMul i c")
	fields, _, err := gpu.LayOutFields(0, []int64{17 * 4, 51 * 4, 9 * 4})
	for i, c := range complete(t, g.Program, "{mesh: dp=2, optimizer: sgd, shard: {x: [dp, _]}}").Collectives() {
		expect(t, err, nil, c.Bucket, 1, c.BucketOffset, fields[i].Offset)
	}
}

func TestCollectivesThatCannotWaitAreNotFused(t *testing.T) {
	g := newGraph().input("x", 4, 4).
		op("a = ReduceSum x").op("b = ReduceSumSquare x").op("d = Pow x a").op("c = ReduceSum d").op("e = Pow b c")
	var buckets []int32
	for _, c := range complete(t, g.Program, "{mesh: dp=2, shard: {x: [dp, _]}}").Collectives() {
		buckets = append(buckets, c.Bucket)
	}
	expect(t, buckets, "[1 1 0]")
}

func TestTheHeaviestRankIsFound(t *testing.T) {
	p := complete(t, nil,
		`{mesh: x=2, reserve: 1KiB, memory: 2KiB, tensors: {a: "int4[9]", b: "int8[10]"}, shard: {a: [x], b: [x(sizes=1+9)]}}`)
	view := must(p.Rank(0))
	expect(t, p.Summary().ParameterBytes, 11, p.Summary().PeakBytes, 2048,
		p.Summary().Fits, "yes", view.Tensors[0].Bytes, 3, view.Tensors[1].Offset, 512)
}

func TestAsStatedCountsOnlyWhatItCan(t *testing.T) {
	g := layers(1)
	g.AddVar("cache", program.State, program.Float32, -1)
	s := must(must(plan.Prepare(g.Program)).AsStated(t.Context(), &plan.Spec{Mesh: "x=2", Memory: "1GiB"})).Summary()
	expect(t, s.ParameterBytes, mib, s.Fits, "unknown", len(s.NotCounted), 2)
}

func TestSweep(t *testing.T) {
	spec := must(plan.ParseSpec([]byte("mesh: dp=1,tp=1\nmemory: 420KiB\nshard:\n  input_ids: [dp, _]" + tensorParallel)))
	var got []string
	for _, c := range must(must(plan.Prepare(tinyLlama())).Sweep(t.Context(), spec, 4)) {
		got = append(got, fmt.Sprintf("%s %.5s", c.Spec.Mesh, c.Rejected))
	}
	expect(t, strings.Join(got, "; "), "dp=2,tp=2 ; dp=4,tp=1 needs; dp=1,tp=4 stric")
}

func TestEveryGradientThatRanksShareIsReduced(t *testing.T) {
	const spec = "{mesh: dp=2, optimizer: sgd, shard: {%s}}"
	// Only what is made of the weight meets the batch, as with a table of positions. Its two rows are less to sum than all eight.
	g := newGraph().input("x", 4, 2, 16).weight("w", 8, 16).ints("at", 0, 1).op("rows = Gather w at").op("y = Add x rows")
	expect(t, communication(complete(t, g.Program, fmt.Sprintf(spec, "x: [dp, _, _]"))), "all_reduce rows.grad")
	// Each rank uses a slice of the weight, and has all of that slice's gradient.
	g = newGraph().input("x", 4, 16).weight("w", 16).op("y = Mul x w")
	expect(t, communication(complete(t, g.Program, fmt.Sprintf(spec, "x: [_, dp], w: [_]"))), "all_gather w.grad",
		communication(complete(t, g.Program, fmt.Sprintf(spec, "x: [_, dp]"))), "")
	// The product leaves y's gradient pending. Only w needs it, and is a quarter of its size.
	g.weight("m", 16, 16).op("z = MatMul y m")
	expect(t, communication(complete(t, g.Program, fmt.Sprintf(spec, "m: [_, dp]"))), "all_reduce w.grad")

	g = layers(3).op("t = Transpose layers.0.w").op("y = MatMul h3 t")
	p := complete(t, g.Program, "{mesh: pp=3, optimizer: sgd, pipeline: {axis: pp, split_before: [layers.1.*, layers.2.*]}}")
	expect(t, communication(p), "send h1; send h2; send h2.grad; send h1.grad; all_reduce layers.0.w.grad",
		p.Collectives()[4].Step.GroupSize, 2)
}

func TestAnInputThatIsWrittenLaterIsReadInTime(t *testing.T) {
	g := newGraph().input("x", 16, 16).op("old = Identity x").op("x = Neg x").op("y = Add old x")
	expect(t, buffers(complete(t, g.Program, "mesh: dp=2")), "[activation x 0-8 activation old 1-9]")

	// The gather of x cannot wait for that of a until after x has changed.
	g = newGraph().input("x", 16, 16).input("z", 16, 16).op("a = Relu z").op("b = Neg x").op("x = Exp z").op("c = Neg a")
	p := complete(t, g.Program, "{mesh: dp=2, rules: {Neg: 'a b -> a b; whole a; whole b'}, shard: {x: [dp, _], z: [dp, _]}}")
	expect(t, communication(p), "all_gather x; all_gather a", p.Summary().Collectives[0].Calls, 2)
}

// lifetime returns the ticks of a variable's first buffer.
func lifetime(p *plan.Plan, name string) string {
	for _, b := range must(p.Buffers(0)) {
		if b.Name == name {
			return fmt.Sprintf("%d-%d", b.Start, b.End)
		}
	}
	return "none"
}

func TestResultsOutlastTheOptimizer(t *testing.T) {
	p := complete(t, layers(2).Program, "{mesh: dp=2, optimizer: sgd, reuse_inputs: false, shard: {h0: [dp, _]}}")
	// Four ops take 12 ticks, and their backward pass 12 more. The gradients' bucket follows.
	expect(t, lifetime(p, "h2"), "10-25", lifetime(p, "layers.1.w.grad"), "24-25")
}

func TestWhatALaterRoundNeedsLastsThroughTheLoop(t *testing.T) {
	g := newGraph().input("x", 16, 16).op("outer = Softmax x").op(" = my.repeat x")
	body := g.Ops[1].AddBlock("body")
	for _, name := range []string{"last", "seen"} {
		body.AddVar(name, program.Activation, program.Float32, 16, 16)
	}
	addOp(body, "a = Softmax last")
	inner := addOp(body, " = my.maybe a").AddBlock("body")
	inner.AddOp("Softmax").In("", "a").Out("", "seen")
	inner.Outputs = []string{"outer"}
	addOp(body, "last = Softmax seen")
	addOp(body, "b = Softmax x")
	p := complete(t, g.Program, "mesh: dp=2")
	expect(t, lifetime(p, "last"), "4-21", lifetime(p, "seen"), "4-21", lifetime(p, "outer"), "1-21")
}

func TestAnUnreadOpIsOnItsWeightsStage(t *testing.T) {
	g := layers(2).op("t = Transpose layers.1.w")
	g.Outputs = []string{"h2"}
	p := complete(t, g.Program, "{mesh: pp=2, pipeline: pp}")
	expect(t, must(p.Op("4")).Attr.ProcessMesh.ProcessIds, "[1]", stageParameters(p), "[1 1]", communication(p), "send h1")
}

func TestAParameterIsSteppedOnItsStage(t *testing.T) {
	g := layers(2)
	g.AddVar("step", program.State, program.Float32)
	forward := g.Ops
	g.Ops = nil
	g.op("step = Neg step").op("rate = Exp step")
	g.Ops = append(g.Ops, forward...)
	for _, w := range []string{"layers.1.w", "layers.0.w"} {
		addOp(&g.Block, w+" = Mul "+w+" rate").Phase = program.Optimizer
	}
	p := complete(t, g.Program, "{mesh: pp=2, pipeline: pp}")
	expect(t, stageParameters(p), "[1 1]", communication(p), "send h1; send rate")
}

func TestAWriteInPlaceMustReachEveryStagesCopy(t *testing.T) {
	g := layers(2)
	g.AddVar("cache", program.State, program.Float32, 8, 512)
	g.AddVar("written", program.Activation, program.Float32, 8, 512)
	g.op("written = aten.add_.Tensor cache h2")
	const spec = "{mesh: pp=2, pipeline: pp}"
	expect(t, must(complete(t, g.Program, spec).Tensor("cache")).Mesh, "pp=1@1")
	g.Ops[1].Inputs[0].Vars[1] = "cache"
	refused(t, g.Program, spec, `writes into "cache" on stage [1]`, "stages [0 1]")
}

func TestAWriteToAReshardedCopyIsCopiedBack(t *testing.T) {
	g := layers(1)
	g.AddVar("cache", program.State, program.Float32, 8, 512)
	g.AddVar("written", program.Activation, program.Float32, 8, 512)
	addOp(&g.Block, "written = aten.cumsum_.default cache").Attrs = map[string]any{"dim": int64(0)}
	p := complete(t, g.Program, "{mesh: tp=2, shard: {cache: [_, tp]}}")
	expect(t, p.Warnings(), "[]", communication(p), "", assignments(must(p.Lower(0))), "[]")
	// The sum runs along the cut dim, so it is taken of a gathered copy, of which each rank slices its part.
	p = complete(t, g.Program, "{mesh: tp=2, shard: {cache: [tp, _]}}")
	expect(t, p.Warnings(), "[]", steps(must(p.Lower(0)), "forward"), "all_gather[8 512]; copy[8 512]; slice[4 512]",
		assignments(must(p.Lower(0))), "[cache]")
}

// assignments lists the values that a rank copies others into.
func assignments(own *plan.RankProgram) (targets []string) {
	for _, in := range own.Instructions {
		if assignment := in.GetAssignment(); assignment != nil {
			targets = append(targets, assignment.Target)
		}
	}
	return targets
}

func TestABranchReturnsOnlyWhatItsStageHas(t *testing.T) {
	g := layers(2)
	g.AddVar("c", program.Input, program.Bool)
	g.op("y = If c")
	branch := g.Ops[len(g.Ops)-1]
	then, otherwise := branch.AddBlock("then_branch"), branch.AddBlock("else_branch")
	then.Outputs, otherwise.Outputs = []string{"h2"}, []string{"h0"}
	const spec = "{mesh: pp=2, pipeline: pp}"
	expect(t, must(complete(t, g.Program, spec).Tensor("h0")).Mesh, "pp=2")

	otherwise.Outputs = []string{"m0"}
	refused(t, g.Program, spec, `on stage [1] returns "m0" from stage [0]`)
	addOp(otherwise, "r = Identity m0")
	otherwise.Outputs = []string{"r"}
	expect(t, strings.Contains(communication(complete(t, g.Program, spec)), "send m0"), true)
}
