package planfile

import (
	"errors"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/mesh"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// An Edit is an entry of overrides. It names a tensor or an op, and gives it an attribute.
type Edit struct {
	Tensor, Op string

	msg *distattrv1.Edit
}

// NewEdit wraps a message, which must not be changed afterwards.
func NewEdit(msg *distattrv1.Edit) Edit { return Edit{msg.GetTensor(), msg.GetOp(), msg} }

// Check refuses an edit that names both or neither, or has the wrong kind of attribute.
func (e Edit) Check() error {
	ofTensor := e.Tensor != "" && e.Op == "" && e.msg.OpAttr == nil
	ofOp := e.Op != "" && e.Tensor == "" && e.msg.TensorAttr == nil
	if !ofTensor && !ofOp {
		return errors.New("an edit has either tensor and tensorAttr, or op and opAttr")
	}
	return nil
}

// HasAttr reports whether the edit gives an attribute. One that does not
// changes nothing in a plan file, and takes back an earlier edit in Plan.Update.
func (e Edit) HasAttr() bool { return e.msg.GetTensorAttr() != nil || e.msg.GetOpAttr() != nil }

// An EditTarget is what an edit is read against.
type EditTarget struct {
	Roster *flat.Roster
	// Mesh is the plan's.
	Mesh   mesh.Mesh
	TypeOf func(v int32) flat.Type
}

// meshes returns the list that an edit's mesh index refers to.
func (t EditTarget) meshes() distattr.Meshes {
	if meshes := t.Roster.Flat.Program.Meshes; len(meshes) > 0 {
		return meshes
	}
	return distattr.Meshes{t.Mesh}
}

// TensorAttr returns the attribute that the edit gives tensor v, in the stored
// dim order. An edit that names no mesh keeps the tensor's.
func (e Edit) TensorAttr(work *budget.Meter, target EditTarget, v int32) (*distattr.TensorAttr, error) {
	msg := e.msg.TensorAttr
	metered.TensorAttr(work, msg)
	source, typ := target.Roster.Var(v), target.TypeOf(v)
	meshes := distattr.Meshes{target.Mesh}
	switch {
	case msg.Mesh != nil:
		meshes = target.meshes()
	case source.DistAttr != nil && !source.DistAttr.Mesh.IsZero():
		meshes = distattr.Meshes{source.DistAttr.Mesh}
	}
	attr, err := distattr.TensorAttrFromProto(msg, meshes, typ.Rank())
	if err != nil {
		return nil, fmt.Errorf("tensor %q: %w", e.Tensor, err)
	}
	var order []int
	if !target.Roster.Renamed(v) || e.Tensor != source.Name {
		order = target.Roster.OriginalDims(v)
	}
	shape := flat.ToOriginal(typ.Shape, order)
	if typ.Unranked {
		shape = slices.Repeat([]int64{-1}, len(attr.Sharding.Dims))
	}
	if err := attr.Verify(shape); err != nil {
		return nil, fmt.Errorf("tensor %q: %w", e.Tensor, err)
	}
	return flat.AttrToStored(attr, order), nil
}

// OpAttr returns the attribute that the edit gives op i. An edit that names no mesh keeps the op's.
func (e Edit) OpAttr(work *budget.Meter, target EditTarget, i int32) (*distattr.OpAttr, error) {
	g, msg := target.Roster.Flat, e.msg.OpAttr
	op := &g.Ops[i]
	metered.OpAttr(work, msg)
	work.Spend(budget.Program, 500*op.Operands())
	types := map[string]flat.Type{}
	for _, v := range slices.Concat(op.In, op.Out) {
		if v >= 0 {
			types[g.Vars[v].Name] = target.TypeOf(v)
		}
	}
	if msg.Mesh == nil && msg.ProcessMesh == nil {
		own := target.Mesh
		if op.DistAttr != nil && !op.DistAttr.Mesh().IsZero() {
			own = op.DistAttr.Mesh()
		}
		// As text, a range of ids stays short.
		msg = proto.CloneOf(msg)
		msg.ProcessMesh = &distattrv1.Mesh{Axes: own.String()}
	}
	attr, err := distattr.OpAttrFromProto(msg, target.meshes(), func(name string) int { return types[name].Rank() })
	if err == nil {
		err = attr.Verify(op.InputNames(), op.OutputNames(), func(name string) ([]int64, bool) {
			return types[name].Shape, !types[name].Unranked
		})
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", g.Label(i), err)
	}
	return attr, nil
}
