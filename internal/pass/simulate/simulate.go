// Package simulate predicts the time of one step of a lowered program on a cluster. It works in three stages:
//
//	trace   each pipeline stage's code becomes lists of tasks: kernels and collectives, with their times
//	play    each list is played on one rank's host, GPU and links, which gives a pass
//	replay  the passes are run in the order of the pipeline's schedule
//
// A stage is taken to be as slow as a rank that has the largest shard of everything.
package simulate

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/schedule"
)

// An Input is a finished program, and a plan file that has a cluster.
type Input struct {
	Program lowered.Program
	Typed   *infer.Result
	// Unstored marks the variables that a fused kernel never writes out.
	Unstored map[int32]bool
	File     *planfile.File
	// Detailed asks for each pass's Events and each stage's Runs.
	Detailed bool
}

// A Result is one step.
type Result struct {
	Seconds float64
	// Busy is the mean over the stages. For the rest of the step they wait for each other.
	Busy Split
	// Stages describes a step of so many Microbatches, which takes ShownSeconds. That is the
	// whole step, unless it is so long that its time was worked out from shorter ones.
	Stages       []Stage
	Microbatches int
	ShownSeconds float64
}

// A Split divides a GPU's seconds by what it does.
type Split struct {
	Product, Attention, Memory float64
	// Communication is what no kernel hides, and Host the time until the host launches the next.
	Communication, Host float64
}

// Compute returns the time in kernels.
func (s Split) Compute() float64 { return s.Product + s.Attention + s.Memory }

// Total returns all the time.
func (s Split) Total() float64 { return s.Compute() + s.Communication + s.Host }

func (s *Split) add(t Split, times float64) {
	s.Product += times * t.Product
	s.Attention += times * t.Attention
	s.Memory += times * t.Memory
	s.Communication += times * t.Communication
	s.Host += times * t.Host
}

// A Stage is what one stage of the pipeline does. Without a pipeline there is one.
type Stage struct {
	Passes []Pass
	Runs   []PassRun
}

// A Phase says what part of a step a pass is.
type Phase uint8

// The phases.
const (
	Forward Phase = iota
	Backward
	// Reduce finishes the sums of the gradients.
	Reduce
	Optimizer
)

func (p Phase) String() string { return [...]string{"forward", "backward", "reduce", "optimizer"}[p] }

// A Pass is a stretch of a stage's code.
type Pass struct {
	Phase Phase
	// Chunk counts the stage's own.
	Chunk int
	Split
	Events []Event

	// sending is the time of the sends that it does not wait for. They can start sendsFrom after the pass does.
	sending, sendsFrom float64
	// lead is how long before its end the host has launched it all.
	lead float64
	// summing is the time of the sums that it starts and does not wait for. They end overrun after the pass.
	summing, overrun float64
}

// A PassRun is one time that a stage runs a pass.
type PassRun struct {
	// Pass is an index into the stage's. Microbatch is -1 for a pass that serves them all.
	Pass, Microbatch int
	Start            float64
}

// An Event is a kernel or a collective.
type Event struct {
	Source
	Kind Kind
	Lane Lane
	// Start counts from that of the pass.
	Start, Seconds float64
}

// A Lane runs its events one after another.
type Lane uint8

// The lanes. Only the first has kernels.
const (
	MainLane Lane = iota
	WeightsLane
	GradientsLane
	SendsLane
)

// Run predicts the step.
func Run(work *budget.Meter, in Input) (*Result, error) {
	in.Program.Flat.Charge(work)
	var stages []*stage
	for s, tasks := range newTracer(work, &in).stages() {
		stages = append(stages, playStage(work, &in, tasks, schedule.Of(in.File, s)))
	}
	return replayStep(work, &in, stages)
}
