package plan_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/layouttest"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
)

// Whatever is stated anywhere, planning ends, keeps it, and gives ops attributes that agree with their rules.
func TestRandomAnnotations(t *testing.T) {
	r, m := rand.New(rand.NewPCG(6, 6)), mesh.MustParse("X=2,Y=3")
	for _, file := range []string{"tiny-llama.opt.onnx.gz", "tiny-llama.joint.json.gz"} {
		g := must(plan.Prepare(must(format.ReadFile("../testdata/" + file))))
		plain := must(g.Plan(t.Context(), &plan.Spec{Mesh: "X=1"}))
		tensors := slices.Concat(plain.Tensors(), plain.Activations())
		for round := range 24 {
			spec := &plan.Spec{Mesh: "X=2,Y=3,pp=2", Optimizer: &plan.Optimizer{Kind: "adam", Shard: []string{"Y"}}}
			if round%3 == 1 {
				spec.Pipeline = &plan.Pipeline{Axis: "pp", Microbatches: 2}
			}
			if round%4 == 1 {
				spec.Fsdp = []string{"X"}
			}
			for _, i := range r.Perm(len(tensors))[:1+round] {
				spec.Shard = append(spec.Shard, &plan.ShardPattern{
					Match: tensors[i].Name, Sharding: layouttest.Layout(r, m, tensors[i].Shape).String(),
				})
			}
			p, err := g.Plan(t.Context(), spec)
			if err != nil {
				t.Fatalf("%s with %v: %v", file, spec, err)
			}
			checkMemory(t, p)
			for _, entry := range spec.Shard {
				expect(t, sharding(p, entry.Match), entry.Sharding)
			}
			stated := must(must(plan.Prepare(p.Program())).AsStated(t.Context(), nil))
			if warnings := fmt.Sprint(stated.Warnings()); strings.Contains(warnings, "agree") || strings.Contains(warnings, "not checked") {
				t.Fatalf("%s with %v: %s", file, spec, warnings)
			}
		}
	}
}
