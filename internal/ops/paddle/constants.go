package paddle

import (
	"slices"
	"strconv"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// defineConstants adds the ops that read at most the shapes of their inputs, or one value to fill with.
func defineConstants(t table) {
	t.define("shape", "Input -> Out", "shape", pirUnary, shapeOp(program.Int32))
	t.definePIR("shape64", pirUnary, shapeOp(program.Int64))
	t.define("fill_constant", "ValueTensor -> Out", "full", "none -> 0", func(c *ops.Call) {
		fill(c, c.NewDims(intArray(c, "ShapeTensor", "ShapeTensorList", "shape")))
		localArray(c, c.LocalShape(0), "none", "shape", "ShapeTensor", "ShapeTensorList")
	})
	t.definePIR("full_with_tensor", pirUnary, func(c *ops.Call) {
		fill(c, c.NewDims(intArray(c, "1")))
		c.SetSlot("1", c.LocalShape(0)...)
	})
	t.defineDesc("fill_constant_batch_size_like", "none Input -> Out", func(c *ops.Call) {
		shape, at := c.AttrInts("shape"), c.AttrInt("output_dim_idx", 0)
		batch := c.BindNew(1)[c.AttrInt("input_dim_idx", 0)]
		c.In[1].Use = rule.Shaped
		shape[at] = 1 // it may be -1, and the batch takes its place
		fill(c, ops.Replace(c.NewDims(shape), int(at), batch))
		c.SetAttr("shape", c.LocalShape(0)...)
	})
	t.define("fill_any_like fill_zeros_like", descUnary, "full_like", pirUnary, func(c *ops.Call) {
		c.Give(0, attrDType(c, "dtype", c.DType(0)), c.BindNew(0)...)
		c.In[0].Use = rule.Shaped
	})
	t.definePIR("full_int_array", "-> 0", func(c *ops.Call) {
		values := c.AttrInts("value")
		c.Constant(program.Int64, []int64{int64(len(values))}, nil)
		c.FoldInts(values)
	})
	t.defineDesc("assign_value", "-> Out", func(c *ops.Call) {
		c.Constant(attrDType(c, "dtype", program.Float32), c.AttrInts("shape"), nil)
		values := append(c.AttrInts("int32_values"), c.AttrInts("int64_values")...)
		if slices.Equal(c.Outputs[0].Shape, []int64{int64(len(values))}) {
			c.FoldInts(values)
		}
	})
}

func shapeOp(dtype program.DType) ops.Builder {
	return func(c *ops.Call) { c.ShapeQuery(dtype, []int64{int64(c.Rank(0))}, c.Shape(0)...) }
}

// fill gives an output of which every element is the attribute value, or input 0 if there is one.
func fill(c *ops.Call, dims []ops.Dim) {
	c.Give(0, attrDType(c, "dtype", program.Float32), dims...)
	value := ops.FromFloat(attrFloat(c, "value", 0))
	if n, err := strconv.ParseInt(c.AttrText("str_value", ""), 10, 64); err == nil {
		value = ops.FromInt(n)
	}
	if !c.Has(0) {
		c.Fold(0, nil, func([]int64) ops.Num { return value })
	}
}
