package gpu

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/distattr/distattrd/gpu/internal/ranges"
)

// A Kind is a kind of memory for variables.
type Kind int

const (
	// HBM is the job's variable region. Addresses are logical, so variables
	// can be assigned before any memory exists.
	HBM Kind = iota
	// RDMA is the memory set aside by [Manager.ReserveRDMA], outside the budget.
	// Addresses are real.
	RDMA
	// PinnedHost is pinned host memory, outside the budget. Addresses are real.
	PinnedHost
)

const (
	variableAlignment = 512
	// variableGuard follows each variable that Assign places.
	variableGuard = 1024
)

// A Variable is a named buffer of a job.
type Variable struct {
	Name string
	// Format tells apart versions of one name, for instance by element type
	// and layout. It may be empty.
	Format string
	Kind   Kind
	Size   int64
	// Addr is what [Job.Translate] turns into a real address.
	Addr Ptr
	// Host is the memory of a PinnedHost variable, valid until the job is closed.
	Host []byte
}

// A Job holds one program's memory on one device to a budget. The agent has one
// for each rank and version.
type Job struct {
	m      *Manager
	name   string
	budget Budget

	mu               sync.Mutex
	closed           bool
	graph, variables *Region
	slots            map[string][]slot // by name, the newest last
	// taken has the variables' memory, by kind: offsets for HBM, else addresses.
	taken  [PinnedHost + 1]ranges.Set[string]
	used   int64 // the end of the highest HBM variable, with its padding
	pinned []*Pinned
}

// A slot is a variable with the room that it was first given.
type slot struct {
	Variable
	room int64
}

// NewJob starts a job under a name that no open job has. It allocates nothing.
// A budget beyond the device is refused with a [LimitError].
func (m *Manager) NewJob(name string, budget Budget) (*Job, error) {
	err := errors.Join(checkSize("graph budget", budget.Graph, 0), checkSize("variable budget", budget.Variable, 0))
	if err != nil {
		return nil, fmt.Errorf("job %q: %w", name, err)
	}
	if total := budget.Graph + budget.Variable; total > m.info.Memory {
		return nil, &LimitError{
			What:    fmt.Sprintf("budget of job %q on %v", name, m.accounts[0]),
			Limit:   m.info.Memory,
			Request: total,
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.closed:
		return nil, errManagerClosed
	case m.jobs[name] != nil:
		return nil, invalid("job %q already exists", name)
	}
	j := &Job{m: m, name: name, budget: budget, slots: map[string][]slot{}}
	m.jobs[name] = j
	return j, nil
}

// Job returns the open job of that name.
func (m *Manager) Job(name string) (*Job, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if j := m.jobs[name]; j != nil {
		return j, nil
	}
	return nil, fmt.Errorf("job %q: %w", name, ErrNotFound)
}

// Budget returns the job's budget.
func (j *Job) Budget() Budget { return j.budget }

// Used is how much of the variable budget is spoken for, padding included.
func (j *Job) Used() int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.used
}

var errJobClosed = invalid("the job is closed")

func (j *Job) check(name string, kind Kind, size int64) error {
	switch {
	case j.closed:
		return errJobClosed
	case name == "":
		return invalid("a variable needs a name")
	case kind < HBM || kind > PinnedHost:
		return invalid("unknown kind of memory %d", kind)
	}
	return checkSize("variable", size, 0)
}

func (j *Job) about(name string, err error) error {
	return fmt.Errorf("job %q: variable %q: %w", j.name, name, err)
}

// Assign finds room for a variable. In HBM it takes its size rounded up to 512
// bytes, and 1024 more, above all earlier variables; nothing is ever freed.
//
// A name that already has room enough keeps its address. One that has not gets
// new room if the format is new, and is refused otherwise.
func (j *Job) Assign(name, format string, kind Kind, size int64) (Variable, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if err := j.check(name, kind, size); err != nil {
		return Variable{}, j.about(name, err)
	}
	s := slot{Variable{Name: name, Format: format, Kind: kind, Size: size}, size}
	known := j.slots[name]
	reuse := len(known) - 1
	for i, old := range known {
		if old.Format == format {
			reuse = i
		}
	}
	switch {
	case reuse >= 0 && known[reuse].Kind == kind && size <= known[reuse].room:
		old := known[reuse]
		s.Addr, s.room = old.Addr, old.room
		if kind == PinnedHost {
			s.Host = old.Host[:size]
		}
		if old.Format == format {
			known = append(known[:reuse], known[reuse+1:]...)
		}
	case reuse >= 0 && known[reuse].Format == format:
		return Variable{}, j.about(name, invalid("it has room for %d bytes, "+
			"and cannot grow to %d or change its kind of memory in the same format", known[reuse].room, size))
	default:
		if err := j.find(&s.Variable); err != nil {
			return Variable{}, j.about(name, err)
		}
	}
	j.slots[name] = append(known, s)
	return s.Variable, nil
}

// find gives v new room.
func (j *Job) find(v *Variable) error {
	at, size := uint64(0), max(v.Size, 1)
	switch v.Kind {
	case HBM:
		size = roundUp(v.Size, variableAlignment) + variableGuard
		if size > j.budget.Variable-j.used {
			return &LimitError{What: "variable budget", Limit: j.budget.Variable, Used: j.used, Request: size}
		}
		at, v.Addr = uint64(j.used), j.budget.Base().Add(j.used)
		j.used += size
	case RDMA:
		var err error
		v.Addr, err = j.m.rdma.alloc(size)
		if err != nil {
			return err
		}
		at = uint64(v.Addr)
	case PinnedHost:
		p, err := j.m.NewPinned(size)
		if err != nil {
			return err
		}
		j.pinned = append(j.pinned, p)
		v.Host = p.Bytes()[:v.Size]
		v.Addr = Ptr(uintptr(unsafe.Pointer(unsafe.SliceData(v.Host))))
		at = uint64(v.Addr)
	}
	j.taken[v.Kind].Add(at, size, v.Name)
	return nil
}

// Place puts a new HBM variable at an offset that a plan has chosen, with no
// padding. It must lie within the budget and overlap no other.
func (j *Job) Place(name string, offset, size int64) (Variable, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	err := j.check(name, HBM, size)
	switch {
	case err != nil:
	case len(j.slots[name]) > 0:
		err = invalid("it already exists")
	case offset < 0:
		err = invalid("offset %d is negative", offset)
	case offset > j.budget.Variable-size:
		err = &LimitError{What: "variable budget", Limit: j.budget.Variable, Used: offset, Request: size}
	case size > 0:
		if others := j.taken[HBM].Overlapping(uint64(offset), size); len(others) > 0 {
			err = invalid("%d bytes at offset %d overlap %q", size, offset, others[0].Value)
			break
		}
		j.taken[HBM].Add(uint64(offset), size, name)
		j.used = max(j.used, min(roundUp(offset+size, variableAlignment), j.budget.Variable))
	}
	if err != nil {
		return Variable{}, j.about(name, err)
	}
	v := Variable{Name: name, Size: size, Addr: j.budget.Base().Add(offset)}
	j.slots[name] = []slot{{v, size}}
	return v, nil
}

// Variable returns a variable as it was last assigned.
func (j *Job) Variable(name string) (Variable, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if known := j.slots[name]; len(known) > 0 {
		return known[len(known)-1].Variable, nil
	}
	return Variable{}, j.about(name, ErrNotFound)
}

// VariableRegion returns the memory of the HBM variables, allocating the whole
// variable budget the first time. The job closes it.
func (j *Job) VariableRegion() (*Region, error) {
	return j.region(&j.variables, "variable", j.budget.Variable)
}

// GraphRegion is like [Job.VariableRegion], for the graph budget.
func (j *Job) GraphRegion() (*Region, error) { return j.region(&j.graph, "graph", j.budget.Graph) }

func (j *Job) region(r **Region, what string, size int64) (_ *Region, err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.closed {
		err = errJobClosed
	} else if *r == nil {
		*r, err = j.m.NewRegion(size)
	}
	if err != nil {
		return nil, fmt.Errorf("job %q: %s region: %w", j.name, what, err)
	}
	return *r, nil
}

// Translate turns an address of the given kind into a real one. An HBM address
// must lie in, or at the end of, a region that has been allocated; any other in
// one of the job's variables.
func (j *Job) Translate(kind Kind, addr Ptr) (Ptr, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	switch {
	case j.closed:
		return 0, fmt.Errorf("job %q: %w", j.name, errJobClosed)
	case kind == RDMA || kind == PinnedHost:
		if _, ok := j.taken[kind].Holding(uint64(addr), 1); ok {
			return addr, nil
		}
	case kind == HBM:
		r, offset, size := j.graph, addr, j.budget.Graph
		if addr >= j.budget.Base() {
			r, offset, size = j.variables, addr-j.budget.Base(), j.budget.Variable
		}
		if offset > Ptr(size) {
			break
		}
		if r == nil {
			return 0, invalid("job %q: the region of logical address %#x has not been allocated", j.name, addr)
		}
		return r.Addr() + offset, nil
	}
	return 0, invalid("job %q has no memory of kind %d at %#x", j.name, kind, addr)
}

// Close frees the job's memory and its name. A region that is shared stays
// until its shares are closed. Closing again does nothing.
func (j *Job) Close() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.closed = true
	var errs []error
	if len(j.taken[RDMA]) > 0 {
		// Another job may get this memory, so queued work must be done with it.
		if err := j.m.dev.Synchronize(); err != nil {
			return err
		}
		for _, r := range j.taken[RDMA] {
			j.m.rdma.free(Ptr(r.At))
		}
		j.taken[RDMA] = nil
	}
	for _, r := range []*Region{j.graph, j.variables} {
		if r != nil {
			errs = append(errs, r.Close())
		}
	}
	for _, p := range j.pinned {
		errs = append(errs, p.Close())
	}
	j.m.mu.Lock()
	defer j.m.mu.Unlock()
	if j.m.jobs[j.name] == j {
		delete(j.m.jobs, j.name)
	}
	return errors.Join(errs...)
}
