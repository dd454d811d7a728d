package cli

import (
	"fmt"
	"io"

	"github.com/distattr/distattrd/internal/caveat"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/plan"
)

// printTime says how long a step is predicted to take, and where that time goes.
func printTime(w io.Writer, s *plan.Summary) {
	p := s.Prediction
	if p == nil {
		if s.Flops > 0 {
			printf(w, "a step has %s; for its time, add a line such as cluster: {gpu: H100} to the plan file",
				units.FLOPs(s.Flops))
		}
		return
	}
	fmt.Fprintln(w)
	if p.TokenSeconds > 0 {
		printf(w, "predicted time: %s for each token of a sequence", units.Seconds(p.TokenSeconds))
	} else {
		printf(w, "predicted time: %s a step", units.Seconds(s.StepSeconds))
	}
	if p.Tokens > 0 {
		printf(w, "tokens a second for each GPU: %s", units.Number(p.TokensPerGpuSecond))
	}
	printf(w, "model FLOPs utilisation: %s, with %s a step", percentText(p.Utilisation), units.FLOPs(s.Flops))
	if p.LargestBatch != nil {
		printf(w, "largest batch that fits: %d", p.GetLargestBatch())
	}
	fmt.Fprintln(w)
	printSplit(w, s)
	printCaveats(w, s)
}

func printSplit(w io.Writer, s *plan.Summary) {
	p := s.Prediction
	var rows [][]any
	add := func(name string, seconds float64) {
		rows = append(rows, []any{name, units.Seconds(seconds), percentText(shareOfStep(s, seconds))})
	}
	// A part that is found by subtraction may be no more than a rounding error.
	addPart := func(name string, seconds float64) {
		if shareOfStep(s, seconds) > 1e-9 {
			add("  "+name, seconds)
		}
	}
	add("compute", p.ComputeSeconds)
	addPart("matrix products", p.ProductSeconds)
	addPart("attention", p.AttentionSeconds)
	addPart("the rest", p.ComputeSeconds-p.ProductSeconds-p.AttentionSeconds)
	add("exposed communication", p.CommunicationSeconds)
	if shareOfStep(s, p.IdleSeconds) > 1e-9 {
		add("idle", p.IdleSeconds)
	} else {
		add("idle", 0)
	}
	addPart("waiting for the host", p.HostSeconds)
	addPart("pipeline bubble", p.IdleSeconds-p.HostSeconds)
	printTable(w, []string{"spent on", ">time", ">share"}, rows)
}

func printCaveats(w io.Writer, s *plan.Summary) {
	for _, sentence := range caveat.OfSummary(s) {
		printf(w, "%s", sentence)
	}
}

func shareOfStep(s *plan.Summary, seconds float64) float64 {
	if s.StepSeconds == 0 {
		return 0
	}
	return seconds / s.StepSeconds
}

func percentText(share float64) string { return fmt.Sprintf("%.1f%%", 100*share) }
