package lowered

import (
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
)

// This file knows sequence parallelism by what it does: it gathers
// the rows of a tensor, for a product with a weight that the same ranks cut.

// GatheredRows returns the digits along which a route gathers, if that is all it does and it leaves the last dim alone.
func GatheredRows(table *sharded.Builder, id int32) digit.Set {
	route := &table.Routes[id]
	isOther := func(s sharded.Step) bool { return s.Kind != reshard.AllGather }
	if len(route.Steps) == 0 || slices.ContainsFunc(route.Steps, isOther) {
		return nil
	}
	from, to := table.Usage(route.From), table.Usage(route.To)
	if last := len(from.Dims) - 1; last < 1 || !slices.Equal(from.Dims[last], to.Dims[last]) {
		return nil
	}
	return from.Cut.Minus(to.Cut)
}

// WeightCuts returns the digits that cut the weights of op i, if it sums over the last dim of its input k.
// weights marks those among the variables.
func (p *Program) WeightCuts(table *sharded.Builder, weights []bool, r *rule.Rule, i int32, k int) (cuts digit.Set) {
	dims := r.In[k].Dims
	isSummed := func(factor int) bool { return r.Factors[factor].Reduces }
	if len(dims) == 0 || !slices.ContainsFunc(dims[len(dims)-1].Factors, isSummed) {
		return nil
	}
	for j, v := range p.Flat.Ops[i].In {
		if v >= 0 && weights[v] {
			cuts = cuts.Plus(table.Usage(p.OperandPlace(i, j)).Cut)
		}
	}
	return cuts
}
