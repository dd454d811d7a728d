// Package ranges keeps address ranges that do not overlap, each with a value.
package ranges

import (
	"slices"
	"sort"
)

// A Range is the addresses [At, At+Size), with Size > 0.
type Range[V any] struct {
	At    uint64
	Size  int64
	Value V
}

// End is the first address after r.
func (r Range[V]) End() uint64 { return r.At + uint64(r.Size) }

// A Set is ranges in address order. The zero value is empty.
type Set[V any] []Range[V]

// after returns the index of the first range that ends after at.
func (s Set[V]) after(at uint64) int {
	return sort.Search(len(s), func(i int) bool { return s[i].End() > at })
}

// Overlapping returns the part of s that meets the size > 0 bytes at at.
func (s Set[V]) Overlapping(at uint64, size int64) Set[V] {
	i := s.after(at)
	j := i
	for j < len(s) && (s[j].At <= at || s[j].At-at < uint64(size)) {
		j++
	}
	return s[i:j]
}

// Holding returns the one range that has all of the size > 0 bytes at at.
func (s Set[V]) Holding(at uint64, size int64) (Range[V], bool) {
	if i := s.after(at); i < len(s) && s[i].At <= at && uint64(size) <= s[i].End()-at {
		return s[i], true
	}
	return Range[V]{}, false
}

// Exactly returns the range with the given address and size.
func (s Set[V]) Exactly(at uint64, size int64) (Range[V], bool) {
	r, ok := s.Holding(at, size)
	return r, ok && r.Size == size
}

// Covers reports whether adjacent ranges have all of the size > 0 bytes at at.
func (s Set[V]) Covers(at uint64, size int64) bool {
	next := at
	for _, r := range s.Overlapping(at, size) {
		if r.At > next {
			return false
		}
		next = r.End()
	}
	return next-at >= uint64(size)
}

// Add inserts a range that overlaps no other.
func (s *Set[V]) Add(at uint64, size int64, v V) {
	*s = slices.Insert(*s, s.after(at), Range[V]{at, size, v})
}

// Remove deletes the range that has at, which must exist.
func (s *Set[V]) Remove(at uint64) {
	i := s.after(at)
	*s = slices.Delete(*s, i, i+1)
}
