package ops

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file has the methods that write a rule: they make factors and put them on operands.

// A Dim is the factors of one dim, major first, as indexes into the rule's. A nil Dim has size 1.
type Dim = []int

// NewDim returns a dim of one new factor, which can be cut.
func (c *Call) NewDim(size int64) Dim {
	if size < 0 || size > distattr.MaxElements {
		c.Fail("its operands and attributes give a dim the size %d", size)
	}
	c.work.Hold(budget.Program, 200)
	c.Factors = append(c.Factors, rule.Factor{Size: size, Group: len(c.Factors), Whole: size <= 1})
	return Dim{len(c.Factors) - 1}
}

// NewDims is NewDim for each size of a shape.
func (c *Call) NewDims(shape []int64) []Dim {
	dims := make([]Dim, len(shape))
	for i, size := range shape {
		dims[i] = c.NewDim(size)
	}
	return dims
}

// WholeDim returns a dim of one new factor, which cannot be cut.
func (c *Call) WholeDim(size int64) Dim {
	d := c.NewDim(size)
	c.KeepWhole(d)
	return d
}

// WholeDims is WholeDim for each size of a shape.
func (c *Call) WholeDims(shape []int64) []Dim {
	dims := c.NewDims(shape)
	c.KeepWhole(dims...)
	return dims
}

// UnitDim is WholeDim for the inside of a unit, such as a "head" or a "block". A stated cut through one is reported.
func (c *Call) UnitDim(name string, size int64) Dim {
	d := c.WholeDim(size)
	c.Factors[d[0]].Unit = name
	return d
}

// segments returns a dim that is a concatenation of new factors, and each of those as a dim.
func (c *Call) segments(sizes []int64) (all rule.Dim, parts []Dim) {
	all.Concat = true
	for _, size := range sizes {
		d := c.NewDim(size)
		all.Factors = append(all.Factors, d[0])
		parts = append(parts, d)
		c.Factors[d[0]].Group = all.Factors[0]
	}
	return all, parts
}

func (c *Call) eachFactor(dims []Dim, change func(*rule.Factor)) {
	for _, d := range dims {
		for _, f := range d {
			change(&c.Factors[f])
		}
	}
}

// KeepWhole forbids cutting the dims.
func (c *Call) KeepWhole(dims ...Dim) { c.eachFactor(dims, func(f *rule.Factor) { f.Whole = true }) }

// KeepNonEmpty forbids a cut of the dims that leaves some rank no elements.
func (c *Call) KeepNonEmpty(dims ...Dim) {
	c.eachFactor(dims, func(f *rule.Factor) { f.NonEmpty = true })
}

// NeedImpl says how the op must be run if any of the dims is cut, such as rule.Masked.
func (c *Call) NeedImpl(impl string, dims ...Dim) {
	c.eachFactor(dims, func(f *rule.Factor) { f.Impl = impl })
}

// SyncStatsOver says that cutting the dims makes the op exchange its statistics, as a synchronised batch norm does.
func (c *Call) SyncStatsOver(stats *rule.Stats, dims ...Dim) {
	c.eachFactor(dims, func(f *rule.Factor) { f.Stats = stats })
	c.NeedImpl(rule.GlobalStats, dims...)
	c.KeepNonEmpty(dims...)
}

// ReduceOver says that cutting the dims leaves the outputs that lack them partial, to be finished by op.
func (c *Call) ReduceOver(op distattr.Reduce, dims ...Dim) {
	c.eachFactor(dims, func(f *rule.Factor) {
		f.Reduces = true
		f.Op = op
		switch op {
		case distattr.Avg:
			f.Even = true // a mean of means needs equal shares
		case distattr.Max, distattr.Min:
			f.NonEmpty = true // an extreme needs an element
		}
	})
}

// WeighShares lets the op's means be cut unevenly. It must have one output, to which it adds nothing.
func (c *Call) WeighShares() {
	for f := range c.Factors {
		if factor := &c.Factors[f]; factor.Reduces && factor.Op == distattr.Avg {
			factor.Even, factor.NonEmpty, factor.Weighed = false, true, true
		}
	}
}

// SumOverAll says that each output is summed over all the factors that it lacks, as a gradient is.
func (c *Call) SumOverAll() {
	for f := range c.Factors {
		c.Factors[f].Reduces = true
	}
}

// Size returns the product of a dim's factors.
func (c *Call) Size(d Dim) int64 {
	n := int64(1)
	for _, f := range d {
		if size := c.Factors[f].Size; size > 0 && n > distattr.MaxElements/size {
			c.Fail("a dim overflows the limit of 2^55 elements")
		}
		n *= c.Factors[f].Size
	}
	return n
}

// ShapeOf returns the Size of each dim.
func (c *Call) ShapeOf(dims []Dim) []int64 {
	shape := make([]int64, len(dims))
	for i, d := range dims {
		shape[i] = c.Size(d)
	}
	return shape
}

func ruleDims(dims []Dim) []rule.Dim {
	out := make([]rule.Dim, len(dims))
	for i, d := range dims {
		out[i].Factors = d
	}
	return out
}

// Bind gives input k its dims. It fails unless their sizes are the input's shape.
func (c *Call) Bind(k int, dims ...Dim) {
	shape := c.Shape(k)
	if !slices.EqualFunc(dims, shape, func(d Dim, size int64) bool { return c.Size(d) == size }) {
		c.Fail("input %q has shape %v, but its other operands call for %v",
			c.Op.InputNames()[c.inputIndex(k)], shape, c.ShapeOf(dims))
	}
	c.work.Hold(budget.Program, 32*len(dims))
	c.In[k].Dims = ruleDims(dims)
}

// BindBroadcast is Bind for an input that may be omitted, lack leading dims, and have 1 for any size.
func (c *Call) BindBroadcast(k int, dims ...Dim) {
	if !c.Has(k) {
		return
	}
	shape := c.Shape(k)
	dims = slices.Clone(dims[max(len(dims)-len(shape), 0):])
	for i := range dims {
		if shape[i] == 1 {
			dims[i] = nil
		}
	}
	c.Bind(k, dims...)
}

// BindNew binds input k to new dims, and returns them.
func (c *Call) BindNew(k int) []Dim {
	dims := c.NewDims(c.Shape(k))
	c.Bind(k, dims...)
	return dims
}

// Give sets output k's dtype and dims, and so its shape, unless it is omitted.
func (c *Call) Give(k int, dtype program.DType, dims ...Dim) {
	if k < 0 || k >= len(c.Outputs) || c.Declared[k] == nil {
		return
	}
	c.work.Hold(budget.Program, 40*len(dims))
	c.Out[k].Dims = ruleDims(dims)
	c.Outputs[k] = &Value{Type: flat.Type{DType: dtype, Shape: c.ShapeOf(dims)}}
}

// GivePassive is Give for an output that does not depend on the factors that it lacks, such as a workspace.
func (c *Call) GivePassive(k int, dtype program.DType, dims ...Dim) {
	c.Give(k, dtype, dims...)
	if k >= 0 && k < len(c.Outputs) {
		c.Out[k].Passive = true
	}
}

// GiveLike gives output k the dtype and dims of an input, as its gradient has them, unless either is omitted.
func (c *Call) GiveLike(k, input int) {
	if !c.Has(input) {
		return
	}
	dims := make([]Dim, len(c.In[input].Dims))
	for i, d := range c.In[input].Dims {
		dims[i] = d.Factors
	}
	c.Give(k, c.DType(input), dims...)
}

// LinearIn says that the op is linear in the given inputs together, so that partial sums can pass through them.
func (c *Call) LinearIn(inputs ...int) {
	c.work.Hold(budget.Program, 32+8*len(inputs))
	c.Linear = append(c.Linear, slices.DeleteFunc(slices.Clone(inputs), func(k int) bool { return !c.Has(k) }))
}

// LinearInAll says that the op is linear in all its inputs together, as a sum is.
func (c *Call) LinearInAll() { c.LinearIn(c.Present()...) }

// LinearInEach says that the op is linear in each input alone, as a product is.
func (c *Call) LinearInEach() {
	for _, k := range c.Present() {
		c.LinearIn(k)
	}
}

// LinearInDividend says that the op is linear in input 0, unless it divides integers, which rounds.
func (c *Call) LinearInDividend() {
	if c.DType(0).IsFloat() {
		c.LinearIn(0)
	}
}

// IgnoreInputs says that the op reads at most its inputs' types, so that they may have any sharding.
func (c *Call) IgnoreInputs() {
	for k := range c.In {
		c.In[k].Use = rule.Any
	}
}
