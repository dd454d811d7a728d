package store

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// An inventory is what etcd holds under one name at one revision, sound or not.
type inventory struct {
	head Head
	// versions is in the order of their numbers.
	versions []entry
	// oldest is the earliest revision at which a stored manifest was created.
	oldest int64
	// restore is set if a restore has begun and not finished. leftovers are the
	// versions that it has stored so far, which belong to no program yet.
	restore   *unfinished
	leftovers []entry
}

// An entry is one version in an inventory.
//
// Each manifest has a copy among its version's tables, and a prune deletes the
// two together. A copy on its own therefore proves a loss, and can mend it.
type entry struct {
	// Manifest is the copy if there is a fault. With a fault and no copy it has
	// only a name and a number, which is 0 if the key gives none.
	Manifest
	key string
	// modified is the revision of key, or 0 if that is missing.
	modified int64
	// fault says what is wrong with the manifest, if anything.
	fault string
	// copied is the revision of the copy, or 0 with none.
	copied int64
}

func (e entry) readable() bool { return e.fault == "" || e.copied != 0 }

// spans returns what to delete in order to drop the version. The copy is first,
// so that deletes which are not atomic never look like a loss.
func (s *Store) spans(e entry) []span {
	if !e.readable() {
		return []span{{key: e.key}}
	}
	return []span{{key: s.keys.manifestCopy(e.Name, e.Commit)}, {key: e.key}}
}

// dropVersions reports how many it dropped, which is fewer than all if a guard failed.
func (s *Store) dropVersions(ctx context.Context, victims []entry, guards ...guard) (dropped int, err error) {
	for batch := range slices.Chunk(victims, txnOps/2) {
		var spans []span
		for _, e := range batch {
			spans = append(spans, s.spans(e)...)
		}
		if ok, err := s.drop(ctx, spans, guards); !ok {
			return dropped, err
		}
		dropped += len(batch)
	}
	return dropped, nil
}

// highest returns the highest version number, or 0.
func (inv inventory) highest() int64 {
	if len(inv.versions) == 0 {
		return 0
	}
	return inv.versions[len(inv.versions)-1].Version
}

func (inv inventory) find(number int64) (entry, bool) {
	i, found := slices.BinarySearchFunc(inv.versions, number, func(e entry, n int64) int {
		return cmp.Compare(e.Version, n)
	})
	if !found || number == 0 {
		return entry{}, false
	}
	return inv.versions[i], true
}

// inventoryAt takes the inventory of a name at a revision, or with 0 now.
func (s *Store) inventoryAt(ctx context.Context, name string, rev int64) (inventory, error) {
	h, err := s.peekAt(ctx, name, rev)
	if err != nil {
		return inventory{}, err
	}
	return s.inventoryUnder(ctx, h)
}

// inventoryUnder takes the inventory at the moment when h was read.
func (s *Store) inventoryUnder(ctx context.Context, h Head) (inventory, error) {
	restore, err := s.unfinishedUnder(ctx, h)
	if err != nil {
		return inventory{}, err
	}
	inv := inventory{head: h, restore: restore, oldest: h.read}
	entries := map[string]entry{}
	if _, err := s.scan(ctx, s.keys.versions(h.Name), h.read, func(kv *mvccpb.KeyValue) error {
		m, err := s.decodeManifest(kv, h.read)
		e := entry{Manifest: m, key: string(kv.Key), modified: kv.ModRevision}
		if err != nil {
			e.fault = faultChanged
		}
		inv.oldest = min(inv.oldest, kv.CreateRevision)
		if restore != nil && kv.CreateRevision > restore.began {
			inv.leftovers = append(inv.leftovers, e)
		} else {
			entries[e.key] = e
		}
		return nil
	}); err != nil {
		return inventory{}, err
	}
	if err := s.matchCopies(ctx, inv, entries); err != nil {
		return inventory{}, err
	}
	inv.versions = slices.SortedFunc(maps.Values(entries), func(a, b entry) int {
		return cmp.Compare(a.Version, b.Version)
	})
	return inv, nil
}

const (
	faultChanged = "its manifest was changed by something other than distattrd"
	faultMissing = "its manifest is missing from etcd"
)

// matchCopies notes which entries have a copy, and adds the faults and the lost
// versions that the copies reveal. It reads only copies that may differ.
func (s *Store) matchCopies(ctx context.Context, inv inventory, entries map[string]entry) error {
	h := inv.head
	if h.Deleted {
		return nil
	}
	owners := map[string]entry{}
	for _, e := range slices.Concat(slices.Collect(maps.Values(entries)), inv.leftovers) {
		if e.fault == "" {
			owners[s.keys.manifestCopy(e.Name, e.Commit)] = e
		}
	}
	return s.scanCopies(ctx, h.Name, h.read, func(kv *mvccpb.KeyValue) error {
		// The older copies are those of a deleted program, which await the collector.
		if kv.ModRevision <= h.DeletedAt {
			return nil
		}
		owner, owned := owners[string(kv.Key)]
		if owned && owner.modified <= kv.ModRevision {
			if e, kept := entries[owner.key]; kept {
				e.copied = kv.ModRevision
				entries[e.key] = e
			}
			return nil
		}
		original, err := s.readCopy(ctx, string(kv.Key), h.read)
		if original == nil {
			return err
		}
		key := s.keys.version(h.Name, original.Version)
		e, found := entries[key]
		switch {
		case !found && (owned || inv.disowns(original.Version, kv.ModRevision)):
			// Nothing is lost.
		case !found:
			entries[key] = entry{Manifest: *original, key: key, fault: faultMissing, copied: kv.ModRevision}
		case e.fault == "" && sameVersion(e.Manifest, *original):
			e.copied = kv.ModRevision
			entries[key] = e
		case e.fault != "" || owned:
			entries[key] = entry{
				Manifest: *original,
				key:      key,
				modified: e.modified,
				fault:    faultChanged,
				copied:   kv.ModRevision,
			}
		}
		return nil
	})
}

// disowns reports whether a copy with no manifest is that of a deleted program
// whose name this one has.
//
// A server of the first release leaves the copies when it deletes, and drops
// DeletedAt whenever it writes a head. Such copies are numbered below the next
// run of commits, and are older than all manifests, since a delete spares none.
func (inv inventory) disowns(number, copied int64) bool {
	h := inv.head
	switch {
	case h.Latest == 0 || slices.Contains(h.named(), number):
		return false
	case number > h.Latest:
		return true
	}
	return h.DeletedAt == 0 && number < h.First && copied < inv.oldest
}

// scanCopies visits the keys, without their values, of a program's copies of manifests.
func (s *Store) scanCopies(ctx context.Context, name string, rev int64, visit func(*mvccpb.KeyValue) error) error {
	_, err := s.scan(ctx, s.keys.allTables()+name+"/", rev, func(kv *mvccpb.KeyValue) error {
		if strings.HasSuffix(string(kv.Key), "/"+copyName) {
			return visit(kv)
		}
		return nil
	}, clientv3.WithKeysOnly())
	return err
}

// readCopy returns nil if the copy is itself unreadable.
func (s *Store) readCopy(ctx context.Context, key string, rev int64) (*Manifest, error) {
	kv, _, err := s.getKeyAt(ctx, key, rev)
	var m Manifest
	if kv == nil || json.Unmarshal(kv.Value, &m) != nil ||
		m.check() != nil || s.keys.manifestCopy(m.Name, m.Commit) != key {
		return nil, err
	}
	return &m, nil
}

// sameVersion ignores the tables' digests, which a restore by the first release drops.
func sameVersion(a, b Manifest) bool {
	a.Tables, b.Tables = nil, nil
	return encode(a) == encode(b)
}

// manifestPuts writes a manifest and its copy.
func (s *Store) manifestPuts(m Manifest) []clientv3.Op {
	text := encode(m)
	return []clientv3.Op{
		clientv3.OpPut(s.keys.version(m.Name, m.Version), text),
		clientv3.OpPut(s.keys.manifestCopy(m.Name, m.Commit), text),
	}
}

// CopyManifests gives a copy to each manifest that the first release wrote, so
// that its loss can be told from a prune. The collector's loop calls it.
func (s *Store) CopyManifests(ctx context.Context) error {
	names, _, err := s.names(ctx)
	if err != nil {
		return err
	}
	for _, name := range names {
		if err := s.copyManifestsOf(ctx, name); err != nil {
			return err
		}
	}
	return nil
}

// copyManifestsOf writes the missing copies of one program's manifests. It also rewrites, once,
// each copy that is older than the present run of commits. If that manifest is later lost, disowns
// then does not mistake the copy for a deleted program's.
func (s *Store) copyManifestsOf(ctx context.Context, name string) error {
	inv, err := s.inventoryAt(ctx, name, 0)
	if err != nil {
		return err
	}
	for _, e := range inv.versions {
		due := e.copied == 0 || e.Version < inv.head.First && e.copied <= e.Created
		if !due || e.fault != "" || e.Version > inv.head.Latest {
			continue
		}
		put := clientv3.OpPut(s.keys.manifestCopy(name, e.Commit), encode(e.Manifest))
		if _, err := s.txn(ctx, []clientv3.Cmp{modifiedAt(e.key, e.modified)}, put); err != nil {
			return err
		}
	}
	return nil
}

// names returns, in order, every name that has a head, versions, tables or an
// unfinished restore, and the revision at which that was so.
func (s *Store) names(ctx context.Context) (names []string, rev int64, err error) {
	for _, prefix := range []string{s.keys.heads(), s.keys.allVersions(), s.keys.allTables(), s.keys.allRestores()} {
		var found []string
		found, rev, err = s.folders(ctx, prefix, rev)
		if err != nil {
			return nil, 0, err
		}
		names = append(names, found...)
	}
	slices.Sort(names)
	return slices.Compact(names), rev, nil
}

// folders returns the names that come next after prefix in some key, leaving
// out any that no program can have. It skips over a folder with many keys.
func (s *Store) folders(ctx context.Context, prefix string, rev int64) ([]string, int64, error) {
	var names []string
	for from := prefix; ; {
		res, err := s.get(ctx, from, clientv3.WithRange(clientv3.GetPrefixRangeEnd(prefix)),
			clientv3.WithRev(rev), clientv3.WithLimit(512), clientv3.WithKeysOnly())
		if err != nil {
			return nil, 0, err
		}
		rev = cmp.Or(rev, res.Header.Revision)
		for _, kv := range res.Kvs {
			name, _, isFolder := strings.Cut(strings.TrimPrefix(string(kv.Key), prefix), "/")
			names = append(names, name)
			from = string(kv.Key) + "\x00"
			if isFolder {
				from = clientv3.GetPrefixRangeEnd(prefix + name + "/")
			}
		}
		if !res.More || len(res.Kvs) == 0 {
			slices.Sort(names)
			invalid := func(name string) bool { return errors.Is(CheckName(name), ErrInvalid) }
			return slices.DeleteFunc(slices.Compact(names), invalid), rev, nil
		}
	}
}
