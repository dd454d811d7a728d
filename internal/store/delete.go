package store

import (
	"context"
	"errors"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// Delete drops all of a program's versions, sound or damaged, and leaves a
// tombstone, so that their numbers are not used again. Without force, live
// agents prevent it.
func (s *Store) Delete(ctx context.Context, w Write, force bool) (Outcome, error) {
	if err := w.prepare(); err != nil {
		return Outcome{}, err
	}
	var found inventory
	out, err := s.mutate(ctx, w, func(h Head) (c change, err error) {
		found, err = s.inventoryUnder(ctx, h)
		if err != nil {
			return change{}, err
		}
		nothingThere := h.Latest == 0 && h.Damage == nil && found.restore == nil && len(found.versions) == 0
		conditional := w.IfVersion != nil || w.IfCommit != ""
		if nothingThere || conditional && h.Damage != nil {
			return change{}, h.live()
		}
		if err := s.Admit(ctx, w, h); err != nil {
			return change{}, err
		}
		c.next = Head{Issued: max(h.Issued, found.highest()), Deleted: true}
		for _, p := range s.belongings(w.Name) {
			c.ops = append(c.ops, clientv3.OpDelete(p.key, p.opts()...))
		}
		if force {
			return c, nil
		}
		c.cmps = []clientv3.Cmp{span{s.keys.live(w.Name), true}.untouchedSince(0)}
		return c, s.checkUnheld(ctx, w.Name)
	})
	if errors.Is(err, ErrFull) && found.head.Latest == 0 {
		return Outcome{Name: w.Name}, s.deleteHeadless(ctx, found.head)
	}
	if err != nil {
		return Outcome{}, err
	}
	if err := s.dropCopies(ctx, w.Name, out.revision); err != nil {
		s.opts.Log.Warn("left a deleted program's tables to the collector", "program", w.Name, "error", err)
	}
	return out, nil
}

// belongings returns what goes with a program's head.
func (s *Store) belongings(name string) []span {
	return []span{{s.keys.versions(name), true}, {s.keys.reports(name), true}, {s.keys.jobs(name), true}}
}

func (s *Store) checkUnheld(ctx context.Context, name string) error {
	live, err := s.scanAgents(ctx, s.keys.live(name), 0)
	switch {
	case err != nil:
		return err
	case len(live.agents) > 0:
		return errorf(ErrHeld, "program %q is held by %d agent(s), among them %q; stop them, or force the delete",
			name, len(live.agents), live.agents[0].ID)
	case len(live.unreadable) > 0:
		return errorf(ErrHeld,
			"program %q may be held by the agent whose record %.300q is unreadable; force the delete",
			name, live.unreadable[0])
	}
	return nil
}

// deleteHeadless frees the space of versions that have no sound head, which
// cannot be pruned. It leaves no tombstone, so it works when etcd is full.
func (s *Store) deleteHeadless(ctx context.Context, h Head) error {
	head := span{key: s.keys.head(h.Name)}
	victims := append(s.belongings(h.Name), span{s.keys.restore(h.Name), true})
	if !h.Deleted {
		victims = append(victims, head)
	}
	if err := s.dropCopies(ctx, h.Name, h.read); err != nil {
		return err
	}
	ok, err := s.drop(ctx, victims, []guard{{head, h.read}})
	if err != nil {
		return err
	} else if !ok {
		return errorf(ErrConflict, "program %q was written to during the delete; look at it, and try again", h.Name)
	}
	return s.freeSpace(ctx)
}

// dropCopies deletes the copies of manifests that a program had at a revision.
func (s *Store) dropCopies(ctx context.Context, name string, rev int64) error {
	var copies []span
	if err := s.scanCopies(ctx, name, 0, func(kv *mvccpb.KeyValue) error {
		if kv.ModRevision <= rev {
			copies = append(copies, span{key: string(kv.Key)})
		}
		return nil
	}); err != nil {
		return err
	}
	return s.dropUntouched(ctx, copies, rev)
}

// dropUntouched deletes the victims in batches, skipping any batch in which one
// has been written after rev, or for which one of the guards fails.
func (s *Store) dropUntouched(ctx context.Context, victims []span, rev int64, guards ...guard) error {
	for batch := range slices.Chunk(victims, txnOps) {
		all := slices.Clone(guards)
		for _, p := range batch {
			all = append(all, guard{p, rev})
		}
		if _, err := s.drop(ctx, batch, all); err != nil {
			return err
		}
	}
	return nil
}
