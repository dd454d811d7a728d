package aten

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

func defineNorms(t table) {
	t.define(`batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
		_native_batch_norm_legit_no_training`, ops.Slots("input weight bias running_mean running_var", batchNorm))
	t.define("_batch_norm_with_update", ops.Slots("input weight bias running_mean running_var", updatingBatchNorm))
	t.define("native_batch_norm_backward",
		ops.Slots("input grad_out weight running_mean running_var save_mean save_invstd", batchNormBackward))
	t.define("layer_norm native_layer_norm rms_norm _fused_rms_norm", ops.Slots("input weight bias", layerNorm))
	t.define("native_layer_norm_backward _fused_rms_norm_backward",
		ops.Slots("input weight bias grad_out mean rstd", layerNormBackward))
	t.define("group_norm native_group_norm", ops.Slots("input", groupNorm))
	t.define("instance_norm", ops.Slots("input weight bias running_mean running_var", instanceNorm))
	t.define("native_group_norm_backward", ops.Slots("input grad_out mean rstd", groupNormBackward))
}

// batchNorm gives statistics after its first output, which are empty outside training.
func batchNorm(c *ops.Call) {
	if c.Rank(0) < 2 { // PyTorch takes that only if it is empty
		whole(c)
		return
	}
	dims := c.BatchNorm(c.Flag("training"), 1, 2, 3, 4)
	if c.Flag("training") && c.Has(3) && c.Has(4) && !strings.Contains(c.Op.Type, "_functional") {
		c.Updates = []int{3, 4}
	}
	for k := 1; k < len(c.Outputs); k++ {
		if c.Declared[k] != nil && digit.Product(c.DeclaredShape(k)) == 0 {
			c.GivePassive(k, c.Declared[k].DType, c.WholeDims(c.DeclaredShape(k))...)
		} else {
			c.GivePassive(k, c.DType(0), dims[1])
		}
	}
}

func batchNormBackward(c *ops.Call) {
	isEmpty := func(k int) bool { return c.Has(k) && digit.Product(c.Shape(k)) == 0 }
	c.BatchNormGrad(c.Flag("train"), slices.DeleteFunc(ops.Span(2, 7), isEmpty)...)
}

// updatingBatchNorm always trains. Only its channels can be cut, since no kind of statistics has its outputs.
func updatingBatchNorm(c *ops.Call) {
	channels := c.BatchNorm(false, 1, 2, 3, 4)[1]
	c.Updates = []int{3, 4}
	c.Give(1, c.DType(0), channels)
	c.Give(2, c.DType(0), channels)
	c.GivePassive(3, c.DType(0), c.WholeDims(c.DeclaredShape(3))...)
}

// instanceNorm takes each channel of each sample alone, unless it updates running statistics
// with their mean over the batch.
func instanceNorm(c *ops.Call) {
	dims := c.Along(ops.Span(2, c.Rank(0))...)
	c.KeepNonEmpty(dims[:2]...)
	c.BindPerChannel(dims[1], 1, 2, 3, 4)
	if c.Flag("use_input_stats") && c.Has(3) && c.Has(4) {
		c.KeepWhole(dims[0])
		c.Updates = []int{3, 4}
	}
}

// firstNormalized returns the first dim of input 0 that normalized_shape covers.
func firstNormalized(c *ops.Call) int {
	expressions, _ := c.Op.Attrs["normalized_shape"].([]string)
	sizes, _ := c.Op.Attrs["normalized_shape"].([]int64)
	return c.Rank(0) - len(expressions) - len(sizes)
}

func layerNorm(c *ops.Call) {
	stats := rule.Moments
	if strings.Contains(c.Op.Type, "rms_norm") {
		stats = rule.MeanSquare
	}
	dims := c.NormalizeWith(stats, firstNormalized(c), 1, 2)
	for k := 1; k < len(c.Outputs); k++ {
		c.Give(k, c.DType(0), ops.Reduced(dims, ops.Span(firstNormalized(c), len(dims)), true)...)
	}
}

func layerNormBackward(c *ops.Call) {
	dims := c.NormalizeWith(rule.LayerNormGradient, firstNormalized(c), 1, 2, 3, 4, 5)
	if strings.Contains(c.Op.Type, "rms_norm") {
		c.KeepWhole(dims[firstNormalized(c):]...)
	}
	c.Give(1, c.DType(0), dims[firstNormalized(c):]...)
	c.Give(2, c.DType(0), dims[firstNormalized(c):]...)
	c.SumOverAll()
}

func groupNorm(c *ops.Call) {
	batch := c.Normalize(1)[0]
	if c.Op.Attrs["N"] != nil {
		c.SetScalarAttr("N", c.LocalSize(batch))
	}
	for k := 1; k < len(c.Outputs); k++ {
		c.Give(k, c.DType(0), batch, c.WholeDim(c.DeclaredShape(k)[1]))
	}
}

func groupNormBackward(c *ops.Call) {
	dims := c.Normalize(1, 1)
	c.SetScalarAttr("N", c.LocalSize(dims[0]))
	c.Bind(2, dims[0], c.WholeDim(c.Shape(2)[1]))
	c.Bind(3, dims[0], c.WholeDim(c.Shape(3)[1]))
	c.Give(1, c.DType(0), dims[1])
	c.Give(2, c.DType(0), dims[1])
	c.SumOverAll()
}
