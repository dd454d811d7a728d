package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newRestoreCommand) }

func newRestoreCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "restore FILE",
		Short: "Store the programs of a backup",
		Long: `Store the programs of a backup, with their version numbers and history. Nothing is stored if the
file is damaged, or if the server has another program under one of its names. Each program
appears whole or not at all. If a restore is interrupted, running it again finishes it.
If the backup left out damaged programs they are named, and the exit status is 1.`,
		Example: `  distattrd restore distattr.tar.zst
  distattrd restore distattr.tar.zst --only llama`,
		Args: cobra.ExactArgs(1),
	}
	only := cmd.Flags().StringSlice("only", nil, "restore just the programs with these `names`")
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		done := progress(cmd, "restoring")
		res, leftOut, err := restore(cmd.Context(), c, args[0], *only)
		done()
		if err != nil {
			return err
		}
		err = show(cmd, res, func(w io.Writer) {
			printf(w, "restored %d version(s) of %d program(s)", res.Versions, res.Programs)
		})
		if err != nil || len(leftOut) == 0 || len(*only) > 0 {
			return err
		}
		return fmt.Errorf("the backup lacks what was damaged when it was made: %s",
			shorten(strings.Join(leftOut, ", "), 400))
	})
	return cmd
}

// restore also returns the programs that the backup left out.
func restore(
	ctx context.Context, c *client.Client, path string, only []string,
) (*distattrv1.RestoreResponse, []string, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer f.Close()
	_, leftOut, err := checkBackup(f)
	if err != nil {
		return nil, nil, err
	}
	res, err := uploadBackup(ctx, c, f, only)
	return res, leftOut, err
}

func uploadBackup(
	ctx context.Context, c *client.Client, f io.Reader, only []string,
) (*distattrv1.RestoreResponse, error) {
	if err := findServer(ctx, c); err != nil {
		return nil, err
	}
	if len(only) > 0 {
		if err := requireStoreService(ctx, c); err != nil {
			return nil, err
		}
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.Service().Restore(ctx)
	if err != nil {
		return nil, err
	}
	// Both the end of the file and the server's early answer read as io.EOF.
	for buf := make([]byte, 1<<20); err == nil; {
		var n int
		n, err = f.Read(buf)
		if n > 0 {
			err = stream.Send(&distattrv1.RestoreRequest{Data: buf[:n], Only: only})
			only = nil
		}
	}
	if !errors.Is(err, io.EOF) {
		return nil, err
	}
	return stream.CloseAndReceive()
}
