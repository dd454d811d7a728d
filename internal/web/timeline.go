package web

import (
	"context"
	"fmt"
	"math"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/caveat"
	"github.com/distattr/distattrd/plan"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

const (
	// Past maxRuns, each stage keeps its first runs and its last.
	maxRuns = 400_000
	// Past maxEvents, each pass keeps the same share of its events, from its start.
	maxEvents = 200_000
	// A step is so many ticks, and so is each pass. Whole numbers compress better than seconds.
	spanTicks = 100_000_000
)

// A timeline is what the page draws of a predicted step.
type timeline struct {
	Seconds float64         `json:"seconds"`
	Notes   []string        `json:"notes"`
	Stages  []stageTimeline `json:"stages"`
	// Names and Rows are shared by all passes' events. Names that differ only in their numbers have one row.
	Names []string `json:"names"`
	Rows  []int    `json:"rows"`

	work          *budget.Meter
	nameOf, rowOf map[string]int
}

// A stageTimeline has its runs by column. Microbatches and Starts are differences from the run before.
type stageTimeline struct {
	Ranks  string         `json:"ranks"`
	Passes []passTimeline `json:"passes"`
	// Busy is the seconds of all its runs, those that are left out too.
	Busy         float64 `json:"busy"`
	Tick         float64 `json:"tick"`
	Runs         []int32 `json:"runs"`
	Microbatches []int32 `json:"microbatches"`
	Starts       []int64 `json:"starts"`
	// LeftOut runs are missing from the very middle of the columns.
	LeftOut int `json:"leftOut"`
}

// A passTimeline has its events by column. Starts are differences from the event before.
type passTimeline struct {
	Kind          string  `json:"kind"`
	Chunk         int32   `json:"chunk"`
	Seconds       float64 `json:"seconds"`
	Compute       float64 `json:"compute"`
	Communication float64 `json:"communication"`
	Host          float64 `json:"host"`
	// Span is the seconds until the pass and all its events have ended.
	Span   float64  `json:"span"`
	Tick   float64  `json:"tick"`
	Names  []int    `json:"names"`
	Kinds  []string `json:"kinds"`
	Lanes  []int32  `json:"lanes"`
	Starts []int64  `json:"starts"`
	Ticks  []int64  `json:"ticks"`
	// Ops and Tensors find an event in a rank's program. Tensors has only what collectives carry.
	Ops     []int32  `json:"ops"`
	Tensors []string `json:"tensors"`
	LeftOut int      `json:"leftOut"`
}

// EncodeTimeline returns what the page needs to draw p's predicted step, as gzipped JSON.
// It is apart from Encode's result since it costs as much again, and only one tab needs it.
func EncodeTimeline(ctx context.Context, p *plan.Plan) (_ []byte, err error) {
	step, err := p.Timeline(ctx)
	if err != nil {
		return nil, err
	}
	work := budget.Open(ctx)
	defer work.Close(&err)
	t := newTimeline(work, step, maxRuns, maxEvents)
	t.Notes = caveat.OfTimeline(p.Summary(), step)
	return gzipJSON(t)
}

func newTimeline(work *budget.Meter, step *plan.Timeline, mostRuns, mostEvents int) *timeline {
	t := &timeline{Seconds: step.Seconds, work: work, nameOf: map[string]int{}, rowOf: map[string]int{}}
	events := 0
	for _, stage := range step.Stages {
		for _, pass := range stage.Passes {
			events += len(pass.Events)
		}
	}
	for _, stage := range step.Stages {
		own := t.newStage(stage, mostRuns/len(step.Stages)/2)
		for _, pass := range stage.Passes {
			kept := len(pass.Events)
			if events > mostEvents {
				kept = kept * mostEvents / events
			}
			own.Passes = append(own.Passes, t.newPass(pass, kept))
		}
		t.Stages = append(t.Stages, own)
	}
	return t
}

func ticksOf(seconds, tick float64) int64 {
	if tick == 0 {
		return 0
	}
	return int64(math.Round(seconds / tick))
}

// newStage keeps at most so many runs from each end.
func (t *timeline) newStage(stage *distattrv1.StageTimeline, atEachEnd int) stageTimeline {
	own := stageTimeline{
		Ranks:   stage.Ranks,
		Tick:    t.Seconds / spanTicks,
		LeftOut: max(len(stage.Runs)-2*atEachEnd, 0),
	}
	t.work.Hold(budget.Answer, 3*len(stage.Ranks)+60*(len(stage.Runs)-own.LeftOut))
	t.work.Spend(budget.Answer, 10*own.LeftOut+1000*(len(stage.Runs)-own.LeftOut))
	var lastMicrobatch int32
	var lastStart int64
	for i, run := range stage.Runs {
		own.Busy += stage.Passes[run.Pass].Seconds
		if i >= atEachEnd && i < atEachEnd+own.LeftOut {
			continue
		}
		start := ticksOf(run.Start, own.Tick)
		own.Runs = append(own.Runs, run.Pass)
		own.Microbatches = append(own.Microbatches, run.Microbatch-lastMicrobatch)
		own.Starts = append(own.Starts, start-lastStart)
		lastMicrobatch, lastStart = run.Microbatch, start
	}
	return own
}

// newPass keeps so many events.
func (t *timeline) newPass(pass *distattrv1.Pass, kept int) passTimeline {
	own := passTimeline{
		Kind: pass.Kind, Chunk: pass.Chunk, Seconds: pass.Seconds, Span: pass.Seconds, LeftOut: len(pass.Events) - kept,
		Compute: pass.ComputeSeconds, Communication: pass.CommunicationSeconds, Host: pass.HostSeconds,
	}
	t.work.Hold(budget.Answer, 1000+150*kept)
	t.work.Spend(budget.Answer, 10_000+2000*kept)
	for _, e := range pass.Events {
		own.Span = max(own.Span, e.Start+e.Seconds)
	}
	own.Tick = own.Span / spanTicks
	var lastStart int64
	for _, e := range pass.Events[:kept] {
		start := ticksOf(e.Start, own.Tick)
		own.Names = append(own.Names, t.intern(e.Name))
		own.Kinds = append(own.Kinds, e.Kind)
		own.Lanes = append(own.Lanes, e.Lane)
		own.Starts = append(own.Starts, start-lastStart)
		own.Ticks = append(own.Ticks, ticksOf(e.Seconds, own.Tick))
		own.Ops = append(own.Ops, e.OpIndex)
		own.Tensors = append(own.Tensors, t.carried(e))
		lastStart = start
	}
	return own
}

// carried returns the tensor of a collective, and "" for a kernel.
func (t *timeline) carried(e *distattrv1.PassEvent) string {
	if e.Kind != "collective" {
		return ""
	}
	t.work.Hold(budget.Answer, 3*len(e.Tensor))
	t.work.Spend(budget.Answer, 30*len(e.Tensor))
	return e.Tensor
}

// intern returns the index of a name in Names.
func (t *timeline) intern(name string) int {
	name = fmt.Sprintf("%.300s", name)
	if i, ok := t.nameOf[name]; ok {
		return i
	}
	t.work.Hold(budget.Answer, 200+4*len(name))
	t.work.Spend(budget.Answer, 1000+30*len(name))
	key := pattern(name)
	if _, ok := t.rowOf[key]; !ok {
		t.rowOf[key] = len(t.rowOf)
	}
	t.nameOf[name] = len(t.Names)
	t.Names = append(t.Names, name)
	t.Rows = append(t.Rows, t.rowOf[key])
	return len(t.Names) - 1
}
