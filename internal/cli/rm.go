package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newRmCommand) }

func newRmCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "rm NAME",
		Short:   "Delete a program with all its versions",
		Long:    "Delete a program with all its versions, even if it is damaged. Their numbers are not used again.",
		Example: "  distattrd rm llama",
		Args:    cobra.ExactArgs(1),
	}
	force := cmd.Flags().Bool("force", false, "delete it even though agents hold it")
	ifVersion := ifVersionFlag(cmd)
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		res, err := c.Service().DeleteProgram(cmd.Context(), &distattrv1.DeleteProgramRequest{
			Name:      args[0],
			Force:     *force,
			IfVersion: ifVersion(),
		})
		if err != nil {
			return err
		}
		return show(cmd, res, func(w io.Writer) { printf(w, "deleted %s", args[0]) })
	})
	return cmd
}
