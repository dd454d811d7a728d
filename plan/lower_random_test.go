package plan_test

import (
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/plan"
)

var lowerSeeds = flag.Int("lower-seeds", 200, "how many of the digests' random jobs to lower")

func cannotBeRun(p *plan.Plan) bool {
	return slices.ContainsFunc(p.Warnings(), func(text string) bool { return strings.HasPrefix(text, "the plan cannot be run") })
}

func TestRandomPlansLower(t *testing.T) {
	models := tinyModels()
	var tried, lowered, even int
	for seed := range *lowerSeeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			tried++
			g, spec := newDrawer(seed).job(t, models)
			p, err := g.Plan(t.Context(), spec)
			if err != nil {
				return
			}
			if cannotBeRun(p) {
				_, err := p.Lower(p.Ranks()[0])
				expect(t, slices.Contains(p.Warnings(), fmt.Sprint(err)), true)
				return
			}
			lowered++
			programs := lowerAll(t, p, plan.LowerOptions{})
			if checkBytes(t, p, programs) {
				even++
			}
			options := plan.LowerOptions{Backward: true}
			if x, err := p.Tensor("x"); err == nil && x.Role == "input" {
				options.InputGradients = []string{"x"}
			}
			trained := lowerAll(t, p, options)

			restored, i := must(plan.FromParts(must(p.Parts()))), seed%len(programs)
			rank := p.Ranks()[i]
			expect(t, proto.Equal(must(restored.Lower(rank)), programs[i]), true,
				proto.Equal(must(restored.LowerContext(t.Context(), rank, options)), trained[i]), true)
		})
	}
	if lowered < tried/2 || even < tried/20 {
		t.Errorf("only %d plans were lowered, %d of them with even cuts", lowered, even)
	}
}

// checkBytes compares what ranks receive with the summary, and reports whether they had to be equal.
func checkBytes(t *testing.T, p *plan.Plan, programs []*plan.RankProgram) (even bool) {
	t.Helper()
	if p.Spec().Pipeline != nil {
		return false
	}
	want := p.Summary().RecvBytes
	// A rank's program has no updates for the tensors that only the plan file declares.
	even = want > 0 && len(p.Spec().Tensors) == 0 && len(p.Summary().Stages) == 1 &&
		!slices.ContainsFunc(p.Collectives(), isUneven)
	for _, own := range programs {
		even = even && slices.EqualFunc(callsOf(own), callsOf(programs[0]), func(a, b call) bool { return slices.Equal(a.Shape, b.Shape) })
	}
	for _, own := range programs {
		if own.RecvBytes > want || even && own.RecvBytes != want {
			t.Errorf("rank %d receives %d bytes, and the summary says %d", own.Rank, own.RecvBytes, want)
		}
	}
	return even
}

// isUneven reports whether ranks may receive different amounts in a collective.
func isUneven(c *plan.Collective) bool {
	cuts := strings.ReplaceAll(c.From+c.Step.Sharding, "partial(", "")
	return c.Step.Kind == "permute" || c.Step.Kind == "send" || strings.ContainsAny(cuts, "(@/")
}

func TestTrainingNeverMakesAPlanFail(t *testing.T) {
	models := tinyModels()
	for seed := range *digestSeeds {
		g, spec := newDrawer(seed).job(t, models)
		optimizer := spec.Optimizer
		if optimizer == nil {
			optimizer = &plan.Optimizer{Kind: "sgd"}
		}
		spec.Optimizer = nil
		plain, err := g.Plan(t.Context(), spec)
		if err != nil {
			continue
		}
		spec.Optimizer = optimizer
		trained, err := g.Plan(t.Context(), spec)
		if err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		checkMemory(t, trained)
		if cannotBeRun(trained) != cannotBeRun(plain) {
			t.Errorf("seed %d: the warnings %q became %q", seed, plain.Warnings(), trained.Warnings())
		}
	}
}

func TestRandomPlansWithTheKeysForTraining(t *testing.T) {
	models := tinyModels()
	var lowered, recomputed int
	for seed := range *lowerSeeds / 4 {
		d := newDrawer(seed)
		g, spec := d.job(t, models)
		spec.Optimizer = &plan.Optimizer{Kind: "sgd", Shard: []string{d.pick("X", "Y")}, Stage: new(1 + d.Int32N(2))}
		spec.Precision = &plan.Precision{Compute: d.pick("", "bfloat16"), Reduce: d.pick("", "float64")}
		if spec.Pipeline != nil {
			spec.Pipeline.Chunks = new(1 + d.Int32N(2))
		}
		spec.Recompute = []string{d.pick("*layers.*", "*.{mlp,self_attn}", "*")}
		p, err := g.Plan(t.Context(), spec)
		if err != nil {
			spec.Recompute = nil // most of the graphs have no modules
			p, err = g.Plan(t.Context(), spec)
		}
		if err != nil || cannotBeRun(p) {
			continue
		}
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			checkMemory(t, p)
			checkBytes(t, p, lowerAll(t, p, plan.LowerOptions{}))
		})
		lowered++
		recomputed += len(spec.Recompute)
	}
	if lowered < *lowerSeeds/10 || recomputed < *lowerSeeds/80 {
		t.Errorf("only %d plans were lowered, %d of them with recompute", lowered, recomputed)
	}
}
