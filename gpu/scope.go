package gpu

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/distattr/distattrd/gpu/internal/ranges"
)

const fieldAlignment = 64

// A Field is a part of a scope's backing buffer.
type Field struct {
	ID           int
	Offset, Size int64
}

// LayOutFields lays fields of the given sizes end to end, each padded to 64
// bytes, with the ids that follow the scope's. It returns the padded total too.
func LayOutFields(scope int, sizes []int64) (fields []Field, total int64, err error) {
	if scope > math.MaxInt-len(sizes) {
		return nil, 0, invalid("scope %d leaves no room for %d field ids", scope, len(sizes))
	}
	for i, size := range sizes {
		if err := errors.Join(checkSize("field", size, 1), checkSize("scope", total+max(size, 0), 0)); err != nil {
			return nil, 0, fmt.Errorf("scope %d: field %d: %w", scope, scope+1+i, err)
		}
		fields = append(fields, Field{ID: scope + 1 + i, Offset: total, Size: size})
		total += roundUp(size, fieldAlignment)
	}
	return fields, total, nil
}

// Backing is memory that a scope can be laid over: a [Block], or the result of
// [Region.Slice].
type Backing interface {
	Size() int64
	// hold keeps the memory allocated and in place until release is called.
	hold() (at Ptr, release func() error, err error)
}

// A Step holds the scopes of one step of a program. A scope is one buffer carved
// into fields, so that several producers write straight into what a collective
// then treats as one tensor. Scopes and fields share one table of ids.
type Step struct {
	id    int64
	inUse *fieldsInUse

	mu     sync.Mutex
	ended  bool
	table  map[int]*scope      // by the ids of scopes with uses left, and of their fields
	live   map[Ptr]*scope      // by the addresses handed out
	scopes map[*scope]struct{} // all that still hold their backing
}

type scope struct {
	id      int
	at      Ptr
	size    int64
	release func() error
	fields  map[int]Field
	given   map[int]bool
	uses    int // left
	live    int
}

// Step returns the container of the given step, making it on first use.
func (m *Manager) Step(id int64) *Step {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.steps[id]
	if s == nil {
		s = &Step{
			id:     id,
			inUse:  &m.fields,
			ended:  m.closed,
			table:  map[int]*scope{},
			live:   map[Ptr]*scope{},
			scopes: map[*scope]struct{}{},
		}
		m.steps[id] = s
	}
	return s
}

// EndStep drops a step and lets go of its backing buffers, even if it was
// interrupted with uses unspent or fields live. An unknown step is ignored.
func (m *Manager) EndStep(id int64) error {
	m.mu.Lock()
	s := m.steps[id]
	delete(m.steps, id)
	m.mu.Unlock()
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	var errs []error
	for sc := range s.scopes {
		errs = append(errs, s.release(sc))
	}
	s.ended, s.table, s.live, s.scopes = true, nil, nil, nil
	return errors.Join(errs...)
}

// AddScope lays fields over backing and expects uses of them to be allocated.
// The backing buffer can neither move nor be freed until all those have been
// allocated and freed, or the step ends; it stays the caller's to free.
func (s *Step) AddScope(id int, backing Backing, fields []Field, uses int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	sc, err := s.newScope(id, backing, fields, uses)
	if err != nil {
		return fmt.Errorf("step %d: scope %d: %w", s.id, id, err)
	}
	s.scopes[sc] = struct{}{}
	s.table[id] = sc
	for _, f := range fields {
		s.table[f.ID] = sc
	}
	return nil
}

func (s *Step) newScope(id int, backing Backing, fields []Field, uses int) (_ *scope, err error) {
	switch {
	case s.ended:
		return nil, invalid("the step has ended")
	case backing == nil:
		return nil, invalid("the backing buffer is nil")
	case uses < 1 || uses > len(fields):
		return nil, invalid("%d uses of %d fields: want at least one use, and at most one for each field",
			uses, len(fields))
	case s.table[id] != nil:
		return nil, invalid("id %d is in use", id)
	}
	sc := &scope{id: id, size: backing.Size(), fields: map[int]Field{}, given: map[int]bool{}, uses: uses}
	var taken ranges.Set[int]
	for _, f := range fields {
		if _, repeated := sc.fields[f.ID]; repeated || f.ID == id || s.table[f.ID] != nil {
			return nil, invalid("id %d is in use", f.ID)
		}
		if f.Size <= 0 || f.Offset < 0 || f.Offset > sc.size-f.Size {
			return nil, invalid("field %d, %d bytes at offset %d, is empty or lies outside the backing buffer of %d",
				f.ID, f.Size, f.Offset, sc.size)
		}
		if f.Offset%fieldAlignment != 0 {
			return nil, invalid("field %d: offset %d is not a multiple of %d", f.ID, f.Offset, fieldAlignment)
		}
		if others := taken.Overlapping(uint64(f.Offset), f.Size); len(others) > 0 {
			return nil, invalid("field %d overlaps field %d", f.ID, others[0].Value)
		}
		taken.Add(uint64(f.Offset), f.Size, f.ID)
		sc.fields[f.ID] = f
	}
	sc.at, sc.release, err = backing.hold()
	if err != nil {
		return nil, err
	}
	if sc.at%fieldAlignment != 0 {
		misaligned := invalid("the backing buffer at %#x is not aligned to %d", sc.at, fieldAlignment)
		return nil, errors.Join(misaligned, sc.release())
	}
	return sc, nil
}

// Scope returns the backing buffer of a scope that has uses left.
func (s *Step) Scope(id int) (at Ptr, size int64, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sc := s.table[id]; sc != nil && sc.id == id {
		return sc.at, sc.size, nil
	}
	return 0, 0, fmt.Errorf("step %d: scope %d: %w", s.id, id, ErrNotFound)
}

// Alloc spends a use on a field, once, and returns its address. The size must be
// exactly the field's. With the last use, the scope's ids become free again.
//
// Scopes may be laid over the same memory and take turns. The first Alloc of one
// fails while another, of any step, is between its first Alloc and its last Free.
func (s *Step) Alloc(field int, size int64) (Ptr, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sc := s.table[field]
	if sc == nil || sc.id == field {
		return 0, fmt.Errorf("step %d: field %d: %w in any scope that has uses left", s.id, field, ErrNotFound)
	}
	f := sc.fields[field]
	at := sc.at.Add(f.Offset)
	switch {
	case size != f.Size:
		return 0, invalid("step %d: field %d has %d bytes, not %d", s.id, field, f.Size, size)
	case sc.given[field]:
		return 0, invalid("step %d: the memory of field %d has already been handed out", s.id, field)
	}
	if len(sc.given) == 0 {
		if err := s.inUse.add(s.id, sc); err != nil {
			return 0, err
		}
	}
	sc.given[field], s.live[at] = true, sc
	sc.live++
	sc.uses--
	if sc.uses == 0 {
		delete(s.table, sc.id)
		for id := range sc.fields {
			delete(s.table, id)
		}
	}
	return at, nil
}

// Free ends an allocation made by [Step.Alloc].
func (s *Step) Free(at Ptr) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	sc := s.live[at]
	if sc == nil {
		return invalid("step %d: %#x is not the start of a live field", s.id, at)
	}
	delete(s.live, at)
	sc.live--
	if sc.live > 0 || sc.uses > 0 {
		return nil
	}
	delete(s.scopes, sc)
	return s.release(sc)
}

func (s *Step) release(sc *scope) error {
	if len(sc.given) > 0 {
		s.inUse.remove(sc)
	}
	return sc.release()
}

// fieldsInUse holds the fields of every scope, in any step, that has had one of
// them allocated. A field that is freed still holds its part of the scope's tensor.
type fieldsInUse struct {
	mu     sync.Mutex
	ranges ranges.Set[fieldOwner]
}

type fieldOwner struct {
	step         int64
	scope, field int
}

// add takes all of a scope's fields, or none.
func (u *fieldsInUse) add(step int64, sc *scope) error {
	u.mu.Lock()
	defer u.mu.Unlock()
	fields := slices.SortedFunc(maps.Values(sc.fields), func(a, b Field) int { return cmp.Compare(a.Offset, b.Offset) })
	for _, f := range fields {
		if others := u.ranges.Overlapping(uint64(sc.at.Add(f.Offset)), f.Size); len(others) > 0 {
			other := others[0].Value
			return invalid("step %d: scope %d: the memory of field %d has already been handed out, "+
				"to field %d of scope %d in step %d",
				step, sc.id, f.ID, other.field, other.scope, other.step)
		}
	}
	for _, f := range fields {
		u.ranges.Add(uint64(sc.at.Add(f.Offset)), f.Size, fieldOwner{step, sc.id, f.ID})
	}
	return nil
}

func (u *fieldsInUse) remove(sc *scope) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, f := range sc.fields {
		u.ranges.Remove(uint64(sc.at.Add(f.Offset)))
	}
}
