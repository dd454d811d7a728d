package onnx

import "github.com/distattr/distattrd/internal/ops"

func defineNorms(t ops.Table) {
	t.Define("BatchNormalization", batchNorm)
	t.Define("InstanceNormalization", func(c *ops.Call) { c.BindPerChannel(c.Normalize(2)[1], 1, 2) })
	t.Define("GroupNormalization", func(c *ops.Call) { c.Normalize(1) })
	t.Define("LpNormalization", func(c *ops.Call) { c.Along(attrAxis(c, -1)) })
	t.Define("LRN", func(c *ops.Call) { c.Along(1) })
	t.Define("MeanVarianceNormalization", func(c *ops.Call) {
		axes := c.AttrInts("axes")
		if axes == nil {
			axes = []int64{0, 2, 3}
		}
		c.Along(c.Axes(axes, c.Rank(0))...)
	})
}

// batchNorm has the inputs (X, scale, bias, mean, variance). Its outputs after the first are statistics.
func batchNorm(c *ops.Call) {
	if c.Rank(0) == 1 { // a batch of one channel
		c.Along(0)
		for k := range c.Outputs[1:] {
			c.Give(k+1, c.DType(3), c.WholeDim(1))
		}
		return
	}
	dims := c.BatchNorm(false, 1, 2, 3, 4)
	for k := range c.Outputs[1:] {
		c.Give(k+1, c.DType(3), dims[1])
	}
	if c.Flag("training_mode") || !since(c, 7) && !c.Flag("is_test") {
		c.KeepWhole(ops.Drop(dims, 1)...)
	}
}
