package aten

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func defineIndexing(t table) {
	t.define("embedding", func(c *ops.Call) {
		c.Take(0)
		c.Lookups[0].PaddingAttr = "padding_idx"
		if c.Flag("scale_grad_by_freq") { // the gradient needs each row's count among all the indices
			c.KeepWhole(c.Lookups[0].Dim)
			for _, d := range c.In[1].Dims {
				c.KeepWhole(d.Factors)
			}
		}
	})
	t.define("embedding_dense_backward", func(c *ops.Call) {
		dims := c.BindNew(0)
		indices := dims[:len(dims)-1]
		c.Bind(1, indices...)
		if !c.Flag("scale_grad_by_freq") {
			c.ReduceOver(distattr.Sum, indices...)
		}
		c.Give(0, c.DType(0), c.WholeDim(c.DeclaredShape(0)[0]), dims[len(dims)-1])
	})
	t.define("index_select", orScalar(func(c *ops.Call) { c.Take(c.AttrDim("dim", 0)) }))
	t.define("gather", orScalar(func(c *ops.Call) {
		axis := c.AttrDim("dim", 0)
		dims, indices := c.BindAlongCutAxis(axis)
		c.LookUp(dims[axis])
		c.IndexedBy(dims[axis], 1)
		c.Give(0, c.DType(0), indices...)
	}))
	t.define("scatter scatter_add scatter_reduce", orScalar(func(c *ops.Call) {
		axis := c.AttrDim("dim", 0)
		dims, indices := c.BindAlongCutAxis(axis)
		c.WrittenAt(dims[axis], 1)
		if c.Has(2) && !slices.Equal(c.Shape(1), c.Shape(2)) {
			c.KeepWhole(slices.Concat(dims, indices)...)
		} else if c.Has(2) {
			c.Bind(2, indices...)
		}
		c.GiveScatter(dims, indices[axis:axis+1], c.Op.Type == "aten.scatter_add.default")
	}))
	t.define("index_add index_copy", orScalar(func(c *ops.Call) {
		axis := c.AttrDim("dim", 0)
		dims := c.BindNew(0)
		indices := c.BindNew(1)
		c.WrittenAt(dims[axis], 1)
		c.Bind(2, ops.Replace(dims, axis, indices[0])...)
		c.GiveScatter(dims, indices, c.Op.Type == "aten.index_add.default")
	}))
	t.define("index _unsafe_index", func(c *ops.Call) {
		x := bindAdvancedIndex(c, len(c.Inputs))
		c.LookUp(x.indexed...)
		for _, k := range c.Present()[1:] {
			c.IndexedBy(x.data[k-1], k)
		}
		c.Give(0, c.DType(0), x.selection...)
	})
	t.define("index_put _unsafe_index_put", func(c *ops.Call) {
		values := len(c.Inputs) - 1
		if slices.ContainsFunc(ops.Span(1, values), func(k int) bool { return isMask(c, k) }) {
			putByMask(c)
			return
		}
		x := bindAdvancedIndex(c, values)
		for _, k := range c.Present()[1:] {
			if k < values {
				c.WrittenAt(x.data[k-1], k)
			}
		}
		c.BindBroadcast(values, x.selection...)
		c.GiveScatter(x.data, x.indices, c.Flag("accumulate"))
	})
	t.define("one_hot", func(c *ops.Call) {
		dims := c.BindNew(0)
		if c.AttrInt("num_classes", -1) < 0 {
			c.KeepWhole(dims...) // the number of classes comes from the data
		}
		c.Give(0, outType(c), append(dims, c.WholeDim(c.DeclaredShape(0)[len(dims)]))...)
	})
}

// An advancedIndex holds the dims of an expression such as data[:, i, j].
type advancedIndex struct {
	// indexed holds those of data that have an index tensor.
	data, indexed []ops.Dim
	// indices holds the dims that the index tensors broadcast to, and selection those of the whole expression.
	indices, selection []ops.Dim
}

// bindAdvancedIndex binds the data, which is input 0, and the index tensors after
// it, up to but not including input end. An omitted one takes its whole dim.
func bindAdvancedIndex(c *ops.Call, end int) advancedIndex {
	x := advancedIndex{data: c.BindNew(0)}
	var axes []int
	var shapes [][]int64
	for k := 1; k < end; k++ {
		if !c.Has(k) {
			continue
		}
		if c.DType(k) == program.Bool || c.DType(k) == program.Uint8 {
			c.NoRule("it is indexed by a mask")
		}
		axes = append(axes, k-1)
		shapes = append(shapes, c.Shape(k))
	}
	x.indices = c.NewDims(c.BroadcastShapes(shapes...))
	for k := 1; k < end; k++ {
		c.BindBroadcast(k, x.indices...)
	}
	// Indices that are not neighbours put their dims first.
	at := axes[0]
	if axes[len(axes)-1]-at >= len(axes) {
		at = 0
	}
	x.indexed = ops.Pick(x.data, axes)
	x.selection = slices.Insert(ops.Drop(x.data, axes...), at, x.indices...)
	return x
}
