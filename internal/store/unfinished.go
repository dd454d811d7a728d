package store

import (
	"context"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// A restore stores a program's versions before its head. Two keys tell them
// from the versions of a program whose head was lost:
//
//	restores/NAME/began    its id. Manifests created after this key are its own.
//	restores/NAME/running  on its lease. Each of its writes requires this key.
//
// Writing the head deletes both. Undoing the restore deletes running first,
// which stops it, and began last.
type unfinished struct {
	id      string
	began   int64
	running bool
}

// unfinishedUnder returns the restore that was unfinished when h was read, or nil.
func (s *Store) unfinishedUnder(ctx context.Context, h Head) (*unfinished, error) {
	if h.Latest != 0 {
		return nil, nil
	}
	var found *unfinished
	_, err := s.scan(ctx, s.keys.restore(h.Name), h.read, func(kv *mvccpb.KeyValue) error {
		switch key := string(kv.Key); {
		case key == s.keys.restoreBegan(h.Name):
			found = &unfinished{id: string(kv.Value), began: kv.CreateRevision}
		case key == s.keys.restoreRunning(h.Name) && found != nil:
			found.running = true
		}
		return nil
	})
	return found, err
}

// restoreGuards hold until another restore begins, or the head is written.
func (s *Store) restoreGuards(h Head) []guard {
	return []guard{{span{key: s.keys.restoreBegan(h.Name)}, h.read}, {span{key: s.keys.head(h.Name)}, h.read}}
}

// rollBack stops the restore with that id and drops the versions that it stored,
// unless it has finished or another has taken over. It works when etcd is full.
func (s *Store) rollBack(ctx context.Context, name, id string) error {
	for {
		inv, err := s.inventoryAt(ctx, name, 0)
		if err != nil || inv.restore == nil || inv.restore.id != id {
			return err
		}
		guards := s.restoreGuards(inv.head)
		switch {
		case inv.restore.running:
			_, err = s.drop(ctx, []span{{key: s.keys.restoreRunning(name)}}, guards)
		case len(inv.leftovers) > 0:
			_, err = s.dropVersions(ctx, inv.leftovers, guards...)
		default:
			_, err = s.drop(ctx, []span{{key: s.keys.restoreBegan(name)}}, guards)
		}
		if err != nil {
			return err
		}
	}
}

// clearRestores undoes those that nobody is running any more.
func (s *Store) clearRestores(ctx context.Context) error {
	names, _, err := s.folders(ctx, s.keys.allRestores(), 0)
	if err != nil {
		return err
	}
	for _, name := range names {
		inv, err := s.inventoryAt(ctx, name, 0)
		switch {
		case err != nil:
		case inv.restore == nil:
			// A server of the first release has given the versions a head.
			err = s.dropUntouched(ctx, []span{{s.keys.restore(name), true}}, inv.head.read)
		case !inv.restore.running:
			err = s.rollBack(ctx, name, inv.restore.id)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// hasOwnVersions reports whether a name with no head has versions, other than
// those of an unfinished restore.
func (s *Store) hasOwnVersions(ctx context.Context, h Head) (bool, error) {
	prefix, at := s.keys.versions(h.Name), clientv3.WithRev(h.read)
	all, err := s.get(ctx, prefix, clientv3.WithPrefix(), at, clientv3.WithCountOnly())
	if err != nil || all.Count == 0 {
		return false, err
	}
	restore, err := s.unfinishedUnder(ctx, h)
	if err != nil || restore == nil {
		return true, err
	}
	older, err := s.get(ctx, prefix,
		clientv3.WithPrefix(), at, clientv3.WithKeysOnly(), clientv3.WithMaxCreateRev(restore.began))
	return err == nil && len(older.Kvs) > 0, err
}
