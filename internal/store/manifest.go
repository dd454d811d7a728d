package store

import (
	"context"
	"encoding/json"
	"errors"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
)

// A Manifest describes one version. It never changes.
type Manifest struct {
	Name    string    `json:"name"`
	Version int64     `json:"version"`
	Time    time.Time `json:"time"`
	Author  string    `json:"author,omitempty"`
	Message string    `json:"message,omitempty"`
	// Commit names the version's tables.
	Commit  string          `json:"commit"`
	Mesh    string          `json:"mesh,omitempty"`
	Summary json.RawMessage `json:"summary,omitempty"`
	Edits   int             `json:"edits,omitempty"`
	Blobs   []BlobRef       `json:"blobs"`
}

func decodeManifest(kv *mvccpb.KeyValue) (Manifest, error) {
	var m Manifest
	if err := json.Unmarshal(kv.Value, &m); err != nil || m.check() != nil {
		return m, errorf(ErrDamaged, "the manifest %q was changed by something other than distattrd; delete that key, or restore the program from a backup", kv.Key)
	}
	return m, nil
}

func (m Manifest) check() error {
	if err := errors.Join(CheckName(m.Name), checkWord("commit", m.Commit)); err != nil {
		return err
	}
	if m.Version < 1 || len(m.Blobs) > maxBlobs {
		return errorf(ErrInvalid, "version %d with %d blobs", m.Version, len(m.Blobs))
	}
	var total int64
	for _, b := range m.Blobs {
		if total += b.Size; !digestForm.MatchString(b.Digest) || b.Size < 0 || b.Size > MaxVersionBytes || total > MaxVersionBytes {
			return errorf(ErrInvalid, "blob %.80q of %d bytes", b.Digest, b.Size)
		}
	}
	return nil
}

// Manifest returns one version's manifest.
func (s *Store) Manifest(ctx context.Context, name string, version int64) (Manifest, error) {
	if err := CheckName(name); err != nil {
		return Manifest{}, err
	}
	if version < 1 {
		return Manifest{}, errorf(ErrInvalid, "program %q: version %d: versions count from 1", name, version)
	}
	kv, _, err := s.getKey(ctx, s.keys.version(name, version))
	if err != nil {
		return Manifest{}, err
	}
	if kv != nil {
		return decodeManifest(kv)
	}
	h, err := s.Head(ctx, name)
	if err != nil {
		return Manifest{}, err
	}
	// The version may have been committed between the two reads.
	if kv, _, err = s.getKey(ctx, s.keys.version(name, version)); err != nil {
		return Manifest{}, err
	} else if kv != nil {
		return decodeManifest(kv)
	}
	if version == h.Active || version == h.Latest {
		if now, err := s.Peek(ctx, name); err == nil && now.Revision == h.Revision {
			return Manifest{}, damagedHead(name, "its head names a version that is not in etcd")
		}
	}
	if version <= h.Latest {
		return Manifest{}, errorf(ErrNotFound, "program %q: version %d is no longer kept; `distattrd history %s` lists those that are", name, version, name)
	}
	return Manifest{}, errorf(ErrNotFound, "program %q has no version %d; the latest is %d", name, version, h.Latest)
}

// History returns up to limit manifests, newest first, of versions below
// before (0: of all), and whether there are more.
func (s *Store) History(ctx context.Context, name string, before int64, limit int) ([]Manifest, bool, error) {
	if err := CheckName(name); err != nil {
		return nil, false, err
	}
	end := clientv3.GetPrefixRangeEnd(s.keys.versions(name))
	if before > 0 {
		end = s.keys.version(name, before)
	}
	res, err := s.get(ctx, s.keys.versions(name), clientv3.WithRange(end), clientv3.WithLimit(int64(limit)),
		clientv3.WithSort(clientv3.SortByKey, clientv3.SortDescend))
	if err != nil {
		return nil, false, err
	}
	list := make([]Manifest, len(res.Kvs))
	for i, kv := range res.Kvs {
		if list[i], err = decodeManifest(kv); err != nil {
			return nil, false, err
		}
	}
	return list, res.More, nil
}

// Load returns the version's blobs in the order they were committed, each
// checked against its digest.
func (s *Store) Load(ctx context.Context, m Manifest) ([][]byte, error) {
	blobs := make([][]byte, len(m.Blobs))
	g, gctx := errgroup.WithContext(ctx)
	for i, ref := range m.Blobs {
		g.Go(func() (err error) {
			blobs[i], err = s.readBlob(gctx, ref, 0)
			return err
		})
	}
	err := g.Wait()
	if errors.Is(err, ErrDamaged) {
		// A version pruned since its manifest was read is gone, not damaged.
		if _, err := s.Manifest(ctx, m.Name, m.Version); err != nil {
			return nil, err
		}
		return nil, errorf(ErrDamaged, "program %q, version %d: %v; pushing the same model and plan file again mends it", m.Name, m.Version, err)
	}
	return blobs, err
}
