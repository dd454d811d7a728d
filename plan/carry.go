package plan

import (
	"bytes"
	"context"
	"fmt"
	"regexp"
	"strings"
	"sync"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cast"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sources"
)

// CarryFrom is TransfersFrom for a new version p that is filled from the memory
// of a running one, or from a saved copy of that memory. It differs as follows.
//
//   - The lists hold only what rank receives. A rank that p lacks receives nothing.
//   - They cover all that workers may have written: also gradients, constants
//     that are surely the same, and tensors that both plans ignore.
//   - A tensor that lies as it did goes from each rank to itself, even if it is
//     partial. No transfer has a reduction.
//   - Where two dtypes differ, a plain cast of each element is right.
//   - A tensor that running cannot supply has no list, and is a key of rest.
//     Its value is nil if a checkpoint need not supply it either. It is the
//     reason otherwise, and also where running has the elements but they cannot
//     be taken safely.
func (p *Plan) CarryFrom(ctx context.Context, running *Plan, rank int) (lists []*TensorTransfers, rest map[string]error, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	l, err := newLister(work, running, p, rank, sources.Options{Carry: true, SameConstant: sameConstants(running, p)})
	if err != nil {
		return nil, nil, err
	}
	rest = map[string]error{}
	for i, t := range l.to.Tensors {
		if t.DType.Bits() == 0 {
			continue
		}
		a, why := l.carried(i)
		if why != nil {
			rest[t.Name()] = fmt.Errorf("tensor %q: %w", t.Name(), why)
			continue
		}
		if a == nil {
			rest[t.Name()] = nil
			continue
		}
		lists, err = l.appendLists(lists, i, a)
		if err != nil {
			return nil, nil, fmt.Errorf("tensor %q: %w", t.Name(), tooLarge(err))
		}
	}
	return lists, rest, nil
}

// carried returns the parts of the target's tensor i, or why it has none, or neither if it may go without.
func (l *lister) carried(i int) (*sources.Assembly, error) {
	a, err := l.find(i)
	if err == nil && a != nil {
		if err := l.checkPartial(i, a); err != nil {
			return nil, err
		}
		err = l.checkCasts(i, a)
	}
	if err == nil {
		return a, nil
	}
	if l.matcher.Required(i) || sources.IsUnsafe(err) || l.parted[i] != nil {
		return nil, err
	}
	return nil, nil
}

func (l *lister) checkCasts(i int, a *sources.Assembly) error {
	for _, part := range a.Parts {
		if to, from := l.to.Tensors[i].DType, l.from.Tensors[part.Tensor].DType; to != from {
			if _, err := cast.New(to, from); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkPartial refuses to move the terms of an unfinished reduction, unless each stays where it is.
func (l *lister) checkPartial(i int, a *sources.Assembly) error {
	for _, part := range a.Parts {
		if !l.to.isPartial(i) && !l.from.isPartial(part.Tensor) {
			continue
		}
		before, err := l.from.plan.originalLayout(l.from.vars[part.Tensor])
		if err != nil {
			return err
		}
		after, err := l.to.plan.originalLayout(l.to.vars[i])
		if err != nil {
			return err
		}
		if !part.Equal(reshard.Whole(after.Shape())) || !metered.Equal(l.work, before, after) {
			return fmt.Errorf("a partial tensor is carried only if every element stays where it is, but it goes from %s on %.200s to %s on %.200s",
				before, before.Mesh(), after, after.Mesh())
		}
	}
	return nil
}

func (m *model) isPartial(i int) bool {
	pl := m.place(i)
	return len(digit.Grid{Mesh: pl.layout.Mesh()}.Partials(pl.sharding.Partial)) > 0
}

// madeUp matches the names that exporters number or build from an op's, as in
// "val_12", "onnx::Mul_7", "/layer/Constant_output_0" and "model.lifted_tensor_3".
var madeUp = regexp.MustCompile(`[/:#@]|\d$`)

// sameConstants returns a test of whether two constants of one name are surely
// the same: the programs are, or their values, or the name is a module's own.
func sameConstants(from, to *Plan) func(target, source int) bool {
	sameProgram := sync.OnceValue(func() bool {
		if from.graph == to.graph {
			return true
		}
		a, errA := from.graph.packed()
		b, errB := to.graph.packed()
		return errA == nil && errB == nil && bytes.Equal(a, b)
	})
	// The matcher asks only once both models are built.
	return func(target, source int) bool {
		v, old := to.model.Load().vars[target], from.model.Load().vars[source]
		if value, before := to.variable(v).Value, from.variable(old).Value; len(value) > 0 && len(before) > 0 {
			return bytes.Equal(value, before)
		}
		name := to.name(v)
		return strings.Contains(name, ".") && !madeUp.MatchString(name) || sameProgram()
	}
}
