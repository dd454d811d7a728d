package store

import (
	"context"
	"errors"
	"slices"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// RepairOptions configures Repair. The zero value loses no version.
type RepairOptions struct {
	// Active is the version to make active. With 0 it stays if it is still
	// known, or else is the latest.
	Active int64
	// DropDamaged drops the versions that cannot be mended.
	DropDamaged bool
	// Decode makes damaged tables again. If it is nil they are left alone.
	Decode Decoder
}

// Repair clears an unfinished restore, puts back manifests from their copies,
// makes damaged tables again, deletes unreadable agent records, and rebuilds the
// head from the versions.
// Clearing a restore only deletes, so it works when etcd is full.
//
// Each step takes a new inventory. It must see what the step before it wrote,
// and its own writes are guarded by the revisions that it read.
func (s *Store) Repair(ctx context.Context, w Write, opts RepairOptions) (Outcome, error) {
	if err := w.prepare(); err != nil {
		return Outcome{}, err
	}
	h, done, err := s.Begin(ctx, w)
	if err != nil {
		return Outcome{}, err
	} else if done != nil {
		return *done, nil
	}
	inv, err := s.inventoryUnder(ctx, h)
	if err != nil {
		return Outcome{}, err
	}
	if inv.restore != nil {
		if err := firstError(s.rollBack(ctx, w.Name, inv.restore.id), s.freeSpace(ctx)); err != nil {
			return Outcome{}, err
		}
		if len(inv.versions) == 0 && h.Damage == nil {
			return Outcome{Name: w.Name}, nil
		}
	}
	if h.Revision == 0 && len(inv.versions) == 0 {
		return Outcome{}, h.live()
	}
	var dropped []int64
	if opts.DropDamaged {
		dropped, err = s.dropDamaged(ctx, inv, opts.Active)
		if err != nil {
			return Outcome{}, err
		}
	}
	if err := firstError(s.mendManifests(ctx, w.Name), s.dropUnreadableAgents(ctx, w.Name)); err != nil {
		return Outcome{}, err
	}
	if opts.Decode != nil {
		if err := s.mendTables(ctx, w.Name, opts.Decode); err != nil {
			return Outcome{}, err
		}
	}
	out, err := s.mutate(ctx, w, func(h Head) (change, error) {
		c, err := s.rebuildHead(ctx, h, opts.Active, inv.highest())
		c.dropped = dropped
		return c, err
	})
	if errors.Is(err, ErrFull) && h.Latest == 0 {
		return Outcome{}, errorf(ErrFull, "%v. Program %[2]q has no sound head, so it cannot be pruned: "+
			"prune others, or drop it with `distattrd rm %[2]s`", err, w.Name).because(err)
	} else if err != nil {
		return Outcome{}, err
	}
	if err := s.copyManifestsOf(ctx, w.Name); err != nil {
		s.opts.Log.Warn("left the copying of manifests to the collector", "program", w.Name, "error", err)
	}
	return out, nil
}

func changedUnderRepair(name string) error {
	return errorf(ErrConflict, "program %q was written to during the repair; run it again", name)
}

// checkMayEnd refuses to leave a program without versions while agents hold it,
// since they would drop its weights.
func (s *Store) checkMayEnd(ctx context.Context, name string) error {
	live, err := s.scanAgents(ctx, s.keys.live(name), 0)
	if err != nil || len(live.agents) == 0 {
		return err
	}
	return errorf(ErrHeld, "program %[1]q would have no version left, "+
		"and its %[2]d agent(s) would drop their weights; "+
		"if only pieces are damaged, push its model and plan file again; "+
		"otherwise stop the agents, or run `distattrd rm %[1]s --force`", name, len(live.agents))
}

// dropDamaged returns the numbers of the versions that it dropped.
func (s *Store) dropDamaged(ctx context.Context, inv inventory, active int64) (numbers []int64, err error) {
	h, x := inv.head, &examiner{Store: s}
	ruined, err := x.examine(ctx, inv, &findings{})
	if err != nil {
		return nil, err
	}
	for _, e := range ruined {
		if e.Version != 0 {
			numbers = append(numbers, e.Version)
		}
	}
	if _, found := inv.find(active); active != 0 && (!found || slices.Contains(numbers, active)) {
		return nil, errorf(ErrNotFound, "program %q has no sound version %d to make active", h.Name, active)
	}
	if len(ruined) == len(inv.versions) {
		if err := s.checkMayEnd(ctx, h.Name); err != nil {
			return nil, err
		}
	}
	n, err := s.dropVersions(ctx, ruined,
		guard{span{key: s.keys.head(h.Name)}, h.read},
		guard{span{s.keys.versions(h.Name), true}, h.read})
	switch {
	case err != nil || len(ruined) == 0:
		return nil, err
	case n < len(ruined):
		return nil, changedUnderRepair(h.Name)
	}
	// In a full etcd, this may make room for the new head.
	return numbers, s.freeSpace(ctx)
}

// mendManifests puts back those that have a copy. It refuses to begin if another has none.
func (s *Store) mendManifests(ctx context.Context, name string) error {
	inv, err := s.inventoryAt(ctx, name, 0)
	if err != nil {
		return err
	}
	if slices.ContainsFunc(inv.versions, func(e entry) bool { return !e.readable() }) {
		return errorf(ErrDamaged, "%v", inv.brokenLinks().damage(name))
	}
	for _, e := range inv.versions {
		if e.fault == "" {
			continue
		}
		// A failed compare is no error here: rebuildHead finds any manifest that is still damaged.
		unchanged := []clientv3.Cmp{
			modifiedAt(s.keys.head(name), inv.head.Revision),
			modifiedAt(e.key, e.modified),
			present(s.keys.manifestCopy(name, e.Commit)),
		}
		if _, err := s.txn(ctx, unchanged, s.manifestPuts(e.Manifest)...); err != nil {
			return err
		}
	}
	return nil
}

// mendTables makes damaged tables again from their versions' plans, where those can be read.
func (s *Store) mendTables(ctx context.Context, name string, decode Decoder) error {
	inv, err := s.inventoryAt(ctx, name, 0)
	if err != nil {
		return err
	}
	x := &examiner{Store: s}
	for _, e := range inv.versions {
		if e.fault != "" {
			continue
		}
		stored, err := s.readTables(ctx, e.Manifest, 0)
		if err != nil {
			return err
		} else if len(e.Tables) > 0 && soundTables(e.Manifest, stored, nil) {
			continue
		}
		var derived [2][]byte
		blobs, err := x.readBlobs(ctx, e.Manifest)
		if err == nil {
			derived, err = decode(ctx, blobs)
		}
		if err == nil && !soundTables(e.Manifest, stored, &derived) {
			err = s.replaceTables(ctx, e, derived)
		}
		if err != nil && !errors.Is(err, ErrDamaged) {
			return err
		}
	}
	return nil
}

// replaceTables records their digests too, since another release may have spelt them otherwise.
func (s *Store) replaceTables(ctx context.Context, e entry, tables [2][]byte) error {
	var old []span
	for _, name := range tableNames {
		old = append(old, span{s.keys.tables(e.Name, e.Commit) + name + "/", true})
	}
	if ok, err := s.drop(ctx, old, []guard{{span{key: e.key}, e.modified}}); !ok {
		return firstError(err, changedUnderRepair(e.Name))
	}
	d := &draft{Manifest: e.Manifest, planFile: tables[0], table: tables[1]}
	d.Tables = []BlobRef{refOf(d.planFile), refOf(d.table)}
	return s.withStaged(ctx, d, func(st *staging) error {
		cmps := slices.Concat(st.cmps, []clientv3.Cmp{modifiedAt(e.key, e.modified)})
		if ok, err := s.txn(ctx, cmps, slices.Concat(st.ops, s.manifestPuts(d.Manifest))...); !ok {
			return firstError(err, changedUnderRepair(e.Name))
		}
		return nil
	})
}

// rebuildHead returns the head that the stored versions call for. Numbers up to
// issued are not given out again.
func (s *Store) rebuildHead(ctx context.Context, h Head, active, issued int64) (change, error) {
	inv, err := s.inventoryUnder(ctx, h)
	if err != nil {
		return change{}, err
	}
	if inv.restore != nil || slices.ContainsFunc(inv.versions, func(e entry) bool { return e.fault != "" }) {
		return change{}, changedUnderRepair(h.Name)
	}
	issued = max(issued, h.Issued, inv.highest())
	c := change{cmps: []clientv3.Cmp{span{s.keys.versions(h.Name), true}.untouchedSince(h.read)}}
	chosen, found := inv.find(active)
	switch {
	case active != 0 && !found:
		return change{}, errorf(ErrNotFound, "program %q has no version %d to make active", h.Name, active)
	case len(inv.versions) == 0:
		c.next = Head{Issued: issued, Deleted: true}
		return c, s.checkMayEnd(ctx, h.Name)
	}
	latest := inv.versions[len(inv.versions)-1]
	if !found {
		chosen, found = inv.find(h.Active)
	}
	if !found {
		chosen = latest
	}
	c.next = Head{
		Latest: latest.Version, Active: chosen.Version, First: latest.Version, Issued: issued,
		Mesh: chosen.Mesh, Summary: chosen.Summary, DeletedAt: h.DeletedAt,
	}
	if h.Latest == latest.Version {
		c.next.First = h.First
	}
	if h.Latest != 0 && h.Active == 0 && active == 0 {
		// A sound head says that no version was ever made active.
		c.next.Active = 0
	}
	c.version = latest.Version
	c.cmps = append(c.cmps, present(chosen.key), present(latest.key))
	return c, nil
}
