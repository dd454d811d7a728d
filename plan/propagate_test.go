package plan_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func Example() {
	p := &program.Program{}
	p.AddVar("x", program.Input, program.Float32, 8, 64)
	p.AddVar("up", program.Parameter, program.Float32, 64, 256)
	p.AddVar("down", program.Parameter, program.Float32, 256, 64)
	p.AddVar("h", program.Activation, program.Float32, -1, -1)
	p.AddVar("y", program.Activation, program.Float32, -1, -1)
	p.AddOp("MatMul").In("", "x", "up").Out("", "h")
	p.AddOp("MatMul").In("", "h", "down").Out("", "y")

	spec := &plan.Spec{Mesh: "tp=4", Shard: []*plan.ShardPattern{{Match: "up", Sharding: "[_, tp]"}}}
	result, err := plan.New(context.Background(), p, spec)
	if err != nil {
		panic(err)
	}
	down, _ := result.Tensor("down")
	fmt.Println(down.Sharding, "by", down.Origin)
	for _, c := range result.Collectives() {
		fmt.Println(c.Step.Kind, c.Tensor, c.Step.RecvBytes)
	}
	// Output:
	// [tp, _] by propagation
	// all_reduce y 3072
}

func needs(p *plan.Plan, op string) (all []string) {
	for _, e := range must(p.Op(op)).Attr.Inputs {
		all = append(all, e.Name+" "+e.Attr.Sharding)
	}
	return all
}

func TestAConstantIsAddedOnce(t *testing.T) {
	g := newGraph().input("x", 10).input("ten").op("s = ReduceSum x", "keepdims", 0).op("y = Add s ten")
	p := complete(t, g.Program, "{mesh: x=2, shard: {x: [x]}}")
	// Either the sum is finished first, or only one rank adds the constant.
	expect(t, totals(p), "1 all_reduce", sharding(p, "y"), "[]", needs(p, "1"), "[s [] partial(x) ten [] partial(x)]")
}

func TestAMeanOfUnequalSharesIsNoMeanOfMeans(t *testing.T) {
	mean := func(rows int64) *plan.Plan {
		return complete(t, newGraph().input("x", rows, 4).op("m = ReduceMean x").Program, "{mesh: x=2, shard: {x: [x, _]}}")
	}
	expect(t, communication(mean(4)), "all_reduce m", mean(4).Collectives()[0].Step.Reduce, "avg")
	for _, rows := range []int64{3, 1} {
		if got := needs(mean(rows), "0")[0]; got != "x [_, x]" && got != "x [_, _]" {
			t.Errorf("the mean of %d rows runs on %s", rows, got)
		}
	}
}

func TestArgMaxNeedsTheWholeDim(t *testing.T) {
	p := complete(t, newGraph().input("x", 4).op("i = ArgMax x").Program, "{mesh: x=2, shard: {x: [x]}}")
	expect(t, communication(p), "all_gather x", sharding(p, "i"), "[_]")
}

func TestReshapeMakesBlocks(t *testing.T) {
	p := complete(t, newGraph().input("x", 4, 4, 4).ints("s", 8, 8).op("y = Reshape x s").Program, "{mesh: x=2, shard: {x: [_, x, _]}}")
	shard, _ := must(p.Layout("y")).Shard(0)
	expect(t, communication(p), "", sharding(p, "y"), "[x(blocks=4), _]", shard.Dims[0], "[{0 1} {2 3} {4 5} {6 7}]")
}

func TestACutThroughAHeadOrUnitIsReported(t *testing.T) {
	g := newGraph().input("x", 2, 512).ints("s", 2, 4, 128).op("y = Reshape x s")
	advice := "a rank would hold half a head; use 1, 2 or 4 ranks, or tp:4"
	if w := complete(t, g.Program, "{mesh: tp=8, shard: {x: [_, tp]}}").Warnings(); len(w) != 1 || !strings.HasSuffix(w[0], advice) {
		t.Error(w)
	}
	refused(t, g.Program, "{mesh: tp=8, strict: true, shard: {x: [_, tp]}}", advice)
	complete(t, g.Program, "{mesh: tp=8, strict: true, shard: {x: [_, tp:4]}}")
	refused(t, nil, `{mesh: "a=2,b=4", strict: true, tensors: {w: "int8[512]"}, shard: {w: [a(unit=128)/b]}}`,
		"half a unit; use 1, 2 or 4 ranks")
}

func TestPartialValuesPassOnlyWhereTheyAreLinear(t *testing.T) {
	for text, want := range map[string]string{
		"y = Add a b": "all_reduce y", "y = Mul a w": "all_reduce y", "y = Div a w": "all_reduce y", "y = Neg a": "all_reduce y",
		"y = Div w a": "all_reduce a", "y = Relu a": "all_reduce a", "y = Mul a a": "all_reduce a", "y = Cast a": "all_reduce a",
		"y = Max a b": "all_reduce a; all_reduce b",
	} {
		g := newGraph().input("a", 8).input("b", 8).input("w", 8).op(text, "to", 6)
		if got := communication(complete(t, g.Program, `{mesh: x=2, shard: {"{a,b}": "[_] partial(x)"}}`)); got != want {
			t.Errorf("%s: got %s, want %s", text, got, want)
		}
	}
}

func TestASumIsReducedWhereItIsSmallest(t *testing.T) {
	g := newGraph().input("a", 64, 8).ints("axes", 0).ints("big", 32, 8).
		op("small = ReduceSum a axes").op("wide = Expand small big").op("y = Relu wide")
	expect(t, communication(complete(t, g.Program, `{mesh: x=2, shard: {a: "[_, _] partial(x)"}}`)), "all_reduce small")
}

func TestPropagationGoesBackwards(t *testing.T) {
	p := complete(t, tinyLlama(), `{mesh: "dp=2,tp=2", shard: {logits: [dp, _, _], "*.{o,down}_proj.weight": [auto, tp]}}`)
	expect(t, totals(p), "4 all_reduce", sharding(p, "input_ids"), "[dp, _]",
		sharding(p, "model.layers.1.self_attn.k_proj.weight"), "[tp, _]",
		sharding(p, "model.layers.0.mlp.down_proj.weight"), "[_, tp]")
}

func TestSequenceParallelism(t *testing.T) {
	p := complete(t, tinyLlama(), "mesh: tp=2\nshard:\n  embedding: [_, tp, _]"+tensorParallel)
	expect(t, totals(p), "5 all_gather; 4 reduce_scatter")
}

func TestAWeightIsUsedAsItIsSharded(t *testing.T) {
	g := newGraph().input("x", 4096, 8).weight("w", 8, 8).op("y = MatMul x w")
	expect(t, communication(complete(t, g.Program, "{mesh: x=2, shard: {x: [x, _], w: [_, x]}}")), "all_gather x",
		communication(complete(t, g.Program, "{mesh: x=2, fsdp: x, shard: {x: [x, _], w: [_, x]}}")), "all_gather w")
}

func mulProgram() *program.Program {
	p := &program.Program{}
	for _, v := range []struct {
		name    string
		shape   []int64
		mapping []int
	}{{"X", []int64{1000, 784}, []int{0, -1}}, {"Y", []int64{784, 100}, []int{-1, 0}}, {"Out", []int64{1000, 100}, []int{0, 1}}} {
		p.AddVar(v.name, program.Activation, program.Float32, v.shape...).DistAttr =
			&distattr.TensorAttr{Mesh: mesh.MustParse("x=2,y=4"), Sharding: distattr.FromDimsMapping(v.mapping...)}
	}
	p.AddOp("mul").In("X", "X").In("Y", "Y").Out("Out", "Out")
	return p
}

func TestMulIsCompletedWithAReshard(t *testing.T) {
	stated := mulProgram()
	p := complete(t, stated, "strict: true")
	for i, v := range p.Program().Vars {
		if diff := cmp.Diff(stated.Vars[i].DistAttr, v.DistAttr); diff != "" {
			t.Error(diff)
		}
	}
	op := must(p.Op("0"))
	expect(t, needs(p, "0"), "[X [x, _] Y [_, y]]", len(op.Reshards), 1, op.Reshards[0].Tensor, "Y", p.Summary().OpsWithoutRule, 0)
}

func TestMulAsStatedFailsTheStrictCheck(t *testing.T) {
	p, attr := mulProgram(), distattr.NewOpAttr()
	attr.SetInput("X", p.Vars[0].DistAttr)
	attr.SetInput("Y", p.Vars[1].DistAttr)
	attr.SetOutput("Out", p.Vars[2].DistAttr)
	attr.SetMesh(mesh.MustParse("a=2,b=2"))
	attr.ImplType, p.Ops[0].DistAttr = "dist_mul", attr
	g := must(plan.Prepare(p))
	for _, build := range []func(context.Context, *plan.Spec) (*plan.Plan, error){g.AsStated, g.Plan} {
		result := must(build(t.Context(), nil))
		want := `with "X" as [a, _] and "Out" as [a, b], "Y" must be [_, b], not [_, a]`
		if w := result.Warnings(); len(w) != 1 || !strings.HasSuffix(w[0], want) || !result.Program().Ops[0].DistAttr.Equal(attr) {
			t.Error(w, result.Program().Ops[0].DistAttr)
		}
		if _, err := build(t.Context(), &plan.Spec{Strict: true}); err == nil || !strings.Contains(err.Error(), want) {
			t.Error(err)
		}
	}
}

func TestOpsWithoutARule(t *testing.T) {
	g := newGraph().input("x", 8, 4).weight("w", 4, 6)
	g.AddVar("y", program.Activation, program.Float32, 8, 6)
	g.op("y = my.scaled_mm x w")
	const shard = "mesh: tp=2\nshard: {w: [tp, _]}\n"
	p := complete(t, g.Program, shard)
	expect(t, communication(p), "all_gather w", p.Summary().OpsWithoutRule, 1,
		strings.Contains(p.Warnings()[0], `"my.scaled_mm" have no rule`), true)
	p = complete(t, g.Program, shard+`rules: {my.scaled_mm: "m k, k n -> m n; sum k"}`)
	expect(t, communication(p), "all_reduce y", p.Summary().OpsWithoutRule, 0, sharding(p, "x"), "[_, tp]")
	p = complete(t, g.Program, shard+`rules: {my.scaled_mm: "... (h d), (h d) _ -> ... _; sum h d; h=2"}`)
	expect(t, communication(p), "all_reduce y")
	for rule, want := range map[string]string{
		"m k, k n": "INPUTS -> OUTPUTS", "m k, k n -> m n": `add "; sum k"`, "m k, k n -> m n; sum j": `no operand has a factor "j"`,
		"m (k, k n -> m n": "not closed", "m m, k n -> m n": "twice", "m k, k n -> m n; add k": "use sum, max",
	} {
		refused(t, g.Program, shard+fmt.Sprintf("rules:\n  my.scaled_mm: %q", rule), "line 4", want)
	}
	refused(t, g.Program, shard+`rules: {my.scaled_mm: "mk, kn -> mn; sum mk kn"}`, `op 0 ("my.scaled_mm")`, "separate the names")
}

func TestBadGraphs(t *testing.T) {
	refused(t, newGraph().input("x", 2).op("a = Add x b").op("b = Neg a").Program,
		"mesh: x=2", `op 0 ("Add") reads "b" before op 1`, "cycle")
	refused(t, newGraph().input("x", 2, 3).input("y", 4, 5).op("z = MatMul x y").Program,
		"mesh: x=2", `op 0 ("MatMul"): input "y" has shape [4 5]`)
	refused(t, newGraph().input("x", 2).input("y", 3).op("y = Neg x").Program, "mesh: x=2", "declared with shape [3]")
	g := newGraph().input("x", -1, -1).op("y = Neg x")
	refused(t, g.Program, "mesh: x=2", `shapes: {"x": [SIZES]}`)
	g.Vars[0].DimNames = []string{"batch", "(seq + 1)//2"}
	refused(t, g.Program, "{mesh: x=2, dims: {batch: 2}}", `op 0 ("Neg")`, "dims: {seq: N}")
	expect(t, must(complete(t, g.Program, "{mesh: x=2, dims: {batch: 2, seq: 7}}").Tensor("y")).Shape, "[2 4]")
	refused(t, g.Program, "{mesh: x=2, dims: {batch: 2}, shapes: {x: [3, 3]}}", "contradicts")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := plan.New(ctx, tinyLlama(), &plan.Spec{Mesh: "x=2"}); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

func TestBranchesAndLoops(t *testing.T) {
	g := newGraph().input("x", 8, 4).weight("w", 4, 4)
	g.AddVar("c", program.Input, program.Bool)
	g.AddVar("n", program.Input, program.Int64)
	g.op("zero = Neg w").op("y = If c")
	for name, text := range map[string]string{"then_branch": "r = MatMul x w", "else_branch": "r = Relu x"} {
		b := g.Ops[1].AddBlock(name)
		addOp(b, text)
		b.Outputs = []string{"r"}
	}
	g.ints("shape", 8, 4).op("start = ConstantOfShape shape").op("sum = Loop n c start")
	body := g.Ops[4].AddBlock("body")
	for _, name := range []string{"i", "go", "acc"} {
		body.Vars, body.Inputs = append(body.Vars, &program.Var{Name: name, Unranked: true}), append(body.Inputs, name)
	}
	addOp(body, "next = Add acc y")
	body.Outputs = []string{"go", "next"}
	p := complete(t, g.Program, "{mesh: dp=2, shard: {x: [dp, _]}}")
	expect(t, communication(p), "", sharding(p, "y"), "[dp, _]", sharding(p, "start"), "[dp, _]",
		sharding(p, "sum"), "[dp, _]", p.Summary().OpsWithoutRule, 0)
	refused(t, g.Program, "{mesh: dp=2, shard: {start: [dp, _], sum: [_, dp]}}", "one value of a branch or loop")

	// A value that grows with each round has no one shape.
	body.Ops[0].Type, body.Ops[0].Attrs = "Concat", map[string]any{"axis": int64(0)}
	p = complete(t, g.Program, "{mesh: dp=2, memory: 1GiB, shard: {x: [dp, _]}}")
	expect(t, communication(p), "all_gather y", p.Summary().Fits, "unknown",
		strings.Contains(fmt.Sprint(p.Warnings()), "counted for one round"), true)
}

func TestWritesInPlace(t *testing.T) {
	g := newGraph().input("x", 4, 8).weight("w", 8, 8).op("h = MatMul x w").op("a = Hardmax h").op("h = Relu h").op("b = Hardmax h")
	p := complete(t, g.Program, "{mesh: tp=2, shard: {h: [_, tp]}}")
	// The copy made for the first reader is stale for the second.
	expect(t, len(p.Collectives()), 2, sharding(p, "h"), "[_, tp]")
	p = complete(t, g.Program, "{mesh: tp=2, shard: {w: [tp, _]}}")
	expect(t, communication(p), "all_reduce h", sharding(p, "h"), "[_, _]")
}

func TestAProgramsOwnMeshes(t *testing.T) {
	g := newGraph().input("x", 8, 8).weight("a", 8, 8).weight("b", 8, 8).op("h = MatMul x a").op("y = MatMul h b")
	for name, ids := range map[string]string{"a": "0-1", "b": "2-3"} {
		g.Var(name).DistAttr = &distattr.TensorAttr{Mesh: mesh.MustParse("tp=2@" + ids), Sharding: distattr.FromDimsMapping(-1, 0)}
	}
	p := complete(t, g.Program, "strict: true")
	expect(t, communication(p), "send h; all_gather h", must(p.Tensor("y")).Mesh, "tp=2@2-3", len(p.Summary().Stages), 2,
		must(p.Rank(3)).Tensors[0].Name, "b", len(must(p.Rank(3)).Tensors), 1)
}

func TestWhoDecides(t *testing.T) {
	g := newGraph().weight("a", 4, 4).weight("b", 4, 4).op("y = Add a b")
	g.Vars[0].DistAttr = &distattr.TensorAttr{Sharding: distattr.FromDimsMapping(-1, 0), ChunkID: 3}
	p := complete(t, g.Program, `{mesh: x=2, shard: {"{a,b}": [x, _], b: [_, _]}}`)
	expect(t, sharding(p, "a"), "[_, x]", must(p.Tensor("a")).Attr.ChunkId, 3, sharding(p, "b"), "[x, _]", len(p.Collectives()), 1)
	edited := must(p.Update(t.Context(), &plan.Edit{Tensor: "a", TensorAttr: &distattrv1.TensorAttr{Sharding: "[x, _]"}}))
	expect(t, must(edited.Tensor("a")).Origin, "override", communication(edited), "", sharding(edited, "y"), "[x, _]")
	again := must(plan.New(t.Context(), g.Program, edited.Spec()))
	undone := must(edited.Update(t.Context(), &plan.Edit{Tensor: "a"}))
	expect(t, bytes.Equal(must(again.Parts())[1], must(edited.Parts())[1]), true,
		bytes.Equal(must(undone.Parts())[1], must(p.Parts())[1]), true)
	if _, err := p.Update(t.Context(), &plan.Edit{Tensor: "c"}); !errors.Is(err, plan.ErrNotFound) {
		t.Error(err)
	}
}

func TestPlansAreReproducibleAndFrozen(t *testing.T) {
	spec := "mesh: pp=2,dp=2,tp=2\npipeline: pp\noptimizer: {kind: adam, shard: dp}\nshard:\n  input_ids: [dp, _]" + tensorParallel
	p := complete(t, tinyLlama(), spec)
	parts := must(p.Parts())
	for range 5 {
		if !slices.EqualFunc(parts, must(complete(t, tinyLlama(), spec).Parts()), bytes.Equal) {
			t.Fatal("equal input gave other bytes")
		}
	}
	thawed := must(plan.FromParts(parts))
	view := func(p *plan.Plan) []any {
		return []any{
			p.Summary(), p.Program().Proto(), must(p.Rank(5)), p.Collectives(), must(p.Buffers(1)), must(p.Explain("logits")), p.Tensors(),
		}
	}
	if diff := cmp.Diff(view(p), view(thawed), protocmp.Transform()); diff != "" {
		t.Error(diff)
	}
	other := must(complete(t, mulProgram(), "strict: true").Parts())
	for _, damaged := range [][][]byte{{parts[0]}, {other[0], parts[1]}, {parts[0][:999], parts[1]}, {parts[0], parts[1][:999]}} {
		if _, err := plan.FromParts(damaged); !errors.Is(err, plan.ErrCorrupt) {
			t.Error(err)
		}
	}
}

// A completed program states everything, so planning it again must change nothing and find nothing wrong.
func TestACompletedProgramIsAFixedPoint(t *testing.T) {
	for _, spec := range []string{
		"mesh: dp=2,tp=2\nshard:\n  input_ids: [dp, _]" + tensorParallel, "mesh: tp=2\nshard:\n  embedding: [_, tp, _]" + tensorParallel,
	} {
		p := complete(t, tinyLlama(), spec)
		again := complete(t, must(program.FromProto(p.Program().Proto())), "strict: true")
		expect(t, communication(again), communication(p), again.Summary().PeakBytes, p.Summary().PeakBytes)
	}
}

func TestExplain(t *testing.T) {
	g := newGraph().input("x", 8, 4).weight("up", 4, 8).weight("down", 8, 4).op("h = MatMul x up").op("r = Relu h").op("y = MatMul r down")
	p := complete(t, g.Program, "{mesh: tp=2, shard: {up: [_, tp]}}")
	links := func(e *plan.Explanation) (names []string) {
		for _, link := range e.Chains[0].Links {
			names = append(names, link.Tensor)
		}
		return append(names, e.Chains[0].Origin)
	}
	collective := must(p.ExplainCollective(0))
	expect(t, links(must(p.Explain("down"))), "[down r h up shard: up]", links(collective), "[y r h up shard: up]",
		collective.Reason, "MatMul #2 gives it as [_, _] partial(tp), but it must be [_, _]", len(must(p.Explain("x")).Chains), 0)
	if _, err := p.ExplainCollective(1); !errors.Is(err, plan.ErrNotFound) {
		t.Error(err)
	}
}
