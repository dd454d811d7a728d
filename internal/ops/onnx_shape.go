package ops

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

func init() {
	define("Identity", (*call).identity)
	define("Constant", onnxConstant)
	define("Shape", func(c *call) {
		shape := c.shape(0)
		bound := func(name string, otherwise int) int {
			i := c.attrInt(name, int64(otherwise))
			if i < 0 {
				i += int64(len(shape))
			}
			return int(min(max(i, 0), int64(len(shape))))
		}
		start := bound("start", 0)
		sizes := shape[start:max(start, bound("end", len(shape)))]
		c.measure(program.Int64, []int64{int64(len(sizes))}, sizes...)
	})
	define("Size", func(c *call) { c.measure(program.Int64, nil, product(c.shape(0))) })
	define("ConstantOfShape", func(c *call) {
		fill := &program.Constant{DType: program.Float32, Data: make([]byte, 4)}
		if t, ok := c.op.Attrs["value"].(*program.Constant); ok {
			fill = t
		}
		c.give(0, fill.DType, c.factors(c.targetShape(0))...)
		if nums := decode(Type{DType: fill.DType}, fill.Data); nums != nil {
			c.fold(0, nil, func([]int64) num { return nums[0] })
		}
	})
	define("Range", func(c *call) {
		if !c.static(0) || !c.static(1) || !c.static(2) {
			c.constant(c.dtype(0), c.declaredShape(0), nil)
			return
		}
		start, limit, step := c.in[0].nums[0], c.in[1].nums[0], c.in[2].nums[0]
		c.constant(c.dtype(0), []int64{max(floating(math.Ceil((limit.f-start.f)/step.f)).i, 0)}, nil)
		c.fold(0, nil, func(index []int64) num { return add([]num{start, multiply([]num{step, integer(index[0])})}) })
	})
	define("EyeLike", func(c *call) { c.constant(c.onnxType("dtype", c.dtype(0)), c.shape(0), nil) })
	define("RandomNormal RandomUniform", func(c *call) {
		c.constant(c.onnxType("dtype", program.Float32), c.attrInts("shape"), nil)
		c.Random = true
	})

	define("Reshape", func(c *call) {
		if !c.has(1) {
			c.reshape(c.attrInts("shape"))
			return
		}
		shape := c.targetShape(1)
		for i, size := range shape {
			if size == 0 && c.static(1) && !c.flag("allowzero") {
				shape[i] = c.shape(0)[i]
			}
		}
		c.reshape(shape)
	})
	define("Flatten", func(c *call) {
		shape, axis := c.shape(0), c.attrInt("axis", 1)
		if axis < 0 {
			axis += int64(len(shape))
		}
		c.reshape([]int64{product(shape[:axis]), product(shape[axis:])})
	})
	define("Squeeze", func(c *call) {
		if axes := c.listAt(1, "axes"); axes != nil {
			c.squeeze(c.axes(axes, c.rank(0)))
		} else {
			c.squeeze(nil)
		}
	})
	define("Unsqueeze", func(c *call) { c.unsqueeze(c.listAt(1, "axes")) })
	define("Transpose", func(c *call) {
		order := c.axes(c.attrInts("perm"), c.rank(0))
		if len(order) == 0 {
			order = span(0, c.rank(0))
			slices.Reverse(order)
		}
		c.transpose(order)
	})
	define("Expand", func(c *call) { c.expand(c.targetShape(1)) })
	define("Tile", func(c *call) { c.tile(c.values(1)) })
	define("Concat", func(c *call) { c.concat(c.axis(c.attrInt("axis", 1), c.rank(0)), c.present()...) })
	define("Slice", onnxSlice)
	define("Split", func(c *call) {
		axis, sizes := c.axis(c.attrInt("axis", 0), c.rank(0)), c.attrInts("split")
		if c.has(1) {
			sizes = c.sizes(1)
		}
		if n, k := c.shape(0)[axis], int64(len(c.out)); len(sizes) == 0 {
			for i := range k {
				sizes = append(sizes, min(max(n-i*((n+k-1)/k), 0), (n+k-1)/k))
			}
		}
		c.split(axis, sizes)
	})
	define("SplitToSequence", onnxSplitToSequence)
	define("SequenceAt", onnxSequenceAt)
	define("Pad", onnxPad)
	define("Trilu", func(c *call) {
		c.along(0, c.rank(0)-2, c.rank(0)-1)
		c.linear(0)
	})

	define("Gather", func(c *call) { c.take(0, 1, c.axis(c.attrInt("axis", 0), c.rank(0))) })
	define("GatherElements", func(c *call) {
		_, picks := c.alongside(0, 1, c.axis(c.attrInt("axis", 0), c.rank(0)))
		c.give(0, c.dtype(0), picks...)
		c.linear(0)
	})
	define("GatherND", func(c *call) {
		dims, shape, batch := c.fresh(0), c.shape(1), int(c.attrInt("batch_dims", 0))
		depth, picks := batch+int(shape[len(shape)-1]), slices.Concat(dims[:batch], c.factors(shape[batch:len(shape)-1]))
		c.bind(1, append(slices.Clone(picks), c.whole(shape[len(shape)-1]))...)
		c.lookUp(0, dims[batch:depth]...)
		c.give(0, c.dtype(0), append(picks, dims[depth:]...)...)
	})
	define("Scatter ScatterElements", func(c *call) {
		axis := c.axis(c.attrInt("axis", 0), c.rank(0))
		dims, picks := c.alongside(0, 1, axis)
		c.bind(2, picks...)
		c.scatter(0, dims, picks[axis:axis+1], c.attrText("reduction", "") == "add")
	})
	define("ScatterND", func(c *call) {
		dims, picks := c.fresh(0), c.fresh(1)
		depth := c.size(picks[len(picks)-1])
		picks = picks[:len(picks)-1]
		c.keepWhole(dims[:depth]...)
		c.bind(2, slices.Concat(picks, dims[depth:])...)
		c.scatter(0, dims, picks, c.attrText("reduction", "") == "add")
	})
	define("OneHot", func(c *call) {
		dims := c.fresh(0)
		c.give(0, c.dtype(2), slices.Insert(dims, c.axis(c.attrInt("axis", -1), len(dims)+1), c.whole(c.values(1)[0]))...)
	})
}

// targetShape returns the shape that input k gives the output, which is made local.
func (c *call) targetShape(k int) []int64 {
	if c.static(k) {
		return c.sizes(k)
	}
	c.In[k].Use = rule.Size
	return c.declaredShape(0)
}

func onnxConstant(c *call) {
	for _, name := range fields("value sparse_value value_int value_ints value_float value_floats value_string value_strings") {
		switch v := c.op.Attrs[name].(type) {
		case nil:
			continue
		case *program.Constant:
			c.constant(v.DType, v.Shape, decode(Type{DType: v.DType, Shape: v.Shape}, v.Data))
		case int64:
			c.constant(program.Int64, nil, []num{integer(v)})
		case float64:
			c.constant(program.Float32, nil, []num{floating(v)})
		case []int64:
			c.constant(program.Int64, []int64{int64(len(v))}, nil)
			c.fold(0, nil, func(index []int64) num { return integer(v[index[0]]) })
		case []float64:
			c.constant(program.Float32, []int64{int64(len(v))}, nil)
			c.fold(0, nil, func(index []int64) num { return floating(v[index[0]]) })
		case []string:
			c.constant(program.String, []int64{int64(len(v))}, nil)
		default:
			c.constant(program.String, nil, nil)
		}
		return
	}
	c.unknown("it has no value")
}

func onnxSlice(c *call) {
	axes := c.axes(c.listAt(3, "axes"), c.rank(0))
	if len(axes) == 0 && c.has(1) {
		axes = span(0, int(min(c.shape(1)[0], maxStatic)))
	}
	if c.has(1) && (!c.static(1) || !c.static(2)) {
		c.resize(c.declaredShape(0), func(axis int) bool { return slices.Contains(axes, axis) })
		return
	}
	starts, ends, steps := c.attrInts("starts"), c.attrInts("ends"), c.listAt(4, "steps")
	if c.has(1) {
		starts, ends = c.sizes(1), c.sizes(2)
	} else if len(axes) == 0 {
		axes = span(0, len(starts))
	}
	var cuts []cut
	for i, axis := range axes {
		cuts = append(cuts, c.clamp(axis, starts[i], ends[i], item(steps, i, 1)))
	}
	c.slice(cuts)
}

// A sequence is planned as the tensor that it was split from.
func onnxSplitToSequence(c *call) {
	p := &pieces{axis: c.axis(c.attrInt("axis", 0), c.rank(0))}
	switch n := c.shape(0)[p.axis]; {
	case !c.has(1):
		p.sizes, p.drop = c.chunks(n, 1), c.attrInt("keepdims", 1) == 0
	case c.rank(1) == 0:
		p.sizes = c.chunks(n, c.sizes(1)[0])
	default:
		p.sizes = c.sizes(1)
	}
	dims, _ := c.divide(p.axis, p.sizes)
	c.moved(rule.Same, dims)
	c.Out[0].Dims, c.out[0].pieces, c.looseShapes = c.In[0].Dims, p, true
}

func onnxSequenceAt(c *call) {
	p := c.in[0].pieces
	if p == nil {
		c.unknown("its sequence was not split from one tensor")
	}
	dims, parts := c.divide(p.axis, p.sizes)
	if dims[p.axis] = parts[c.axis(c.values(1)[0], len(parts))]; p.drop {
		dims = drop(dims, []int{p.axis}, false)
	}
	c.moved(rule.Strided, dims)
}

func onnxPad(c *call) {
	shape, pads := c.shape(0), c.listAt(1, "pads")
	axes := span(0, len(shape))
	if c.has(3) {
		axes = c.axes(c.values(3), len(shape))
	}
	touched := make([]bool, len(shape))
	for i, axis := range axes {
		shape[axis] += pads[i] + pads[len(axes)+i]
		touched[axis] = pads[i] != 0 || pads[len(axes)+i] != 0
	}
	c.resize(shape, func(axis int) bool { return touched[axis] })
}
