package ops

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/program"
)

// This file has the shared builders of element-wise ops, reductions and matrix products.

// BroadcastShapes returns the shape that several broadcast to, as in NumPy.
func (c *Call) BroadcastShapes(shapes ...[]int64) []int64 {
	var out []int64
	for _, shape := range shapes {
		if len(out) < len(shape) {
			out = append(slices.Repeat([]int64{1}, len(shape)-len(out)), out...)
		}
		tail := out[len(out)-len(shape):]
		for i, size := range shape {
			if tail[i] == 1 {
				tail[i] = size
			} else if size != 1 && size != tail[i] {
				c.Fail("the shapes %v do not broadcast together", shapes)
			}
		}
	}
	return out
}

// Pointwise describes an element-wise op that broadcasts the inputs together, and returns the result's dims.
func (c *Call) Pointwise(dtype program.DType, inputs ...int) []Dim {
	var shapes [][]int64
	for _, k := range inputs {
		shapes = append(shapes, c.Shape(k))
	}
	dims := c.NewDims(c.BroadcastShapes(shapes...))
	for _, k := range inputs {
		c.BindBroadcast(k, dims...)
	}
	c.Give(0, dtype, dims...)
	c.Elementwise = true
	return dims
}

// Cast describes a conversion of input 0, which is linear between floating-point types of 16 bits or more.
func (c *Call) Cast(to program.DType) {
	c.Pointwise(to, 0)
	c.Fold(0, []int{0}, c.Inputs[0].At)
	c.Converts = true
	if from := c.DType(0); to == from || to.IsFloat() && from.IsFloat() && to.Bits() >= 16 {
		c.LinearIn(0)
	}
}

// Along describes an op that keeps input 0's type and needs the axes whole, as a softmax does. It returns the dims.
func (c *Call) Along(axes ...int) []Dim {
	dims := c.BindNew(0)
	c.KeepWhole(Pick(dims, axes)...)
	c.Give(0, c.DType(0), dims...)
	return dims
}

// NoPartial is the kind of a reduction that ranks cannot finish together, such as argmax.
// It needs the reduced dims whole.
const NoPartial distattr.Reduce = -1

// Reduce describes a reduction of input 0 over the axes, and returns the output's dims. op says how
// ranks combine their results. It takes the op not to be linear, as a sum of squares is not.
func (c *Call) Reduce(dtype program.DType, op distattr.Reduce, axes []int, keepDims bool) []Dim {
	dims := c.BindNew(0)
	rounded := op == distattr.Avg && !dtype.IsFloat()
	if op != NoPartial && !rounded {
		c.ReduceOver(op, Pick(dims, axes)...)
	}
	out := Reduced(dims, axes, keepDims)
	c.Give(0, dtype, out...)
	return out
}

// PlainReduce is Reduce for an op that reduces the elements as they are. A sum or a mean is then linear.
func (c *Call) PlainReduce(dtype program.DType, op distattr.Reduce, axes []int, keepDims bool) []Dim {
	out := c.Reduce(dtype, op, axes, keepDims)
	adds := op == distattr.Sum || op == distattr.Avg && dtype.IsFloat()
	if adds && (dtype == c.DType(0) || dtype.IsFloat() && c.DType(0).IsFloat()) {
		c.LinearIn(0)
	}
	return out
}

// MatmulDims holds the dims of a matrix product's operands and result.
type MatmulDims struct{ A, B, Out []Dim }

// BindMatmul binds inputs 0 and 1 for NumPy's matmul. Either may be transposed first.
func (c *Call) BindMatmul(transA, transB bool) MatmulDims {
	x, y := c.Shape(0), c.Shape(1)
	if len(x) == 0 || len(y) == 0 {
		c.Fail("a matrix product takes no scalars")
	}
	batch := c.NewDims(c.BroadcastShapes(x[:max(len(x)-2, 0)], y[:max(len(y)-2, 0)]))
	m := MatmulDims{Out: slices.Clone(batch)}
	var contracted Dim
	operand := func(shape []int64, contractsRows bool) []Dim {
		dims := slices.Clone(batch[len(batch)-max(len(shape)-2, 0):])
		for i := range dims {
			if shape[i] == 1 {
				dims[i] = nil
			}
		}
		summed, free := len(shape)-1, len(shape)-2
		if contractsRows && len(shape) > 1 {
			summed, free = free, summed
		}
		if contracted == nil {
			contracted = c.NewDim(shape[summed])
		}
		if free < 0 {
			return []Dim{contracted}
		}
		kept := c.NewDim(shape[free])
		m.Out = append(m.Out, kept)
		if contractsRows {
			return append(dims, contracted, kept)
		}
		return append(dims, kept, contracted)
	}
	m.A = operand(x, transA)
	m.B = operand(y, !transB)
	c.Bind(0, m.A...)
	c.Bind(1, m.B...)
	c.ReduceOver(distattr.Sum, contracted)
	c.CountProduct(slices.Concat(m.Out, []Dim{contracted})...)
	return m
}

// GiveProduct gives the output of an op that multiplies input 0 by input 1 and adds input bias, which may be omitted.
func (c *Call) GiveProduct(bias int, out []Dim) {
	c.Give(0, c.DType(0), out...)
	if c.Has(bias) {
		c.Addends = append(c.Addends, bias)
	}
	c.LinearIn(0, bias)
	c.LinearIn(1, bias)
}

// Matmul describes the matrix product of inputs 0 and 1.
func (c *Call) Matmul() { c.GiveProduct(-1, c.BindMatmul(false, false).Out) }

// Gemm describes the matrix product of inputs 0 and 1, plus input 2 if there is one, which is broadcast.
func (c *Call) Gemm(transA, transB bool) {
	out := c.BindMatmul(transA, transB).Out
	c.BindBroadcast(2, out...)
	c.GiveProduct(2, out)
}

// Random returns b for an op that gives other outputs each time that it runs.
func Random(b Builder) Builder {
	return func(c *Call) {
		b(c)
		c.Random = true
	}
}
