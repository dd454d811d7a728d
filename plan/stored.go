package plan

import (
	"slices"

	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
)

// asStored returns the analysis that suits a stored plan. A rule that is newer than the plan can give shapes
// to tensors that the plan has none for. The ops on those had no rule then, and get none now.
func (a *analysis) asStored(g *sharded.Graph) *analysis {
	var rules []*rule.Rule
	nextID := 0
	for _, r := range a.typed.Rules {
		nextID = max(nextID, r.ID+1)
	}
	for i, r := range a.typed.Rules {
		if !needsUnstoredShape(g, int32(i), r) {
			continue
		}
		if rules == nil {
			rules = slices.Clone(a.typed.Rules)
		}
		rules[i] = &rule.Rule{
			ID: nextID, In: make([]rule.Tensor, len(r.In)), Out: make([]rule.Tensor, len(r.Out)),
			Missing: true, MayAlias: r.SharesMemory(), Updates: r.Updates, Random: r.Random, NoGradient: r.NoGradient,
		}
		nextID++
	}
	if rules == nil {
		return a
	}
	stored, typed := *a, *a.typed
	typed.Rules = rules
	stored.typed = &typed
	return &stored
}

// needsUnstoredShape reports whether op i's rule has dims for an operand whose place has no shape.
func needsUnstoredShape(g *sharded.Graph, i int32, r *rule.Rule) bool {
	for k := range g.Flat.Ops[i].Operands() {
		if place := g.OperandPlace(i, k); place >= 0 && len(r.Operand(k).Dims) > 0 && !g.Places[place].Known() {
			return true
		}
	}
	return false
}
