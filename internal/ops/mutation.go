package ops

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/rule"
)

// guardMutations looks after ops that write into their first input under a new
// name. The two names are one value. A write to a resharded copy would not
// reach other views of it, so if one is used afterwards, all of them stay whole.
func (n *inferrer) guardMutations() {
	g := n.graph
	if !slices.ContainsFunc(g.Ops, func(op flat.Op) bool { return mutates(op.Type) }) {
		return
	}
	lastUse := make([]int, len(g.Vars))
	for i, op := range g.Ops {
		for _, v := range op.In {
			if v >= 0 {
				lastUse[v] = i
			}
		}
	}
	// A family is the variables that share memory. Those of one value have the same first name.
	type family struct {
		members []int32
		whole   bool
	}
	families, firstName := map[int32]*family{}, map[int32]int32{}
	for i, op := range g.Ops {
		if len(op.In) == 0 || len(op.Out) == 0 || op.In[0] < 0 || slices.Contains(op.Out, -1) || n.Rules[i].View == rule.Copies && !mutates(op.Type) {
			continue
		}
		in := op.In[0]
		if families[in] == nil {
			families[in], firstName[in] = &family{members: []int32{in}}, in
		}
		f := families[in]
		for _, v := range op.Out {
			families[v], firstName[v] = f, v
		}
		if mutates(op.Type) {
			n.work.Spend(budget.Program, 30*len(f.members))
			f.whole = f.whole || slices.ContainsFunc(f.members, func(v int32) bool {
				return firstName[v] != firstName[in] && (lastUse[v] > i || g.Vars[v].Result || g.Vars[v].Writes == 0)
			})
			if firstName[op.Out[0]] = firstName[in]; n.value(in).plain == n.value(op.Out[0]).plain {
				n.Ties = append(n.Ties, [2]int32{in, op.Out[0]})
			}
		}
		f.members = append(f.members, op.Out...)
	}
	for v := range int32(len(g.Vars)) {
		if f := families[v]; f != nil && f.whole {
			n.Whole = append(n.Whole, v)
		}
	}
}
