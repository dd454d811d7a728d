package bind

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/flat"
)

// checkConfigDims refuses the sizes at which a graph that was built from a config cannot run.
func (r *Result) checkConfigDims() error {
	built := r.graph.Program.Build
	// A completed program has its sizes.
	isOpen := func(v flat.Var) bool { return slices.Contains(v.Shape, -1) }
	if built == nil || !slices.ContainsFunc(r.graph.Vars, isOpen) {
		return nil
	}
	batch, hasBatch := r.Dims["batch"]
	seq, hasSeq := r.Dims["seq"]
	switch {
	case !hasBatch && !hasSeq:
		return errors.New("a config does not say how many sequences there are, or how long; " +
			"add to the plan file a line such as dims: {batch: 8, seq: 1024}")
	case !hasBatch:
		return fmt.Errorf("plan file: dims has no batch, the number of sequences; write dims: {batch: 8, seq: %d}", seq)
	case !hasSeq:
		return fmt.Errorf("plan file: dims has no seq, a sequence's length; write dims: {batch: %d, seq: 1024}", batch)
	case batch < 1 || seq < 1:
		return fmt.Errorf("plan file: dims: batch is %d and seq is %d; each must be at least 1", batch, seq)
	case built.Positions > 0 && seq > built.Positions:
		return fmt.Errorf("plan file: dims: seq is %d, but the model has learned only %d positions; "+
			"use seq: %[2]d, or raise n_positions in the config", seq, built.Positions)
	}
	return nil
}
