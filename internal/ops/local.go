package ops

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/rule"
)

// This file has the methods that say what a rank changes in an op to run it on its shards.

// Fixed returns a size that is the same on every rank.
func Fixed(n int64) rule.Count { return rule.Count{To: n} }

// LocalSize returns a rank's size of a dim that some operand has.
func (c *Call) LocalSize(d Dim) rule.Count { return rule.Count{Dim: d, To: c.Size(d)} }

// LocalShape returns a rank's shape of output k, which must have been given.
func (c *Call) LocalShape(k int) []rule.Count {
	return convert.Each(c.Out[k].Dims, func(d rule.Dim) rule.Count { return c.LocalSize(d.Factors) })
}

// LocalSegments returns how much a rank holds of each segment of an axis of input 0.
func (c *Call) LocalSegments(axis int, sizes []int64) []rule.Count {
	var start int64
	return convert.Each(sizes, func(size int64) rule.Count {
		start += size
		return rule.Count{Dim: c.In[0].Dims[axis].Factors, From: start - size, To: start}
	})
}

// LocalBounds returns where a range of input 0 that can be cut starts and ends in a rank's shard.
func (c *Call) LocalBounds(r Range) (start, end rule.Count) {
	d := c.In[0].Dims[r.Axis].Factors
	if r.Step != 1 {
		return Fixed(r.Start), c.LocalSize(d)
	}
	return rule.Count{Dim: d, To: r.Start}, rule.Count{Dim: d, To: r.Start + r.Count}
}

// LocalRanges is LocalBounds for several ranges. One that cannot be cut is whole, and keeps the bounds that the op has.
func (c *Call) LocalRanges(ranges []Range, starts, ends []int64) (localStarts, localEnds []rule.Count) {
	for i, r := range ranges {
		start, end := Fixed(starts[i]), Fixed(ends[i])
		if c.CanCut(r) {
			start, end = c.LocalBounds(r)
		}
		localStarts = append(localStarts, start)
		localEnds = append(localEnds, end)
	}
	return localStarts, localEnds
}

func (c *Call) change(a rule.Argument) {
	c.work.Hold(budget.Program, 64*(1+len(a.Sizes)))
	c.Arguments = append(c.Arguments, a)
}

// SetAttr has a rank put a list of sizes in an attribute.
func (c *Call) SetAttr(name string, sizes ...rule.Count) {
	c.change(rule.Argument{Change: rule.SetAttr, Name: name, Sizes: sizes})
}

// SetScalarAttr has a rank put one size in an attribute.
func (c *Call) SetScalarAttr(name string, size rule.Count) {
	c.change(rule.Argument{Change: rule.SetScalarAttr, Name: name, Sizes: []rule.Count{size}})
}

// SetSumAttr has a rank put the sum of some counts in an attribute.
func (c *Call) SetSumAttr(name string, terms ...rule.Count) {
	c.change(rule.Argument{Change: rule.SetSumAttr, Name: name, Sizes: terms})
}

// LocalStart returns a multiple of the first index that a rank holds of a dim,
// which is then cut into one range for each.
func (c *Call) LocalStart(d Dim, times int64) rule.Count {
	c.eachFactor([]Dim{d}, func(f *rule.Factor) { f.Contiguous = true })
	return rule.Count{Dim: d, Start: true, Times: times}
}

// RemoveAttrs has a rank leave out some attributes.
func (c *Call) RemoveAttrs(names ...string) {
	for _, name := range names {
		if c.Op.Attrs[name] != nil {
			c.change(rule.Argument{Change: rule.RemoveAttr, Name: name})
		}
	}
}

// SetInput has a rank pass a list of sizes as input k, which may be the one after the op's last.
func (c *Call) SetInput(k int, sizes ...rule.Count) {
	c.change(rule.Argument{Change: rule.SetInput, Input: c.inputIndex(k), Sizes: sizes})
}

// SetSlot has a rank pass a list of sizes as the only input in a slot.
func (c *Call) SetSlot(name string, sizes ...rule.Count) {
	c.change(rule.Argument{Change: rule.SetSlot, Name: name, Sizes: sizes})
}

// SetSlotShape is SetSlot for an input of which only the shape is read.
func (c *Call) SetSlotShape(name string, shape ...rule.Count) {
	c.change(rule.Argument{Change: rule.SetSlotShape, Name: name, Sizes: shape})
}

// RemoveSlots has a rank leave some slots empty.
func (c *Call) RemoveSlots(names ...string) {
	for _, name := range names {
		c.change(rule.Argument{Change: rule.RemoveSlot, Name: name})
	}
}

// RunAs has a rank run an op of another type.
func (c *Call) RunAs(opType string) { c.change(rule.Argument{Change: rule.SetType, Name: opType}) }
