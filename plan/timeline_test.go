package plan_test

import (
	"fmt"
	"testing"

	"github.com/distattr/distattrd/plan"
)

// TestTimelinesOfRandomPlans holds each against its summary, and against the plan's own list of collectives.
func TestTimelinesOfRandomPlans(t *testing.T) {
	models, checked := tinyModels(), 0
	for seed := range 300 {
		d := newDrawer(seed)
		g, spec := d.job(t, models)
		spec.Cluster = &plan.Cluster{Gpu: "A100", GpusPerNode: new(int32(1 + d.IntN(4)))}
		spec.Framework = &plan.Framework{Name: d.pick("megatron", "nanotron", "composer")}
		p, err := g.Plan(t.Context(), spec)
		if err != nil || p.Summary().Prediction == nil {
			continue
		}
		checked++
		summary, predicted := p.Summary(), p.Summary().Prediction
		timeline, err := must(plan.FromParts(must(p.Parts()), g)).Timeline(t.Context())
		if err != nil {
			t.Fatalf("seed %d: %v", seed, err)
		}
		what := fmt.Sprint("seed ", seed)
		near(t, what, timeline.Seconds, summary.StepSeconds)
		near(t, what, predicted.ComputeSeconds+predicted.CommunicationSeconds+predicted.IdleSeconds, summary.StepSeconds)
		checkTimeline(t, what, timeline)
		if spec.Pipeline == nil && summary.Microbatches == 0 {
			expect(t, fmt.Sprint(what, " ", collectivesRun(timeline)), fmt.Sprint(what, " ", len(p.Collectives())))
		}
		if most := float64(summary.Ranks) * 2 * 312e12 * predicted.ComputeSeconds; most < summary.Flops {
			t.Errorf("%s: the ranks could do %v FLOPs of %v", what, most, summary.Flops)
		}
	}
	if checked < 100 {
		t.Errorf("only %d plans were timed", checked)
	}
}

func collectivesRun(timeline *plan.Timeline) (count int) {
	stage := timeline.Stages[0]
	for _, run := range stage.Runs {
		for _, e := range stage.Passes[run.Pass].Events {
			if e.Kind == "collective" {
				count++
			}
		}
	}
	return count
}

// checkTimeline checks that a stage runs one pass at a time, and a lane one event.
func checkTimeline(t *testing.T, what string, timeline *plan.Timeline) {
	t.Helper()
	const rounding = 1e-12
	for _, stage := range timeline.Stages {
		var free float64
		for _, run := range stage.Runs {
			pass := stage.Passes[run.Pass]
			if run.Start < free-rounding || run.Start+pass.Seconds > timeline.Seconds+rounding {
				t.Errorf("%s: %v starts before %v, or ends after the step", what, run, free)
			}
			free = run.Start + pass.Seconds
			ends := map[int32]float64{}
			for _, e := range pass.Events {
				if e.Start < ends[e.Lane]-rounding || e.Lane < 2 && e.Start+e.Seconds > pass.Seconds+rounding {
					t.Errorf("%s: %v starts before %v, or ends after its pass", what, e, ends[e.Lane])
				}
				ends[e.Lane] = e.Start + e.Seconds
			}
		}
	}
}
