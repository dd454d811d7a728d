package attention

import (
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/rule"
)

// This file finds the attention that an export spells out although PyTorch ran it fused. A joint graph that was
// exported on a CPU shows it: the gradient is one fused op, which has no use for the scores.

// findFused marks the tensors between the inputs of a fused gradient and the result that it is given.
func (f *finder) findFused(backward int32) {
	op := &f.graph.Ops[backward]
	if len(op.In) < 5 || slices.Contains(op.In[:4], -1) {
		return
	}
	inside := map[int32]bool{} // by op: whether it depends on the queries, keys or values
	for _, v := range op.In[4:] {
		f.dependsOn(op.In[1:4], v, inside)
	}
	maps.DeleteFunc(inside, func(_ int32, depends bool) bool { return !depends })
	members := slices.Sorted(maps.Keys(inside))
	isSoftmax := func(i int32) bool { return f.typed.Rules[i].Meaning.Does == rule.Normalizes }
	if !slices.ContainsFunc(members, isSoftmax) {
		return
	}
	f.Fused++
	result := f.shape(op.In[0])
	// stored marks what something else reads, and what that is a view of.
	stored := map[int32]bool{}
	for _, i := range slices.Backward(members) {
		for _, v := range f.graph.Ops[i].Out {
			isOutside := func(reader int32) bool {
				// In place of a number for each query, such an export gives the gradient all the scores.
				return !inside[reader] && (reader != backward || slices.Equal(f.shape(v), result)) && !f.isIdle(reader)
			}
			if v < 0 {
				continue
			}
			if !stored[v] && !f.graph.IsReturned(v) && !slices.ContainsFunc(f.graph.Readers(v), isOutside) {
				f.Unstored[v] = true
			} else if f.typed.Rules[i].View != rule.Copies {
				stored[f.graph.Ops[i].In[0]] = true
			}
		}
	}
}

// isIdle reports whether op i gives nothing, as an assertion does.
func (f *finder) isIdle(i int32) bool { return len(f.graph.Ops[i].Out) == 0 }

// dependsOn reports whether v is one of some inputs or is worked out from one, and notes that for each op on the way.
func (f *finder) dependsOn(inputs []int32, v int32, ops map[int32]bool) bool {
	if v < 0 || slices.Contains(inputs, v) {
		return v >= 0
	}
	i := f.graph.Vars[v].Writer
	isBefore := func(input int32) bool { return f.graph.Vars[input].Writer < i }
	if depends, visited := ops[i]; visited || len(ops) >= maxOps || !slices.ContainsFunc(inputs, isBefore) {
		return depends
	}
	f.work.Spend(budget.Program, 300*f.graph.Ops[i].Operands())
	ops[i] = false
	for _, input := range f.graph.Ops[i].In {
		ops[i] = f.dependsOn(inputs, input, ops) || ops[i]
	}
	return ops[i]
}
