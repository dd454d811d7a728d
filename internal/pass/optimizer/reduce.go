package optimizer

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/infer"
)

// This file has a graph's own gradients summed in the plan file's dtype for that.

// summing returns a route, in that dtype if it adds up terms.
func (t *trainer) summing(id int32) (int32, error) {
	route, dtype := t.table.Routes[id], t.file.Precision.Reduce
	if dtype == "" || !route.Reduces() {
		return id, nil
	}
	from, errFrom := t.table.As(route.From, dtype)
	to, errTo := t.table.As(route.To, dtype)
	if err := cmp.Or(errFrom, errTo); err != nil {
		return 0, err
	}
	return t.table.Route(from, to)
}

// convertSums changes the moves of the gradients, and of what those are only views or casts of.
func (t *trainer) convertSums(typed *infer.Result, gradients map[int32]int32) (err error) {
	if t.file.Precision.Reduce == "" || len(gradients) == 0 || len(t.out.Code) == 0 {
		return nil
	}
	g := t.out.Flat
	t.work.Hold(budget.Program, 100*len(t.out.Code))
	isGradient := make([]bool, len(g.Vars))
	for _, v := range gradients {
		isGradient[v] = true
	}
	for i, op := range slices.Backward(g.Ops) {
		handsOn := typed.Rules[i].ViewOrCast() && len(op.Out) == 1 && op.Out[0] >= 0 && op.In[0] >= 0
		if handsOn && isGradient[op.Out[0]] {
			isGradient[op.In[0]] = true
		}
	}
	t.out.Code = slices.Clone(t.out.Code)
	for i := range t.out.Code {
		in := &t.out.Code[i]
		if in.Kind != lowered.Transfer || !isGradient[in.Move.Var] {
			continue
		}
		t.work.Spend(budget.Reshards, 1000)
		in.Move = new(*in.Move)
		in.Move.Route, err = t.summing(in.Move.Route)
		if err != nil {
			return err
		}
	}
	return nil
}
