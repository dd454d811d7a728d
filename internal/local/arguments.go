package local

import (
	"maps"
	"math"
	"slices"
	"strconv"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/dimexpr"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file puts the rank's own sizes in an op's arguments.

// withDims returns an op's attributes with a number for each expression over symbolic dims.
func (b *builder) withDims(attrs map[string]any) map[string]any {
	if !b.Typed.SizeExpressions || len(b.Dims) == 0 {
		return attrs
	}
	bound := maps.Clone(attrs)
	for name, value := range attrs {
		switch text := value.(type) {
		case string:
			if sizes, ok := b.sizesOf(text); ok {
				bound[name] = sizes[0]
			}
		case []string:
			if sizes, ok := b.sizesOf(text...); ok {
				bound[name] = sizes
			}
		}
	}
	return bound
}

// sizesOf evaluates expressions, and reports whether it could evaluate them all.
func (b *builder) sizesOf(expressions ...string) (sizes []int64, ok bool) {
	for _, text := range expressions {
		b.work.Spend(budget.Names, 2000+1000*min(len(text), 1024))
		size, known := dimexpr.Eval(text, b.Dims)
		if number, err := strconv.ParseInt(text, 10, 64); err == nil {
			size, known = number, true
		}
		if !known {
			return nil, false
		}
		sizes = append(sizes, size)
	}
	return sizes, len(sizes) > 0
}

// held returns the indexes that the rank holds of a dim of op i, and false if it holds them all for want of such a dim.
func (b *builder) held(i int32, factors []int) ([]distattr.Range, bool) {
	b.work.Spend(budget.Program, 20+10*b.graph.Ops[i].Operands())
	k, dim, found := b.Typed.Rules[i].Find(factors)
	if !found || b.table.Places[b.Program.OperandPlace(i, k)].Layout == nil {
		return nil, false
	}
	return b.shard(b.Program.OperandPlace(i, k)).Dims[dim], true
}

func (b *builder) evaluate(c rule.Count, i int32) int64 {
	if c.Times != 0 {
		return c.Times * b.evaluate(rule.Count{Dim: c.Dim, Per: c.Per, From: c.From, To: c.To, Start: c.Start}, i)
	}
	if c.Start {
		if held, _ := b.held(i, c.Dim); len(held) > 0 {
			return held[0].Start
		}
		return 0
	}
	n := c.To - c.From
	if held, found := b.held(i, c.Dim); found {
		n = b.countBetween(held, c.From, c.To)
	}
	if held, found := b.held(i, c.Per); found {
		return n / max(b.countBetween(held, 0, math.MaxInt64), 1)
	}
	for _, f := range c.Per {
		n /= max(b.Typed.Rules[i].Factors[f].Size, 1)
	}
	return n
}

func (b *builder) apply(op *program.Op, a rule.Argument, i int32) {
	b.work.Hold(budget.Answer, 100+8*len(a.Sizes))
	sizes := make([]int64, len(a.Sizes))
	for k, c := range a.Sizes {
		sizes[k] = b.evaluate(c, i)
	}
	switch a.Change {
	case rule.SetAttr:
		op.Attrs[a.Name] = sizes
	case rule.SetScalarAttr:
		op.Attrs[a.Name] = sizes[0]
	case rule.SetSumAttr:
		var sum int64
		for _, size := range sizes {
			sum += size
		}
		op.Attrs[a.Name] = sum
	case rule.RemoveAttr:
		delete(op.Attrs, a.Name)
	case rule.SetInput:
		setInput(op, a.Input, b.constant(sizes))
	case rule.SetSlot:
		setSlot(op, a.Name, b.constant(sizes))
	case rule.SetSlotShape:
		dtype := b.table.Places[b.Program.OperandPlace(i, len(b.graph.Ops[i].In))].DType
		setSlot(op, a.Name, b.declareStandIn(flat.Type{DType: dtype, Shape: sizes}))
	case rule.RemoveSlot:
		op.Inputs = slices.DeleteFunc(op.Inputs, func(s program.Slot) bool { return s.Name == a.Name })
	case rule.SetType:
		op.Type = a.Name
	}
}

// setInput names input k, counted across the slots. One past the last is added.
func setInput(op *program.Op, k int, name string) {
	for _, s := range op.Inputs {
		if k < len(s.Vars) {
			s.Vars[k] = name
			return
		}
		k -= len(s.Vars)
	}
	last := &op.Inputs[len(op.Inputs)-1]
	last.Vars = append(last.Vars, name)
}

func setSlot(op *program.Op, slot, name string) {
	if i := slices.IndexFunc(op.Inputs, func(s program.Slot) bool { return s.Name == slot }); i >= 0 {
		op.Inputs[i].Vars = []string{name}
		return
	}
	op.In(slot, name)
}
