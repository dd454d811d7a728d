package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"connectrpc.com/connect/v2"
	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newVerifyCommand) }

func newVerifyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "verify [NAME]",
		Short: "Read every stored version, and say what is damaged",
		Long: `Read every version of one program, or of all, and check its digests and links. This changes
nothing. If anything is damaged the exit status is 1, and each damaged program is named with its remedy.`,
		Example: "  distattrd verify",
		Args:    cobra.MaximumNArgs(1),
	}
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		done := progress(cmd, "verifying")
		res, err := c.StoreService().Verify(cmd.Context(), &distattrv1.VerifyRequest{Name: optionalArg(args, 0)})
		done()
		if connect.CodeOf(err) == connect.CodeUnimplemented {
			return errOldServer
		} else if err != nil {
			return err
		}
		err = show(cmd, res, func(w io.Writer) {
			printDamage(w, res.Damaged)
			printf(w, "checked %d version(s) of %d program(s); %d damaged",
				res.Versions, res.Programs, len(res.Damaged))
		})
		if err != nil || len(res.Damaged) == 0 {
			return err
		}
		return fmt.Errorf("damaged: %s", damagedNames(res.Damaged))
	})
	return cmd
}

var errOldServer = errors.New("the server is of an earlier release, which cannot do this; upgrade it first")

// requireStoreService fails at a server of the first release, which would ignore
// a request's newer fields. The name that it asks about is invalid, so nothing is read.
func requireStoreService(ctx context.Context, c *client.Client) error {
	_, err := c.StoreService().Verify(ctx, &distattrv1.VerifyRequest{Name: "/"})
	switch connect.CodeOf(err) {
	case connect.CodeUnimplemented:
		return errOldServer
	case connect.CodeInvalidArgument:
		return nil
	}
	return err
}

func printDamage(w io.Writer, damaged []*distattrv1.Damage) {
	for _, d := range damaged {
		printf(w, "%s is damaged:", d.Name)
		for _, problem := range d.Problems {
			printf(w, "  %s", problem)
		}
		printf(w, "  remedy: %s", d.Remedy)
	}
}

func damagedNames(damaged []*distattrv1.Damage) string {
	var names []string
	for _, d := range damaged {
		names = append(names, d.Name)
	}
	return shorten(strings.Join(names, ", "), 400)
}
