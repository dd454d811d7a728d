package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/jedib0t/go-pretty/v6/table"
	"github.com/jedib0t/go-pretty/v6/text"
	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// The most that shards draws and lists; --json has everything.
const (
	maxTileColumns = 16
	maxTileRows    = 32
	maxListed      = 64
)

func init() { register(newShardsCommand) }

// tensorFlags are the flags that describe one tensor on a mesh.
type tensorFlags struct{ shape, mesh, processIDs string }

func (f *tensorFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.shape, "shape", "", "the tensor's `sizes`, such as 10,8")
	cmd.Flags().StringVar(&f.mesh, "mesh", "", "`axes` from major to minor, such as dp=2,tp=4")
	cmd.Flags().StringVar(&f.processIDs, "process-ids", "",
		"the mesh's `ids` in row-major order, such as 3,1,8-13 (default 0..n-1)")
	require(cmd, "shape", "mesh")
}

func (f *tensorFlags) layout(sharding string) (*distattr.Layout, error) {
	shape, err := parseShape(f.shape)
	if err != nil {
		return nil, err
	}
	m, err := parseMesh(f.mesh, f.processIDs)
	if err != nil {
		return nil, err
	}
	return distattr.ParseLayout(m, shape, sharding)
}

func newShardsCommand() *cobra.Command {
	var tensor tensorFlags
	var sharding string
	cmd := &cobra.Command{
		Use:     "shards --shape SIZES --mesh AXES --sharding TEXT",
		GroupID: groupOffline,
		Short:   "Show which elements of a tensor each rank holds",
		Example: `  distattrd shards --shape 10,8 --mesh dp=2,tp=4 --sharding '[dp, tp]'
  distattrd shards --shape 12 --mesh tp=2 --sharding '[tp(blocks=3)]'
  distattrd shards --shape 10 --mesh dp=2,tp=2 --sharding '[Shard(0), Shard(0)]'`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			layout, err := tensor.layout(sharding)
			if err != nil {
				return err
			}
			shards, err := plan.Shards(layout)
			if err != nil {
				return err
			}
			return show(cmd, shards, func(w io.Writer) { printShards(w, shards) })
		},
	}
	tensor.add(cmd)
	cmd.Flags().StringVar(&sharding, "sharding", "",
		"`text` such as '[dp, _]', or as PyTorch, JAX, Shardy, XLA or Paddle write it")
	require(cmd, "sharding")
	return cmd
}

func printShards(w io.Writer, s *distattrv1.Shards) {
	printf(w, "%s as %s on %s", shapeText(s.Shape), s.Sharding, brief.IDs(s.Mesh, 200))
	if tiles := drawTiles(s); tiles != "" {
		fmt.Fprintf(w, "\n%s\n", tiles)
	}
	var rows [][]any
	for _, shard := range s.Shards[:min(len(s.Shards), maxListed)] {
		rows = append(rows, []any{shard.Rank, shapeText(shard.LocalShape), rangesText(shard.Dims)})
	}
	fmt.Fprintln(w)
	printTable(w, []string{">rank", "local shape", "holds"}, rows)
	if more := len(s.Shards) - len(rows); more > 0 {
		printf(w, "and %d more ranks; --json lists them all", more)
	}
}

// drawTiles draws a 1-D or 2-D tensor with the ranks that hold each tile, or returns "".
func drawTiles(s *distattrv1.Shards) string {
	rank := len(s.Shape)
	if rank < 1 || rank > 2 || slices.Contains(s.Shape, 0) {
		return ""
	}
	columns, rows := edges(s, rank-1), []int64{0, 1}
	if rank == 2 {
		rows = edges(s, 0)
	}
	if len(columns) > maxTileColumns+1 || len(rows) > maxTileRows+1 {
		return fmt.Sprintf("(%d by %d tiles are too many to draw)", len(rows)-1, len(columns)-1)
	}
	holds := func(d *distattrv1.DimRanges, index int64) bool {
		return slices.ContainsFunc(d.Ranges, func(r *distattrv1.Range) bool {
			return r.Start <= index && index < r.Stop
		})
	}
	span := func(edges []int64, i int) string { return fmt.Sprintf("%d:%d", edges[i], edges[i+1]) }
	t := table.NewWriter()
	t.SetStyle(table.StyleLight)
	t.Style().Options.SeparateRows, t.Style().Format.Header = true, text.FormatDefault
	header := table.Row{""}
	for j := range len(columns) - 1 {
		header = append(header, span(columns, j))
	}
	t.AppendHeader(header[2-rank:])
	for i := range len(rows) - 1 {
		row := table.Row{span(rows, i)}
		for j := range len(columns) - 1 {
			var holders []int
			for _, shard := range s.Shards {
				if holds(shard.Dims[rank-1], columns[j]) && (rank == 1 || holds(shard.Dims[0], rows[i])) {
					holders = append(holders, int(shard.Rank))
				}
			}
			slices.Sort(holders)
			row = append(row, "r"+shorten(mesh.FormatIDs(holders), 16))
		}
		t.AppendRow(row[2-rank:])
	}
	return strings.TrimRight(t.Render(), "\n")
}

// edges returns every index of a dim at which some rank's range starts or stops.
func edges(s *distattrv1.Shards, dim int) []int64 {
	var all []int64
	for _, shard := range s.Shards {
		for _, r := range shard.Dims[dim].Ranges {
			all = append(all, r.Start, r.Stop)
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}
