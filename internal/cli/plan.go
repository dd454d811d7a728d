package cli

import (
	"github.com/spf13/cobra"

	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newPlanCommand) }

func newPlanCommand() *cobra.Command {
	var spec specFlags
	var rank int32
	cmd := &cobra.Command{
		Use:     "plan [MODEL] --spec FILE",
		GroupID: groupOffline,
		Short:   "Plan a model: shardings, communication and memory",
		Long: `Plan a model without a server. Without MODEL, the plan file's own tensors are planned.
The exit status is 3 if the plan does not fit the plan file's memory.`,
		Example: `  distattrd plan examples/llama/llama-3-8b.onnx.gz --spec examples/llama/plan.yaml
  distattrd plan model.onnx --spec plan.yaml --mesh dp=4,tp=4 --rank 3 --json`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			p, err := spec.plan(cmd, optionalArg(args, 0))
			if err != nil {
				return err
			}
			report := &distattrv1.Report{Summary: p.Summary(), Warnings: p.Warnings()}
			if cmd.Flags().Changed("rank") {
				view, err := p.Rank(int(rank))
				if err != nil {
					return err
				}
				report.Rank, report.Tensors = &rank, view.Tensors
			}
			if err := showReport(cmd, report); err != nil {
				return err
			}
			return checkFits(p.Summary())
		},
	}
	spec.add(cmd)
	cmd.Flags().Int32Var(&rank, "rank", 0, "also list what this `process` holds")
	return cmd
}
