package aten

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

// defineViews adds the views that PyTorch makes of simpler ones, and the views' twins that copy.
func defineViews(t table) {
	t.define("numpy_T matrix_H", func(c *ops.Call) {
		order := ops.Span(0, c.Rank(0))
		slices.Reverse(order)
		c.Transpose(order)
	})
	t.define("mT mH", func(c *ops.Call) {
		c.Transpose(swapped(c.Rank(0), c.Rank(0)-2, c.Rank(0)-1))
	})
	t.define("swapaxes", func(c *ops.Call) {
		c.Transpose(swapped(c.Rank(0), c.AttrDim("axis0", 0), c.AttrDim("axis1", 0)))
	})
	t.define("movedim", moveDims)
	t.define("ravel", func(c *ops.Call) { c.Reshape(c.DeclaredShape(0)) })
	t.define("view_as reshape_as", func(c *ops.Call) {
		reshape(c)
		dropOther(c)
	})
	t.define("expand_as", func(c *ops.Call) {
		c.Expand(c.DeclaredShape(0))
		c.RunAs("aten.expand.default")
		c.SetAttr("size", c.LocalShape(0)...)
		dropOther(c)
	})
	t.define("atleast_1d atleast_2d atleast_3d", atLeast)
	t.define("meshgrid", meshgrid)
	t.define("narrow", narrow)
	t.define("unfold", func(c *ops.Call) {
		dims := c.BindNew(0)
		shape := c.DeclaredShape(0)
		if axis := c.AttrDim("dimension", 0); len(dims) > 0 {
			dims[axis] = c.WholeDim(shape[axis])
		}
		c.GiveMoved(rule.Strided, append(dims, c.WholeDim(shape[len(dims)])))
	})
	t.define("diagonal", diagonal(0, 1))
	t.define("linalg_diagonal", diagonal(-2, -1))
	t.define("tensor_split unsafe_chunk", func(c *ops.Call) { splitAlong(c, c.AttrDim("dim", 0)) })
	t.define("vsplit", func(c *ops.Call) { splitAlong(c, 0) })
	t.define("hsplit", func(c *ops.Call) { splitAlong(c, min(1, c.Rank(0)-1)) })
	t.define("dsplit", func(c *ops.Call) { splitAlong(c, 2) })
	t.define("sum_to_size", sumToSize)
	defineCopies(t)
}

// defineCopies adds the ops that give what a view would, in memory of their own.
func defineCopies(t table) {
	const names = "alias diagonal expand narrow permute squeeze t transpose unbind unfold unsqueeze"
	for name := range strings.FieldsSeq(names) {
		view := t.builders["aten."+name]
		t.define(name+"_copy", func(c *ops.Call) {
			view(c)
			c.View = rule.Copies
		})
	}
	t.define("view_copy", func(c *ops.Call) {
		if c.Op.Attrs["size"] == nil {
			c.NoRule("it reads its input as another dtype")
		}
		c.Reshape(c.DeclaredShape(0))
		c.View = rule.Copies
		localShape(c, "size")
	})
	t.define("split_with_sizes_copy", func(c *ops.Call) {
		axis := c.AttrDim("dim", 0)
		c.Split(axis, outputSizes(c, axis))
		c.View = rule.Copies
		c.SetAttr("split_sizes", c.LocalSegments(axis, outputSizes(c, axis))...)
	})
}

// dropOther has a rank leave out the tensor of which an op reads only the whole shape.
func dropOther(c *ops.Call) {
	c.In[1].Use = rule.Any
	c.Impl = rule.GlobalShape
	c.RemoveSlots("other")
}

func moveDims(c *ops.Call) {
	if c.Rank(0) == 0 {
		c.Identity()
		return
	}
	from, to := attrAxes(c, "source"), attrAxes(c, "destination")
	rest := slices.DeleteFunc(ops.Span(0, c.Rank(0)), func(a int) bool { return slices.Contains(from, a) })
	order := make([]int, c.Rank(0))
	for axis := range order {
		if i := slices.Index(to, axis); i >= 0 {
			order[axis] = from[i]
		} else {
			order[axis], rest = rest[0], rest[1:]
		}
	}
	c.Transpose(order)
}

// atLeast adds dims of size 1, to one tensor or to each of a list.
func atLeast(c *ops.Call) {
	if len(c.Inputs) > 1 {
		whole(c)
		return
	}
	c.Reshape(c.DeclaredShape(0))
}

// meshgrid gives each output a dim for each input. With "xy", the first two change places.
func meshgrid(c *ops.Call) {
	dims := make([]ops.Dim, len(c.Inputs))
	for k := range dims {
		dims[k] = slices.Concat(c.BindNew(k)...)
	}
	if c.AttrText("indexing", "ij") == "xy" {
		dims = ops.Pick(dims, swapped(len(dims), 0, 1))
	}
	for k := range c.Outputs {
		c.Give(k, c.DType(k), dims...)
	}
}

func narrow(c *ops.Call) {
	axis := c.AttrDim("dim", 0)
	start, isNumber := c.Op.Attrs["start"].(int64)
	if !isNumber {
		along(c, axis)
		c.View = rule.Strided
		return
	}
	if start < 0 {
		start += c.Shape(0)[axis]
	}
	r := c.SliceRange(axis, start, start+c.DeclaredShape(0)[axis], 1)
	c.Slice([]ops.Range{r})
	before, length := c.LocalBounds(r)
	length.From = r.Start
	c.SetScalarAttr("start", before)
	c.SetScalarAttr("length", length)
}

// diagonal returns the builder of a diagonal, which is by default that of the two given dims.
func diagonal(dim1, dim2 int64) ops.Builder {
	return func(c *ops.Call) {
		dims := ops.Drop(c.BindNew(0), c.AttrDim("dim1", dim1), c.AttrDim("dim2", dim2))
		c.GiveMoved(rule.Strided, append(dims, c.WholeDim(c.DeclaredShape(0)[len(dims)])))
	}
}

// outputSizes returns the size of each output along an axis.
func outputSizes(c *ops.Call, axis int) []int64 {
	sizes := make([]int64, len(c.Outputs))
	for k := range sizes {
		sizes[k] = c.DeclaredShape(k)[axis]
	}
	return sizes
}

// splitAlong describes a split into parts of the declared sizes. At indexes that are out of order, the parts overlap.
func splitAlong(c *ops.Call, axis int) {
	sizes := outputSizes(c, axis)
	var total int64
	for _, size := range sizes {
		total = min(total+size, distattr.MaxElements+1)
	}
	if len(c.Inputs) > 1 || total != c.Shape(0)[axis] {
		ops.Slots("self", func(c *ops.Call) { along(c, axis) })(c)
		c.View = rule.Strided
		return
	}
	c.Split(axis, sizes)
	c.RunAs("aten.split_with_sizes.default")
	c.RemoveAttrs("indices", "sections", "chunks")
	c.SetScalarAttr("dim", ops.Fixed(int64(axis)))
	c.SetAttr("split_sizes", c.LocalSegments(axis, sizes)...)
}

// sumToSize undoes a broadcast.
func sumToSize(c *ops.Call) {
	dims := c.BindNew(0)
	shape := c.DeclaredShape(0)
	added := len(dims) - len(shape)
	summed := dims[:added:added]
	out := slices.Clone(dims[added:])
	for i, size := range shape {
		if size != c.Size(out[i]) {
			summed = append(summed, out[i])
			out[i] = nil
		}
	}
	if c.DType(0).IsFloat() { // integers are widened only if there is something to add, which a shard may lack
		c.ReduceOver(distattr.Sum, summed...)
		c.LinearIn(0)
	}
	c.Give(0, outType(c), out...)
	localShape(c, "size")
}
