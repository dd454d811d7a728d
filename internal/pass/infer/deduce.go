package infer

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file works types out backwards. An op with no rule leaves its output's shape unknown unless that is
// declared, and so would leave the ops after it no rules either. But if x times a matrix [32, 100] is
// declared as [4, 8, 100], then x is [4, 8, 32]. The builders are asked, so this knows no op.

// deduceTypes returns the declared types with those added that follow from later ones, or nil if there are none.
func (n *inferrer) deduceTypes() []flat.Type {
	g := n.graph
	var types []flat.Type
	for i := len(g.Ops) - 1; i >= 0; i-- {
		op := &g.Ops[i]
		// A body may be a branch that is never taken, whose types need not agree.
		if !n.Rules[i].Missing || op.Owner >= 0 || len(op.Bodies) > 0 {
			continue
		}
		k, deduced := n.deduceInput(op)
		if k < 0 {
			continue
		}
		if types == nil {
			for _, v := range n.declared {
				types = append(types, v.Type)
			}
		}
		types[op.In[k]] = deduced
		n.values[op.In[k]] = n.intern(ops.Value{Type: deduced})
	}
	return types
}

// deduceInput returns an op's only input of unknown shape, and the one type
// with which the op gives its first output. It returns -1 if there is no such thing.
func (n *inferrer) deduceInput(op *flat.Op) (int, flat.Type) {
	isUnknown := func(v int32) bool { return v >= 0 && !n.value(v).Known() }
	k := slices.IndexFunc(op.In, isUnknown)
	hasKnownOutput := len(op.Out) > 0 && op.Out[0] >= 0 && !isUnknown(op.Out[0])
	if k < 0 || slices.ContainsFunc(op.In[k+1:], isUnknown) || !hasKnownOutput {
		return -1, flat.Type{}
	}
	if source := n.graph.Vars[op.In[k]]; source.Role != program.Activation || source.Writes != 1 || source.Opaque {
		return -1, flat.Type{}
	}
	t := trial{n, op, k, n.value(op.Out[0]).Type}
	var found []flat.Type
	for _, candidate := range t.candidates() {
		if t.determines(candidate) && !slices.ContainsFunc(found, candidate.Equal) {
			found = append(found, candidate)
		}
	}
	if len(found) != 1 {
		return -1, flat.Type{}
	}
	return k, found[0]
}

// A trial tries types for input k of an op, whose first output has the type want.
type trial struct {
	*inferrer
	op   *flat.Op
	k    int
	want flat.Type
}

// candidates returns the output's shape, and that with a size of another
// input for its last, as far as they agree with what the input declares.
func (t trial) candidates() []flat.Type {
	shapes := [][]int64{t.want.Shape}
	for _, v := range t.op.In {
		if last := len(t.want.Shape) - 1; v >= 0 && last >= 0 && t.value(v).Known() && t.value(v).Rank() == 2 {
			for _, size := range t.value(v).Shape {
				shapes = append(shapes, append(t.want.Shape[:last:last], size))
			}
		}
	}
	declared := t.value(t.op.In[t.k]).Type
	agrees := func(have, size int64) bool { return have == -1 || have == size }
	var types []flat.Type
	for _, shape := range shapes {
		if declared.Unranked || slices.EqualFunc(declared.Shape, shape, agrees) {
			types = append(types, flat.Type{DType: cmp.Or(declared.DType, t.want.DType), Shape: shape})
		}
	}
	return types
}

// determines reports whether a type gives the output, and no other can. For that, the rule must
// tie each of its dims to one of another operand, and no type that differs a little may do as well.
func (t trial) determines(candidate flat.Type) bool {
	r := t.ruleFor(candidate)
	if r == nil || r.View != rule.Copies || r.In[t.k].Use != rule.Data || len(r.In[t.k].Dims) != len(candidate.Shape) {
		return false
	}
	for _, d := range r.In[t.k].Dims {
		if !t.isTied(r, d) {
			return false
		}
	}
	others := []flat.Type{{DType: candidate.DType, Shape: slices.Concat([]int64{1}, candidate.Shape)}}
	for i, size := range candidate.Shape {
		resized := slices.Clone(candidate.Shape)
		resized[i] = 1
		if size == 1 {
			resized[i] = 2
		}
		others = append(others, flat.Type{DType: candidate.DType, Shape: resized})
	}
	if len(candidate.Shape) > 0 {
		others = append(others, flat.Type{DType: candidate.DType, Shape: candidate.Shape[1:]})
	}
	if t.value(t.op.In[t.k]).DType == "" { // the output's dtype must come from this input, as a cast's does not
		others = append(others, flat.Type{DType: program.Complex128, Shape: candidate.Shape})
	}
	return !slices.ContainsFunc(others, func(other flat.Type) bool { return t.ruleFor(other) != nil })
}

// isTied reports whether a dim of the input has size 1, or is also one of the first output, or of another input.
func (t trial) isTied(r *rule.Rule, d rule.Dim) bool {
	if len(d.Factors) == 0 {
		return true
	}
	for k := range len(r.In) + 1 {
		if k != t.k && r.Operand(k).DimOf(d.Factors) >= 0 {
			return true
		}
	}
	return false
}

// ruleFor returns the op's rule if, with nothing declared, the input's type gives the output's, or else nil.
func (t trial) ruleFor(input flat.Type) *rule.Rule {
	b := t.builderOf(t.op)
	if b == nil {
		return nil
	}
	t.work.Spend(budget.Program, 1000)
	c := t.newCall(t.op)
	c.Inputs[t.k] = &ops.Value{Type: input}
	for k, declared := range c.Declared {
		if declared != nil {
			c.Declared[k] = &ops.Value{Type: flat.Type{Unranked: true}}
		}
	}
	if c.Run(b) != nil || !c.Outputs[0].Equal(t.want) {
		return nil
	}
	return c.Rule
}
