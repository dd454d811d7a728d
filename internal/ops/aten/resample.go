package aten

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

// defineResampling adds the ops that pick, spread or regroup an image's pixels.
func defineResampling(t table) {
	t.define("adaptive_max_pool1d max_pool1d_with_indices _upsample_nearest_exact1d", spatial(1))
	t.define("max_unpool2d _upsample_nearest_exact2d _upsample_bilinear2d_aa", spatial(2))
	t.define("max_unpool3d adaptive_max_pool3d _upsample_nearest_exact3d", spatial(3))
	t.define("fractional_max_pool2d", fractionalPool(2))
	t.define("fractional_max_pool3d", fractionalPool(3))
	t.define("grid_sampler grid_sampler_2d grid_sampler_3d", func(c *ops.Call) {
		image := c.BindNew(0)
		points := c.NewDims(c.Shape(1)[1 : len(image)-1])
		c.Bind(1, slices.Concat(image[:1], points, c.WholeDims(c.Shape(1)[len(image)-1:]))...)
		c.Give(0, outType(c), slices.Concat(image[:2], points)...)
	})
	t.define("channel_shuffle", func(c *ops.Call) { c.Along(1) })
	t.define("pixel_shuffle", func(c *ops.Call) {
		coarse, fine := pixelDims(c, c.Shape(0), c.AttrInt("upscale_factor", 1))
		c.Bind(0, coarse...)
		c.GiveMoved(rule.Copies, fine)
	})
	t.define("pixel_unshuffle", func(c *ops.Call) {
		coarse, fine := pixelDims(c, c.DeclaredShape(0), c.AttrInt("downscale_factor", 1))
		c.Bind(0, fine...)
		c.GiveMoved(rule.Copies, coarse)
	})
	t.define("im2col", func(c *ops.Call) {
		dims := c.BindNew(0)[:c.Rank(0)-2]
		shape := c.DeclaredShape(0)
		channel := len(dims) - 1
		dims[channel] = slices.Concat(dims[channel], c.WholeDim(shape[channel]/c.Size(dims[channel])))
		c.GiveMoved(rule.Copies, append(dims, c.WholeDim(shape[channel+1])))
	})
}

// fractionalPool returns the builder of a pool over n dims, whose input 1 has n random numbers for each channel.
func fractionalPool(n int) ops.Builder {
	return func(c *ops.Call) {
		leading := c.BindNew(0)[:c.Rank(0)-n]
		c.Bind(1, slices.Concat(make([]ops.Dim, 2-len(leading)), leading, c.WholeDims(c.Shape(1)[2:]))...)
		giveBatch(c, leading)
	}
}

// pixelDims returns the dims of an image [..., C r r, H, W] of the given shape, and of the same as [..., C, H r, W r].
func pixelDims(c *ops.Call, shape []int64, r int64) (coarse, fine []ops.Dim) {
	n := len(shape) - 3
	batch := c.NewDims(shape[:n])
	channels, height, width := c.NewDim(shape[n]/r/r), c.NewDim(shape[n+1]), c.NewDim(shape[n+2])
	down, across := c.WholeDim(r), c.WholeDim(r)
	coarse = slices.Concat(batch, []ops.Dim{slices.Concat(channels, down, across), height, width})
	fine = slices.Concat(batch, []ops.Dim{channels, slices.Concat(height, down), slices.Concat(width, across)})
	return coarse, fine
}

// unbatchedConvolution has an input [C, ...]. Its channels can be cut if they are one group.
func unbatchedConvolution(c *ops.Call, transposed bool) {
	if c.AttrInt("groups", 1) != 1 {
		whole(c)
		return
	}
	weight := c.BindNew(1)
	out, in := weight[0], weight[1]
	if transposed {
		out, in = in, out
	}
	c.KeepNonEmpty(in, out)
	c.ReduceOver(distattr.Sum, in)
	c.Bind(0, slices.Concat([]ops.Dim{in}, c.WholeDims(c.Shape(0)[1:]))...)
	c.BindPerChannel(out, 2)
	c.GiveProduct(2, slices.Concat([]ops.Dim{out}, c.WholeDims(c.DeclaredShape(0)[1:])))
}
