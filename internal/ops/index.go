package ops

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file has the shared builders of gathers and scatters. Input 0 is the data, and input 1 the indices.

// LookUp says that the given dims of the data are indexed. If they are cut, each
// rank gives the rows that it has and zeros for the others, which is a partial sum.
func (c *Call) LookUp(dims ...Dim) {
	if t := c.DType(0); t == program.Bool || t == program.Float8E8M0 || t.Bits() == 0 {
		c.KeepWhole(dims...) // these have no sum, or no zero
		return
	}
	c.ReduceOver(distattr.Sum, dims...)
	c.NeedImpl(rule.Masked, dims...)
	if len(c.Linear) == 0 {
		c.LinearIn(0)
	}
}

// IndexedBy says that input k holds indexes into a dim.
func (c *Call) IndexedBy(d Dim, k int) *rule.Lookup {
	c.Lookups = append(c.Lookups, rule.Lookup{Dim: d, Indices: k, Column: -1})
	return &c.Lookups[len(c.Lookups)-1]
}

// WrittenAt says that the op writes into a dim of the data at the indexes in input k.
// If the dim is cut, each rank makes the writes that fall into its part.
func (c *Call) WrittenAt(d Dim, k int) {
	c.NeedImpl(rule.Masked, d)
	c.IndexedBy(d, k).Writes = true
}

// Take describes picking whole slices along an axis, as numpy.take does.
func (c *Call) Take(axis int) {
	dims := c.BindNew(0)
	indices := c.BindNew(1)
	c.LookUp(dims[axis])
	c.IndexedBy(dims[axis], 1)
	c.Give(0, c.DType(0), slices.Concat(dims[:axis], indices, dims[axis+1:])...)
	c.Fold(0, []int{0, 1}, func(index []int64) Num {
		i := c.Inputs[1].At(index[axis : axis+len(indices)]).Int
		n := c.Inputs[0].Shape[axis]
		if i < -n || i >= n {
			c.Fail("index %d is outside a dim of %d", i, n)
		}
		return c.Inputs[0].At(slices.Concat(index[:axis], []int64{(i + n) % n}, index[axis+len(indices):]))
	})
}

// BindAlongAxis binds data and indices of the same rank, as numpy.take_along_axis
// has them, and returns the dims of both. They share each other axis on which their sizes agree.
func (c *Call) BindAlongAxis(axis int) (dims, indices []Dim) {
	dims, indices = c.BindAlongCutAxis(axis)
	c.KeepWhole(dims[axis])
	return dims, indices
}

// BindAlongCutAxis is BindAlongAxis for an op that also says what a cut of the data along the axis does.
func (c *Call) BindAlongCutAxis(axis int) (dims, indices []Dim) {
	dims = c.BindNew(0)
	for i, size := range c.Shape(1) {
		switch {
		case i == axis:
			indices = append(indices, c.NewDim(size))
		case size == c.Size(dims[i]):
			indices = append(indices, dims[i])
		default:
			c.KeepWhole(dims[i])
			indices = append(indices, c.WholeDim(size))
		}
	}
	c.Bind(1, indices...)
	return dims, indices
}

// GiveScatter gives the output of an op that writes updates into the data, whose dims
// are given. If it adds them, cutting the dims that only the updates have leaves a partial sum.
func (c *Call) GiveScatter(dims, updatesOnly []Dim, adds bool) {
	c.Give(0, c.DType(0), dims...)
	if adds && c.DType(0) != program.Bool {
		c.ReduceOver(distattr.Sum, updatesOnly...)
		c.Addends = append(c.Addends, 0)
		if updates := len(c.Inputs) - 1; c.DType(updates) == c.DType(0) && c.DType(0).IsFloat() {
			c.LinearIn(0, updates)
		}
	}
}
