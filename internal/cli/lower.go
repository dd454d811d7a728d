package cli

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/listing"
	"github.com/distattr/distattrd/plan"
)

func init() { register(newLowerCommand) }

func newLowerCommand() *cobra.Command {
	var rank int
	var options plan.LowerOptions
	cmd := &cobra.Command{
		Use:   "lower (MODEL --spec FILE | NAME[@VERSION]) --rank N",
		Short: "Print one rank's program: its local ops and collectives, in order",
		Long: "Print one rank's program: its local ops and collectives, in order.\n" +
			"If the plan file has an optimizer, the backward pass and the step follow.\n\n" + sourceHelp,
		Example: `  distattrd lower model.onnx --spec plan.yaml --rank 3
  distattrd lower llama@2 --rank 0 --backward --json`,
		Args: cobra.MaximumNArgs(1),
	}
	cmd.Flags().IntVar(&rank, "rank", 0, "the process `id`")
	cmd.Flags().BoolVar(&options.Backward, "backward", false, "derive a backward pass even without an optimizer")
	cmd.Flags().StringArrayVar(&options.InputGradients, "input-gradient", nil,
		"an input that needs a gradient too, by `name`")
	withPlan(cmd, func(p *plan.Plan, _ []string) error {
		if !cmd.Flags().Changed("rank") {
			return usageError("give --rank; the ranks of mesh %s are %s",
				p.Mesh().AxesText(), brief.IDs(p.Mesh().IDsText(), 200))
		}
		own, err := p.LowerContext(cmd.Context(), rank, options)
		if err != nil {
			return err
		}
		return show(cmd, own, func(w io.Writer) {
			fmt.Fprint(w, listing.Text(nil, own))
		})
	})
	return cmd
}
