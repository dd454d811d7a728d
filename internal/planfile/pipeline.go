package planfile

import (
	"errors"
	"fmt"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/mesh"
)

// maxChunks bounds the chunks of one stage.
const maxChunks = 1024

// A Pipeline has one stage for each place along an axis of the mesh.
type Pipeline struct {
	AxisName     string
	Axis, Stages int
	// Chunks is how many parts of the model each stage has: at least 1. Part k is on stage k mod Stages.
	Chunks      int
	SplitBefore []string
	// GPipe says that all microbatches go forwards before any goes backwards. Otherwise the schedule is 1F1B.
	GPipe bool
	// BalancesFLOPs says that parts which SplitBefore does not name get equal products, and not equal parameters.
	BalancesFLOPs bool
}

func (f *File) readPipeline(work *budget.Meter) error {
	p := f.spec.Pipeline
	if p == nil {
		return nil
	}
	axis, err := f.Mesh.Index(p.Axis)
	if err != nil {
		return f.At("pipeline", Whole, err)
	}
	stages, chunks, schedule := f.Mesh.Axis(axis).Size, 1, strings.ToLower(p.Schedule)
	balance := strings.ToLower(p.Balance)
	if p.Chunks != nil {
		chunks = int(*p.Chunks)
	}
	f.Pipeline = &Pipeline{
		AxisName:      p.Axis,
		Axis:          axis,
		Stages:        stages,
		Chunks:        chunks,
		SplitBefore:   listSplits(work, p.SplitBefore, stages*chunks-1),
		GPipe:         schedule == "gpipe",
		BalancesFLOPs: balance == "flops",
	}
	switch splits := len(f.Pipeline.SplitBefore); {
	case p.Microbatches < 0:
		err = fmt.Errorf("microbatches is %d; it must be at least 1", p.Microbatches)
	case chunks < 1 || chunks > maxChunks:
		err = fmt.Errorf("chunks is %d; it must be from 1 to %d", chunks, maxChunks)
	case schedule != "" && schedule != "1f1b" && schedule != "gpipe":
		err = fmt.Errorf("no schedule %q; use 1f1b, which chunks interleave, or gpipe", p.Schedule)
	case balance != "" && balance != "parameters" && balance != "flops":
		err = fmt.Errorf("no balance %.80q; use parameters or flops", p.Balance)
	case balance != "" && splits > 0:
		err = errors.New("balance chooses the splits, and split_before names them; give only one")
	case splits > 0 && splits != stages*chunks-1:
		err = fmt.Errorf("split_before has %d patterns, but %s need %d", splits, f.Pipeline, stages*chunks-1)
	}
	return f.At("pipeline", Whole, err)
}

// listSplits returns a pattern for each split. If there are too few, and their
// alternatives come to just as many as are needed, each of those is a split.
func listSplits(work *budget.Meter, patterns []string, needed int) []string {
	var listed []string
	for _, pattern := range patterns {
		if len(patterns) >= needed || len(listed) > needed {
			return patterns
		}
		alternatives, err := glob.Expand(work, pattern)
		if err != nil {
			return patterns
		}
		listed = append(listed, alternatives...)
	}
	if len(listed) != needed {
		return patterns
	}
	return listed
}

// String says how many parts the pipeline has, as in "4 stages of 2 chunks".
func (p *Pipeline) String() string {
	if p.Chunks > 1 {
		return fmt.Sprintf("%d stages of %d chunks", p.Stages, p.Chunks)
	}
	return fmt.Sprintf("%d stages", p.Stages)
}

// CheckCuts refuses a sharding that uses the pipeline's axis. The pipeline may be nil.
func (p *Pipeline) CheckCuts(s distattr.Sharding) error {
	if p != nil && digit.AxesOf(s)&(1<<p.Axis) != 0 {
		return fmt.Errorf("axis %q is the pipeline's, so it cannot also cut a tensor", p.AxisName)
	}
	return nil
}

// StageMesh returns the ranks of some of the pipeline's stages.
func (f *File) StageMesh(work *budget.Meter, stages ...int) (mesh.Mesh, error) {
	// Their ids may come to one run for each place on the axes before the pipeline's.
	runs := len(stages)
	for axis := range f.Pipeline.Axis {
		runs *= f.Mesh.Axis(axis).Size
	}
	work.Hold(budget.Ranks, 100*runs)
	return f.Mesh.Sub(f.Pipeline.AxisName, stages...)
}
