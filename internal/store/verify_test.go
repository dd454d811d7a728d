package store

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestCopiesExposeALossAmongOldVersions(t *testing.T) {
	t.Parallel()
	s, ctx := newStore(t), t.Context()
	for i := range 4 {
		commit(t, s, "m", fmt.Append(nil, i+1))
	}
	// This is how the first release stored versions, and how it pruned one.
	must(0, s.dropCopies(ctx, "m", must(s.Head(ctx, "m")).Revision))
	must(s.do(ctx, clientv3.OpDelete(s.keys.version("m", 1))))
	wantSound(t, s, Totals{1, 3})

	must(0, s.CopyManifests(ctx))
	must(s.do(ctx, clientv3.OpDelete(s.keys.version("m", 3))))
	must(0, s.Collect(ctx))
	if _, damaged, err := s.Verify(ctx, "m", nil); len(damaged) != 1 || fmt.Sprint(damaged[0].Problems) != "[version 3: "+faultMissing+"]" {
		t.Fatalf("verify finds %v (%v)", damaged, err)
	}
	must(s.Repair(ctx, Write{Name: "m"}, RepairOptions{}))
	wantBlobs(t, s, "m", 3, []byte("3"))
}

func TestCopiesOfADeletedProgramAreNoLoss(t *testing.T) {
	t.Parallel()
	s, ctx := newStore(t), t.Context()
	commit(t, s, "m", []byte("1"))
	m := must(s.Manifest(ctx, "m", 1))
	must(peer(t, s, func(op clientv3.Op, send func() error) error {
		if touches(op, "/"+copyName) {
			return rpctypes.ErrPermissionDenied
		}
		return send()
	}).Delete(ctx, Write{Name: "m"}, false))
	if count(t, s, s.keys.manifestCopy("m", m.Commit)) != 1 {
		t.Fatal("the copy did not outlive the delete")
	}
	commit(t, s, "m", []byte("2"))
	wantSound(t, s, Totals{1, 1})
}

func TestADeleteByTheFirstReleaseIsNoLoss(t *testing.T) {
	t.Parallel()
	s, _ := smallBackup(t)
	ctx := t.Context()
	// That release leaves the copies, and writes heads without DeletedAt.
	must(s.do(ctx, clientv3.OpDelete(s.keys.versions("m"), clientv3.WithPrefix())))
	must(s.do(ctx, clientv3.OpPut(s.keys.head("m"), Head{Name: "m", Issued: 2, Deleted: true}.encode())))
	commit(t, s, "m", []byte("3"))
	h := must(s.Head(ctx, "m"))
	h.DeletedAt = 0
	must(s.do(ctx, clientv3.OpPut(s.keys.head("m"), h.encode())))

	wantSound(t, s, Totals{1, 1})
	must(s.Repair(ctx, Write{Name: "m"}, RepairOptions{}))
	wantErr(t, errOf(s.Manifest(ctx, "m", 1)), ErrNotFound, "no longer kept")
	must(0, s.Collect(ctx))
	if n := count(t, s, s.keys.allTables()); n != 3 {
		t.Errorf("%d keys of tables are left, want those of one version", n)
	}
}

// A rebuilt head starts a new run of commits, as one after a delete does.
func TestALossShowsAfterARepair(t *testing.T) {
	t.Parallel()
	s, _ := smallBackup(t)
	for _, key := range []string{s.keys.head("m"), s.keys.version("m", 1), s.keys.version("m", 1)} {
		must(s.do(t.Context(), clientv3.OpDelete(key)))
		must(s.Repair(t.Context(), Write{Name: "m"}, RepairOptions{}))
		wantSound(t, s, Totals{1, 2})
	}
}

func TestRepairEndsNoProgramThatAgentsHold(t *testing.T) {
	t.Parallel()
	ctx, w, drop := t.Context(), Write{Name: "m"}, RepairOptions{DropDamaged: true}
	s, _ := smallBackup(t)
	must(0, s.Claim(ctx, "m", Agent{ID: "a", Ranks: []int64{0}}, time.Hour))
	must(s.do(ctx, clientv3.OpDelete(s.keys.blobs(), clientv3.WithPrefix())))
	wantErr(t, errOf(s.Repair(ctx, w, drop)), ErrHeld, "would drop their weights")
	commit(t, s, "m", []byte("2"))
	wantBlobs(t, s, "m", 2, []byte("2"))

	must(s.do(ctx, clientv3.OpDelete(s.keys.allVersions(), clientv3.WithPrefix())))
	must(s.do(ctx, clientv3.OpDelete(s.keys.allTables(), clientv3.WithPrefix())))
	wantErr(t, errOf(s.Repair(ctx, w, RepairOptions{})), ErrHeld, "would drop their weights")
	must(0, s.Release(ctx, "m", "a"))
	must(s.Repair(ctx, w, drop))
	wantErr(t, errOf(s.Head(ctx, "m")), ErrNotFound, "deleted")
}

func TestListingsPage(t *testing.T) {
	t.Parallel()
	s, ctx := newStore(t), t.Context()
	// As folders, "a-b" sorts before "a".
	for _, name := range []string{"a", "a-b", "deleted", "headless", "z"} {
		commit(t, s, name)
	}
	must(s.Delete(ctx, Write{Name: "deleted"}, false))
	must(s.do(ctx, clientv3.OpDelete(s.keys.head("headless"))))
	headsOnly := peer(t, s, func(op clientv3.Op, send func() error) error {
		if key := string(op.KeyBytes()); key != s.keys.format() && !strings.HasPrefix(key, s.keys.heads()) {
			t.Errorf("a plain listing reads %s", key)
		}
		return send()
	})
	for want, list := range map[string]func(context.Context, string, int) ([]Head, bool, error){
		"a a-b z":          headsOnly.List,
		"a a-b headless z": s.ListChecked,
	} {
		var names []string
		for after, more := "", true; more; after = names[len(names)-1] {
			heads, next, err := list(ctx, after, 1)
			if err != nil || len(heads) != 1 {
				t.Fatalf("after %q: %v, %v", after, heads, err)
			}
			names, more = append(names, heads[0].Name), next
		}
		if got := strings.Join(names, " "); got != want {
			t.Errorf("listed %s, want %s", got, want)
		}
	}
}

// A write comes before each request of a Verify in turn.
func TestVerifyTakesNoWriteForDamage(t *testing.T) {
	t.Parallel()
	ctx, w := t.Context(), Write{Name: "m"}
	for _, write := range []func(*Store){
		func(s *Store) { must(s.Prune(ctx, w, 1)) },
		func(s *Store) {
			must(s.Delete(ctx, w, false))
			must(0, s.Collect(ctx))
		},
	} {
		for step, reached := int64(1), true; reached; step++ {
			s, _ := smallBackup(t)
			var left atomic.Int64
			verifier := peer(t, s, func(_ clientv3.Op, send func() error) error {
				if left.Add(-1) == 0 {
					write(s)
				}
				return send()
			})
			left.Store(step)
			_, damaged, err := verifier.Verify(ctx, "", nil)
			reached = left.Swap(0) <= 0
			if err != nil || len(damaged) > 0 {
				t.Fatalf("step %d: %v, %v", step, damaged, err)
			}
			verifier.Close()
			s.Close()
		}
	}
}
