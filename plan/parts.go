package plan

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// Parts returns the plan as bytes that FromParts restores without planning
// again. The first part is the submitted program, which plans of one Graph
// share. The parts must not be changed.
func (p *Plan) Parts() ([][]byte, error) {
	graph, err := p.graph.packed()
	if err != nil {
		return nil, err
	}
	// Meshes are listed only now, since their ids grow with the ranks.
	msg := &distattrv1.FrozenPlan{}
	p.frozen.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		msg.ProtoReflect().Set(field, value)
		return true
	})
	msg.Meshes = nil
	for _, m := range p.meshes {
		msg.Meshes = append(msg.Meshes, m.Proto())
	}
	result, err := proto.MarshalOptions{Deterministic: true}.Marshal(msg)
	return [][]byte{graph, result}, err
}

// FromParts restores a plan. If one of the known graphs has the same first
// part, the plan shares it. Errors wrap ErrCorrupt.
func FromParts(parts [][]byte, known ...*Graph) (*Plan, error) {
	p, err := fromParts(parts, known)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return p, nil
}

func fromParts(parts [][]byte, known []*Graph) (*Plan, error) {
	if len(parts) != 2 {
		return nil, fmt.Errorf("it has %d parts, not 2", len(parts))
	}
	g, err := graphFromPart(parts[0], known)
	if err != nil {
		return nil, err
	}
	p := &Plan{graph: g, frozen: &distattrv1.FrozenPlan{}, extraNames: map[string]int32{}}
	if err := proto.Unmarshal(parts[1], p.frozen); err != nil {
		return nil, err
	}
	if err := p.checkIndexes(); err != nil {
		return nil, err
	}
	for _, msg := range p.frozen.Meshes {
		m, err := mesh.FromProto(msg)
		if err != nil {
			return nil, err
		}
		p.meshes = append(p.meshes, m)
	}
	for _, msg := range p.frozen.Places {
		kind := tensorKind{program.DType(msg.Dtype), msg.Shape, msg.Unranked}
		s, err := distattr.Parse(msg.Sharding, p.meshes[msg.Mesh], kind.rank())
		if err != nil {
			return nil, err
		}
		pl, err := newPlace(nil, kind, msg.Mesh, p.meshes[msg.Mesh], s)
		if err != nil {
			return nil, err
		}
		p.places = append(p.places, pl)
	}
	for i, e := range p.frozen.Extras {
		p.extraNames[e.Name] = int32(len(g.flat.Vars) + i)
	}
	return p, nil
}

func graphFromPart(part []byte, known []*Graph) (*Graph, error) {
	for _, g := range known {
		if g != nil {
			if packed, err := g.packed(); err == nil && bytes.Equal(packed, part) {
				return g, nil
			}
		}
	}
	prog := &program.Program{}
	if err := prog.UnmarshalBinary(part); err != nil {
		return nil, err
	}
	g, err := Prepare(prog)
	if err != nil {
		return nil, err
	}
	g.packed = func() ([]byte, error) { return part, nil }
	return g, nil
}

// checkIndexes makes sure that the record belongs to the graph, and refers only to what it holds.
func (p *Plan) checkIndexes() error {
	f, g := p.frozen, p.graph.flat
	vars := len(g.Vars) + len(f.Extras)
	within := func(least, limit int, indexes ...int32) bool {
		return !slices.ContainsFunc(indexes, func(i int32) bool { return int(i) < least || int(i) >= limit })
	}
	ok := f.Spec != nil && f.Summary != nil && len(f.Meshes) > 0 && len(f.Stages) == len(f.Summary.Stages) &&
		len(f.VarPlaces) == vars && within(0, len(f.Places), f.VarPlaces...) &&
		len(f.VarOrigins) == vars && within(0, byPattern+len(f.Spec.Shard), f.VarOrigins...)
	if f.Completed {
		ok = ok && len(f.VarPulled) == len(g.Vars) && len(f.OperandPlaces) == g.Operands && within(-1, len(f.Places), f.OperandPlaces...) &&
			len(f.OpMeshes) == len(g.Ops) && within(0, len(f.Meshes), f.OpMeshes...) &&
			len(f.OpImpls) == len(g.Ops) && within(0, len(f.ImplTypes), f.OpImpls...)
	}
	for _, pl := range f.Places {
		ok = ok && within(0, len(f.Meshes), pl.Mesh)
	}
	for _, r := range f.Routes {
		ok = ok && within(0, len(f.Places), r.From, r.To) && r.Reshard != nil && len(r.Seconds) == len(r.Reshard.Steps)
	}
	for _, r := range f.Reshards {
		ok = ok && within(-1, len(g.Ops), r.Op) && within(0, vars, r.Var) && within(0, len(f.Routes), r.Route)
	}
	for _, s := range f.Stages {
		n := len(s.BufferVars)
		ok = ok && within(0, len(f.Meshes), s.Meshes...) && within(0, vars, s.Vars...) && len(s.Offsets) == len(s.Vars) &&
			len(s.BufferKinds) == n && len(s.BufferStarts) == n && len(s.BufferLifetimes) == n &&
			len(s.BufferBytes) == n && len(s.BufferOffsets) == n && within(0, len(bufferKinds), s.BufferKinds...)
		var v int32
		for _, step := range s.BufferVars {
			v += step
			ok = ok && within(0, vars, v)
		}
	}
	if !ok {
		return errors.New("its parts do not belong together")
	}
	return nil
}
