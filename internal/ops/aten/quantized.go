package aten

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
)

// The ops with which graphs built from a config read quantised weights. docs/configs.md defines them.
const (
	quantizedLinear  = "distattr.quantized_linear.default"
	quantizedGrouped = "distattr.quantized_grouped_linear.default"
	dequantize       = "distattr.dequantize.default"
)

func defineQuantized(t table) {
	t.builders.Define(quantizedLinear, func(c *ops.Call) {
		rows := c.NewDims(c.Shape(0)[:c.Rank(0)-1])
		m := multiplyQuantized(c, rows, nil)
		bias := ops.Operands(c.Op.Inputs, "bias")[0]
		c.BindBroadcast(bias, m.outputs)
		if c.Has(bias) {
			c.Addends = []int{bias}
		}
		c.LinearIn(0, bias)
	})
	t.builders.Define(quantizedGrouped, func(c *ops.Call) {
		experts := c.WholeDim(c.Shape(2)[0])
		c.Bind(2, experts)
		multiplyQuantized(c, []ops.Dim{c.WholeDim(c.Shape(0)[0])}, []ops.Dim{experts})
		c.LinearIn(0)
	})
	t.builders.Define(dequantize, func(c *ops.Call) {
		m := bindQuantized(c, nil, c.DeclaredShape(0)[0], c.DeclaredShape(0)[1])
		c.Give(0, outType(c), m.outputs, m.inputs)
	})
}

// A matrix has the dims of a weight's values. The first factor of each counts the units that can be dealt out.
type matrix struct{ outputs, inputs ops.Dim }

// multiplyQuantized describes the product of the rows in input 0 with a matrix, or with each of a stack.
func multiplyQuantized(c *ops.Call, rows, stack []ops.Dim) matrix {
	m := bindQuantized(c, stack, c.DeclaredShape(0)[len(rows)], c.Shape(0)[len(rows)])
	c.Bind(0, slices.Concat(rows, []ops.Dim{m.inputs})...)
	c.ReduceOver(distattr.Sum, m.inputs[:1])
	c.CountProduct(slices.Concat(rows, []ops.Dim{m.inputs, m.outputs})...)
	c.Give(0, c.DType(0), slices.Concat(rows, []ops.Dim{m.outputs})...)
	return m
}

// bindQuantized binds the tensors that hold a matrix of a size, as the attributes unit and axes say.
// The op's other inputs stay whole, but for the dims of the stack.
func bindQuantized(c *ops.Call, stack []ops.Dim, outputs, inputs int64) matrix {
	unit := c.AttrInts("unit")
	along := map[rune]ops.Dim{'n': unitsOf(c, outputs, unit[0]), 'k': unitsOf(c, inputs, unit[1])}
	// inUnits returns a dim of some size that is cut as an axis is.
	inUnits := func(axis rune, size int64) ops.Dim {
		units, known := along[axis]
		switch {
		case !known:
			return c.WholeDim(size)
		case size == c.Size(units):
			return units
		}
		return slices.Concat(units, c.UnitDim("block", size/c.Size(units)))
	}
	entries, _ := c.Op.Attrs["axes"].([]string)
	for _, entry := range entries {
		slot, axes, _ := strings.Cut(entry, ":")
		k := ops.Operands(c.Op.Inputs, slot)[0]
		dims := slices.Clone(stack)
		for _, axis := range axes {
			dims = append(dims, inUnits(axis, c.Shape(k)[len(dims)]))
		}
		c.Bind(k, dims...)
	}
	for _, k := range ops.Operands(c.Op.Inputs, "others*") {
		c.Bind(k, slices.Concat(stack, c.WholeDims(c.Shape(k)[len(stack):]))...)
	}
	return matrix{inUnits('n', outputs), inUnits('k', inputs)}
}

// unitsOf returns a dim that counts the units in a size. If the last would be short, the whole is one unit.
func unitsOf(c *ops.Call, size, unit int64) ops.Dim {
	if size%unit != 0 {
		unit = size
	}
	units := c.NewDim(size / max(unit, 1))
	c.KeepNonEmpty(units)
	return units
}
