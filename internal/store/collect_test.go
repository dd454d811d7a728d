package store

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

func TestPruneSparesActiveAndHeld(t *testing.T) {
	t.Parallel()
	s, ctx := newStore(t), t.Context()
	for i := range 6 {
		commit(t, s, "m", []byte("graph"), fmt.Append(nil, i+1))
	}
	must(s.Activate(ctx, Write{Name: "m"}, 1))
	must(0, s.Claim(ctx, "m", Agent{ID: "a", Ranks: []int64{0}}, time.Minute))
	must(s.Report(ctx, "m", "a", []int64{3}, nil))
	w := Write{Name: "m", RequestID: "prune"}
	for range 2 {
		if out := must(s.Prune(ctx, w, 2)); out.Pruned != 2 {
			t.Errorf("pruned %d", out.Pruned)
		}
	}
	var kept []int64
	list, _, _ := s.History(ctx, must(s.Head(ctx, "m")), 0, 10)
	for _, m := range list {
		kept = append(kept, m.Version)
		wantBlobs(t, s, "m", m.Version, []byte("graph"), fmt.Append(nil, m.Version))
	}
	if !slices.Equal(kept, []int64{6, 5, 3, 1}) {
		t.Errorf("kept %v", kept)
	}
	wantErr(t, errOf(s.Manifest(ctx, "m", 2)), ErrNotFound, "no longer kept")
	if blobs, tables := count(t, s, s.keys.blobs()), count(t, s, s.keys.allTables()); blobs != 2*5 || tables != 3*4 {
		t.Errorf("%d blob keys and %d table keys remain", blobs, tables)
	}

	wantErr(t, errOf(s.Delete(ctx, Write{Name: "m"}, false)), ErrHeld, `"a"`)
	must(s.Delete(ctx, Write{Name: "m"}, true))
	must(0, s.Collect(ctx))
	if n := count(t, s, s.keys.blobs()) + count(t, s, s.keys.allTables()); n != 0 {
		t.Errorf("%d keys outlive the program", n)
	}
}

func TestPruneRacingAnActivation(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	commit(t, s, "m", []byte("1"))
	commit(t, s, "m", []byte("2"))
	var struck atomic.Bool
	pruner := peer(t, s, func(op clientv3.Op, send func() error) error {
		if touches(op, "/versions/") && !struck.Swap(true) {
			must(s.Activate(t.Context(), Write{Name: "m"}, 1))
		}
		return send()
	})
	must(pruner.Prune(t.Context(), Write{Name: "m"}, 1))
	wantBlobs(t, s, "m", 1, []byte("1"))
}

// orphan leaves a blob in the store that nothing refers to.
func orphan(t *testing.T, s *Store, blob []byte) {
	commit(t, s, "gone", blob)
	must(s.Delete(t.Context(), Write{Name: "gone"}, false))
}

// A whole collection runs before each request of a commit in turn, with and
// without the commit's pin expiring first.
func TestCollectorAtEveryStepOfACommit(t *testing.T) {
	t.Parallel()
	reused := []byte("reused")
	for _, size := range []int{10, pieceBytes + 200<<10} {
		fresh := noise(1, size)
		for _, expire := range []bool{false, true} {
			for step, reached := int64(1), true; reached; step++ {
				s := newStore(t)
				orphan(t, s, reused)
				var left atomic.Int64
				writer := peer(t, s, func(_ clientv3.Op, send func() error) error {
					if left.Add(-1) == 0 {
						if expire {
							must(s.do(t.Context(), clientv3.OpDelete(s.keys.pins(), clientv3.WithPrefix())))
						}
						must(0, s.Collect(t.Context()))
					}
					return send()
				})
				left.Store(step)
				commit(t, writer, "m", reused, fresh)
				reached = left.Swap(0) <= 0
				wantBlobs(t, s, "m", 1, reused, fresh)
				if n := count(t, s, s.keys.allTables()+"m/"); n != 3 {
					t.Fatalf("step %d: %d table keys", step, n)
				}
				writer.Close()
				s.Close()
			}
		}
	}
}

func TestCommitBetweenMarkAndSweep(t *testing.T) {
	t.Parallel()
	s, blob := newStore(t), []byte("reused")
	orphan(t, s, blob)
	var struck atomic.Bool
	collector := peer(t, s, func(op clientv3.Op, send func() error) error {
		if touches(op, "/blobs/") && !struck.Swap(true) {
			commit(t, s, "m", blob)
		}
		return send()
	})
	must(0, collector.Collect(t.Context()))
	wantBlobs(t, s, "m", 1, blob)
}

func TestCollectorDropsOldRequests(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	commit(t, s, "m")
	must(s.do(t.Context(), clientv3.OpPut(s.keys.requests()+"old", encode(Outcome{Time: now().Add(-RequestLife - time.Minute)}))))
	must(0, s.Collect(t.Context()))
	if all, old := count(t, s, s.keys.requests()), count(t, s, s.keys.requests()+"old"); all != 1 || old != 0 {
		t.Errorf("%d records remain, %d of them old", all, old)
	}
}

// fill commits until the store is full, and returns the last version stored.
func fill(t *testing.T, s *Store) (last int64) {
	for i := range 200 {
		out, err := s.Commit(t.Context(), Write{Name: "m"}, content(noise(byte(i), 512<<10)))
		if errors.Is(err, ErrFull) {
			wantErr(t, err, ErrFull, "distattrd prune")
			if i == 0 {
				t.Fatal("the store was full from the start")
			}
			if h := must(s.Head(t.Context(), "m")); h.Latest != last {
				t.Fatalf("version %d was stored but reported as refused", h.Latest)
			}
			wantBlobs(t, s, "m", last, noise(byte(i-1), 512<<10))
			return last
		}
		last = must(out, err).Version
	}
	t.Fatal("the quota was never reached")
	return 0
}

func TestFullClusterRecoversAsTheErrorSays(t *testing.T) {
	t.Parallel()
	endpoint, stop := startEtcd(t.TempDir(), 8<<20)
	t.Cleanup(stop)
	c, ctx := dial(t, endpoint), t.Context()
	s := open(t, c, Options{})
	last := fill(t, s)
	must(s.Prune(ctx, Write{Name: "m"}, 1))
	must(c.Compact(ctx, must(c.Get(ctx, "x")).Header.Revision, clientv3.WithCompactPhysical()))
	must(c.Defragment(ctx, endpoint))
	must(c.AlarmDisarm(ctx, &clientv3.AlarmMember{}))
	if v := commit(t, s, "m", noise(255, 512<<10)); v != last+1 {
		t.Errorf("version %d follows %d", v, last)
	}
}

func TestFullEmbeddedRecoversAsTheErrorSays(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	start := func(quota int64) (*Store, func()) {
		e := must(Embed(t.Context(), EmbedOptions{Dir: dir, Quota: quota}))
		s := must(Open(t.Context(), e.Client, Options{Reclaim: e.Reclaim}))
		return s, func() {
			s.Close()
			e.Close()
		}
	}
	s, stop := start(8 << 20)
	if _, err := Embed(t.Context(), EmbedOptions{Dir: dir}); err == nil {
		t.Fatal("two servers share a data folder")
	}
	fill(t, s)
	must(s.Prune(t.Context(), Write{Name: "m"}, 1))
	last := fill(t, s)
	stop()

	s, stop = start(64 << 20)
	defer stop()
	if v := commit(t, s, "m", noise(255, 512<<10)); v != last+1 {
		t.Errorf("version %d follows %d", v, last)
	}
}
