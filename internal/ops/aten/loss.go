package aten

import (
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

// The values of a loss's argument reduction.
const (
	reductionNone = iota
	reductionMean
	reductionSum
)

func defineLosses(t table) {
	t.define("nll_loss nll_loss_nd nll_loss_forward nll_loss2d_forward cross_entropy_loss",
		ops.Slots("self target", classLoss))
	t.define("nll_loss_backward nll_loss2d_backward", ops.Slots("self target grad_output", classLossBackward))
	t.define("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits",
		pointwiseLoss)
}

// classLoss has scores [N, C, ...] or [C], and a target that holds either classes or their probabilities.
func classLoss(c *ops.Call) {
	dims := c.BindNew(0)
	classes := min(1, len(dims)-1)
	samples := ops.Drop(dims, classes)
	c.KeepNonEmpty(samples...)
	if c.Rank(1) == len(dims) {
		c.KeepWhole(dims[classes])
		c.Bind(1, dims...)
	} else {
		c.SyncStatsOver(classStats(c), dims[classes])
		c.Bind(1, samples...)
	}
	// A mean divides by the weight of the labels that are not ignored, which differs between ranks.
	giveLoss(c, samples, false)
}

// classStats returns what a loss exchanges if its classes are cut.
func classStats(c *ops.Call) *rule.Stats {
	smoothing, _ := c.Op.Attrs["label_smoothing"].(float64)
	switch {
	case !strings.HasPrefix(c.Op.Type, "aten.cross_entropy_loss"):
		return rule.LabelScore
	case smoothing != 0:
		return rule.SmoothedCrossEntropy
	}
	return rule.CrossEntropy
}

func classLossBackward(c *ops.Call) {
	classes := min(1, c.Rank(0)-1)
	samples := ops.Drop(c.Along(classes), classes)
	c.KeepNonEmpty(samples...)
	c.Bind(1, samples...)
	c.BindBroadcast(2, samples...)
	c.In[0].Use = rule.Shaped
}

func pointwiseLoss(c *ops.Call) {
	dims := c.Pointwise(outType(c), c.Present()...)
	c.Elementwise = false
	giveLoss(c, dims, true)
}

// giveLoss gives the loss, reduced over the samples as the op's argument says, and
// the total weight. plainMean says that a mean divides by the number of samples.
func giveLoss(c *ops.Call, samples []ops.Dim, plainMean bool) {
	reduction := c.AttrInt("reduction", reductionMean)
	switch {
	case reduction == reductionNone:
		c.Give(0, outType(c), samples...)
		c.GivePassive(1, outType(c))
		return
	case reduction == reductionSum:
		c.ReduceOver(distattr.Sum, samples...)
	case plainMean:
		c.ReduceOver(distattr.Avg, samples...)
		c.WeighShares()
	default:
		c.SyncStatsOver(rule.MeanLoss, samples...)
		c.GivePassive(0, outType(c))
		c.GivePassive(1, outType(c))
		return
	}
	c.Give(0, outType(c))
	c.Give(1, outType(c))
}
