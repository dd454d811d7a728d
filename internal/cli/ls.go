package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newLsCommand) }

func newLsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ls",
		Short: "List the stored programs",
		Long: "List the stored programs, and any damage to their heads and manifests. " +
			"distattrd verify reads their data too.",
		Example: "  distattrd ls --server https://distattr.example:7420",
		Args:    cobra.NoArgs,
	}
	new(serverFlags).attach(cmd, func(c *client.Client, _ []string) error {
		all := &distattrv1.ListProgramsResponse{}
		req := &distattrv1.ListProgramsRequest{Check: true}
		for {
			page, err := c.Service().ListPrograms(cmd.Context(), req)
			if err != nil {
				return err
			}
			all.Programs = append(all.Programs, page.Programs...)
			if !page.More {
				break
			}
			req.After = all.Programs[len(all.Programs)-1].Name
		}
		return show(cmd, all, func(w io.Writer) {
			if len(all.Programs) == 0 {
				printf(w, "no programs yet; distattrd push stores one")
				return
			}
			var rows [][]any
			for _, h := range all.Programs {
				rows = append(rows, []any{
					h.Name, numberText(h.Active), numberText(h.Latest), shorten(h.Mesh, 40),
					h.Summary.GetOps(), units.Bytes(h.Summary.GetPeakBytes()), fitsText(h.Summary), timeText(h.Time),
				})
			}
			printTable(w, []string{"name", ">active", ">latest", "mesh", ">ops", ">peak", "fits", "changed"}, rows)
			for _, h := range all.Programs {
				if h.Damage != "" {
					printf(w, "damaged: %s", h.Damage)
				}
			}
		})
	})
	return cmd
}
