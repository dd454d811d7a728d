package search

import (
	"github.com/distattr/distattrd/internal/inmesh"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file says how far the best plan on a mesh can be from the best that there is.

// smallGap is one that no further solving is spent on.
const smallGap = 0.002

// prove gives the best trial its bound. The cost of a layout is the longest of its three times,
// which is at least their sum under any weights. So each solution's bound holds for it too.
func (m *meshSearch) prove() error {
	t := m.best
	if !t.fits() || !m.isWhole {
		return nil
	}
	file, err := m.fileOf(t.design)
	if err != nil {
		return err
	}
	own, err := m.model.Measure(file, t.statements, forGPU)
	if err != nil {
		return err
	}
	p, err := m.space.Problem(file)
	if err != nil {
		return err
	}
	// A layout counts as fitting if it is no larger than this one by more than what this one leaves free.
	bytes := own.Peak + t.Summary.MemoryBytes - t.Summary.PeakBytes
	var lower float64
	for _, weights := range append([]inmesh.Time{forGPU}, otherWeights(own.Time)...) {
		if own.Longest() > lower*(1+smallGap) {
			lower = max(lower, p.Solve(inmesh.Goal{Weights: weights, Bytes: bytes}).Bound)
		}
	}
	if lower > 0 {
		t.bound = &distattrv1.SearchBound{CostSeconds: own.Longest(), LowerSeconds: lower, Gap: own.Longest()/lower - 1}
	}
	return nil
}
