package cli

import (
	"io"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/distattr/distattrd/client"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newWatchCommand) }

func newWatchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "watch [NAME]",
		Short: "Print changes to one program, or to all, as they happen",
		Example: `  distattrd watch
  distattrd watch llama --after 3 --count 1 --json`,
		Args: cobra.MaximumNArgs(1),
	}
	after := cmd.Flags().Uint32("after", 0, "begin with the versions after this `version`")
	count := cmd.Flags().Uint("count", 0, "stop after this many changes; 0 never stops")
	var remote serverFlags
	remote.attach(cmd, func(c *client.Client, args []string) error {
		from := int64(client.Latest)
		if cmd.Flags().Changed("after") {
			from = int64(*after)
		}
		var changes uint
		for e, err := range c.Watch(cmd.Context(), optionalArg(args, 0), from) {
			if cmd.Context().Err() != nil {
				break
			} else if err != nil {
				return err
			}
			if err := showEvent(cmd, e); err != nil {
				return err
			}
			if e.Kind != "current" {
				changes++
				if changes == *count {
					break
				}
			}
		}
		return nil
	})
	cmd.ValidArgsFunction = remote.completeName
	return cmd
}

func showEvent(cmd *cobra.Command, e client.Event) error {
	h := e.Head
	msg := &distattrv1.WatchResponse{Kind: e.Kind, Version: e.Version, Head: &distattrv1.Head{
		Name:     h.Name,
		Latest:   h.Latest,
		Active:   h.Active,
		Deleted:  h.Deleted,
		Revision: h.Revision,
		Mesh:     h.Mesh,
		Damage:   h.Damage,
	}}
	if !h.Time.IsZero() {
		msg.Head.Time = timestamppb.New(h.Time)
	}
	return show(cmd, msg, func(w io.Writer) {
		switch when := timeText(msg.Head.Time); {
		case h.Damage != "":
			printf(w, "damaged: %s", h.Damage)
		case h.Deleted:
			printf(w, "%s  %s deleted", when, h.Name)
		case h.Latest == 0:
			printf(w, "%s has no versions yet", h.Name)
		case e.Kind == "current":
			printf(w, "%s  %s is at version %d (active: %s)", when, h.Name, h.Latest, numberText(h.Active))
		default:
			printf(w, "%s  %s version %d %s (active: %s)", when, h.Name, e.Version, e.Kind, numberText(h.Active))
		}
	})
}
