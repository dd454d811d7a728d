package store

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// Prune drops all but the newest keep versions, sparing the active one and any
// that a live agent holds, and collects what they alone used. It works when
// etcd is full.
func (s *Store) Prune(ctx context.Context, w Write, keep int) (Outcome, error) {
	if err := w.prepare(); err != nil {
		return Outcome{}, err
	}
	if keep < 1 {
		return Outcome{}, errorf(ErrInvalid, "program %q: cannot keep %d versions; keep at least 1, or delete the program", w.Name, keep)
	}
	out := Outcome{Name: w.Name, Fingerprint: w.Fingerprint, Time: now()}
	for {
		h, done, err := s.Begin(ctx, w)
		if done != nil {
			return *done, nil
		}
		if err := firstError(err, h.live()); err != nil {
			return out, err
		}
		victims, rev, err := s.prunable(ctx, h, keep)
		if err != nil {
			return out, err
		}
		out.Active = h.Active
		// If the head moved after it was read, its guard fails the first batch.
		head, agents := span{key: s.keys.head(w.Name)}, span{s.keys.live(w.Name), true}
		ok := true
		for batch := range slices.Chunk(victims, txnOps) {
			if ok, err = s.drop(ctx, batch, []guard{{head, h.Revision}, {agents, rev}}); err != nil {
				return out, err
			} else if !ok {
				break
			}
			out.Pruned += int64(len(batch))
		}
		if ok {
			break
		}
	}
	if err := s.Collect(ctx); err != nil {
		return out, err
	}
	if s.opts.Reclaim != nil {
		if err := s.opts.Reclaim(ctx); err != nil {
			return out, errorf(ErrUnavailable, "pruned, but reclaiming the space failed: %v", err).because(err)
		}
	}
	// The record cannot go with the deletes, which must work on a full etcd.
	if _, err := s.do(ctx, clientv3.OpPut(s.keys.requests()+w.RequestID, encode(out))); err != nil && !errors.Is(err, ErrFull) {
		return out, err
	}
	return out, nil
}

// prunable returns the manifests to drop, and the revision at which the agents
// were read.
func (s *Store) prunable(ctx context.Context, h Head, keep int) ([]span, int64, error) {
	agents, rev, err := s.scanAgents(ctx, s.keys.live(h.Name), 0)
	if err != nil {
		return nil, 0, err
	}
	spare := map[int64]bool{h.Active: true, h.Latest: true}
	for _, a := range agents {
		for _, v := range a.Holds {
			spare[v] = true
		}
	}
	var all []span
	if _, err := s.scan(ctx, s.keys.versions(h.Name), rev, func(kv *mvccpb.KeyValue) error {
		all = append(all, span{key: string(kv.Key)})
		return nil
	}, clientv3.WithKeysOnly()); err != nil {
		return nil, 0, err
	}
	return slices.DeleteFunc(all[:max(0, len(all)-keep)], func(p span) bool {
		v, _ := strconv.ParseInt(strings.TrimPrefix(p.key, s.keys.versions(h.Name)), 10, 64)
		return spare[v]
	}), rev, nil
}

// Collect deletes the tables and blobs that no manifest or pin refers to, and
// request records older than RequestLife. Any number can run beside commits.
//
// It marks from one revision. A commit that starts later writes the "used" key
// of each of its blobs before relying on it, and a blob is deleted only if that
// key has not been written since the marking.
func (s *Store) Collect(ctx context.Context) error {
	needed := map[string]bool{}
	need := func(name, commit string, blobs []BlobRef) {
		needed[s.keys.tables(name, commit)] = true
		for _, b := range blobs {
			needed[s.keys.blob(b.Digest)] = true
		}
	}
	rev, err := s.scan(ctx, s.keys.allVersions(), 0, func(kv *mvccpb.KeyValue) error {
		// What an unreadable manifest needs is unknown, so nothing is safe to delete.
		m, err := s.decodeManifest(kv, 0)
		need(m.Name, m.Commit, m.Blobs)
		return err
	})
	if err != nil {
		return err
	}
	if _, err := s.scan(ctx, s.keys.pins(), rev, func(kv *mvccpb.KeyValue) error {
		var p pin
		if err := json.Unmarshal(kv.Value, &p); err != nil {
			return errorf(ErrDamaged, "the pin %q is unreadable; delete that key", kv.Key)
		}
		need(p.Name, strings.TrimPrefix(string(kv.Key), s.keys.pins()), p.Blobs)
		return nil
	}); err != nil {
		return err
	}

	// sweep drops the unneeded folders that lie depth levels below prefix.
	sweep := func(prefix string, depth int, guardOf func(folder string) span) error {
		var last string
		_, err := s.scan(ctx, prefix, rev, func(kv *mvccpb.KeyValue) error {
			parts := strings.SplitN(strings.TrimPrefix(string(kv.Key), prefix), "/", depth+1)
			if len(parts) <= depth {
				return nil
			}
			folder := prefix + strings.Join(parts[:depth], "/") + "/"
			if folder == last || needed[folder] {
				return nil
			}
			last = folder
			_, err := s.drop(ctx, []span{{folder, true}}, []guard{{guardOf(folder), rev}})
			return err
		}, clientv3.WithKeysOnly(), clientv3.WithLimit(128))
		return err
	}
	if err := sweep(s.keys.blobs(), 1, func(folder string) span { return span{key: folder + "used"} }); err != nil {
		return err
	}
	// A commit that stages again, or a restore, rewrites all of its tables.
	if err := sweep(s.keys.allTables(), 2, func(folder string) span { return span{folder, true} }); err != nil {
		return err
	}

	var old []span
	if _, err := s.scan(ctx, s.keys.requests(), rev, func(kv *mvccpb.KeyValue) error {
		var out Outcome
		if json.Unmarshal(kv.Value, &out) != nil || time.Since(out.Time) > RequestLife {
			old = append(old, span{key: string(kv.Key)})
		}
		return nil
	}); err != nil {
		return err
	}
	for batch := range slices.Chunk(old, txnOps) {
		var guards []guard
		for _, p := range batch {
			guards = append(guards, guard{p, rev})
		}
		if _, err := s.drop(ctx, batch, guards); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) collectLoop(ctx context.Context) {
	// The jitter keeps servers that started together from collecting together.
	for every := s.opts.CollectEvery; sleep(ctx, every/2+rand.N(every)); {
		if err := s.Collect(ctx); err != nil && ctx.Err() == nil {
			s.opts.Log.Warn("collection failed", "error", err)
		}
	}
}
