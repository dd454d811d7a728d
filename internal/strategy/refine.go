package strategy

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/rule"
)

// Refine returns c with whichever further cuts bring its outputs nearer their
// goals, without leaving more to reduce or to exchange. A goal is nil where any layout will do.
// It returns c itself if there is no such cut, and otherwise a choice that has no
// Results or Score.
func (c *Choice) Refine(goals []*Layout) *Choice {
	t, r, best := c.assignment.Layouts, c.assignment.rule, c
	for k, goal := range goals {
		if goal == nil {
			continue
		}
		goal = t.On(goal, c.Mesh())
		for i, dim := range r.Out[k].Dims {
			a := best.assignment.clone()
			// The outputs of a split are cut together or not at all, so offer the others' goals too.
			for j, other := range goals {
				t.work.Spend(budget.Propagation, 10+10*len(r.Out[j].Dims))
				if other != nil && j != k && hasSibling(r, dim, j) {
					a.adopt(len(r.In)+j, t.On(other, a.mesh))
				}
			}
			a.offerDim(dim, goal.Dims[i])
			if !a.sameStatistics(best.assignment) {
				continue
			}
			if operands := a.operands(); best.nearer(operands, goals) {
				best = &Choice{assignment: a, Operands: operands, Impl: a.impl(), Finding: c.Finding}
			}
		}
	}
	return best
}

// hasSibling reports whether output j has another segment of the concatenated dim that dim is a segment of.
func hasSibling(r *rule.Rule, dim rule.Dim, j int) bool {
	return slices.ContainsFunc(r.Out[j].Dims, func(d rule.Dim) bool {
		return len(d.Factors) == 1 && len(dim.Factors) == 1 && d.Factors[0] != dim.Factors[0] &&
			r.Factors[d.Factors[0]].Group == r.Factors[dim.Factors[0]].Group
	})
}

// nearer reports whether operands differ from c's, and only by cuts that the
// goals have. It puts back the layouts of partial inputs that are not read.
func (c *Choice) nearer(operands, goals []*Layout) (changed bool) {
	t, r := c.assignment.Layouts, c.assignment.rule
	for k, l := range operands {
		old, input := c.Operands[k], k < len(r.In)
		if l == nil || l == old {
			continue
		}
		if input && r.In[k].Use == rule.Shaped && t.Reduced(old) == l {
			operands[k] = old
			continue
		}
		changed = true
		if !slices.Equal(l.Partial, old.Partial) || !t.Contains(l, old) {
			return false
		}
		g := t.grid(l.Mesh)
		for i, dim := range l.Dims {
			switch {
			case identical(dim, old.Dims[i]):
			case input:
				// An input is not worth cutting in only some of its segments.
				if dim.Odd != nil && !segmentsCutAlike(g, dim.Odd) {
					return false
				}
			case goals[k-len(r.In)] != nil:
				goal, size := t.On(goals[k-len(r.In)], l.Mesh).Dims[i], t.shape(l)[i]
				if !g.Contains(g.Union(old.Dims[i], goal, size, nil), dim, size) {
					return false
				}
			}
		}
	}
	return changed
}
