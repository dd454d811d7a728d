package store

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"regexp"
	"slices"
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
		return Outcome{}, errorf(ErrInvalid,
			"program %q: cannot keep %d versions; keep at least 1, or delete the program", w.Name, keep)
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
		victims, err := s.prunable(ctx, h, keep)
		if err != nil {
			return out, err
		}
		out.Active = h.Active
		// If the head has changed since it was read, its guard fails the first batch of deletes.
		head, agents := span{key: s.keys.head(w.Name)}, span{s.keys.live(w.Name), true}
		dropped, err := s.dropVersions(ctx, victims, guard{head, h.Revision}, guard{agents, h.read})
		out.Pruned += int64(dropped)
		if err != nil {
			return out, err
		} else if dropped == len(victims) {
			break
		}
	}
	if err := s.freeSpace(ctx); err != nil {
		return out, err
	}
	// The request's record is written apart from the deletes, since those must work on a full etcd,
	// which refuses puts.
	record := clientv3.OpPut(s.keys.requests()+w.RequestID, encode(out))
	if _, err := s.do(ctx, record); err != nil && !errors.Is(err, ErrFull) {
		return out, err
	}
	return out, nil
}

// prunable returns the versions to drop, as of the moment when h was read.
func (s *Store) prunable(ctx context.Context, h Head, keep int) ([]entry, error) {
	live, err := s.scanAgents(ctx, s.keys.live(h.Name), h.read)
	if err != nil {
		return nil, err
	}
	if len(live.unreadable) > 0 {
		return nil, errorf(ErrDamaged,
			"program %q: the agent record %.300q is unreadable, so any version may be held; run `distattrd repair %s`",
			h.Name, live.unreadable[0], h.Name)
	}
	spare := map[int64]bool{h.Active: true, h.Latest: true}
	for _, a := range live.agents {
		for _, v := range a.Holds {
			spare[v] = true
		}
	}
	inv, err := s.inventoryUnder(ctx, h)
	if err != nil {
		return nil, err
	}
	older := inv.versions[:max(0, len(inv.versions)-keep)]
	return slices.DeleteFunc(older, func(e entry) bool { return spare[e.Version] }), nil
}

// freeSpace collects, and returns the space to the quota if the etcd is our own.
func (s *Store) freeSpace(ctx context.Context) error {
	if err := s.Collect(ctx); err != nil || s.opts.Reclaim == nil {
		return err
	}
	if err := s.opts.Reclaim(ctx); err != nil {
		return errorf(ErrUnavailable, "the versions were dropped, but reclaiming their space failed: %v", err).
			because(err)
	}
	return nil
}

// marks is what a collection spares: folders of blobs and of tables, all the
// tables of some names, and the tables of some commits under any name.
type marks struct{ folders, names, commits map[string]bool }

var anyDigest = regexp.MustCompile(`[0-9a-f]{64}`)

// mark returns what the manifests and pins need, and the revision that it read.
//
// An unreadable one keeps the blobs that its text or its copy still names, and
// any table that could be its own. It keeps nothing else from being collected.
func (s *Store) mark(ctx context.Context) (marks, int64, error) {
	needed := marks{map[string]bool{}, map[string]bool{}, map[string]bool{}}
	needBlobs := func(text []byte) {
		for _, digest := range anyDigest.FindAll(text, -1) {
			needed.folders[s.keys.blob(string(digest))] = true
		}
	}
	need := func(m Manifest) {
		needed.folders[s.keys.tables(m.Name, m.Commit)] = true
		for _, b := range m.Blobs {
			needed.folders[s.keys.blob(b.Digest)] = true
		}
	}
	// written has the revision of each sound manifest, by the key of its copy.
	written := map[string]int64{}
	rev, err := s.scan(ctx, s.keys.allVersions(), 0, func(kv *mvccpb.KeyValue) error {
		m, err := s.decodeManifest(kv, 0)
		if err != nil {
			needed.names[m.Name] = true
			needBlobs(kv.Value)
			return nil
		}
		need(m)
		written[s.keys.manifestCopy(m.Name, m.Commit)] = kv.ModRevision
		return nil
	})
	if err != nil {
		return needed, 0, err
	}
	if _, err := s.scan(ctx, s.keys.pins(), rev, func(kv *mvccpb.KeyValue) error {
		needed.commits[strings.TrimPrefix(string(kv.Key), s.keys.pins())] = true
		needBlobs(kv.Value)
		return nil
	}); err != nil {
		return needed, 0, err
	}

	// A copy whose manifest is missing, or newer, may be all that is left of a version.
	suspects := map[string]bool{}
	if _, err := s.scan(ctx, s.keys.allTables(), rev, func(kv *mvccpb.KeyValue) error {
		key := string(kv.Key)
		name, _, _ := strings.Cut(strings.TrimPrefix(key, s.keys.allTables()), "/")
		manifest, found := written[key]
		if strings.HasSuffix(key, "/"+copyName) && (!found || manifest > kv.ModRevision) && CheckName(name) == nil {
			suspects[name] = true
		}
		return nil
	}, clientv3.WithKeysOnly()); err != nil {
		return needed, 0, err
	}
	for name := range suspects {
		inv, err := s.inventoryAt(ctx, name, rev)
		if err != nil {
			return needed, 0, err
		}
		for _, e := range inv.versions {
			need(e.Manifest)
		}
	}
	return needed, rev, nil
}

// Collect deletes the tables and blobs that no manifest or pin refers to, what
// abandoned restores left, the reports of programs that do not exist, and
// request records older than RequestLife. Any number can run beside commits.
//
// It marks from one revision. A commit that starts later writes the "used" key
// of each of its blobs before relying on it, and a blob is deleted only if that
// key has not been written since the marking.
func (s *Store) Collect(ctx context.Context) error {
	if err := firstError(s.clearRestores(ctx), s.dropOrphanedReports(ctx)); err != nil {
		return err
	}
	needed, rev, err := s.mark(ctx)
	if err != nil {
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
			spared := depth == 2 && (needed.names[parts[0]] || needed.commits[parts[1]])
			if folder == last || needed.folders[folder] || spared {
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
	// A commit that stages again, or a restore, rewrites all of its tables, so any write in the folder spares it.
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
	return s.dropUntouched(ctx, old, rev)
}

func (s *Store) collectLoop(ctx context.Context) {
	// The jitter keeps servers that started together from collecting together.
	for every := s.opts.CollectEvery; sleep(ctx, every/2+rand.N(every)); {
		err := errors.Join(s.Collect(ctx), s.dropDeadReports(ctx, reportLife, nil), s.CopyManifests(ctx))
		if err != nil && ctx.Err() == nil {
			s.opts.Log.Warn("collection failed", "error", err)
		}
	}
}
