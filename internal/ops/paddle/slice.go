package paddle

import (
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
)

func defineSlices(t table) {
	t.define("concat", "X* -> Out", "concat", "0* -> 0", func(c *ops.Call) {
		c.Concat(axisArgument(c, "AxisTensor", "1", "axis"), c.Present()...)
	})
	t.define("stack", "X* -> Y", "stack", "0* -> 0", func(c *ops.Call) { c.Stack(c.AttrInt("axis", 0)) })
	t.define("split", "X -> Out*", "split", "0 -> 0*", split("2", "1"))
	t.definePIR("split_with_num", "0 -> 0*", split("1", "none"))
	t.define("slice", "Input -> Out", "slice", pirUnary, slice)
	t.defineDesc("set_value", "Input ValueTensor -> Out", setValue)
}

// split returns the builder of a split whose axis and sizes PIR has in the given slots.
func split(axisSlot, sizesSlot string) ops.Builder {
	return func(c *ops.Call) {
		axis := axisArgument(c, "AxisTensor", axisSlot, "axis")
		sizes := intArray(c, "SectionsTensorList", sizesSlot, "sections")
		n := c.Shape(0)[axis]
		if len(sizes) == 0 {
			sizes = slices.Repeat([]int64{n / int64(len(c.Outputs))}, len(c.Outputs))
		}
		if free := slices.Index(sizes, -1); free >= 0 {
			for _, size := range sizes {
				n -= max(size, 0)
			}
			sizes[free] = n
		}
		c.Split(axis, sizes)
		if c.Op.Type == "pd_op.split_with_num" { // a rank's pieces may differ in size
			c.RunAs("pd_op.split")
			c.RemoveAttrs("num")
			c.SetSlot("1", c.LocalSegments(axis, sizes)...)
			c.SetSlot("2", ops.Fixed(int64(axis)))
			return
		}
		localArray(c, c.LocalSegments(axis, sizes), sizesSlot, "sections", "SectionsTensorList")
		if c.Op.Attrs["num"] != nil {
			c.SetScalarAttr("num", ops.Fixed(0))
		}
	}
}

func slice(c *ops.Call) {
	starts := intArray(c, "StartsTensor", "StartsTensorList", "1", "starts")
	ends := intArray(c, "EndsTensor", "EndsTensorList", "2", "ends")
	var ranges []ops.Range
	for i, axis := range c.Axes(c.AttrInts("axes"), c.Rank(0)) {
		ranges = append(ranges, c.SliceRange(axis, starts[i], ends[i], 1))
	}
	dropped := c.Axes(c.AttrInts("decrease_axis"), c.Rank(0))
	c.Slice(ranges, dropped...)
	localStarts, localEnds := c.LocalRanges(ranges, starts, ends)
	localArray(c, localStarts, "1", "starts", "StartsTensor", "StartsTensorList")
	localArray(c, localEnds, "2", "ends", "EndsTensor", "EndsTensorList")
	if len(dropped) > 0 {
		keepOneElement(c)
	}
}

// setValue writes an attribute or input 1 over a slice of input 0.
func setValue(c *ops.Call) {
	dims := c.Along(c.Axes(c.AttrInts("axes"), c.Rank(0))...)
	if !c.Has(1) {
		if digit.Product(c.AttrInts("shape")) > 1 { // every rank has all the values of an attribute
			c.KeepWhole(dims...)
		}
		return
	}
	// The value is broadcast to the slice, from which some dims may be gone.
	shape := c.Shape(1)
	kept := ops.Drop(dims, c.Axes(c.AttrInts("decrease_axes"), len(dims))...)
	if len(shape) == len(dims) {
		kept = dims
	}
	own := c.WholeDims(shape)
	for i, d := range kept[max(len(kept)-len(shape), 0):] {
		if !c.Factors[d[0]].Whole && shape[i] == c.Size(d) {
			own[i] = d
		}
	}
	c.Bind(1, own...)
}
