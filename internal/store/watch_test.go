package store

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
)

func awaitLatest(t *testing.T, s *Store, name string, want int64) {
	t.Helper()
	for last := int64(0); ; {
		seen := s.Sight(name)
		if seen.Latest < last {
			t.Fatalf("went back from version %d to %d", last, seen.Latest)
		}
		last = seen.Latest
		if last == want {
			return
		}
		select {
		case <-seen.Superseded:
		case <-time.After(time.Minute):
			t.Fatalf("stuck at version %d of %d", last, want)
		}
	}
}

func TestWatchRelaysAnotherServersWrites(t *testing.T) {
	t.Parallel()
	s := newStore(t)
	writer := peer(t, s, nil)
	never := s.Sight("m")
	commit(t, writer, "other")
	for range 20 {
		commit(t, writer, "m")
	}
	<-never.Superseded
	awaitLatest(t, s, "m", 20)

	all, cursor, more := s.SightAll(0)
	if len(all) != 2 || all[1].Name != "m" {
		t.Fatalf("all heads: %+v", all)
	}
	must(writer.Delete(t.Context(), Write{Name: "other"}, false))
	<-more
	if changed, _, _ := s.SightAll(cursor); len(changed) != 1 || !changed[0].Deleted {
		t.Fatalf("after a delete: %+v", changed)
	}
}

// firstWatch replaces a client's first watch.
type firstWatch struct {
	clientv3.Watcher
	calls atomic.Int64
	with  func(ctx context.Context, real func() clientv3.WatchChan) clientv3.WatchChan
}

func (w *firstWatch) Watch(ctx context.Context, key string, opts ...clientv3.OpOption) clientv3.WatchChan {
	real := func() clientv3.WatchChan { return w.Watcher.Watch(ctx, key, opts...) }
	if w.calls.Add(1) == 1 {
		return w.with(ctx, real)
	}
	return real()
}

func TestWatchSurvivesCompaction(t *testing.T) {
	t.Parallel()
	endpoint, stop := startEtcd(t.TempDir(), 0)
	t.Cleanup(stop)
	writer, c := open(t, dial(t, endpoint), Options{}), dial(t, endpoint)
	compacted := make(chan struct{})
	w := &firstWatch{Watcher: c.Watcher, with: func(_ context.Context, real func() clientv3.WatchChan) clientv3.WatchChan {
		<-compacted
		return real()
	}}
	c.Watcher = w
	s := open(t, c, Options{})
	for range 3 {
		commit(t, writer, "m")
	}
	must(c.Compact(t.Context(), must(writer.Head(t.Context(), "m")).Revision, clientv3.WithCompactPhysical()))
	close(compacted)
	awaitLatest(t, s, "m", 3)
	commit(t, writer, "m")
	awaitLatest(t, s, "m", 4)
}

func TestSilentWatchIsReplaced(t *testing.T) {
	t.Parallel()
	writer, c := newStore(t), dial(t, sharedEndpoint)
	c.Watcher = &firstWatch{Watcher: c.Watcher, with: func(ctx context.Context, _ func() clientv3.WatchChan) clientv3.WatchChan {
		silent := make(chan clientv3.WatchResponse)
		context.AfterFunc(ctx, func() { close(silent) })
		return silent
	}}
	s := open(t, c, Options{Root: writer.opts.Root})
	commit(t, writer, "m")
	awaitLatest(t, s, "m", 1)
}

func TestReadinessFollowsEtcd(t *testing.T) {
	t.Parallel()
	endpoint, stop := startEtcd(t.TempDir(), 0)
	s := open(t, dial(t, endpoint), Options{Patience: 3 * time.Second})
	must(0, s.Ready())
	stop()
	eventually(t, "not ready", func() bool { return s.Ready() != nil })
	wantErr(t, errOf(s.Head(t.Context(), "m")), ErrUnavailable, "etcd has not answered")
}
