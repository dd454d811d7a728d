package cli

import (
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newReloadCommand) }

func newReloadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "reload NAME",
		Short: "Have the agents load their checkpoint again, on all ranks or none",
		Long: `Have the agents load their checkpoint again, on all ranks or none.

Each agent reads what its --weights names now, into new memory. What workers have
written is dropped, so save it first. Attached workers keep the old weights until
they attach again.`,
		Example: `  distattrd reload llama`,
		Args:    cobra.ExactArgs(1),
	}
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		state, err := c.Reload(cmd.Context(), args[0])
		if err != nil {
			return explainInterrupt(cmd, err)
		}
		return show(cmd, &distattrv1.ReloadResponse{Weights: state}, func(w io.Writer) {
			printf(w, "%s now has %s", args[0], weightsText(state))
		})
	})
	cmd.GroupID = groupDevice
	return cmd
}

// explainInterrupt keeps an interrupted reload or save from reading as one that changed nothing.
func explainInterrupt(cmd *cobra.Command, err error) error {
	if cmd.Context().Err() == nil {
		return err
	}
	return fmt.Errorf("interrupted; the %s is called off, unless it has already taken effect", cmd.Name())
}
