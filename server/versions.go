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

	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/plan"
)

const (
	// A cached version is looked up in etcd again this often, in the background,
	// so that one pruned or deleted through another server stops being served.
	recheckEvery = 2 * time.Second

	// expansion is about how much larger a plan is in memory than as parts.
	expansion = 12
)

// A version is a stored plan, thawed.
type version struct {
	store.Manifest
	plan      *plan.Plan
	graph     *sharedGraph
	ranks     func() []int
	inputSize func() int64
	// checked is when etcd was last asked about it, in Unix nanoseconds.
	checked atomic.Int64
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

// versions reads plans through a cache. They never change, so it needs no
// invalidation beyond noticing that one is gone.
type versions struct {
	*service
	cache *cache[versionKey, *version]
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
func (vs *versions) get(ctx context.Context, name string, number int64) (*version, error) {
	if number > 0 {
		return vs.numbered(ctx, name, number)
	}
	if number < -1 {
		return nil, invalidf("version is %d; want a number from 1, 0 for the active version or -1 for the latest", number)
	}
	for tried := int64(0); ; {
		h, err := vs.store.Head(ctx, name)
		if err != nil {
			return nil, err
		}
		chosen := h.Latest
		if number == 0 {
			chosen = h.Active
		}
		if chosen == 0 {
			return nil, connect.Errorf(connect.CodeNotFound, "program %q has no active version; name one, or activate one (the latest is %d)", name, h.Latest)
		}
		// The version may have been replaced and pruned since the head was read.
		v, err := vs.numbered(ctx, name, chosen)
		if !errors.Is(err, store.ErrNotFound) || tried == h.Revision {
			return v, err
		}
		tried = h.Revision
	}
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

func (vs *versions) numbered(ctx context.Context, name string, number int64) (*version, error) {
	key := versionKey{name, number}
	v, err := vs.cache.get(ctx, key, func(ctx context.Context) (*version, int64, error) { return vs.load(ctx, key) })
	if err != nil {
		return nil, err
	}
	callOf(ctx).read(v)
	// After a long gap the caller waits for the check; under load nobody does.
	now, last := time.Now().UnixNano(), v.checked.Load()
	if age := time.Duration(now - last); age > recheckEvery && v.checked.CompareAndSwap(last, now) {
		if age < 2*recheckEvery {
			go vs.recheck(context.WithoutCancel(ctx), v)
		} else if !vs.recheck(ctx, v) {
			return vs.numbered(ctx, name, number)
		}
	}
	return v, nil
}

// recheck drops v from the cache, and reports false, if etcd says that it is
// gone. While etcd is away, what is cached is still served.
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

func (vs *versions) load(ctx context.Context, key versionKey) (*version, int64, error) {
	m, err := vs.store.Manifest(ctx, key.name, key.number)
	if err != nil {
		return nil, 0, err
	}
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
	_, _ = vs.cache.get(ctx, versionKey{m.Name, m.Version}, func(context.Context) (*version, int64, error) {
		v, weight := vs.wrap(m, p, graphPart)
		return v, weight, nil
	})
}
