package plan

import (
	"errors"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/mesh"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// Who chose a variable's sharding. Entry i of the plan file's shard is byPattern+i.
const (
	byNobody = iota
	byProgram
	byOverride
	byPattern
)

// A statement is a sharding that someone chose, in the stored dim order.
type statement struct {
	sharding distattr.Sharding
	// mesh indexes the draft's meshes. It is -1 where the attribute has none and nothing supplies one.
	mesh int32
	// named is the mesh that an attribute gave, which a pipeline may overrule.
	named mesh.Mesh
}

// annotate gathers what is stated, from the weakest source to the strongest.
func (d *draft) annotate() error {
	d.stated = make([]*statement, len(d.kinds))
	d.frozen.VarOrigins = make([]int32, len(d.kinds))
	declared := d.indexDeclared()
	for i, entry := range d.cfg.Shard {
		if err := d.applyPattern(i, entry, declared); err != nil {
			return at(d.cfg.Spec, "shard", i, err)
		}
	}
	for v, source := range d.graph.flat.Vars {
		if source.DistAttr != nil {
			if err := d.stateAttr(int32(v), source.DistAttr, byProgram); err != nil {
				return err
			}
		}
	}
	for i, op := range d.graph.flat.Ops {
		if op.DistAttr != nil {
			d.opAttrs[int32(i)] = op.DistAttr
		}
	}
	for i, edit := range d.cfg.Overrides {
		if err := d.applyEdit(edit); err != nil {
			return at(d.cfg.Spec, "overrides", i, err)
		}
	}
	for i := range d.graph.flat.Ops {
		if len(d.opAttrs) > 0 && d.opAttrs[int32(i)] != nil {
			d.meshIndex(d.opAttrs[int32(i)].Mesh())
		}
	}
	return nil
}

// meshIndex returns the index of a stated mesh, where none means the plan's.
func (d *draft) meshIndex(m mesh.Mesh) int32 {
	// A pipeline decides the stages itself, so a stage's mesh stands for the whole.
	if axes, whole := m.Axes(), d.cfg.mesh.Axes(); d.cfg.stageAxis >= 0 && len(axes) == len(whole) {
		if axes[d.cfg.stageAxis].Size = d.cfg.stages(); slices.Equal(axes, whole) {
			return 0
		}
	}
	known := len(d.meshes)
	i := d.addMesh(m)
	d.foreign = d.foreign || len(d.meshes) > known
	return max(i, 0)
}

// addMesh returns the index of m, which it lists if need be, or -1 for the zero Mesh.
func (d *draft) addMesh(m mesh.Mesh) int32 {
	known := len(d.meshes)
	d.work.Spend(budget.Ranks, 100*known)
	i := d.meshes.Index(m)
	if len(d.meshes) > known {
		metered.Mesh(d.work, m)
	}
	return int32(i)
}

// indexDeclared indexes the names of the plan file's own tensors.
func (d *draft) indexDeclared() *nameIndex {
	var names []string
	var vars []int32
	for i, extra := range d.frozen.Extras {
		names, vars = append(names, extra.Name), append(vars, int32(len(d.graph.flat.Vars)+i))
	}
	return &nameIndex{glob.NewIndex(names), vars}
}

func (d *draft) applyPattern(i int, entry *ShardPattern, declared *nameIndex) error {
	pattern, err := glob.Compile(d.work, entry.GetMatch())
	if err != nil {
		return err
	}
	found := slices.Concat(d.graph.match(d.work, entry.Match, pattern), declared.match(d.work, pattern))
	d.work.Spend(budget.Patterns, 10*len(found))
	if len(found) == 0 {
		return fmt.Errorf("pattern %q matches no tensor%s", entry.Match, suggest.HintWithin(d.work, pattern.Fragment(), d.allNames()))
	}
	parsed := map[int]*statement{} // by rank
	used := false
	for _, v := range found {
		if d.stated[v] != nil {
			continue
		}
		used = true
		rank := d.kinds[v].rank()
		if parsed[rank] == nil {
			metered.ShardingText(d.work, entry.Sharding)
			s, err := distattr.Parse(entry.Sharding, d.cfg.mesh, rank)
			if err != nil {
				return fmt.Errorf("pattern %q, on tensor %q of shape %v: %w", entry.Match, d.name(v), d.originalShape(v), err)
			}
			parsed[rank] = &statement{sharding: s}
		}
		st := parsed[rank]
		if order := d.originalDims(v); order != nil && (!d.renamed(v) || pattern.Match(d.work, originalNames(d.variable(v))...)) {
			st = &statement{sharding: distattr.Sharding{Dims: toStored(st.sharding.Dims, order), Partial: st.sharding.Partial}}
		}
		if err := d.state(v, st, int32(byPattern+i)); err != nil {
			return fmt.Errorf("pattern %q: %w", entry.Match, err)
		}
	}
	if !used {
		d.warn("shard: pattern %q has no effect, since earlier patterns match all that it does", entry.Match)
	}
	return nil
}

// renamed reports whether reports give v its original name. Its stored name then stands for the stored dim order.
func (p *Plan) renamed(v int32) bool {
	source := p.variable(v)
	return source.OriginalName != source.Name && source.OriginalName == p.name(v)
}

func (d *draft) originalShape(v int32) []int64 {
	return toOriginal(d.kinds[v].shape, d.originalDims(v))
}

func (d *draft) state(v int32, st *statement, origin int32) error {
	if kind := d.kinds[v]; st.mesh >= 0 && !kind.unranked {
		m, order := d.meshes[st.mesh], d.originalDims(v)
		original := st.sharding
		if len(original.Dims) == len(order) {
			original.Dims = toOriginal(original.Dims, order)
		}
		metered.Sharding(d.work, original)
		if err := original.Check(m, d.originalShape(v)); err != nil {
			return fmt.Errorf("tensor %q: %w", d.name(v), err)
		}
		if d.staged(v) && axesOf(st.sharding)&(1<<d.cfg.stageAxis) != 0 {
			return fmt.Errorf("tensor %q: axis %q is the pipeline's, so it cannot also cut a tensor", d.name(v), d.cfg.Pipeline.Axis)
		}
	}
	d.stated[v], d.frozen.VarOrigins[v] = st, origin
	return nil
}

// axesOf returns a bit for each axis that s uses.
func axesOf(s distattr.Sharding) (axes uint32) {
	for _, dim := range s.Dims {
		for _, p := range dim.Parts() {
			axes |= 1 << p.Axis
		}
	}
	for _, p := range s.Partial {
		axes |= 1 << p.Axis
	}
	return axes
}

func (d *draft) stateAttr(v int32, attr *distattr.TensorAttr, origin int32) error {
	st := &statement{attr.Sharding, d.meshIndex(attr.Mesh), attr.Mesh}
	if attr.Mesh.IsZero() && d.cfg.Mesh == "" && !d.frozen.Completed {
		st.mesh = -1
		if axesOf(attr.Sharding) != 0 {
			d.warn("tensor %q has a sharding but no mesh, so it counts as replicated", d.name(v))
		}
	}
	return d.state(v, st, origin)
}

func (d *draft) applyEdit(e *Edit) error {
	if err := checkEdit(e); err != nil {
		return err
	}
	if e.Tensor != "" {
		v, err := d.lookup(d.work, e.Tensor)
		if err != nil || e.TensorAttr == nil {
			return err
		}
		metered.TensorAttr(d.work, e.TensorAttr)
		attr, err := d.editedTensor(e, v, d.kinds[v])
		if err != nil {
			return err
		}
		return d.stateAttr(v, attr, byOverride)
	}
	i, err := d.graph.findOp(d.work, e.Op)
	if err != nil || e.OpAttr == nil {
		return err
	}
	metered.OpAttr(d.work, e.OpAttr)
	d.work.Spend(budget.Program, 500*(len(d.graph.flat.Ops[i].In)+len(d.graph.flat.Ops[i].Out)))
	d.opAttrs[i], err = d.editedOp(e, i, func(v int32) tensorKind { return d.kinds[v] })
	return err
}

func checkEdit(e *Edit) error {
	if (e.GetTensor() == "") == (e.GetOp() == "") || e.Tensor != "" && e.OpAttr != nil || e.Op != "" && e.TensorAttr != nil {
		return errors.New("an edit has either tensor and tensorAttr, or op and opAttr")
	}
	return nil
}

// editMeshes returns the list that an edit's mesh index refers to.
func (p *Plan) editMeshes() distattr.Meshes {
	if meshes := p.graph.flat.Program.Meshes; len(meshes) > 0 {
		return meshes
	}
	return p.meshes[:1]
}

// editedTensor returns the attribute that an edit gives v, in the stored dim
// order. An edit that names no mesh keeps the tensor's.
func (p *Plan) editedTensor(e *Edit, v int32, kind tensorKind) (*distattr.TensorAttr, error) {
	msg, meshes, source := e.TensorAttr, p.editMeshes(), p.variable(v)
	if msg.Mesh == nil {
		if meshes = p.meshes[:1]; source.DistAttr != nil && !source.DistAttr.Mesh.IsZero() {
			meshes = distattr.Meshes{source.DistAttr.Mesh}
		}
	}
	attr, err := distattr.TensorAttrFromProto(msg, meshes, kind.rank())
	if err != nil {
		return nil, fmt.Errorf("tensor %q: %w", e.Tensor, err)
	}
	var order []int
	if !p.renamed(v) || e.Tensor != source.Name {
		order = p.originalDims(v)
	}
	shape := toOriginal(kind.shape, order)
	if kind.unranked {
		shape = slices.Repeat([]int64{-1}, len(attr.Sharding.Dims))
	}
	if err := attr.Verify(shape); err != nil {
		return nil, fmt.Errorf("tensor %q: %w", e.Tensor, err)
	}
	return reorderAttr(attr, order), nil
}

// editedOp returns the attribute that an edit gives op i. An edit that names
// no mesh keeps the op's.
func (p *Plan) editedOp(e *Edit, i int32, kindOf func(int32) tensorKind) (*distattr.OpAttr, error) {
	op := p.graph.flat.Ops[i]
	operands := map[string]tensorKind{}
	for _, v := range slices.Concat(op.In, op.Out) {
		if v >= 0 {
			operands[p.graph.flat.Vars[v].Name] = kindOf(v)
		}
	}
	msg := e.OpAttr
	if msg.Mesh == nil && msg.ProcessMesh == nil {
		own := p.meshes[0]
		if op.DistAttr != nil && !op.DistAttr.Mesh().IsZero() {
			own = op.DistAttr.Mesh()
		}
		// As text, a range of ids stays short.
		msg = proto.CloneOf(msg)
		msg.ProcessMesh = &distattrv1.Mesh{Axes: own.String()}
	}
	attr, err := distattr.OpAttrFromProto(msg, p.editMeshes(), func(name string) int { return operands[name].rank() })
	if err == nil {
		err = attr.Verify(op.InputNames(), op.OutputNames(), func(name string) ([]int64, bool) {
			return operands[name].shape, !operands[name].unranked
		})
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", p.graph.flat.Label(i), err)
	}
	return attr, nil
}

// toStored reorders per-dim values from the original order, where stored dim i
// is original dim order[i]. A nil order changes nothing.
func toStored[T any](original []T, order []int) []T {
	if len(order) == 0 || len(original) == 0 {
		return original
	}
	stored := make([]T, len(order))
	for i, dim := range order {
		stored[i] = original[dim]
	}
	return stored
}

// toOriginal is the inverse of toStored.
func toOriginal[T any](stored []T, order []int) []T { return toStored(stored, inverse(order)) }

func inverse(order []int) []int {
	if len(order) == 0 {
		return nil
	}
	out := make([]int, len(order))
	for i, dim := range order {
		out[dim] = i
	}
	return out
}

// reorderAttr applies toStored to every per-dim field of attr.
func reorderAttr(attr *distattr.TensorAttr, order []int) *distattr.TensorAttr {
	if len(order) == 0 || attr == nil {
		return attr
	}
	out := attr.Clone()
	out.Sharding.Dims, out.DynamicDims = toStored(out.Sharding.Dims, order), toStored(out.DynamicDims, order)
	if out.BatchDim != 0 || out.Annotated&distattr.FieldBatchDim != 0 {
		out.BatchDim = inverse(order)[(out.BatchDim+len(order))%len(order)]
	}
	return out
}
