package server

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"connectrpc.com/connect/v2"
	"golang.org/x/sync/singleflight"

	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/plan"
)

const (
	// A cached version is looked up in etcd again this often, in the background,
	// so that one pruned through another server stops being served.
	recheckEvery = 2 * time.Second

	// expansion is about how much larger a plan is in memory than as parts.
	expansion = 12
)

// A version is a stored plan, decoded.
type version struct {
	store.Manifest
	plan      *plan.Plan
	graph     *sharedGraph
	ranks     func() []int
	inputSize func() int64
	// checked is when etcd was last asked about it, in Unix nanoseconds.
	checked atomic.Int64
	// confirmed is a revision of etcd at which its number still stood for it.
	confirmed atomic.Int64
}

// A sharedGraph is the first part of every version that has the same program.
type sharedGraph struct {
	*plan.Graph
	part []byte
}

type versionKey struct {
	name   string
	number int64
}

// versions reads plans through a cache.
//
// A plan never changes, but a delete and a restore can give its number to
// another. Both change the head, so a cached version is good under any head that
// was written between its creation and its last confirmation.
type versions struct {
	*service
	cache *cache[versionKey, *version]
	// lookups lets callers that need the same manifest under the same head share one read of etcd.
	lookups singleflight.Group
	// graphs maps a digest to a weak pointer to its sharedGraph.
	graphs sync.Map
}

func newVersions(s *service, limit int64) *versions {
	return &versions{service: s, cache: newCache[versionKey, *version](limit)}
}

func (vs *versions) size() int64 { return vs.cache.size() }

func (vs *versions) forget(name string) {
	vs.cache.forget(func(k versionKey) bool { return k.name == name })
}

// get returns a numbered version, or with 0 the active one and with -1 the latest.
// Its size raises the call's budget.
func (vs *versions) get(ctx context.Context, name string, number int64) (*version, error) {
	return callOf(ctx).read(vs.find(ctx, name, number))
}

// base is get for the version of a manifest, which a write derives from.
func (vs *versions) base(ctx context.Context, m store.Manifest) (*version, error) {
	return callOf(ctx).read(vs.of(ctx, m))
}

func (vs *versions) find(ctx context.Context, name string, number int64) (*version, error) {
	if number > 0 {
		return vs.numbered(ctx, name, number)
	}
	if number < -1 {
		return nil, invalidf("version is %d; want a number from 1, 0 for the active version or -1 for the latest",
			number)
	}
	for {
		h, err := vs.store.Head(ctx, name)
		if err != nil {
			return nil, err
		}
		chosen := h.Latest
		if number == 0 {
			chosen = h.Active
		}
		if chosen == 0 {
			return nil, connect.Errorf(connect.CodeNotFound,
				"program %q has no active version; name one, or activate one (the latest is %d)", name, h.Latest)
		}
		// Not found means replaced and pruned, or deleted, since the head was read.
		v, err := vs.under(ctx, h, chosen)
		if !errors.Is(err, store.ErrNotFound) {
			return v, err
		}
	}
}

// under returns the latest or the active version of a head that was just read.
func (vs *versions) under(ctx context.Context, h store.Head, number int64) (*version, error) {
	key := versionKey{h.Name, number}
	v, cached := vs.cache.peek(key)
	if cached && v.Created <= h.Revision && h.Revision <= v.confirmed.Load() && vs.stillThere(ctx, v) {
		return v, nil
	}
	m, err := vs.lookUp(ctx, fmt.Sprint(key, " under ", h.Revision), func(ctx context.Context) (store.Manifest, error) {
		return vs.store.ManifestUnder(ctx, h, number)
	})
	if err != nil {
		return nil, err
	}
	return vs.of(ctx, m)
}

// numbered returns what a number stands for, as of the newest head that this
// server has seen or later. While etcd is away, what is cached is still served.
func (vs *versions) numbered(ctx context.Context, name string, number int64) (*version, error) {
	key, revision := versionKey{name, number}, vs.store.Sight(name).Revision
	v, cached := vs.cache.peek(key)
	if cached && (revision <= v.confirmed.Load() || vs.store.Ready() != nil) {
		if vs.stillThere(ctx, v) {
			return v, nil
		}
		cached = false
	}
	m, err := vs.lookUp(ctx, fmt.Sprint(key, " since ", revision), func(ctx context.Context) (store.Manifest, error) {
		return vs.store.Manifest(ctx, name, number)
	})
	if errors.Is(err, store.ErrNotFound) {
		// The shared read may have begun before a commit that the caller knows of.
		m, err = vs.store.Manifest(ctx, name, number)
	}
	switch {
	case err == nil:
		return vs.of(ctx, m)
	case cached && errors.Is(err, store.ErrUnavailable):
		return v, nil
	}
	return nil, err
}

// verified is get for a caller who must not be given a cached version whose
// number has since gone to another commit.
func (vs *versions) verified(ctx context.Context, name string, number int64) (*version, error) {
	v, err := vs.get(ctx, name, number)
	if err != nil || vs.recheck(ctx, v) {
		return v, err
	}
	return vs.get(ctx, name, number)
}

// lookUp calls read once for all who ask the same question at the same time.
func (vs *versions) lookUp(
	ctx context.Context, question string, read func(context.Context) (store.Manifest, error),
) (store.Manifest, error) {
	answer := vs.lookups.DoChan(question, func() (any, error) {
		var m store.Manifest
		err := guarded(func() (err error) {
			m, err = read(context.WithoutCancel(ctx))
			return err
		})
		return m, err
	})
	select {
	case res := <-answer:
		return res.Val.(store.Manifest), res.Err
	case <-ctx.Done():
		return store.Manifest{}, ctx.Err()
	}
}

// of returns the very version that a manifest describes.
func (vs *versions) of(ctx context.Context, m store.Manifest) (*version, error) {
	key := versionKey{m.Name, m.Version}
	v, err := vs.cache.getEdition(ctx, key, editionOf(m), func(ctx context.Context) (*version, int64, error) {
		return vs.load(ctx, m)
	})
	if err != nil {
		return nil, err
	}
	v.confirmed.Store(m.Seen)
	return v, nil
}

// editionOf returns the cache edition of a manifest. It differs even for one commit that was
// deleted and restored, so that a load which fails because of the delete is not shared with a later
// caller. It includes the blobs' digests, so that what was loaded from an edited manifest does not
// outlive a repair.
func editionOf(m store.Manifest) string { return fmt.Sprint(m.Commit, " ", m.Created, " ", m.Blobs) }

// stillThere rechecks v if that is due, since a prune leaves the head as it is.
// After a long gap the caller waits for the check; under load nobody does.
func (vs *versions) stillThere(ctx context.Context, v *version) bool {
	now, last := time.Now().UnixNano(), v.checked.Load()
	age := time.Duration(now - last)
	if age <= recheckEvery || !v.checked.CompareAndSwap(last, now) {
		return true
	}
	if age >= 2*recheckEvery {
		return vs.recheck(ctx, v)
	}
	go vs.recheck(context.WithoutCancel(ctx), v)
	return true
}

// recheck drops v from the cache, and reports false, if etcd says that it is gone.
func (vs *versions) recheck(ctx context.Context, v *version) bool {
	if vs.store.Ready() != nil {
		return true
	}
	m, err := vs.store.Manifest(ctx, v.Name, v.Version)
	if err == nil && m.Commit == v.Commit || errors.Is(err, store.ErrUnavailable) || ctx.Err() != nil {
		return true
	}
	vs.cache.forget(func(k versionKey) bool { return k == versionKey{v.Name, v.Version} })
	return false
}

func (vs *versions) load(ctx context.Context, m store.Manifest) (*version, int64, error) {
	vs.metrics.loads.Inc()
	var parts [][]byte
	var known *plan.Graph
	rest := m
	if g := vs.knownGraph(m); g != nil {
		parts, known, rest.Blobs = [][]byte{g.part}, g.Graph, m.Blobs[1:]
	}
	blobs, err := vs.store.Load(ctx, rest)
	if err != nil {
		return nil, 0, err
	}
	parts = append(parts, blobs...)
	p, err := plan.FromParts(parts, known)
	if err != nil {
		return nil, 0, refused(fmt.Errorf("program %q, version %d: %w", m.Name, m.Version, err))
	}
	v, weight := vs.wrap(m, p, parts[0])
	return v, weight, nil
}

func (vs *versions) knownGraph(m store.Manifest) *sharedGraph {
	if len(m.Blobs) > 0 {
		if known, ok := vs.graphs.Load(m.Blobs[0].Digest); ok {
			return known.(weak.Pointer[sharedGraph]).Value()
		}
	}
	return nil
}

// wrap returns a version and its weight. Each version is charged for its whole
// graph, since any of them may be the last to hold it.
func (vs *versions) wrap(m store.Manifest, p *plan.Plan, graphPart []byte) (*version, int64) {
	v := &version{Manifest: m, plan: p, graph: vs.knownGraph(m), ranks: sync.OnceValue(p.Ranks)}
	v.inputSize = sync.OnceValue(func() int64 { return inputSize(p) })
	v.checked.Store(time.Now().UnixNano())
	v.confirmed.Store(m.Seen)
	if v.graph == nil || v.graph.Graph != p.Graph() {
		v.graph = &sharedGraph{p.Graph(), graphPart}
		digest, pointer := m.Blobs[0].Digest, weak.Make(v.graph)
		vs.graphs.Store(digest, pointer)
		runtime.AddCleanup(v.graph, func(digest string) { vs.graphs.CompareAndDelete(digest, pointer) }, digest)
	}
	weight := int64(16<<10 + 8*p.Mesh().Size())
	for _, b := range m.Blobs {
		weight += expansion * b.Size
	}
	return v, weight
}

// adopt caches a plan that has just been committed.
func (vs *versions) adopt(ctx context.Context, m store.Manifest, p *plan.Plan, graphPart []byte) {
	key := versionKey{m.Name, m.Version}
	_, _ = vs.cache.getEdition(ctx, key, editionOf(m), func(context.Context) (*version, int64, error) {
		v, weight := vs.wrap(m, p, graphPart)
		return v, weight, nil
	})
}
