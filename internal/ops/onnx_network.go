package ops

import (
	"math"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/program"
)

func init() {
	define("Conv", func(c *call) {
		v := c.convolution(0, 1, c.attrInt("group", 1), false, c.onnxWindow(c.shape(1)[2:]).slide(c.shape(0)[2:]))
		c.perChannel(v.channels, 2)
		c.product(0, 1, 2, v.out)
	})
	define("ConvTranspose", func(c *call) {
		v := c.convolution(0, 1, c.attrInt("group", 1), true, onnxTransposedSizes(c))
		c.perChannel(v.channels, 2)
		c.product(0, 1, 2, v.out)
	})
	define("MaxPool AveragePool LpPool", func(c *call) {
		dims := c.pool(0, c.onnxWindow(c.attrInts("kernel_shape")).slide(c.shape(0)[2:]))
		if c.give(1, program.Int64, dims...); len(c.out) > 1 && c.out[1] != nil {
			c.keepWhole(dims...) // its indices count through the whole tensor
		}
	})
	for opType, op := range map[string]distattr.Reduce{"GlobalAveragePool": distattr.Avg, "GlobalMaxPool": distattr.Max, "GlobalLpPool": gather} {
		define(opType, func(c *call) { c.reduce(0, c.dtype(0), op, span(2, c.rank(0)), true) })
	}
	define("Resize", func(c *call) {
		if c.since(11) {
			onnxResize(c, 2, 3)
		} else {
			onnxResize(c, 1, -1)
		}
	})
	define("Upsample", func(c *call) { onnxResize(c, 1, -1) })
	define("DepthToSpace SpaceToDepth", func(c *call) {
		s, b := c.shape(0), c.attrInt("blocksize", 1)
		shape := []int64{s[0], s[1] / (b * b), s[2] * b, s[3] * b}
		if c.op.Type == "SpaceToDepth" {
			shape = []int64{s[0], s[1] * b * b, s[2] / b, s[3] / b}
		}
		c.resize(shape, func(axis int) bool { return axis > 0 })
	})
	define("GridSample", func(c *call) {
		dims, grid := c.fresh(0), c.shape(1)
		places := c.factors(grid[1 : len(grid)-1])
		c.bind(1, slices.Concat(dims[:1], places, c.wholes(grid[len(grid)-1:]))...)
		c.give(0, c.dtype(0), slices.Concat(dims[:2], places)...)
	})

	define("BatchNormalization", func(c *call) {
		if c.rank(0) == 1 { // a batch of one channel
			c.along(0, 0)
			for k := range c.out[1:] {
				c.give(k+1, c.dtype(3), c.whole(1))
			}
			return
		}
		dims := c.batchNorm(0, false, 1, 2, 3, 4)
		for k := range c.out[1:] {
			c.give(k+1, c.dtype(3), dims[1])
		}
		if c.flag("training_mode") || !c.since(7) && !c.flag("is_test") {
			c.keepWhole(drop(dims, []int{1}, false)...)
		}
	})
	define("InstanceNormalization", func(c *call) { c.perChannel(c.normalize(0, 2)[1], 1, 2) })
	define("GroupNormalization", func(c *call) { c.normalize(0, 1) })
	define("LayerNormalization RMSNormalization", func(c *call) {
		axis := c.axis(c.attrInt("axis", -1), c.rank(0))
		dims := c.normalize(0, axis, 1, 2)
		for k := range c.out[1:] {
			c.give(k+1, c.onnxType("stash_type", program.Float32), drop(dims, span(axis, len(dims)), true)...)
		}
	})
	define("LpNormalization", func(c *call) { c.along(0, c.axis(c.attrInt("axis", -1), c.rank(0))) })
	define("LRN", func(c *call) { c.along(0, 1) })
	define("MeanVarianceNormalization", func(c *call) {
		axes := c.attrInts("axes")
		if axes == nil {
			axes = []int64{0, 2, 3}
		}
		c.along(0, c.axes(axes, c.rank(0))...)
	})

	define("Attention", onnxAttention)
	define("RotaryEmbedding", onnxRotary)
	define("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", func(c *call) {
		dims := c.fresh(0)
		samples := drop(dims, []int{1}, false)
		c.keepWhole(dims[1])
		c.keepNonEmpty(samples...)
		c.bind(1, samples...)
		c.give(1, c.dtype(0), dims...)
		switch reduction := c.attrText("reduction", "mean"); {
		case reduction == "none":
			c.give(0, c.dtype(0), samples...)
			return
		case reduction == "sum":
			c.reduceOver(distattr.Sum, samples...)
		case !c.has(2) && c.op.Attrs["ignore_index"] == nil:
			// Otherwise the mean's divisor depends on each rank's labels.
			c.reduceOver(distattr.Avg, samples...)
		}
		c.give(0, c.dtype(0))
	})
	define("RNN GRU LSTM", onnxRecurrent)
}

func (c *call) onnxWindow(kernel []int64) window {
	w := window{kernel: kernel, strides: c.attrInts("strides"), dilations: c.attrInts("dilations"), ceil: c.flag("ceil_mode")}
	if mode := c.attrText("auto_pad", "NOTSET"); mode != "VALID" {
		w.pads, w.same = c.attrInts("pads"), strings.HasPrefix(mode, "SAME")
	}
	return w
}

func onnxTransposedSizes(c *call) []int64 {
	sizes, w := c.shape(0)[2:], c.onnxWindow(c.shape(1)[2:])
	if stated := c.attrInts("output_shape"); stated != nil {
		return stated[len(stated)-len(sizes):]
	}
	for i, n := range sizes {
		if sizes[i] = n * item(w.strides, i, 1); !w.same {
			sizes[i] += (w.kernel[i]-1)*item(w.dilations, i, 1) + 1 - item(w.strides, i, 1) + item(c.attrInts("output_padding"), i, 0) -
				item(w.pads, i, 0) - item(w.pads, len(sizes)+i, 0)
		}
	}
	return sizes
}

func onnxResize(c *call, scales, sizes int) {
	from := c.shape(0)
	shape, axes := slices.Clone(from), c.axes(c.attrInts("axes"), len(from))
	if len(axes) == 0 {
		axes = span(0, len(from))
	}
	// These modes move an index even along a dim that keeps its size.
	mode := c.attrText("coordinate_transformation_mode", "")
	policy := c.attrText("keep_aspect_ratio_policy", "stretch")
	touched := make([]bool, len(from))
	for _, axis := range axes {
		touched[axis] = strings.HasPrefix(mode, "tf_") || policy != "stretch"
	}
	switch {
	case c.has(sizes) && c.static(sizes) && len(c.in[sizes].nums) > 0 && policy == "stretch":
		for i, size := range c.sizes(sizes) {
			shape[axes[i]] = size
		}
	case c.static(scales) && len(c.in[scales].nums) > 0:
		for i, scale := range c.in[scales].nums {
			shape[axes[i]] = floating(math.Floor(float64(float32(float64(from[axes[i]]) * scale.f)))).i
			touched[axes[i]] = touched[axes[i]] || scale.f != 1
		}
	default:
		shape = c.declaredShape(0)
		for _, axis := range axes {
			touched[axis] = true
		}
	}
	c.keepNonEmpty(c.resize(shape, func(axis int) bool { return touched[axis] })...)
}

// onnxAttention has the inputs (Q, K, V, mask, past K, past V, lengths). Its numbers of heads are made local.
func onnxAttention(c *call) {
	q, k, v := c.shape(0), c.shape(1), c.shape(2)
	packed := len(q) == 3
	if packed {
		unpack := func(s []int64, heads int64) []int64 { return []int64{s[0], heads, s[1], s[2] / heads} }
		q, k, v = unpack(q, c.attrInt("q_num_heads", 0)), unpack(k, c.attrInt("kv_num_heads", 0)), unpack(v, c.attrInt("kv_num_heads", 0))
	}
	h := c.heads(q[0], q[1], k[1])
	queries, keys, inner, width := c.factor(q[2]), c.whole(k[2]), c.unit("head", q[3]), c.unit("head", v[3])
	if c.keepNonEmpty(queries); c.flag("is_causal") || c.has(6) {
		c.keepWhole(queries)
	}
	layout := func(heads, length, inside dim) []dim {
		if packed {
			return []dim{h.batch, length, slices.Concat(heads, inside)}
		}
		return []dim{h.batch, heads, length, inside}
	}
	c.bind(0, layout(h.query, queries, inner)...)
	c.bind(1, layout(h.kv, keys, inner)...)
	c.bind(2, layout(h.kv, keys, width)...)
	c.give(0, c.dtype(0), layout(h.query, queries, width)...)
	if c.has(3) {
		c.bindBroadcast(3, h.batch, h.query, queries, c.whole(c.shape(3)[c.rank(3)-1]))
	}
	if c.has(4) {
		past := c.whole(c.shape(4)[2])
		c.bind(4, h.batch, h.kv, past, inner)
		c.bind(5, h.batch, h.kv, past, width)
		keys = c.whole(c.size(past) + k[2])
	}
	c.perChannel(h.batch, 6)
	c.givePassive(1, c.dtype(1), h.batch, h.kv, keys, inner)
	c.givePassive(2, c.dtype(2), h.batch, h.kv, keys, width)
	c.give(3, c.dtype(0), h.batch, h.query, queries, keys)
}

// onnxRotary has the inputs (X, cos, sin, positions). Its number of heads is made local.
func onnxRotary(c *call) {
	dims := c.along(0, c.rank(0)-1)
	batch, length := dims[0], dims[len(dims)-2]
	if heads := c.attrInt("num_heads", 0); len(dims) == 3 {
		dims[2] = slices.Concat(c.factor(heads), c.unit("head", c.size(dims[2])/heads))
		c.keepNonEmpty(dims[2])
		c.bind(0, dims...)
		c.give(0, c.dtype(0), dims...)
	}
	if c.has(3) {
		c.bindBroadcast(3, batch, length)
		return
	}
	angles := c.whole(c.shape(1)[2])
	c.bindBroadcast(1, batch, length, angles)
	c.bindBroadcast(2, batch, length, angles)
}

// onnxRecurrent can be cut by batch alone.
func onnxRecurrent(c *call) {
	dims, r := c.fresh(0), c.shape(2)
	directions, hidden := c.whole(r[0]), c.whole(r[2])
	batch, steps := dims[1], dims[0]
	all, state := []dim{steps, directions, batch, hidden}, []dim{directions, batch, hidden}
	if c.flag("layout") {
		batch, steps = steps, batch
		all, state = []dim{batch, steps, directions, hidden}, []dim{batch, directions, hidden}
	}
	c.keepWhole(steps, dims[2])
	c.perChannel(batch, 4)
	c.bindBroadcast(5, state...)
	c.bindBroadcast(6, state...)
	c.give(0, c.dtype(0), all...)
	c.give(1, c.dtype(0), state...)
	c.give(2, c.dtype(0), state...)
}
