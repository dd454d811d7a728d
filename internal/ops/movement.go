package ops

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// Builders for ops that only move elements. Their data is their first input.

// moved finishes one.
func (c *call) moved(view rule.View, dims []dim) {
	c.give(0, c.dtype(0), dims...)
	c.linear(0)
	c.View = view
}

// keepElements says that the first output has the first input's elements in their order.
func (c *call) keepElements() {
	if c.out[0] != nil {
		c.out[0].nums = c.in[0].nums
	}
}

func (c *call) identity() {
	c.moved(rule.Same, c.fresh(0))
	if c.keepElements(); c.out[0] != nil {
		c.out[0].pieces = c.in[0].pieces
	}
}

// resolve fills in the -1 of a reshape's target.
func (c *call) resolve(target []int64) []int64 {
	from, shape := c.shape(0), slices.Clone(target)
	free := slices.Index(shape, -1)
	if free >= 0 {
		shape[free] = 1
	}
	n, err := distattr.Elements(shape)
	if free >= 0 && n > 0 {
		shape[free] = product(from) / n
		n *= shape[free]
	}
	if err != nil || n != product(from) {
		c.fail("it cannot reshape %v to %v", from, target)
	}
	return shape
}

// reshape matches the two shapes' factors, major first.
func (c *call) reshape(target []int64) {
	from, to := c.shape(0), c.resolve(target)
	if product(from) == 0 {
		c.moved(rule.Reshaped, c.wholes(to))
		return
	}
	in, out := make([]dim, len(from)), make([]dim, len(to))
	left, right := slices.Clone(from), slices.Clone(to)
	for i, j := 0, 0; i < len(left) && j < len(right); {
		switch g := digit.GCD(left[i], right[j]); {
		case from[i] == 1 && to[j] == 1:
			// A cut of one element leaves the other ranks nothing, on both sides alike.
			in[i] = c.factor(1)
			out[j], c.Factors[in[i][0]].Whole, i, j = in[i], false, i+1, j+1
		case left[i] == 1:
			i++
		case right[j] == 1:
			j++
		case g > 1:
			f := c.factor(g)
			in[i], out[j], left[i], right[j] = append(in[i], f...), append(out[j], f...), left[i]/g, right[j]/g
		default:
			// Nothing lines up until both sides have covered the same elements.
			for a, b := int64(1), int64(1); a != b || a == 1; {
				if a <= b {
					in[i], a, i = append(in[i], c.whole(left[i])...), a*left[i], i+1
				} else {
					out[j], b, j = append(out[j], c.whole(right[j])...), b*right[j], j+1
				}
			}
		}
	}
	// Splitting the last dim is how a model makes its heads.
	if n, m := len(in)-1, len(out)-1; n >= 0 && m > 0 && len(in[n]) > 1 && len(out[m]) == 1 && slices.Contains(in[n], out[m][0]) {
		c.Factors[out[m][0]].Unit = "head"
	}
	c.bind(0, in...)
	view, one := rule.Reshaped, func(size int64) bool { return size == 1 }
	if slices.Equal(slices.DeleteFunc(from, one), slices.DeleteFunc(to, one)) {
		view = rule.Same
	}
	c.moved(view, out)
	c.keepElements()
}

// squeeze drops the given dims, which must have size 1, or for nil all that do.
func (c *call) squeeze(axes []int) {
	for _, a := range axes {
		if c.shape(0)[a] != 1 {
			c.fail("it cannot squeeze dim %d of shape %v", a, c.shape(0))
		}
	}
	if axes == nil {
		axes = span(0, c.rank(0))
	}
	c.squeezeAmong(axes)
}

// squeezeAmong drops those of the given dims that have size 1.
func (c *call) squeezeAmong(axes []int) {
	dims := c.fresh(0)
	// Cut down to one element, the others would go too.
	c.keepWhole(pick(dims, axes)...)
	c.moved(rule.Same, drop(dims, slices.DeleteFunc(axes, func(a int) bool { return c.size(dims[a]) != 1 }), false))
	c.keepElements()
}

// unsqueeze inserts dims of size 1 at the given places of the result.
func (c *call) unsqueeze(places []int64) {
	dims := c.fresh(0)
	for _, a := range slices.Sorted(slices.Values(c.axes(places, len(dims)+len(places)))) {
		dims = slices.Insert(dims, a, nil)
	}
	c.moved(rule.Same, dims)
	c.keepElements()
}

func (c *call) transpose(order []int) {
	if !slices.Equal(slices.Sorted(slices.Values(order)), span(0, c.rank(0))) {
		c.fail("%v is no order of %d dims", order, c.rank(0))
	}
	view := rule.Strided
	if slices.IsSorted(order) {
		view = rule.Same
	}
	c.moved(view, pick(c.fresh(0), order))
	c.fold(0, []int{0}, func(index []int64) num {
		from := make([]int64, len(index))
		for i, a := range order {
			from[a] = index[i]
		}
		return c.in[0].at(from)
	})
}

// expand broadcasts the first input with a shape.
func (c *call) expand(shape []int64) {
	dims := c.factors(c.common(c.shape(0), shape))
	c.bindBroadcast(0, dims...)
	view := rule.Strided
	if product(c.shapeOf(dims)) == product(c.shape(0)) {
		view = rule.Same
	}
	c.moved(view, dims)
	c.fold(0, []int{0}, c.in[0].at)
}

// A cut takes count elements of an axis from start on, step apart.
type cut struct {
	axis               int
	start, count, step int64
}

// clamp returns the cut for Python's start:stop:step.
func (c *call) clamp(axis int, start, stop, step int64) cut {
	n := c.shape(0)[axis]
	if step == 0 {
		c.fail("a slice's step is 0")
	}
	step = min(max(step, -n-1), n+1)
	low, high := int64(0), n
	if step < 0 {
		low, high = -1, n-1
	}
	bound := func(i int64) int64 {
		if i < 0 {
			i += n
		}
		return min(max(i, low), high)
	}
	start, stop = bound(start), bound(stop)
	if step < 0 {
		return cut{axis, start, max((start-stop-step-1)/-step, 0), step}
	}
	return cut{axis, start, max((stop-start+step-1)/step, 0), step}
}

// slice describes taking the cuts, and then dropping some dims of size 1. Its bounds are made local.
func (c *call) slice(cuts []cut, dropped ...int) {
	dims := c.fresh(0)
	for _, s := range cuts {
		switch n := c.size(dims[s.axis]); {
		case s.step != 1:
			c.keepWhole(dims[s.axis])
			dims[s.axis] = c.whole(s.count)
		case s.count != n:
			all, parts := c.stretches([]int64{s.start, s.count, n - s.start - s.count})
			c.In[0].Dims[s.axis], dims[s.axis] = all, parts[1]
		}
	}
	c.moved(rule.Strided, drop(dims, dropped, false))
	c.fold(0, []int{0}, func(index []int64) num {
		from := slices.Clone(index)
		for _, a := range slices.Sorted(slices.Values(dropped)) {
			from = slices.Insert(from, a, 0)
		}
		for _, s := range cuts {
			from[s.axis] = s.start + from[s.axis]*s.step
		}
		return c.in[0].at(from)
	})
}

// divide binds the first input with one axis in stretches, and returns its dims and those.
func (c *call) divide(axis int, sizes []int64) (dims, parts []dim) {
	dims = c.fresh(0)
	all, parts := c.stretches(sizes)
	var total int64
	for _, size := range sizes {
		total = min(total+size, 1<<60)
	}
	if total != c.size(dims[axis]) {
		c.fail("the sizes %v do not add up to dim %d of shape %v", sizes, axis, c.shape(0))
	}
	c.In[0].Dims[axis] = all
	return dims, parts
}

// chunks returns the sizes that divide n into pieces of the given size, the last perhaps shorter.
func (c *call) chunks(n, size int64) []int64 {
	if size <= 0 || n/size > 1<<16 {
		c.unknown("it splits into too many pieces")
	}
	var sizes []int64
	for ; n > 0; n -= size {
		sizes = append(sizes, min(n, size))
	}
	return sizes
}

// split gives each output one stretch of an axis. Its sizes are made local.
func (c *call) split(axis int, sizes []int64) {
	if len(sizes) != len(c.out) {
		c.fail("it has %d outputs for %d sizes", len(c.out), len(sizes))
	}
	dims, parts := c.divide(axis, sizes)
	var start int64
	for k, part := range parts {
		c.give(k, c.dtype(0), with(dims, axis, part)...)
		c.fold(k, []int{0}, func(index []int64) num {
			from := slices.Clone(index)
			from[axis] += start
			return c.in[0].at(from)
		})
		start += sizes[k]
	}
	c.View = rule.Strided
}

// concat lays the inputs end to end along an axis.
func (c *call) concat(axis int, inputs ...int) {
	var sizes []int64
	var total int64
	for _, k := range inputs {
		sizes = append(sizes, c.shape(k)[axis])
		total = min(total+sizes[len(sizes)-1], 1<<60)
	}
	dims := c.factors(c.shape(inputs[0]))
	all, parts := c.stretches(sizes)
	for i, k := range inputs {
		c.bind(k, with(dims, axis, parts[i])...)
	}
	c.give(0, c.dtype(inputs[0]), with(dims, axis, c.whole(total))...)
	c.Out[0].Dims[axis] = all
	c.linear(inputs...)
	c.fold(0, inputs, func(index []int64) num {
		from, i := slices.Clone(index), 0
		for ; from[axis] >= sizes[i]; i++ {
			from[axis] -= sizes[i]
		}
		return c.in[inputs[i]].at(from)
	})
}

// tile repeats the first input along each dim.
func (c *call) tile(repeats []int64) {
	dims := c.fresh(0)
	for i := range dims {
		dims[i] = slices.Concat(c.whole(repeats[i]), dims[i])
	}
	c.moved(rule.Copies, dims)
}

// resize describes an op that gives the first input another shape, and leaves
// the dims that are not touched as they are. It returns the result's dims.
func (c *call) resize(shape []int64, touched func(axis int) bool) []dim {
	dims := c.fresh(0)
	for i, size := range shape {
		if touched(i) || size != c.size(dims[i]) {
			c.keepWhole(dims[i])
			dims[i] = c.whole(size)
		}
	}
	c.give(0, c.dtype(0), dims...)
	return dims
}

// constant gives an output that is whole, with the elements if they are known.
func (c *call) constant(dtype program.DType, shape []int64, nums []num) {
	if c.give(0, dtype, c.wholes(shape)...); c.out[0] != nil && small(shape) {
		c.out[0].nums = nums
	}
}

// measure gives sizes that come from the first input's whole shape, however it lies.
func (c *call) measure(dtype program.DType, shape []int64, sizes ...int64) {
	nums := make([]num, len(sizes))
	for i, size := range sizes {
		nums[i] = integer(size)
	}
	c.constant(dtype, shape, nums)
	c.In[0].Use, c.Impl = rule.Any, rule.GlobalShape
}

// stack joins all the inputs along a new dim.
func (c *call) stack(at int64) {
	dims := c.fresh(0)
	for _, k := range c.present() {
		c.bind(k, dims...)
	}
	axis := c.axis(at, len(dims)+1)
	c.give(0, c.dtype(0), slices.Insert(dims, axis, c.whole(int64(len(c.present()))))...)
	c.linear(c.present()...)
	c.fold(0, c.present(), func(index []int64) num {
		return c.in[c.present()[index[axis]]].at(slices.Delete(slices.Clone(index), axis, axis+1))
	})
}

// unstack gives each output one index of an axis.
func (c *call) unstack(axis int) {
	dims := drop(c.fresh(0), []int{axis}, false)
	for k := range c.out {
		c.give(k, c.dtype(0), dims...)
	}
	c.View = rule.Strided
}
