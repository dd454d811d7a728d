package ops

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/rule"
)

// This file has the shared builders of a network's layers. Images are [N, C, ...].

// A Window says how a kernel slides along the spatial dims. Empty lists mean the defaults.
type Window struct {
	Kernel, Strides, Dilations []int64
	// Pads holds the padding before each dim, and then that after each.
	Pads []int64
	// Same pads so that the result has ceil(n/stride) positions.
	Same bool
	// Ceil counts a last position that the kernel overhangs.
	Ceil bool
	// CeilInPadding counts that position even if it starts after the last element.
	CeilInPadding bool
}

// OutputSizes returns the spatial sizes of the result, given those of the input.
func (w Window) OutputSizes(sizes []int64) []int64 {
	out := make([]int64, len(sizes))
	for i, n := range sizes {
		stride, before := ItemOr(w.Strides, i, 1), ItemOr(w.Pads, i, 0)
		room := n + before + ItemOr(w.Pads, len(sizes)+i, 0) - (w.Kernel[i]-1)*ItemOr(w.Dilations, i, 1) - 1
		out[i] = room/stride + 1
		switch {
		case w.Same:
			out[i] = (n + stride - 1) / stride
		case w.Ceil && room%stride > 0 && (w.CeilInPadding || out[i]*stride < n+before):
			out[i]++
		}
	}
	return out
}

// ConvDims holds the dims of a convolution's input and result.
type ConvDims struct {
	In, Out []Dim
	// Groups is the number of groups that a rank has.
	Groups rule.Count
}

// BindConv binds input 0 to [N, C, ...], and input 1 to [M, C/groups, ...] or if
// transposed to [C, M/groups, ...]. spatial holds the result's sizes.
func (c *Call) BindConv(groups int64, transposed bool, spatial []int64) ConvDims {
	xs, ws := c.Shape(0), c.Shape(1)
	if groups < 1 || xs[1]%groups != 0 || ws[0]%groups != 0 {
		c.Fail("%d groups do not divide the channels of shapes %v and %v", groups, xs, ws)
	}
	batch := c.NewDim(xs[0])
	group := c.NewDim(groups)
	in := c.NewDim(xs[1] / groups)
	var channels Dim
	var weight []Dim
	if transposed {
		out := c.NewDim(ws[1])
		channels = slices.Concat(group, out)
		weight = []Dim{slices.Concat(group, in), out}
	} else {
		channels = slices.Concat(group, c.NewDim(ws[0]/groups))
		weight = []Dim{channels, in}
	}
	c.KeepNonEmpty(channels, in)
	c.ReduceOver(distattr.Sum, in)
	var conv ConvDims
	conv.In = append([]Dim{batch, slices.Concat(group, in)}, c.WholeDims(xs[2:])...)
	weight = append(weight, c.WholeDims(ws[2:])...)
	conv.Out = append([]Dim{batch, channels}, c.WholeDims(spatial)...)
	conv.Groups = rule.Count{Dim: conv.In[1], To: xs[1], Per: in}
	if transposed {
		conv.Groups = rule.Count{Dim: channels, To: c.Size(channels), Per: weight[1]}
	}
	c.Bind(0, conv.In...)
	c.Bind(1, weight...)
	positions := conv.Out[2:]
	if transposed {
		positions = conv.In[2:]
	}
	c.CountProduct(slices.Concat([]Dim{batch}, weight, positions)...)
	return conv
}

// GiveConv gives a convolution's result, to which input 2, if there is one, adds a bias for each channel.
func (c *Call) GiveConv(conv ConvDims) {
	c.BindPerChannel(conv.Out[1], 2)
	c.GiveProduct(2, conv.Out)
}

// GiveGrads finishes the gradient op of a function of inputs 0 and 1. Input 2 is
// the gradient of its result, which has the given dims, and outputs 0 and 1 are those of the two inputs.
func (c *Call) GiveGrads(result []Dim) {
	c.Bind(2, result...)
	c.GiveLike(0, 0)
	c.GiveLike(1, 1)
	c.SumOverAll()
	given := 0
	for _, out := range c.Outputs[:min(2, len(c.Outputs))] {
		if out != nil {
			given++
		}
	}
	c.CountGradients(given)
}

// Pool describes an op that works on each channel of input 0 alone, and returns the result's dims.
func (c *Call) Pool(spatial []int64) []Dim {
	dims := append(c.BindNew(0)[:2:2], c.WholeDims(spatial)...)
	c.Give(0, c.DType(0), dims...)
	return dims
}

// BindPerChannel binds each of the inputs, which may be omitted, to one dim. An
// input of another length has no bearing on the shapes, and exporters do write
// such biases, so it is reported and the dim stays whole.
func (c *Call) BindPerChannel(channel Dim, inputs ...int) {
	for _, k := range inputs {
		if c.Has(k) && c.Rank(k) == 1 && c.Shape(k)[0] != 1 && c.Shape(k)[0] != c.Size(channel) {
			c.KeepWhole(channel)
			c.Flaw = fmt.Sprintf("it cannot run as written: {%d} has %d elements for %d channels",
				c.inputIndex(k), c.Shape(k)[0], c.Size(channel))
			continue
		}
		c.BindBroadcast(k, channel)
	}
}

// Normalize describes an op that normalises input 0 over its dims from axis on,
// with scales and biases that broadcast to it. It returns input 0's dims.
func (c *Call) Normalize(axis int, affine ...int) []Dim {
	dims := c.Along(Span(axis, c.Rank(0))...)
	for _, k := range affine {
		c.BindBroadcast(k, dims...)
	}
	return dims
}

// NormalizeWith is Normalize for an op that exchanges statistics if the dims from axis on are cut.
func (c *Call) NormalizeWith(stats *rule.Stats, axis int, affine ...int) []Dim {
	dims := c.Normalize(c.Rank(0), affine...)
	c.SyncStatsOver(stats, dims[axis:]...)
	return dims
}

// BatchNorm describes a batch norm of input 0, and returns its dims.
func (c *Call) BatchNorm(training bool, perChannel ...int) []Dim {
	dims := c.Along()
	c.KeepNonEmpty(dims[1])
	c.BindPerChannel(dims[1], perChannel...)
	if training {
		c.SyncStatsOver(rule.BatchNorm, Drop(dims, 1)...)
	}
	return dims
}

// BatchNormGrad has the inputs (x, the result's gradient, ...), and gives the gradients of x, scale and bias.
func (c *Call) BatchNormGrad(training bool, perChannel ...int) {
	dims := c.BatchNorm(training, perChannel...)
	if training {
		c.SyncStatsOver(rule.BatchNormGradient, Drop(dims, 1)...)
	}
	c.Bind(1, dims...)
	c.Give(1, c.DType(0), dims[1])
	c.Give(2, c.DType(0), dims[1])
	c.SumOverAll()
}

// HeadDims holds the leading dims of an attention op. KV is the major factor of Query.
type HeadDims struct{ Batch, KV, Query Dim }

// NewHeads makes the dims of grouped-query attention, in which each key and value head serves some query heads.
func (c *Call) NewHeads(batch, queryHeads, kvHeads int64) HeadDims {
	if kvHeads < 1 || queryHeads%kvHeads != 0 {
		c.Fail("%d query heads cannot share %d key and value heads", queryHeads, kvHeads)
	}
	h := HeadDims{Batch: c.NewDim(batch), KV: c.NewDim(kvHeads)}
	h.Query = slices.Concat(h.KV, c.NewDim(queryHeads/kvHeads))
	c.KeepNonEmpty(h.Query)
	return h
}
