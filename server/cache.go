package server

import (
	"container/list"
	"context"
	"sync"
)

// A cache keeps values up to a total weight, dropping the least recently used,
// and loads a missing one once however many ask.
type cache[K comparable, V any] struct {
	limit int64

	mu      sync.Mutex
	weight  int64
	entries map[K]*entry[K, V]
	// recent holds the loaded entries, the most recently used first.
	recent list.List
}

type entry[K comparable, V any] struct {
	key K
	// edition tells apart the values that a key has had.
	edition string
	// loaded is closed once value, weight and err are set.
	loaded chan struct{}
	value  V
	weight int64
	err    error
	place  *list.Element
}

func newCache[K comparable, V any](limit int64) *cache[K, V] {
	return &cache[K, V]{limit: limit, entries: map[K]*entry[K, V]{}}
}

// peek returns the key's value if it is loaded.
func (c *cache[K, V]) peek(key K) (value V, found bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[key]
	if e == nil || e.place == nil {
		return value, false
	}
	c.recent.MoveToFront(e.place)
	return e.value, true
}

// get returns the key's value, calling load for it and its weight if need be.
// A load outlives the caller that began it, since others may be waiting.
// Failures are not kept.
func (c *cache[K, V]) get(ctx context.Context, key K, load func(context.Context) (V, int64, error)) (V, error) {
	return c.getEdition(ctx, key, "", load)
}

// getEdition is get for a key whose value can change. It replaces a value, or a
// load, of any other edition.
func (c *cache[K, V]) getEdition(
	ctx context.Context, key K, edition string, load func(context.Context) (V, int64, error),
) (V, error) {
	c.mu.Lock()
	e, found := c.entries[key]
	if found && e.edition != edition {
		c.remove(e)
		found = false
	}
	if found && e.place != nil {
		c.recent.MoveToFront(e.place)
		c.mu.Unlock()
		return e.value, nil
	}
	if !found {
		e = &entry[K, V]{key: key, edition: edition, loaded: make(chan struct{})}
		c.entries[key] = e
		go c.fill(context.WithoutCancel(ctx), e, load)
	}
	c.mu.Unlock()
	select {
	case <-e.loaded:
		return e.value, e.err
	case <-ctx.Done():
		var none V
		return none, ctx.Err()
	}
}

func (c *cache[K, V]) fill(ctx context.Context, e *entry[K, V], load func(context.Context) (V, int64, error)) {
	defer close(e.loaded)
	e.err = guarded(func() (err error) {
		e.value, e.weight, err = load(ctx)
		return err
	})
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.entries[e.key] != e {
		return
	}
	if e.err != nil {
		delete(c.entries, e.key)
		return
	}
	e.place = c.recent.PushFront(e)
	c.weight += e.weight
	// The newest stays even if it is too heavy alone, or every call would load it.
	for c.weight > c.limit && c.recent.Len() > 1 {
		c.remove(c.recent.Back().Value.(*entry[K, V]))
	}
}

func (c *cache[K, V]) remove(e *entry[K, V]) {
	delete(c.entries, e.key)
	if e.place != nil {
		c.recent.Remove(e.place)
		c.weight -= e.weight
	}
}

// forget drops the keys that match.
func (c *cache[K, V]) forget(match func(K) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key, e := range c.entries {
		if match(key) {
			c.remove(e)
		}
	}
}

func (c *cache[K, V]) size() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.weight
}
