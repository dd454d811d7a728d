package ops

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// symbolic reports whether any of the arguments is an expression over sizes.
func (c *call) symbolic(names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return c.attrText(name, "") != "" })
}

func swapped(rank, a, b int) []int {
	order := span(0, rank)
	if rank > 1 {
		order[a], order[b] = order[b], order[a]
	}
	return order
}

func init() {
	aten("alias detach lift_fresh", (*call).identity)
	aten("reshape flatten unflatten", func(c *call) { c.reshape(c.declaredShape(0)) })
	aten("view _unsafe_view", func(c *call) {
		if c.dtype(0) != c.outType() {
			c.share(0, span(0, c.rank(0)-1)...)
			return
		}
		c.reshape(c.declaredShape(0))
		c.View = rule.Same // PyTorch has made sure that it needs no copy
	})
	aten("view_as_real", func(c *call) { c.give(0, c.outType(), append(c.fresh(0), c.whole(2))...) })
	aten("view_as_complex", func(c *call) { c.give(0, c.outType(), c.fresh(0)[:c.rank(0)-1]...) })
	aten("unsqueeze", func(c *call) { c.unsqueeze([]int64{c.attrInt("dim", 0)}) })
	aten("squeeze", func(c *call) {
		if c.op.Attrs["dim"] == nil || c.rank(0) == 0 {
			c.squeeze(nil)
			return
		}
		c.squeezeAmong(c.axes(c.attrInts("dim"), c.rank(0)))
	})
	aten("permute", func(c *call) { c.transpose(c.axes(c.attrInts("dims"), c.rank(0))) })
	aten("transpose", func(c *call) { c.transpose(swapped(c.rank(0), c.dimArg("dim0", 0), c.dimArg("dim1", 0))) })
	aten("t", func(c *call) { c.transpose(swapped(c.rank(0), 0, 1)) })
	aten("expand broadcast_to", func(c *call) { c.expand(c.declaredShape(0)) })
	aten("broadcast_tensors", func(c *call) {
		dims := c.elementwise(c.dtype(0), c.present()...)
		for k := range c.out {
			c.give(k, c.dtype(k), dims...)
		}
		c.Elementwise = false
	})
	aten("repeat", func(c *call) {
		shape, dims := c.declaredShape(0), c.fresh(0)
		lead := len(shape) - len(dims)
		for i, d := range dims {
			dims[i] = slices.Concat(c.whole(shape[lead+i]/max(c.size(d), 1)), d)
		}
		c.moved(rule.Copies, append(c.wholes(shape[:lead]), dims...))
	})
	aten("repeat_interleave", func(c *call) {
		if len(c.in) > 1 || c.op.Attrs["dim"] == nil {
			c.share(0)
			return
		}
		dims, axis := c.fresh(0), c.dimArg("dim", 0)
		c.moved(rule.Copies, with(dims, axis, slices.Concat(dims[axis], c.whole(c.attrInt("repeats", 1)))))
	})
	aten("slice", func(c *call) {
		axis := c.dimArg("dim", 0)
		if c.symbolic("start", "end", "step") {
			c.share(0, except(c.rank(0), axis)...)
			c.View = rule.Strided
			return
		}
		c.slice([]cut{c.clamp(axis, c.attrInt("start", 0), c.attrInt("end", math.MaxInt64), c.attrInt("step", 1))})
	})
	aten("select", func(c *call) {
		dims, axis := c.fresh(0), c.dimArg("dim", 0)
		c.moved(rule.Strided, drop(dims, []int{axis}, false))
	})
	aten("split split_with_sizes chunk unsafe_split", func(c *call) {
		axis, sizes := c.dimArg("dim", 0), make([]int64, len(c.out))
		for k := range sizes {
			sizes[k] = c.declaredShape(k)[axis]
		}
		c.split(axis, sizes)
	})
	aten("unbind", func(c *call) { c.unstack(c.dimArg("dim", 0)) })
	aten("cat concat", func(c *call) {
		// PyTorch passes over a tensor of shape [0], whatever the others' ranks.
		inputs := slices.DeleteFunc(c.present(), func(k int) bool { return slices.Equal(c.shape(k), []int64{0}) })
		if len(inputs) == 0 {
			c.give(0, c.dtype(0), c.whole(0))
			return
		}
		c.concat(c.axis(c.attrInt("dim", 0), c.rank(inputs[0])), inputs...)
	})
	aten("stack", func(c *call) { c.stack(c.attrInt("dim", 0)) })
	aten("pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d", func(c *call) {
		name, rank := "pad", c.rank(0)
		if c.op.Attrs[name] == nil {
			name = "padding"
		}
		if texts, ok := c.op.Attrs[name].([]string); ok {
			c.share(0, span(0, rank-len(texts)/2)...)
			return
		}
		pads := c.attrInts(name)
		c.resize(c.declaredShape(0), func(axis int) bool {
			i := 2 * (rank - 1 - axis)
			return i < len(pads) && (pads[i] != 0 || pads[i+1] != 0)
		})
	})
	aten("slice_backward", func(c *call) {
		c.share(0, except(c.rank(0), c.dimArg("dim", 0))...)
		c.linear(0)
	})
	aten("slice_scatter", func(c *call) {
		axis := c.dimArg("dim", 0)
		if linearInAll(c); c.symbolic("start", "end", "step") || c.attrInt("step", 1) != 1 {
			c.share(0, except(c.rank(0), axis)...)
			return
		}
		s := c.clamp(axis, c.attrInt("start", 0), c.attrInt("end", math.MaxInt64), 1)
		dims, parts := c.divide(axis, []int64{s.start, s.count, c.shape(0)[axis] - s.start - s.count})
		c.bind(1, with(dims, axis, parts[1])...)
		c.give(0, c.dtype(0), dims...)
		c.Out[0].Dims = c.In[0].Dims
	})
	aten("select_scatter", func(c *call) {
		axis := c.dimArg("dim", 0)
		c.bind(1, drop(c.along(0, axis), []int{axis}, false)...)
		linearInAll(c)
	})
	aten("select_backward", func(c *call) {
		axis := c.axis(c.attrInt("dim", 0), c.rank(0)+1)
		c.moved(rule.Copies, slices.Insert(c.fresh(0), axis, c.whole(c.declaredShape(0)[axis])))
	})

	aten("embedding", func(c *call) { c.take(0, 1, 0) })
	aten("index_select", orScalar(func(c *call) { c.take(0, 1, c.dimArg("dim", 0)) }))
	aten("embedding_dense_backward", func(c *call) {
		dims := c.fresh(0)
		picks := dims[:len(dims)-1]
		if c.bind(1, picks...); !c.flag("scale_grad_by_freq") {
			c.reduceOver(distattr.Sum, picks...)
		}
		c.give(0, c.dtype(0), c.whole(c.declaredShape(0)[0]), dims[len(dims)-1])
	})
	aten("gather", orScalar(func(c *call) {
		_, picks := c.alongside(0, 1, c.dimArg("dim", 0))
		c.give(0, c.dtype(0), picks...)
	}))
	aten("scatter scatter_add scatter_reduce", orScalar(func(c *call) {
		axis := c.dimArg("dim", 0)
		dims, picks := c.alongside(0, 1, axis)
		if c.has(2) && !slices.Equal(c.shape(1), c.shape(2)) {
			c.keepWhole(slices.Concat(dims, picks)...)
		} else if c.has(2) {
			c.bind(2, picks...)
		}
		c.scatter(0, dims, picks[axis:axis+1], c.op.Type == "aten.scatter_add.default")
	}))
	aten("index_add index_copy", orScalar(func(c *call) {
		axis := c.dimArg("dim", 0)
		dims, picks := c.fresh(0), c.fresh(1)
		c.keepWhole(dims[axis])
		c.bind(2, with(dims, axis, picks[0])...)
		c.scatter(0, dims, picks, c.op.Type == "aten.index_add.default")
	}))
	aten("index _unsafe_index", func(c *call) {
		_, indexed, _, picked := c.advancedIndex(1, len(c.in))
		c.lookUp(0, indexed...)
		c.give(0, c.dtype(0), picked...)
	})
	aten("index_put _unsafe_index_put", func(c *call) {
		dims, indexed, picks, picked := c.advancedIndex(1, len(c.in)-1)
		c.keepWhole(indexed...)
		c.bindBroadcast(len(c.in)-1, picked...)
		c.scatter(0, dims, picks, c.flag("accumulate"))
	})
	aten("one_hot", func(c *call) {
		dims := c.fresh(0)
		if c.attrInt("num_classes", -1) < 0 {
			c.keepWhole(dims...) // the number of classes comes from the data
		}
		c.give(0, c.outType(), append(dims, c.whole(c.declaredShape(0)[len(dims)]))...)
	})
}

// advancedIndex binds input 0 and the indices in inputs from up to to. It
// returns input 0's dims, those that are indexed, the indices' own, and those
// of what they pick.
func (c *call) advancedIndex(from, to int) (dims, indexed, picks, picked []dim) {
	dims = c.fresh(0)
	var axes []int
	var shapes [][]int64
	for k := from; k < to; k++ {
		if c.has(k) && (c.dtype(k) == program.Bool || c.dtype(k) == program.Uint8) {
			c.unknown("it is indexed by a mask")
		}
		if c.has(k) {
			axes, shapes = append(axes, k-from), append(shapes, c.shape(k))
		}
	}
	picks = c.factors(c.common(shapes...))
	for k := from; k < to; k++ {
		c.bindBroadcast(k, picks...)
	}
	// Indices that are not neighbours put their dims first.
	at := axes[0]
	if axes[len(axes)-1]-at >= len(axes) {
		at = 0
	}
	return dims, pick(dims, axes), picks, slices.Insert(drop(dims, axes, false), at, picks...)
}
