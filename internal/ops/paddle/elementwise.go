package paddle

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

// unaryTypes lists the element-wise ops of one tensor that have the same name in both forms.
const unaryTypes = `abs ceil clip cos elu erf exp floor gelu leaky_relu log logical_not mish pow reciprocal relu relu6
	round rsqrt selu sigmoid sign silu sin softplus softsign sqrt square swish tanh`

// The signatures of most ops of one tensor and of two.
const (
	descUnary, pirUnary   = "X -> Out", "0 -> 0"
	descBinary, pirBinary = "X Y -> Out", "0 1 -> 0"
)

func defineElementwise(t table) {
	t.define(unaryTypes+" hard_sigmoid hard_swish increment", descUnary,
		unaryTypes+" hardsigmoid hardswish relu_ increment", pirUnary,
		func(c *ops.Call) { c.Pointwise(c.DType(0), 0) })
	t.define("assign", descUnary, "assign assign_ assign_out_ share_data_", pirUnary, func(c *ops.Call) {
		c.Cast(c.DType(0))
	})
	t.define("cast", descUnary, "cast", pirUnary, func(c *ops.Call) {
		c.Cast(attrDType(c, "out_dtype", attrDType(c, "dtype", "")))
	})
	t.define("scale", "X ScaleTensor -> Out", "scale scale_", pirBinary, scale)
	t.define("dropout", "X -> Out Mask", "dropout", "0 -> 0 1", ops.Random(func(c *ops.Call) {
		c.Give(1, program.Uint8, c.Pointwise(c.DType(0), 0)...)
	}))
	t.define("elementwise_add", descBinary, "add add_", pirBinary, binary("", ops.Add, (*ops.Call).LinearInAll))
	t.define("elementwise_sub", descBinary, "subtract", pirBinary, binary("", ops.Subtract, (*ops.Call).LinearInAll))
	t.define("elementwise_mul", descBinary, "multiply", pirBinary, binary("", ops.Multiply, (*ops.Call).LinearInEach))
	t.define("elementwise_div", descBinary, "divide", pirBinary, binary("", ops.Divide, (*ops.Call).LinearInDividend))
	t.define("elementwise_max elementwise_min elementwise_pow elementwise_mod elementwise_floordiv", descBinary,
		"maximum minimum elementwise_pow remainder floor_divide", pirBinary, binary("", nil))
	const predicates = `equal not_equal less_than less_equal greater_than greater_equal
		logical_and logical_or logical_xor`
	t.define(predicates, descBinary, predicates, pirBinary, binary(program.Bool, nil))
	t.define("where", "Condition X Y -> Out", "where", "0 1 2 -> 0", func(c *ops.Call) {
		c.Pointwise(c.DType(1), 0, 1, 2)
	})
	t.define("sum", "X* -> Out", "add_n", "0* -> 0", func(c *ops.Call) {
		c.Pointwise(c.DType(0), c.Present()...)
		c.LinearInAll()
	})
	t.define("log_loss", "Predicted Labels -> Loss", "log_loss", pirBinary, func(c *ops.Call) {
		c.Pointwise(c.DType(0), 0, 1)
	})
}

// scale multiplies by input 1 if there is one, and otherwise by an attribute.
func scale(c *ops.Call) {
	bias := attrFloat(c, "bias", 0)
	c.Pointwise(c.DType(0), 0)
	if bias == 0 && c.DType(0).IsFloat() {
		c.LinearIn(0)
	}
	c.Fold(0, c.Present(), func(index []int64) ops.Num {
		factor := attrFloat(c, "scale", 1)
		if c.Has(1) {
			factor = c.Inputs[1].Elements[0].Float
		}
		if c.AttrInt("bias_after_scale", 1) == 0 {
			return ops.FromFloat((c.Inputs[0].At(index).Float + bias) * factor)
		}
		return ops.FromFloat(c.Inputs[0].At(index).Float*factor + bias)
	})
}

// binary returns the builder of an element-wise op of two tensors. An empty dtype
// is that of input 0, fold may be nil, and the builders in then add to the rule.
func binary(dtype program.DType, fold ops.Folder, then ...ops.Builder) ops.Builder {
	return func(c *ops.Call) {
		c.Give(0, cmp.Or(dtype, c.DType(0)), bindPair(c, 0, 1)...)
		c.Elementwise = true
		if fold != nil && c.Rank(0) <= 1 && c.Rank(1) <= 1 {
			c.FoldEach(fold)
		}
		for _, b := range then {
			b(c)
		}
	}
}

// bindPair broadcasts inputs x and y together, and returns the result's dims. The
// attribute axis may say with which dim of the larger the smaller starts.
func bindPair(c *ops.Call, x, y int) []ops.Dim {
	shapes := [][]int64{c.Shape(x), c.Shape(y)}
	rank := max(len(shapes[0]), len(shapes[1]))
	axis := int(c.AttrInt("axis", -1))
	for i, shape := range shapes {
		if axis >= 0 && len(shape) < rank {
			shapes[i] = append(shape, slices.Repeat([]int64{1}, max(rank-axis-len(shape), 0))...)
		}
	}
	dims := c.NewDims(c.BroadcastShapes(shapes...))
	for i, k := range []int{x, y} {
		c.BindBroadcast(k, dims[:len(dims)-len(shapes[i])+c.Rank(k)]...)
	}
	return dims
}
