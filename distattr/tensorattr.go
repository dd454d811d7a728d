package distattr

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/mesh"
)

// Fields is a set of attribute fields. An attribute's Annotated set holds those
// that a user chose, as opposed to those that were filled in.
type Fields uint

// The fields that can be annotated. FieldMesh and FieldChunkID belong to both
// kinds of attribute, the next three to tensors, and the rest to operators.
const (
	FieldMesh Fields = 1 << iota
	FieldChunkID
	FieldSharding
	FieldBatchDim
	FieldDynamicDims
	FieldImplType
	FieldImplIdx
	FieldIsRecompute
	FieldExecutionStream
	FieldStreamPriority
	FieldSchedulingPriority

	tensorFields = FieldMesh | FieldChunkID | FieldSharding | FieldBatchDim | FieldDynamicDims
	opFields     = FieldMesh | FieldChunkID | FieldImplType | FieldImplIdx | FieldIsRecompute |
		FieldExecutionStream | FieldStreamPriority | FieldSchedulingPriority
)

var fieldNames = []string{"process_mesh", "chunk_id", "dims_mapping", "batch_dim", "dynamic_dims",
	"impl_type", "impl_idx", "is_recompute", "execution_stream", "stream_priority", "scheduling_priority"}

// Names returns Paddle's names for the fields, sorted.
func (f Fields) Names() []string {
	var names []string
	for i, name := range fieldNames {
		if f&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// String returns the names in brackets.
func (f Fields) String() string { return "[" + strings.Join(f.Names(), ",") + "]" }

func parseFields(names []string, allowed Fields) (Fields, error) {
	var f Fields
	for _, name := range names {
		if name == "sharding" {
			name = "dims_mapping"
		}
		i := slices.Index(fieldNames, name)
		if i < 0 || allowed&(1<<i) == 0 {
			return 0, fmt.Errorf("%q cannot be annotated; the fields that can are %s", name, allowed)
		}
		f |= 1 << i
	}
	return f, nil
}

func (f Fields) check(allowed Fields) error {
	if extra := f &^ allowed; extra != 0 {
		return fmt.Errorf("%s cannot be annotated here; the fields that can are %s", extra, allowed)
	}
	return nil
}

// A TensorAttr says how one tensor is distributed.
type TensorAttr struct {
	Mesh     mesh.Mesh
	Sharding Sharding
	// BatchDim counts from the end if negative.
	BatchDim int
	// ChunkID tells apart the virtual pipeline stages that share a mesh.
	ChunkID int
	// DynamicDims is empty or has a flag per dim.
	DynamicDims []bool
	Annotated   Fields
}

// NewTensorAttr returns the default attribute of a tensor with rank dims:
// replicated, with no mesh and no dynamic dim.
func NewTensorAttr(rank int) *TensorAttr {
	return &TensorAttr{Sharding: Replicated(rank), DynamicDims: make([]bool, rank)}
}

// SetDimsMapping replaces the cuts by those of FromDimsMapping. DynamicDims is
// reset to all false if it, or the mapping, is empty.
func (a *TensorAttr) SetDimsMapping(mapping ...int) {
	a.Sharding.Dims = FromDimsMapping(mapping...).Dims
	if len(a.DynamicDims) == 0 || len(mapping) == 0 {
		a.DynamicDims = make([]bool, len(mapping))
	}
}

// Verify says why the attribute does not suit a tensor of the given shape, in
// which -1 is an unknown size, or returns nil.
func (a *TensorAttr) Verify(shape []int64) error {
	if err := a.Sharding.Check(a.Mesh, shape); err != nil {
		return err
	}
	rank := len(shape)
	if rank > 0 && (a.BatchDim < -rank || a.BatchDim >= rank) {
		return fmt.Errorf("batch_dim %d is outside %d..%d", a.BatchDim, -rank, rank-1)
	}
	if n := len(a.DynamicDims); n != 0 && n != rank {
		return fmt.Errorf("dynamic_dims has %d flags; it needs none or %d", n, rank)
	}
	if err := checkInt32(a.BatchDim, a.ChunkID); err != nil {
		return err
	}
	return a.Annotated.check(tensorFields)
}

func checkInt32(values ...int) error {
	for _, v := range values {
		if int(int32(v)) != v {
			return fmt.Errorf("%d overflows: an attribute's numbers have 32 bits", v)
		}
	}
	return nil
}

// Equal compares every field. Either attribute may be nil.
func (a *TensorAttr) Equal(b *TensorAttr) bool {
	if a == nil || b == nil {
		return a == b
	}
	return a.Mesh.Equal(b.Mesh) && a.Sharding.Equal(b.Sharding) && a.BatchDim == b.BatchDim &&
		a.ChunkID == b.ChunkID && slices.Equal(a.DynamicDims, b.DynamicDims) && a.Annotated == b.Annotated
}

// Clone returns a copy that shares nothing changeable with a, or nil for nil.
func (a *TensorAttr) Clone() *TensorAttr {
	if a == nil {
		return nil
	}
	b := *a
	b.Sharding, b.DynamicDims = a.Sharding.Clone(), slices.Clone(a.DynamicDims)
	return &b
}

// String returns every field on one line.
func (a *TensorAttr) String() string {
	if a == nil {
		return "none"
	}
	dynamic := join(a.DynamicDims, ",", func(b bool) string { return fmt.Sprint(b) })
	return fmt.Sprintf(
		"{process_mesh: %s, sharding: %s, batch_dim: %d, chunk_id: %d, dynamic_dims: [%s], annotated: %s}",
		a.Mesh, a.Sharding.Text(a.Mesh), a.BatchDim, a.ChunkID, dynamic, a.Annotated)
}
