package spmd

import (
	"slices"

	"github.com/distattr/distattrd/internal/strategy"
)

// This file runs attention whose sequence is cut in the other of its two ways. Op by op, each rank gathers the keys
// and values. It may instead trade its part of the sequence for a part of the heads, and trade back afterwards.

// tradeHeads returns how op i runs if it opens an attention, and trades. d is how it runs if it does not.
func (a *attempt) tradeHeads(i int32, op *strategy.Op, d *decision) *decision {
	if op.Rule.Meaning.Does == 0 {
		return d
	}
	region := a.attentions[i]
	if region == nil || i != region.Open || a.stated.Ops[i] != nil {
		return d
	}
	queries, keys := d.Operands[region.Queries], op.Operands[region.Queries+1].Have
	sequence := len(queries.Dims) - 2
	along := a.layouts.Digits(queries).Minus(a.layouts.Digits(d.Operands[region.Queries+1]))
	if queries.Dims[sequence].Whole() || along.Axes()&a.layouts.Digits(keys).Axes() == 0 {
		return d
	}
	byHeads := a.layouts.MoveCut(queries, sequence, sequence-1)
	if byHeads == nil || a.exportWouldGather(queries, keys, along.Size()) {
		return d
	}
	a.couldTrade = true
	if !a.trades {
		return d
	}
	op.Operands[region.Queries].Stated = byHeads
	traded := a.decide(op)
	if traded.Score.Broken > 0 {
		op.Operands[region.Queries].Stated = nil
		return d
	}
	a.traded[region] = queries
	return traded
}

// exportWouldGather reports, for a config's graph whose sequence is cut so many ways, that the model's export would
// gather the keys and values rather than trade the sequence for heads. The config then does the same.
//
// An export repeats the keys and values for each query head, so its trade moves four tensors of the queries' size,
// and of each a rank receives 1/ways of what gathering it would bring. Gathering moves two of the keys' size.
func (a *attempt) exportWouldGather(queries, keys *strategy.Layout, ways int64) bool {
	q, k := a.typed.Types[queries.Type].Shape, a.typed.Types[keys.Type].Shape
	if a.graph.Program.Build == nil || len(q) != 4 || len(k) != 4 {
		return false
	}
	return k[1] < q[1] && 2*q[1] >= ways*k[1]
}

// tradeBack returns the layout of output k of op i, given the one that it would have.
func (a *attempt) tradeBack(i int32, k int, op *strategy.Op, result *strategy.Layout) *strategy.Layout {
	if len(a.traded) == 0 {
		return result
	}
	region := a.attentions[i]
	queries, inputs := a.traded[region], len(a.graph.Ops[i].In)
	switch {
	case queries == nil || i != region.Close || op.Operands[inputs+k].Want.Layout != nil:
		return result
	case region.Backward && k < 3:
		// The gradients of the queries, keys and values go on as those came.
		input := a.graph.Ops[i].In[region.Queries+k]
		sequence := len(result.Dims) - 2
		if !slices.Equal(a.typed.Type(input).Shape, a.typed.Types[result.Type].Shape) || k > 0 && !region.SelfAttends {
			return result
		}
		return a.layouts.CutAs(result, sequence, queries, len(queries.Dims)-2)
	case !region.Backward && k == 0:
		return a.layouts.CutAs(result, len(result.Dims)-2, queries, len(queries.Dims)-2)
	}
	return result
}
