package aten

import (
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

func defineElementwise(t table) {
	t.define(`abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or
		bitwise_right_shift bitwise_xor __and__ __or__ __xor__ __iand__ __ior__ __lshift__ __rshift__ addcdiv addcmul
		ceil celu clamp clamp_max clamp_min clip copysign cos cosh digamma elu elu_backward eq erf erfc erfinv exp exp2
		expm1 floor floor_divide fmax fmin fmod frac ge gelu gelu_backward gt hardshrink hardsigmoid
		hardsigmoid_backward hardswish hardswish_backward hardtanh hardtanh_backward hypot isfinite isinf isnan
		isneginf isposinf le leaky_relu leaky_relu_backward lerp lgamma log log10 log1p log2 log_sigmoid logaddexp
		logical_and logical_not logical_or logical_xor logit lt maximum minimum mish mish_backward
		nan_to_num native_dropout_backward ne polar pow reciprocal relu relu6 remainder round rsqrt rsub selu sgn
		sigmoid sigmoid_backward sign signbit silu silu_backward sin sinh softplus softplus_backward softshrink sqrt
		square tan tanh tanh_backward threshold threshold_backward trunc xlogy`, pointwise)
	t.define("fill copy", func(c *ops.Call) {
		pointwise(c)
		c.In[0].Use = rule.Shaped
	})
	t.define("add sub", func(c *ops.Call) {
		pointwise(c)
		if len(c.Inputs) == 2 { // adding a number is not linear
			c.LinearIn(0, 1)
		}
	})
	t.define("masked_fill", func(c *ops.Call) {
		pointwise(c)
		if value := c.Op.Attrs["value"]; value == 0.0 || value == int64(0) {
			c.LinearIn(0)
		}
	})
	t.define("mul neg", func(c *ops.Call) {
		pointwise(c)
		c.LinearInEach()
	})
	t.define("div true_divide", ops.Slots("self other", func(c *ops.Call) {
		pointwise(c)
		if c.Has(0) && c.Op.Attrs["rounding_mode"] == nil {
			c.LinearIn(0)
		}
	}))
	t.define("where", func(c *ops.Call) {
		if len(c.Inputs)+len(c.Op.Attrs) == 1 {
			c.NoRule("with only a condition, it lists the indexes at which that holds")
		}
		pointwise(c)
		if len(c.Inputs) == 3 {
			c.LinearIn(1, 2)
		}
	})
	t.define("dropout native_dropout bernoulli", ops.Random(func(c *ops.Call) {
		c.Give(1, program.Bool, c.Pointwise(outType(c), c.Present()...)...)
	}))
	t.define("_to_copy clone contiguous lift_fresh_copy", func(c *ops.Call) { c.Cast(outType(c)) })
	t.define("to type_as", func(c *ops.Call) {
		c.IgnoreInputs()
		c.In[0].Use = rule.Data
		c.Cast(outType(c))
		if outType(c) == c.DType(0) && !c.Flag("copy") { // it returns its input
			c.View = rule.Same
			c.Elementwise = false
		}
	})
}

func pointwise(c *ops.Call) { c.Pointwise(outType(c), c.Present()...) }
