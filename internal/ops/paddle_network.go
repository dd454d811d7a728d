package ops

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// channelsFirst describes, with a builder for [N, C, ...], an op whose given
// inputs and first output may be [N, ..., C].
func channelsFirst(b builder, inputs ...int) builder {
	return func(c *call) {
		if layout := c.attrText("data_format", c.attrText("data_layout", "")); !strings.HasSuffix(layout, "C") || c.rank(inputs[0]) < 3 {
			b(c)
			return
		}
		for _, k := range inputs {
			shape := c.shape(k)
			c.in[k] = &value{Type: Type{DType: c.dtype(k), Shape: slices.Insert(shape[:len(shape)-1], 1, shape[len(shape)-1])}}
		}
		b(c)
		for _, k := range inputs {
			c.In[k].Dims = channelsLast(c.In[k].Dims)
		}
		if c.out[0] != nil {
			c.Out[0].Dims, c.out[0].Shape = channelsLast(c.Out[0].Dims), channelsLast(c.out[0].Shape)
		}
	}
}

func channelsLast[T any](dims []T) []T { return slices.Concat(dims[:1], dims[2:], dims[1:2]) }

func (c *call) paddleWindow(kernel []int64) window {
	w := window{kernel: kernel, strides: c.attrInts("strides"), dilations: c.attrInts("dilations"), ceil: c.flag("ceil_mode")}
	switch pads, mode := c.attrInts("paddings"), c.attrText("padding_algorithm", ""); {
	case mode == "SAME" || mode == "VALID":
		w.same = mode == "SAME"
	case len(pads) == 2*len(kernel):
		w.pads = make([]int64, len(pads))
		for i, pad := range pads {
			w.pads[i%2*len(kernel)+i/2] = pad
		}
	default:
		w.pads = slices.Concat(pads, pads)
	}
	return w
}

func paddleConv(c *call) convolution {
	return c.convolution(0, 1, c.attrInt("groups", 1), false, c.paddleWindow(c.shape(1)[2:]).slide(c.shape(0)[2:]))
}

// paddleLookup binds the table (input 0) and the ids, and returns the result's dims.
func paddleLookup(c *call) (table, out []dim) {
	table, out = c.fresh(0), c.fresh(1)
	if !strings.Contains(c.op.Type, "_v2") && !strings.HasPrefix(c.op.Type, "pd_op.") {
		out = out[:len(out)-1] // the ids end in a dim of 1
	}
	return table, append(out, table[1])
}

// paddleLayerNorm binds X, Scale and Bias, and returns X's dims and those of the statistics.
func paddleLayerNorm(c *call, statistics []int64) (dims, rows []dim) {
	axis := c.dimArg("begin_norm_axis", 1)
	dims = c.normalize(0, axis)
	if rows = dims[:axis]; len(statistics) <= 1 {
		rows = []dim{slices.Concat(rows...)}
	}
	return dims, rows
}

// paddleCrossEntropy binds the logits or softmax (input 0) and the labels, and returns their dims and the loss's.
func paddleCrossEntropy(c *call) (dims, loss []dim) {
	axis := c.dimArg("axis", -1)
	dims = c.fresh(0)
	loss = with(dims, axis, nil)
	if c.flag("soft_label") {
		c.keepWhole(dims[axis])
		c.bind(1, dims...)
		return dims, loss
	}
	if c.exchangesOver(dims[axis]); c.rank(1) < len(dims) {
		c.bind(1, drop(dims, []int{axis}, false)...)
	} else {
		c.bind(1, loss...)
	}
	return dims, loss
}

func init() {
	paddle("conv2d depthwise_conv2d conv3d", "Input Filter Bias ResidualData -> Output", "conv2d depthwise_conv2d conv3d", "0 1 none none -> 0", channelsFirst(func(c *call) {
		if c.has(3) {
			c.unknown("it is fused with a residual")
		}
		v := paddleConv(c)
		c.perChannel(v.channels, 2)
		c.product(0, 1, 2, v.out)
	}, 0))
	paddle("pool2d pool3d", "X -> Out", "pool2d pool3d", "0 -> 0", channelsFirst(func(c *call) {
		sizes := c.steering("1", "ksize")
		if c.flag("global_pooling") {
			sizes = slices.Repeat([]int64{1}, c.rank(0)-2)
		} else if !c.flag("adaptive") {
			sizes = c.paddleWindow(sizes).slide(c.shape(0)[2:])
		}
		c.pool(0, sizes)
	}, 0))
	paddle("nearest_interp_v2 bilinear_interp_v2", "X -> Out", "nearest_interp bilinear_interp", "0 -> 0", channelsFirst(func(c *call) {
		sizes := c.steering("SizeTensor", "OutSize", "2", "1")
		if scales, _ := c.op.Attrs["scale"].([]float64); sizes == nil && len(scales) == 2 && len(slotIndexes(c.op.Inputs, "Scale")) == 0 {
			sizes = []int64{int64(float64(c.shape(0)[2]) * scales[0]), int64(float64(c.shape(0)[3]) * scales[1])}
		} else if sizes == nil {
			sizes = []int64{c.attrInt("out_h", 0), c.attrInt("out_w", 0)}
		}
		if slices.Min(sizes) <= 0 {
			c.unknown("its size is not a constant")
		}
		c.pool(0, sizes)
	}, 0))
	training := func(c *call) bool { return !c.anyFlag("is_test", "use_global_stats") }
	paddle("batch_norm", "X Scale Bias Mean Variance -> Y MeanOut VarianceOut SavedMean SavedVariance ReserveSpace",
		"batch_norm batch_norm_", "0 3 4 1 2 -> 0 1 2 3 4 5", channelsFirst(func(c *call) {
			channel := c.batchNorm(0, training(c), 1, 2, 3, 4)[1]
			for k := 1; k <= 4; k++ {
				c.givePassive(k, c.dtype(3), channel)
			}
			c.givePassive(5, program.Uint8, c.whole(0)) // a library's workspace
		}, 0))
	paddle("layer_norm", "X Scale Bias -> Y Mean Variance", "layer_norm", "0 1 2 -> 0 1 2", func(c *call) {
		var statistics []int64
		if c.declared[1] != nil {
			statistics = c.declared[1].Shape
		}
		_, rows := paddleLayerNorm(c, statistics)
		c.give(1, program.Float32, rows...)
		c.give(2, program.Float32, rows...)
	})
	paddle("data_norm", "X BatchSize BatchSum BatchSquareSum -> Y Means Scales", "", "", func(c *call) {
		feature := c.batchNorm(0, false, 1, 2, 3)[1]
		c.keepWhole(feature) // slots of features may be normalised together
		c.givePassive(1, c.dtype(0), feature)
		c.givePassive(2, c.dtype(0), feature)
	})
	paddle("lookup_table lookup_table_v2", "W Ids -> Out", "embedding", "1 0 -> 0", func(c *call) {
		table, out := paddleLookup(c)
		if c.lookUp(0, table[0]); c.anyFlag("is_sparse", "sparse") {
			c.keepWhole(table[0])
		}
		c.give(0, c.dtype(0), out...)
	})
	paddle("softmax_with_cross_entropy", "Logits Label -> Softmax Loss", "cross_entropy_with_softmax", "0 1 -> 0 1", func(c *call) {
		dims, loss := paddleCrossEntropy(c)
		c.give(0, c.dtype(0), dims...)
		c.givePassive(1, c.dtype(0), loss...)
	})

	paddle("rnn", "Input SequenceLength PreState* -> Out Reserve DropoutState State*", "", "", func(c *call) {
		dims := c.fresh(0)
		c.keepWhole(dims[0], dims[2])
		c.perChannel(dims[1], 1)
		c.give(0, c.dtype(0), dims[0], dims[1], c.whole(c.attrInt("hidden_size", 0)*(1+c.attrInt("is_bidirec", 0))))
		c.givePassive(1, program.Uint8, c.whole(0))
		c.givePassive(2, program.Uint8, c.whole(0))
		for k := 2; k < len(c.in); k++ {
			c.bind(k, with(c.wholes(c.shape(k)), 1, dims[1])...)
			c.giveGrad(k+1, k)
		}
	})
	// Sequences of differing length lie end to end along dim 0, so it cannot be cut just anywhere.
	paddle("gru", "Input Weight -> Hidden BatchGate BatchHidden BatchResetHiddenPrev", "", "", func(c *call) {
		for k, width := range []int64{1, 3, 1, 1} {
			c.give(k, c.dtype(0), c.whole(c.shape(0)[0]), c.whole(width*c.shape(1)[0]))
		}
	})
	paddle("crf_decoding", "Emission Label Length -> ViterbiPath", "", "", func(c *call) {
		if !c.has(2) {
			c.give(0, program.Int64, c.whole(c.shape(0)[0]), nil)
			return
		}
		dims := c.fresh(0)
		c.keepWhole(dims[1:]...)
		for _, k := range c.present()[1:] {
			c.bind(k, with(c.wholes(c.shape(k)), 0, dims[0])...)
		}
		c.give(0, program.Int64, dims[:2]...)
	})
	paddle("viterbi_decode", "Input Length -> Path Scores", "", "", func(c *call) {
		dims := c.fresh(0)
		c.keepWhole(dims[1:]...)
		c.bind(1, dims[0])
		c.give(0, program.Int64, dims[:2]...)
		c.give(1, c.dtype(0), dims[0])
	})

	defineGradients(training)
	paddle("sgd momentum adam adamw", "Param Grad Moment1 Moment2 Velocity MasterParam Beta1Pow Beta2Pow -> "+
		"ParamOut none Moment1Out Moment2Out VelocityOut MasterParamOut Beta1PowOut Beta2PowOut", "", "", func(c *call) {
		dims := c.fresh(0)
		for _, k := range c.present() {
			if k < 6 {
				c.bind(k, dims...)
				c.give(k, c.dtype(k), dims...)
			} else {
				c.givePassive(k, c.dtype(k), c.wholes(c.shape(k))...)
			}
		}
	})
}

func defineGradients(training func(*call) bool) {
	grad := func(types, signature string, b builder) {
		paddle(strings.Join(fields(types), "_grad ")+"_grad", signature, "", "", b)
	}
	const pair = "X Y Out@GRAD -> X@GRAD Y@GRAD"
	both := func(bind func(*call) []dim) builder {
		return func(c *call) {
			c.bind(2, bind(c)...)
			c.giveGrad(0, 0)
			c.giveGrad(1, 1)
			c.sumOverAll()
		}
	}
	grad("mul", pair, both(paddleMul))
	grad("matmul matmul_v2", pair, both(paddleMatmul))
	grad("elementwise_mul", pair, both(func(c *call) []dim { return c.pairwise(0, 1) }))
	grad("elementwise_add elementwise_sub", pair, func(c *call) {
		if c.In[0].Use, c.In[1].Use = rule.Shaped, rule.Shaped; c.has(0) {
			both(func(c *call) []dim { return c.pairwise(0, 1) })(c)
			return
		}
		c.give(0, c.dtype(2), c.pairwise(2, 1)...)
		c.giveGrad(1, 1)
		c.sumOverAll()
	})
	grad(paddleUnary+" hard_sigmoid hard_swish dropout", "Out@GRAD X Out Mask -> X@GRAD", func(c *call) {
		c.elementwise(c.dtype(0), c.present()...)
		c.linear(0)
	})
	grad("log_loss", "Loss@GRAD Predicted Labels -> Predicted@GRAD", func(c *call) { c.elementwise(c.dtype(0), 0, 1, 2) })
	grad("softmax", "Out Out@GRAD -> X@GRAD", func(c *call) { c.bind(1, paddleSoftmax(c)...) })
	grad("mean", "X Out@GRAD -> X@GRAD", func(c *call) {
		c.each(c.along(0), func(f *rule.Factor) { f.Impl = rule.GlobalShape })
		c.In[0].Use = rule.Shaped
	})
	grad("lookup_table lookup_table_v2", "W Ids Out@GRAD -> W@GRAD", func(c *call) {
		table, out := paddleLookup(c)
		c.each(table[:1], func(f *rule.Factor) { f.Impl = rule.Masked })
		c.bind(2, out...)
		c.give(0, c.dtype(0), table...)
		c.sumOverAll()
		c.In[0].Use = rule.Shaped
	})
	grad("softmax_with_cross_entropy", "Softmax Label Loss@GRAD -> Logits@GRAD", func(c *call) {
		dims, loss := paddleCrossEntropy(c)
		c.bind(2, loss...)
		c.give(0, c.dtype(0), dims...)
	})
	grad("layer_norm", "X Y@GRAD Mean Variance Scale Bias -> X@GRAD Scale@GRAD Bias@GRAD", func(c *call) {
		dims, rows := paddleLayerNorm(c, c.shape(2))
		c.bind(1, dims...)
		c.bind(2, rows...)
		c.bind(3, rows...)
		for k := 1; k <= 2; k++ {
			if c.has(k + 3) {
				c.give(k, c.dtype(k+3), c.wholes(c.shape(k+3))...)
			}
		}
		c.reduceOver(distattr.Sum, rows...)
	})
	grad("batch_norm", "X Y@GRAD Scale Bias SavedMean SavedVariance Mean Variance -> X@GRAD Scale@GRAD Bias@GRAD",
		channelsFirst(func(c *call) { c.batchNormGrad(training(c), span(2, 8)...) }, 0, 1))
	grad("data_norm", "X Y@GRAD -> X@GRAD BatchSize@GRAD BatchSum@GRAD BatchSquareSum@GRAD", func(c *call) {
		c.batchNormGrad(false)
		feature := c.In[0].Dims[1].Factors
		c.keepWhole(feature)
		c.give(3, c.dtype(0), feature)
	})
	grad("conv2d depthwise_conv2d", "Input Filter Output@GRAD -> Input@GRAD Filter@GRAD", channelsFirst(func(c *call) { c.convolutionGrad(paddleConv(c), 2) }, 0, 2))
}
