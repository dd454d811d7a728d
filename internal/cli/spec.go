package cli

import (
	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/plan"
)

func init() { register(newSpecCommand) }

// newSpecCommand serves the Python package, which has no YAML reader, and must see a plan file's keys before a search.
func newSpecCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "spec FILE",
		GroupID: groupOffline,
		Hidden:  true,
		Short:   "Print a plan file as the JSON of its message, without checking its values",
		Example: "  distattrd spec plan.yaml",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			spec, err := plan.ReadSpec(args[0])
			if err != nil {
				return err
			}
			spec.Lines = nil
			return printJSON(cmd.OutOrStdout(), spec)
		},
	}
}
