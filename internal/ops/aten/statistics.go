package aten

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// defineStatistics adds the ops that reduce along a dim, and exchange a few numbers for each row if that is cut.
func defineStatistics(t table) {
	t.define("softmax _softmax _safe_softmax log_softmax _log_softmax", alongRows(rule.Exponentials))
	t.define("_softmax_backward_data _log_softmax_backward_data", alongRows(rule.SoftmaxGradient))
	t.define("logsumexp", reduceWith(func(*ops.Call, []int) *rule.Stats { return rule.LogSumExp }))
	t.define("var std var_mean std_mean", reduceWith(func(*ops.Call, []int) *rule.Stats { return rule.Variance }))
	t.define("linalg_vector_norm", reduceWith(func(c *ops.Call, _ []int) *rule.Stats {
		if !hasPlainPower(c) {
			return nil
		}
		return rule.VectorNorm
	}))
	t.define("argmax argmin", reduceWith(bestOfOneDim))
	t.define("topk", topK)
}

// alongRows describes an op whose operands all have one shape, and which reduces each row along its argument dim.
func alongRows(stats *rule.Stats) ops.Builder {
	return func(c *ops.Call) {
		dims := batchedOver(c, ops.Span(0, c.Rank(0))...)
		if len(dims) > 0 {
			syncRealStats(c, stats, dims[c.AttrDim("dim", -1)])
		}
	}
}

// reduceWith describes a reduction whose statistics depend on its arguments. With none, it needs its dims whole.
func reduceWith(statsOf func(c *ops.Call, axes []int) *rule.Stats) ops.Builder {
	return func(c *ops.Call) {
		axes := reducedAxes(c)
		dims := c.BindNew(0)
		syncRealStats(c, statsOf(c, axes), ops.Pick(dims, axes)...)
		for k := range c.Outputs {
			c.Give(k, outType(c), ops.Reduced(dims, axes, c.Flag("keepdim"))...)
		}
	}
}

// syncRealStats lets the dims be cut if there are statistics, and they can hold the elements of input 0.
func syncRealStats(c *ops.Call, stats *rule.Stats, dims ...ops.Dim) {
	if stats == nil || !c.DType(0).IsFloat() || slices.Contains(c.Shape(0), 0) {
		c.KeepWhole(dims...)
		return
	}
	c.SyncStatsOver(stats, dims...)
}

// hasPlainPower reports whether a norm is a root of a sum of powers whose gradient is finite at 0.
func hasPlainPower(c *ops.Call) bool {
	switch order := c.Op.Attrs["ord"].(type) {
	case int64:
		return order >= 1
	case float64:
		return order >= 1 && !math.IsInf(order, 1)
	}
	return c.Op.Attrs["ord"] == nil
}

// bestOfOneDim gives the statistics of an op that finds the index of the best element.
func bestOfOneDim(c *ops.Call, axes []int) *rule.Stats {
	if len(axes) != 1 {
		return nil
	}
	return rule.TopK(1)
}

func topK(c *ops.Call) {
	if c.Rank(0) == 0 {
		batchedOver(c)
		return
	}
	axis := c.AttrDim("dim", -1)
	k := c.DeclaredShape(0)[axis]
	dims := c.BindNew(0)
	var stats *rule.Stats
	if 0 < k && k < c.Size(dims[axis]) {
		stats = rule.TopK(k)
	}
	syncRealStats(c, stats, dims[axis])
	best := ops.Replace(dims, axis, c.WholeDim(k))
	c.Give(0, c.DType(0), best...)
	c.Give(1, program.Int64, best...)
}
