package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/internal/web"
	"github.com/distattr/distattrd/plan"
)

func init() { register(newSearchCommand) }

func newSearchCommand() *cobra.Command {
	var flags specFlags
	var options plan.SearchOptions
	var output, htmlFile string
	cmd := &cobra.Command{
		Use:     "search MODEL --spec FILE [--devices N] [--output FILE]",
		GroupID: groupOffline,
		Short:   "Find the fastest plan that fits, and write its plan file",
		Long: `Find the layout with the shortest predicted step that fits in memory. Whatever the
plan file states is kept. With --devices the search also chooses the mesh, the pipeline,
the microbatch, FSDP or ZeRO, and recomputation.

An interrupt gives the best so far, with exit status 1. The status is 3 if nothing fits.`,
		Example: `  distattrd search config.json --spec job.yaml --devices 64 --output plan.yaml
  distattrd search model.onnx --spec job.yaml --mesh dp=2,tp=8 --html search.html`,
		Args: cobra.ExactArgs(1),
		PreRunE: func(cmd *cobra.Command, args []string) error {
			switch {
			case options.Aim != plan.LeastTime && options.Aim != plan.MostThroughput:
				return usageError("no aim %q; use %s or %s", options.Aim, plan.LeastTime, plan.MostThroughput)
			case cmd.Flags().Changed("devices") && options.Devices < 1:
				return usageError("--devices is %d; it must be at least 1", options.Devices)
			case options.Top < 1:
				return usageError("--top is %d; it must be at least 1", options.Top)
			}
			return cmp.Or(checkOutput(output, args[0]), checkReportPath(htmlFile, args[0], flags.path, output))
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			g, spec, err := flags.prepare(cmd, args[0])
			if err != nil {
				return err
			}
			result, err := search(cmd, g, spec, options)
			if err != nil && (result == nil || !errors.Is(err, context.Canceled)) {
				return err
			}
			status := finishSearch(cmd, result, output)
			if htmlFile == "" || len(result.Candidates) == 0 || result.Candidates[0].Summary == nil {
				return status
			}
			// An interrupt asks for the best so far, and the page is part of that.
			ctx := context.WithoutCancel(cmd.Context())
			page := web.Report{Title: titleOf(args[0], flags.path), Search: result, Aim: options.Aim}
			page.Plan, err = g.Plan(ctx, result.Candidates[0].Spec)
			if err != nil {
				return err
			}
			return cmp.Or(writeReport(ctx, htmlFile, page), status)
		},
	}
	flags.add(cmd)
	cmd.Flags().IntVar(&options.Devices, "devices", 0, "choose a mesh of this `number` of devices")
	cmd.Flags().StringVarP(&output, "output", "o", "", "the `file` for the best plan, in place of standard output")
	cmd.Flags().StringVar(&htmlFile, "html", "",
		"also write the viewer with the candidates and the best plan in it, as one self-contained `file`")
	cmd.Flags().StringVar((*string)(&options.Aim), "aim", string(plan.LeastTime),
		"where the batch is open, the `aim`: the least time, or the most throughput for each GPU")
	cmd.Flags().IntVar(&options.Top, "top", 5, "list at most this `number` of candidates")
	aims := []string{string(plan.LeastTime), string(plan.MostThroughput)}
	completions := cobra.FixedCompletions(aims, cobra.ShellCompDirectiveNoFileComp)
	_ = cmd.RegisterFlagCompletionFunc("aim", completions) // The flag exists.
	return cmd
}

// search shows its progress.
func search(
	cmd *cobra.Command, g *plan.Graph, spec *plan.Spec, options plan.SearchOptions,
) (*plan.SearchResult, error) {
	var status atomic.Pointer[string]
	status.Store(new("searching"))
	options.Progress = func(planned int, best *plan.Candidate) { status.Store(new(searchStatus(planned, best))) }
	defer changingProgress(cmd, func() string { return *status.Load() })()
	return g.Search(cmd.Context(), spec, options)
}

// searchStatus is kept short, since a line that wraps cannot be written over.
func searchStatus(planned int, best *plan.Candidate) string {
	if best == nil {
		return fmt.Sprintf("searching: %d planned, none fits yet", planned)
	}
	step := units.Seconds(best.Summary.GetStepSeconds())
	return fmt.Sprintf("searching: %d planned, best %s on %s", planned, step, shorten(meshOf(best), 26))
}

// finishSearch writes the plan file if a candidate fits, shows the result, and gives the exit status.
func finishSearch(cmd *cobra.Command, result *plan.SearchResult, output string) error {
	var failure error
	written := ""
	if output != "" && fits(result) {
		failure = replaceFile(output, []byte(result.PlanFile))
		if failure == nil {
			written = output
		}
	}
	// A plan file that could not be written is printed, so that the search is not lost.
	if err := show(cmd, result, func(w io.Writer) { printSearch(w, result, written) }); err != nil {
		return err
	}
	switch {
	case failure != nil:
		return failure
	case result.Interrupted:
		return errors.New("the search was interrupted, so this is only the best so far")
	case len(result.Candidates) == 0 || result.Candidates[0].Summary == nil:
		return errors.New("no layout could be planned")
	case !fits(result):
		return statusError{exitDoesNotFit, errors.New("no plan fits")}
	}
	return nil
}

func fits(result *plan.SearchResult) bool {
	return len(result.Candidates) > 0 && result.Candidates[0].Rejected == ""
}
