package cli

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newReshardCommand) }

type reshardFlags struct {
	shape, dtype, maxPeak    string
	from, mesh, processIDs   string
	to, toMesh, toProcessIDs string
	transfers                bool
}

func newReshardCommand() *cobra.Command {
	var f reshardFlags
	cmd := &cobra.Command{
		Use:     "reshard",
		Short:   "Find the cheapest way from one layout of a tensor to another",
		GroupID: groupOffline,
		Example: "  distattrd reshard --shape 16,16,16 --mesh x=4,y=2 --from '[y, _, x]' --to '[_, x*y, _]'\n" +
			"  distattrd reshard --shape 4096,4096 --mesh dp=8 --from '[dp, _]' " +
			"--to-mesh tp=2@8-9 --to '[_, tp]' --transfers --rank 8",
		Args: cobra.NoArgs,
	}
	flags := cmd.Flags()
	flags.StringVar(&f.shape, "shape", "", "the whole tensor's `shape`, such as 10,8")
	flags.StringVar(&f.dtype, "dtype", "float32", "the element `type`")
	flags.StringVar(&f.mesh, "mesh", "", "the `mesh`, such as dp=2,tp=4")
	flags.StringVar(&f.processIDs, "process-ids", "", "the mesh's process `ids`, row-major (default 0..n-1)")
	flags.StringVar(&f.from, "from", "", "the `sharding` that the tensor has")
	flags.StringVar(&f.to, "to", "", "the `sharding` that is wanted")
	flags.StringVar(&f.toMesh, "to-mesh", "", "the target's `mesh`, if it is another")
	flags.StringVar(&f.toProcessIDs, "to-process-ids", "", "the target mesh's process `ids`")
	flags.StringVar(&f.maxPeak, "max-peak", "",
		"the largest `size` that a rank's local tensor may reach, such as 512MiB")
	flags.BoolVar(&f.transfers, "transfers", false, "list point-to-point transfers in place of collectives")
	rank := transferRankFlag(cmd)
	require(cmd, "shape", "mesh", "from", "to")
	cmd.MarkFlagsMutuallyExclusive("max-peak", "transfers")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		rank, err := rank(f.transfers)
		if err != nil {
			return err
		}
		msg, err := f.plan(cmd, rank)
		if err != nil {
			return err
		}
		return show(cmd, msg, func(w io.Writer) { printReshard(w, msg, f.transfers) })
	}
	return cmd
}

// transferRankFlag adds --rank. The result gives plan.AllRanks unless it was set.
func transferRankFlag(cmd *cobra.Command) func(transfers bool) (int, error) {
	rank := cmd.Flags().Int32("rank", 0, "with --transfers, only what this `process` sends or receives")
	return func(transfers bool) (int, error) {
		if !cmd.Flags().Changed("rank") {
			return plan.AllRanks, nil
		}
		if !transfers || *rank < 0 {
			return 0, usageError("--rank takes a process id from 0, and needs --transfers")
		}
		return int(*rank), nil
	}
}

func (f *reshardFlags) plan(cmd *cobra.Command, rank int) (*distattrv1.Reshard, error) {
	shape, err := parseShape(f.shape)
	if err != nil {
		return nil, err
	}
	layout := func(flag, axes, ids, sharding string) (l *distattr.Layout, err error) {
		m, err := parseMesh(axes, ids)
		if err == nil {
			l, err = distattr.ParseLayout(m, shape, sharding)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", flag, err)
		}
		return l, nil
	}
	if f.toMesh == "" {
		f.toMesh, f.toProcessIDs = f.mesh, cmp.Or(f.toProcessIDs, f.processIDs)
	}
	dtype, typeErr := program.ParseDType(f.dtype)
	maxPeak, peakErr := units.ParseBytes(cmp.Or(f.maxPeak, "0"))
	from, fromErr := layout("--from", f.mesh, f.processIDs, f.from)
	to, toErr := layout("--to", f.toMesh, f.toProcessIDs, f.to)
	if err := cmp.Or(typeErr, peakErr, fromErr, toErr); err != nil {
		return nil, err
	}
	if f.transfers {
		return plan.Transfers(cmd.Context(), from, to, dtype, rank)
	}
	return plan.Reshard(cmd.Context(), from, to, dtype, maxPeak)
}

func printReshard(w io.Writer, msg *distattrv1.Reshard, transfers bool) {
	printf(w, "From %s to %s", msg.From, msg.To)
	var rows [][]any
	for _, s := range msg.Steps {
		over := cmp.Or(s.ToMesh, strings.Join(s.Axes, " "), "-")
		rows = append(rows, []any{s.Kind, over, s.Sharding, units.Bytes(s.RecvBytes), units.Bytes(s.LocalBytes)})
	}
	for _, t := range msg.Transfers {
		rows = append(rows, transferRow(t))
	}
	switch {
	case len(rows) == 0:
		printf(w, "Nothing has to move.")
		return
	case transfers:
		printTable(w, transferHeadings, rows)
	default:
		printTable(w, []string{"step", "over", "gives", ">received", ">local"}, rows)
	}
	printf(w, "The busiest rank receives %s; the largest local tensor is %s.",
		units.Bytes(msg.RecvBytes), units.Bytes(msg.PeakBytes))
}

var transferHeadings = []string{">from", ">to", "box", "from offset", "to offset", "reduce"}

func transferRow(t *plan.Transfer) []any {
	box := make([]string, len(t.Start))
	for i, start := range t.Start {
		box[i] = fmt.Sprintf("[%d,%d)", start, start+t.Shape[i])
	}
	return []any{
		t.FromRank,
		t.ToRank,
		strings.Join(box, " "),
		shapeText(t.FromOffset),
		shapeText(t.ToOffset),
		cmp.Or(t.Reduce, "-"),
	}
}
