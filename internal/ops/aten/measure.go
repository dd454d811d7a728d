package aten

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
)

// defineMeasures adds order statistics, histograms, norms and numerical calculus.
func defineMeasures(t table) {
	t.define("aminmax median nanmedian nanmean linalg_norm", measure(ops.NoPartial))
	t.define("kthvalue mode", measure(ops.NoPartial, -1))
	t.define("linalg_matrix_norm", measure(ops.NoPartial, -2, -1))
	t.define("nansum count_nonzero", measure(distattr.Sum))
	t.define("cummax cummin msort", func(c *ops.Call) { along(c, c.AttrDim("dim", 0)) })
	t.define("renorm", func(c *ops.Call) { batchedOver(c, c.AttrDim("dim", 0)) })
	t.define("dist", distance)
	t.define("histc", func(c *ops.Call) {
		// Where the bounds are equal, it takes them from the data.
		histogram(c, c.BindNew(0), attrNumber(c, "min", 0) != attrNumber(c, "max", 0))
	})
	t.define("histogram", ops.Slots("self weight bins", weightedHistogram(0)))
	t.define("histogramdd", ops.Slots("self weight bins", weightedHistogram(1)))
	t.define("trapezoid trapz cumulative_trapezoid", trapezoid)
	t.define("gradient", ops.Slots("self", func(c *ops.Call) {
		if c.Op.Attrs["dim"] == nil {
			whole(c)
			return
		}
		along(c, attrAxes(c, "dim")...)
	}))
}

// measure returns the builder of a reduction that is not linear. Unless the op
// names dims, it is over the given ones, or with none over all.
func measure(op distattr.Reduce, defaults ...int64) ops.Builder {
	return func(c *ops.Call) {
		axes := attrAxes(c, "dim", defaults...)
		if len(axes) == 0 || c.Rank(0) == 0 {
			axes = ops.Span(0, c.Rank(0))
		}
		c.Give(1, outType(c), c.Reduce(outType(c), op, axes, c.Flag("keepdim"))...)
	}
}

// distance is a norm of a difference. Ranks can finish those norms together that take no root.
func distance(c *ops.Call) {
	dims := bindTogether(c)
	reductions := map[float64]distattr.Reduce{
		0: distattr.Sum, 1: distattr.Sum, math.Inf(1): distattr.Max, math.Inf(-1): distattr.Min,
	}
	if op, ok := reductions[attrNumber(c, "p", 2)]; ok {
		c.ReduceOver(op, dims...)
	}
	c.Give(0, outType(c))
}

// histogram gives the counts of some samples, and then the bins' edges. If those are fixed, ranks' counts add up.
func histogram(c *ops.Call, samples []ops.Dim, fixed bool) {
	if fixed {
		c.ReduceOver(distattr.Sum, samples...)
		c.KeepNonEmpty(samples...)
	}
	c.Give(0, outType(c), c.WholeDims(c.DeclaredShape(0))...)
	for k := 1; k < len(c.Outputs); k++ {
		c.GivePassive(k, outType(c), c.WholeDims(c.DeclaredShape(k))...)
	}
}

// weightedHistogram returns the builder for samples that are points of so many dims.
func weightedHistogram(pointRank int) ops.Builder {
	return func(c *ops.Call) {
		samples := c.BindNew(0)[:c.Rank(0)-pointRank]
		if c.Has(1) {
			c.Bind(1, samples...)
		}
		histogram(c, samples, (c.Has(2) || c.Op.Attrs["range"] != nil) && !c.Flag("density"))
	}
}

// trapezoid integrates along a dim. The points at which it does are a vector, or broadcast with the values.
func trapezoid(c *ops.Call) {
	axis := c.AttrDim("dim", -1)
	var dims []ops.Dim
	switch {
	case !c.Has(1) || c.Rank(1) == 1:
		dims = c.BindNew(0)
	case c.Rank(1) <= c.Rank(0):
		dims = bindTogether(c)
	default:
		c.NoRule("its points have more dims than its values")
	}
	c.KeepWhole(dims[axis])
	out := ops.Drop(dims, axis)
	if shape := c.DeclaredShape(0); len(shape) == len(dims) {
		out = slices.Insert(out, axis, c.WholeDim(shape[axis]))
	}
	c.Give(0, outType(c), out...)
}
