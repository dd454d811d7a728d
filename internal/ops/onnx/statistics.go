package onnx

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// defineStatistics adds the ops that reduce along a dim, and exchange a few numbers for each row if that is cut.
func defineStatistics(t ops.Table) {
	t.Define("Softmax LogSoftmax", func(c *ops.Call) {
		syncRealStats(c, rule.Exponentials, ops.Pick(c.Along(), softmaxAxes(c))...)
	})
	t.Define("LayerNormalization", layerNorm(rule.Moments))
	t.Define("RMSNormalization SimplifiedLayerNormalization", layerNorm(rule.MeanSquare))
	t.Define("NegativeLogLikelihoodLoss", classLoss(rule.LabelScore))
	t.Define("SoftmaxCrossEntropyLoss", classLoss(rule.CrossEntropy))
	t.Define("TopK", topK)
}

// meaning says what an op computes, if attention is found by that.
func meaning(op *flat.Op) rule.Meaning {
	switch op.Type {
	case "MatMul":
		return rule.Meaning{Does: rule.Multiplies}
	case "Softmax":
		return rule.Meaning{Does: rule.Normalizes}
	}
	return rule.Meaning{}
}

// syncRealStats lets the dims be cut if statistics can hold the elements of input 0.
func syncRealStats(c *ops.Call, stats *rule.Stats, dims ...ops.Dim) {
	if !c.DType(0).IsFloat() || slices.Contains(c.Shape(0), 0) {
		c.KeepWhole(dims...)
		return
	}
	c.SyncStatsOver(stats, dims...)
}

// softmaxAxes returns the op's axis, and in old versions all after it too.
func softmaxAxes(c *ops.Call) []int {
	if since(c, 13) {
		return []int{attrAxis(c, -1)}
	}
	return ops.Span(attrAxis(c, 1), c.Rank(0))
}

// layerNorm describes an op with the inputs (X, scale, bias). Its outputs after the first are statistics.
func layerNorm(stats *rule.Stats) ops.Builder {
	return func(c *ops.Call) {
		axis := attrAxis(c, -1)
		dims := c.Normalize(c.Rank(0), 1, 2)
		syncRealStats(c, stats, dims[axis:]...)
		for k := range c.Outputs[1:] {
			statistics := ops.Reduced(dims, ops.Span(axis, len(dims)), true)
			c.Give(k+1, attrDType(c, "stash_type", program.Float32), statistics...)
		}
	}
}

func topK(c *ops.Call) {
	axis, k := attrAxis(c, -1), inputOrAttr(c, 1, "k")[0]
	dims := c.BindNew(0)
	if 0 < k && k < c.Size(dims[axis]) {
		syncRealStats(c, rule.TopK(k), dims[axis])
	}
	best := ops.Replace(dims, axis, c.WholeDim(k))
	c.Give(0, c.DType(0), best...)
	c.Give(1, program.Int64, best...)
}

// classLoss describes an op with the inputs (scores [N, C, ...], labels, weights). If it also gives the
// log-probabilities, its classes stay whole.
func classLoss(stats *rule.Stats) ops.Builder {
	return func(c *ops.Call) {
		dims := c.BindNew(0)
		samples := ops.Drop(dims, 1)
		c.KeepNonEmpty(samples...)
		c.Bind(1, samples...)
		c.Give(1, c.DType(0), dims...)
		if hasOutput(c, 1) {
			c.KeepWhole(dims[1])
		} else {
			syncRealStats(c, stats, dims[1])
		}
		switch reduction := c.AttrText("reduction", "mean"); {
		case reduction == "none":
			c.Give(0, c.DType(0), samples...)
			return
		case reduction == "sum":
			c.ReduceOver(distattr.Sum, samples...)
		case !c.Has(2) && c.Op.Attrs["ignore_index"] == nil:
			c.ReduceOver(distattr.Avg, samples...)
		case !hasOutput(c, 1):
			// With weights or ignored labels, the mean's divisor depends on each rank's labels.
			syncRealStats(c, rule.MeanLoss, samples...)
		}
		c.Give(0, c.DType(0))
	}
}
