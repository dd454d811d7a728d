package paddle

import (
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

func defineShapes(t table) {
	const desc, pir = "X -> Out XShape", "0 -> 0 1"
	t.define("reshape reshape2", desc, "reshape reshape_", pir, withXShape(reshape))
	t.define("transpose transpose2", desc, "transpose", pir, withXShape(func(c *ops.Call) {
		c.Transpose(c.Axes(intArray(c, "perm", "axis"), c.Rank(0)))
	}))
	t.define("squeeze squeeze2", desc, "squeeze squeeze_", pir, withXShape(squeeze))
	t.define("unsqueeze unsqueeze2", desc, "unsqueeze unsqueeze_", pir, withXShape(unsqueeze))
	t.define("flatten_contiguous_range", desc, "flatten flatten_", pir, withXShape(flatten))
	t.define("expand_v2", descUnary, "expand", pirUnary, func(c *ops.Call) {
		shape := intArray(c, "Shape", "expand_shapes_tensor", "1", "shape")
		for i, size := range shape {
			if size == -1 {
				shape[i] = 1
			}
		}
		c.Expand(shape)
		localArray(c, c.LocalShape(0), "1", "shape", "Shape", "expand_shapes_tensor")
	})
	t.define("tile", descUnary, "tile", pirUnary, func(c *ops.Call) {
		repeats := intArray(c, "RepeatTimes", "repeat_times_tensor", "1", "repeat_times")
		if len(repeats) > c.Rank(0) {
			c.NoRule("it adds dims")
		}
		c.Tile(append(slices.Repeat([]int64{1}, c.Rank(0)-len(repeats)), repeats...))
	})
}

// withXShape adds a second output that holds no data: its shape is the input's after a 0.
func withXShape(b ops.Builder) ops.Builder {
	return func(c *ops.Call) {
		b(c)
		c.GivePassive(1, c.DType(0), c.WholeDims(append([]int64{0}, c.Shape(0)...))...)
	}
}

func reshape(c *ops.Call) {
	shape := intArray(c, "ShapeTensor", "Shape", "1", "shape")
	for i, size := range shape {
		if size == 0 {
			shape[i] = c.Shape(0)[i]
		}
	}
	c.Reshape(shape)
	localArray(c, c.LocalShape(0), "1", "shape", "ShapeTensor", "Shape")
}

func squeeze(c *ops.Call) {
	axes := c.Axes(intArray(c, "1", "axes"), max(c.Rank(0), 1))
	if len(axes) > 0 && c.Rank(0) > 0 {
		c.SqueezeAmong(axes)
	} else {
		c.Squeeze(nil)
	}
}

// unsqueeze counts each axis in the shape that the earlier ones left.
func unsqueeze(c *ops.Call) {
	dims := c.BindNew(0)
	axes := intArray(c, "AxesTensorList", "AxesTensor", "1", "axes")
	c.ChargeAxes(axes)
	for _, axis := range axes {
		dims = slices.Insert(dims, c.Axis(axis, len(dims)+1), nil)
	}
	c.GiveMoved(rule.Same, dims)
	c.KeepElements()
}

func flatten(c *ops.Call) {
	if c.Rank(0) == 0 {
		c.Reshape([]int64{1})
		return
	}
	shape := c.Shape(0)
	start, stop := c.AttrDim("start_axis", 1), c.AttrDim("stop_axis", -1)
	if start > stop {
		c.Fail("start_axis %d is after stop_axis %d", start, stop)
	}
	c.Reshape(slices.Concat(shape[:start], []int64{digit.Product(shape[start : stop+1])}, shape[stop+1:]))
}
