package experts

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/rule"
)

// This file finds the experts whose matrices are looked up, one for each row. Every tensor of such
// a region is a shard of the graph's while it is at home, so it may end anywhere.

// maxBatchedOps bounds how far a region is followed from its lookups.
const maxBatchedOps = 256

// batchedRegion returns the region that op i starts, if it looks up a matrix for each of a list of indexes.
func (f *finder) batchedRegion(i int32) *Region {
	op := &f.graph.Ops[i]
	l, ok := lookupOf(f.typed.Rules[i])
	if !ok || l.writes || !f.flow.Weight[op.In[0]] || len(f.shape(op.In[0])) != 3 {
		return nil
	}
	ids := op.In[l.indices]
	if len(f.shape(ids)) != 1 || !f.hasOneValue(ids) || f.typed.Static[ids] {
		return nil
	}
	region := &Region{IDs: ids, Key: ids, Rows: f.shape(ids)[0], Experts: f.shape(op.In[0])[0], PerToken: 1}
	members := f.lookupsOfExperts(region, i)
	if len(members) == 0 || members[0].Op != i {
		return nil
	}
	joined := map[int32]bool{}
	for _, m := range members {
		joined[m.Op] = true
	}
	for next := 0; next < len(members) && len(members) < maxBatchedOps; next++ {
		f.eachNeighbour(&members[next], func(j int32, factor int) {
			if j > i && !joined[j] && f.canJoin(j, i) && isRowWise(f.typed.Rules[j], factor) {
				joined[j] = true
				members = append(members, f.member(j, pinRows(factor), region.Rows))
			}
		})
	}
	slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.Op, b.Op) })
	region.Members = members
	f.chooseSides(region)
	region.Members = slices.DeleteFunc(region.Members, func(m Member) bool { return !m.Away })
	return region
}

// lookupsOfExperts returns the ops, from first on, that read a weight or add to a gradient at the region's experts.
func (f *finder) lookupsOfExperts(region *Region, first int32) (members []Member) {
	for _, i := range slices.Compact(slices.Clone(f.graph.Readers(region.Key))) {
		f.work.Spend(budget.Program, 200)
		op := &f.graph.Ops[i]
		l, ok := lookupOf(f.typed.Rules[i])
		if !ok || i < first || op.In[l.indices] != region.Key || f.shape(op.In[0])[0] != region.Experts {
			continue
		}
		if f.canJoin(i, first) && (l.adds || !l.writes && f.flow.Weight[op.In[0]]) {
			p := pinRows(l.rows)
			p.experts = l.table
			members = append(members, f.member(i, p, region.Rows))
		}
	}
	return members
}

// eachNeighbour visits the ops that write or read one of a member's tensors of
// rows, with their own factor for the rows.
func (f *finder) eachNeighbour(m *Member, visit func(op int32, factor int)) {
	for k := range f.graph.Ops[m.Op].Operands() {
		v, dim := f.graph.Ops[m.Op].Operand(k), m.Rule.PinnedDim(k, rule.Rows)
		if dim < 0 {
			continue
		}
		if i := f.graph.Vars[v].Writer; i >= 0 {
			visit(i, soleFactor(&f.typed.Rules[i].Out[slices.Index(f.graph.Ops[i].Out, v)], dim))
		}
		for _, i := range f.graph.Readers(v) {
			f.work.Spend(budget.Program, 200)
			visit(i, soleFactor(&f.typed.Rules[i].In[slices.Index(f.graph.Ops[i].In, v)], dim))
		}
	}
}
