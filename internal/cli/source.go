package cli

import (
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
)

// sourceHelp describes the first argument of a command that uses withPlan.
const sourceHelp = `The plan is made offline from MODEL and --spec. Without --spec or --mesh, an argument
that is no file names a stored program, as NAME or NAME@VERSION.`

// withPlan has cmd run with the plan, stored or offline, that its first argument names.
func withPlan(cmd *cobra.Command, run func(p *plan.Plan, args []string) error) {
	var spec specFlags
	var version versionFlag
	spec.add(cmd)
	cmd.Flags().Var(&version, "version", "the stored version (default: the active one)")
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) (err error) {
		var p *plan.Plan
		first := optionalArg(args, 0)
		if _, missing := os.Stat(first); missing == nil || first == "" || spec.path != "" || spec.mesh != "" {
			p, err = spec.plan(cmd, first)
		} else {
			name, text, found := strings.Cut(first, "@")
			if found && version.Set(text) != nil {
				return usageError("the version in %q is no number", first)
			}
			p, _, err = c.Plan(cmd.Context(), name, int64(version))
		}
		if err != nil {
			return err
		}
		return run(p, args[min(1, len(args)):])
	})
	cmd.GroupID = groupOffline
}
