package store

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/distattr/distattrd/internal/budget"
)

// Restore stores a backup's programs, or only those named, under their names and
// version numbers. It first checks that no name is in use by another program, or
// by a later state of the same one.
//
// Each program appears whole or not at all. If the restore stops, the programs
// before that one stay, and running it again finishes it. It passes over a name
// whose damage is in the way, and then ends with an error that gives the name.
func (s *Store) Restore(ctx context.Context, r io.Reader, only ...string) (Totals, error) {
	run := &restorer{Store: s, targets: map[string]*target{}, spare: map[string][]byte{}}
	err := run.storeAll(ctx, r, only)
	run.abort(ctx)
	if run.rolledBack {
		if err := s.freeSpace(context.WithoutCancel(ctx)); err != nil {
			s.opts.Log.Warn("left the data of a failed restore to the collector", "error", err)
		}
	}
	switch {
	case err != nil && run.done.Programs > 0:
		return run.done, fmt.Errorf("the restore stopped after %d program(s), which are whole: %w",
			run.done.Programs, err)
	case err != nil:
		return run.done, err
	case len(run.passedOver) > 0:
		var reasons []string
		for _, reason := range run.passedOver[:min(len(run.passedOver), maxProblems)] {
			reasons = append(reasons, reason.Message)
		}
		return run.done, errorf(run.passedOver[0].Kind, "restored %d program(s), but not %d:\n%s",
			run.done.Programs, len(run.passedOver), strings.Join(reasons, "\n"))
	}
	return run.done, nil
}

// A restorer is one run of Restore.
type restorer struct {
	*Store
	work *budget.Meter
	// targets has the programs that are still to be stored.
	targets    map[string]*target
	done       Totals
	passedOver []*Error
	// open is the target that has begun and has no head yet, or nil.
	open       *target
	rolledBack bool
	// spare has the blobs of the programs that are not stored. A backup holds each
	// blob once, so later ones may need them.
	spare      map[string][]byte
	spareBytes int
}

// A target is one program of a backup, and the head that its name had at the start.
type target struct {
	indexed
	found Head
	id    string
	// cmps hold for as long as the restore may write to the name.
	cmps    []clientv3.Cmp
	release func()
}

// mends reports whether the program is there already, so that its versions are
// only written again.
func (t *target) mends() bool { return t.found.Latest != 0 }

// storeAll may leave a target open.
func (r *restorer) storeAll(ctx context.Context, backup io.Reader, only []string) (err error) {
	r.work = budget.Open(ctx)
	defer r.work.Close(&err)
	b, err := openBackup(r.work, backup)
	if err != nil {
		return err
	}
	defer b.zstd.Close()
	if err := r.choose(ctx, b.index, only); err != nil {
		return err
	}
	return b.each(
		func(d *draft) error { return r.version(ctx, d) },
		func(h Head) error { return r.head(ctx, h) })
}

// choose fills in targets, or refuses the whole restore.
func (r *restorer) choose(ctx context.Context, backup index, only []string) error {
	for _, name := range only {
		if slices.Contains(backup.LeftOut, name) {
			return errorf(ErrNotFound,
				"program %.140q was damaged when this backup was made, and is not in it; use an earlier one", name)
		}
		named := func(p indexed) bool { return p.Head.Name == name && p.Versions > 0 }
		if !slices.ContainsFunc(backup.Programs, named) {
			return errorf(ErrNotFound, "the backup has no program %.140q", name)
		}
	}
	for _, p := range backup.Programs {
		name := p.Head.Name
		if len(only) > 0 && !slices.Contains(only, name) {
			continue
		}
		inv, err := r.inventoryAt(ctx, name, 0)
		if err != nil {
			return err
		}
		h := inv.head
		latest, found := inv.find(h.Latest)
		headChanged := h.Revision != 0 && h.Damage != nil
		latestLost := h.Latest != 0 && (!found || !latest.readable())
		headlessAndNewer := h.Latest == 0 && inv.highest() > p.Head.Latest
		switch {
		case p.Versions == 0 && (h.Latest != 0 || h.Damage != nil || len(inv.versions) > 0):
			continue
		case headChanged || latestLost || headlessAndNewer:
			r.passedOver = append(r.passedOver, errorf(ErrDamaged, "%v", inv.brokenLinks().damage(name)))
			continue
		case h.Latest != 0 && latest.Commit != p.Commit:
			return errorf(ErrExists, "program %q exists and differs from the backup's; "+
				"delete it first, restore others with --only, or restore into an empty store", name)
		}
		r.targets[name] = &target{
			indexed: p,
			found:   h,
			id:      NewID(),
			cmps:    []clientv3.Cmp{modifiedAt(r.keys.head(name), h.Revision)},
		}
	}
	return nil
}

func (r *restorer) version(ctx context.Context, d *draft) error {
	if t := r.targets[d.Name]; t != nil {
		err := r.storeVersion(ctx, t, d)
		if err == nil {
			return nil
		}
		if err := r.passOver(ctx, t, err); err != nil {
			return err
		}
	}
	for digest, data := range d.data {
		if r.spare[digest] == nil && r.spareBytes+len(data) <= MaxVersionBytes {
			r.work.Hold(budget.Request, len(data))
			r.spare[digest] = data
			r.spareBytes += len(data)
		}
	}
	return nil
}

func (r *restorer) head(ctx context.Context, h Head) error {
	t := r.targets[h.Name]
	switch {
	case t == nil:
		return nil
	case t.Versions == 0:
		return r.storeTombstone(ctx, t)
	case !t.mends():
		if err := r.publish(ctx, t); err != nil {
			return r.passOver(ctx, t, err)
		}
	}
	r.done.Programs++
	r.done.Versions += t.Versions
	return nil
}

// passOver gives up one program if the failure concerns that one alone.
// Otherwise it returns the failure.
func (r *restorer) passOver(ctx context.Context, t *target, failure error) error {
	e, ours := errors.AsType[*Error](failure)
	if !ours || !errors.Is(e, ErrExists) && !errors.Is(e, ErrDamaged) {
		return failure
	}
	r.abort(ctx)
	delete(r.targets, t.Head.Name)
	r.passedOver = append(r.passedOver, e)
	return nil
}

// abort undoes the open target, even if the caller has hung up.
func (r *restorer) abort(ctx context.Context) {
	t := r.open
	if t == nil {
		return
	}
	r.open, r.rolledBack = nil, true
	t.release()
	if err := r.rollBack(context.WithoutCancel(ctx), t.Head.Name, t.id); err != nil {
		r.opts.Log.Warn("left a failed restore to the collector", "program", t.Head.Name, "error", err)
	}
}

// begin marks the name as being restored, and drops what an earlier restore left.
func (r *restorer) begin(ctx context.Context, t *target) error {
	lease, release, err := r.holdLease(ctx)
	if err != nil {
		return err
	}
	r.open, t.release = t, release
	name := t.Head.Name
	running := r.keys.restoreRunning(name)
	_, err = r.txn(ctx, t.cmps,
		clientv3.OpPut(r.keys.restoreBegan(name), t.id),
		clientv3.OpPut(running, "", clientv3.WithLease(lease)))
	if err != nil && !errors.Is(err, rpctypes.ErrLeaseNotFound) {
		return err
	}
	t.cmps = append(t.cmps, clientv3.Compare(clientv3.LeaseValue(running), "=", lease))
	inv, err := r.inventoryAt(ctx, name, 0)
	if err != nil {
		return err
	}
	if err := t.checkMayWrite(inv.head, inv.restore); err != nil {
		return err
	}
	_, err = r.dropVersions(ctx, inv.leftovers, r.restoreGuards(inv.head)...)
	return err
}

// checkMayWrite says why the target's compares fail, if they do.
func (t *target) checkMayWrite(h Head, restore *unfinished) error {
	switch {
	case h.Revision != t.found.Revision:
		return errorf(ErrExists, "program %q was written to during the restore", h.Name)
	case t.mends():
		return nil
	case restore == nil || restore.id != t.id || !restore.running:
		return errorf(ErrUnavailable,
			"program %q: the restore was called off by a repair, by another restore or by an outage; run it again",
			h.Name)
	}
	return nil
}

func (r *restorer) whyRefused(ctx context.Context, t *target) error {
	h, err := r.Peek(ctx, t.Head.Name)
	if err != nil {
		return err
	}
	restore, err := r.unfinishedUnder(ctx, h)
	return firstError(err, t.checkMayWrite(h, restore))
}

func holdsOtherVersions(name string) error {
	return errorf(ErrExists,
		"program %q has versions that are not the backup's; drop them with `distattrd rm %s`, and restore again",
		name, name)
}

func (r *restorer) storeVersion(ctx context.Context, t *target, d *draft) error {
	if !t.mends() && r.open == nil {
		if err := r.begin(ctx, t); err != nil {
			return err
		}
	}
	for _, ref := range d.Blobs {
		if data, found := r.spare[ref.Digest]; found && int64(len(data)) == ref.Size {
			d.data[ref.Digest] = data
		}
	}
	key := r.keys.version(d.Name, d.Version)
	return r.withStaged(ctx, d, func(st *staging) error {
		old, _, err := r.getKey(ctx, key)
		if err != nil {
			return err
		}
		var rev int64
		if old != nil {
			if m, err := r.decodeManifest(old, 0); err == nil && m.Commit != d.Commit {
				return firstError(r.whyRefused(ctx, t), holdsOtherVersions(d.Name))
			}
			rev = old.ModRevision
		}
		// A version that is there already is written again, which mends it.
		cmps := slices.Concat(st.cmps, t.cmps, []clientv3.Cmp{modifiedAt(key, rev)})
		ok, err := r.txn(ctx, cmps, slices.Concat(st.ops, r.manifestPuts(d.Manifest))...)
		if ok || err != nil {
			return err
		}
		return firstError(r.whyRefused(ctx, t), errRestage)
	})
}

// publish writes the head, once the name has the backup's versions and no others.
func (r *restorer) publish(ctx context.Context, t *target) error {
	h := t.Head
	h.Issued, h.DeletedAt = max(h.Issued, t.found.Issued), t.found.Revision
	stored, err := r.get(ctx, r.keys.versions(h.Name), clientv3.WithPrefix(), clientv3.WithCountOnly())
	if err != nil {
		return err
	}
	if stored.Count != int64(t.Versions) {
		return firstError(r.whyRefused(ctx, t), holdsOtherVersions(h.Name))
	}
	w := Write{Name: h.Name, RequestID: t.id}
	ok, err := r.txn(ctx, t.cmps,
		clientv3.OpPut(r.keys.head(h.Name), h.encode()),
		clientv3.OpDelete(r.keys.restore(h.Name), clientv3.WithPrefix()),
		clientv3.OpPut(r.keys.requests()+w.RequestID, encode(Outcome{Name: h.Name, Time: now()})))
	if !ok {
		// The write may have been applied although its answer was lost or was "no space". Its
		// request record shows whether it was.
		done, readErr := r.recorded(ctx, w)
		if done == nil {
			return firstError(firstError(readErr, err), firstError(r.whyRefused(ctx, t), holdsOtherVersions(h.Name)))
		}
	}
	t.release()
	r.open = nil
	return nil
}

// storeTombstone keeps a deleted program's numbers from being used again.
func (r *restorer) storeTombstone(ctx context.Context, t *target) error {
	if t.found.Issued >= t.Head.Issued {
		return nil
	}
	_, err := r.txn(ctx, t.cmps, clientv3.OpPut(r.keys.head(t.Head.Name), t.Head.encode()))
	return err
}
