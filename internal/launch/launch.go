// Package launch writes a transformer's layout as the command-line arguments of training frameworks.
// It gives those of the layout alone, and none for the model, the data or the precision.
//
// The arguments and their conditions come from reading these sources. No framework was run.
//
//   - NVIDIA/Megatron-LM: training/arguments.py at 307dcf37, and a later copy of unknown commit that has
//     Megatron-FSDP; core/transformer/pipeline_parallel_layer_layout.py at 00caa53a.
//   - pytorch/torchtitan: config/job_config.py at 6404b932, and a later copy of unknown commit that has
//     expert_tensor_parallel_degree; distributed/parallel_dims.py at 0119de15; the split into stages in
//     distributed/pipeline_parallel.py at 00ba04c2. The arguments are those of JobConfig, which by that last
//     commit has given way to classes with other names for the batch and for recomputation.
package launch

import (
	"fmt"

	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Layout is a plan in the terms that frameworks use.
type Layout struct {
	// Each degree is at least 1. Data includes Expert: experts are cut over part of the
	// data-parallel ranks. There are Data*Tensor*Context*Stages ranks.
	Data, Tensor, Context, Expert, Stages, Chunks int
	// ExpertTensor is the ways in which each expert's matrices are cut: 1 or Tensor. It counts if Expert is above 1.
	ExpertTensor int
	// Sequence says that there is sequence parallelism along Tensor.
	Sequence bool
	// WholeVocabulary says that the embedding or the head is not cut by Tensor.
	WholeVocabulary bool
	// FSDP is the ranks over which parameters are stored cut, or 1. It may include the Context ranks.
	// The other data-parallel ranks hold replicas.
	FSDP int
	// ZeRO is 0, 1 or 2.
	ZeRO int
	// Microbatch is for each data-parallel rank. A GlobalBatch of 0 is one microbatch on each.
	Microbatch, GlobalBatch, Seq int64
	Layers                       int
	// RecomputedPerPart counts the layers that recompute in full, as LayersPerPart counts all. It may be nil.
	RecomputedPerPart []int
	// RecomputesAttention says that attention's core does, in all layers.
	RecomputesAttention bool
	// LayersPerPart has an entry for each of the Stages*Chunks parts, in the model's order.
	// The embedding is in the first, and the head in the last. It counts if Stages is above 1.
	LayersPerPart []int
	// StagesInner says that the pipeline's axis is minor to the data axis. Otherwise the order is pp, dp, cp, tp.
	StagesInner bool
	Trains      bool
	// Unlike, unless "", says why the degrees do not describe the plan.
	Unlike string
}

// recomputed returns the layers that are.
func (l Layout) recomputed() (total int) {
	for _, count := range l.RecomputedPerPart {
		total += count
	}
	return total
}

// Settings returns Megatron-LM's settings and then torchtitan's. Each argument is a flag with its value, as a
// shell reads them. A framework that cannot express the layout has no arguments, and notes that say why.
func Settings(l Layout) []*distattrv1.FrameworkSettings {
	l.FSDP = max(l.FSDP, 1)
	l.ExpertTensor = max(l.ExpertTensor, 1)
	if l.GlobalBatch == 0 {
		l.GlobalBatch = l.Microbatch * int64(l.Data)
	}
	if l.Stages == 1 {
		l.Chunks = 1
		l.LayersPerPart = []int{l.Layers}
	}
	return []*distattrv1.FrameworkSettings{
		settingsOf("Megatron-LM", l, megatron),
		settingsOf("torchtitan", l, torchtitan),
	}
}

func settingsOf(framework string, l Layout, write func(*command)) *distattrv1.FrameworkSettings {
	c := &command{Layout: l}
	switch {
	case l.Unlike != "":
		c.refuse("%s", l.Unlike)
	case !l.Trains:
		c.refuse("its settings are for training, and this plan has no optimizer")
	case l.Microbatch < 1 || l.GlobalBatch%(l.Microbatch*int64(l.Data)) != 0:
		c.refuse("it needs whole microbatches of one size on every data-parallel rank")
	case len(l.LayersPerPart) != l.Stages*l.Chunks:
		c.refuse("its pipeline is cut only between layers")
	case l.Data*l.Context%l.FSDP != 0:
		c.refuse("it stores parameters cut only over data-parallel and context-parallel ranks")
	default:
		write(c)
	}
	if len(c.refusals) > 0 {
		return &distattrv1.FrameworkSettings{Framework: framework, Notes: c.refusals}
	}
	return &distattrv1.FrameworkSettings{Framework: framework, Arguments: c.arguments, Notes: c.notes}
}

// A command gathers what one framework makes of a layout.
type command struct {
	Layout
	arguments, notes, refusals []string
}

func (c *command) add(format string, args ...any) {
	c.arguments = append(c.arguments, fmt.Sprintf(format, args...))
}

// note says what the framework would do differently.
func (c *command) note(format string, args ...any) {
	c.notes = append(c.notes, fmt.Sprintf(format, args...))
}

// refuse says why the framework cannot run the layout.
func (c *command) refuse(format string, args ...any) {
	c.refusals = append(c.refusals, fmt.Sprintf(format, args...))
}

func (l Layout) microbatches() int64 { return l.GlobalBatch / (l.Microbatch * int64(l.Data)) }
