package plan

import (
	"slices"

	"github.com/distattr/distattrd/internal/pass/annotate"
	"github.com/distattr/distattrd/internal/pass/experts"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
)

// This file chooses which of a graph's routed experts run on each rank's own tokens.

// routing returns the analysis in which the regions that pass a test have their own rules.
func (a *analysis) routing(test func(*experts.Region) bool) *analysis {
	chosen := *a
	chosen.routed, chosen.typed = a.routed.Select(a.typed, test)
	return &chosen
}

// isFree reports whether nothing is stated that would keep a region's ops from cutting its rows alike.
func isFree(region *experts.Region, stated *annotate.Result) bool {
	statesOp := func(m experts.Member) bool { return stated.Ops[m.Op].HasEntries() }
	statesTensor := func(v int32) bool { return stated.Tensors[v] != nil }
	return !slices.ContainsFunc(region.Members, statesOp) && !slices.ContainsFunc(region.Tallies, statesTensor)
}

// isStatedRouted reports whether a region's attributes are those of a plan in which it was routed.
func isStatedRouted(region *experts.Region, stated *annotate.Result) bool {
	op := stated.Ops[region.Lead().Op]
	return op != nil && op.Impl == rule.Routed
}

// wasRouted reports whether a stored plan cut a region's rows by its rules. One from before there were any did not.
func wasRouted(region *experts.Region, g *sharded.Graph) bool {
	return g.ImplTypes[g.OpImpls[region.Lead().Op]] == rule.Routed
}
