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
		Short: "Mend a damaged program, or clear an unfinished restore",
		Long: `Mend what distattrd verify finds: clear an unfinished restore, put back lost manifests from their
copies, make damaged tables again, and rebuild the head from the stored versions. No version is
lost without --drop-damaged.

If the head was damaged, which version was active is lost with it, so the latest becomes active
unless --active names another; distattrd status shows what the agents run once the head is back,
and etcdctl shows it before.`,
		Example: "  distattrd repair llama --active 41",
		Args:    cobra.ExactArgs(1),
	}
	active := cmd.Flags().Uint32("active", 0, "the `version` to make active")
	drop := cmd.Flags().Bool("drop-damaged", false, "read every version, and drop those that cannot be mended")
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		if *drop {
			if err := requireStoreService(cmd.Context(), c); err != nil {
				return err
			}
		}
		done := progress(cmd, "repairing")
		res, err := c.Service().Repair(cmd.Context(), &distattrv1.RepairRequest{
			Name:        args[0],
			Active:      int64(*active),
			DropDamaged: *drop,
		})
		done()
		if err != nil {
			return err
		}
		return show(cmd, res, func(w io.Writer) {
			if len(res.Dropped) > 0 {
				printf(w, "dropped version(s) %v", res.Dropped)
			}
			switch {
			case res.Active != 0:
				printf(w, "rebuilt the head of %s; version %d is active", args[0], res.Active)
			case res.Latest != 0:
				printf(w, "rebuilt the head of %s; no version is active", args[0])
			default:
				printf(w, "%s has no versions, and its name is free", args[0])
			}
		})
	})
	return cmd
}
