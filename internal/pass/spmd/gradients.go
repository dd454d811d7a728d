package spmd

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/strategy"
	"github.com/distattr/distattrd/program"
)

// This file has a graph's own backward pass give each gradient the cuts with which the forward pass used its weight.
// Op by op it may seem cheaper to scatter the gradient afterwards, where what that avoids has to be gathered anyway.

// gradientCuts returns the cuts that each variable should have on its way to a gradient, or nil if all have them.
func (a *attempt) gradientCuts() map[int32]*strategy.Layout {
	cuts, missed := map[int32]*strategy.Layout{}, false
	for gradient, parameter := range a.flow.Gradients {
		own := a.layoutOf(parameter)
		used := a.layouts.Gathered(own, a.fsdp[own.Mesh])
		if !a.whole(used) {
			missed = a.followGradient(gradient, a.layouts.CutLike(used, a.typed.TypeOf[gradient]), cuts) || missed
		}
	}
	if !missed {
		return nil
	}
	return cuts
}

// followGradient notes the cuts of v, and of the terms of which it is a view, a cast or a
// sum. It reports whether some op missed them.
func (a *attempt) followGradient(v int32, l *strategy.Layout, cuts map[int32]*strategy.Layout) (missed bool) {
	i := a.graph.Vars[v].Writer
	if i < 0 || cuts[v] != nil || len(a.graph.Ops[i].Bodies) > 0 || a.graph.Ops[i].Phase != program.Backward {
		return false
	}
	a.work.Hold(budget.Propagation, 50)
	cuts[v] = l
	op, r := &a.graph.Ops[i], a.typed.Rules[i]
	output := len(op.In) + slices.Index(op.Out, v)
	missed = a.layouts.Misses(a.decided[i].Operands[output], l)
	isSum := r.Elementwise && len(r.Linear) == 1 && len(r.Linear[0]) == len(op.In)
	if !r.ViewOrCast() && !isSum {
		return missed
	}
	for k, input := range a.implied(i, output, l)[:len(op.In)] {
		if input != nil && a.flow.Readers[op.In[k]] == 1 {
			missed = a.followGradient(op.In[k], input, cuts) || missed
		}
	}
	return missed
}
