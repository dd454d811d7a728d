package plan_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// entry is a plan file that states one entry of the first op.
func entry(side, name, sharding string) string {
	return fmt.Sprintf("mesh: dp=2\noverrides: [{op: '0', opAttr: {%s: [{name: %s, attr: {sharding: '%s'}}]}}]\n", side, name, sharding)
}

func TestAnEntryCannotCutWhatHasNoShape(t *testing.T) {
	g := newGraph().input("x", 16, 16).op("y = my.op x").op("z = Relu y")
	refused(t, g.Program, entry("outputs", "y", "[dp, _]"), `operand "y"`, "shape is not known")
}

func TestAnEntryThatCutsAShapesSourceNeedsTheGlobalShape(t *testing.T) {
	g := newGraph().input("x", 16, 16).op("y = Shape x")
	impl := func(spec string) string { return must(complete(t, g.Program, spec).Op("0")).Attr.GetImplType() }
	expect(t, impl(entry("inputs", "x", "[dp, _]")), "global_shape", impl(entry("inputs", "x", "[_, _]")+"shard: {x: [dp, _]}"), "default")
}

func TestAnEntryMustAgreeWithABody(t *testing.T) {
	g := newGraph().input("x", 8, 4)
	g.AddVar("c", program.Input, program.Bool)
	g.op("y = If c")
	for _, name := range []string{"then_branch", "else_branch"} {
		b := g.Ops[0].AddBlock(name)
		addOp(b, "r = Relu x")
		b.Outputs = []string{"r"}
	}
	const strict = "strict: true\nshard: {x: [dp, _]}"
	expect(t, communication(complete(t, g.Program, entry("outputs", "y", "[dp, _]")+strict)), "")
	refused(t, g.Program, entry("outputs", "y", "[_, dp]")+strict, `"y" must be [dp, _], not [_, dp]`)
}

func TestAnAxisThatCutsNoElementsIsTaken(t *testing.T) {
	g := newGraph().input("x", 0, 16).input("z", 0, 16).op("y = Add x z")
	expect(t, sharding(complete(t, g.Program, "{mesh: dp=2, shard: {x: [dp, auto], z: [_, dp]}}"), "x"), "[dp, _]")
}

func TestAnAttributeCanBeWrittenBackAsItWasRead(t *testing.T) {
	g := newGraph().weight("val_1", 8, 8).weight("val_2", 8, 8)
	// Only the first copy of a tied weight can go by the original name.
	for _, v := range g.Vars {
		v.OriginalName, v.OriginalDims = "w", []int{1, 0}
	}
	p := complete(t, g.Program, "{mesh: tp=2, shard: {w: [tp, _]}}")
	expect(t, sharding(p, "w"), "[tp, _]", sharding(p, "val_1"), "[_, tp]", sharding(p, "val_2"), "[tp, _]")
	for _, name := range []string{"w", "val_1", "val_2"} {
		info := must(p.Tensor(name))
		edited := must(p.Update(t.Context(), &plan.Edit{Tensor: name, TensorAttr: info.Attr}))
		expect(t, info.Name, name, sharding(edited, name), info.Sharding)
	}
}

// on states a variable's mesh and sharding in the program.
func (g graph) on(name, axes, text string) graph {
	v, m := g.Var(name), mesh.MustParse(axes)
	v.DistAttr = distattr.NewTensorAttr(len(v.Shape))
	v.DistAttr.Mesh, v.DistAttr.Sharding = m, must(distattr.Parse(text, m, len(v.Shape)))
	return g
}

func TestAxesOfOtherMeshesAreFoundByName(t *testing.T) {
	const w, own, spec = "layers.0.w", "tp=2,dp=2@4-7", "mesh: dp=2,tp=2\n"
	expect(t, communication(complete(t, layers(1).on(w, own, "[_, tp]").Program, spec+"fsdp: [dp]")), "",
		communication(complete(t, layers(1).on(w, own, "[_, dp]").Program, spec+"fsdp: [dp]")), "all_gather "+w)
	p := complete(t, layers(1).on(w, own, "[tp, _]").Program, spec+"bandwidth: {dp: 1GB/s, tp: 100GB/s}")
	expect(t, fmt.Sprintf("%.4g", p.Summary().CommSeconds), "1.638e-07")
	p = complete(t, layers(1).on(w, own, "[_, tp]").Program, spec+"optimizer: {kind: sgd, shard: dp}")
	expect(t, sharding(p, w+".momentum"), "[dp, tp]")
}

func TestAPipelineSaysWhatItMoves(t *testing.T) {
	warnings := func(ids string) []string {
		return complete(t, layers(2).on("layers.0.w", "pp=1,tp=2@"+ids, "[_, tp]").Program, "{mesh: 'pp=2,tp=2', pipeline: pp}").Warnings()
	}
	expect(t, warnings("0-1"), "[]", warnings("2-3"),
		`[the pipeline moves 1 tensor(s) off their stated meshes, such as "layers.0.w" from ranks 2-3 to 0-1]`)
}

func TestTheOptimizersTensorsCannotBeEdited(t *testing.T) {
	const name = "layers.0.w.momentum"
	p := complete(t, layers(1).Program, "{mesh: dp=2, optimizer: sgd}")
	_, err := p.Update(t.Context(), &plan.Edit{Tensor: name, TensorAttr: must(p.Tensor(name)).Attr})
	expect(t, strings.Contains(fmt.Sprint(err), "follows its parameter"), true)
}
