package store

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// A Sighting is a state of one head, shared by all who watch it. Watchers pull
// states and nothing is queued for them, so a slow one costs the others nothing.
type Sighting struct {
	Head
	// Superseded is closed once there is a newer Sighting of the name.
	Superseded chan struct{}

	order int64
	once  sync.Once
	memo  any
}

// Memo returns what the first call's build returned, so that work on a change
// is done once however many watch.
func (s *Sighting) Memo(build func() any) any {
	s.once.Do(func() { s.memo = build() })
	return s.memo
}

// hub mirrors every head, fed by the Store's one etcd watch and by its reads.
type hub struct {
	mu    sync.RWMutex
	heads map[string]*Sighting
	// order counts changes. anyChange is closed at the next one.
	order     int64
	anyChange chan struct{}
	// followed is the revision up to which the watch has delivered.
	followed int64
	// stale asks the watch to start over.
	stale chan struct{}
}

func newHub() *hub {
	return &hub{heads: map[string]*Sighting{}, anyChange: make(chan struct{}), stale: make(chan struct{}, 1)}
}

// observe records h unless something newer is known.
func (b *hub) observe(h Head) {
	b.mu.RLock()
	old := b.heads[h.Name]
	b.mu.RUnlock()
	if old != nil && old.Revision >= h.Revision {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if old := b.heads[h.Name]; old == nil || old.Revision < h.Revision {
		b.replace(h)
	}
}

func (b *hub) replace(h Head) {
	old := b.heads[h.Name]
	b.order++
	b.heads[h.Name] = &Sighting{Head: h, Superseded: make(chan struct{}), order: b.order}
	if old != nil {
		close(old.Superseded)
	}
	close(b.anyChange)
	b.anyChange = make(chan struct{})
}

// Sight returns the newest known state of a name. It is no older than any head
// that this Store has read or written. For a name never seen it returns an
// empty head, which any change supersedes.
func (s *Store) Sight(name string) *Sighting {
	s.hub.mu.RLock()
	defer s.hub.mu.RUnlock()
	if seen := s.hub.heads[name]; seen != nil {
		return seen
	}
	return &Sighting{Head: Head{Name: name}, Superseded: s.hub.anyChange}
}

// SightAll returns the heads that changed after cursor (0: all of them), oldest
// change first, the next cursor, and a channel closed at the next change.
func (s *Store) SightAll(cursor int64) (changed []*Sighting, next int64, more <-chan struct{}) {
	s.hub.mu.RLock()
	defer s.hub.mu.RUnlock()
	for _, seen := range s.hub.heads {
		if seen.order > cursor {
			changed = append(changed, seen)
		}
	}
	slices.SortFunc(changed, func(a, b *Sighting) int { return cmp.Compare(a.order, b.order) })
	return changed, s.hub.order, s.hub.anyChange
}

func vanished(name string, rev int64) Head {
	return Head{
		Name:     name,
		Revision: rev,
		Damage:   damagedHead(name, "its head was deleted from etcd by something other than distattrd"),
	}
}

// relist reads all heads into the hub and returns the revision that it read.
func (s *Store) relist(ctx context.Context) (int64, error) {
	listed := map[string]Head{}
	rev, err := s.scan(ctx, s.keys.heads(), 0, func(kv *mvccpb.KeyValue) error {
		h := s.decodeHead(kv)
		listed[h.Name] = h
		return nil
	})
	if err != nil {
		return 0, err
	}
	b := s.hub
	b.mu.Lock()
	defer b.mu.Unlock()
	// Restoring a snapshot of etcd moves its revision backwards.
	rewound := rev < b.followed
	b.followed = rev
	for name, old := range b.heads {
		if _, ok := listed[name]; !ok && old.Damage == nil && (rewound || old.Revision <= rev) {
			b.replace(vanished(name, rev))
		}
	}
	for name, h := range listed {
		if old := b.heads[name]; old == nil || old.Revision < h.Revision || rewound {
			b.replace(h)
		}
	}
	return rev, nil
}

// follow keeps the hub current from revision rev on. Whatever ends the watch,
// be it compaction or a lost leader, it lists afresh and watches again.
func (s *Store) follow(ctx context.Context, rev int64) {
	for {
		err := s.watchFrom(ctx, rev)
		if ctx.Err() != nil {
			return
		}
		s.opts.Log.Info("restarting the etcd watch", "error", err)
		for {
			if !sleep(ctx, 50*time.Millisecond) {
				return
			}
			rev, err = s.relist(ctx)
			if err == nil {
				break
			}
		}
	}
}

func (s *Store) watchFrom(ctx context.Context, rev int64) error {
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	// Watch itself blocks on a member that does not answer.
	go func() {
		select {
		case <-s.hub.stale:
			cancel()
		case <-ctx.Done():
		}
	}()
	for res := range s.etcd.Watch(ctx, s.keys.heads(), clientv3.WithPrefix(), clientv3.WithRev(rev+1)) {
		if err := res.Err(); err != nil {
			return err
		}
		for _, ev := range res.Events {
			if ev.Type == mvccpb.DELETE {
				s.hub.observe(vanished(strings.TrimPrefix(string(ev.Kv.Key), s.keys.heads()), ev.Kv.ModRevision))
			} else {
				s.hub.observe(s.decodeHead(ev.Kv))
			}
			rev = ev.Kv.ModRevision
		}
		s.hub.mu.Lock()
		s.hub.followed = rev
		s.hub.mu.Unlock()
	}
	return ctx.Err()
}

// probeLoop sets readiness, and restarts a watch that has gone quiet: one on a
// paused member stays open and delivers nothing.
func (s *Store) probeLoop(ctx context.Context) {
	var owed int64 // the newest change to a head that the last probe saw
	for sleep(ctx, time.Second) {
		s.hub.mu.RLock()
		followed := s.hub.followed
		s.hub.mu.RUnlock()
		stale := followed < owed

		probe, cancel := context.WithTimeout(ctx, 2*firstAttempt)
		res, err := s.get(probe, s.keys.heads(),
			clientv3.WithPrefix(), clientv3.WithKeysOnly(), clientv3.WithMinModRev(followed+1))
		if err == nil {
			err = s.checkFormat(probe)
			owed, stale = 0, stale || res.Header.Revision < followed
			for _, kv := range res.Kvs {
				owed = max(owed, kv.ModRevision)
			}
		}
		if err != nil && probe.Err() != nil {
			err = errorf(ErrUnavailable, "etcd has not answered for %v", 2*firstAttempt)
		}
		cancel()
		if ctx.Err() != nil {
			return
		}
		if was := s.Ready(); was == nil && err != nil {
			s.opts.Log.Error("not ready", "error", err)
		} else if was != nil && err == nil {
			s.opts.Log.Info("ready again")
		}
		s.health.Store(&err)
		if err != nil && s.opts.NotReady != nil {
			s.opts.NotReady()
		}
		if stale {
			select {
			case s.hub.stale <- struct{}{}:
			default:
			}
		}
	}
}
