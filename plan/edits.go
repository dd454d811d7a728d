package plan

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/planfile"
)

// Update returns the plan with edits added to its overrides, made again in the
// same way. An edit replaces any earlier one of the same tensor or op.
func (p *Plan) Update(ctx context.Context, edits ...*Edit) (*Plan, error) {
	// last holds the index of the last edit of each subject.
	last := map[subject]int{}
	subjects := make([]subject, len(edits))
	for i, e := range edits {
		if err := planfile.NewEdit(e).Check(); err != nil {
			return nil, fmt.Errorf("edit %d: %w", i, err)
		}
		s, err := subjectOf(p.frozen, e)
		if err != nil {
			return nil, err
		}
		if !s.isOp && p.frozen.Extra(s.index).OfOptimizer() {
			return nil, fmt.Errorf("edit %d: tensor %q is the optimizer's, and follows its parameter; "+
				"edit that, or the plan file's optimizer", i, e.Tensor)
		}
		last[s] = i
		subjects[i] = s
	}
	spec := proto.CloneOf(p.Spec())
	spec.Overrides = slices.DeleteFunc(spec.Overrides, func(old *Edit) bool {
		s, _ := subjectOf(p.frozen, old)
		_, edited := last[s]
		return edited
	})
	for i, e := range edits {
		if last[subjects[i]] == i && planfile.NewEdit(e).HasAttr() {
			spec.Overrides = append(spec.Overrides, e)
		}
	}
	return p.graph.build(ctx, spec, p.Completed())
}

// A subject is the tensor or op that an edit names.
type subject struct {
	isOp  bool
	index int32
}

func subjectOf(f *frozen.Plan, e *Edit) (subject, error) {
	if e.Tensor != "" {
		v, err := f.Lookup(nil, e.Tensor)
		return subject{index: v}, err
	}
	i, err := f.Flat.FindOp(nil, e.Op)
	return subject{isOp: true, index: i}, err
}

// edits holds the attributes that a plan's overrides give, by tensor and by op.
type edits struct {
	tensors map[int32]*distattr.TensorAttr
	ops     map[int32]*distattr.OpAttr
}

// readEdits ignores errors, since the overrides were checked when the plan was made.
func readEdits(f *frozen.Plan) *edits {
	read := &edits{map[int32]*distattr.TensorAttr{}, map[int32]*distattr.OpAttr{}}
	target := planfile.EditTarget{Roster: f.Roster, Mesh: f.Meshes[0], TypeOf: f.TypeOf}
	for _, msg := range f.Spec.Overrides {
		e := planfile.NewEdit(msg)
		if e.Check() != nil || !e.HasAttr() {
			continue
		}
		switch s, err := subjectOf(f, msg); {
		case err != nil:
		case s.isOp:
			read.ops[s.index], _ = e.OpAttr(nil, target, s.index)
		default:
			read.tensors[s.index], _ = e.TensorAttr(nil, target, s.index)
		}
	}
	return read
}

// statedOpAttr returns the attribute that an override or the program gives op i, or nil.
func (p *Plan) statedOpAttr(i int32) *distattr.OpAttr {
	return cmp.Or(p.edits().ops[i], p.graph.flat.Ops[i].DistAttr)
}
