package ops

import (
	"strings"

	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// Slots adapts a builder to an op whose operands are in named slots. The
// signature, such as "X Y Bias -> Out XShape", gives the order in which the
// builder counts them. A slot that is missing or empty is an omitted operand,
// "A|B" takes either name, and a last "X*" takes a whole list. Inputs that the
// signature does not name must be replicated; such outputs are left as declared.
// With no "->", the outputs are counted as they come.
func Slots(signature string, b Builder) Builder {
	inputs, outputs, named := strings.Cut(signature, "->")
	return func(c *Call) {
		in := Operands(c.Op.Inputs, inputs)
		out := Span(0, len(c.Outputs))
		if named {
			out = Operands(c.Op.Outputs, outputs)
		}
		inner := NewCall(c.work, c.Op, c.Opset, gatherAt(c.Inputs, in), gatherAt(c.Declared, out))
		inner.outer = c
		inner.order = in
		b(inner)
		c.adopt(inner, in, out)
	}
}

// adopt takes over the work of a call whose operands are c's at the indexes in and out.
func (c *Call) adopt(inner *Call, in, out []int) {
	built := *inner.Rule
	built.In, built.Out = c.In, c.Out
	*c.Rule = built
	c.StaleShapes = c.StaleShapes || inner.StaleShapes
	for k, at := range in {
		if at >= 0 {
			c.In[at] = inner.In[k]
		}
	}
	for k, at := range out {
		if at >= 0 {
			c.Out[at] = inner.Out[k]
			c.Outputs[at] = inner.Outputs[k]
		}
	}
	c.Addends = gatherAt(in, inner.Addends)
	c.Updates = gatherAt(in, inner.Updates)
	for i, lookup := range c.Lookups {
		if lookup.Indices >= 0 {
			c.Lookups[i].Indices = in[lookup.Indices]
		}
	}
	c.Linear = nil
	for _, group := range inner.Linear {
		c.Linear = append(c.Linear, gatherAt(in, group))
	}
	// These fields describe the first input and output, so they hold only if both calls agree on which those are.
	sameInput := len(in) > 0 && in[0] == 0
	sameOutput := len(out) > 0 && out[0] == 0
	if !sameInput || !sameOutput {
		c.View = rule.Copies
		c.Converts = false
		c.Elementwise = c.Elementwise && sameOutput
	}
}

// Operands returns the indexes of the operands that one side of a signature of [Slots] names, with -1 for omitted ones.
func Operands(slots []program.Slot, signature string) (order []int) {
	for word := range strings.FieldsSeq(signature) {
		names, list := strings.CutSuffix(word, "*")
		var found []int
		for name := range strings.SplitSeq(names, "|") {
			found = append(found, slotIndexes(slots, name)...)
		}
		switch {
		case list:
			order = append(order, found...)
		case len(found) > 0:
			order = append(order, found[0])
		default:
			order = append(order, -1)
		}
	}
	return order
}

// slotIndexes returns the operands in the slots with the given name.
func slotIndexes(slots []program.Slot, name string) (indexes []int) {
	first := 0
	for _, s := range slots {
		if s.Name == name {
			indexes = append(indexes, Span(first, first+len(s.Vars))...)
		}
		first += len(s.Vars)
	}
	return indexes
}

// gatherAt returns the items at the indexes, with the zero value for -1.
func gatherAt[T any](items []T, indexes []int) []T {
	picked := make([]T, len(indexes))
	for i, at := range indexes {
		if at >= 0 {
			picked[i] = items[at]
		}
	}
	return picked
}

// SlotSizes returns the [Call.Sizes] of all the inputs in a slot, end to end, and whether
// there are any. It is for a builder under [Slots], whose signature need not name the slot.
func (c *Call) SlotSizes(slot string) (sizes []int64, found bool) {
	sizes = []int64{}
	for _, k := range slotIndexes(c.Op.Inputs, slot) {
		if c.outer.Has(k) {
			sizes = append(sizes, c.outer.Sizes(k)...)
			found = true
		}
	}
	return sizes, found
}

// inputIndex returns input k's index among the op's own operands.
func (c *Call) inputIndex(k int) int {
	if c.order != nil {
		return c.order[k]
	}
	return k
}
