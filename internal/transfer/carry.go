package transfer

import (
	"bytes"
	"fmt"
	"regexp"
	"strings"
	"sync"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cast"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sources"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// Carry lists what a rank receives to fill a new version from the memory of a
// running one, as plan.Plan.CarryFrom describes. sameProgram reports whether the
// two are plans of one program.
func Carry(
	work *budget.Meter, from, to Side, rank int, sameProgram func() bool,
) (lists []*distattrv1.TensorTransfers, rest map[string]error, err error) {
	o := sources.Options{Carry: true, SameConstant: sameConstants(from, to, sync.OnceValue(sameProgram))}
	l, err := newLister(work, from, to, rank, o)
	if err != nil {
		return nil, nil, err
	}
	rest = map[string]error{}
	for i, t := range to.Tensors {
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
		if !l.to.IsPartial(i) && !l.from.IsPartial(part.Tensor) {
			continue
		}
		before, err := l.from.Layout(part.Tensor)
		if err != nil {
			return err
		}
		after, err := l.to.Layout(i)
		if err != nil {
			return err
		}
		if !part.Equal(reshard.Whole(after.Shape())) || !metered.Equal(l.work, before, after) {
			return fmt.Errorf("a partial tensor is carried only if every element stays where it is, "+
				"but it goes from %s on %s to %s on %s",
				before, brief.IDs(before.Mesh().String(), 200), after, brief.IDs(after.Mesh().String(), 200))
		}
	}
	return nil
}

// madeUp matches the names that exporters number or build from an op's, as in
// "val_12", "onnx::Mul_7", "/layer/Constant_output_0" and "model.lifted_tensor_3".
var madeUp = regexp.MustCompile(`[/:#@]|\d$`)

// sameConstants returns a test of whether two constants of one name are surely
// the same: their values are, or the name is a module's own, or the programs are the same.
func sameConstants(from, to Side, sameProgram func() bool) func(target, source int) bool {
	return func(target, source int) bool {
		value, before := to.Placed.Var(to.Vars[target]).Value, from.Placed.Var(from.Vars[source]).Value
		if len(value) > 0 && len(before) > 0 {
			return bytes.Equal(value, before)
		}
		name := to.Placed.Name(to.Vars[target])
		return strings.Contains(name, ".") && !madeUp.MatchString(name) || sameProgram()
	}
}
