package spmd

import (
	"slices"

	"github.com/distattr/distattrd/internal/strategy"
)

// placeReductions finds where each partial value is cheapest to reduce, and
// reports whether that is anywhere earlier than the forward sweep carried it. Outside
// routed experts, a partial value passes only to a sole reader. Its paths then form trees, and this is exact.
func (a *attempt) placeReductions() (changed bool) {
	before := a.bytesToReduceBefore()
	// goesOn marks the values that stay partial through their reader, and inResult those that end in a result.
	goesOn := make([]bool, len(a.graph.Vars))
	inResult := make([]bool, len(a.graph.Vars))
	for i, op := range slices.Backward(a.graph.Ops) {
		inputs := a.carriedInputs(i)
		if len(inputs) == 0 {
			continue
		}
		out, after := op.Out[0], a.firstOutput(i).Bytes
		inResult[out] = inResult[out] || a.graph.Vars[out].Result
		// On a tie a result is reduced late, so that it can share a bucket with others.
		cheaperBefore := before[i] < after || before[i] == after && !inResult[out]
		early := cheaperBefore && !goesOn[out] && a.needsReducing(out)
		for _, v := range inputs {
			a.mustReduce[v] = early
			goesOn[v] = !early
			inResult[v] = inResult[out]
		}
		changed = changed || early
	}
	return changed
}

// bytesToReduceBefore returns, per op, the fewest bytes to reduce so that nothing partial reaches it.
func (a *attempt) bytesToReduceBefore() []int64 {
	before := make([]int64, len(a.graph.Ops))
	// fewest holds the same per variable, which may also be reduced itself.
	fewest := make([]int64, len(a.graph.Vars))
	for v := range fewest {
		fewest[v] = a.layoutOf(int32(v)).Bytes
	}
	for i, op := range a.graph.Ops {
		for _, v := range a.carriedInputs(i) {
			before[i] += fewest[v]
		}
		if before[i] == 0 {
			continue
		}
		passed, _ := a.decided[i].PassedPartials()
		if gives := a.firstOutput(i); slices.Equal(gives.Partial, passed) {
			fewest[op.Out[0]] = min(gives.Bytes, before[i])
		}
	}
	return before
}

// carriedInputs lists the partial inputs that stay partial through op i, and could be reduced before it instead.
func (a *attempt) carriedInputs(i int) (inputs []int32) {
	passed, through := a.decided[i].PassedPartials()
	if len(passed) == 0 || a.stated.Ops[int32(i)] != nil {
		return nil
	}
	for _, k := range through {
		if v := a.graph.Ops[i].In[k]; v >= 0 && len(a.layoutOf(v).Partial) > 0 && !a.mustReduce[v] {
			inputs = append(inputs, v)
		}
	}
	return inputs
}

// needsReducing is false for a variable that is stated to be partial, or stays so with no reader.
func (a *attempt) needsReducing(v int32) bool {
	if stated := a.targetOf(v).Layout; stated != nil && len(stated.Partial) > 0 {
		return false
	}
	return a.flow.Readers[v] > 0 || len(a.layoutOf(v).Partial) == 0
}

func (a *attempt) firstOutput(i int) *strategy.Layout {
	return a.decided[i].Operands[len(a.graph.Ops[i].In)]
}
