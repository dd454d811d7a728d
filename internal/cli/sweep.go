package cli

import (
	"errors"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newSweepCommand) }

func newSweepCommand() *cobra.Command {
	var flags specFlags
	var devices int
	cmd := &cobra.Command{
		Use:     "sweep [MODEL] --spec FILE --devices N",
		GroupID: groupOffline,
		Short:   "Try every mesh of N devices, and rank those that fit by communication",
		Long: `Share N devices among the plan file's axes in every way, and plan each.
The exit status is 3 if none fits.`,
		Example: "  distattrd sweep examples/llama/llama-3-8b.onnx.gz --spec examples/llama/plan.yaml --devices 16",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			g, spec, err := flags.prepare(cmd, optionalArg(args, 0))
			if err != nil {
				return err
			}
			done := progress(cmd, "sweeping")
			candidates, err := g.Sweep(cmd.Context(), spec, devices)
			done()
			if err != nil {
				return err
			}
			sweep := &distattrv1.Sweep{Candidates: candidates}
			if err := show(cmd, sweep, func(w io.Writer) { printCandidates(w, candidates) }); err != nil {
				return err
			}
			switch best := candidates[0]; {
			case best.Summary == nil:
				return errors.New("no mesh could be planned")
			case best.Rejected != "":
				return statusError{exitDoesNotFit, errors.New("no mesh fits")}
			}
			return nil
		},
	}
	flags.add(cmd)
	cmd.Flags().IntVar(&devices, "devices", 0, "the `number` of devices")
	require(cmd, "devices")
	return cmd
}

func printCandidates(w io.Writer, candidates []*distattrv1.Candidate) {
	var accepted, rejected [][]any
	for _, c := range candidates {
		if c.Rejected != "" {
			reason, _, _ := strings.Cut(c.Rejected, "\n")
			rejected = append(rejected, []any{c.Spec.Mesh, reason})
			continue
		}
		var count int32
		for _, total := range c.Summary.Collectives {
			count += total.Count
		}
		accepted = append(accepted, []any{c.Spec.Mesh, c.Summary.Fits, units.Bytes(c.Summary.PeakBytes), count,
			units.Bytes(c.Summary.RecvBytes), secondsText(c.Summary.CommSeconds)})
	}
	if len(accepted) > 0 {
		printTable(w, []string{"mesh", "fits", ">peak", ">collectives", ">received", ">time"}, accepted)
	}
	if len(accepted) > 0 && len(rejected) > 0 {
		printf(w, "")
	}
	if len(rejected) > 0 {
		printTable(w, []string{"rejected", "reason"}, rejected)
	}
}
