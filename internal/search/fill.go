package search

import "slices"

// This file gives the best plans for throughput the largest batch that fits. Until then batches have only been doubled.

const (
	// maxFilled is the meshes whose batch is grown, and maxFills the plans for each.
	maxFilled, maxFills = 8, 4
	// A batch grows until a plan's memory is so full.
	fullEnough = 0.99
)

func (s *searcher) fillMemory() error {
	var best []*trial
	for _, t := range s.ranked() {
		isAlike := func(other *trial) bool { return other.mesh.Equal(t.mesh) && other.roles == t.roles }
		if t.fits() && len(best) < maxFilled && !slices.ContainsFunc(best, isAlike) {
			best = append(best, t)
		}
	}
	_, err := wave(best, s.fill)
	return err
}

// fill takes all but the weights to grow in proportion to the batch.
func (s *searcher) fill(t *trial) (_ *trial, err error) {
	d, unit, fitting := t.design, int64(t.roles.data*t.roles.context), t.batch
	if d.batch%unit != 0 {
		unit = int64(t.roles.data)
	}
	for range maxFills {
		var fixed, peak int64
		for _, stage := range t.Summary.Stages {
			if stage.PeakBytes > peak {
				fixed = stage.ParameterBytes + stage.ConstantBytes + stage.GradientBytes + stage.OptimizerBytes
				peak = stage.PeakBytes
			}
		}
		memory := t.Summary.MemoryBytes
		if t.fits() && float64(peak) > fullEnough*float64(memory) {
			break
		}
		times := float64(memory-fixed) / float64(max(peak-fixed, 1))
		d.batch = int64(min(times*float64(t.batch/unit), maxLocalBatch)) * unit
		if d.batch <= fitting {
			break
		}
		t, err = s.try(d)
		if err != nil || t.Summary == nil {
			return nil, err
		}
		if t.fits() {
			fitting = d.batch
		}
	}
	return t, nil
}
