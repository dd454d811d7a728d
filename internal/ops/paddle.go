package ops

import (
	"cmp"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/paddletype"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// Paddle's ops come in two forms. ProgramDesc names its slots, and PIR, whose
// types start with "pd_op.", numbers them and has made operands of many
// attributes. One builder serves both. The shapes that files record are often
// stale, so they are inferred afresh.

// paddle defines the types of both forms, either of which may be "". In PIR,
// operands are in the order of the second signature.
func paddle(types, signature, pirTypes, pirSignature string, b builder) {
	loose := func(signature string) builder {
		run := slots(signature, b)
		return func(c *call) {
			// A type of the same name from elsewhere has other slots.
			if _, outputs, _ := strings.Cut(signature, "->"); len(fields(outputs)) > 0 && slices.Max(append(operandsOf(c.op.Outputs, outputs), -1)) < 0 {
				c.unknown("its slots are not those of Paddle's op")
			}
			c.looseShapes = true
			run(c)
		}
	}
	define(types, loose(signature))
	for _, name := range fields(pirTypes) {
		define("pd_op."+name, loose(pirSignature))
	}
}

// anyFlag reports whether any of the attributes is set.
func (c *call) anyFlag(names ...string) bool { return slices.ContainsFunc(names, c.flag) }

// paddleType returns the element type that an attribute gives by number or name.
func (c *call) paddleType(name string, otherwise program.DType) program.DType {
	if text := c.attrText(name, ""); text != "" {
		t, _ := program.ParseDType(text)
		return cmp.Or(t, otherwise)
	}
	return cmp.Or(paddletype.DType(c.attrInt(name, -1)), otherwise)
}

func (c *call) attrFloat(name string, otherwise float64) float64 {
	switch v := c.op.Attrs[name].(type) {
	case float64:
		return v
	case int64:
		return float64(v)
	}
	return otherwise
}

// pairwise binds inputs x and y, where the attribute axis may say with which dim
// of the larger the smaller starts. It returns the result's dims.
func (c *call) pairwise(x, y int) []dim {
	shapes := [][]int64{c.shape(x), c.shape(y)}
	rank := max(len(shapes[0]), len(shapes[1]))
	for i, shape := range shapes {
		if axis := int(c.attrInt("axis", -1)); axis >= 0 && len(shape) < rank {
			shapes[i] = append(shape, slices.Repeat([]int64{1}, max(rank-axis-len(shape), 0))...)
		}
	}
	dims := c.factors(c.common(shapes...))
	for i, k := range []int{x, y} {
		c.bindBroadcast(k, dims[:len(dims)-len(shapes[i])+c.rank(k)]...)
	}
	return dims
}

func paddleBinary(dtype program.DType, fold func([]num) num, then ...builder) builder {
	return func(c *call) {
		c.give(0, cmp.Or(dtype, c.dtype(0)), c.pairwise(0, 1)...)
		if c.Elementwise = true; fold != nil && c.rank(0) <= 1 && c.rank(1) <= 1 {
			c.foldEach(fold)
		}
		for _, b := range then {
			b(c)
		}
	}
}

// flatten matches a list of dims with sizes that have the same product, for an op that sees both as one dim.
func (c *call) flatten(dims []dim, sizes []int64) []dim {
	if len(sizes) == 1 {
		return []dim{slices.Concat(dims...)}
	}
	if slices.Equal(c.shapeOf(dims), sizes) {
		return dims
	}
	c.keepWhole(dims...)
	return c.wholes(sizes)
}

// paddleMul binds X and Y as matrices, and returns the result's dims.
func paddleMul(c *call) []dim {
	dims, rows, inner := c.fresh(0), c.attrInt("x_num_col_dims", 1), c.attrInt("y_num_col_dims", 1)
	columns := c.factors(c.shape(1)[inner:])
	c.bind(1, slices.Concat(c.flatten(dims[rows:], c.shape(1)[:inner]), columns)...)
	c.reduceOver(distattr.Sum, dims[rows:]...)
	return slices.Concat(dims[:rows], columns)
}

// paddleSoftmax returns the dims of input 0, which may be a scalar.
func paddleSoftmax(c *call) []dim {
	if c.rank(0) == 0 {
		return c.along(0)
	}
	return c.along(0, c.dimArg("axis", -1))
}

func paddleMatmul(c *call) []dim {
	return c.matmul(0, 1, c.anyFlag("trans_x", "transpose_X", "transpose_x"), c.anyFlag("trans_y", "transpose_Y", "transpose_y")).out
}

func paddleReduce(op distattr.Reduce) builder {
	return func(c *call) {
		axes := c.axes(c.steering("1", "dim", "axis"), max(c.rank(0), 1))
		if len(axes) == 0 || c.flag("reduce_all") || c.rank(0) == 0 {
			axes = span(0, c.rank(0))
		}
		c.reduce(0, cmp.Or(c.declared[0].DType, c.dtype(0)), op, axes, c.anyFlag("keep_dim", "keepdim"))
		c.keepOneElement(0)
	}
}

// keepOneElement gives a scalar output the shape [1] if it is declared so, as old versions do.
func (c *call) keepOneElement(k int) {
	if out := c.out[k]; out.rank() == 0 && slices.Equal(c.declared[k].Shape, []int64{1}) {
		out.Shape, c.Out[k].Dims = []int64{1}, []rule.Dim{{}}
	}
}

const paddleUnary = `abs ceil clip cos elu erf exp floor gelu leaky_relu log logical_not mish pow reciprocal relu relu6 round rsqrt selu
	sigmoid sign silu sin softplus softsign sqrt square swish tanh`

func init() {
	unary := func(c *call) { c.elementwise(c.dtype(0), 0) }
	paddle(paddleUnary+" hard_sigmoid hard_swish increment", "X -> Out", paddleUnary+" hardsigmoid hardswish relu_ increment", "0 -> 0", unary)
	paddle("assign", "X -> Out", "assign assign_ assign_out_ share_data_", "0 -> 0", func(c *call) { c.convert(0, c.dtype(0)) })
	paddle("cast", "X -> Out", "cast", "0 -> 0", func(c *call) { c.convert(0, c.paddleType("out_dtype", c.paddleType("dtype", ""))) })
	paddle("scale", "X ScaleTensor -> Out", "scale scale_", "0 1 -> 0", func(c *call) {
		scale, bias := c.attrFloat("scale", 1), c.attrFloat("bias", 0)
		if unary(c); bias == 0 && c.dtype(0).IsFloat() {
			c.linear(0)
		}
		c.fold(0, c.present(), func(index []int64) num {
			if c.has(1) {
				scale = c.in[1].nums[0].f
			}
			if c.attrInt("bias_after_scale", 1) == 0 {
				return floating((c.in[0].at(index).f + bias) * scale)
			}
			return floating(c.in[0].at(index).f*scale + bias)
		})
	})
	paddle("dropout", "X -> Out Mask", "dropout", "0 -> 0 1", random(func(c *call) { c.give(1, program.Uint8, c.elementwise(c.dtype(0), 0)...) }))
	const pair, pirPair = "X Y -> Out", "0 1 -> 0"
	paddle("elementwise_add", pair, "add add_", pirPair, paddleBinary("", add, linearInAll))
	paddle("elementwise_sub", pair, "subtract", pirPair, paddleBinary("", subtract, linearInAll))
	paddle("elementwise_mul", pair, "multiply", pirPair, paddleBinary("", multiply, linearInEach))
	paddle("elementwise_div", pair, "divide", pirPair, paddleBinary("", divide, linearIfReal(0)))
	paddle("elementwise_max elementwise_min elementwise_pow elementwise_mod elementwise_floordiv", pair,
		"maximum minimum elementwise_pow remainder floor_divide", pirPair, paddleBinary("", nil))
	const comparisons = "equal not_equal less_than less_equal greater_than greater_equal logical_and logical_or logical_xor"
	paddle(comparisons, pair, comparisons, pirPair, paddleBinary(program.Bool, nil))
	paddle("where", "Condition X Y -> Out", "where", "0 1 2 -> 0", func(c *call) { c.elementwise(c.dtype(1), 0, 1, 2) })
	paddle("sum", "X* -> Out", "add_n", "0* -> 0", func(c *call) {
		c.elementwise(c.dtype(0), c.present()...)
		linearInAll(c)
	})
	paddle("log_loss", "Predicted Labels -> Loss", "log_loss", pirPair, func(c *call) { c.elementwise(c.dtype(0), 0, 1) })

	paddle("mul", pair, "", "", func(c *call) { c.product(0, 1, -1, paddleMul(c)) })
	paddle("matmul matmul_v2", pair, "matmul", pirPair, func(c *call) { c.product(0, 1, -1, paddleMatmul(c)) })
	for name, op := range map[string]distattr.Reduce{"sum": distattr.Sum, "mean": distattr.Avg, "max": distattr.Max, "min": distattr.Min,
		"prod": distattr.Product, "any": distattr.Any, "all": distattr.All} {
		paddle("reduce_"+name, "X -> Out", name, "0 -> 0", paddleReduce(op))
	}
	paddle("mean", "X -> Out", "mean_all", "0 -> 0", paddleReduce(distattr.Avg))
	paddle("arg_max arg_min", "X -> Out", "argmax argmin", "0 -> 0", func(c *call) {
		axes := span(0, c.rank(0))
		if !c.flag("flatten") && c.rank(0) > 0 {
			axes = c.axes(c.steering("1", "axis"), c.rank(0))
		}
		c.reduce(0, program.Int64, gather, axes, c.flag("keepdims"))
		c.keepOneElement(0)
	})
	paddle("softmax log_softmax", "X -> Out", "softmax log_softmax", "0 -> 0", func(c *call) { paddleSoftmax(c) })

	// The variables that these name are there before anything runs, or are the program's results.
	fed := func(c *call) {
		ignoresInputs(c)
		for k := range c.Out {
			c.Out[k].Use, c.Out[k].Passive = rule.Any, true
		}
	}
	define("feed fetch pd_op.feed pd_op.data pd_op.fetch builtin.parameter builtin.combine builtin.shadow_output cf.yield", fed)
	define("builtin.split", func(c *call) {
		for k := range c.out {
			c.givePassive(k, c.dtype(k), c.fresh(k)...)
		}
	})
	for _, name := range fields("while conditional_block while_grad conditional_block_grad") {
		controls[name] = paddleBlock
	}
	controls["pd_op.if"] = func(b *body) error { return b.branches(-1) }
	controls["pd_op.while"] = pirWhile
}

// paddleBlock describes an op whose body reads and writes the outer variables under their own names.
func paddleBlock(b *body) error {
	conditions := append(slotIndexes(b.Inputs, "Condition"), slotIndexes(b.Inputs, "Cond")...)
	for _, k := range conditions {
		b.keepWhole(b.In[k])
	}
	for k := range b.In {
		b.rule.In[k].Use = rule.Any
	}
	for k := range b.Out {
		b.yield(k, nil)
	}
	if strings.HasPrefix(b.Type, "while") {
		b.Loops = append(b.Loops, b.index)
	}
	for _, block := range b.Bodies {
		if err := b.block(block); err != nil {
			return err
		}
	}
	return nil
}

// pirWhile has the inputs (condition, carried...). Its body maps carried... to (condition, carried...).
func pirWhile(b *body) error {
	block := b.Bodies[0]
	if len(b.Bodies) != 1 || len(b.In) != len(block.In)+1 || len(block.Out) != len(b.In) || len(b.Out) != len(block.In) || slices.Contains(b.In, -1) {
		return b.opaque()
	}
	b.keepWhole(block.Out[0])
	return b.loop(block, 1, block.In, block.Out[1:])
}
