package ops

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// Builders for ops that compute. Inputs are passed by index, and -1 is omitted.

// common returns the shape that several broadcast to.
func (c *call) common(shapes ...[]int64) []int64 {
	var out []int64
	for _, shape := range shapes {
		if len(out) < len(shape) {
			out = append(slices.Repeat([]int64{1}, len(shape)-len(out)), out...)
		}
		for i, size := range shape {
			switch at := &out[len(out)-len(shape)+i]; {
			case *at == 1:
				*at = size
			case size != 1 && size != *at:
				c.fail("the shapes %v do not broadcast together", shapes)
			}
		}
	}
	return out
}

// elementwise broadcasts the inputs together into the first output, and returns its dims.
func (c *call) elementwise(dtype program.DType, inputs ...int) []dim {
	var shapes [][]int64
	for _, k := range inputs {
		shapes = append(shapes, c.shape(k))
	}
	dims := c.factors(c.common(shapes...))
	for _, k := range inputs {
		c.bindBroadcast(k, dims...)
	}
	c.give(0, dtype, dims...)
	c.Elementwise = true
	return dims
}

// convert describes a cast of input x, which is linear between floating-point types.
func (c *call) convert(x int, to program.DType) {
	c.elementwise(to, x)
	c.fold(0, []int{x}, c.in[x].at)
	if c.Converts = x == 0; to == c.dtype(x) || to.IsFloat() && c.dtype(x).IsFloat() && to.Bits() >= 16 {
		c.linear(x)
	}
}

// along describes an op that keeps x's shape and needs the axes whole, and returns the dims.
func (c *call) along(x int, axes ...int) []dim {
	dims := c.fresh(x)
	c.keepWhole(pick(dims, axes)...)
	c.give(0, c.dtype(x), dims...)
	return dims
}

// gather is the reduction of an op that needs the reduced dims whole.
const gather distattr.Reduce = -1

// reduce describes a reduction of x over axes, and returns the output's dims.
func (c *call) reduce(x int, dtype program.DType, op distattr.Reduce, axes []int, keep bool) []dim {
	dims := c.fresh(x)
	if op == distattr.Avg && !dtype.IsFloat() {
		op = gather // a mean of integers is rounded
	}
	if op != gather {
		c.reduceOver(op, pick(dims, axes)...)
	}
	if (op == distattr.Sum || op == distattr.Avg) && (dtype == c.dtype(x) || dtype.IsFloat() && c.dtype(x).IsFloat()) {
		c.linear(x)
	}
	out := drop(dims, axes, keep)
	c.give(0, dtype, out...)
	return out
}

// A matmul holds the dims of a matrix product's operands and result.
type matmul struct{ a, b, out []dim }

// matmul describes NumPy's product of a and b, either of which may be transposed first.
func (c *call) matmul(a, b int, transA, transB bool) matmul {
	x, y := c.shape(a), c.shape(b)
	if len(x) == 0 || len(y) == 0 {
		c.fail("a matrix product takes no scalars")
	}
	batch := c.factors(c.common(x[:max(len(x)-2, 0)], y[:max(len(y)-2, 0)]))
	m := matmul{out: slices.Clone(batch)}
	var k dim
	side := func(shape []int64, sumFirst bool) []dim {
		dims := slices.Clone(batch[len(batch)-max(len(shape)-2, 0):])
		for i := range dims {
			if shape[i] == 1 {
				dims[i] = nil
			}
		}
		summed, free := len(shape)-1, len(shape)-2
		if sumFirst && len(shape) > 1 {
			summed, free = free, summed
		}
		if k == nil {
			k = c.factor(shape[summed])
		}
		if free < 0 {
			return []dim{k}
		}
		f := c.factor(shape[free])
		if m.out = append(m.out, f); sumFirst {
			return append(dims, k, f)
		}
		return append(dims, f, k)
	}
	m.a = side(x, transA)
	m.b = side(y, !transB)
	c.bind(a, m.a...)
	c.bind(b, m.b...)
	c.reduceOver(distattr.Sum, k)
	return m
}

// product finishes an op that multiplies a by b and adds bias, which may be -1.
func (c *call) product(a, b, bias int, out []dim) {
	c.give(0, c.dtype(a), out...)
	if c.has(bias) {
		c.Addends = append(c.Addends, bias)
	}
	c.linear(a, bias)
	c.linear(b, bias)
}

// A window says how a kernel slides along the spatial dims. Empty lists mean the defaults.
type window struct {
	kernel, strides, dilations []int64
	// pads holds the padding before each dim, and then that after each.
	pads []int64
	// same pads so that the result has ceil(n/stride) places, and ceil counts a last, partial one.
	same, ceil bool
}

func item(list []int64, i int, otherwise int64) int64 {
	if len(list) == 0 {
		return otherwise
	}
	return list[i]
}

// slide returns the spatial sizes of the result.
func (w window) slide(sizes []int64) []int64 {
	out := make([]int64, len(sizes))
	for i, n := range sizes {
		stride, before := item(w.strides, i, 1), item(w.pads, i, 0)
		room := n + before + item(w.pads, len(sizes)+i, 0) - (w.kernel[i]-1)*item(w.dilations, i, 1) - 1
		switch out[i] = room/stride + 1; {
		case w.same:
			out[i] = (n + stride - 1) / stride
		case w.ceil && room%stride > 0 && out[i]*stride < n+before:
			out[i]++
		}
	}
	return out
}

// A convolution holds the dims of a convolution's operands and result, channels first.
type convolution struct {
	x, w, out []dim
	channels  dim
}

// convolution binds x [N, C, ...] and w [M, C/groups, ...], or if transposed
// w [C, M/groups, ...]. spatial is the result's. The number of groups is made local.
func (c *call) convolution(x, w int, groups int64, transposed bool, spatial []int64) convolution {
	xs, ws := c.shape(x), c.shape(w)
	if groups < 1 || xs[1]%groups != 0 || ws[0]%groups != 0 {
		c.fail("%d groups do not divide the channels of shapes %v and %v", groups, xs, ws)
	}
	batch, g, in := c.factor(xs[0]), c.factor(groups), c.factor(xs[1]/groups)
	var v convolution
	if transposed {
		out := c.factor(ws[1])
		v.channels, v.w = slices.Concat(g, out), []dim{slices.Concat(g, in), out}
	} else {
		v.channels = slices.Concat(g, c.factor(ws[0]/groups))
		v.w = []dim{v.channels, in}
	}
	c.keepNonEmpty(v.channels, in)
	c.reduceOver(distattr.Sum, in)
	v.x = append([]dim{batch, slices.Concat(g, in)}, c.wholes(xs[2:])...)
	v.w = append(v.w, c.wholes(ws[2:])...)
	v.out = append([]dim{batch, v.channels}, c.wholes(spatial)...)
	c.bind(x, v.x...)
	c.bind(w, v.w...)
	return v
}

// pool describes an op that works on each channel of x [N, C, ...] alone, and returns the result's dims.
func (c *call) pool(x int, spatial []int64) []dim {
	dims := append(c.fresh(x)[:2:2], c.wholes(spatial)...)
	c.give(0, c.dtype(x), dims...)
	return dims
}

// perChannel binds each of the inputs, which may be omitted, to one dim. One of
// another length has no bearing on the shapes, and exporters do write such
// biases, so it is reported and the dim stays whole.
func (c *call) perChannel(channel dim, inputs ...int) {
	for _, k := range inputs {
		if c.has(k) && c.rank(k) == 1 && c.shape(k)[0] != 1 && c.shape(k)[0] != c.size(channel) {
			c.keepWhole(channel)
			c.Flaw = fmt.Sprintf("it cannot run as written: {%d} has %d elements for %d channels", c.inputIndex(k), c.shape(k)[0], c.size(channel))
			continue
		}
		c.bindBroadcast(k, channel)
	}
}

// normalize describes an op that normalises x over its dims from axis on, with
// scales and biases that broadcast to it, and returns x's dims.
func (c *call) normalize(x, axis int, affine ...int) []dim {
	dims := c.along(x, span(axis, c.rank(x))...)
	for _, k := range affine {
		c.bindBroadcast(k, dims...)
	}
	return dims
}

// heads holds the factors of an attention op.
type heads struct{ batch, kv, query dim }

// heads makes them: each key and value head serves a group of query heads.
func (c *call) heads(batch, queryHeads, kvHeads int64) heads {
	if kvHeads < 1 || queryHeads%kvHeads != 0 {
		c.fail("%d query heads cannot share %d key and value heads", queryHeads, kvHeads)
	}
	h := heads{batch: c.factor(batch), kv: c.factor(kvHeads)}
	h.query = slices.Concat(h.kv, c.factor(queryHeads/kvHeads))
	c.keepNonEmpty(h.query)
	return h
}

// unit makes the factor of the inside of a head or block, through which a cut is a mistake.
func (c *call) unit(name string, size int64) dim {
	d := c.whole(size)
	c.Factors[d[0]].Unit = name
	return d
}

// lookUp says that the dims of table x are indexed. If they are cut, each rank
// gives the rows that it has, and zeros for the others.
func (c *call) lookUp(x int, dims ...dim) {
	if t := c.dtype(x); t == program.Bool || t == program.Float8E8M0 || t.Bits() == 0 {
		c.keepWhole(dims...) // these have no sum, or no zero
		return
	}
	c.reduceOver(distattr.Sum, dims...)
	c.each(dims, func(f *rule.Factor) { f.Impl = rule.Masked })
	c.linear(x)
}

// take describes picking whole slices of x along an axis.
func (c *call) take(x, indices, axis int) {
	dims, picks := c.fresh(x), c.fresh(indices)
	c.lookUp(x, dims[axis])
	c.give(0, c.dtype(x), slices.Concat(dims[:axis], picks, dims[axis+1:])...)
	c.fold(0, []int{x, indices}, func(index []int64) num {
		i, n := c.in[indices].at(index[axis:axis+len(picks)]).i, c.in[x].Shape[axis]
		if i < -n || i >= n {
			c.fail("index %d is outside a dim of %d", i, n)
		}
		return c.in[x].at(slices.Concat(index[:axis], []int64{(i + n) % n}, index[axis+len(picks):]))
	})
}

// alongside binds indices to x's dims where they have its sizes, but for axis,
// and returns both tensors' dims.
func (c *call) alongside(x, indices, axis int) (dims, picks []dim) {
	dims = c.fresh(x)
	c.keepWhole(dims[axis])
	for i, size := range c.shape(indices) {
		switch {
		case i == axis:
			picks = append(picks, c.factor(size))
		case size == c.size(dims[i]):
			picks = append(picks, dims[i])
		default:
			c.keepWhole(dims[i])
			picks = append(picks, c.whole(size))
		}
	}
	c.bind(indices, picks...)
	return dims, picks
}

// scatter finishes an op that writes updates into x. If it adds them, cutting
// the dims that only the updates have leaves a partial sum.
func (c *call) scatter(x int, dims, only []dim, adds bool) {
	if c.give(0, c.dtype(x), dims...); adds && c.dtype(x) != program.Bool {
		c.reduceOver(distattr.Sum, only...)
		c.Addends = append(c.Addends, x)
	}
}

// giveGrad gives output k the dims of the input that it is the gradient of.
func (c *call) giveGrad(k, input int) {
	if !c.has(input) {
		return
	}
	dims := make([]dim, len(c.In[input].Dims))
	for i, d := range c.In[input].Dims {
		dims[i] = d.Factors
	}
	c.give(k, c.dtype(input), dims...)
}

// convolutionGrad gives the gradients of inputs 0 and 1, from that of the result.
func (c *call) convolutionGrad(v convolution, grad int) {
	c.bind(grad, v.out...)
	c.giveGrad(0, 0)
	c.giveGrad(1, 1)
	c.sumOverAll()
}

// batchNorm describes a batch norm of x [N, C, ...], and returns x's dims.
func (c *call) batchNorm(x int, training bool, perChannel ...int) []dim {
	dims := c.along(x)
	c.keepNonEmpty(dims[1])
	if c.perChannel(dims[1], perChannel...); training {
		c.exchangesOver(drop(dims, []int{1}, false)...)
	}
	return dims
}

// batchNormGrad has the inputs (x, the result's gradient, ...), and gives the gradients of x, scale and bias.
func (c *call) batchNormGrad(training bool, perChannel ...int) {
	dims := c.batchNorm(0, training, perChannel...)
	c.bind(1, dims...)
	c.give(1, c.dtype(0), dims[1])
	c.give(2, c.dtype(0), dims[1])
	c.sumOverAll()
}
