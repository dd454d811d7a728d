package solver

import "github.com/distattr/distattrd/internal/budget"

// A stack hands out slices that are freed in reverse order. A search builds and
// drops thousands of networks, and this keeps them from the garbage collector.
type stack[T any] struct {
	work      *budget.Meter
	itemBytes int
	chunks    [][]T
	top       height
}

type height struct{ chunk, used int }

// take returns n items with arbitrary contents.
func (s *stack[T]) take(n int) []T {
	for s.top.chunk < len(s.chunks) && s.top.used+n > len(s.chunks[s.top.chunk]) {
		s.top = height{chunk: s.top.chunk + 1}
	}
	if s.top.chunk == len(s.chunks) {
		size := max(n, 256<<min(len(s.chunks), 9))
		s.work.Hold(budget.Propagation, size*s.itemBytes)
		s.chunks = append(s.chunks, make([]T, size))
	}
	start := s.top.used
	s.top.used += n
	return s.chunks[s.top.chunk][start:s.top.used:s.top.used]
}

func (s *stack[T]) zeros(n int) []T {
	items := s.take(n)
	clear(items)
	return items
}

func (s *stack[T]) clone(from []T) []T {
	items := s.take(len(from))
	copy(items, from)
	return items
}

// empty returns a slice with room to append n items.
func (s *stack[T]) empty(n int) []T {
	return s.take(n)[:0]
}
