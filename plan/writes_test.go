package plan_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// This file has ops that write into their inputs. proof/test_writes.py checks such programs' numbers.

// shaped declares activations, since an ATen op takes its sizes from its outputs.
func (g graph) shaped(names string, shape ...int64) graph {
	for name := range strings.FieldsSeq(names) {
		g.AddVar(name, program.Activation, program.Float32, shape...)
	}
	return g
}

// forEach adds an op that doubles a tensor, and gives nothing.
func (g graph) forEach(name string) graph {
	g.AddOp("aten._foreach_mul_.Scalar").In("self", name).Set("scalar", 2.0)
	return g
}

// intoOut adds an op that negates a tensor into itself, and returns that.
func (g graph) intoOut(name string) graph {
	g.shaped(name+".out", g.Var(name).Shape...)
	g.AddOp("aten.neg.out").In("self", name).In("out", name).Out("", name+".out")
	return g
}

var updaters = map[string]func(graph, string) graph{"_foreach": graph.forEach, "out": graph.intoOut}

// order writes a rank's outermost instructions: an op as its index, an assignment as =,
// and a move as its tensor, with a * if it shares a call.
func order(own *plan.RankProgram) string {
	var parts []string
	for _, in := range own.Instructions {
		switch move := in.GetMove(); {
		case in.GetOp() != nil:
			parts = append(parts, fmt.Sprint(in.GetOp().Index))
		case move == nil:
			parts = append(parts, "=")
		default:
			name, _, _ := strings.Cut(move.Input+"~"+move.Output, "~")
			parts = append(parts, name+strings.Repeat("*", min(int(move.Bucket), 1)))
		}
	}
	return strings.Join(parts, " ")
}

func TestABucketGathersAnActivationOnlyAfterItsUpdate(t *testing.T) {
	for name, update := range updaters {
		g := newGraph().input("x", 4, 8).shaped("a b c", 4, 8)
		g.op("a = aten.neg.default x").op("b = aten.neg.default x").op("c = aten.neg.default x")
		update(g, "a").op("y = my.op a b c")
		p := complete(t, g.Program, `{mesh: x=2, shard: {"{x,a,b,c}": [x, _]}}`)
		want := map[string]string{"_foreach": "0 1 2 b* c* 3 a 4", "out": "0 1 2 a* b* c* a 3 a = a 4"}
		expect(t, order(lowerAll(t, p, plan.LowerOptions{})[0]), want[name])
	}
}

func TestABucketGathersAWeightOnlyAfterItsUpdate(t *testing.T) {
	g := newGraph().input("h0", 4, 8)
	for i := range 12 {
		g.weight(fmt.Sprint("w", i), 8, 8).shaped(fmt.Sprint("h", i+1), 4, 8)
		if i == 1 {
			g.forEach("w1")
		}
		g.op(fmt.Sprintf("h%d = aten.mm.default h%d w%d", i+1, i, i))
	}
	g.forEach("w2") // too late to matter
	g.Outputs = []string{"h12"}
	p := complete(t, g.Program, `{mesh: dp=2, fsdp: [dp], shard: {"{h0,w*}": [dp, _]}}`)
	got, _, _ := strings.Cut(order(lowerAll(t, p, plan.LowerOptions{})[0]), " w4")
	expect(t, got, "w0* w1* w2* w3* 0 w1 1 w1 = w1 2 3 4")
}

func TestAViewThatIsUpdatedStaysAView(t *testing.T) {
	for _, update := range updaters {
		for result, want := range map[string]string{"a": "aten.view.default", "flat": "aten.reshape.default"} {
			g := newGraph().input("x", 4, 8).shaped("a", 4, 8).shaped("flat", 32)
			g.op("a = aten.neg.default x").op("flat = aten.view.default a", "size", []int64{32})
			update(g, "flat").Outputs = []string{result}
			own := lowerAll(t, complete(t, g.Program, "mesh: x=2"), plan.LowerOptions{})[0]
			expect(t, own.Instructions[1].GetOp().Op.Type, want)
		}
	}
}

// products returns a graph in which each of some weights multiplies h0 in turn. between may add ops before each product.
func products(count int, between func(g graph, i int)) graph {
	g := newGraph().input("h0", 8, 8)
	for i := range count {
		g.weight(fmt.Sprint("w", i), 8, 8).shaped(fmt.Sprint("h", i+1), 8, 8)
		between(g, i)
		g.op(fmt.Sprintf("h%d = aten.mm.default h%d w%d", i+1, i, i))
	}
	g.Outputs = []string{fmt.Sprint("h", count)}
	return g
}

func TestAnUpdatedTensorIsMadeOnOneStage(t *testing.T) {
	for _, update := range updaters {
		g := products(2, func(g graph, i int) {
			if i == 0 {
				g.shaped("ones", 8, 8).op("ones = aten.ones.default", "size", []int64{8, 8})
				update(g, "ones")
			}
		})
		g.shaped("y", 8, 8).op("y = aten.add.Tensor h2 ones").Outputs = []string{"y"}
		p := complete(t, g.Program, "{mesh: pp=2, pipeline: pp}")
		expect(t, p.Warnings(), "[]", must(p.Tensor("ones")).Mesh, must(p.Tensor("h1")).Mesh)
		lowerAll(t, p, plan.LowerOptions{})
	}
}

func TestATensorThatOneStageUpdatesIsMadeThere(t *testing.T) {
	g := products(2, func(g graph, i int) {
		if i == 0 {
			g.shaped("ones", 8, 8).op("ones = aten.ones.default", "size", []int64{8, 8})
		}
	})
	g.AddOp("aten._foreach_add_.List").In("self", "ones").In("other", "h2")
	g.shaped("y", 8, 8).op("y = aten.neg.default ones").Outputs = []string{"y"}
	p := complete(t, g.Program, "{mesh: pp=2, pipeline: pp}")
	expect(t, p.Warnings(), "[]", communication(p), "send h1")
}

func TestNoStageStartsBeforeAnUpdate(t *testing.T) {
	for _, update := range updaters {
		g := products(2, func(g graph, i int) {
			if i == 1 {
				// Fewer bytes would cross before this than after it.
				update(g.shaped("before", 8, 8).op("before = aten.neg.default h1"), "h1")
			}
		})
		g.shaped("y", 8, 8).op("y = aten.add.Tensor h2 before").Outputs = []string{"y"}
		p := complete(t, g.Program, "{mesh: pp=2, pipeline: pp}")
		expect(t, p.Warnings(), "[]")
		lowerAll(t, p, plan.LowerOptions{})
	}
}

func TestAnUpdateOfAnEarlierChunksTensorMustBeSeenUnderOneName(t *testing.T) {
	const spec = "{mesh: pp=2, pipeline: {axis: pp, chunks: 2, microbatches: 2, split_before: [w1, w2, w4]}, optimizer: sgd}"
	reading := func(name string) *program.Program {
		g := products(5, func(g graph, i int) {
			switch i {
			case 0:
				g.shaped("a view y", 8, 8).op("a = aten.mm.default h0 w0").op("view = aten.t.default a")
			case 3:
				g.forEach("a").op("y = aten.mm.default " + name + " w3")
			}
		})
		g.Outputs = append(g.Outputs, "y")
		return g.Program
	}
	lowerAll(t, complete(t, reading("a"), spec), plan.LowerOptions{})
	refused(t, reading("view"), spec, `writes into "a", which an earlier chunk made`)
}

func TestAModuleThatUpdatesOneOfTwoViewsCannotRunAgain(t *testing.T) {
	g := newGraph().input("x", 8, 8).weight("w", 8, 8).shaped("a view y", 8, 8)
	g.op("a = aten.neg.default x").op("view = aten.t.default a").forEach("a").op("y = aten.mm.default view w")
	g.Ops[2].Scope, g.Ops[3].Scope = "block", "block"
	refused(t, g.Program, "{mesh: x=2, optimizer: sgd, recompute: [block]}", `"a" and "view", which share memory`)
}

func TestAnOpInPlaceThatGivesNothingWritesBack(t *testing.T) {
	g := newGraph().weight("w", 4, 8).input("step", 4, 8).input("x", 4, 8)
	g.AddOp("aten._fused_sgd_.default").In("self", "w").In("grads", "step")
	g.shaped("y", 4, 8).op("y = aten.add.Tensor x w")
	own := lowerAll(t, complete(t, g.Program, "{mesh: x=2, shard: {w: [x, _], step: [_, _]}}"), plan.LowerOptions{})[0]
	expect(t, strings.HasPrefix(order(own), "w w 0 w = "), true)
}

func TestAModuleKeepsACopyOfABufferThatAnArgumentOutReturns(t *testing.T) {
	g := newGraph().weight("w", 8, 8).shaped("y", 8, 8)
	g.AddVar("count", program.Buffer, program.Float32, 8, 8)
	g.intoOut("count").op("y = aten.mm.default count.out w")
	g.Ops[1].Scope = "block"
	_, programs := train(t, g.Program, "mesh: x=2, recompute: [block]")
	expect(t, programs[0].Sections[1].Copied, "[count.out]")
}

func TestAnArgumentOutIsWrittenWhateverTheOpsRule(t *testing.T) {
	g := newGraph().weight("w", 4, 8).intoOut("w")
	p := complete(t, g.Program, `{mesh: x=2, shard: {w: [x, _]}, rules: {aten.neg.out: "m n, m n -> m n"}}`)
	expect(t, lowerAll(t, p, plan.LowerOptions{})[0].Instructions[0].GetOp().Writes, "[1]")
}

func TestAWriteInALoopIsSeenInTheNextRound(t *testing.T) {
	g := newGraph().input("x", 4, 8).shaped("a", 4, 8).op("a = aten.neg.default x").op("y = my.repeat")
	body := &program.Block{Name: "body", Outputs: []string{"sums"}}
	body.AddVar("sums", program.Activation, program.Float32, 4, 8)
	addOp(body, "sums = aten.cumsum_.default a", "dim", int64(0))
	g.Ops[1].Blocks = []*program.Block{body}
	// The next round reads a, so that is one value with the body's result, which is whole.
	expect(t, sharding(complete(t, g.Program, "{mesh: x=2, shard: {x: [x, _]}}"), "a"), "[_, _]")
}

func TestAWriteReachesWhatEitherBranchReturns(t *testing.T) {
	g := newGraph().input("x", 4, 8).input("choice").shaped("a b either sums y", 4, 8)
	g.op("a = aten.neg.default x").op("b = aten.neg.default x").op("either = higher_order.cond choice a b")
	g.Ops[2].Blocks = []*program.Block{{Name: "then", Outputs: []string{"a"}}, {Name: "else", Outputs: []string{"b"}}}
	g.op("sums = aten.cumsum_.default either", "dim", int64(0))
	for _, name := range []string{"a", "b"} {
		g.Outputs = []string{name}
		p := complete(t, g.Program, "{mesh: x=2, shard: {x: [x, _]}}")
		expect(t, sharding(p, name), "[_, _]", sharding(p, "sums"), "[_, _]")
	}
}

func TestAWriteReachesTheViewsOfAListWithAnOmittedItem(t *testing.T) {
	g := newGraph().input("x", 4, 8).shaped("a y", 4, 8).shaped("top sums", 2, 8).op("a = aten.neg.default x")
	g.AddOp("aten.chunk.default").In("self", "a").Out("", "top", "").Set("chunks", int64(2))
	g.op("sums = aten.cumsum_.default top", "dim", int64(0)).op("y = aten.neg.default a")
	expect(t, sharding(complete(t, g.Program, "{mesh: x=2, shard: {x: [x, _]}}"), "a"), "[_, _]")
}

func TestAStoredPlanThatWouldLoseAWriteIsNotLowered(t *testing.T) {
	// stored returns a program whose last op writes in place, with the plan of one in which that op does not.
	stored := func(spec string, build func(g graph)) *plan.Plan {
		parts := func(opType, spec string) [][]byte {
			g := newGraph().input("x", 4, 8).shaped("a", 4, 8).op("a = aten.neg.default x")
			build(g)
			g.Ops[len(g.Ops)-1].Type, g.Outputs = opType, []string{"a"}
			return must(complete(t, g.Program, "{mesh: x=2, shard: {"+spec+"}}").Parts())
		}
		return must(plan.FromParts([][]byte{parts("aten.relu_.default", "")[0], parts("aten.relu.default", spec)[1]}))
	}
	throughView := func(g graph) {
		g.shaped("flat y", 32).op("flat = aten.view.default a", "size", []int64{32}).op("y = relu flat")
	}
	direct := func(g graph) { g.shaped("y", 4, 8).op("y = relu a") }
	lowerAll(t, stored(`"{x,a}": [x, _]`, throughView), plan.LowerOptions{})
	for want, p := range map[string]*plan.Plan{
		`writes into "flat", which a reshard has parted from its view "a"`: stored(`"{x,a}": [x, _], flat: [_]`, throughView),
		`writes into "a", but returns it sharded otherwise`:                stored(`"{x,a}": [x, _], y: [_, x]`, direct),
	} {
		if _, err := p.Lower(0); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
