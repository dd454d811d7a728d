package paddle

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
)

func defineImages(t table) {
	t.define("conv2d depthwise_conv2d conv3d", "Input Filter Bias ResidualData -> Output",
		"conv2d depthwise_conv2d conv3d", "0 1 none none -> 0", anyLayout(convolution, 0))
	t.define("conv2d_transpose depthwise_conv2d_transpose conv3d_transpose", "Input Filter Bias -> Output",
		"conv2d_transpose depthwise_conv2d_transpose conv3d_transpose", "0 1 none -> 0",
		ops.Lenient(anyLayout(transposedConvolution, 0)))
	t.define("pool2d pool3d", descUnary, "pool2d pool3d", pirUnary, anyLayout(pool, 0))
	t.define("nearest_interp_v2 bilinear_interp_v2", descUnary,
		"nearest_interp bilinear_interp", pirUnary, anyLayout(interpolate, 0))
}

// anyLayout adapts a builder for [N, C, ...] to an op whose given inputs and first output may be [N, ..., C].
func anyLayout(b ops.Builder, inputs ...int) ops.Builder {
	return func(c *ops.Call) {
		layout := c.AttrText("data_format", c.AttrText("data_layout", ""))
		if !strings.HasSuffix(layout, "C") || c.Rank(inputs[0]) < 3 {
			b(c)
			return
		}
		// Under ops.Slots the list of inputs is this call's own, so its entries may be replaced.
		for _, k := range inputs {
			shape := c.Shape(k)
			shape = slices.Insert(shape[:len(shape)-1], 1, shape[len(shape)-1])
			c.Inputs[k] = &ops.Value{Type: flat.Type{DType: c.DType(k), Shape: shape}}
		}
		b(c)
		for _, k := range inputs {
			c.In[k].Dims = channelsLast(c.In[k].Dims)
		}
		if out := c.Outputs[0]; out != nil {
			c.Out[0].Dims = channelsLast(c.Out[0].Dims)
			out.Shape = channelsLast(out.Shape)
		}
	}
}

func channelsLast[T any](dims []T) []T { return slices.Concat(dims[:1], dims[2:], dims[1:2]) }

func window(c *ops.Call, kernel []int64) ops.Window {
	w := ops.Window{
		Kernel:        kernel,
		Strides:       c.AttrInts("strides"),
		Dilations:     c.AttrInts("dilations"),
		Ceil:          c.Flag("ceil_mode"),
		CeilInPadding: true,
	}
	pads, mode := c.AttrInts("paddings"), c.AttrText("padding_algorithm", "")
	switch {
	case mode == "SAME" || mode == "VALID":
		w.Same = mode == "SAME"
	case len(pads) == 2*len(kernel): // a pair for each dim
		w.Pads = make([]int64, len(pads))
		for i := range kernel {
			w.Pads[i] = pads[2*i]
			w.Pads[len(kernel)+i] = pads[2*i+1]
		}
	default:
		w.Pads = slices.Concat(pads, pads)
	}
	return w
}

func bindConv(c *ops.Call) ops.ConvDims {
	conv := c.BindConv(c.AttrInt("groups", 1), false, window(c, c.Shape(1)[2:]).OutputSizes(c.Shape(0)[2:]))
	c.SetScalarAttr("groups", conv.Groups)
	return conv
}

func convolution(c *ops.Call) {
	if c.Has(3) {
		c.NoRule("it is fused with a residual")
	}
	c.GiveConv(bindConv(c))
}

func transposedConvolution(c *ops.Call) {
	sizes, w := c.Shape(0)[2:], window(c, c.Shape(1)[2:])
	if w.Same {
		c.NoRule("its padding is SAME")
	}
	for i, n := range sizes {
		reach := (w.Kernel[i]-1)*ops.ItemOr(w.Dilations, i, 1) + 1
		padding := ops.ItemOr(w.Pads, i, 0) + ops.ItemOr(w.Pads, len(sizes)+i, 0)
		sizes[i] = (n-1)*ops.ItemOr(w.Strides, i, 1) + reach - padding + ops.ItemOr(c.AttrInts("output_padding"), i, 0)
	}
	if stated := intArray(c, "2", "output_size"); len(stated) > 0 {
		sizes = stated
	}
	conv := c.BindConv(c.AttrInt("groups", 1), true, sizes)
	c.SetScalarAttr("groups", conv.Groups)
	c.GiveConv(conv)
}

// pool reads ksize as the kernel's sizes, or if it is adaptive as the result's.
func pool(c *ops.Call) {
	sizes := intArray(c, "1", "ksize")
	if c.Flag("global_pooling") {
		sizes = slices.Repeat([]int64{1}, c.Rank(0)-2)
	} else if !c.Flag("adaptive") {
		sizes = window(c, sizes).OutputSizes(c.Shape(0)[2:])
	}
	c.Pool(sizes)
}

func interpolate(c *ops.Call) {
	sizes := intArray(c, "SizeTensor", "OutSize", "2", "1")
	scales, _ := c.Op.Attrs["scale"].([]float64)
	switch {
	case sizes != nil:
	case len(scales) == 2 && len(ops.Operands(c.Op.Inputs, "Scale*")) == 0:
		sizes = []int64{int64(float64(c.Shape(0)[2]) * scales[0]), int64(float64(c.Shape(0)[3]) * scales[1])}
	default:
		sizes = []int64{c.AttrInt("out_h", 0), c.AttrInt("out_w", 0)}
	}
	if slices.Min(sizes) <= 0 {
		c.NoRule("its size is not a constant")
	}
	c.Pool(sizes)
}
