package plan_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/plan"
)

func TestEveryCorpusPlanLowers(t *testing.T) {
	for _, set := range corpusSets(t) {
		for _, path := range set.models {
			t.Run(filepath.Base(path), func(t *testing.T) {
				model := must(format.ReadFile(path))
				g := must(plan.Prepare(model))
				specs := map[string]*plan.Spec{"by-batch": byBatch(model)}
				for _, file := range set.specs {
					specs[filepath.Base(file)] = must(plan.ReadSpec(file))
				}
				for name, spec := range specs {
					if p, err := g.Plan(t.Context(), spec); err == nil {
						t.Run(name, func(t *testing.T) { checkLastRanks(t, p) })
					}
				}
			})
		}
	}
}

// checkLastRanks checks the programs of the last two ranks, with a backward pass.
func checkLastRanks(t *testing.T, p *plan.Plan) {
	var programs []*plan.RankProgram
	ranks := p.Ranks()
	for _, rank := range ranks[max(len(ranks)-2, 0):] {
		own, err := p.LowerContext(t.Context(), rank, plan.LowerOptions{Backward: true})
		if err != nil {
			t.Fatal(err)
		}
		programs = append(programs, own)
	}
	checkPrograms(t, programs...)
}

func TestADerivedBackwardPassMovesAboutAsLittleAsAJointGraph(t *testing.T) {
	for _, c := range []struct{ forward, joint, specs string }{
		{"torch/qwen3.fwd.json.gz", "torch/qwen3.joint.json.gz", "torch/qwen3.*.yaml"},
		{"models/llama-3-8b.forward.json.gz", "models/llama-3-8b.joint.json.gz", "specs/llama*.yaml"},
	} {
		forward, joint := must(format.ReadFile(corpus.Path(t, c.forward))), must(format.ReadFile(corpus.Path(t, c.joint)))
		for _, path := range must(filepath.Glob(corpus.Path(t, c.specs))) {
			if strings.Contains(path, "dynamic") {
				continue // it names dims that these graphs lack
			}
			t.Run(filepath.Base(path), func(t *testing.T) {
				spec := must(plan.ReadSpec(path))
				if spec.Optimizer == nil {
					spec.Optimizer = &plan.Optimizer{Kind: "adamw"}
				}
				derived, given := must(plan.New(t.Context(), forward, spec)), must(plan.New(t.Context(), joint, spec))
				expect(t, derived.Summary().DerivedBackward, true, given.Summary().DerivedBackward, false)
				t.Logf("derived: %s\njoint:   %s", figures(derived), figures(given))
				// A joint graph may gather tokens to add them into a table's shard, where a derived pass scatters the table.
				if given := given.Summary().RecvBytes; derived.Summary().RecvBytes > given+given/100 {
					t.Error("the derived backward pass moves more")
				}
			})
		}
	}
}

func figures(p *plan.Plan) string {
	text := fmt.Sprintf("%d bytes, peak %d MiB", p.Summary().RecvBytes, p.Summary().PeakBytes/mib)
	for _, c := range p.Summary().Collectives {
		text += fmt.Sprintf("; %d %s of %.1f MiB", c.Count, c.Kind, float64(c.RecvBytes)/mib)
	}
	return text
}
