package cli

import (
	"io"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newRepairCommand) }

func newRepairCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "repair NAME",
		Short: "Rebuild a head that was edited or deleted in etcd",
		Long: `Rebuild a program's head from its stored versions. Which one was active is lost with the
head, so the latest becomes active unless --active names another; distattrd status shows what
the agents run once the head is back, and etcdctl shows it before.`,
		Example: "  distattrd repair llama --active 41",
		Args:    cobra.ExactArgs(1),
	}
	active := cmd.Flags().Uint32("active", 0, "the `version` to make active")
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		res, err := c.Service().Repair(cmd.Context(), &distattrv1.RepairRequest{Name: args[0], Active: int64(*active)})
		if err != nil {
			return err
		}
		return show(cmd, res, func(w io.Writer) {
			if res.Active == 0 {
				printf(w, "%s has no versions, and is now marked as deleted", args[0])
			} else {
				printf(w, "rebuilt the head of %s; version %d is active", args[0], res.Active)
			}
		})
	})
	return cmd
}
