package cli

import (
	"io"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/plan"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// chainEnds is how many links are shown at each end of a long chain.
const chainEnds = 8

func init() { register(newExplainCommand) }

func newExplainCommand() *cobra.Command {
	var tensor, op string
	var collective int
	cmd := &cobra.Command{
		Use:   "explain (MODEL --spec FILE | NAME[@VERSION]) [TENSOR]",
		Short: "Trace a tensor's sharding, or a collective, back to the annotation that caused it",
		Long: "Trace a tensor's sharding, or a collective, back to the annotation that caused it.\n" +
			"With no subject, list the collectives.\n\n" + sourceHelp,
		Example: `  distattrd explain model.onnx --spec plan.yaml logits
  distattrd explain llama
  distattrd explain llama --collective 0
  distattrd explain llama --op 17`,
		Args: cobra.MaximumNArgs(2),
	}
	cmd.Flags().StringVar(&tensor, "tensor", "", "the tensor's `name`")
	cmd.Flags().IntVar(&collective, "collective", 0, "the collective's `index` in the list")
	cmd.Flags().StringVar(&op, "op", "", "show the attribute and reshards of the op with this `name` or index")
	cmd.MarkFlagsMutuallyExclusive("tensor", "collective", "op")
	withPlan(cmd, func(p *plan.Plan, args []string) (err error) {
		var e *plan.Explanation
		switch byIndex := cmd.Flags().Changed("collective"); {
		case len(args) > 0 && (tensor != "" || op != "" || byIndex):
			return usageError("give one subject, not both %q and a flag", args[0])
		case op != "":
			info, err := p.Op(op)
			if err != nil {
				return err
			}
			return show(cmd, info, func(w io.Writer) { printOp(w, info) })
		case byIndex:
			e, err = p.ExplainCollective(collective)
		case tensor != "" || len(args) > 0:
			e, err = p.Explain(tensor + optionalArg(args, 0))
		default:
			all := p.Collectives()
			text := func(w io.Writer) { printCollectives(w, all, p.Completed()) }
			return show(cmd, &distattrv1.Collectives{Collectives: all}, text)
		}
		if err != nil {
			return err
		}
		return show(cmd, e, func(w io.Writer) { printExplanation(w, e) })
	})
	return cmd
}

func printCollectives(w io.Writer, all []*plan.Collective, completed bool) {
	if !completed {
		printf(w, "the collectives are not worked out, since the program is stored as stated; push it with a plan file")
		return
	}
	if len(all) == 0 {
		printf(w, "the plan has no collectives")
		return
	}
	var rows [][]any
	for _, c := range all {
		received := units.Bytes(c.Step.RecvBytes) + runsText(c.Runs)
		rows = append(rows, []any{c.Index, c.Step.Kind, strings.Join(c.Step.Axes, " "), c.Tensor, received, c.Op})
	}
	printTable(w, []string{">index", "kind", "over", "tensor", ">received", "for"}, rows)
}

// runsText says how often a reshard in a loop runs, and is empty for one that runs once.
func runsText(runs *int64) string {
	if runs == nil {
		return ""
	}
	return " × " + strconv.FormatInt(*runs, 10)
}

func printExplanation(w io.Writer, e *plan.Explanation) {
	printf(w, "%s: %s", e.Subject, e.Reason)
	for _, chain := range e.Chains {
		printf(w, "")
		printf(w, "axis %s comes from %s", chain.Axis, chain.Origin)
		var rows [][]any
		for i, link := range chain.Links {
			if hidden := len(chain.Links) - 2*chainEnds; i < chainEnds || i >= chainEnds+hidden || hidden < 2 {
				rows = append(rows, []any{link.Tensor, link.Sharding, link.Op})
			} else if i == chainEnds {
				rows = append(rows, []any{"…", "", "--json has the rest"})
			}
		}
		printTable(w, []string{"tensor", "sharding", "through"}, rows)
	}
}

func printOp(w io.Writer, op *plan.OpInfo) {
	printf(w, "op %d: %s %s, impl_type %s", op.Index, op.Type, op.Name, op.Attr.GetImplType())
	var rows [][]any
	for _, e := range op.Attr.GetInputs() {
		rows = append(rows, []any{"needs", e.Name, e.Attr.Sharding})
	}
	for _, e := range op.Attr.GetOutputs() {
		rows = append(rows, []any{"gives", e.Name, e.Attr.Sharding})
	}
	for _, r := range op.Reshards {
		for _, step := range r.Reshard.Steps {
			rows = append(rows, []any{step.Kind + runsText(r.Runs), r.Tensor, step.Sharding})
		}
	}
	printTable(w, []string{"", "tensor", "sharding"}, rows)
}
