package search

import (
	"cmp"
	"math"

	"github.com/distattr/distattrd/internal/inmesh"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file says how far the best plan on a mesh can be from the best that there is.

const (
	// No further weights are tried for a smallGap, and one that is not a largeGap gets no second attempt.
	smallGap, largeGap = 0.002, 0.008
	// A bound at the floors of rough prices is nearEnough to that at the prices themselves.
	nearEnough = 0.0005
	// outsideSpace is the most by which a trial may cost less than its space's bound.
	outsideSpace = 0.005
)

// prove gives the best trial its bound. If that is far off, the space is made again around the trial, whose
// layouts it may have lacked, and is solved with more effort.
func (m *meshSearch) prove() error {
	t := m.best
	if !t.fits() || !m.isWhole || better(t, m.rival) != t {
		return nil
	}
	_, err := m.bound(t, false)
	// Where the mesh is chosen, a usual layout is kept though another is a little faster.
	if err != nil || t.bound != nil && t.bound.Gap < largeGap || m.mesh.IsZero() {
		return err
	}
	if err := m.free(t.design, m.axes...); err != nil {
		return err
	}
	t.bound = nil
	cheaper, err := m.bound(t, true)
	for _, d := range cheaper {
		if err == nil {
			_, err = m.try(d)
		}
	}
	if err == nil && m.best != t {
		_, err = m.bound(m.best, true)
	}
	return err
}

// bound fills in a trial's. A layout's cost is a weighted sum of its three times, and the weights are those, of the
// ones that the search has used, under which the trial is nearest to the least.
// If thorough, it also returns the designs that it finds to cost less.
func (m *meshSearch) bound(t *trial, thorough bool) (cheaper []design, err error) {
	defer m.work.Scratch()()
	file, err := m.fileOf(t.design)
	if err != nil {
		return nil, err
	}
	p, err := m.space.Problem(file)
	if err != nil {
		return nil, err
	}
	for _, weights := range m.weights {
		own, err := m.model.Measure(file, t.statements, weights)
		if err != nil {
			return nil, err
		}
		key := m.keyOf(t.design, weights)
		cost, lower := own.Weighed(weights), m.bounds[key]
		// A layout counts as fitting if it is no larger than this one by more than what this one leaves free.
		bytes := own.Peak + t.Summary.MemoryBytes - t.Summary.PeakBytes
		goal := inmesh.Goal{Weights: weights, Bytes: bytes, IsThorough: thorough}
		if cost > lower*(1+smallGap) {
			solution := p.Solve(goal)
			if solution.Fits {
				m.cheapest[key] = min(cmp.Or(m.cheapest[key], math.Inf(1)), solution.Weighed(weights))
				lower = min(max(lower, solution.Bound), m.cheapest[key])
			}
			if thorough && solution.Fits && solution.Weighed(weights)*(1+smallGap) < cost {
				d, err := m.following(t.design, p, solution)
				if err != nil {
					return nil, err
				}
				cheaper = append(cheaper, d)
			}
		}
		if t.bound != nil && cost >= lower*(1+t.bound.Gap) {
			continue
		}
		if m.model.IsRough() {
			floor, err := m.space.Floor(file, goal, min(lower/(1+nearEnough), cost/(1+largeGap)))
			if err != nil {
				return nil, err
			}
			lower = min(lower, floor)
		}
		if t.offerBound(cost, lower, weights) {
			break
		}
	}
	return cheaper, nil
}

// offerBound keeps a bound if it is the nearest so far, and reports whether the gap is now small.
func (t *trial) offerBound(cost, lower float64, weights inmesh.Time) bool {
	// Propagation may treat a first or last layer otherwise than the space can, and gain a little by that.
	// A trial that gains more is not of the space, whose bound then says nothing of it.
	if lower <= 0 || lower > cost*(1+outsideSpace) {
		return false
	}
	lower = min(lower, cost)
	if gap := cost/lower - 1; t.bound == nil || gap < t.bound.Gap {
		t.bound = &distattrv1.SearchBound{
			CostSeconds: cost, LowerSeconds: lower, Gap: gap,
			GpuWeight: weights.GPU, LinksWeight: weights.Links, HostWeight: weights.Host,
		}
	}
	return t.bound.Gap < smallGap
}
