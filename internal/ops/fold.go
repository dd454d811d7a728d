package ops

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file has constant folding, which finds the shapes that a graph computes for its own reshapes and slices.

// Fold computes output k's elements one by one, if it is small and all the given inputs are constants.
func (c *Call) Fold(k int, inputs []int, element func(index []int64) Num) {
	out := c.Outputs[k]
	isVariable := func(i int) bool { return c.Inputs[i].Elements == nil }
	if out == nil || !foldable(out.Shape) || slices.ContainsFunc(inputs, isVariable) {
		return
	}
	c.work.Spend(budget.Program, int(digit.Product(out.Shape))*(50+10*out.Rank())*(1+len(inputs)))
	nums := make([]Num, digit.Product(out.Shape))
	index := make([]int64, out.Rank())
	for i := range nums {
		rest := int64(i)
		for d := len(index) - 1; d >= 0; d-- {
			index[d] = rest % out.Shape[d]
			rest /= out.Shape[d]
		}
		n, ok := element(index).cast(out.DType)
		if !ok {
			return
		}
		nums[i] = n
	}
	out.Elements = nums
}

// A Folder computes one element from those of an op's inputs.
type Folder func(x []Num) Num

// FoldEach is Fold for the first output of an element-wise op on all its inputs.
func (c *Call) FoldEach(f Folder) {
	inputs := c.Present()
	x := make([]Num, len(c.Inputs))
	c.Fold(0, inputs, func(index []int64) Num {
		for _, k := range inputs {
			x[k] = c.Inputs[k].At(index)
		}
		return f(x)
	})
}

// FoldInts says that the first output, which has one dim, holds the values.
func (c *Call) FoldInts(values []int64) {
	c.Fold(0, nil, func(index []int64) Num { return FromInt(values[index[0]]) })
}

// Arithmetic returns a folder that combines its elements from left to right, both as integers and as floats.
func Arithmetic(ints func(a, b int64) int64, floats func(a, b float64) float64) Folder {
	return func(x []Num) Num {
		acc := x[0]
		for _, y := range x[1:] {
			acc = Num{ints(acc.Int, y.Int), floats(acc.Float, y.Float)}
		}
		return acc
	}
}

// The folders of + - * and /. An integer divided by 0 gives 0.
var (
	Add      = Arithmetic(func(a, b int64) int64 { return a + b }, func(a, b float64) float64 { return a + b })
	Subtract = Arithmetic(func(a, b int64) int64 { return a - b }, func(a, b float64) float64 { return a - b })
	Multiply = Arithmetic(func(a, b int64) int64 { return a * b }, func(a, b float64) float64 { return a * b })
	Divide   = Arithmetic(quotient, func(a, b float64) float64 { return a / b })
)

func quotient(a, b int64) int64 {
	if b == 0 {
		return 0
	}
	return a / b
}

// Constant describes an op whose first output every rank makes whole. elements is nil if they are not known.
func (c *Call) Constant(dtype program.DType, shape []int64, elements []Num) {
	c.Give(0, dtype, c.WholeDims(shape)...)
	if c.Outputs[0] != nil && foldable(shape) {
		c.Outputs[0].Elements = elements
	}
}

// ShapeQuery describes an op that returns sizes taken from the global shape of its first input, however that is cut.
func (c *Call) ShapeQuery(dtype program.DType, shape []int64, sizes ...int64) {
	nums := make([]Num, len(sizes))
	for i, size := range sizes {
		nums[i] = FromInt(size)
	}
	c.Constant(dtype, shape, nums)
	c.In[0].Use = rule.Any
	c.Impl = rule.GlobalShape
}

// KeepElements says that the first output has the first input's elements, in the same order.
func (c *Call) KeepElements() {
	if c.Outputs[0] != nil {
		c.Outputs[0].Elements = c.Inputs[0].Elements
	}
}
