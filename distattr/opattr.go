package distattr

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/mesh"
)

// Default is the ImplType of an op that runs as it is, with any size operand
// made local, and the name of the default ExecutionStream.
const Default = "default"

// An OpAttr is a promise about an op: run on each process's local inputs, laid
// out as Inputs says, it gives the outputs that Outputs says. Where an entry
// differs from the variable's own attribute, there is a reshard.
//
// The zero OpAttr lacks the defaults; use NewOpAttr.
type OpAttr struct {
	// ImplType says how the op is to be run on local inputs.
	ImplType           string
	ImplIdx            int
	ChunkID            int
	IsRecompute        bool
	ExecutionStream    string
	StreamPriority     int
	SchedulingPriority int

	mesh            mesh.Mesh
	annotated       Fields
	inputs, outputs []Entry // sorted by name, then operand
}

// AnyOperand in an Entry stands for every operand that names the variable and
// has no entry of its own.
const AnyOperand = -1

// An Entry is what an op needs of an input or gives an output.
type Entry struct {
	// Name is a variable's.
	Name string
	// Operand counts from 0 across the op's input (or output) slots.
	Operand int
	Attr    *TensorAttr
}

// NewOpAttr returns an attribute with the defaults, no mesh and no entries.
func NewOpAttr() *OpAttr { return &OpAttr{ImplType: Default, ExecutionStream: Default} }

// Mesh returns the mesh that the op runs on.
func (a *OpAttr) Mesh() mesh.Mesh { return a.mesh }

// SetMesh moves the op and all its entries to m. Their shardings keep their
// axis indexes, so Verify may fail afterwards.
func (a *OpAttr) SetMesh(m mesh.Mesh) {
	a.mesh = m
	a.eachEntry(func(t *TensorAttr) { t.Mesh = m })
}

func (a *OpAttr) eachEntry(change func(*TensorAttr)) {
	for _, e := range slices.Concat(a.inputs, a.outputs) {
		change(e.Attr)
	}
}

// Annotated returns the fields that a user chose.
func (a *OpAttr) Annotated() Fields { return a.annotated }

// MarkAnnotated adds to the annotated fields. FieldMesh also marks every entry.
func (a *OpAttr) MarkAnnotated(f Fields) {
	a.annotated |= f
	a.eachEntry(func(t *TensorAttr) { t.Annotated |= f & FieldMesh })
}

// ClearAnnotated clears the marks of the op and of every entry.
func (a *OpAttr) ClearAnnotated() {
	a.annotated = 0
	a.eachEntry(func(t *TensorAttr) { t.Annotated = 0 })
}

// Inputs returns the input entries, sorted by name. Their attributes are the op's own.
func (a *OpAttr) Inputs() []Entry { return slices.Clone(a.inputs) }

// Outputs is Inputs for the outputs.
func (a *OpAttr) Outputs() []Entry { return slices.Clone(a.outputs) }

// Input returns the entry for a variable, or nil; changing it changes the op.
// If only particular operands have entries, it returns the first one's.
func (a *OpAttr) Input(name string) *TensorAttr { return find(a.inputs, name, AnyOperand) }

// Output is Input for the outputs.
func (a *OpAttr) Output(name string) *TensorAttr { return find(a.outputs, name, AnyOperand) }

// InputAt returns the entry that holds for one operand, which names the given variable.
func (a *OpAttr) InputAt(operand int, name string) *TensorAttr { return find(a.inputs, name, operand) }

// OutputAt is InputAt for the outputs.
func (a *OpAttr) OutputAt(operand int, name string) *TensorAttr {
	return find(a.outputs, name, operand)
}

func compareEntries(a, b Entry) int {
	return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Operand, b.Operand))
}

func find(entries []Entry, name string, operand int) *TensorAttr {
	i, ok := slices.BinarySearchFunc(entries, Entry{Name: name, Operand: operand}, compareEntries)
	if !ok && operand != AnyOperand {
		i, ok = slices.BinarySearchFunc(entries, Entry{Name: name, Operand: AnyOperand}, compareEntries)
	}
	if ok || operand == AnyOperand && i < len(entries) && entries[i].Name == name {
		return entries[i].Attr
	}
	return nil
}

// SetInput stores a copy of t, moved to the op's mesh, for every operand that
// names the variable.
func (a *OpAttr) SetInput(name string, t *TensorAttr) { a.SetInputAt(AnyOperand, name, t) }

// SetOutput is SetInput for the outputs.
func (a *OpAttr) SetOutput(name string, t *TensorAttr) { a.SetOutputAt(AnyOperand, name, t) }

// SetInputAt is SetInput for one operand, in an op that needs a variable in two ways.
func (a *OpAttr) SetInputAt(operand int, name string, t *TensorAttr) {
	a.inputs = a.set(a.inputs, Entry{name, operand, t})
}

// SetOutputAt is SetInputAt for the outputs.
func (a *OpAttr) SetOutputAt(operand int, name string, t *TensorAttr) {
	a.outputs = a.set(a.outputs, Entry{name, operand, t})
}

func (a *OpAttr) set(entries []Entry, e Entry) []Entry {
	e.Attr = e.Attr.Clone()
	e.Attr.Mesh = a.mesh
	start, _ := slices.BinarySearchFunc(entries, e, compareEntries)
	stop := start
	for stop < len(entries) && entries[stop].Name == e.Name &&
		(e.Operand == AnyOperand || entries[stop].Operand == e.Operand) {
		stop++
	}
	return slices.Replace(entries, start, stop, e)
}

// SetInputDimsMapping sets the mapping of a variable's entry, creating it if absent.
func (a *OpAttr) SetInputDimsMapping(name string, mapping ...int) {
	a.SetInput(name, remapped(a.Input(name), mapping))
}

// SetOutputDimsMapping is SetInputDimsMapping for the outputs.
func (a *OpAttr) SetOutputDimsMapping(name string, mapping ...int) {
	a.SetOutput(name, remapped(a.Output(name), mapping))
}

func remapped(t *TensorAttr, mapping []int) *TensorAttr {
	t = cmp.Or(t.Clone(), &TensorAttr{})
	t.SetDimsMapping(mapping...)
	return t
}

// RenameInput moves a variable's entries to a new name, replacing any there.
// It does nothing if the old name has none.
func (a *OpAttr) RenameInput(from, to string) { a.inputs = rename(a.inputs, from, to) }

// RenameOutput is RenameInput for the outputs.
func (a *OpAttr) RenameOutput(from, to string) { a.outputs = rename(a.outputs, from, to) }

func rename(entries []Entry, from, to string) []Entry {
	if from == to || find(entries, from, AnyOperand) == nil {
		return entries
	}
	entries = slices.DeleteFunc(entries, func(e Entry) bool { return e.Name == to })
	for i := range entries {
		if entries[i].Name == from {
			entries[i].Name = to
		}
	}
	slices.SortFunc(entries, compareEntries)
	return entries
}

// maxListedOperands bounds the operands that an error names.
const maxListedOperands = 64

// Verify says why the attribute does not suit an op with the given operands,
// or returns nil. shape gives a variable's shape, and false if even its rank is
// unknown. Entries may be missing, and what the op computes is not looked at.
func (a *OpAttr) Verify(inputs, outputs []string, shape func(name string) ([]int64, bool)) error {
	verify := func(side string, entries []Entry, operands []string) error {
		sorted := slices.Sorted(slices.Values(operands))
		listed := operands[:min(len(operands), maxListedOperands)]
		for _, e := range entries {
			if _, found := slices.BinarySearch(sorted, e.Name); e.Name == "" || !found {
				return fmt.Errorf("it has an entry for %q, which is not among the op's %ss %.200q",
					e.Name, side, listed)
			}
			if e.Operand != AnyOperand &&
				(e.Operand < 0 || e.Operand >= len(operands) || operands[e.Operand] != e.Name) {
				return fmt.Errorf("%s %d is not %q; the op's %ss are %.200q", side, e.Operand, e.Name, side, listed)
			}
			if !e.Attr.Mesh.Equal(a.mesh) {
				return fmt.Errorf("%s %q is on mesh %s, but its op is on %s; they must agree",
					side, e.Name, e.Attr.Mesh, a.mesh)
			}
			dims, ranked := shape(e.Name)
			if !ranked {
				dims = slices.Repeat([]int64{-1}, len(e.Attr.Sharding.Dims))
			}
			if err := e.Attr.Verify(dims); err != nil {
				return fmt.Errorf("%s %q: %w", side, e.Name, err)
			}
		}
		return nil
	}
	return cmp.Or(a.annotated.check(opFields), checkInt32(a.ImplIdx, a.ChunkID, a.StreamPriority, a.SchedulingPriority),
		verify("input", a.inputs, inputs), verify("output", a.outputs, outputs))
}

// Equal compares every field and entry. Either attribute may be nil.
func (a *OpAttr) Equal(b *OpAttr) bool {
	if a == nil || b == nil {
		return a == b
	}
	same := func(x, y Entry) bool { return compareEntries(x, y) == 0 && x.Attr.Equal(y.Attr) }
	return a.ImplType == b.ImplType && a.ImplIdx == b.ImplIdx && a.ChunkID == b.ChunkID &&
		a.IsRecompute == b.IsRecompute &&
		a.ExecutionStream == b.ExecutionStream && a.StreamPriority == b.StreamPriority &&
		a.SchedulingPriority == b.SchedulingPriority && a.annotated == b.annotated && a.mesh.Equal(b.mesh) &&
		slices.EqualFunc(a.inputs, b.inputs, same) && slices.EqualFunc(a.outputs, b.outputs, same)
}

// Clone returns a copy with the op's mesh on every entry, or nil for nil.
func (a *OpAttr) Clone() *OpAttr {
	if a == nil {
		return nil
	}
	b := *a
	b.inputs, b.outputs = a.Inputs(), a.Outputs()
	for _, entries := range [][]Entry{b.inputs, b.outputs} {
		for i := range entries {
			entries[i].Attr = entries[i].Attr.Clone()
		}
	}
	b.SetMesh(a.mesh)
	return &b
}

// String returns the op's own fields on one line, and each entry on another.
func (a *OpAttr) String() string {
	if a == nil {
		return "none"
	}
	var b strings.Builder
	fmt.Fprintf(&b, "{process_mesh: %s, impl_type: %q, impl_idx: %d, chunk_id: %d, is_recompute: %t, "+
		"execution_stream: %q, stream_priority: %d, scheduling_priority: %d, annotated: %s",
		a.mesh, a.ImplType, a.ImplIdx, a.ChunkID, a.IsRecompute,
		a.ExecutionStream, a.StreamPriority, a.SchedulingPriority, a.annotated)
	write := func(side string, entries []Entry) {
		for _, e := range entries {
			fmt.Fprintf(&b, ",\n  %s %q", side, e.Name)
			if e.Operand != AnyOperand {
				fmt.Fprintf(&b, " at %d", e.Operand)
			}
			fmt.Fprintf(&b, ": %s", e.Attr)
		}
	}
	write("input", a.inputs)
	write("output", a.outputs)
	return b.String() + "}"
}
