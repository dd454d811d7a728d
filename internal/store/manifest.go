package store

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
)

// A Manifest describes one version. Only its Tables ever change, in a repair.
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
	// Tables has the digests of the plan file and the table. The first release left it out.
	Tables []BlobRef `json:"tables,omitempty"`

	// Created and Seen are the revisions at which the manifest was stored and
	// read. Its number stood for its commit at all those in between.
	Created int64 `json:"-"`
	Seen    int64 `json:"-"`
}

// decodeManifest decodes a key that was read at revision seen. If it fails, the
// manifest has only the name and number that the key gives.
func (s *Store) decodeManifest(kv *mvccpb.KeyValue, seen int64) (Manifest, error) {
	m := Manifest{Created: kv.CreateRevision, Seen: seen}
	if json.Unmarshal(kv.Value, &m) == nil && m.check() == nil && s.keys.version(m.Name, m.Version) == string(kv.Key) {
		return m, nil
	}
	name, number := s.keys.splitVersion(string(kv.Key))
	return Manifest{Name: name, Version: number}, damagedVersion(name, number, faultChanged)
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
		total += b.Size
		if !digestForm.MatchString(b.Digest) || b.Size < 0 || b.Size > MaxVersionBytes || total > MaxVersionBytes {
			return errorf(ErrInvalid, "blob %.80q of %d bytes", b.Digest, b.Size)
		}
	}
	return nil
}

// Manifest returns one version's manifest. The read is linearizable.
func (s *Store) Manifest(ctx context.Context, name string, version int64) (Manifest, error) {
	if err := firstError(CheckName(name), checkNumber(name, version)); err != nil {
		return Manifest{}, err
	}
	kv, rev, err := s.getKey(ctx, s.keys.version(name, version))
	if err != nil {
		return Manifest{}, err
	}
	// A manifest that no head covers may be that of an unfinished restore.
	if kv != nil && version <= s.Sight(name).Latest {
		return s.decodeManifest(kv, rev)
	}
	h, err := s.Peek(ctx, name)
	if err != nil {
		return Manifest{}, err
	}
	if kv != nil && h.Damage != nil {
		return s.decodeManifest(kv, rev)
	}
	return s.ManifestUnder(ctx, h, version)
}

func checkNumber(name string, version int64) error {
	if version < 1 {
		return errorf(ErrInvalid, "program %q: version %d: versions count from 1", name, version)
	}
	return nil
}

// ManifestUnder returns a manifest as it was at the moment when h was read.
func (s *Store) ManifestUnder(ctx context.Context, h Head, version int64) (Manifest, error) {
	if err := firstError(checkNumber(h.Name, version), h.live()); err != nil {
		return Manifest{}, err
	}
	if version > h.Latest {
		return Manifest{}, errorf(ErrNotFound, "program %q has no version %d; the latest is %d",
			h.Name, version, h.Latest)
	}
	kv, _, err := s.getKeyAt(ctx, s.keys.version(h.Name, version), h.read)
	switch {
	case err != nil:
		return Manifest{}, err
	case kv != nil:
		return s.decodeManifest(kv, h.read)
	case version == h.Active || version == h.Latest:
		return Manifest{}, damagedVersion(h.Name, version, faultMissing)
	}
	return Manifest{}, errorf(ErrNotFound,
		"program %q: version %d is no longer kept; `distattrd history %s` lists those that are",
		h.Name, version, h.Name)
}

// A Listed is one entry of a program's history.
type Listed struct {
	Manifest
	// Damage is set if the manifest is unreadable. Manifest is then its copy, so that
	// an agent still knows the commit that it holds, or has only a name and a number.
	Damage error
}

// History returns up to limit of the versions that there were when h was read,
// newest first and below before (0: all), and whether there are more.
//
// It fails if the latest or the active version is missing or unreadable, since
// an agent would take that for the end of the program and drop its weights.
func (s *Store) History(ctx context.Context, h Head, before int64, limit int) ([]Listed, bool, error) {
	if before <= 0 || before > h.Latest {
		before = h.Latest + 1
	}
	res, err := s.get(ctx, s.keys.version(h.Name, 1),
		clientv3.WithRange(s.keys.version(h.Name, before)), clientv3.WithRev(h.read),
		clientv3.WithLimit(int64(limit)), clientv3.WithSort(clientv3.SortByKey, clientv3.SortDescend))
	if err != nil {
		return nil, false, err
	}
	var list []Listed
	for _, kv := range res.Kvs {
		if m, err := s.decodeManifest(kv, h.read); m.Version > 0 {
			list = append(list, Listed{m, err})
		}
	}
	for _, version := range h.named() {
		if slices.ContainsFunc(list, func(l Listed) bool { return l.Version == version && l.Damage == nil }) {
			continue
		}
		if _, err := s.ManifestUnder(ctx, h, version); err != nil {
			return nil, false, err
		}
	}
	return list, res.More, s.fillFromCopies(ctx, h, list)
}

func (s *Store) fillFromCopies(ctx context.Context, h Head, list []Listed) error {
	if !slices.ContainsFunc(list, func(l Listed) bool { return l.Damage != nil }) {
		return nil
	}
	inv, err := s.inventoryUnder(ctx, h)
	for i, l := range list {
		if e, found := inv.find(l.Version); found && l.Damage != nil {
			list[i].Manifest = e.Manifest
		}
	}
	return err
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
		if err := s.stillStored(ctx, m); err != nil {
			return nil, err
		}
		return nil, damagedVersion(m.Name, m.Version, err.Error())
	}
	return blobs, err
}

// stillStored fails with ErrNotFound if the version was pruned or deleted after
// m was read. Data that it then lacks has been collected, and is no damage.
func (s *Store) stillStored(ctx context.Context, m Manifest) error {
	kv, _, err := s.getKey(ctx, s.keys.version(m.Name, m.Version))
	if err == nil && (kv == nil || kv.CreateRevision != m.Created) {
		return errorf(ErrNotFound, "program %q: version %d has just been pruned or deleted", m.Name, m.Version)
	}
	return err
}
