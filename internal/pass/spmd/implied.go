package spmd

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/memo"
	"github.com/distattr/distattrd/internal/strategy"
)

// implied is Layouts.Implied for op i, remembered.
func (p *problem) implied(i int32, operand int, l *strategy.Layout) []*strategy.Layout {
	op, r := &p.graph.Ops[i], p.typed.Rules[i]
	p.work.Spend(budget.Propagation, 100+30*op.Operands())
	key := memo.AppendInts(p.key[:0], int64(r.ID), int64(operand), id(l))
	typeIDs := make([]int32, op.Operands())
	for k := range typeIDs {
		typeIDs[k] = -1
		if v := op.Operand(k); v >= 0 {
			typeIDs[k] = p.typed.TypeOf[v]
		}
		key = memo.AppendInts(key, int64(typeIDs[k]))
	}
	p.key = key
	layouts, known := p.implications[string(key)]
	if !known {
		p.work.Hold(budget.Propagation, 100+2*len(key)+8*len(typeIDs))
		layouts = p.layouts.Implied(r, typeIDs, operand, l)
		p.implications[string(key)] = layouts
	}
	return layouts
}
