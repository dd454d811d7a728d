package onnx

import (
	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func defineReductions(t ops.Table) {
	t.Define("ReduceSum", reduce(distattr.Sum, ops.Add))
	t.Define("ReduceMean", reduce(distattr.Avg, nil))
	t.Define("ReduceMax", reduce(distattr.Max, largest))
	t.Define("ReduceMin", reduce(distattr.Min, smallest))
	t.Define("ReduceProd", reduce(distattr.Product, ops.Multiply))
	t.Define("ReduceL1 ReduceSumSquare", func(c *ops.Call) {
		c.Reduce(c.DType(0), distattr.Sum, reducedAxes(c), keepDims(c))
	})
	t.Define("ReduceL2 ReduceLogSum ReduceLogSumExp", reduce(ops.NoPartial, nil))
	t.Define("ArgMax ArgMin", func(c *ops.Call) {
		c.Reduce(program.Int64, ops.NoPartial, []int{attrAxis(c, 0)}, keepDims(c))
	})
	t.Define("CumSum", func(c *ops.Call) {
		c.Along(c.Axis(c.Ints(1)[0], c.Rank(0)))
		c.LinearIn(0)
	})
	t.Define("CumProd", func(c *ops.Call) { c.Along(c.Axis(c.Ints(1)[0], c.Rank(0))) })
	t.Define("Hardmax", func(c *ops.Call) { c.Along(softmaxAxes(c)...) })
}

func keepDims(c *ops.Call) bool { return c.AttrInt("keepdims", 1) != 0 }

func reducedAxes(c *ops.Call) []int {
	axes := c.Axes(inputOrAttr(c, 1, "axes"), c.Rank(0))
	if len(axes) == 0 && !c.Flag("noop_with_empty_axes") {
		return ops.Span(0, c.Rank(0))
	}
	return axes
}

// reduce returns the builder of a Reduce op. fold, unless nil, computes its result over all axes.
func reduce(op distattr.Reduce, fold ops.Folder) ops.Builder {
	return func(c *ops.Call) {
		axes := reducedAxes(c)
		c.PlainReduce(c.DType(0), op, axes, keepDims(c))
		if fold != nil && len(axes) == c.Rank(0) && len(c.Inputs[0].Elements) > 0 {
			c.Fold(0, []int{0}, func([]int64) ops.Num { return fold(c.Inputs[0].Elements) })
		}
	}
}
