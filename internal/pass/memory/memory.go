// Package memory lays out each rank's two regions. The variable region has a
// slot for each persistent tensor. The graph region has the activations and the
// buffers of communication, which share memory where their lifetimes allow.
package memory

import (
	"errors"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/annotate"
	"github.com/distattr/distattrd/internal/pass/bucket"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/pass/pipeline"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/schedule"
	"github.com/distattr/distattrd/internal/sharded"
)

// Alignment is that of every slot and buffer.
const Alignment = 512

var errOverflow = errors.New("the tensors of one rank overflow the limit of 2^60 bytes")

// An Input is a finished program, with what earlier passes know of it.
type Input struct {
	Program lowered.Program
	Buckets []*bucket.Bucket
	Stated  *annotate.Result
	// Typed is nil for a plan that is as stated, whose activations are not counted.
	Typed *infer.Result
	// Unstored marks the variables that a fused kernel never writes out.
	Unstored map[int32]bool
	// Stages is nil without a pipeline.
	Stages *pipeline.Stages
	File   *planfile.File
}

// A Result is the memory of all ranks.
type Result struct {
	// Groups has an entry for each set of ranks that belong to the same meshes,
	// and so have the same layout. Under a pipeline they are its stages.
	Groups []Group
	// Unsized counts the tensors whose bytes are not known, of which FirstUnsized is the first.
	Unsized      int
	FirstUnsized int32
}

// Regions returns each group's.
func (r *Result) Regions() []Regions {
	regions := make([]Regions, len(r.Groups))
	for i := range r.Groups {
		regions[i] = r.Groups[i].Regions
	}
	return regions
}

// Regions is the layout of a rank's memory.
type Regions struct {
	// Meshes lists those that the rank belongs to.
	Meshes []int32
	// Vars and Offsets are the slots of the variable region.
	Vars    []int32
	Offsets []int64
	// Buffers is the graph region.
	Buffers []Buffer
}

// A Group is some ranks with their regions, and the figures of those.
type Group struct {
	Regions
	// Ranks is their ids as text, and Size their number.
	Ranks string
	Size  int
	// Held is what the heaviest rank holds in the variable region, without padding.
	Held                Held
	VariableRegionBytes int64
	// The graph region's figures count every microbatch in flight. No packing could be smaller than GraphLowerBound.
	GraphRegionBytes, GraphLowerBound int64
	MicrobatchesInFlight              int
	// Peak is the zero Peak if there are no Buffers.
	Peak Peak
}

// Held is a rank's bytes by role. Constant includes the model's buffers.
type Held struct{ Parameter, Constant, State, Gradient, Optimizer int64 }

// A Peak describes the tick in which most of the graph region is alive.
type Peak struct {
	Op int32 // sharded.OptimizerOp after the last
	// Backward says that the tick is in the op's derived backward pass.
	Backward bool
	// CommunicationBytes counts every buffer that is neither an activation nor its gradient.
	ActivationBytes, CommunicationBytes int64
	Largest                             []Buffer
}

// Run lays out the memory.
func Run(work *budget.Meter, in Input) (*Result, error) {
	l := &planner{Input: in, work: work, graph: in.Program.Flat}
	l.graph.Charge(work)
	persistent := slices.DeleteFunc(in.Program.Persistent(), func(v int32) bool {
		l.noteIfUnsized(v, in.Program.PlaceOf(v))
		return in.Program.PlaceOf(v).Layout == nil
	})
	lifetimes := l.lifetimes()
	for i, ranks := range l.rankSets() {
		work.Spend(budget.Program, (10+len(ranks.meshes))*(len(persistent)+len(lifetimes)))
		group := Group{Regions: Regions{Meshes: ranks.meshes}, Ranks: ranks.text(), Size: ranks.size()}
		if err := l.layOutVariables(&group, ranks, persistent); err != nil {
			return nil, err
		}
		if err := l.layOutGraph(&group, schedule.Of(in.File, i), lifetimes); err != nil {
			return nil, err
		}
		l.result.Groups = append(l.result.Groups, group)
	}
	return &l.result, nil
}

type planner struct {
	Input
	work   *budget.Meter
	graph  *flat.Graph
	result Result
}

func (l *planner) noteIfUnsized(v int32, p *sharded.Place) {
	if p.Sized() {
		return
	}
	if l.result.Unsized == 0 {
		l.result.FirstUnsized = v
	}
	l.result.Unsized++
}
