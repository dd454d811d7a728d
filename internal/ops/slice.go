package ops

import (
	"slices"

	"github.com/distattr/distattrd/internal/rule"
)

// This file has the shared builders of ops that take tensors apart or join them.

// A Range is Count elements of an axis, from Start on and Step apart.
type Range struct {
	Axis               int
	Start, Count, Step int64
}

// SliceRange returns the range of an axis of input 0 that Python writes as start:stop:step.
func (c *Call) SliceRange(axis int, start, stop, step int64) Range {
	n := c.Shape(0)[axis]
	if step == 0 {
		c.Fail("a slice's step is 0")
	}
	step = min(max(step, -n-1), n+1)
	low, high := int64(0), n
	if step < 0 {
		low, high = -1, n-1
	}
	clamp := func(i int64) int64 {
		if i < 0 {
			i += n
		}
		return min(max(i, low), high)
	}
	start, stop = clamp(start), clamp(stop)
	if step < 0 {
		return Range{axis, start, max((start-stop-step-1)/-step, 0), step}
	}
	return Range{axis, start, max((stop-start+step-1)/step, 0), step}
}

// CanCut reports whether a range of input 0 has no gaps, or has one element of each Step of the whole dim.
func (c *Call) CanCut(r Range) bool {
	return r.Step == 1 || r.Step > 1 && r.Start < r.Step && r.Count*r.Step == c.Shape(0)[r.Axis]
}

// BindSteps binds a dim of input 0, which has its dims, as the steps of a range. It returns the range's dim.
func (c *Call) BindSteps(r Range) Dim {
	steps := c.NewDim(r.Count)
	c.KeepWhole(c.In[0].Dims[r.Axis].Factors)
	c.In[0].Dims[r.Axis].Factors = slices.Concat(steps, c.WholeDim(r.Step))
	return steps
}

// UseOnly says that of the three segments of an axis of input 0, only the second is in another operand.
func (c *Call) UseOnly(axis int, segment Dim) {
	c.In[0].Dims[axis].Window = true
	// A single element may be on one rank, as it is in the whole dim.
	c.Factors[segment[0]].Whole = c.Size(segment) == 0
}

// Slice describes taking the ranges of input 0, and then dropping some dims of size 1.
func (c *Call) Slice(ranges []Range, dropped ...int) {
	dims := c.BindNew(0)
	for _, r := range ranges {
		n := c.Size(dims[r.Axis])
		switch {
		case r.Step != 1 && c.CanCut(r):
			dims[r.Axis] = c.BindSteps(r)
		case r.Step != 1:
			c.KeepWhole(dims[r.Axis])
			dims[r.Axis] = c.WholeDim(r.Count)
		case r.Count != n:
			all, parts := c.segments([]int64{r.Start, r.Count, n - r.Start - r.Count})
			c.In[0].Dims[r.Axis] = all
			c.UseOnly(r.Axis, parts[1])
			dims[r.Axis] = parts[1]
		}
	}
	c.GiveMoved(rule.Strided, Drop(dims, dropped...))
	c.Fold(0, []int{0}, func(index []int64) Num {
		from := slices.Clone(index)
		for _, a := range slices.Sorted(slices.Values(dropped)) {
			from = slices.Insert(from, a, 0)
		}
		for _, r := range ranges {
			from[r.Axis] = r.Start + from[r.Axis]*r.Step
		}
		return c.Inputs[0].At(from)
	})
}

// BindSegments binds input 0 with one axis as a concatenation of segments that have
// the given sizes. It returns the input's dims, and a dim for each segment.
func (c *Call) BindSegments(axis int, sizes []int64) (dims, parts []Dim) {
	dims = c.BindNew(0)
	all, parts := c.segments(sizes)
	if sum(sizes) != c.Size(dims[axis]) {
		c.Fail("the sizes %v do not add up to dim %d of shape %v", sizes, axis, c.Shape(0))
	}
	c.In[0].Dims[axis] = all
	return dims, parts
}

// sum adds sizes up, and saturates above any valid size where it would overflow.
func sum(sizes []int64) (total int64) {
	for _, size := range sizes {
		total = min(total+size, 1<<60)
	}
	return total
}

// Split gives each output one segment of an axis.
func (c *Call) Split(axis int, sizes []int64) {
	if len(sizes) != len(c.Outputs) {
		c.Fail("it has %d outputs for %d sizes", len(c.Outputs), len(sizes))
	}
	dims, parts := c.BindSegments(axis, sizes)
	var start int64
	for k, part := range parts {
		c.Give(k, c.DType(0), Replace(dims, axis, part)...)
		c.Fold(k, []int{0}, func(index []int64) Num {
			from := slices.Clone(index)
			from[axis] += start
			return c.Inputs[0].At(from)
		})
		start += sizes[k]
	}
	c.View = rule.Strided
}

// Concat joins the inputs end to end along an axis.
func (c *Call) Concat(axis int, inputs ...int) {
	var sizes []int64
	for _, k := range inputs {
		sizes = append(sizes, c.Shape(k)[axis])
	}
	dims := c.NewDims(c.Shape(inputs[0]))
	all, parts := c.segments(sizes)
	for i, k := range inputs {
		c.Bind(k, Replace(dims, axis, parts[i])...)
	}
	c.Give(0, c.DType(inputs[0]), Replace(dims, axis, c.WholeDim(sum(sizes)))...)
	c.Out[0].Dims[axis] = all
	c.LinearIn(inputs...)
	c.Fold(0, inputs, func(index []int64) Num {
		from := slices.Clone(index)
		i := 0
		for ; from[axis] >= sizes[i]; i++ {
			from[axis] -= sizes[i]
		}
		return c.Inputs[inputs[i]].At(from)
	})
}

// Stack joins all the inputs along a new dim, at the given axis of the result.
func (c *Call) Stack(at int64) {
	dims := c.BindNew(0)
	for _, k := range c.Present() {
		c.Bind(k, dims...)
	}
	axis := c.Axis(at, len(dims)+1)
	c.Give(0, c.DType(0), slices.Insert(dims, axis, c.WholeDim(int64(len(c.Present()))))...)
	c.LinearInAll()
	c.Fold(0, c.Present(), func(index []int64) Num {
		return c.Inputs[c.Present()[index[axis]]].At(slices.Delete(slices.Clone(index), axis, axis+1))
	})
}
