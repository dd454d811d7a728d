package transfer

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/inventory"
	"github.com/distattr/distattrd/internal/quant"
)

// partedWeights returns, by tensor, why a rank could not use its shard of a quantised weight of the target.
func (m *movers) partedWeights() map[int]error {
	allStated := func(int32) bool { return true }
	before, after := m.from.NewCutChecker(m.work, allStated), m.to.NewCutChecker(m.work, allStated)
	// A weight that the source's plan file declares may have been loaded with
	// reordered inputs, which its plan knows nothing of, if its cuts allow that.
	mayBeReordered := func(w *quant.Weight) bool {
		declared := m.from.Placed.Extra(m.from.Vars[w.Codes()]) != nil
		return w.Member(quant.Groups) != nil && declared && lacks(before, w, true) == ""
	}
	parted := map[int]error{}
	for _, w := range m.to.Weights {
		taken := m.matcher.WeightsFor(w)
		actOrder := w.ActOrder || slices.ContainsFunc(taken, func(source *quant.Weight) bool { return source.ActOrder })
		text := lacks(after, w, actOrder)
		if text == "" && slices.ContainsFunc(taken, mayBeReordered) {
			if ifReordered := lacks(after, w, true); ifReordered != "" {
				text = "only its checkpoint can show whether " + ifReordered
			}
		}
		if text == "" {
			continue
		}
		parted[w.Codes()] = errors.New(text)
		name := m.to.Tensors[w.Codes()].Name()
		for _, member := range w.Members[1:] {
			parted[member.Tensor] = fmt.Errorf("it is the %s of %q: %s", member.Role, name, text)
		}
	}
	return parted
}

// lacks says what some rank lacks of a weight whose inputs are reordered or not, or returns "".
func lacks(c *inventory.CutChecker, w *quant.Weight, actOrder bool) string {
	assumed := *w
	assumed.ActOrder = actOrder
	if fault, _ := c.Check(&assumed); fault != nil && fault.Lacks {
		return fault.Text
	}
	return ""
}
