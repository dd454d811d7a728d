package search

import (
	"github.com/distattr/distattrd/internal/inmesh"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file says how far the best plan on a mesh can be from the best that there is.

// smallGap is one that no further solving is spent on.
const smallGap = 0.002

// outsideSpace is the most by which a trial may cost less than its space's bound.
const outsideSpace = 0.005

// prove gives the best trial its bound. A layout's cost is a weighted sum of its three times, and the weights
// are those, of the ones that the search has used, under which it is nearest to the least.
func (m *meshSearch) prove() error {
	t := m.best
	if !t.fits() || !m.isWhole || better(t, m.rival) != t {
		return nil
	}
	file, err := m.fileOf(t.design)
	if err != nil {
		return err
	}
	p, err := m.space.Problem(file)
	if err != nil {
		return err
	}
	for _, weights := range m.weights {
		own, err := m.model.Measure(file, t.statements, weights)
		if err != nil {
			return err
		}
		// A layout counts as fitting if it is no larger than this one by more than what this one leaves free.
		cost, bytes := own.Weighed(weights), own.Peak+t.Summary.MemoryBytes-t.Summary.PeakBytes
		lower := m.bounds[m.keyOf(t.design, weights)]
		if cost > lower*(1+smallGap) {
			if solution := p.Solve(inmesh.Goal{Weights: weights, Bytes: bytes}); solution.Fits {
				lower = max(lower, solution.Bound)
			}
		}
		// Propagation may treat a first or last layer otherwise than the space can, and gain a little by that.
		// A trial that gains more is not of the space, whose bound then says nothing of it.
		if lower <= 0 || lower > cost*(1+outsideSpace) {
			continue
		}
		lower = min(lower, cost)
		if gap := cost/lower - 1; t.bound == nil || gap < t.bound.Gap {
			t.bound = &distattrv1.SearchBound{
				CostSeconds: cost, LowerSeconds: lower, Gap: gap,
				GpuWeight: weights.GPU, LinksWeight: weights.Links, HostWeight: weights.Host,
			}
		}
		if t.bound != nil && t.bound.Gap < smallGap {
			break
		}
	}
	return nil
}
