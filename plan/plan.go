package plan

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Plan is a finished plan. It is immutable and safe for concurrent use.
type Plan struct {
	graph *Graph
	// frozen is the record. The fields below it hold its parsed forms.
	frozen     *distattrv1.FrozenPlan
	meshes     distattr.Meshes
	places     []place
	extraNames map[string]int32

	editsOnce   sync.Once
	tensorEdits map[int32]*distattr.TensorAttr
	opEdits     map[int32]*distattr.OpAttr

	meshTextsOnce sync.Once
	meshTexts     []string

	readersOnce sync.Once
	readers     [][]int32 // per variable, the ops that read it

	// model is made by the first caller whose budget covers it.
	model atomic.Pointer[model]
}

// A place is a type with a sharding on a mesh. Plans have few distinct ones.
type place struct {
	tensorKind
	mesh     int32
	sharding distattr.Sharding
	// layout is nil, and bytes 0, if the shape is unknown.
	layout *distattr.Layout
	// bytes is the size of the largest shard.
	bytes int64
}

func newPlace(work *budget.Meter, kind tensorKind, index int32, m mesh.Mesh, s distattr.Sharding) (place, error) {
	pl := place{tensorKind: kind, mesh: index, sharding: s}
	if !kind.known() {
		return pl, nil
	}
	var err error
	if pl.layout, err = metered.NewLayout(work, m, kind.shape, s); err != nil {
		return pl, err
	}
	_, most := metered.Bounds(work, pl.layout)
	pl.bytes = kind.dtype.Bytes(product(most))
	return pl, nil
}

func product(shape []int64) int64 {
	n := int64(1)
	for _, size := range shape {
		n *= size
	}
	return n
}

// Graph returns the prepared program that p was made from.
func (p *Plan) Graph() *Graph { return p.graph }

// Spec returns the plan file that reproduces p, edits included.
func (p *Plan) Spec() *Spec { return p.frozen.Spec }

// Completed reports whether p came from Graph.Plan and not Graph.AsStated.
func (p *Plan) Completed() bool { return p.frozen.Completed }

// Summary returns the plan in figures.
func (p *Plan) Summary() *Summary { return p.frozen.Summary }

// Warnings lists what was made safe instead of being refused, and what looks unintended.
func (p *Plan) Warnings() []string { return p.frozen.Warnings }

// Mesh returns the plan file's mesh, or else the program's first.
func (p *Plan) Mesh() mesh.Mesh { return p.meshes[0] }

// meshText returns a mesh as text, which grows with its ranks unless they count up.
func (p *Plan) meshText(index int32) string {
	p.meshTextsOnce.Do(func() {
		for _, m := range p.meshes {
			p.meshTexts = append(p.meshTexts, m.String())
		}
	})
	return p.meshTexts[index]
}

// idsText returns a mesh's process ids as text.
func (p *Plan) idsText(index int32) string {
	if _, ids, listed := strings.Cut(p.meshText(index), "@"); listed {
		return ids
	}
	return p.meshes[index].IDsText()
}

// Ranks returns the process ids of all the plan's meshes, ascending.
func (p *Plan) Ranks() []int { return p.ranks(nil) }

func (p *Plan) ranks(work *budget.Meter) []int {
	var ids []int
	for _, m := range p.meshes {
		work.Hold(budget.Ranks, 40*m.Size())
		work.Spend(budget.Ranks, (50+10*m.NumAxes())*m.Size())
		ids = append(ids, m.ProcessIDs()...)
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

// Update returns the plan with edits added to its overrides, made again in the
// same way. An edit replaces any earlier one of the same tensor or op.
func (p *Plan) Update(ctx context.Context, edits ...*Edit) (*Plan, error) {
	spec := proto.CloneOf(p.Spec())
	// Ops are numbered below 0, to share a key with variables.
	target := func(e *Edit) (int32, error) {
		if e.Tensor != "" {
			return p.lookup(nil, e.Tensor)
		}
		i, err := p.graph.findOp(nil, e.Op)
		return -1 - i, err
	}
	// last holds the index of the last edit of each target.
	last, targets := map[int32]int{}, make([]int32, len(edits))
	for i, e := range edits {
		if err := checkEdit(e); err != nil {
			return nil, fmt.Errorf("edit %d: %w", i, err)
		}
		id, err := target(e)
		if err != nil {
			return nil, err
		}
		if extra := p.extra(id); extra != nil && (extra.Role == roleGradient || extra.Role == roleOptimizer) {
			return nil, fmt.Errorf("edit %d: tensor %q is the optimizer's, and follows its parameter; edit that, or the plan file's optimizer", i, e.Tensor)
		}
		last[id], targets[i] = i, id
	}
	spec.Overrides = slices.DeleteFunc(spec.Overrides, func(old *Edit) bool {
		id, _ := target(old)
		_, edited := last[id]
		return edited
	})
	for i, e := range edits {
		if last[targets[i]] == i && (e.TensorAttr != nil || e.OpAttr != nil) {
			spec.Overrides = append(spec.Overrides, e)
		}
	}
	return p.graph.build(ctx, spec, p.Completed())
}

// The roles of the tensors that an optimiser adds.
const (
	roleGradient  = "gradient"
	roleOptimizer = "optimizer"
)

// extra returns the tensor that the plan added as variable v, or nil for the program's own.
func (p *Plan) extra(v int32) *distattrv1.FrozenTensor {
	if i := int(v) - len(p.graph.flat.Vars); i >= 0 {
		return p.frozen.Extras[i]
	}
	return nil
}

// variable returns v's declaration. That of an extra has only its name.
func (p *Plan) variable(v int32) *program.Var {
	if e := p.extra(v); e != nil {
		return &program.Var{Name: e.Name}
	}
	return p.graph.flat.Vars[v].Var
}

func (p *Plan) name(v int32) string {
	if e := p.extra(v); e != nil {
		return e.Name
	}
	return p.graph.names[v]
}

func (p *Plan) role(v int32) string {
	if e := p.extra(v); e != nil {
		return e.Role
	}
	if p.graph.flat.Vars[v].GradientOf != "" {
		return roleGradient
	}
	return p.graph.flat.Vars[v].Role.String()
}

func (p *Plan) originalDims(v int32) []int {
	e := p.extra(v)
	if e == nil {
		return p.graph.flat.Vars[v].OriginalDims
	}
	var order []int
	for _, dim := range e.OriginalDims {
		order = append(order, int(dim))
	}
	return order
}

func (p *Plan) placeOf(v int32) *place { return &p.places[p.frozen.VarPlaces[v]] }

func (p *Plan) find(name string) (int32, bool) {
	v, ok := p.graph.find(name)
	if !ok {
		v, ok = p.extraNames[name]
	}
	return v, ok
}

func (p *Plan) lookup(work *budget.Meter, name string) (int32, error) {
	v, ok := p.find(name)
	if !ok {
		return 0, fmt.Errorf("tensor %q %w%s", name, ErrNotFound, suggest.HintAmong(work, name, p.allNames()))
	}
	return v, nil
}

// allNames lists the persistent tensors first, so that hints prefer them.
func (p *Plan) allNames() []string {
	var names []string
	for _, v := range p.graph.persistent {
		names = append(names, p.name(v))
	}
	for _, e := range p.frozen.Extras {
		names = append(names, e.Name)
	}
	for i, v := range p.graph.flat.Vars {
		if !v.Role.Persistent() {
			names = append(names, p.graph.names[i])
		}
	}
	return names
}
