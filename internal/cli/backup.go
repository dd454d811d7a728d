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
		Use:   "backup FILE",
		Short: "Write every version of every program to a file",
		Long: `Write every version of every program, as of one moment, to a file. It appears only once it is
whole and checked. Damaged programs are left out and named, and the exit status is then 1. Such a
backup does not replace an existing FILE, which may be their last copy, but goes to FILE.partial.`,
		Example: "  distattrd backup distattr.tar.zst",
		Args:    cobra.ExactArgs(1),
	}
	new(serverFlags).attach(cmd, func(c *client.Client, args []string) error {
		done := progress(cmd, "backing up")
		res, err := backUp(cmd.Context(), c, args[0])
		done()
		if err != nil {
			return err
		}
		err = show(cmd, res, func(w io.Writer) {
			printDamage(w, res.LeftOut)
			printf(w, "wrote %d version(s) of %d program(s) to %s", res.Versions, res.Programs, res.File)
		})
		if err != nil || len(res.LeftOut) == 0 {
			return err
		}
		return fmt.Errorf("the backup lacks what is damaged: %s", damagedNames(res.LeftOut))
	})
	return cmd
}

// findServer settles the client on a server that answers, since a stream does
// not fail over by itself.
func findServer(ctx context.Context, c *client.Client) error {
	_, err := c.Service().ListPrograms(ctx, &distattrv1.ListProgramsRequest{PageSize: 1})
	return err
}

func backUp(ctx context.Context, c *client.Client, path string) (*distattrv1.BackedUp, error) {
	info, err := os.Stat(path)
	exists := err == nil
	if exists && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a plain file, and a backup would replace it", path)
	}
	if err := findServer(ctx, c); err != nil {
		return nil, err
	}
	f, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*")
	if err != nil {
		return nil, err
	}
	defer os.Remove(f.Name())
	defer f.Close()
	leftOut, err := downloadBackup(ctx, c, f)
	if err != nil {
		return nil, err
	}
	totals, _, err := checkBackup(f)
	if err != nil {
		return nil, err
	}
	if err := f.Sync(); err != nil {
		return nil, err
	}
	if exists && len(leftOut) > 0 {
		path += ".partial"
	}
	res := &distattrv1.BackedUp{
		Programs: int32(totals.Programs),
		Versions: int32(totals.Versions),
		File:     path,
		LeftOut:  leftOut,
	}
	return res, os.Rename(f.Name(), path)
}

func downloadBackup(ctx context.Context, c *client.Client, w io.Writer) (leftOut []*distattrv1.Damage, err error) {
	stream, err := c.Service().Backup(ctx, &distattrv1.BackupRequest{SkipDamaged: true})
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	for {
		msg, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			return leftOut, nil
		} else if err != nil {
			return nil, err
		}
		if _, err := w.Write(msg.Data); err != nil {
			return nil, err
		}
		if msg.LeftOut != nil {
			leftOut = append(leftOut, msg.LeftOut)
		}
	}
}

// checkBackup reads all of f, and leaves it at its start.
func checkBackup(f *os.File) (totals store.Totals, leftOut []string, err error) {
	if _, err := f.Seek(0, io.SeekStart); err != nil {
		return totals, nil, err
	}
	totals, leftOut, err = store.CheckBackup(f)
	if err != nil {
		return totals, nil, fmt.Errorf("%s: %w", f.Name(), err)
	}
	_, err = f.Seek(0, io.SeekStart)
	return totals, leftOut, err
}
