package ops

import (
	"slices"
	"strconv"

	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// withXShape adds the second output that holds no data, only the input's shape after a 0.
func withXShape(b builder) builder {
	return func(c *call) {
		b(c)
		c.givePassive(1, c.dtype(0), c.wholes(append([]int64{0}, c.shape(0)...))...)
	}
}

// paddleFill gives an output of which every element is the attribute value, or input 0 if there is one.
func paddleFill(c *call, dims []dim) {
	c.give(0, c.paddleType("dtype", program.Float32), dims...)
	value := floating(c.attrFloat("value", 0))
	if n, err := strconv.ParseInt(c.attrText("str_value", ""), 10, 64); err == nil {
		value = integer(n)
	}
	if !c.has(0) {
		c.fold(0, nil, func([]int64) num { return value })
	}
}

func init() {
	const moves, pirMoves = "X -> Out XShape", "0 -> 0 1"
	paddle("reshape reshape2", moves, "reshape reshape_", pirMoves, withXShape(func(c *call) {
		shape := c.steering("ShapeTensor", "Shape", "1", "shape")
		for i, size := range shape {
			if size == 0 {
				shape[i] = c.shape(0)[i]
			}
		}
		c.reshape(shape)
	}))
	paddle("transpose transpose2", moves, "transpose", pirMoves, withXShape(func(c *call) { c.transpose(c.axes(c.steering("perm", "axis"), c.rank(0))) }))
	paddle("squeeze squeeze2", moves, "squeeze squeeze_", pirMoves, withXShape(func(c *call) {
		if axes := c.axes(c.steering("1", "axes"), max(c.rank(0), 1)); len(axes) > 0 && c.rank(0) > 0 {
			c.squeezeAmong(axes)
		} else {
			c.squeeze(nil)
		}
	}))
	paddle("unsqueeze unsqueeze2", moves, "unsqueeze unsqueeze_", pirMoves, withXShape(func(c *call) {
		// Each axis counts in the shape that the earlier ones left.
		dims := c.fresh(0)
		axes := c.steering("AxesTensorList", "AxesTensor", "1", "axes")
		c.chargeAxes(axes)
		for _, axis := range axes {
			dims = slices.Insert(dims, c.axis(axis, len(dims)+1), nil)
		}
		c.moved(rule.Same, dims)
		c.keepElements()
	}))
	paddle("flatten_contiguous_range", moves, "flatten flatten_", pirMoves, withXShape(func(c *call) {
		if c.rank(0) == 0 {
			c.reshape([]int64{1})
			return
		}
		shape, start, stop := c.shape(0), c.dimArg("start_axis", 1), c.dimArg("stop_axis", -1)
		if start > stop {
			c.fail("start_axis %d is after stop_axis %d", start, stop)
		}
		c.reshape(slices.Concat(shape[:start], []int64{product(shape[start : stop+1])}, shape[stop+1:]))
	}))
	paddle("reshape2_grad squeeze2_grad unsqueeze2_grad flatten_contiguous_range_grad", "Out@GRAD XShape -> X@GRAD", "", "", func(c *call) {
		c.reshape(c.shape(1)[1:])
	})
	paddle("transpose2_grad", "Out@GRAD -> X@GRAD", "", "", func(c *call) {
		order := make([]int, c.rank(0))
		for i, a := range c.axes(c.attrInts("axis"), len(order)) {
			order[a] = i
		}
		c.transpose(order)
	})
	axis := func(c *call, slot string) int {
		return c.axis(append(c.steering("AxisTensor", slot, "axis"), 0)[0], c.rank(0))
	}
	paddle("concat", "X* -> Out", "concat", "0* -> 0", func(c *call) { c.concat(axis(c, "1"), c.present()...) })
	paddle("stack", "X* -> Y", "stack", "0* -> 0", func(c *call) { c.stack(c.attrInt("axis", 0)) })
	split := func(axisSlot, sizesSlot string) builder {
		return func(c *call) {
			a, sizes := axis(c, axisSlot), c.steering("SectionsTensorList", sizesSlot, "sections")
			n := c.shape(0)[a]
			if len(sizes) == 0 {
				sizes = slices.Repeat([]int64{n / int64(len(c.out))}, len(c.out))
			}
			if free := slices.Index(sizes, -1); free >= 0 {
				for _, size := range sizes {
					n -= max(size, 0)
				}
				sizes[free] = n
			}
			c.split(a, sizes)
		}
	}
	paddle("split", "X -> Out*", "split", "0 -> 0*", split("2", "1"))
	paddle("", "", "split_with_num", "0 -> 0*", split("1", "none"))
	paddle("slice", "Input -> Out", "slice", "0 -> 0", func(c *call) {
		starts, ends := c.steering("StartsTensor", "StartsTensorList", "1", "starts"), c.steering("EndsTensor", "EndsTensorList", "2", "ends")
		var cuts []cut
		for i, a := range c.axes(c.attrInts("axes"), c.rank(0)) {
			cuts = append(cuts, c.clamp(a, starts[i], ends[i], 1))
		}
		dropped := c.axes(c.attrInts("decrease_axis"), c.rank(0))
		if c.slice(cuts, dropped...); len(dropped) > 0 {
			c.keepOneElement(0)
		}
	})
	paddle("set_value", "Input ValueTensor -> Out", "", "", func(c *call) {
		axes := c.axes(c.attrInts("axes"), c.rank(0))
		dims := c.along(0, axes...)
		if !c.has(1) {
			return
		}
		// The value is broadcast to the slice, from which some dims may be gone.
		shape, kept := c.shape(1), drop(dims, c.axes(c.attrInts("decrease_axes"), len(dims)), false)
		if len(shape) == len(dims) {
			kept = dims
		}
		own := c.wholes(shape)
		for i, d := range kept[max(len(kept)-len(shape), 0):] {
			if !c.Factors[d[0]].Whole && shape[i] == c.size(d) {
				own[i] = d
			}
		}
		c.bind(1, own...)
	})
	paddle("expand_v2", "X -> Out", "expand", "0 -> 0", func(c *call) {
		shape := c.steering("Shape", "expand_shapes_tensor", "1", "shape")
		for i, size := range shape {
			if size == -1 {
				shape[i] = 1
			}
		}
		c.expand(shape)
	})
	paddle("tile", "X -> Out", "tile", "0 -> 0", func(c *call) {
		repeats := c.steering("RepeatTimes", "repeat_times_tensor", "1", "repeat_times")
		if len(repeats) > c.rank(0) {
			c.unknown("it adds dims")
		}
		c.tile(append(slices.Repeat([]int64{1}, c.rank(0)-len(repeats)), repeats...))
	})
	measure := func(dtype program.DType) builder {
		return func(c *call) { c.measure(dtype, []int64{int64(c.rank(0))}, c.shape(0)...) }
	}
	paddle("shape", "Input -> Out", "shape", "0 -> 0", measure(program.Int32))
	paddle("", "", "shape64", "0 -> 0", measure(program.Int64))
	paddle("fill_constant", "ValueTensor -> Out", "full", "none -> 0", func(c *call) {
		paddleFill(c, c.factors(c.steering("ShapeTensor", "ShapeTensorList", "shape")))
	})
	paddle("", "", "full_with_tensor", "0 -> 0", func(c *call) { paddleFill(c, c.factors(c.steering("1"))) })
	paddle("fill_constant_batch_size_like", "none Input -> Out", "", "", func(c *call) {
		shape, at := c.attrInts("shape"), c.attrInt("output_dim_idx", 0)
		batch := c.fresh(1)[c.attrInt("input_dim_idx", 0)]
		shape[at], c.In[1].Use = 1, rule.Shaped
		paddleFill(c, with(c.factors(shape), int(at), batch))
	})
	paddle("fill_any_like fill_zeros_like", "X -> Out", "full_like", "0 -> 0", func(c *call) {
		c.give(0, c.paddleType("dtype", c.dtype(0)), c.fresh(0)...)
		c.In[0].Use = rule.Shaped
	})
	paddle("", "", "full_int_array", "-> 0", func(c *call) {
		values := c.attrInts("value")
		c.constant(program.Int64, []int64{int64(len(values))}, nil)
		c.fold(0, nil, func(index []int64) num { return integer(values[index[0]]) })
	})
	paddle("assign_value", "-> Out", "", "", func(c *call) {
		c.constant(c.paddleType("dtype", program.Float32), c.attrInts("shape"), nil)
		if values := append(c.attrInts("int32_values"), c.attrInts("int64_values")...); c.out[0].rank() == 1 && int64(len(values)) == c.out[0].Shape[0] {
			c.fold(0, nil, func(index []int64) num { return integer(values[index[0]]) })
		}
	})
	paddle("gather", "X Index -> Out", "gather", "0 1 -> 0", func(c *call) {
		if c.rank(1) > 1 {
			c.unknown("its index is a column")
		}
		c.take(0, 1, c.axis(append(c.steering("Axis", "2", "axis"), 0)[0], c.rank(0)))
	})
	paddle("one_hot_v2", "X -> Out", "one_hot", "0 -> 0", func(c *call) {
		c.give(0, program.Float32, append(c.fresh(0), c.whole(c.steering("depth_tensor", "1", "depth")[0]))...)
	})
}
