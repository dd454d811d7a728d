package cli

import (
	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/internal/web"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newPlanCommand) }

func newPlanCommand() *cobra.Command {
	var spec specFlags
	var rank int32
	var htmlFile string
	cmd := &cobra.Command{
		Use:     "plan [MODEL] --spec FILE",
		GroupID: groupOffline,
		Short:   "Plan a model: shardings, communication, memory and time",
		Long: `Plan a model without a server. Without MODEL, the plan file's own tensors are planned.
If the plan file has a line such as cluster: {gpu: H100}, a step's time is predicted.
The exit status is 3 if the plan does not fit the plan file's memory.`,
		Example: `  distattrd plan examples/llama/llama-3-8b.onnx.gz --spec examples/llama/plan.yaml
  distattrd plan model.onnx --spec plan.yaml --mesh dp=4,tp=4 --rank 3 --json
  distattrd plan model.onnx --spec plan.yaml --html plan.html`,
		Args: cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := checkReportPath(htmlFile, optionalArg(args, 0), spec.path); err != nil {
				return err
			}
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
			if htmlFile != "" {
				page := web.Report{Title: titleOf(optionalArg(args, 0), spec.path), Plan: p, Rank: report.Rank}
				if err := writeReport(cmd.Context(), htmlFile, page); err != nil {
					return err
				}
			}
			if err := showReport(cmd, report); err != nil {
				return err
			}
			return checkFits(p.Summary())
		},
	}
	spec.add(cmd)
	cmd.Flags().Int32Var(&rank, "rank", 0, "also list what this `process` holds")
	cmd.Flags().StringVar(&htmlFile, "html", "",
		"also write the viewer with this plan in it, as one self-contained `file`")
	return cmd
}
