package paddle

import (
	"cmp"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

func defineReductions(t table) {
	t.define("reduce_sum", descUnary, "sum", pirUnary, reduce(distattr.Sum))
	t.define("reduce_mean mean", descUnary, "mean mean_all", pirUnary, reduce(distattr.Avg))
	t.define("reduce_max", descUnary, "max", pirUnary, reduce(distattr.Max))
	t.define("reduce_min", descUnary, "min", pirUnary, reduce(distattr.Min))
	t.define("reduce_prod", descUnary, "prod", pirUnary, reduce(distattr.Product))
	t.define("reduce_any", descUnary, "any", pirUnary, reduce(distattr.Any))
	t.define("reduce_all", descUnary, "all", pirUnary, reduce(distattr.All))
	t.define("arg_max arg_min", descUnary, "argmax argmin", pirUnary, func(c *ops.Call) {
		axes := ops.Span(0, c.Rank(0))
		if !c.Flag("flatten") && c.Rank(0) > 0 {
			axes = c.Axes(intArray(c, "1", "axis"), c.Rank(0))
		}
		c.Reduce(program.Int64, ops.NoPartial, axes, c.Flag("keepdims"))
		keepOneElement(c)
	})
	t.define("softmax log_softmax", descUnary, "softmax log_softmax", pirUnary, func(c *ops.Call) { softmax(c) })
	t.define("softmax_with_cross_entropy", "Logits Label -> Softmax Loss",
		"cross_entropy_with_softmax", "0 1 -> 0 1", crossEntropy)
}

func reduce(op distattr.Reduce) ops.Builder {
	return func(c *ops.Call) {
		axes := c.Axes(intArray(c, "1", "dim", "axis"), max(c.Rank(0), 1))
		if len(axes) == 0 || c.Flag("reduce_all") || c.Rank(0) == 0 {
			axes = ops.Span(0, c.Rank(0))
		}
		c.PlainReduce(cmp.Or(c.Declared[0].DType, c.DType(0)), op, axes, anyFlag(c, "keep_dim", "keepdim"))
		keepOneElement(c)
	}
}

// softmax returns the dims of input 0, which may be a scalar.
func softmax(c *ops.Call) []ops.Dim {
	if c.Rank(0) == 0 {
		return c.Along()
	}
	return c.Along(c.AttrDim("axis", -1))
}

func crossEntropy(c *ops.Call) {
	dims, loss := bindCrossEntropy(c)
	if !c.Flag("soft_label") {
		c.SyncStatsOver(rule.Softmax, dims[c.AttrDim("axis", -1)])
	}
	c.Give(0, c.DType(0), dims...)
	c.GivePassive(1, c.DType(0), loss...)
}

// bindCrossEntropy binds the logits or softmax (input 0) and the labels, and returns the former's dims and the loss's.
func bindCrossEntropy(c *ops.Call) (dims, loss []ops.Dim) {
	axis := c.AttrDim("axis", -1)
	dims = c.BindNew(0)
	loss = ops.Replace(dims, axis, nil)
	if c.Flag("soft_label") {
		c.KeepWhole(dims[axis])
		c.Bind(1, dims...)
		return dims, loss
	}
	c.IndexedBy(dims[axis], 1)
	if c.Rank(1) < len(dims) {
		c.Bind(1, ops.Drop(dims, axis)...)
	} else {
		c.Bind(1, loss...)
	}
	return dims, loss
}
