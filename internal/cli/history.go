package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newHistoryCommand) }

func newHistoryCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "history NAME",
		Short:   "List a program's versions, newest first",
		Example: "  distattrd history llama",
		Args:    cobra.ExactArgs(1),
	}
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		all := &distattrv1.ListVersionsResponse{}
		req := &distattrv1.ListVersionsRequest{Name: args[0]}
		for {
			page, err := c.Service().ListVersions(cmd.Context(), req)
			if err != nil {
				return err
			}
			all.Versions, all.Active = append(all.Versions, page.Versions...), page.Active
			if !page.More {
				break
			}
			req.Before = all.Versions[len(all.Versions)-1].Version
		}
		return show(cmd, all, func(w io.Writer) {
			var rows [][]any
			for _, v := range all.Versions {
				mark := ""
				if v.Version == all.Active {
					mark = "active"
				}
				rows = append(rows, []any{v.Version, mark, timeText(v.Time), shorten(v.Author, 30), shorten(v.Mesh, 40),
					units.Bytes(v.Summary.GetPeakBytes()), fitsText(v.Summary), shorten(v.Message, 80)})
			}
			printTable(w, []string{">version", "", "stored", "author", "mesh", ">peak", "fits", "message"}, rows)
			for _, v := range all.Versions {
				if v.Damage != "" {
					printf(w, "damaged: %s", v.Damage)
				}
			}
		})
	})
	return cmd
}
