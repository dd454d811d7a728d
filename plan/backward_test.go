package plan_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/plantest"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// The expectations in this file are worked out from docs/lowering.md. A ring of two that
// sums a tensor receives all its bytes, and one that gathers or scatters it receives half.

// train plans a program with an optimizer, and returns its ranks' checked programs too.
func train(t *testing.T, p *program.Program, spec string) (*plan.Plan, []*plan.RankProgram) {
	t.Helper()
	planned := complete(t, p, "{optimizer: sgd, "+spec+"}")
	expect(t, planned.Summary().DerivedBackward, true)
	return planned, lowerAll(t, planned, plan.LowerOptions{})
}

// withInputGradient returns rank 0's program if x needs a gradient too.
func withInputGradient(t *testing.T, p *plan.Plan) *plan.RankProgram {
	t.Helper()
	return lowerAll(t, p, plan.LowerOptions{InputGradients: []string{"x"}})[0]
}

// kept writes what each differentiated op keeps, with a ~ for a copy.
func kept(own *plan.RankProgram) string {
	var parts []string
	for _, in := range own.Instructions {
		if op := in.GetOp(); op.GetDifferentiated() {
			text := fmt.Sprint(op.Index, ":")
			for _, name := range op.Keeps {
				text += " " + strings.SplitAfter(name, "~")[0]
			}
			parts = append(parts, text)
		}
	}
	return strings.Join(parts, "; ")
}

func TestMegatronMLP(t *testing.T) {
	p, programs := train(t, plantest.MLP(), "mesh: tp=2, shard: {up: [_, tp], down: [tp, _]}")
	// Relu's gradient follows from its output.
	expect(t, communication(p), "all_reduce y", programs[0].RecvBytes, 8*16*4, kept(programs[0]), "0: x; 1: a; 2: a down")
	// The one sum of the backward pass is that of the input's gradient.
	own := withInputGradient(t, p)
	expect(t, steps(own, "forward"), "all_reduce[8 16]", steps(own, "backward"), "all_reduce[8 16]", steps(own, "step"), "",
		own.RecvBytes, 2*8*16*4, own.Inputs[0].Differentiated, true, programs[0].Inputs[0].Differentiated, false)
}

func TestSequenceParallelismSwapsGathersAndScatters(t *testing.T) {
	p, _ := train(t, plantest.MLP(), "mesh: tp=2, shard: {x: [tp, _], up: [_, tp], h: [_, tp], down: [tp, _], y: [tp, _]}")
	own := withInputGradient(t, p)
	expect(t, communication(p), "all_gather x; reduce_scatter y; all_gather y.grad; all_gather x",
		steps(own, "backward"), "all_gather[8 16]; all_gather[8 16]; reduce_scatter[4 16]")
}

func TestTheGradientsOfQKVAreSummedOnce(t *testing.T) {
	g := newGraph().input("x", 8, 16).weight("w", 16, 16).op("h = MatMul x w")
	for _, name := range []string{"q", "k", "v"} {
		g.weight(name+".w", 16, 16).op(fmt.Sprintf("%s = MatMul h %s.w", name, name))
	}
	g.op("y = Sum q k v")
	p, programs := train(t, g.Program, `mesh: tp=2, shard: {w: [_, _], h: [_, _], "*.w": [_, tp]}`)
	c := p.Collectives()[0]
	expect(t, communication(p), "all_reduce h.grad", c.Backward, true, c.OpIndex, 0, programs[1].RecvBytes, 8*16*4,
		strings.HasPrefix(c.Op, "the backward pass of "), true)
	why := must(p.ExplainCollective(0))
	expect(t, why.Reason, "its gradient is [_, _] partial(tp), but the backward pass of MatMul #0 needs it as [_, _]",
		len(why.Chains), 1, why.Chains[0].Origin, "shard: *.w")
}

func TestTheGradientOfALoRAAdaptersWholeMatrix(t *testing.T) {
	g := newGraph().input("x", 64, 16).weight("w", 16, 16).weight("a", 16, 4).weight("b", 4, 16).
		op("base = MatMul x w").op("low = MatMul x a").op("delta = MatMul low b").op("y = Add base delta")
	// A is cut like the layer's weight, along the dim that is summed over: its columns, as PyTorch stores it.
	const rowParallel = "mesh: tp=2, shard: {x: [_, tp], w: [tp, _], a: [tp, _], b: [_, _], y: [_, _], %s}"
	// Each rank multiplies its own term of x·A by B, and so has a term of B's gradient.
	p, _ := train(t, g.Program, fmt.Sprintf(rowParallel, `"{base,low,delta}": "[_, _] partial(tp)"`))
	expect(t, communication(p), "all_reduce y; all_reduce b.grad", p.Summary().RecvBytes, 64*16*4+4*16*4)
	// If x·A is summed first, all ranks run the second product alike.
	p, _ = train(t, g.Program, fmt.Sprintf(rowParallel, `"{base,low,delta}": [_, _]`))
	expect(t, communication(p), "all_reduce base; all_reduce low")
	// If the adapter's rank is cut, each rank uses two rows of B, and gets the gradient of those alone.
	p, _ = train(t, g.Program, `mesh: tp=2, shard: {"{x,w,b,base}": [_, _], a: [_, tp], "{delta,y}": "[_, _] partial(tp)"}`)
	expect(t, communication(p), "all_gather b.grad")
}

func TestACopiedSegmentIsSummedOnItsOwn(t *testing.T) {
	g := newGraph().input("x", 8, 20).weight("w", 20).op("y = Mul x w")
	p, programs := train(t, g.Program, `mesh: tp=2, shard: {x: "[_, 16@tp + 4@_]", w: "[16@tp + 4@_]"}`)
	expect(t, communication(p), "all_reduce w.grad", p.Summary().RecvBytes, 4*4)
	for _, own := range programs {
		// Of its 12 elements, a rank shares the last 4.
		sum := own.Routes[own.Updates[0].Move.GetBackward()].Steps[0]
		part := sum.Receives[0].Dims[0].Ranges[0]
		expect(t, steps(own, "step"), "all_reduce[12]", part.Start, 8, part.Stop, 12, sum.Group, "[0 1]", own.RecvBytes, 4*4)
	}
}

func TestFSDPGathersAgainOnlyWhatIsKept(t *testing.T) {
	p, programs := train(t, plantest.MLP(), "mesh: dp=2, fsdp: [dp], shard: {x: [dp, _], up: [dp, _], down: [dp, _]}")
	// Nothing needs the gradient of x, which is all that the first product would read its weight for.
	expect(t, communication(p), "all_gather up; all_gather down; all_gather down; reduce_scatter down.grad; reduce_scatter up.grad",
		kept(programs[0]), "0: x; 1: a; 2: a down~", programs[0].RecvBytes, 5*1024)
	expect(t, steps(withInputGradient(t, p), "backward"),
		"all_gather[32 16]; reduce_scatter[16 16]; all_gather[16 32]; reduce_scatter[8 32]")
}

// Of twelve equal weights, three make a quarter. The first op's is not read by its backward pass.
func TestFSDPFusesSmallWeights(t *testing.T) {
	g := newGraph().input("h0", 4, 8)
	for i := range 12 {
		g = g.weight(fmt.Sprint("w", i), 8, 8).op(fmt.Sprintf("h%d = MatMul h%d w%d", i+1, i, i))
	}
	for bucket, want := range map[string]string{"25MiB": "23 in 8, 12 in 4", "512": "23 in 12, 12 in 6", "0": "23 in 23, 12 in 12"} {
		p, _ := train(t, g.Program, `mesh: dp=2, fsdp: [dp], shard: {"{h0,w*}": [dp, _]}, bucket: `+bucket)
		gathers, scatters := p.Summary().Collectives[0], p.Summary().Collectives[1]
		expect(t, fmt.Sprintf("%d in %d, %d in %d", gathers.Count, gathers.Calls, scatters.Count, scatters.Calls), want)
	}
}

// The ranks that send it do not run the op, so nothing in their backward pass would send it again.
func TestAWeightFromOtherRanksIsKept(t *testing.T) {
	g := graph{plantest.MLP()}
	g.on("down", "dp=2@8-9", "[dp, _]")
	p, programs := train(t, g.Program, "mesh: dp=2, fsdp: [dp], shard: {x: [dp, _], y: [dp, _]}")
	expect(t, p.Ranks(), "[0 1 8 9]", kept(programs[0]), "0: x; 1: a; 2: a down~")
	for _, c := range p.Collectives() {
		expect(t, c.Backward && c.Tensor == "down", false)
	}
}

func TestALongSumKeepsNothing(t *testing.T) {
	g := newGraph().input("x", 4).weight("w", 4).op("y = Sum x" + strings.Repeat(" w", 3000)).op("z = Max y" + strings.Repeat(" w", 2))
	_, programs := train(t, g.Program, "mesh: dp=2")
	expect(t, kept(programs[0]), "0:; 1: y w w")
}

func TestZeRO(t *testing.T) {
	const spec = "{mesh: dp=2, optimizer: {kind: adam, shard: dp}, shard: {%s}}"
	p := complete(t, plantest.MLP(), fmt.Sprintf(spec, "x: [dp, _]"))
	own := lowerAll(t, p, plan.LowerOptions{})[1]
	expect(t, communication(p), "reduce_scatter down.grad; reduce_scatter up.grad; all_gather down; all_gather up",
		p.Summary().Collectives[0].Calls, 1, p.Summary().Collectives[1].Calls, 1, own.RecvBytes, 4*1024,
		steps(own, "backward"), "", own.Types[own.Updates[0].Type].Shape, "[16 16]")
	// Ranks that see the same data have the same gradient, and each takes its part.
	p = complete(t, plantest.MLP(), fmt.Sprintf(spec, ""))
	expect(t, steps(must(p.Lower(1)), "step"), "slice[16 16]; slice[8 32]; all_gather[32 16]; all_gather[16 32]")
}

func TestATiedWeightIsSummedOverItsStages(t *testing.T) {
	g := layers(3).op("t = Transpose layers.0.w").op("y = MatMul h3 t")
	_, programs := train(t, g.Program, "mesh: pp=3, pipeline: {axis: pp, microbatches: 4, split_before: [layers.1.*, layers.2.*]}")
	const hidden, weight = 8 * 512 * 4, 512 * 512 * 4
	first, middle, last := programs[0], programs[1], programs[2]
	expect(t, steps(first, "step"), "all_reduce[512 512]", steps(middle, "step"), "", steps(last, "step"), "all_reduce[512 512]",
		first.Routes[first.Updates[0].Move.GetBackward()].Steps[0].Group, "[0 2]", middle.PipelineRanks, "[0 1 2]",
		first.RecvBytes, 4*hidden+weight, middle.RecvBytes, 4*2*hidden, last.RecvBytes, 4*hidden+weight)
}

func TestNoGradientPassesADetachOrANoGradBlock(t *testing.T) {
	model := func(stop func(g graph)) *program.Program {
		g := newGraph().input("x", 8, 16).weight("first", 16, 16).weight("second", 16, 16)
		for _, name := range []string{"h", "stopped", "y"} {
			g.AddVar(name, program.Activation, program.Float32, 8, 16)
		}
		g.op("h = aten.mm.default x first")
		stop(g)
		g.op("y = aten.mm.default stopped second")
		g.Outputs = []string{"y"}
		return g.Program
	}
	block := func(enabled bool) func(g graph) {
		return func(g graph) {
			body := addOp(&g.Block, "stopped = higher_order.wrap_with_set_grad_enabled h", "0", enabled).AddBlock("body")
			body.AddVar("r", program.Activation, program.Float32, 8, 16)
			addOp(body, "r = aten.neg.default h")
			body.Outputs = []string{"r"}
		}
	}
	const spec = "mesh: dp=2, shard: {x: [dp, _]}"
	for _, stop := range []func(g graph){func(g graph) { g.op("stopped = aten.detach.default h") }, block(false)} {
		p, programs := train(t, model(stop), spec)
		expect(t, communication(p), "all_reduce second.grad", programs[0].Instructions[0].GetOp().Differentiated, false)
	}
	p, _ := train(t, model(block(true)), spec)
	expect(t, communication(p), "all_reduce second.grad; all_reduce first.grad")
}

func TestMemoryOfABackwardPass(t *testing.T) {
	// The ops run in ticks 1, 4 and 7, and are undone in 16, 13 and 10. y's gradient arrives in tick 9.
	// Relu keeps only its output a, and so writes that over h.
	p, _ := train(t, plantest.MLP(), "mesh: x=1, memory: 1MiB")
	expect(t, strings.Join(buffers(p), "; "), "activation x 0-17; activation h 1-14; activation y 7-18; "+
		"gradient y 9-11; gradient a 10-14; gradient down 10-11; gradient h 13-17; gradient up 16-17")
	// In tick 10: x, y and y's gradient have 512 bytes each; a and its gradient 1024; down's gradient 2048.
	stage := p.Summary().Stages[0]
	expect(t, stage.ActivationBytes, 3*512+2*1024+2048, stage.GraphLowerBound, stage.ActivationBytes, stage.BufferBytes, 0,
		stage.PeakOpIndex, 2, strings.HasPrefix(stage.PeakOp, "the backward pass of "), true,
		stage.VariableRegionBytes, 3*2*2048, p.Summary().Fits, "yes")
}

func TestACrossEntropyNeedsThreeTensorsOfScores(t *testing.T) {
	g := newGraph().weight("scores", 64, 1000)
	g.AddVar("labels", program.Input, program.Int64, 64)
	g.AddVar("loss", program.Activation, program.Float32)
	g.op("loss = aten.cross_entropy_loss.default scores labels")
	g.Ops[0].Inputs = []program.Slot{{Name: "self", Vars: []string{"scores"}}, {Name: "target", Vars: []string{"labels"}}}
	g.Outputs = []string{"loss"}
	p, _ := train(t, g.Program, "mesh: x=1")
	// Beside the scores themselves, there are their gradient and that of their softmax.
	expect(t, p.Summary().Stages[0].ActivationBytes/(64*1000*4), 2)
}

func TestBackwardIsDerivedOnlyWhenAskedFor(t *testing.T) {
	p := complete(t, plantest.MLP(), "{mesh: dp=2, shard: {x: [dp, _]}}")
	plain, trained := must(p.Lower(0)), lowerAll(t, p, plan.LowerOptions{Backward: true})[0]
	expect(t, p.Summary().DerivedBackward, false, plain.Backward, false, len(plain.Updates), 0, plain.RecvBytes, 0,
		trained.Backward, true, steps(trained, "step"), "all_reduce[32 16]; all_reduce[16 32]")

	_, err := p.Lower(2)
	expect(t, errors.Is(err, plan.ErrNotFound), true)
	_, err = p.LowerContext(t.Context(), 0, plan.LowerOptions{InputGradients: []string{"up"}})
	expect(t, err, `tensor "up" is no input: its role is parameter`)
}
