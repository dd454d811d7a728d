package infer

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
)

// LastWrites returns, for each variable whose memory is written into once it has a value, the last op that does.
func (r *Result) LastWrites(work *budget.Meter, g *flat.Graph) map[int32]int32 {
	g.Charge(work)
	last := map[int32]int32{}
	for i := range int32(len(g.Ops)) {
		op, aliases := &g.Ops[i], r.InPlace[i].Aliases
		work.Spend(budget.Program, 20+30*len(aliases))
		for _, v := range aliases {
			last[v] = i
		}
		for _, v := range r.Updated[i] {
			last[v] = i
		}
		for _, v := range op.Out {
			if v >= 0 && (g.Vars[v].Writer != i || g.Vars[v].Role.Persistent()) {
				last[v] = i
			}
		}
	}
	return last
}
