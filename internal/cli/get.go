package cli

import (
	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newGetCommand) }

func newGetCommand() *cobra.Command {
	var version versionFlag
	var rank int32
	var planFile bool
	cmd := &cobra.Command{
		Use:   "get NAME",
		Short: "Show a stored plan, or what one rank holds",
		Example: `  distattrd get llama
  distattrd get llama --version 3 --rank 5 --json
  distattrd get llama --plan-file > plan.json`,
		Args: cobra.ExactArgs(1),
	}
	cmd.Flags().Var(&version, "version", "a number, active or latest")
	cmd.Flags().Int32Var(&rank, "rank", 0, "also list what this `process` holds")
	cmd.Flags().BoolVar(&planFile, "plan-file", false,
		"print the plan file that reproduces the version, edits included")
	cmd.MarkFlagsMutuallyExclusive("rank", "plan-file")
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		res, err := c.Service().GetPlan(cmd.Context(), &distattrv1.GetPlanRequest{
			Name:    args[0],
			Version: int64(version),
		})
		if err != nil {
			return err
		}
		if planFile {
			res.Spec.Lines = nil
			return printJSON(cmd.OutOrStdout(), res.Spec)
		}
		report := &distattrv1.Report{Name: args[0], Version: res.Version, Summary: res.Summary, Warnings: res.Warnings}
		if cmd.Flags().Changed("rank") {
			view, _, err := c.Rank(cmd.Context(), args[0], res.Version, int(rank))
			if err != nil {
				return err
			}
			report.Rank, report.Tensors = &rank, view.Tensors
		}
		return showReport(cmd, report)
	})
	return cmd
}
