package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newPruneCommand) }

func newPruneCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "prune NAME --keep N",
		Short: "Drop old versions and free their space",
		Long: `Drop all but the newest versions, and free what only they used. The active version stays,
and so does any that an agent holds. This works when the store is full.`,
		Example: "  distattrd prune llama --keep 5",
		Args:    cobra.ExactArgs(1),
	}
	keep := cmd.Flags().Int32("keep", 0, "how many of the newest versions stay")
	require(cmd, "keep")
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		done := progress(cmd, "pruning")
		res, err := c.Service().Prune(cmd.Context(), &distattrv1.PruneRequest{Name: args[0], Keep: *keep})
		done()
		if err != nil {
			return err
		}
		return show(cmd, res, func(w io.Writer) { printf(w, "dropped %d version(s) of %s", res.Pruned, args[0]) })
	})
	return cmd
}
