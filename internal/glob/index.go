package glob

import (
	"slices"
	"sort"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/distattr/distattrd/internal/budget"
)

// scansBeforeSorting is about how many passes over the names cost as much as sorting them.
const scansBeforeSorting = 64

// An Index finds the names that a pattern matches. Once it has been asked
// often, it looks only at those that start or end as the pattern does. It is
// safe for concurrent use.
type Index struct {
	names  []string
	scans  atomic.Int64
	orders func() [2]order
}

// An order is the names sorted by their starts, or written backwards and so sorted by their ends.
type order []entry

type entry struct {
	key  string
	name int
}

// NewIndex keeps names, which must not be changed.
func NewIndex(names []string) *Index {
	return &Index{names: names, orders: sync.OnceValue(func() [2]order {
		byStart, byEnd := make(order, len(names)), make(order, len(names))
		for i, name := range names {
			byStart[i], byEnd[i] = entry{name, i}, entry{reversed(name), i}
		}
		byKey := func(a, b entry) int { return strings.Compare(a.key, b.key) }
		slices.SortFunc(byStart, byKey)
		slices.SortFunc(byEnd, byKey)
		return [2]order{byStart, byEnd}
	})}
}

func reversed(s string) string {
	b := []byte(s)
	slices.Reverse(b)
	return string(b)
}

// withPrefix returns the entries whose keys start with prefix.
func (o order) withPrefix(prefix string) order {
	o = o[sort.Search(len(o), func(i int) bool { return o[i].key >= prefix }):]
	return o[:sort.Search(len(o), func(i int) bool { return !strings.HasPrefix(o[i].key, prefix) })]
}

// Find returns the indexes of the names that p matches, ascending.
func (x *Index) Find(work *budget.Meter, p Pattern) (found []int) {
	if x.scans.Add(int64(len(p))) <= scansBeforeSorting {
		for i, name := range x.names {
			if p.Match(work, name) {
				found = append(found, i)
			}
		}
		return found
	}
	seen := map[int]bool{}
	for _, pieces := range p {
		for _, e := range x.candidates(work, pieces) {
			if match(work, pieces, x.names[e.name], nil) {
				work.Spend(budget.Patterns, 100)
				if !seen[e.name] {
					seen[e.name] = true
					found = append(found, e.name)
				}
			}
		}
	}
	slices.Sort(found)
	return found
}

// candidates returns the names with an alternative's start, or those with its end if they are fewer.
func (x *Index) candidates(work *budget.Meter, pieces []string) order {
	first, last := pieces[0], pieces[len(pieces)-1]
	work.Spend(budget.Patterns, 1000+2*(len(first)+len(last)))
	orders := x.orders()
	byStart := orders[0].withPrefix(first)
	if len(pieces) == 1 {
		return byStart[:sort.Search(len(byStart), func(i int) bool { return byStart[i].key != first })]
	}
	byEnd := orders[1].withPrefix(reversed(last))
	if len(byEnd) < len(byStart) {
		return byEnd
	}
	return byStart
}

// A Set finds the patterns that match a name. Those with no star cost nothing
// unless they match. The zero Set is empty.
type Set struct {
	patterns []Pattern
	// literal lists patterns with no star by the names that they match, and starred lists the others.
	literal map[string][]int
	starred []int
}

// Add gives p the next index, counting from 0.
func (s *Set) Add(p Pattern) {
	i := len(s.patterns)
	s.patterns = append(s.patterns, p)
	if slices.ContainsFunc(p, func(pieces []string) bool { return len(pieces) > 1 }) {
		s.starred = append(s.starred, i)
		return
	}
	if s.literal == nil {
		s.literal = map[string][]int{}
	}
	for _, pieces := range p {
		s.literal[pieces[0]] = append(s.literal[pieces[0]], i)
	}
}

// Find returns the indexes of the patterns that match any of the names, ascending.
func (s *Set) Find(work *budget.Meter, names ...string) (found []int) {
	for _, name := range names {
		literal := s.literal[name]
		work.Spend(budget.Patterns, 50+len(name)/8+30*len(literal))
		found = append(found, literal...)
	}
	for _, i := range s.starred {
		if s.patterns[i].Match(work, names...) {
			found = append(found, i)
		}
	}
	slices.Sort(found)
	return slices.Compact(found)
}
