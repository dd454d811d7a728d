package plan

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
)

// Reports repeat names and shardings of up to these sizes for less than the graph itself costs.
const (
	usualText  = 256
	usualTerms = 24
)

// chargeForReports pays for what the plan keeps once and its reports repeat:
// a sharding for each variable and operand that has it, and a name for each
// use. A plan that was made within a budget can then be read within one.
func (d *draft) chargeForReports() {
	f, g := d.frozen, d.graph.flat
	excess := func(text string) int { return 4 * max(len(text)-usualText, 0) }
	placeBytes := make([]int, len(d.places))
	for i, pl := range d.places {
		placeBytes[i] = excess(f.Places[i].Sharding) + 100*max(metered.Terms(pl.sharding.Dims...)-usualTerms, 0)
	}
	var shardings, names int
	for v, place := range f.VarPlaces {
		shardings += placeBytes[place]
		names += excess(d.name(int32(v)))
		if origin := f.VarOrigins[v]; origin >= byPattern {
			names += excess(f.Spec.Shard[origin-byPattern].Match)
		}
	}
	for _, place := range f.OperandPlaces {
		if place >= 0 {
			shardings += placeBytes[place]
		}
	}
	for _, r := range f.Reshards {
		steps := len(d.steps(r.Route))
		names += steps * excess(d.name(r.Var))
		if r.Op >= 0 {
			names += steps * (excess(g.Ops[r.Op].Type) + excess(g.Ops[r.Op].Scope))
		}
	}
	d.work.Hold(budget.Shardings, shardings)
	d.work.Hold(budget.Names, names)
}
