package ops

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// slots adapts a builder to an op whose operands are in named slots. The
// signature, such as "X Y Bias -> Out XShape", gives the order in which the
// builder counts them. A slot that is missing or empty is an omitted operand,
// "A|B" takes either name, and a last "X*" takes a whole list. Inputs that the
// signature does not name must be replicated; such outputs are left as declared.
// With no "->", the outputs are counted as they come.
func slots(signature string, b builder) builder {
	inputs, outputs, named := strings.Cut(signature, "->")
	return func(c *call) {
		in, out := operandsOf(c.op.Inputs, inputs), span(0, len(c.out))
		if named {
			out = operandsOf(c.op.Outputs, outputs)
		}
		inner := &call{work: c.work, op: c.op, order: in, Rule: &rule.Rule{In: make([]rule.Tensor, len(in)), Out: make([]rule.Tensor, len(out))},
			in: gatherAt(c.in, in), declared: gatherAt(c.declared, out), out: make([]*value, len(out)), outer: c}
		b(inner)
		built, sides := *inner.Rule, *c.Rule
		built.In, built.Out = sides.In, sides.Out
		*c.Rule, c.looseShapes = built, c.looseShapes || inner.looseShapes
		for k, at := range in {
			if at >= 0 {
				c.In[at] = inner.In[k]
			}
		}
		for k, at := range out {
			if at >= 0 {
				c.Out[at], c.out[at] = inner.Out[k], inner.out[k]
			}
		}
		c.Addends, c.Linear = gatherAt(in, inner.Addends), nil
		for _, group := range inner.Linear {
			c.Linear = append(c.Linear, gatherAt(in, group))
		}
		// These speak of the first operands.
		if len(in) == 0 || len(out) == 0 || in[0] != 0 || out[0] != 0 {
			c.View, c.Converts, c.Elementwise = rule.Copies, false, c.Elementwise && len(out) > 0 && out[0] == 0
		}
	}
}

// slotIndexes returns the operands in the slots with the given name.
func slotIndexes(slots []program.Slot, name string) (indexes []int) {
	first := 0
	for _, s := range slots {
		if s.Name == name {
			indexes = append(indexes, span(first, first+len(s.Vars))...)
		}
		first += len(s.Vars)
	}
	return indexes
}

func operandsOf(slots []program.Slot, signature string) (order []int) {
	for _, word := range fields(signature) {
		names, list := strings.CutSuffix(word, "*")
		var found []int
		for name := range strings.SplitSeq(names, "|") {
			found = append(found, slotIndexes(slots, name)...)
		}
		if !list {
			found = append(found, -1)[:1]
		}
		order = append(order, found...)
	}
	return order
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

// steering returns the elements of all the operands in the first of the slots
// that has any, or else the first of the attributes with those names. It is for
// a builder under slots.
func (c *call) steering(names ...string) []int64 {
	for _, name := range names {
		values, found := []int64{}, false
		for _, k := range slotIndexes(c.op.Inputs, name) {
			if c.outer.has(k) {
				values, found = append(values, c.outer.sizes(k)...), true
			}
		}
		if found {
			return values
		}
	}
	if i := slices.IndexFunc(names, func(name string) bool { return c.op.Attrs[name] != nil }); i >= 0 {
		return c.attrInts(names[i])
	}
	return nil
}

// inputIndex returns input k's place among the op's own operands.
func (c *call) inputIndex(k int) int {
	if c.order != nil {
		return c.order[k]
	}
	return k
}

// sumOverAll is for a gradient op: what an output lacks has been summed over.
func (c *call) sumOverAll() {
	for f := range c.Factors {
		c.Factors[f].Reduces = true
	}
}

// share lets the given dims of input x be cut, in every operand of x's rank.
// All else stays whole, and outputs have their declared shapes.
func (c *call) share(x int, axes ...int) []dim {
	dims := c.factors(c.shape(x))
	like := func(shape []int64) []dim {
		own := c.wholes(shape)
		for _, a := range axes {
			if len(shape) == len(dims) && shape[a] == c.size(dims[a]) {
				own[a] = dims[a]
			} else if len(shape) == len(dims) {
				c.keepWhole(dims[a])
			}
		}
		return own
	}
	for _, k := range c.present() {
		c.bind(k, like(c.shape(k))...)
	}
	for k, declared := range c.declared {
		if declared != nil {
			c.give(k, declared.DType, like(c.declaredShape(k))...)
		}
	}
	return dims
}

// except returns the axes below rank other than the given ones.
func except(rank int, axes ...int) []int {
	return slices.DeleteFunc(span(0, rank), func(a int) bool { return slices.Contains(axes, a) })
}

// ignoresInputs is for an op that looks at its inputs' types at most.
func ignoresInputs(c *call) {
	for k := range c.In {
		c.In[k].Use = rule.Any
	}
}

// exchangesOver says that cutting the dims makes the op exchange its statistics over them.
func (c *call) exchangesOver(dims ...dim) {
	c.each(dims, func(f *rule.Factor) { f.Impl, f.NonEmpty = rule.GlobalStats, true })
}
