package aten

import (
	"strings"

	"github.com/distattr/distattrd/internal/ops"
)

func defineImages(t table) {
	t.define("convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
		ops.Slots("input weight bias", convolution))
	t.define("convolution_backward", ops.Slots("input weight grad_output", convolutionBackward))
	t.define("max_pool1d avg_pool1d adaptive_avg_pool1d upsample_nearest1d upsample_linear1d", spatial(1))
	t.define(`max_pool2d max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward
		adaptive_avg_pool2d _adaptive_avg_pool2d _adaptive_avg_pool2d_backward adaptive_max_pool2d upsample_nearest2d
		upsample_nearest2d_backward upsample_bilinear2d upsample_bilinear2d_backward upsample_bicubic2d`, spatial(2))
	t.define(`max_pool3d max_pool3d_with_indices avg_pool3d adaptive_avg_pool3d _adaptive_avg_pool3d
		upsample_nearest3d upsample_trilinear3d`, spatial(3))
}

func convolution(c *ops.Call) {
	groups := c.AttrInt("groups", 1)
	transposed := c.Flag("transposed") || strings.Contains(c.Op.Type, "transpose")
	if c.Rank(0) != c.Rank(1) {
		unbatchedConvolution(c, transposed)
		return
	}
	conv := c.BindConv(groups, transposed, c.DeclaredShape(0)[2:])
	c.GiveConv(conv)
	c.SetScalarAttr("groups", conv.Groups)
}

// convolutionBackward gives the gradients of the input, the weight and the bias.
func convolutionBackward(c *ops.Call) {
	conv := c.BindConv(c.AttrInt("groups", 1), c.Flag("transposed"), c.Shape(2)[2:])
	c.GiveGrads(conv.Out)
	c.Give(2, c.DType(1), conv.Out[1])
	c.SetScalarAttr("groups", conv.Groups)
	c.SetAttr("bias_sizes", c.LocalSize(conv.Out[1]))
	if len(c.Outputs) > 2 && c.Outputs[2] != nil {
		// The bias's gradient is no sum over the input channels of a group, so those cannot be cut.
		c.KeepWhole(conv.In[1][1:])
	}
}

// spatial returns the builder of an op that works on the last n dims, as pooling and upsampling do.
func spatial(n int) ops.Builder {
	return func(c *ops.Call) {
		c.KeepNonEmpty(batchedOver(c, ops.Span(0, c.Rank(0)-n)...)...)
		localShape(c, "input_size")
	}
}
