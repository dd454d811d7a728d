package ops

import (
	"slices"

	"github.com/distattr/distattrd/internal/flat"
)

// This file adapts builders to ops that have their operands, or their dims, in another order.

// Reordered adapts a builder to an op with other inputs: the builder's input k is the op's input order[k].
// Inputs that the order lacks must be replicated.
func Reordered(b Builder, order ...int) Builder {
	return func(c *Call) {
		in := slices.Clone(order)
		for k, at := range in {
			if !c.Has(at) {
				in[k] = -1
			}
		}
		inner := NewCall(c.work, c.Op, c.Opset, gatherAt(c.Inputs, in), c.Declared)
		inner.outer = c
		inner.order = in
		b(inner)
		c.adopt(inner, in, Span(0, len(c.Outputs)))
	}
}

// WithTransposed runs a builder that sees dim order[i] of input k as its dim i. It must bind that input.
func (c *Call) WithTransposed(k int, order []int, b Builder) {
	input := c.Inputs[k]
	c.Inputs[k] = &Value{Type: flat.Type{DType: input.DType, Shape: gatherAt(c.Shape(k), order)}}
	b(c)
	c.Inputs[k] = input
	c.In[k].Dims = flat.ToOriginal(c.In[k].Dims, order)
}

// ChannelsLast adapts a builder for [N, C, ...] to an op whose first input and output are [N, ..., C].
func ChannelsLast(b Builder) Builder {
	return func(c *Call) {
		last := c.Rank(0) - 1
		order := slices.Insert(Span(0, last), 1, last)
		c.WithTransposed(0, order, b)
		c.Out[0].Dims = flat.ToOriginal(c.Out[0].Dims, order)
		c.Outputs[0].Shape = flat.ToOriginal(c.Outputs[0].Shape, order)
	}
}

// NotLinear says that the op goes on to round or activate what its builder has summed, so no sum may be left partial.
func (c *Call) NotLinear() {
	c.Linear, c.Addends = nil, nil
	for f := range c.Factors {
		c.Factors[f].Reduces = false
	}
}
