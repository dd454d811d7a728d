package paddle

import (
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

// defineGrad is defineDesc for the gradient ops of the types, which end in "_grad".
func (t table) defineGrad(types, signature string, b ops.Builder) {
	for name := range strings.FieldsSeq(types) {
		t.defineDesc(name+"_grad", signature, b)
	}
}

func defineGradients(t table) {
	const pair = "X Y Out@GRAD -> X@GRAD Y@GRAD"
	t.defineGrad("mul", pair, func(c *ops.Call) { c.GiveGrads(bindMul(c)) })
	t.defineGrad("matmul matmul_v2", pair, func(c *ops.Call) { c.GiveGrads(bindMatmul(c)) })
	t.defineGrad("elementwise_mul", pair, func(c *ops.Call) { c.GiveGrads(bindPair(c, 0, 1)) })
	t.defineGrad("elementwise_add elementwise_sub", pair, addGrad)
	t.defineGrad(unaryTypes+" hard_sigmoid hard_swish dropout", "Out@GRAD X Out Mask -> X@GRAD", func(c *ops.Call) {
		c.Pointwise(c.DType(0), c.Present()...)
		c.LinearIn(0)
	})
	t.defineGrad("log_loss", "Loss@GRAD Predicted Labels -> Predicted@GRAD", func(c *ops.Call) {
		c.Pointwise(c.DType(0), 0, 1, 2)
	})
	t.defineGrad("softmax", "Out Out@GRAD -> X@GRAD", func(c *ops.Call) { c.Bind(1, softmax(c)...) })
	t.defineGrad("mean", "X Out@GRAD -> X@GRAD", func(c *ops.Call) {
		c.NeedImpl(rule.GlobalShape, c.Along()...)
		c.In[0].Use = rule.Shaped
	})
	t.defineGrad("lookup_table lookup_table_v2", "W Ids Out@GRAD -> W@GRAD", func(c *ops.Call) {
		weight, out := bindEmbedding(c)
		c.NeedImpl(rule.Masked, weight[0])
		c.Bind(2, out...)
		c.Give(0, c.DType(0), weight...)
		c.SumOverAll()
		c.In[0].Use = rule.Shaped
	})
	t.defineGrad("softmax_with_cross_entropy", "Softmax Label Loss@GRAD -> Logits@GRAD", func(c *ops.Call) {
		dims, loss := bindCrossEntropy(c)
		c.Stats = nil // it is given the finished softmax
		c.Bind(2, loss...)
		c.Give(0, c.DType(0), dims...)
	})
	t.defineGrad("layer_norm", "X Y@GRAD Mean Variance Scale Bias -> X@GRAD Scale@GRAD Bias@GRAD", layerNormGrad)
	t.defineGrad("batch_norm",
		"X Y@GRAD Scale Bias SavedMean SavedVariance Mean Variance -> X@GRAD Scale@GRAD Bias@GRAD",
		anyLayout(func(c *ops.Call) { c.BatchNormGrad(training(c), ops.Span(2, 8)...) }, 0, 1))
	t.defineGrad("data_norm", "X Y@GRAD -> X@GRAD BatchSize@GRAD BatchSum@GRAD BatchSquareSum@GRAD", func(c *ops.Call) {
		c.BatchNormGrad(false)
		feature := c.In[0].Dims[1].Factors
		c.KeepWhole(feature)
		c.Give(3, c.DType(0), feature)
	})
	t.defineGrad("conv2d depthwise_conv2d", "Input Filter Output@GRAD -> Input@GRAD Filter@GRAD",
		anyLayout(func(c *ops.Call) { c.GiveGrads(bindConv(c).Out) }, 0, 2))
	t.defineGrad("reshape2 squeeze2 unsqueeze2 flatten_contiguous_range", "Out@GRAD XShape -> X@GRAD",
		func(c *ops.Call) {
			c.Reshape(c.Shape(1)[1:])
			c.SetSlotShape("XShape", append([]rule.Count{ops.Fixed(0)}, c.LocalShape(0)...)...)
		})
	t.defineGrad("transpose2", "Out@GRAD -> X@GRAD", func(c *ops.Call) {
		inverse := make([]int, c.Rank(0))
		for i, a := range c.Axes(c.AttrInts("axis"), len(inverse)) {
			inverse[a] = i
		}
		c.Transpose(inverse)
	})
}

// addGrad needs only the shapes of X and Y. X may be omitted, and then has the result's.
func addGrad(c *ops.Call) {
	c.In[0].Use = rule.Shaped
	c.In[1].Use = rule.Shaped
	if c.Has(0) {
		c.GiveGrads(bindPair(c, 0, 1))
		return
	}
	c.Give(0, c.DType(2), bindPair(c, 2, 1)...)
	c.GiveLike(1, 1)
	c.SumOverAll()
}

func layerNormGrad(c *ops.Call) {
	dims, rows := layerNorm(c, c.Shape(2))
	c.Bind(1, dims...)
	c.Bind(2, rows...)
	c.Bind(3, rows...)
	// Outputs 1 and 2 are the gradients of Scale and Bias, which are inputs 4 and 5.
	for k := 1; k <= 2; k++ {
		if input := k + 3; c.Has(input) {
			c.Give(k, c.DType(input), c.WholeDims(c.Shape(input))...)
		}
	}
	c.ReduceOver(distattr.Sum, rows...)
}

func defineOptimizers(t table) {
	t.defineDesc("sgd momentum adam adamw", `Param Grad Moment1 Moment2 Velocity MasterParam Beta1Pow Beta2Pow ->
		ParamOut none Moment1Out Moment2Out VelocityOut MasterParamOut Beta1PowOut Beta2PowOut`, optimizerStep)
}

// optimizerStep gives output k as the next value of input k. All but the powers of beta have the parameter's shape.
func optimizerStep(c *ops.Call) {
	const firstPower = 6
	dims := c.BindNew(0)
	for _, k := range c.Present() {
		if k < firstPower {
			c.Bind(k, dims...)
			c.Give(k, c.DType(k), dims...)
		} else {
			c.GivePassive(k, c.DType(k), c.WholeDims(c.Shape(k))...)
		}
	}
}
