package plan

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/sources"
)

// A cutChecker checks the cuts of a model's quantised weights, once for each that are alike.
type cutChecker struct {
	*model
	work   *budget.Meter
	stated func(v int32) bool
	// sound holds the keys of weights that have no fault.
	sound map[string]bool
}

func newCutChecker(work *budget.Meter, m *model, stated func(v int32) bool) *cutChecker {
	return &cutChecker{m, work, stated, map[string]bool{}}
}

// check returns a weight's fault or nil, and a key that is equal for weights that lie alike.
func (c *cutChecker) check(w *quant.Weight) (*quant.Fault, string) {
	c.work.Spend(budget.Program, 3000*len(w.Members))
	key := fmt.Append(nil, w.Layout, w.ActOrder, w.Guessed)
	for _, member := range w.Members {
		key = fmt.Append(c.layoutKey(key, member.Tensor), member.Role, member.Links, c.stated(c.vars[member.Tensor]))
	}
	if c.sound[string(key)] {
		return nil, string(key)
	}
	var placed []quant.Placed
	for _, member := range w.Members {
		v := c.vars[member.Tensor]
		l, err := c.plan.originalLayout(v)
		if err != nil || !listable(l) || member.Role.Essential() && c.plan.movedBeforeUse(v) {
			return nil, string(key)
		}
		placed = append(placed, quant.Placed{Name: c.plan.name(v), Layout: l, Stated: c.stated(v)})
	}
	fault := w.CheckCuts(c.work, placed)
	c.sound[string(key)] = fault == nil
	return fault, string(key)
}

// movedBeforeUse reports whether v need not lie as it is used: an op reads it,
// and is given it as its rule requires, or fsdp gathers it.
func (p *Plan) movedBeforeUse(v int32) bool {
	if p.extra(v) == nil {
		p.readersOnce.Do(p.findReaders)
		if len(p.readers[v]) > 0 {
			return true
		}
	}
	pl := p.placeOf(v)
	for _, dim := range pl.sharding.Dims {
		for _, part := range dim.Parts() {
			if slices.Contains(p.Spec().Fsdp, p.meshes[pl.mesh].Axis(part.Axis).Name) {
				return true
			}
		}
	}
	return false
}

// partedWeights returns, by tensor, why a rank could not use its shard of a quantised weight of the target.
func partedWeights(work *budget.Meter, from, to *model, matcher *sources.Matcher) map[int]error {
	allStated := func(int32) bool { return true }
	before, after := newCutChecker(work, from, allStated), newCutChecker(work, to, allStated)
	parted := map[int]error{}
	for _, w := range to.Weights {
		taken := matcher.WeightsFor(w)
		actOrder := w.ActOrder || slices.ContainsFunc(taken, func(source *quant.Weight) bool { return source.ActOrder })
		text := after.lacks(w, actOrder)
		if text == "" && slices.ContainsFunc(taken, before.mayBeReordered) {
			text = after.lacks(w, true)
			if text != "" {
				text = "only its checkpoint can show whether " + text
			}
		}
		if text == "" {
			continue
		}
		parted[w.Codes()] = errors.New(text)
		for _, member := range w.Members[1:] {
			parted[member.Tensor] = fmt.Errorf("it is the %s of %q: %s", member.Role, to.Tensors[w.Codes()].Name(), text)
		}
	}
	return parted
}

// lacks says what some rank lacks of a weight whose inputs are reordered or not, or returns "".
func (c *cutChecker) lacks(w *quant.Weight, actOrder bool) string {
	assumed := *w
	assumed.ActOrder = actOrder
	if fault, _ := c.check(&assumed); fault != nil && fault.Lacks {
		return fault.Text
	}
	return ""
}

// mayBeReordered reports whether w could have been loaded with reordered inputs
// that its plan knows nothing of: the plan file declares it, and its cuts allow that.
func (c *cutChecker) mayBeReordered(w *quant.Weight) bool {
	return w.Member(quant.Groups) != nil && c.plan.extra(c.vars[w.Codes()]) != nil && c.lacks(w, true) == ""
}
