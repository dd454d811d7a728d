// Package mesh describes process meshes: grids of process ids with named axes.
//
// A process's position is its place in the row-major list of ids, and its
// coordinates are that position unravelled, the last axis varying fastest. A
// process id is also called a rank.
package mesh

import (
	"errors"
	"fmt"
	"slices"
)

// Limits on a mesh.
const (
	MaxSize = 1 << 22 // processes
	MaxAxes = 16
)

// An Axis is one dimension of a mesh.
type Axis struct {
	Name string
	Size int
}

// A Mesh is immutable and cheap to copy. The zero Mesh has no axes and no
// processes, and stands for "no mesh yet". Compare meshes with Equal.
type Mesh struct {
	axes []Axis
	// Where ids is nil, a process's id is first plus its coordinates times
	// steps. That keeps default meshes and their slices free of per-rank data.
	first int
	steps []int
	ids   *idList
}

// New returns the mesh with the given axes, major to minor, and process ids in
// row-major order. No ids means 0..n-1.
func New(axes []Axis, processIDs []int) (Mesh, error) {
	if err := checkAxes(axes); err != nil {
		return Mesh{}, err
	}
	m := Mesh{axes: slices.Clone(axes), steps: make([]int, len(axes))}
	for a, step := len(axes)-1, 1; a >= 0; a-- {
		m.steps[a] = step
		step *= axes[a].Size
	}
	return m.withRuns(runsOf(processIDs))
}

func checkAxes(axes []Axis) error {
	if len(axes) == 0 {
		return errors.New("a mesh needs at least one axis, as in dp=2,tp=8")
	}
	if len(axes) > MaxAxes {
		return fmt.Errorf("a mesh has %d axes; the limit is %d", len(axes), MaxAxes)
	}
	size := 1
	for i, a := range axes {
		if err := checkName(a.Name); err != nil {
			return err
		}
		if slices.ContainsFunc(axes[:i], func(b Axis) bool { return a.Name == b.Name }) {
			return fmt.Errorf("axis %q is named twice; names must be distinct", a.Name)
		}
		if a.Size < 1 {
			return fmt.Errorf("axis %q has size %d; it must be at least 1", a.Name, a.Size)
		}
		if a.Size > MaxSize/size {
			return fmt.Errorf("axis %q of size %d takes the mesh past the limit of %d processes",
				a.Name, a.Size, MaxSize)
		}
		size *= a.Size
	}
	return nil
}

// IsZero reports whether m is the zero Mesh.
func (m Mesh) IsZero() bool { return len(m.axes) == 0 }

// Axes returns a copy of the axes, major to minor.
func (m Mesh) Axes() []Axis { return slices.Clone(m.axes) }

// NumAxes returns the number of axes.
func (m Mesh) NumAxes() int { return len(m.axes) }

// Axis returns axis i. It panics if there is none.
func (m Mesh) Axis(i int) Axis { return m.axes[i] }

// Index returns the index of the named axis, or an error that lists the axes.
func (m Mesh) Index(name string) (int, error) {
	for i, a := range m.axes {
		if a.Name == name {
			return i, nil
		}
	}
	if m.IsZero() {
		return 0, fmt.Errorf("no axis %q, since there is no mesh", name)
	}
	return 0, fmt.Errorf("no axis %q in mesh %s", name, m.AxesText())
}

// Size returns the number of processes.
func (m Mesh) Size() int {
	if m.IsZero() {
		return 0
	}
	size := 1
	for _, a := range m.axes {
		size *= a.Size
	}
	return size
}

// ID returns the id of the process at a position in 0..Size()-1.
func (m Mesh) ID(position int) int {
	if m.ids != nil {
		return m.ids.runAt(position).id
	}
	id := m.first
	for a := len(m.axes) - 1; a >= 0; a-- {
		id += position % m.axes[a].Size * m.steps[a]
		position /= m.axes[a].Size
	}
	return id
}

// ProcessIDs returns the ids in row-major order. The caller owns the result.
func (m Mesh) ProcessIDs() []int {
	ids := make([]int, m.Size())
	for i := range ids {
		ids[i] = m.ID(i)
	}
	return ids
}

// Position returns where a process stands in the mesh, without going through
// its processes.
func (m Mesh) Position(id int) (position int, ok bool) {
	if m.ids != nil {
		return m.ids.position(id)
	}
	rest := id - m.first
	if rest < 0 || m.IsZero() {
		return 0, false
	}
	for a, axis := range m.axes {
		c := min(rest/m.steps[a], axis.Size-1)
		rest -= c * m.steps[a]
		position = position*axis.Size + c
	}
	return position, rest == 0
}

// Coords returns a process's coordinate on each axis.
func (m Mesh) Coords(id int) (coords []int, ok bool) {
	position, ok := m.Position(id)
	if !ok {
		return nil, false
	}
	coords = make([]int, len(m.axes))
	for a := len(m.axes) - 1; a >= 0; a-- {
		coords[a] = position % m.axes[a].Size
		position /= m.axes[a].Size
	}
	return coords, true
}

// Sub returns the processes at the given coordinates of one axis. The axis
// stays, with one place per coordinate, so a sharding means the same on both
// meshes.
func (m Mesh) Sub(axis string, coords ...int) (Mesh, error) {
	a, err := m.Index(axis)
	if err != nil {
		return Mesh{}, err
	}
	size := m.axes[a].Size
	if len(coords) == 0 || slices.Min(coords) < 0 || slices.Max(coords) >= size {
		return Mesh{}, fmt.Errorf("coordinates %v: axis %q takes one or more of 0..%d", coords, axis, size-1)
	}
	axes := m.Axes()
	axes[a].Size = len(coords)
	consecutive := true
	for i, c := range coords {
		consecutive = consecutive && c == coords[0]+i
	}
	if consecutive && m.ids == nil {
		return Mesh{axes: axes, first: m.first + coords[0]*m.steps[a], steps: m.steps}, nil
	}
	inner := 1
	for _, b := range m.axes[a+1:] {
		inner *= b.Size
	}
	var runs []run
	for base := 0; base < m.Size(); base += inner * size {
		for _, c := range coords {
			runs = m.appendIDs(runs, base+c*inner, base+(c+1)*inner)
		}
	}
	sub, err := New(axes, nil)
	if err != nil {
		return Mesh{}, err
	}
	return sub.withRuns(runs)
}

// Group returns the processes that differ from id only along the given axes,
// in mesh order: the members of its collectives over those axes.
func (m Mesh) Group(id int, axes ...string) ([]int, error) {
	coords, ok := m.Coords(id)
	if !ok {
		return nil, fmt.Errorf("no process %d in mesh %s", id, m)
	}
	for _, name := range axes {
		if _, err := m.Index(name); err != nil {
			return nil, err
		}
	}
	group := m
	for a, axis := range m.axes {
		if !slices.Contains(axes, axis.Name) {
			var err error
			group, err = group.Sub(axis.Name, coords[a])
			if err != nil {
				return nil, err
			}
		}
	}
	return group.ProcessIDs(), nil
}

// Equal reports whether two meshes have the same axes, names included, and the
// same ids in the same order.
func (m Mesh) Equal(other Mesh) bool {
	if !slices.Equal(m.axes, other.axes) {
		return false
	}
	if m.ids == nil && other.ids == nil {
		for a, axis := range m.axes {
			if axis.Size > 1 && m.steps[a] != other.steps[a] {
				return false
			}
		}
		return m.first == other.first
	}
	switch {
	case m.ids == nil:
		return other.ids.equalsRising(m)
	case other.ids == nil:
		return m.ids.equalsRising(other)
	}
	return m.ids == other.ids || slices.Equal(m.ids.byPosition, other.ids.byPosition)
}

// consecutive reports whether the ids are known to count up from the first.
func (m Mesh) consecutive() bool {
	return m.ids == nil && (m.IsZero() || m.ID(m.Size()-1) == m.first+m.Size()-1)
}
