package modules

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/program"
)

// The endings of a pattern that names what passes into or out of a module.
const (
	InputSuffix  = ":input"
	OutputSuffix = ":output"
)

// Inputs returns the activations and inputs that the call reads from before it, in that order.
func (c Call) Inputs(g *flat.Graph) (vars []int32) {
	for _, op := range g.Ops[c.Start:c.End] {
		for _, v := range op.In {
			if v >= 0 && g.Vars[v].Writer < c.Start && passes(g.Vars[v]) {
				vars = append(vars, v)
			}
		}
	}
	return vars
}

// Outputs returns what the call writes that is a result, or that the forward pass reads after it.
func (c Call) Outputs(work *budget.Meter, g *flat.Graph) (vars []int32) {
	readsLater := func(i int32) bool { return i >= c.End && g.Ops[i].Phase == program.Forward }
	for _, op := range g.Ops[c.Start:c.End] {
		for _, v := range op.Out {
			if v < 0 || !passes(g.Vars[v]) {
				continue
			}
			work.Spend(budget.Patterns, 5*len(g.Readers(v)))
			if g.Vars[v].Result || slices.ContainsFunc(g.Readers(v), readsLater) {
				vars = append(vars, v)
			}
		}
	}
	return vars
}

// passes reports whether v is of a kind that passes between modules.
func passes(v flat.Var) bool { return !v.Role.Persistent() && !v.Nested && !v.Opaque }
