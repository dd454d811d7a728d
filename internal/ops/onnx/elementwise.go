package onnx

import (
	"math"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

func defineElementwise(t ops.Table) {
	t.Define(`Acos Acosh Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BitShift Celu Clip Cos Cosh
		Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Mish Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus
		Softsign Swish Tan Tanh ThresholdedRelu`, pointwise("", nil))
	t.Define("IsInf IsNaN", pointwise(program.Bool, nil))
	t.Define("Add Sum", pointwise("", ops.Add, (*ops.Call).LinearInAll))
	t.Define("Sub", pointwise("", ops.Subtract, (*ops.Call).LinearInAll))
	t.Define("Mul", pointwise("", ops.Multiply, (*ops.Call).LinearInEach))
	t.Define("Div", pointwise("", ops.Divide, (*ops.Call).LinearInDividend))
	t.Define("Mean", pointwise("", nil, func(c *ops.Call) {
		if c.DType(0).IsFloat() { // a mean of integers is rounded
			c.LinearInAll()
		}
	}))
	t.Define("Neg", pointwise("", negate, (*ops.Call).LinearInAll))
	t.Define("Abs", pointwise("", absolute))
	t.Define("Max", pointwise("", largest))
	t.Define("Min", pointwise("", smallest))
	t.Define("Floor", floatFunction(math.Floor))
	t.Define("Ceil", floatFunction(math.Ceil))
	t.Define("Sqrt", floatFunction(math.Sqrt))
	t.Define("Reciprocal", floatFunction(func(x float64) float64 { return 1 / x }))
	t.Define("Pow", pointwise("", func(x []ops.Num) ops.Num { return ops.FromFloat(math.Pow(x[0].Float, x[1].Float)) }))
	t.Define("Not", pointwise("", func(x []ops.Num) ops.Num { return ops.FromBool(x[0].Float == 0) }))
	t.Define("And", predicate(func(a, b float64) bool { return a != 0 && b != 0 }))
	t.Define("Or", predicate(func(a, b float64) bool { return a != 0 || b != 0 }))
	t.Define("Xor", predicate(func(a, b float64) bool { return a != b }))
	t.Define("Equal", predicate(func(a, b float64) bool { return a == b }))
	t.Define("Less", predicate(func(a, b float64) bool { return a < b }))
	t.Define("Greater", predicate(func(a, b float64) bool { return a > b }))
	t.Define("LessOrEqual", predicate(func(a, b float64) bool { return a <= b }))
	t.Define("GreaterOrEqual", predicate(func(a, b float64) bool { return a >= b }))
	t.Define("Mod", mod)
	t.Define("PRelu", func(c *ops.Call) {
		if !since(c, 7) && digit.Product(c.Shape(1)) > 1 {
			c.NoRule(legacyBroadcast)
		}
		c.Pointwise(c.DType(0), 0, 1)
	})
	t.Define("Where", func(c *ops.Call) {
		c.Pointwise(c.DType(1), 0, 1, 2)
		c.FoldEach(func(x []ops.Num) ops.Num {
			if x[0].Float != 0 {
				return x[1]
			}
			return x[2]
		})
		c.LinearIn(1, 2)
	})
	t.Define("Cast", func(c *ops.Call) { c.Cast(attrDType(c, "to", "")) })
	t.Define("CastLike", func(c *ops.Call) {
		c.Cast(c.DType(1))
		c.In[1].Use = rule.Any
	})
	t.Define("Dropout", ops.Random(func(c *ops.Call) { c.Give(1, program.Bool, c.Pointwise(c.DType(0), 0)...) }))
	t.Define("Bernoulli RandomNormalLike RandomUniformLike", ops.Random(func(c *ops.Call) {
		c.Along(ops.Span(0, c.Rank(0))...)
		c.Outputs[0].DType = attrDType(c, "dtype", c.DType(0))
	}))
}

const legacyBroadcast = "it broadcasts as operator sets before 7 did"

// pointwise returns the builder of an element-wise op on all its inputs. An empty dtype
// is that of input 0, fold may be nil, and the builders in then add to the rule.
func pointwise(dtype program.DType, fold ops.Folder, then ...ops.Builder) ops.Builder {
	return func(c *ops.Call) {
		if c.Op.Attrs["broadcast"] != nil && c.Op.Attrs["axis"] != nil {
			c.NoRule(legacyBroadcast)
		}
		result := dtype
		if result == "" {
			result = c.DType(0)
		}
		c.Pointwise(result, c.Present()...)
		if fold != nil {
			c.FoldEach(fold)
		}
		for _, b := range then {
			b(c)
		}
	}
}

func floatFunction(f func(float64) float64) ops.Builder {
	return pointwise("", func(x []ops.Num) ops.Num { return ops.FromFloat(f(x[0].Float)) })
}

func predicate(holds func(a, b float64) bool) ops.Builder {
	return pointwise(program.Bool, func(x []ops.Num) ops.Num { return ops.FromBool(holds(x[0].Float, x[1].Float)) })
}

var (
	largest  = ops.Arithmetic(func(a, b int64) int64 { return max(a, b) }, math.Max)
	smallest = ops.Arithmetic(func(a, b int64) int64 { return min(a, b) }, math.Min)
)

func negate(x []ops.Num) ops.Num { return ops.Num{Int: -x[0].Int, Float: -x[0].Float} }

func absolute(x []ops.Num) ops.Num {
	return ops.Num{Int: max(x[0].Int, -x[0].Int), Float: math.Abs(x[0].Float)}
}

// mod gives an integer remainder the sign of the divisor, or with fmod that of the dividend.
func mod(c *ops.Call) {
	remainder := func(a, b int64) int64 {
		// Floats are folded as integers too, and a divisor of 0.5 is then 0.
		if b == 0 {
			return 0
		}
		r := a % b
		if r != 0 && (r < 0) != (b < 0) && !c.Flag("fmod") {
			r += b
		}
		return r
	}
	pointwise("", ops.Arithmetic(remainder, math.Mod))(c)
}
