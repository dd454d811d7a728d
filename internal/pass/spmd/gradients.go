package spmd

import (
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/strategy"
	"github.com/distattr/distattrd/program"
)

// This file looks after a graph's own backward pass under sequence parallelism. Op by op, it seems cheaper to
// leave a gradient cut and to scatter the weight's gradient. But the gradient has to be gathered anyway.

// gradientRounds bounds how often propagation starts again. One round may show a gather that the next moves.
const gradientRounds = 2

// gatherGradients returns a solution with the layouts that this file proposes, as far as they make it cheaper.
func (p *problem) gatherGradients(best *attempt) *attempt {
	for range gradientRounds {
		hints := maps.Clone(best.hints)
		for i, op := range p.graph.Ops {
			if op.Phase == program.Backward {
				best.proposeGathers(i, hints)
			}
		}
		for gradient, parameter := range p.flow.Gradients {
			best.proposeTable(gradient, parameter, hints)
		}
		if len(hints) == len(best.hints) {
			break
		}
		other := p.solve(best.mayMoveCuts, hints)
		if !cost.Less(other.totalCost(), best.totalCost()) {
			break
		}
		best = other
	}
	return best
}

// isOpen reports whether variable v is an activation of the backward pass, with nothing to say what its layout is.
func (a *attempt) isOpen(v int32) bool {
	if v < 0 || a.graph.Vars[v].Writer < 0 || a.graph.Ops[a.graph.Vars[v].Writer].Phase != program.Backward {
		return false
	}
	return !a.flow.Weight[v] && !a.flow.Rewritten[a.flow.Class[v]] && a.wanted(v).Layout == nil
}

// proposeGathers has what op i gathers made whole earlier: before a transpose reads it too, or before it is widened.
func (a *attempt) proposeGathers(i int, hints map[int32]*strategy.Layout) {
	transposes := func(reader int32) bool { return a.typed.Rules[reader].View == rule.Strided }
	for k, v := range a.graph.Ops[i].In {
		need := a.decided[i].Operands[k]
		if need == nil || need == a.layoutOf(v) || !a.isOpen(v) {
			continue
		}
		if have := a.layoutOf(v); len(have.Partial)+len(need.Partial) > 0 || !a.layouts.Contains(have, need) {
			continue
		}
		// An axis that cuts nothing else of the op's, as data parallelism's does not, may yet stay.
		need = a.layouts.Gathered(a.layoutOf(v), a.axesBesides(i, k))
		if need == a.layoutOf(v) {
			continue
		}
		if slices.ContainsFunc(a.graph.Readers(v), transposes) {
			hints[v] = need
		} else if source := a.narrowSource(v); source >= 0 {
			hints[source] = a.layouts.CutLike(need, a.typed.TypeOf[source])
		}
	}
}

// axesBesides returns a bit for each axis that some inputs of op i have and keep, and that its input k is not cut by.
func (a *attempt) axesBesides(i, k int) (axes uint32) {
	axesOf := func(l *strategy.Layout) uint32 { return digit.Cover(a.layouts.Spans(l)...).Axes() }
	operands := a.decided[i].Operands
	for j, v := range a.graph.Ops[i].In {
		if operands[j] != nil {
			axes |= axesOf(operands[j]) & axesOf(a.layoutOf(v))
		}
	}
	return axes &^ axesOf(operands[k])
}

// narrowSource returns a tensor of a narrower dtype that v is an element-wise function of, or -1.
// Nothing else may read what lies between them.
func (a *attempt) narrowSource(v int32) int32 {
	for a.isOpen(v) && a.flow.Readers[v] == 1 {
		writer, t := a.graph.Vars[v].Writer, a.typed.Type(v)
		op, r := &a.graph.Ops[writer], a.typed.Rules[writer]
		if r.Converts && a.isOpen(op.In[0]) && a.typed.Type(op.In[0]).DType.Bits() < t.DType.Bits() {
			return op.In[0]
		}
		full := slices.DeleteFunc(slices.Clone(op.In), func(in int32) bool {
			return in < 0 || !slices.Equal(a.typed.Type(in).Shape, t.Shape)
		})
		if !r.Elementwise || len(full) != 1 {
			break
		}
		v = full[0]
	}
	return -1
}

// proposeTable cuts the table in which a lookup's gradient is added up as the lookup had its own.
func (a *attempt) proposeTable(gradient, parameter int32, hints map[int32]*strategy.Layout) {
	g := a.graph
	writer := g.Vars[gradient].Writer
	if writer >= 0 && a.typed.Rules[writer].Converts && g.Ops[writer].In[0] >= 0 {
		writer = g.Vars[g.Ops[writer].In[0]].Writer
	}
	if writer < 0 || len(a.typed.Rules[writer].Lookups) == 0 || len(a.firstOutput(int(writer)).Partial) == 0 {
		return
	}
	table, lookup := g.Ops[writer].In[0], g.FirstRead(parameter)
	if int(lookup) == len(g.Ops) || !a.isOpen(table) {
		return
	}
	k := slices.Index(g.Ops[lookup].In, parameter)
	if k < 0 || !slices.Equal(a.typed.Type(table).Shape, a.typed.Type(parameter).Shape) {
		return
	}
	if used := a.decided[lookup].Operands[k]; used != nil && !strategy.SameCuts(used, a.firstOutput(int(writer))) {
		hints[table] = a.layouts.CutLike(used, a.typed.TypeOf[table])
	}
}
