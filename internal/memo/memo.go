// Package memo remembers the results of a computation by key.
package memo

import "sync"

// A Map remembers up to Limit results, and forgets them all when it is full.
// It is safe for concurrent use.
type Map[T any] struct {
	Limit int

	mu      sync.Mutex
	results map[string]T
}

// Get returns the result for key, and computes it if need be. Errors are not
// remembered, and two callers may compute one key at once.
func (m *Map[T]) Get(key string, compute func() (T, error)) (T, error) {
	m.mu.Lock()
	result, ok := m.results[key]
	m.mu.Unlock()
	if ok {
		return result, nil
	}
	result, err := compute()
	if err != nil {
		return result, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.results == nil || len(m.results) >= m.Limit {
		m.results = map[string]T{}
	}
	m.results[key] = result
	return result, nil
}
