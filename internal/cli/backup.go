package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/store"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func init() { register(newBackupCommand) }

func newBackupCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "backup FILE",
		Short:   "Write every version of every program to a file",
		Long:    "Write every version of every program, as of one moment, to a file. It appears only once it is whole and checked.",
		Example: "  distattrd backup distattr.tar.zst",
		Args:    cobra.ExactArgs(1),
	}
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		done := progress(cmd, "backing up")
		totals, err := backUp(cmd.Context(), c, args[0])
		if done(); err != nil {
			return err
		}
		return show(cmd, &distattrv1.RestoreResponse{Programs: int32(totals.Programs), Versions: int32(totals.Versions)}, func(w io.Writer) {
			printf(w, "wrote %d version(s) of %d program(s) to %s", totals.Versions, totals.Programs, args[0])
		})
	})
	return cmd
}

// findServer settles the client on a server that answers, since a stream does
// not fail over by itself.
func findServer(ctx context.Context, c *client.Client) error {
	_, err := c.Service().ListPrograms(ctx, &distattrv1.ListProgramsRequest{PageSize: 1})
	return err
}

func backUp(ctx context.Context, c *client.Client, path string) (totals store.Totals, err error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return totals, fmt.Errorf("%s is not a plain file, and a backup would replace it", path)
	}
	if err := findServer(ctx, c); err != nil {
		return totals, err
	}
	f, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*")
	if err != nil {
		return totals, err
	}
	defer os.Remove(f.Name())
	defer f.Close()
	stream, err := c.Service().Backup(ctx, &distattrv1.BackupRequest{})
	if err != nil {
		return totals, err
	}
	defer stream.Close()
	for {
		msg, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return totals, err
		}
		if _, err := f.Write(msg.Data); err != nil {
			return totals, err
		}
	}
	if totals, err = checkBackup(f); err != nil {
		return totals, err
	}
	if err := f.Sync(); err != nil {
		return totals, err
	}
	return totals, os.Rename(f.Name(), path)
}

// checkBackup reads all of f, and leaves it at its start.
func checkBackup(f *os.File) (store.Totals, error) {
	if _, err := f.Seek(0, io.SeekStart); err != nil {
		return store.Totals{}, err
	}
	totals, err := store.CheckBackup(f)
	if err != nil {
		return totals, fmt.Errorf("%s: %w", f.Name(), err)
	}
	_, err = f.Seek(0, io.SeekStart)
	return totals, err
}
