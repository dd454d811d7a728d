package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newSaveCommand) }

func newSaveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "save NAME LABEL",
		Short: "Have the agents write their weights to disk",
		Long: `Have the agents write their weights to disk.

The save is the folder LABEL under each agent's --save-dir. It is complete or
absent, and holds replicas once. An agent's --weights loads it into any layout,
and merge makes it a safetensors file.`,
		Example: `  distattrd save llama step-1000`,
		Args:    cobra.ExactArgs(2),
	}
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		state, err := c.Save(cmd.Context(), args[0], args[1])
		if err != nil {
			return explainInterrupt(cmd, err)
		}
		return show(cmd, &distattrv1.SaveResponse{Weights: state}, func(w io.Writer) {
			printf(w, "Saved weights %s of %s as %s", state.Id, args[0], args[1])
		})
	})
	cmd.GroupID = groupDevice
	return cmd
}
