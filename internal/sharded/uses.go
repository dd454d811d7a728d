package sharded

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
)

// Uses says how a program's ops and reshards depend on each other. It holds
// indexes into Reshards, so it is worked out when it is needed, and is not kept.
type Uses struct {
	// ByOperand holds, per operand, the reshard that it goes through, or -1.
	ByOperand []int32
	// Sources holds, per reshard, the one whose result it starts from, or -1 if it starts from the tensor.
	Sources []int32
}

// Uses finds the dependencies. An input's reshard that does not start from its
// tensor's place starts from the block's latest copy in that place, if there is one.
func (p *Program) Uses(work *budget.Meter) *Uses {
	work.Spend(budget.Reshards, p.Flat.Operands+100*len(p.Reshards))
	u := &Uses{
		ByOperand: slices.Repeat([]int32{-1}, p.Flat.Operands),
		Sources:   slices.Repeat([]int32{-1}, len(p.Reshards)),
	}
	type copyKey struct{ tensor, place, block int32 }
	copies := map[copyKey]int32{}
	for i, r := range p.Reshards {
		if r.Op == OptimizerOp {
			continue
		}
		op := &p.Flat.Ops[r.Op]
		if r.Output {
			u.ByOperand[op.OutputIndex(int(r.Operand))] = int32(i)
			continue
		}
		u.ByOperand[op.InputIndex(int(r.Operand))] = int32(i)
		path, block := &p.Routes[r.Route], p.Flat.BlockOf(r.Op)
		if source, ok := copies[copyKey{r.Var, path.From, block}]; ok && path.From != p.VarPlaces[r.Var] {
			u.Sources[i] = source
		}
		if path.Moves() {
			copies[copyKey{r.Var, path.To, block}] = int32(i)
		}
	}
	return u
}
