package inmesh

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/pass/experts"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/strategy"
)

// This file lists and prices the ways to cut routed experts, on which all ops of a region have to agree.

// A routing is a cut of a region's tokens and experts.
type routing struct {
	// pins is nil for the routing at the start, which only has the ways that start with it.
	pins *strategy.Pins
	// over holds the atoms that cut the experts.
	over atoms
}

func (r *routing) pin(way *strategy.Way) *strategy.Way {
	if r.pins == nil {
		return nil
	}
	return way.Pinned(r.pins)
}

// expertsOperand returns the operand of a region's lead that has the experts' weights, and its dim for those.
func expertsOperand(region *experts.Region) (operand, dim int) {
	r := region.Lead().Rule
	for operand = range len(r.In) + len(r.Out) {
		dim = r.PinnedDim(operand, rule.Experts)
		if dim >= 0 && !r.Operand(operand).Tally {
			break
		}
	}
	return operand, dim
}

// listRoutings returns the one at the start, and then those that propagation would make of some
// layout of the tokens' experts, and some cut of the weights.
func (s *Space) listRoutings(region *experts.Region) []*routing {
	operand, dim := expertsOperand(region)
	atStart := s.startWays[region.Lead().Op].Operands[operand]
	over := func(cut digit.Dim) atoms { return s.atomsOf(s.grid.Spans(cut)...) }
	routings := []*routing{{over: over(atStart.Dims[dim])}}
	if s.free == 0 {
		return routings
	}
	weights := []*strategy.Layout{s.layouts.Gathered(atStart, s.free)}
	for axis := range s.ofAxis {
		for _, l := range weights {
			whole := s.grid.Span(distattr.Part{Axis: axis})
			if finer := s.layouts.Nested(l, dim, whole); s.free&(1<<axis) != 0 && finer != nil {
				weights = append(weights, finer)
			}
		}
	}
	for _, ids := range s.layoutsOfIDs(region) {
		for _, l := range weights {
			pins := s.layouts.Pins(strategy.Routing{
				IDs: ids, PerToken: region.PerToken, Weights: l, ExpertsDim: dim, Experts: region.Experts,
			})
			isSame := func(r *routing) bool {
				return r.pins != nil && over(r.pins.Cut(rule.Experts)) == over(pins.Cut(rule.Experts)) &&
					s.grid.Equal(r.pins.Cut(rule.Rows), pins.Cut(rule.Rows), region.Rows)
			}
			if !slices.ContainsFunc(routings, isSame) {
				routings = append(routings, &routing{pins, over(pins.Cut(rule.Experts))})
			}
		}
	}
	return routings
}

// layoutsOfIDs lists those in which their writer can give the tokens' experts.
func (s *Space) layoutsOfIDs(region *experts.Region) []*strategy.Layout {
	layouts := []*strategy.Layout{s.layouts.Gathered(s.start.vars[region.IDs], s.free)}
	i := s.Graph.Vars[region.IDs].Writer
	if i < 0 {
		return layouts
	}
	op := &s.Graph.Ops[i]
	operand := len(op.In) + slices.Index(op.Out, region.IDs)
	for _, way := range s.combined(s.siteOf[i], s.startWays[i].Without(s.free), slices.All) {
		if l := way.Operands[operand]; l != nil && len(l.Partial) == 0 && !slices.Contains(layouts, l) {
			layouts = append(layouts, l)
		}
	}
	return layouts
}

// exchangedOperands lists those of op i that go to the experts before it, or home after it.
func (m *Model) exchangedOperands(i int32) (operands []int) {
	op, r := &m.Graph.Ops[i], m.Typed.Rules[i]
	isAway := func(j int32) bool { return m.away[j] }
	for k := 0; k < op.Operands() && m.away[i]; k++ {
		v := op.Operand(k)
		if v < 0 || r.PinnedDim(k, rule.Rows) < 0 {
			continue
		}
		readers := m.Graph.Readers(v)
		crosses := m.Graph.Vars[v].Result || slices.ContainsFunc(readers, func(j int32) bool { return !m.away[j] })
		if k < len(op.In) {
			crosses = !m.away[m.Graph.Vars[v].Writer] && readers[slices.IndexFunc(readers, isAway)] == i
		}
		if crosses {
			operands = append(operands, k)
		}
	}
	return operands
}

// exchange returns the all-to-all of so many bytes of a rank's rows.
func (m *Model) exchange(r *routing, bytes float64) *move {
	return m.collective(cost.AllToAll, r.over, m.File.Imbalance*bytes*(1-1/m.size(r.over)))
}

// ExpertWeights returns the parameters of routed experts, each with its dim for those.
func ExpertWeights(in *Input) map[int32]int {
	g, dims := in.Graph, map[int32]int{}
	for _, region := range in.Regions {
		for _, member := range region.Members {
			for k, v := range g.Ops[member.Op].In {
				if v < 0 || member.Rule.PinnedDim(k, rule.Experts) < 0 || member.Rule.In[k].Tally {
					continue
				}
				v = in.origin(v)
				dim := slices.Index(in.Typed.Type(v).Shape, region.Experts)
				if dim >= 0 && g.Vars[v].Role.Persistent() {
					dims[v] = dim
				}
			}
		}
	}
	return dims
}
