package store

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/klauspost/compress/zstd"
)

// A backup is a tar archive, compressed with zstd, of:
//
//	backup.json              an index
//	NAME/VERSION/manifest    for each version, oldest first, followed by
//	NAME/VERSION/plan
//	NAME/VERSION/tensors
//	NAME/VERSION/SHA256      each blob that no earlier version had
type index struct {
	Format   int       `json:"format"`
	Time     time.Time `json:"time"`
	Programs []indexed `json:"programs"`
	// LeftOut names the programs that were damaged.
	LeftOut []string `json:"left_out,omitempty"`
}

type indexed struct {
	Head     Head `json:"head"`
	Versions int  `json:"versions"`
	// Commit is the latest version's.
	Commit string `json:"commit,omitempty"`
}

const indexName = "backup.json"

// Totals counts what a backup holds, leaving out tombstones.
type Totals struct{ Programs, Versions int }

func (x index) totals() (t Totals) {
	for _, p := range x.Programs {
		if p.Versions > 0 {
			t.Programs++
			t.Versions += p.Versions
		}
	}
	return t
}

// Backup writes every version of every program, as of one moment, to w. If one
// is damaged it fails before it writes anything.
func (s *Store) Backup(ctx context.Context, w io.Writer) (Totals, error) {
	snap, err := s.takeSnapshot(ctx)
	if err != nil {
		return Totals{}, err
	}
	if len(snap.damaged) > 0 {
		return Totals{}, errorf(ErrDamaged,
			"%d damaged program(s) would be missing from the backup, the first being %v",
			len(snap.damaged), snap.damaged[0])
	}
	return snap.totals(), s.writeBackup(ctx, w, snap)
}

// BackupSound is Backup, but leaves out the damaged programs and returns them.
func (s *Store) BackupSound(ctx context.Context, w io.Writer) ([]Damage, error) {
	snap, err := s.takeSnapshot(ctx)
	if err != nil {
		return nil, err
	}
	return snap.damaged, s.writeBackup(ctx, w, snap)
}

// A snapshot is the store at one revision, sorted into sound and damaged.
type snapshot struct {
	index
	rev      int64
	versions []entry
	damaged  []Damage
}

// takeSnapshot reads all the data once, because a backup starts with its index.
func (s *Store) takeSnapshot(ctx context.Context) (snapshot, error) {
	names, rev, err := s.names(ctx)
	if err != nil {
		return snapshot{}, err
	}
	snap := snapshot{index: index{Format: Format, Time: now()}, rev: rev}
	x := &examiner{Store: s, rev: rev}
	for _, name := range names {
		inv, err := s.inventoryAt(ctx, name, rev)
		if err != nil {
			return snapshot{}, err
		}
		f := inv.brokenLinks()
		if _, err := x.examine(ctx, inv, &f); err != nil {
			return snapshot{}, err
		}
		if d := f.damage(name); d != nil {
			snap.damaged, snap.LeftOut = append(snap.damaged, *d), append(snap.LeftOut, name)
		} else if inv.head.Revision != 0 {
			latest, _ := inv.find(inv.head.Latest)
			inv.head.DeletedAt = 0
			snap.Programs = append(snap.Programs, indexed{
				Head:     inv.head,
				Versions: len(inv.versions),
				Commit:   latest.Commit,
			})
			snap.versions = append(snap.versions, inv.versions...)
		}
	}
	return snap, nil
}

func (s *Store) writeBackup(ctx context.Context, w io.Writer, snap snapshot) error {
	zw, err := zstd.NewWriter(w, zstd.WithEncoderConcurrency(1))
	if err != nil {
		return err
	}
	tw := tar.NewWriter(zw)
	add := func(name string, data []byte) error {
		header := &tar.Header{Name: name, Size: int64(len(data)), Mode: 0o644, ModTime: snap.Time}
		if err := tw.WriteHeader(header); err != nil {
			return err
		}
		_, err := tw.Write(data)
		return err
	}
	if err := add(indexName, []byte(encode(snap.index))); err != nil {
		return err
	}
	written := map[string]bool{}
	for _, e := range snap.versions {
		if err := s.backupVersion(ctx, e.Manifest, snap.rev, written, add); err != nil {
			return err
		}
	}
	if err := tw.Close(); err != nil {
		return err
	}
	return zw.Close()
}

func folderOf(m Manifest) string { return fmt.Sprintf("%s/%d/", m.Name, m.Version) }

func (s *Store) backupVersion(
	ctx context.Context, m Manifest, rev int64, written map[string]bool, add func(string, []byte) error,
) error {
	if err := add(folderOf(m)+"manifest", []byte(encode(m))); err != nil {
		return err
	}
	tables, err := s.readTables(ctx, m, rev)
	if err != nil {
		return err
	}
	for i, name := range tableNames {
		if err := add(folderOf(m)+name, tables[i]); err != nil {
			return err
		}
	}
	for _, ref := range m.Blobs {
		if written[ref.Digest] {
			continue
		}
		written[ref.Digest] = true
		data, err := s.readBlob(ctx, ref, rev)
		if err != nil {
			return fmt.Errorf("program %q, version %d: %w", m.Name, m.Version, err)
		}
		if err := add(folderOf(m)+ref.Digest, data); err != nil {
			return err
		}
	}
	return nil
}
