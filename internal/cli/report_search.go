package cli

import (
	"cmp"
	"io"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/plan"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// printSearch prints the plan file too, unless written names the file that has it.
func printSearch(w io.Writer, r *plan.SearchResult, written string) {
	if fits(r) {
		printFound(w, r, written)
	} else {
		printMisses(w, r)
	}
	warnings := slices.Clone(r.Warnings)
	if fits(r) {
		for _, warning := range r.Candidates[0].Warnings {
			if !slices.Contains(warnings, warning) {
				warnings = append(warnings, warning)
			}
		}
	}
	if len(warnings) > 0 || fits(r) {
		printf(w, "")
	}
	for _, warning := range warnings {
		printf(w, "warning: %s", warning)
	}
	if fits(r) {
		printCaveats(w, r.Candidates[0].Summary)
	}
}

// meshOf returns the mesh in a candidate's plan file, or else the model's own.
func meshOf(c *plan.Candidate) string { return cmp.Or(c.GetSpec().GetMesh(), c.GetSummary().GetMesh()) }

func printFound(w io.Writer, r *plan.SearchResult, written string) {
	columns := figureColumns(r.Candidates[0].Summary)
	var rows [][]any
	for _, c := range r.Candidates {
		if c.Rejected == "" {
			row := append([]any{meshOf(c)}, cellsOf(columns, c.Summary)...)
			rows = append(rows, append(row, c.Description))
		}
	}
	printTable(w, slices.Concat([]string{"mesh"}, headingsOf(columns), []string{"layout"}), rows)
	printf(w, "the best of %d planned in full", r.Planned)
	if b := r.Bound; b != nil {
		printf(w, "the first is within %.2f%% of the least cost that the solver can reach with its mesh and settings",
			100*b.Gap)
	}
	printAlternatives(w, r.Alternatives)
	printf(w, "")
	if written != "" {
		printf(w, "the plan file is in %s", written)
	} else {
		for line := range strings.Lines(r.PlanFile) {
			printf(w, "%s", strings.TrimSuffix(line, "\n"))
		}
	}
	for _, settings := range r.Settings {
		printSettings(w, settings)
	}
}

func printMisses(w io.Writer, r *plan.SearchResult) {
	var rows [][]any
	for _, c := range r.Candidates {
		peak := ""
		if c.Summary != nil {
			peak = units.Bytes(c.Summary.PeakBytes)
		}
		rows = append(rows, []any{meshOf(c), peak, c.Description, firstLine(c.Rejected)})
	}
	printf(w, "none of the %d planned in full fits; the nearest comes first", r.Planned)
	printTable(w, []string{"mesh", ">peak", "layout", "reason"}, rows)
	if r.FewestDevices > 0 {
		printf(w, "the fewest devices on which a plan was found to fit: %d", r.FewestDevices)
	}
}

func printAlternatives(w io.Writer, alternatives []*distattrv1.Alternative) {
	if len(alternatives) == 0 {
		return
	}
	var rows [][]any
	for _, a := range alternatives {
		rows = append(rows, []any{a.Name, meshOf(a.Candidate), firstLine(a.Reason)})
	}
	printf(w, "")
	printTable(w, []string{"alternative", "mesh", "why it lost"}, rows)
}

// settingsWidth is the width at which a framework's arguments go on to another line.
const settingsWidth = 110

// printSettings prints the arguments so that they can be pasted into a shell.
func printSettings(w io.Writer, s *distattrv1.FrameworkSettings) {
	printf(w, "")
	if len(s.Arguments) == 0 {
		printf(w, "%s has no settings for this plan: %s", s.Framework, strings.Join(s.Notes, "; "))
		return
	}
	printf(w, "%s:", s.Framework)
	line := "  " + s.Arguments[0]
	for _, argument := range s.Arguments[1:] {
		if len(line)+len(argument) > settingsWidth {
			printf(w, `%s \`, line)
			line = " "
		}
		line += " " + argument
	}
	printf(w, "%s", line)
	for _, note := range s.Notes {
		printf(w, "  note: %s", note)
	}
}
