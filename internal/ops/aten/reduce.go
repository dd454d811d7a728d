package aten

import (
	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
)

// defineReductions adds the reductions, and the other ops that need some dims whole.
func defineReductions(t table) {
	t.define("sum", reduce(distattr.Sum))
	t.define("mean", reduce(distattr.Avg))
	t.define("amax max", reduce(distattr.Max))
	t.define("amin min", reduce(distattr.Min))
	t.define("prod", reduce(distattr.Product))
	t.define("any", reduce(distattr.Any))
	t.define("all", reduce(distattr.All))
	t.define("norm", reduce(ops.NoPartial))
	t.define("cumsum cumprod logcumsumexp sort argsort diff glu glu_backward", func(c *ops.Call) {
		batchedOver(c, except(c.Rank(0), c.AttrDim("dim", -1))...)
	})
	t.define("flip roll", orScalar(func(c *ops.Call) {
		if axes := c.Axes(c.AttrInts("dims"), c.Rank(0)); len(axes) > 0 {
			c.Along(axes...)
		} else {
			batchedOver(c)
		}
	}))
	t.define("tril triu", triangle)
}

func reduce(op distattr.Reduce) ops.Builder {
	return func(c *ops.Call) {
		if len(c.Present()) > 1 { // max and min of two tensors
			pointwise(c)
			return
		}
		if len(c.Outputs) > 1 { // it gives indices too
			reduceWith(bestOfOneDim)(c)
			return
		}
		c.PlainReduce(outType(c), op, reducedAxes(c), c.Flag("keepdim"))
		c.WeighShares()
	}
}

// reducedAxes returns those that the argument dim names, or else all of input 0's.
func reducedAxes(c *ops.Call) []int {
	axes := c.Axes(c.AttrInts("dim"), max(c.Rank(0), 1))
	if len(axes) == 0 || c.Rank(0) == 0 {
		return ops.Span(0, c.Rank(0))
	}
	return axes
}

// triangle keeps what is on one side of a diagonal, which a rank moves by where its rows and columns start.
func triangle(c *ops.Call) {
	diagonal, known := c.Op.Attrs["diagonal"].(int64)
	if !known && c.Op.Attrs["diagonal"] != nil {
		c.Along(c.Rank(0)-2, c.Rank(0)-1)
		return
	}
	dims := c.Along()
	rows, columns := dims[len(dims)-2], dims[len(dims)-1]
	diagonal = min(max(diagonal, -c.Size(rows)), c.Size(columns))
	c.SetSumAttr("diagonal", ops.Fixed(diagonal), c.LocalStart(rows, 1), c.LocalStart(columns, -1))
}
