package ops

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/onnxtype"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// since reports whether the program's operator set is the given version or newer.
func (c *call) since(version int) bool { return c.opset == 0 || c.opset >= version }

// onnxType returns the element type that an attribute names.
func (c *call) onnxType(name string, otherwise program.DType) program.DType {
	if t, _ := onnxtype.DType(c.attrInt(name, 0)); t != "" {
		return t
	}
	return otherwise
}

// listAt returns a list that older versions have as an attribute and newer ones as input k, or nil.
func (c *call) listAt(k int, name string) []int64 {
	if c.has(k) {
		return c.values(k)
	}
	return c.attrInts(name)
}

// onnxMap describes an element-wise op on all inputs, which fold computes unless it is nil.
func onnxMap(dtype program.DType, fold func(x []num) num, then ...builder) builder {
	return func(c *call) {
		if c.op.Attrs["broadcast"] != nil && c.op.Attrs["axis"] != nil {
			c.unknown("it broadcasts as operator sets before 7 did")
		}
		result := dtype
		if result == "" {
			result = c.dtype(0)
		}
		if c.elementwise(result, c.present()...); fold != nil {
			c.foldEach(fold)
		}
		for _, b := range then {
			b(c)
		}
	}
}

// arithmetic folds integers and reals alike; the output's type picks which counts.
func arithmetic(ints func(a, b int64) int64, reals func(a, b float64) float64) func([]num) num {
	return func(x []num) num {
		acc := x[0]
		for _, y := range x[1:] {
			acc = num{ints(acc.i, y.i), reals(acc.f, y.f)}
		}
		return acc
	}
}

var (
	add      = arithmetic(func(a, b int64) int64 { return a + b }, func(a, b float64) float64 { return a + b })
	subtract = arithmetic(func(a, b int64) int64 { return a - b }, func(a, b float64) float64 { return a - b })
	multiply = arithmetic(func(a, b int64) int64 { return a * b }, func(a, b float64) float64 { return a * b })
	largest  = arithmetic(func(a, b int64) int64 { return max(a, b) }, math.Max)
	smallest = arithmetic(func(a, b int64) int64 { return min(a, b) }, math.Min)
	divide   = arithmetic(func(a, b int64) int64 {
		if b == 0 {
			return 0
		}
		return a / b
	}, func(a, b float64) float64 { return a / b })
)

func real1(f func(float64) float64) func([]num) num {
	return func(x []num) num { return floating(f(x[0].f)) }
}

func compare(holds func(a, b float64) bool) builder {
	return onnxMap(program.Bool, func(x []num) num { return boolean(holds(x[0].f, x[1].f)) })
}

func linearInAll(c *call) { c.linear(c.present()...) }

func linearInEach(c *call) {
	for _, k := range c.present() {
		c.linear(k)
	}
}

// linearIfReal is for an op that divides, and so rounds integers.
func linearIfReal(inputs ...int) builder {
	return func(c *call) {
		if c.dtype(0).IsFloat() && inputs == nil {
			linearInAll(c)
		} else if c.dtype(0).IsFloat() {
			c.linear(inputs...)
		}
	}
}

func init() {
	define(`Acos Acosh Asin Asinh Atan Atanh BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BitShift Celu Clip Cos Cosh Elu Erf Exp
		Gelu HardSigmoid HardSwish LeakyRelu Log Mish Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Swish Tan
		Tanh ThresholdedRelu`, onnxMap("", nil))
	define("IsInf IsNaN", onnxMap(program.Bool, nil))
	define("Add Sum", onnxMap("", add, linearInAll))
	define("Sub", onnxMap("", subtract, linearInAll))
	define("Mul", onnxMap("", multiply, linearInEach))
	define("Div", onnxMap("", divide, linearIfReal(0)))
	define("Mean", onnxMap("", nil, linearIfReal()))
	define("Neg", onnxMap("", func(x []num) num { return num{-x[0].i, -x[0].f} }, linearInAll))
	define("Abs", onnxMap("", func(x []num) num { return num{max(x[0].i, -x[0].i), math.Abs(x[0].f)} }))
	define("Max", onnxMap("", largest))
	define("Min", onnxMap("", smallest))
	define("Floor", onnxMap("", real1(math.Floor)))
	define("Ceil", onnxMap("", real1(math.Ceil)))
	define("Sqrt", onnxMap("", real1(math.Sqrt)))
	define("Reciprocal", onnxMap("", real1(func(x float64) float64 { return 1 / x })))
	define("Pow", onnxMap("", func(x []num) num { return floating(math.Pow(x[0].f, x[1].f)) }))
	define("Not", onnxMap("", func(x []num) num { return boolean(x[0].f == 0) }))
	define("And", compare(func(a, b float64) bool { return a != 0 && b != 0 }))
	define("Or", compare(func(a, b float64) bool { return a != 0 || b != 0 }))
	define("Xor", compare(func(a, b float64) bool { return a != b }))
	define("Equal", compare(func(a, b float64) bool { return a == b }))
	define("Less", compare(func(a, b float64) bool { return a < b }))
	define("Greater", compare(func(a, b float64) bool { return a > b }))
	define("LessOrEqual", compare(func(a, b float64) bool { return a <= b }))
	define("GreaterOrEqual", compare(func(a, b float64) bool { return a >= b }))
	define("Mod", func(c *call) {
		onnxMap("", arithmetic(func(a, b int64) int64 {
			// Reals are folded as integers too, and 0.5 is then 0.
			if b == 0 {
				return 0
			}
			r := a % b
			if r != 0 && (r < 0) != (b < 0) && !c.flag("fmod") {
				r += b
			}
			return r
		}, math.Mod))(c)
	})
	define("PRelu", func(c *call) {
		if !c.since(7) && product(c.shape(1)) > 1 {
			c.unknown("it broadcasts as operator sets before 7 did")
		}
		c.elementwise(c.dtype(0), 0, 1)
	})
	define("Where", func(c *call) {
		c.elementwise(c.dtype(1), 0, 1, 2)
		c.foldEach(func(x []num) num { return x[2-boolean(x[0].f != 0).i] })
		c.linear(1, 2)
	})
	define("Cast", func(c *call) { c.convert(0, c.onnxType("to", "")) })
	define("CastLike", func(c *call) {
		c.convert(0, c.dtype(1))
		c.In[1].Use = rule.Any
	})
	define("Dropout", func(c *call) {
		c.give(1, program.Bool, c.elementwise(c.dtype(0), 0)...)
		c.Random = true
	})
	define("Bernoulli RandomNormalLike RandomUniformLike", func(c *call) {
		c.along(0, span(0, c.rank(0))...)
		c.out[0].DType, c.Random = c.onnxType("dtype", c.dtype(0)), true
	})

	for opType, op := range map[string]distattr.Reduce{
		"ReduceSum": distattr.Sum, "ReduceMean": distattr.Avg, "ReduceMax": distattr.Max, "ReduceMin": distattr.Min,
		"ReduceProd": distattr.Product, "ReduceL1": distattr.Sum, "ReduceSumSquare": distattr.Sum,
		"ReduceL2": gather, "ReduceLogSum": gather, "ReduceLogSumExp": gather,
	} {
		define(opType, func(c *call) { onnxReduce(c, op) })
	}
	define("ArgMax ArgMin", func(c *call) {
		c.reduce(0, program.Int64, gather, []int{c.axis(c.attrInt("axis", 0), c.rank(0))}, c.attrInt("keepdims", 1) != 0)
	})
	define("TopK", func(c *call) {
		axis := c.axis(c.attrInt("axis", -1), c.rank(0))
		dims := with(c.fresh(0), axis, c.whole(c.listAt(1, "k")[0]))
		c.give(0, c.dtype(0), dims...)
		c.give(1, program.Int64, dims...)
	})
	define("CumSum", func(c *call) {
		c.along(0, c.axis(c.values(1)[0], c.rank(0)))
		c.linear(0)
	})
	define("CumProd", func(c *call) { c.along(0, c.axis(c.values(1)[0], c.rank(0))) })
	define("Softmax LogSoftmax Hardmax", func(c *call) {
		if c.since(13) {
			c.along(0, c.axis(c.attrInt("axis", -1), c.rank(0)))
		} else {
			c.normalize(0, c.axis(c.attrInt("axis", 1), c.rank(0)))
		}
	})

	define("MatMul", func(c *call) { c.product(0, 1, -1, c.matmul(0, 1, false, false).out) })
	define("Gemm", func(c *call) {
		out := c.matmul(0, 1, c.flag("transA"), c.flag("transB")).out
		c.bindBroadcast(2, out...)
		c.product(0, 1, 2, out)
	})
	define("MatMulInteger", func(c *call) {
		m := c.matmul(0, 1, false, false)
		if c.has(2) && c.rank(2) == 1 && len(m.a) == 2 {
			c.perChannel(m.a[0], 2)
		} else {
			c.bindBroadcast(2, m.a...)
		}
		c.bindBroadcast(3, m.b...)
		c.give(0, program.Int32, m.out...)
	})
	define("Einsum", func(c *call) { c.equation(c.attrText("equation", "")).build(c) })

	define("QuantizeLinear", func(c *call) {
		dtype := program.Uint8
		if c.has(2) {
			dtype = c.dtype(2)
		}
		onnxQuantize(c, c.onnxType("output_dtype", dtype))
	})
	define("DequantizeLinear", func(c *call) { onnxQuantize(c, c.onnxType("output_dtype", c.dtype(1))) })
	define("DynamicQuantizeLinear", func(c *call) {
		c.give(0, program.Uint8, c.fresh(0)...)
		c.give(1, program.Float32)
		c.give(2, program.Uint8)
	})
}

func onnxReduce(c *call, op distattr.Reduce) {
	axes := c.axes(c.listAt(1, "axes"), c.rank(0))
	if len(axes) == 0 && !c.flag("noop_with_empty_axes") {
		axes = span(0, c.rank(0))
	}
	c.reduce(0, c.dtype(0), op, axes, c.attrInt("keepdims", 1) != 0)
	if c.op.Type == "ReduceL1" || c.op.Type == "ReduceSumSquare" {
		c.Linear = nil
	}
	fold := map[string]func([]num) num{"ReduceSum": add, "ReduceProd": multiply, "ReduceMax": largest, "ReduceMin": smallest}[c.op.Type]
	if fold != nil && len(axes) == c.rank(0) && len(c.in[0].nums) > 0 {
		c.fold(0, []int{0}, func([]int64) num { return fold(c.in[0].nums) })
	}
}

// onnxQuantize has scales and zero points for the tensor, for each index of an axis, or for each block along it.
func onnxQuantize(c *call, dtype program.DType) {
	dims := c.fresh(0)
	scales := c.wholes(c.shape(1))
	if block := c.attrInt("block_size", 0); block > 0 {
		axis := c.axis(c.attrInt("axis", 1), len(dims))
		n := c.size(dims[axis])
		blocks := c.factor((n + block - 1) / block)
		if n%block == 0 {
			dims[axis] = slices.Concat(blocks, c.unit("block", block))
		} else {
			c.keepWhole(dims[axis], blocks)
		}
		c.bind(0, dims...)
		scales = with(dims, axis, blocks)
	} else if product(c.shape(1)) > 1 {
		scales = []dim{dims[c.axis(c.attrInt("axis", 1), len(dims))]}
	}
	c.bindBroadcast(1, scales...)
	if c.has(2) && product(c.shape(2)) > 1 {
		c.bind(2, scales...)
	}
	c.give(0, dtype, dims...)
}
