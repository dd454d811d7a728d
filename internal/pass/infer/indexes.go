package infer

import (
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file uses the indexes that are known when planning. In x[arange(n)] each rank needs just what it holds.

// useKnownIndexes changes a finished call's rule, and notes what it knows of the output.
func (n *inferrer) useKnownIndexes(c *ops.Call) {
	if !n.trustsIndexes || len(c.Outputs) == 0 {
		return
	}
	alignLookups(c)
	if dim := countsAlong(c); dim > 0 && c.Outputs[0] != c.Declared[0] {
		c.Outputs[0].CountsAlong = dim
	}
}

// countsAlong returns 1 + the dim along which an op's first output holds each element's own index, or 0.
func countsAlong(c *ops.Call) int {
	out := c.Outputs[0]
	if out == nil || out.DType != program.Int64 && out.DType != program.Int32 {
		return 0
	}
	if c.Meaning.Does == rule.Enumerates {
		return 1
	}
	if !c.Has(0) || c.Inputs[0].CountsAlong == 0 || !c.ViewOrCast() && c.Meaning.Does != rule.AddsZero {
		return 0
	}
	dim := c.Inputs[0].CountsAlong - 1
	if c.In[0].Dims == nil || c.In[0].Dims[dim].Concat || len(c.In[0].Dims[dim].Factors) != 1 {
		return 0
	}
	return 1 + c.Out[0].DimOf(c.In[0].Dims[dim].Factors)
}

// alignLookups has each dim that an op reads from end to end, in order, cut like the indexes that do so.
func alignLookups(c *ops.Call) {
	for i, lookup := range c.Lookups {
		if lookup.Writes || lookup.Column >= 0 || lookup.Indices < 0 || len(lookup.Dim) != 1 {
			continue
		}
		indices := c.Inputs[lookup.Indices]
		if indices.CountsAlong == 0 || c.In[lookup.Indices].Dims == nil {
			continue
		}
		along := c.In[lookup.Indices].Dims[indices.CountsAlong-1].Factors
		table, dim, _ := c.Find(lookup.Dim)
		if len(along) != 1 || table >= len(c.In) || c.In[table].Has(along[0]) || c.Size(along) != c.Size(lookup.Dim) {
			continue
		}
		c.KeepWhole(lookup.Dim)
		c.NeedImpl(rule.Masked, along)
		c.In[table].Dims[dim].Factors = along
		c.Lookups[i].Dim = along
	}
}

// overwritesIndexes reports whether an op writes, where that can be seen, into indexes that were taken to be known.
func (n *inferrer) overwritesIndexes() bool {
	for v, o := range n.Overwritten {
		if o.Changes() && n.value(v).CountsAlong > 0 {
			return true
		}
	}
	return false
}
