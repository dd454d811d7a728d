package store

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"time"

	"github.com/klauspost/compress/zstd"
	"go.etcd.io/etcd/api/v3/mvccpb"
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

// Backup writes every version of every program, as of one moment, to w. It
// fails rather than leave out something damaged.
func (s *Store) Backup(ctx context.Context, w io.Writer) (Totals, error) {
	x := index{Format: Format, Time: now()}
	at := map[string]int{}
	rev, err := s.scan(ctx, s.keys.heads(), 0, func(kv *mvccpb.KeyValue) error {
		h := s.decodeHead(kv)
		at[h.Name] = len(x.Programs)
		x.Programs = append(x.Programs, indexed{Head: h})
		return h.Damage
	})
	if err != nil {
		return Totals{}, err
	}
	manifests := make([][]Manifest, len(x.Programs))
	if _, err := s.scan(ctx, s.keys.allVersions(), rev, func(kv *mvccpb.KeyValue) error {
		m, err := s.decodeManifest(kv, 0)
		if err != nil {
			return err
		}
		i, ok := at[m.Name]
		if !ok || m.Version > x.Programs[i].Head.Latest {
			return damagedHead(m.Name, "etcd holds versions that its head does not know")
		}
		manifests[i] = append(manifests[i], m)
		x.Programs[i].Versions++
		x.Programs[i].Commit = m.Commit
		return nil
	}); err != nil {
		return Totals{}, err
	}

	zw, err := zstd.NewWriter(w, zstd.WithEncoderConcurrency(1))
	if err != nil {
		return Totals{}, err
	}
	tw := tar.NewWriter(zw)
	add := func(name string, data []byte) error {
		if err := tw.WriteHeader(&tar.Header{Name: name, Size: int64(len(data)), Mode: 0o644, ModTime: x.Time}); err != nil {
			return err
		}
		_, err := tw.Write(data)
		return err
	}
	if err := add(indexName, []byte(encode(x))); err != nil {
		return Totals{}, err
	}
	written := map[string]bool{}
	for _, versions := range manifests {
		for _, m := range versions {
			if err := s.backupVersion(ctx, m, rev, written, add); err != nil {
				return Totals{}, err
			}
		}
	}
	if err := tw.Close(); err != nil {
		return Totals{}, err
	}
	return x.totals(), zw.Close()
}

func folderOf(m Manifest) string { return fmt.Sprintf("%s/%d/", m.Name, m.Version) }

func (s *Store) backupVersion(ctx context.Context, m Manifest, rev int64, written map[string]bool, add func(string, []byte) error) error {
	if err := add(folderOf(m)+"manifest", []byte(encode(m))); err != nil {
		return err
	}
	for _, table := range []string{"plan", "tensors"} {
		var text []byte
		if _, err := s.scan(ctx, s.keys.tables(m.Name, m.Commit)+table+"/", rev, func(kv *mvccpb.KeyValue) error {
			text = append(text, kv.Value...)
			return nil
		}); err != nil {
			return err
		}
		if err := add(folderOf(m)+table, text); err != nil {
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
