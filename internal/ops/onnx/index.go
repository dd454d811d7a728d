package onnx

import (
	"slices"

	"github.com/distattr/distattrd/internal/ops"
)

func defineIndexing(t ops.Table) {
	t.Define("Gather", func(c *ops.Call) { c.Take(attrAxis(c, 0)) })
	t.Define("GatherElements", func(c *ops.Call) {
		_, indices := c.BindAlongAxis(attrAxis(c, 0))
		c.Give(0, c.DType(0), indices...)
		c.LinearIn(0)
	})
	t.Define("GatherND", gatherND)
	t.Define("Scatter ScatterElements", func(c *ops.Call) {
		axis := attrAxis(c, 0)
		dims, indices := c.BindAlongAxis(axis)
		c.Bind(2, indices...)
		c.GiveScatter(dims, indices[axis:axis+1], c.AttrText("reduction", "") == "add")
	})
	t.Define("ScatterND", scatterND)
	t.Define("OneHot", func(c *ops.Call) {
		dims := c.BindNew(0)
		dtype := c.DType(2)
		axis := c.Axis(c.AttrInt("axis", -1), len(dims)+1)
		c.Give(0, dtype, slices.Insert(dims, axis, c.WholeDim(c.Ints(1)[0]))...)
	})
}

// gatherND has indices whose last dim holds a coordinate in each indexed dim of the data.
func gatherND(c *ops.Call) {
	dims := c.BindNew(0)
	shape := c.Shape(1)
	batch := int(c.AttrInt("batch_dims", 0))
	indices := slices.Concat(dims[:batch], c.NewDims(shape[batch:len(shape)-1]))
	coordinates := shape[len(shape)-1]
	c.Bind(1, append(slices.Clone(indices), c.WholeDim(coordinates))...)
	end := batch + int(coordinates)
	c.LookUp(dims[batch:end]...)
	for column, d := range dims[batch:end] {
		c.IndexedBy(d, 1).Column = column
	}
	c.Give(0, c.DType(0), append(indices, dims[end:]...)...)
}

// scatterND has the inputs (data, indices as in gatherND, updates).
func scatterND(c *ops.Call) {
	dims := c.BindNew(0)
	indices := c.BindNew(1)
	coordinates := c.Size(indices[len(indices)-1])
	indices = indices[:len(indices)-1]
	c.KeepWhole(dims[:coordinates]...)
	c.Bind(2, slices.Concat(indices, dims[coordinates:])...)
	c.GiveScatter(dims, indices, c.AttrText("reduction", "") == "add")
}
