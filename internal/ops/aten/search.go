package aten

import (
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

// defineSearches adds the ops that look values up, and the less usual ways to read or write by index.
func defineSearches(t table) {
	t.define("bucketize", ops.Slots("self", eachSought))
	t.define("isin", ops.Slots("elements", eachSought))
	t.define("take", ops.Slots("index", eachSought))
	t.define("searchsorted", ops.Slots("self sorted_sequence sorter", searchSorted))
	t.define("take_along_dim", takeAlongDim)
	t.define("index_fill", ops.Slots("self", func(c *ops.Call) { along(c, c.AttrDim("dim", 0)) }))
	t.define("index_reduce", ops.Slots("self source", func(c *ops.Call) { along(c, c.AttrDim("dim", 0)) }))
	t.define("put", func(c *ops.Call) {
		var updates []ops.Dim
		if slices.Equal(c.Shape(1), c.Shape(2)) {
			updates = c.BindNew(1)
			c.Bind(2, updates...)
		}
		dims := c.BindNew(0)
		c.KeepWhole(dims...)
		c.GiveScatter(dims, updates, c.Flag("accumulate"))
	})
	t.define("_unsafe_masked_index", ops.Slots("self mask values indices*", maskedIndex))
	t.define("_unsafe_masked_index_put_accumulate", ops.Slots("self mask values indices*", maskedIndex))
	t.define("segment_reduce", segmentReduce)
	t.define("embedding_bag", ops.Slots("weight", embeddingBag))
	// Where an element goes depends on all those before it.
	t.define("masked_scatter nonzero_static", whole)
	t.define("embedding_renorm", whole)
}

// eachSought describes an op that has a result for each element of input 0, if it has that, and reads the others whole.
func eachSought(c *ops.Call) {
	var dims []ops.Dim
	if c.Has(0) {
		dims = c.BindNew(0)
	}
	c.Give(0, outType(c), dims...)
}

// searchSorted looks for values in one sequence, or for each row of values in a row of its own.
func searchSorted(c *ops.Call) {
	eachSought(c)
	if n := c.Rank(1) - 1; n > 0 {
		sequences := append(inputDims(c, 0)[:n], c.WholeDim(c.Shape(1)[n]))
		c.Bind(1, sequences...)
		c.BindBroadcast(2, sequences...)
	}
}

// takeAlongDim is a gather whose operands broadcast in the other dims. With no dim, it takes them as flat.
func takeAlongDim(c *ops.Call) {
	if c.Op.Attrs["dim"] == nil || c.Rank(0) == 0 {
		giveBatch(c, []ops.Dim{slices.Concat(c.BindNew(1)...)})
		return
	}
	axis := c.AttrDim("dim", 0)
	dims := c.NewDims(c.DeclaredShape(0))
	c.BindBroadcast(0, ops.Replace(dims, axis, c.WholeDim(c.Shape(0)[axis]))...)
	c.BindBroadcast(1, dims...)
	c.Give(0, outType(c), dims...)
}

// maskedIndex reads the elements that index tensors select where a mask holds, or adds values to them.
// It has the inputs (data, mask, values, indices...).
func maskedIndex(c *ops.Call) {
	const first = 3
	dims := c.BindNew(0)
	var axes []int
	var shapes [][]int64
	for k := first; k < len(c.Inputs); k++ {
		if c.Has(k) {
			axes = append(axes, k-first)
			shapes = append(shapes, c.Shape(k))
		}
	}
	c.KeepWhole(ops.Pick(dims, axes)...)
	indices := c.NewDims(c.BroadcastShapes(shapes...))
	for k := first; k < len(c.Inputs); k++ {
		c.BindBroadcast(k, indices...)
	}
	at := axes[0]
	if axes[len(axes)-1]-at >= len(axes) { // indices that are not neighbours put their dims first
		at = 0
	}
	selection := slices.Insert(ops.Drop(dims, axes...), at, indices...)
	c.BindBroadcast(1, selection...)
	if !c.Has(2) {
		c.Give(0, outType(c), selection...)
		return
	}
	c.BindBroadcast(2, selection...)
	c.GiveScatter(dims, indices, true)
}

// isMask reports whether input k, as an index, selects by truth.
func isMask(c *ops.Call, k int) bool {
	return c.Has(k) && (c.DType(k) == program.Bool || c.DType(k) == program.Uint8)
}

// putByMask describes data[:, mask] = values. If that is the only index, and
// all that it selects get the same values, each element can be written alone.
func putByMask(c *ops.Call) {
	present := c.Present()
	if len(present) != 3 {
		whole(c)
		return
	}
	mask, values := present[1], present[2]
	start := mask - 1
	end := start + c.Rank(mask)
	trailing := c.Rank(0) - end
	if digit.Product(c.Shape(values)[:max(c.Rank(values)-trailing, 0)]) != 1 {
		whole(c)
		return
	}
	dims := c.Along()
	c.Bind(mask, dims[start:end]...)
	c.BindBroadcast(values, slices.Concat(make([]ops.Dim, c.Rank(values)), dims[end:])...)
}

// segmentReduce has lengths or offsets with the data's dims up to the axis.
func segmentReduce(c *ops.Call) {
	axis := c.AttrDim("axis", 0)
	dims := c.BindNew(0)
	for _, k := range c.Present()[1:] {
		c.Bind(k, append(dims[:axis:axis], c.WholeDim(c.Shape(k)[axis]))...)
	}
	c.Give(0, outType(c), ops.Replace(dims, axis, c.WholeDim(c.DeclaredShape(0)[axis]))...)
}

// embeddingBag can be cut by the table's columns. After the bags it gives
// what is known from the indices alone, and for a maximum each element's row.
func embeddingBag(c *ops.Call) {
	columns := c.BindNew(0)[1]
	c.KeepNonEmpty(columns)
	for k, declared := range c.Declared {
		switch {
		case declared == nil:
		case declared.Rank() == 2:
			c.Give(k, declared.DType, c.WholeDim(c.DeclaredShape(k)[0]), columns)
		default:
			c.GivePassive(k, declared.DType, c.WholeDims(c.DeclaredShape(k))...)
		}
	}
}
