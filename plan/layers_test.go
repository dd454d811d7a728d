package plan_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/plan"
)

// modulesOn lists the layers of which a rank holds a tensor.
func modulesOn(p *plan.Plan, rank int) string {
	var modules []string
	for _, tensor := range must(p.Rank(rank)).Tensors {
		words := strings.Split(strings.TrimPrefix(tensor.Name, "model."), ".")
		if words[0] == "layers" {
			words = words[1:]
		}
		modules = append(modules, words[0])
	}
	return strings.Join(slices.Compact(modules), " ")
}

func TestACheckpointIsStagedByWholeLayers(t *testing.T) {
	checkpoint := must(format.ReadFile("../testdata/tiny-llama.safetensors"))
	for _, pipeline := range []string{"{axis: pp}", `{axis: pp, split_before: ["*.layers.1.*"]}`} {
		p := complete(t, checkpoint, "{mesh: pp=2, pipeline: "+pipeline+"}")
		expect(t, modulesOn(p, 0), "embed_tokens 0", modulesOn(p, 1), "lm_head 1 norm", p.Warnings(), "[]")
	}
	p := complete(t, checkpoint, `{mesh: pp=2, pipeline: {axis: pp, split_before: ["*.layers.1.mlp.*"]}}`)
	expect(t, len(p.Warnings()), 1, strings.Contains(p.Warnings()[0], `parts the layer "model.layers.1"`), true)

	p = complete(t, newGraph().weight("a.weight", 64).weight("a.bias", 64).weight("b.weight", 1).Program,
		"{mesh: pp=2, pipeline: {axis: pp}}")
	expect(t, modulesOn(p, 0), "a", modulesOn(p, 1), "b", strings.Contains(p.Warnings()[0], "do not show when they run"), true)

	p = complete(t, newGraph().weight("wte.weight", 8).weight("h.0.weight", 8).Program, "{mesh: pp=2, pipeline: {axis: pp}}")
	expect(t, modulesOn(p, 0), "wte", strings.Contains(p.Warnings()[0], "tied to the embedding"), true)

	p = complete(t, nil, `{mesh: pp=2, pipeline: {axis: pp}, tensors: {z.weight: "f32[64]", z.bias: "f32[64]", a.weight: "f32[1]"}}`)
	expect(t, modulesOn(p, 0), "z", modulesOn(p, 1), "a", p.Warnings(), "[]")
}
