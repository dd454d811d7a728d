package cli

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/plan"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newDiffCommand) }

// diffRows is how many changed tensors are listed without --all.
const diffRows = 30

func newDiffCommand() *cobra.Command {
	var fromSpec, toSpec specFlags
	var transfers, all bool
	cmd := &cobra.Command{
		Use:   "diff NAME[@VERSION] [NAME[@VERSION]]",
		Short: "Say what changes between two plans, and how many bytes must move",
		Long: `Say what changes between two plans, and how many bytes must move.

A name without a version stands for the active one. One argument is compared
with the version before it. With --from-spec and --to-spec no server is needed,
and the arguments are one model file for both plans, or one for each.`,
		Example: `  distattrd diff llama@1 llama@2
  distattrd diff llama 1 2
  distattrd diff trainer engine --transfers --rank 0
  distattrd diff model.onnx --from-spec tp8.yaml --to-spec tp4.yaml`,
		Args: cobra.MaximumNArgs(3),
	}
	cmd.Flags().StringVar(&fromSpec.path, "from-spec", "", "the old plan `file`, to compare without a server")
	cmd.Flags().StringVar(&toSpec.path, "to-spec", "", "the new plan `file`")
	cmd.Flags().BoolVar(&transfers, "transfers", false, "list the transfers that fill the new plan from the old")
	cmd.Flags().BoolVar(&all, "all", false, fmt.Sprintf("list every changed tensor, not the first %d", diffRows))
	cmd.MarkFlagsRequiredTogether("from-spec", "to-spec")
	rankFlag := transferRankFlag(cmd)
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		rank, err := rankFlag(transfers)
		if err != nil {
			return err
		}
		var diff *distattrv1.DiffResponse
		var lists *distattrv1.GetTransfersResponse
		if fromSpec.path != "" {
			diff, lists, err = diffOffline(cmd, args, &fromSpec, &toSpec, transfers, rank)
		} else {
			diff, lists, err = diffStored(cmd, c, args, transfers, rank)
		}
		switch {
		case err != nil:
			return err
		case transfers:
			return show(cmd, lists, func(w io.Writer) { printTensorTransfers(w, lists.Tensors) })
		}
		return show(cmd, diff.Diff, func(w io.Writer) { printDiff(w, diff, all) })
	})
	return cmd
}

func diffOffline(
	cmd *cobra.Command, models []string, fromSpec, toSpec *specFlags, transfers bool, rank int,
) (*distattrv1.DiffResponse, *distattrv1.GetTransfersResponse, error) {
	if len(models) > 2 {
		return nil, nil, usageError("give at most two model files, not %d", len(models))
	}
	from, err := fromSpec.plan(cmd, optionalArg(models, 0))
	if err != nil {
		return nil, nil, fmt.Errorf("--from-spec: %w", err)
	}
	to, err := toSpec.plan(cmd, cmp.Or(optionalArg(models, 1), optionalArg(models, 0)))
	if err != nil {
		return nil, nil, fmt.Errorf("--to-spec: %w", err)
	}
	if transfers {
		tensors, err := to.TransfersFrom(cmd.Context(), from, rank)
		return nil, &distattrv1.GetTransfersResponse{Tensors: tensors}, err
	}
	diff, err := plan.Diff(cmd.Context(), from, to)
	return &distattrv1.DiffResponse{Diff: diff}, nil, err
}

func diffStored(
	cmd *cobra.Command, c *client.Client, args []string, transfers bool, rank int,
) (*distattrv1.DiffResponse, *distattrv1.GetTransfersResponse, error) {
	from, to, err := diffRefs(cmd, c, args)
	if err != nil {
		return nil, nil, err
	}
	if !transfers {
		diff, err := c.Service().Diff(cmd.Context(), &distattrv1.DiffRequest{From: from, To: to})
		return diff, nil, err
	}
	req := &distattrv1.GetTransfersRequest{From: from, To: to}
	if rank != plan.AllRanks {
		req.Rank = new(int32(rank))
	}
	lists, err := c.Service().GetTransfers(cmd.Context(), req)
	return nil, lists, err
}

func diffRefs(cmd *cobra.Command, c *client.Client, args []string) (from, to *distattrv1.VersionRef, err error) {
	if len(args) == 3 {
		args = []string{args[0] + "@" + args[1], args[0] + "@" + args[2]}
	}
	var refs []*distattrv1.VersionRef
	for _, arg := range args {
		var version versionFlag
		name, text, found := strings.Cut(arg, "@")
		if err := version.Set(text); found && err != nil {
			return nil, nil, usageError("the version in %q: %v", arg, err)
		}
		refs = append(refs, &distattrv1.VersionRef{Name: name, Version: int64(version)})
	}
	switch len(refs) {
	case 0:
		return nil, nil, usageError("name one or two stored programs, or give --from-spec and --to-spec")
	case 2:
		return refs[0], refs[1], nil
	}
	to = refs[0]
	res, err := c.Service().GetPlan(cmd.Context(), &distattrv1.GetPlanRequest{Name: to.Name, Version: to.Version})
	if err != nil {
		return nil, nil, err
	}
	to.Version = res.Version
	if to.Version == 1 {
		return nil, nil, fmt.Errorf("version 1 of %q has none before it; name a second version or program", to.Name)
	}
	return &distattrv1.VersionRef{Name: to.Name, Version: to.Version - 1}, to, nil
}

func printDiff(w io.Writer, res *distattrv1.DiffResponse, all bool) {
	diff := res.Diff
	if res.ToVersion > 0 {
		printf(w, "From version %d to version %d", res.FromVersion, res.ToVersion)
	}
	for _, note := range diff.Notes {
		printf(w, "  %s", note)
	}
	var rows [][]any
	for _, t := range diff.Tensors {
		if all || len(rows) < diffRows {
			rows = append(rows, []any{
				t.Name, t.Kind, cmp.Or(t.From, "-"), cmp.Or(t.To, "-"), units.Bytes(t.MovedBytes),
			})
		}
	}
	if len(rows) > 0 {
		printTable(w, []string{"tensor", "change", "from", "to", ">moves"}, rows)
	}
	if more := len(diff.Tensors) - len(rows); more > 0 {
		printf(w, "and %d more; --all lists them", more)
	}
	printf(w, "Tensors: %d changed, %d unchanged.", len(diff.Tensors), diff.Unchanged)
	printf(w, "Between ranks %s must move; the busiest receives %s.",
		units.Bytes(diff.MovedBytes), units.Bytes(diff.RecvBytes))
	printf(w, "While it holds both versions, a rank needs up to %s.", units.Bytes(diff.ChangeoverBytes))
}

func printTensorTransfers(w io.Writer, tensors []*plan.TensorTransfers) {
	var rows [][]any
	for _, tensor := range tensors {
		for _, t := range tensor.Transfers {
			rows = append(rows, append([]any{tensor.Tensor, tensor.Source}, transferRow(t)...))
		}
	}
	printTable(w, append([]string{"tensor", "source"}, transferHeadings...), rows)
}
