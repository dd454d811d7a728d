package ops

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// ATen's ops are listed without their overloads, and an in-place one goes by
// its functional twin. torch.export declares every shape, so these builders
// take sizes from the outputs, and arguments that hold sizes are made local.

// atenBuilder finds the builder for a type such as "aten.add_.Tensor".
func atenBuilder(opType string) builder {
	parts := strings.Split(opType, ".")
	if len(parts) == 2 && slices.Contains([]string{"_operator", "math", "torch"}, parts[0]) {
		return func(c *call) { // arithmetic on symbolic sizes
			if len(c.in)+len(c.out) > 0 {
				c.unknown("")
			}
		}
	}
	if len(parts) != 3 || parts[0] != "aten" {
		return nil
	}
	if b := table["aten."+parts[1]]; b != nil || !mutates(opType) {
		return b
	}
	return table["aten."+strings.TrimSuffix(parts[1], "_")]
}

// mutates reports whether an op writes into its first input.
func mutates(opType string) bool {
	return strings.HasPrefix(opType, "aten.") && strings.Contains(opType, "_.") && !strings.Contains(opType, "__.")
}

func aten(names string, b builder) { define("aten."+strings.Join(fields(names), " aten."), b) }

func (c *call) outType() program.DType { return c.declared[0].DType }

// dimArg returns the dim that an argument names, in input 0. A scalar takes 0 and -1.
func (c *call) dimArg(name string, otherwise int64) int {
	return c.axis(c.attrInt(name, otherwise), max(c.rank(0), 1))
}

// orScalar adapts a builder that works along a dim of input 0, perhaps by the
// indices in input 1. PyTorch takes a scalar for either, as if it had one dim.
func orScalar(b builder) builder {
	return func(c *call) {
		if c.rank(0) == 0 || c.has(1) && c.rank(1) == 0 {
			c.share(0, except(c.rank(0), c.dimArg("dim", 0))...)
			return
		}
		b(c)
	}
}

func pointwise(c *call) { c.elementwise(c.outType(), c.present()...) }

func random(b builder) builder {
	return func(c *call) {
		b(c)
		c.Random = true
	}
}

func atenFill(c *call) {
	ignoresInputs(c)
	c.give(0, c.outType(), c.factors(c.declaredShape(0))...)
}

func atenFillLike(c *call) {
	c.give(0, c.outType(), c.fresh(0)...)
	c.In[0].Use = rule.Shaped
}

func atenReduce(op distattr.Reduce) builder {
	return func(c *call) {
		if len(c.present()) > 1 { // max and min of two tensors
			pointwise(c)
			return
		}
		axes := c.axes(c.attrInts("dim"), max(c.rank(0), 1))
		if len(axes) == 0 || c.rank(0) == 0 {
			axes = span(0, c.rank(0))
		}
		how := op
		if len(c.out) > 1 {
			how = gather // it gives indices too
		}
		c.give(1, c.outType(), c.reduce(0, c.outType(), how, axes, c.flag("keepdim"))...)
	}
}

func init() {
	aten(`abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
		__and__ __or__ __xor__ __iand__ __ior__ __lshift__ __rshift__ addcdiv addcmul ceil celu clamp clamp_max clamp_min clip copysign cos
		cosh digamma elu elu_backward eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac ge gelu gelu_backward gt
		hardshrink hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward hypot isfinite isinf isnan
		isneginf isposinf le leaky_relu leaky_relu_backward lerp lgamma log log10 log1p log2 log_sigmoid logaddexp logical_and logical_not
		logical_or logical_xor logit lt masked_fill maximum minimum mish mish_backward nan_to_num native_dropout_backward ne polar pow
		reciprocal relu relu6 remainder round rsqrt rsub selu sgn sigmoid sigmoid_backward sign signbit silu silu_backward sin sinh softplus
		softplus_backward softshrink sqrt square tan tanh tanh_backward threshold threshold_backward trunc xlogy fill copy`, pointwise)
	aten("add sub", func(c *call) {
		if pointwise(c); len(c.in) == 2 {
			c.linear(0, 1)
		}
	})
	aten("mul neg", func(c *call) {
		pointwise(c)
		linearInEach(c)
	})
	aten("div true_divide", slots("self other", func(c *call) {
		if pointwise(c); c.has(0) && c.op.Attrs["rounding_mode"] == nil {
			c.linear(0)
		}
	}))
	aten("where", func(c *call) {
		if pointwise(c); len(c.in) == 3 {
			c.linear(1, 2)
		}
	})
	aten("dropout native_dropout bernoulli", random(func(c *call) { c.give(1, program.Bool, c.elementwise(c.outType(), c.present()...)...) }))
	aten("_to_copy clone contiguous lift_fresh_copy", func(c *call) { c.convert(0, c.outType()) })
	aten("to type_as", func(c *call) {
		ignoresInputs(c)
		c.In[0].Use = rule.Data
		if c.convert(0, c.outType()); c.outType() == c.dtype(0) && !c.flag("copy") {
			c.View, c.Elementwise = rule.Same, false
		}
	})
	aten("_assert_tensor_metadata _assert_scalar sym_constrain_range sym_constrain_range_for_size", ignoresInputs)
	aten("sym_size sym_numel sym_stride", func(c *call) {
		ignoresInputs(c)
		c.Impl = rule.GlobalShape
	})
	aten("full zeros ones empty empty_permuted empty_strided new_full new_zeros new_ones new_empty new_empty_strided scalar_tensor", atenFill)
	aten("rand randn randint", random(atenFill))
	aten("full_like zeros_like ones_like empty_like zero", atenFillLike)
	aten("rand_like randn_like", random(atenFillLike))
	aten("arange linspace eye", func(c *call) { c.constant(c.outType(), c.declaredShape(0), nil) })

	for names, op := range map[string]distattr.Reduce{
		"sum": distattr.Sum, "mean": distattr.Avg, "amax max": distattr.Max, "amin min": distattr.Min, "prod": distattr.Product,
		"any": distattr.Any, "all": distattr.All, "argmax argmin var std var_mean logsumexp linalg_vector_norm norm": gather,
	} {
		aten(names, atenReduce(op))
	}
	aten(`softmax _softmax _safe_softmax log_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod
		logcumsumexp sort topk argsort diff glu glu_backward`, func(c *call) { c.share(0, except(c.rank(0), c.dimArg("dim", -1))...) })
	aten("flip roll", orScalar(func(c *call) {
		if axes := c.axes(c.attrInts("dims"), c.rank(0)); len(axes) > 0 {
			c.along(0, axes...)
		} else {
			c.share(0)
		}
	}))
	aten("tril triu", func(c *call) { c.along(0, c.rank(0)-2, c.rank(0)-1) })

	aten("mm bmm matmul mv dot", func(c *call) { c.product(0, 1, -1, c.matmul(0, 1, false, false).out) })
	addBias := func(transposed bool) builder {
		return func(c *call) {
			out := c.matmul(0, 1, false, transposed).out
			c.bindBroadcast(2, out...)
			c.product(0, 1, 2, out)
		}
	}
	aten("linear", slots("input weight bias", addBias(true)))
	aten("addmm baddbmm addmv", slots("mat1|batch1|mat mat2|batch2|vec self", addBias(false)))
	aten("outer", func(c *call) { c.equation("i,j->ij").build(c) })
	aten("einsum", func(c *call) { c.equation(c.attrText("equation", "")).build(c) })

	for _, name := range fields("wrap wrap_with_set_grad_enabled wrap_with_autocast tag_activation_checkpoint invoke_subgraph hints_wrapper cond") {
		controls["higher_order."+name] = func(b *body) error {
			if len(b.Bodies[0].In) > 0 {
				return b.opaque()
			}
			// The bodies read the operands themselves, all but cond's predicate.
			for k, v := range b.In {
				if name != "cond" || k > 0 || v >= 0 && b.value(v).rank() > 0 && product(b.value(v).Shape) > 1 {
					b.rule.In[k].Use = rule.Any
				}
			}
			return b.branches(-1)
		}
	}
}
