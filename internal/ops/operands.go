package ops

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file has the methods that read an op's operands and attributes.

// Has reports whether input k is there and not omitted.
func (c *Call) Has(k int) bool { return k >= 0 && k < len(c.Inputs) && c.Inputs[k] != nil }

// Present lists the inputs that are not omitted.
func (c *Call) Present() []int {
	c.work.Spend(budget.Program, 10*len(c.Inputs))
	var inputs []int
	for k := range c.Inputs {
		if c.Has(k) {
			inputs = append(inputs, k)
		}
	}
	return inputs
}

// Shape returns a copy of input k's shape. If that is not known, the op gets no rule.
func (c *Call) Shape(k int) []int64 {
	if !c.Has(k) {
		c.NoRule("its operands are not those of its type")
	}
	if !c.Inputs[k].Known() {
		c.NoRule("the shape of an input is not known")
	}
	c.work.Spend(budget.Program, 50+5*len(c.Inputs[k].Shape))
	return slices.Clone(c.Inputs[k].Shape)
}

// Rank returns the length of input k's Shape.
func (c *Call) Rank(k int) int { return len(c.Shape(k)) }

// DType returns input k's element type.
func (c *Call) DType(k int) program.DType { return c.Inputs[k].DType }

// DeclaredShape returns a copy of output k's declared shape, for an op whose
// inputs do not determine it. If that is not known, the op gets no rule.
func (c *Call) DeclaredShape(k int) []int64 {
	if !c.Declared[k].Known() {
		c.NoRule("the shape of its output depends on values that are not known")
	}
	return slices.Clone(c.Declared[k].Shape)
}

// IsConstant reports whether input k's elements are known.
func (c *Call) IsConstant(k int) bool { return c.Has(k) && c.Inputs[k].Elements != nil }

// Ints returns input k's elements as integers. If they are not known, the op gets no rule.
func (c *Call) Ints(k int) []int64 {
	if !c.IsConstant(k) {
		c.NoRule("an operand that steers it is not a constant")
	}
	c.work.Hold(budget.Program, 32*len(c.Inputs[k].Elements))
	ints := make([]int64, len(c.Inputs[k].Elements))
	for i, n := range c.Inputs[k].Elements {
		ints[i] = n.Int
	}
	return ints
}

// Sizes is Ints for an input that holds sizes, such as a reshape's target, which
// each rank replaces by those of its shard.
func (c *Call) Sizes(k int) []int64 {
	c.In[k].Use = rule.Size
	return c.Ints(k)
}

// AttrInt returns an integer or boolean attribute.
func (c *Call) AttrInt(name string, otherwise int64) int64 {
	switch v := c.Op.Attrs[name].(type) {
	case nil:
		return otherwise
	case bool:
		return FromBool(v).Int
	case int64:
		return v
	}
	c.NoRule(fmt.Sprintf("its attribute %q is no integer", name))
	return 0
}

// Flag reports whether an integer or boolean attribute is there and not 0.
func (c *Call) Flag(name string) bool { return c.AttrInt(name, 0) != 0 }

// AttrInts returns a copy of a list attribute, or nil. A single integer is a list of one.
func (c *Call) AttrInts(name string) []int64 {
	switch v := c.Op.Attrs[name].(type) {
	case nil:
		return nil
	case []int64:
		return slices.Clone(v)
	}
	return []int64{c.AttrInt(name, 0)}
}

// AttrText returns a string attribute.
func (c *Call) AttrText(name, otherwise string) string {
	if s, ok := c.Op.Attrs[name].(string); ok {
		return s
	}
	return otherwise
}

// AttrDim returns the dim of input 0 that an attribute names. A scalar accepts 0 and -1, as if it had one dim.
func (c *Call) AttrDim(name string, otherwise int64) int {
	return c.Axis(c.AttrInt(name, otherwise), max(c.Rank(0), 1))
}

// Axis resolves a dim's index, which counts from the end if it is negative.
func (c *Call) Axis(a int64, rank int) int {
	if a < -int64(rank) || a >= int64(rank) {
		c.Fail("axis %d is outside a tensor of %d dims", a, rank)
	}
	return int(a+int64(rank)) % rank
}

// Axes is Axis for a list.
func (c *Call) Axes(list []int64, rank int) []int {
	c.ChargeAxes(list)
	axes := make([]int, len(list))
	for i, a := range list {
		axes[i] = c.Axis(a, rank)
	}
	return axes
}

// ChargeAxes pays the budget for looking each axis up in the list, or inserting a dim at it.
func (c *Call) ChargeAxes(list []int64) { c.work.Spend(budget.Program, 12*len(list)*len(list)) }
