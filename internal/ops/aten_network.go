package ops

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/rule"
)

// The values of a loss's argument reduction.
const (
	reductionNone = iota
	reductionMean
	reductionSum
)

func init() {
	aten("convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d", slots("input weight bias", func(c *call) {
		if c.rank(0) != c.rank(1) {
			c.unknown("its input has no batch dim")
		}
		v := c.convolution(0, 1, c.attrInt("groups", 1), c.flag("transposed") || strings.Contains(c.op.Type, "transpose"), c.declaredShape(0)[2:])
		c.perChannel(v.channels, 2)
		c.product(0, 1, 2, v.out)
	}))
	aten("convolution_backward", slots("input weight grad_output", func(c *call) {
		v := c.convolution(0, 1, c.attrInt("groups", 1), c.flag("transposed"), c.shape(2)[2:])
		c.convolutionGrad(v, 2)
		// The bias's gradient is the same whichever input channels a rank has.
		if c.give(2, c.dtype(1), v.channels); len(c.out) > 2 && c.out[2] != nil {
			c.keepWhole(v.x[1][1:])
		}
	}))
	for spatial, names := range map[int]string{
		1: "max_pool1d avg_pool1d adaptive_avg_pool1d upsample_nearest1d upsample_linear1d",
		2: `max_pool2d max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward adaptive_avg_pool2d
			_adaptive_avg_pool2d _adaptive_avg_pool2d_backward adaptive_max_pool2d upsample_nearest2d upsample_nearest2d_backward
			upsample_bilinear2d upsample_bilinear2d_backward upsample_bicubic2d`,
		3: "max_pool3d max_pool3d_with_indices avg_pool3d adaptive_avg_pool3d _adaptive_avg_pool3d upsample_nearest3d upsample_trilinear3d",
	} {
		aten(names, func(c *call) { c.keepNonEmpty(c.share(0, span(0, c.rank(0)-spatial)...)...) })
	}

	aten(`batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training`,
		slots("input weight bias running_mean running_var", func(c *call) {
			dims := c.batchNorm(0, c.flag("training"), 1, 2, 3, 4)
			for k := 1; k < len(c.out); k++ {
				if c.declared[k] != nil && product(c.declaredShape(k)) == 0 {
					c.givePassive(k, c.declared[k].DType, c.wholes(c.declaredShape(k))...)
				} else {
					c.givePassive(k, c.dtype(0), dims[1])
				}
			}
		}))
	aten("native_batch_norm_backward", slots("input grad_out weight running_mean running_var save_mean save_invstd", func(c *call) {
		c.batchNormGrad(c.flag("train"), slices.DeleteFunc(span(2, 7), func(k int) bool { return c.has(k) && product(c.shape(k)) == 0 })...)
	}))
	normalized := func(c *call) int {
		texts, _ := c.op.Attrs["normalized_shape"].([]string)
		sizes, _ := c.op.Attrs["normalized_shape"].([]int64)
		return c.rank(0) - len(texts) - len(sizes)
	}
	aten("layer_norm native_layer_norm rms_norm _fused_rms_norm", slots("input weight bias", func(c *call) {
		dims := c.normalize(0, normalized(c), 1, 2)
		for k := 1; k < len(c.out); k++ {
			c.give(k, c.dtype(0), drop(dims, span(normalized(c), len(dims)), true)...)
		}
	}))
	aten("native_layer_norm_backward _fused_rms_norm_backward", slots("input weight bias grad_out mean rstd", func(c *call) {
		dims := c.normalize(0, normalized(c), 1, 2, 3, 4, 5)
		c.give(1, c.dtype(0), dims[normalized(c):]...)
		c.give(2, c.dtype(0), dims[normalized(c):]...)
		c.sumOverAll()
	}))
	aten("group_norm native_group_norm", slots("input", func(c *call) {
		batch := c.normalize(0, 1)[0]
		for k := 1; k < len(c.out); k++ {
			c.give(k, c.dtype(0), batch, c.whole(c.declaredShape(k)[1]))
		}
	}))
	aten("native_group_norm_backward", slots("input grad_out mean rstd", func(c *call) {
		dims := c.normalize(0, 1, 1)
		c.bind(2, dims[0], c.whole(c.shape(2)[1]))
		c.bind(3, dims[0], c.whole(c.shape(3)[1]))
		c.give(1, c.dtype(0), dims[1])
		c.give(2, c.dtype(0), dims[1])
		c.sumOverAll()
	}))

	const kernels = "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
	aten("scaled_dot_product_attention "+kernels, slots("query key value attn_mask|attn_bias", func(c *call) {
		a := c.attention()
		c.give(0, c.dtype(0), a.out...)
		for k := 1; k < len(c.out); k++ {
			if c.declared[k] != nil && k == 1 {
				c.give(k, c.dtype(0), a.rows(c, c.declaredShape(k))...)
			} else if c.declared[k] != nil {
				c.givePassive(k, c.dtype(0), c.wholes(c.declaredShape(k))...) // seeds and offsets
			}
		}
		c.Random = c.op.Attrs["dropout_p"] != nil && c.op.Attrs["dropout_p"] != 0.0
	}))
	aten(strings.ReplaceAll(kernels+" ", " ", "_backward "), slots("query key value attn_mask|attn_bias grad_out|grad_out_ out logsumexp", func(c *call) {
		a := c.attention()
		c.bind(4, a.out...)
		c.bind(5, a.out...)
		c.bind(6, a.rows(c, c.shape(6))...)
		for k := range min(len(c.out), 4) {
			c.giveGrad(k, k)
		}
		c.sumOverAll()
	}))

	aten("nll_loss nll_loss_nd nll_loss_forward nll_loss2d_forward cross_entropy_loss", slots("self target", func(c *call) {
		dims := c.fresh(0)
		classes := min(1, len(dims)-1)
		samples := drop(dims, []int{classes}, false)
		c.keepWhole(dims[classes])
		if c.keepNonEmpty(samples...); c.rank(1) == len(dims) {
			c.bind(1, dims...)
		} else {
			c.bind(1, samples...)
		}
		// A mean divides by the weight of the labels that are not ignored, which differs between ranks.
		c.loss(samples, false)
	}))
	aten("nll_loss_backward nll_loss2d_backward", slots("self target grad_output", func(c *call) {
		dims := c.along(0, min(1, c.rank(0)-1))
		samples := drop(dims, []int{min(1, len(dims)-1)}, false)
		c.keepNonEmpty(samples...)
		c.bind(1, samples...)
		c.bindBroadcast(2, samples...)
		c.In[0].Use = rule.Shaped
	}))
	aten("mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits", func(c *call) {
		dims := c.elementwise(c.outType(), c.present()...)
		c.Elementwise = false
		c.loss(dims, true)
	})
}

// loss gives the first output of an op that reduces a loss per sample as its argument says.
func (c *call) loss(samples []dim, plainMean bool) {
	switch reduction := c.attrInt("reduction", reductionMean); {
	case reduction == reductionNone:
		c.give(0, c.outType(), samples...)
		c.givePassive(1, c.outType())
		return
	case reduction == reductionSum:
		c.reduceOver(distattr.Sum, samples...)
	case plainMean:
		c.reduceOver(distattr.Avg, samples...)
	default:
		c.exchangesOver(samples...)
		c.givePassive(0, c.outType())
		c.givePassive(1, c.outType())
		return
	}
	c.give(0, c.outType())
	c.give(1, c.outType())
}

// An attention holds the dims of a fused attention's result.
type attention struct{ out []dim }

// attention binds the inputs (query, key, value, mask), each [..., heads, length, width].
func (c *call) attention() attention {
	q, k, v := c.shape(0), c.shape(1), c.shape(2)
	n := len(q) - 2
	lead := c.factors(q[:n])
	kv := slices.Clone(lead)
	if n > 0 && q[n-1] != k[n-1] {
		h := c.heads(1, q[n-1], k[n-1])
		lead[n-1], kv[n-1] = h.query, h.kv
	}
	queries, keys, inner, width := c.factor(q[n]), c.whole(k[len(k)-2]), c.whole(q[n+1]), c.whole(v[len(v)-1])
	if c.keepNonEmpty(append(slices.Clone(lead), queries)...); c.flag("is_causal") {
		c.keepWhole(queries)
	}
	c.bind(0, slices.Concat(lead, []dim{queries, inner})...)
	c.bindBroadcast(1, slices.Concat(kv, []dim{keys, inner})...)
	c.bindBroadcast(2, slices.Concat(kv, []dim{keys, width})...)
	c.bindBroadcast(3, slices.Concat(lead, []dim{queries, keys})...)
	return attention{slices.Concat(lead, []dim{queries, width})}
}

// rows returns the dims of a tensor with a number for each query, which some kernels pad.
func (a attention) rows(c *call, shape []int64) []dim {
	dims := c.wholes(shape)
	for i, d := range a.out[:len(a.out)-1] {
		if i < len(shape) && shape[i] == c.size(d) {
			dims[i] = d
		} else {
			c.keepWhole(d)
		}
	}
	return dims
}
