package cli

import (
	"fmt"
	"io"
	"regexp"
	"strings"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/plan"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// showReport prints what plan, push and get answer.
func showReport(cmd *cobra.Command, r *distattrv1.Report) error {
	return show(cmd, r, func(w io.Writer) {
		if r.Version > 0 {
			printf(w, "%s version %d", r.Name, r.Version)
		}
		printSummary(w, r.Summary)
		if r.Rank != nil {
			fmt.Fprintln(w)
			printRank(w, r.GetRank(), r.Tensors)
		}
		for _, warning := range r.Warnings {
			printf(w, "warning: %s", warning)
		}
	})
}

// checkFits returns the error that exits with exitDoesNotFit, or nil.
func checkFits(s *plan.Summary) error {
	if s.GetFits() != "no" {
		return nil
	}
	return statusError{exitDoesNotFit, fmt.Errorf("the plan does not fit: "+
		"a rank needs %s, which is %s more than the device's %s",
		units.Bytes(s.PeakBytes), units.Bytes(s.OverBytes), units.Bytes(s.MemoryBytes))}
}

func printSummary(w io.Writer, s *plan.Summary) {
	printf(w, "mesh %s: %d ranks, %d ops, %d without a rule", brief.IDs(s.Mesh, 200), s.Ranks, s.Ops, s.OpsWithoutRule)
	fmt.Fprintln(w)
	printStages(w, s)
	if len(s.Collectives) > 0 {
		var rows [][]any
		for _, c := range s.Collectives {
			rows = append(rows, []any{c.Kind, c.Count, c.Calls, units.Bytes(c.RecvBytes), secondsText(c.Seconds)})
		}
		fmt.Fprintln(w)
		printTable(w, []string{"collective", ">count", ">calls", ">received", ">time"}, rows)
		if s.Microbatches > 1 {
			printf(w, "that is for one microbatch; a step of %d receives %s",
				s.Microbatches, units.Bytes(s.StepRecvBytes))
		}
	}
	fmt.Fprintln(w)
	switch peak := units.Bytes(s.PeakBytes); {
	case s.Fits == "no":
		printf(w, "fits: no, %s is %s over %s", peak, units.Bytes(s.OverBytes), units.Bytes(s.MemoryBytes))
	case s.MemoryBytes == 0:
		printf(w, "fits: unknown, %s is needed and the plan file gives no memory", peak)
	default:
		printf(w, "fits: %s, %s of %s", s.Fits, peak, units.Bytes(s.MemoryBytes))
	}
	for _, what := range s.NotCounted {
		printf(w, "not counted: %s", what)
	}
	printTime(w, s)
}

func secondsText(seconds float64) string {
	if seconds == 0 {
		return "-"
	}
	return units.Seconds(seconds)
}

func printStages(w io.Writer, s *plan.Summary) {
	columns := []struct {
		heading string
		value   func(*distattrv1.Stage) int64
	}{
		{">parameters", (*distattrv1.Stage).GetParameterBytes}, {">constants", (*distattrv1.Stage).GetConstantBytes},
		{">state", (*distattrv1.Stage).GetStateBytes}, {">gradients", (*distattrv1.Stage).GetGradientBytes},
		{">optimizer", (*distattrv1.Stage).GetOptimizerBytes}, {">activations", (*distattrv1.Stage).GetActivationBytes},
		{">buffers", (*distattrv1.Stage).GetBufferBytes}, {">peak", (*distattrv1.Stage).GetPeakBytes},
	}
	headings, rows := []string{"ranks"}, make([][]any, len(s.Stages))
	var heaviest *distattrv1.Stage
	for i, stage := range s.Stages {
		rows[i] = []any{brief.IDs(stage.Ranks, 30)}
		if stage.PeakBytes > heaviest.GetPeakBytes() {
			heaviest = stage
		}
	}
	for _, column := range columns {
		used := column.heading == ">peak"
		for _, stage := range s.Stages {
			used = used || column.value(stage) > 0
		}
		if !used {
			continue
		}
		headings = append(headings, column.heading)
		for i, stage := range s.Stages {
			rows[i] = append(rows[i], units.Bytes(column.value(stage)))
		}
	}
	printTable(w, headings, rows)
	if len(heaviest.GetLargest()) > 0 {
		var alive []string
		for _, b := range heaviest.Largest[:min(3, len(heaviest.Largest))] {
			name := b.Name
			if b.Kind == "gradient" {
				name += ".grad"
			}
			alive = append(alive, name+" "+units.Bytes(b.Bytes))
		}
		printf(w, "peak at %s; largest then: %s", heaviest.PeakOp, strings.Join(alive, ", "))
	}
	if s.FusedAttentions > 0 {
		printf(w, "%d attention(s) that the graph spells out are counted as fused", s.FusedAttentions)
	}
}

func shorten(s string, most int) string {
	if runes := []rune(s); len(runes) > most {
		return string(runes[:most-1]) + "…"
	}
	return s
}

var layerNumber = regexp.MustCompile(`\d+`)

// printRank lists a rank's tensors, with those that differ only in a number on one line.
func printRank(w io.Writer, rank int32, tensors []*distattrv1.TensorView) {
	var rows [][]any
	var repeats []int
	index := map[string]int{}
	constants := 0
	for _, t := range tensors {
		if t.Role == "constant" {
			constants++
			continue
		}
		row := []any{
			layerNumber.ReplaceAllString(t.Name, "*"),
			t.Dtype + shapeText(t.Shape),
			t.Sharding,
			rangesText(t.Dims),
			units.Bytes(t.Bytes),
		}
		key := fmt.Sprintln(row...)
		if i, seen := index[key]; seen {
			repeats[i]++
			rows[i][0] = fmt.Sprintf("%s (%d)", row[0], repeats[i])
			continue
		}
		row[0], index[key] = t.Name, len(rows)
		rows, repeats = append(rows, append(row, t.Offset)), append(repeats, 1)
	}
	printf(w, "rank %d holds %d tensors and %d constants (--json lists each)", rank, len(tensors)-constants, constants)
	printTable(w, []string{"tensor", "type", "sharding", "holds", ">size", ">first offset"}, rows)
}

// rangesText writes what is held of each dim, as in [0:4 8:12, 0:16].
func rangesText(dims []*distattrv1.DimRanges) string {
	texts := make([]string, len(dims))
	for i, d := range dims {
		var parts []string
		for _, r := range d.Ranges[:min(len(d.Ranges), 4)] {
			parts = append(parts, fmt.Sprintf("%d:%d", r.Start, r.Stop))
		}
		if more := len(d.Ranges) - len(parts); more > 0 {
			parts = append(parts, fmt.Sprintf("and %d more", more))
		}
		texts[i] = strings.Join(parts, " ")
		if len(parts) == 0 {
			texts[i] = "none"
		}
	}
	return "[" + strings.Join(texts, ", ") + "]"
}
