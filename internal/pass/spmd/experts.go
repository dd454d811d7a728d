package spmd

import (
	"slices"

	"github.com/distattr/distattrd/internal/pass/experts"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/strategy"
)

// This file gives all ops of a region of routed experts the same cuts.

// A routing is what is known of one region. Its weights are met only after its
// first op, so a forward sweep goes by what the one before it has found of them.
type routing struct {
	*experts.Region
	used, found weights
}

// weights holds the fields of a strategy.Routing that describe those.
type weights struct {
	layout     *strategy.Layout
	expertsDim int
	inside     uint32
}

// routingsOf returns the routing of each op that is in a region.
func routingsOf(regions []*experts.Region) map[int32]*routing {
	byOp := map[int32]*routing{}
	for _, region := range regions {
		r := &routing{Region: region}
		for _, m := range region.Members {
			byOp[m.Op] = r
		}
	}
	return byOp
}

// pinsOf returns the pins of op i, which runs on mesh m and has some operands, or nil if it is in no region.
func (a *attempt) pinsOf(i, m int32, operands []strategy.Operand) *strategy.Pins {
	r := a.routings[i]
	if r == nil {
		return nil
	}
	a.noteWeights(r, i, operands)
	return a.layouts.Pins(strategy.Routing{
		IDs:        a.layouts.On(a.read(r.IDs, m), m),
		PerToken:   r.PerToken,
		Weights:    r.used.layout,
		ExpertsDim: r.used.expertsDim,
		Inside:     r.used.inside,
		Experts:    r.Experts,
	})
}

// noteWeights notes how op i finds the experts' weights, if it reads some.
func (a *attempt) noteWeights(r *routing, i int32, operands []strategy.Operand) {
	own := a.typed.Rules[i]
	factor := own.Pinned(rule.Experts)
	for k := range own.In {
		dim := own.In[k].DimOf([]int{factor})
		if dim < 0 || slices.Contains(own.Addends, k) {
			continue
		}
		l := operands[k].Have
		if operands[k].Gathered {
			l = a.layouts.Gathered(l, a.fsdp[l.Mesh])
		}
		// The weights decide, and not their biases.
		if r.found.layout == nil && len(l.Dims) > 2 {
			r.found.layout, r.found.expertsDim = l, dim
		}
		r.found.inside |= a.layouts.InsideExperts(l, dim)
	}
}

// learnWeights takes over what the last sweep found of the regions' weights, and reports whether that is news.
func (p *problem) learnWeights() (changed bool) {
	for i, r := range p.routings {
		if i == r.Members[0].Op {
			changed = changed || r.found != r.used
			r.used, r.found = r.found, weights{}
		}
	}
	return changed
}
