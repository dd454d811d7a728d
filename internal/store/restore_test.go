package store

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// smallBackup has two versions of "m".
func smallBackup(t *testing.T) (*Store, []byte) {
	s := newStore(t)
	commit(t, s, "m", []byte("1"))
	commit(t, s, "m", []byte("2"))
	var file bytes.Buffer
	must(s.Backup(t.Context(), &file))
	return s, file.Bytes()
}

func wantSound(t *testing.T, s *Store, want Totals) {
	t.Helper()
	if got, damaged, err := s.Verify(t.Context(), "", nil); err != nil || len(damaged) > 0 || got != want {
		t.Fatalf("verified %+v, want %+v; damaged %v; error %v", got, want, damaged, err)
	}
}

// Something goes wrong at each request of a restore in turn.
func TestRestoreIsWholeOrAbsent(t *testing.T) {
	t.Parallel()
	source, file := smallBackup(t)
	whole, empty := dump(t, source), dump(t, newStore(t))
	for name, strike := range map[string]func(s *Store, hangUp func(), send func() error) error{
		"refused as full": func(*Store, func(), func() error) error { return rpctypes.ErrNoSpace },
		"applied but called full": func(_ *Store, _ func(), send func() error) error {
			return firstError(send(), rpctypes.ErrNoSpace)
		},
		"applied but timed out": func(_ *Store, _ func(), send func() error) error { return firstError(send(), rpctypes.ErrTimeout) },
		"the caller hangs up": func(_ *Store, hangUp func(), send func() error) error {
			defer hangUp()
			return send()
		},
		"a repair comes first": func(s *Store, _ func(), send func() error) error {
			if _, err := s.Repair(t.Context(), Write{Name: "m"}, RepairOptions{}); err != nil && !errors.Is(err, ErrNotFound) {
				t.Error(err)
			}
			return send()
		},
		"a collection comes first": func(s *Store, _ func(), send func() error) error {
			return firstError(s.Collect(t.Context()), send())
		},
		"another restore comes first": func(s *Store, _ func(), send func() error) error {
			must(s.Restore(t.Context(), bytes.NewReader(file)))
			return send()
		},
	} {
		t.Run(name, func(t *testing.T) {
			for step, reached := int64(1), true; reached; step++ {
				s := newStore(t)
				ctx, hangUp := context.WithCancel(t.Context())
				var left atomic.Int64
				restorer := peer(t, s, func(_ clientv3.Op, send func() error) error {
					if left.Add(-1) == 0 {
						return strike(s, hangUp, send)
					}
					return send()
				})
				left.Store(step)
				_, err := restorer.Restore(ctx, bytes.NewReader(file))
				reached = left.Swap(0) <= 0
				if count(t, s, s.keys.allRestores()) > 0 {
					t.Fatalf("step %d: the restore is left unfinished, after %v", step, err)
				}
				if got := dump(t, s); !cmp.Equal(whole, got) && (err == nil || !cmp.Equal(empty, got)) {
					t.Fatalf("step %d: %v, and the store has %v", step, err, got)
				}
				hangUp()
				restorer.Close()
				s.Close()
			}
		})
	}
}

// crashRestore stores one version, and then loses etcd for good.
func crashRestore(t *testing.T, s *Store, file []byte) {
	var manifests atomic.Int64
	dying := peer(t, s, func(op clientv3.Op, send func() error) error {
		if manifests.Load() > 0 {
			return rpctypes.ErrPermissionDenied
		}
		if touches(op, "/versions/") {
			manifests.Add(1)
		}
		return send()
	})
	wantErr(t, errOf(dying.Restore(t.Context(), bytes.NewReader(file))), ErrUnavailable, "permission denied")
	dying.Close()
}

// refuseWhenFull has etcd 3.4's manners once its alarm is raised.
func refuseWhenFull(op clientv3.Op, send func() error) error {
	if op.IsTxn() || op.IsPut() {
		return rpctypes.ErrNoSpace
	}
	return send()
}

func TestWhatACrashedRestoreLeaves(t *testing.T) {
	t.Parallel()
	ctx, w := t.Context(), Write{Name: "m"}
	_, file := smallBackup(t)
	for name, clear := range map[string]func(*Store) error{
		"repair":  func(s *Store) error { return errOf(s.Repair(ctx, w, RepairOptions{})) },
		"delete":  func(s *Store) error { return errOf(s.Delete(ctx, w, false)) },
		"collect": func(s *Store) error { return s.Collect(ctx) },
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t)
			crashRestore(t, s, file)
			wantErr(t, errOf(s.Head(ctx, "m")), ErrNotFound, "no program")
			wantErr(t, errOf(s.Manifest(ctx, "m", 1)), ErrNotFound, "no program")
			wantErr(t, errOf(s.Commit(ctx, w, content())), ErrHeld, "distattrd repair m")
			must(s.Backup(ctx, &bytes.Buffer{}))
			if _, damaged, _ := s.Verify(ctx, "", nil); len(damaged) != 1 || damaged[0].Remedy != "run `distattrd repair m`" {
				t.Errorf("verify finds %v", damaged)
			}
			must(0, clear(peer(t, s, refuseWhenFull)))
			if n := count(t, s, s.opts.Root); n != 1 {
				t.Errorf("%d keys are left, want the format alone", n)
			}
		})
	}

	// Another backup's restore does not inherit the versions.
	s := newStore(t)
	crashRestore(t, s, file)
	source, other := smallBackup(t)
	must(s.Restore(ctx, bytes.NewReader(other)))
	if diff := cmp.Diff(dump(t, source), dump(t, s)); diff != "" {
		t.Error(diff)
	}
}

func TestUndoingARestoreSparesVersionsThatWereThere(t *testing.T) {
	t.Parallel()
	s, file := smallBackup(t)
	must(s.do(t.Context(), clientv3.OpDelete(s.keys.head("m"))))
	crashRestore(t, s, file)
	must(0, s.Collect(t.Context()))
	wantErr(t, errOf(s.Head(t.Context(), "m")), ErrDamaged, "no head")
	must(s.Repair(t.Context(), Write{Name: "m"}, RepairOptions{}))
	wantSound(t, s, Totals{1, 2})
}

// The first release left such versions when a restore met the quota.
func TestHeadlessVersionsCanBeDeletedFromAFullStore(t *testing.T) {
	t.Parallel()
	s, _ := smallBackup(t)
	must(s.do(t.Context(), clientv3.OpDelete(s.keys.head("m"))))
	full := peer(t, s, refuseWhenFull)
	wantErr(t, errOf(full.Repair(t.Context(), Write{Name: "m"}, RepairOptions{})), ErrFull, "`distattrd rm m`")
	must(full.Delete(t.Context(), Write{Name: "m"}, false))
	if n := count(t, s, s.keys.blobs()); n != 0 {
		t.Errorf("%d keys of blobs are left", n)
	}
	wantSound(t, s, Totals{})
}
