package plan

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/sharded"
)

// Reports repeat names and shardings of up to these sizes for less than the graph itself costs.
const (
	usualText  = 256
	usualTerms = 24
)

// chargeForReports pays for what the plan keeps once and its reports repeat:
// a sharding for each variable and operand that has it, and a name for each
// use. A plan that was made within a budget can then be read within one.
func chargeForReports(work *budget.Meter, f *frozen.Plan) {
	excess := func(text string) int { return 4 * max(len(text)-usualText, 0) }
	placeBytes := make([]int, len(f.Places))
	for i, at := range f.Places {
		placeBytes[i] = excess(at.Text) + 100*max(metered.Terms(at.Sharding.Dims...)-usualTerms, 0)
	}
	var shardings, names int
	for v, id := range f.VarPlaces {
		shardings += placeBytes[id]
		names += excess(f.Name(int32(v)))
		if origin := f.Origins[v]; origin >= sharded.ByPattern {
			names += excess(f.Spec.Shard[origin-sharded.ByPattern].Match)
		}
	}
	for _, id := range f.OperandPlaces {
		if id >= 0 {
			shardings += placeBytes[id]
		}
	}
	for _, r := range f.Reshards {
		steps := len(f.Routes[r.Route].Steps)
		names += steps * excess(f.Name(r.Var))
		if r.Op != sharded.OptimizerOp {
			op := f.Flat.Ops[r.Op]
			names += steps * (excess(op.Type) + excess(op.Scope))
		}
	}
	work.Hold(budget.Shardings, shardings)
	work.Hold(budget.Names, names)
}
