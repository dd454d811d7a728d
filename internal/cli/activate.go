package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newActivateCommand) }

func newActivateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "activate NAME VERSION",
		Short: "Choose the version that agents follow, or roll back",
		Example: `  distattrd activate llama 3
  distattrd activate llama latest`,
		Args: cobra.ExactArgs(2),
	}
	ifVersion := ifVersionFlag(cmd)
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		var version versionFlag
		if version.Set(args[1]) != nil || version == client.Active {
			return usageError("VERSION is %q; want a number from 1, or latest", args[1])
		}
		if version == client.Latest {
			head, err := c.Head(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			version = versionFlag(head.Latest)
		}
		res, err := c.Service().Activate(cmd.Context(), &distattrv1.ActivateRequest{
			Name:      args[0],
			Version:   int64(version),
			IfVersion: ifVersion(),
		})
		if err != nil {
			return err
		}
		return show(cmd, res, func(w io.Writer) { printf(w, "%s version %d is active", args[0], res.Active) })
	})
	return cmd
}
