package local

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// lookups describes the indexed dims of op i of which the rank holds only a part.
func (b *builder) lookups(i int32) (all []*distattrv1.Lookup) {
	r := b.Typed.Rules[i]
	for _, lookup := range r.Lookups {
		table, dim, found := r.Find(lookup.Dim)
		if !found || lookup.Indices < 0 || len(b.table.Usage(b.Program.OperandPlace(i, table)).Dims[dim]) == 0 {
			continue
		}
		place := b.Program.OperandPlace(i, table)
		held := b.shard(place).Dims[dim]
		b.work.Hold(budget.Answer, 200+128*len(held))
		msg := &distattrv1.Lookup{
			Table:   int32(table),
			Dim:     int32(dim),
			Size:    b.table.Places[place].Shape[dim],
			Held:    convert.Each(held, rangeMessage),
			Indices: int32(lookup.Indices),
			Writes:  lookup.Writes,
		}
		if lookup.Column >= 0 {
			msg.Column = new(int32(lookup.Column))
		}
		for _, d := range r.In[lookup.Indices].Dims {
			msg.OutputDims = append(msg.OutputDims, int32(r.Out[0].DimOf(d.Factors)))
		}
		all = append(all, msg)
	}
	return all
}

// localIndex replaces an attribute that holds an op's one index by its position, and reports whether that is not held.
func (b *builder) localIndex(op *program.Op, lookup rule.Lookup, i int32) (absent bool) {
	index, given := op.Attrs[lookup.IndexAttr].(int64)
	held, found := b.held(i, lookup.Dim)
	if !given || !found || !b.isCut(i) {
		return false
	}
	if index < 0 {
		index += b.Typed.Rules[i].Factors[lookup.Dim[0]].Size
	}
	absent = b.countBetween(held, index, index+1) == 0
	op.Attrs[lookup.IndexAttr] = b.countBetween(held, 0, index)
	if absent {
		op.Attrs[lookup.IndexAttr] = int64(0)
	}
	return absent
}

// localPadding replaces an attribute that holds an index of the whole table by its position, or -1 if it is not held.
func (b *builder) localPadding(op *program.Op, lookup rule.Lookup, i int32) {
	index, given := op.Attrs[lookup.PaddingAttr].(int64)
	held, found := b.held(i, lookup.Dim)
	if !given || !found || index < 0 {
		return
	}
	op.Attrs[lookup.PaddingAttr] = int64(-1)
	if b.countBetween(held, index, index+1) == 1 {
		op.Attrs[lookup.PaddingAttr] = b.countBetween(held, 0, index)
	}
}
