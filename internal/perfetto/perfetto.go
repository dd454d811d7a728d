// Package perfetto writes a predicted step in Chrome's trace-event JSON, which Perfetto opens.
//
// Each stage of the pipeline is a process, and its threads are tracks: one for its passes, one for its
// kernels, and one for each lane of communication.
package perfetto

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"

	"github.com/distattr/distattrd/internal/caveat"
	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

const (
	// MaxEvents bounds the kernels and collectives in a trace, to about 30 MB.
	MaxEvents = 200_000
	// Perfetto's clock is 64 bits of nanoseconds, and a browser gives it a few GB.
	maxSeconds = 1e9
	maxRuns    = 4_000_000
)

// An event is an entry of traceEvents: a slice (phase X), or a name or an order (phase M).
type event struct {
	Phase    string `json:"ph"`
	Name     string `json:"name"`
	Category string `json:"cat,omitempty"`
	Process  int    `json:"pid"`
	Thread   int    `json:"tid,omitempty"`
	// These are microseconds.
	Start    float64        `json:"ts"`
	Duration *float64       `json:"dur,omitempty"`
	Args     map[string]any `json:"args,omitempty"`
}

// A writer keeps its first error.
type writer struct {
	out       io.Writer
	separator string
	err       error
}

func (w *writer) write(before string, value any) {
	if w.err != nil {
		return
	}
	data, err := json.Marshal(value)
	if err == nil {
		_, err = fmt.Fprintf(w.out, "%s%s", before, data)
	}
	w.err = err
}

func (w *writer) add(e event) {
	w.write(w.separator, e)
	w.separator = ",\n"
}

// describe names a process, or one of its threads, and has it sorted by its id.
func (w *writer) describe(process, thread int, name string) {
	kind, id := "process", process
	if thread != 0 {
		kind, id = "thread", thread
	}
	e := event{Phase: "M", Process: process, Thread: thread}
	e.Name, e.Args = kind+"_name", map[string]any{"name": name}
	w.add(e)
	e.Name, e.Args = kind+"_sort_index", map[string]any{"sort_index": id}
	w.add(e)
}

// Write writes the trace of a plan's timeline. It has every run of a pass, and the kernels and collectives of
// as many microbatches as keep those within maxEvents. The notes say what it leaves out; the trace has them too.
func Write(out io.Writer, s *distattrv1.Summary, t *distattrv1.Timeline, maxEvents int) (notes []string, err error) {
	if err := checkSize(t); err != nil {
		return nil, err
	}
	notes = caveat.OfTimeline(s, t)
	detailed, complete := chooseMicrobatches(t, maxEvents)
	if !complete {
		microbatches := len(detailed)
		if detailed[wholeStep] {
			microbatches--
		}
		notes = append(notes, fmt.Sprintf("Every pass is shown, but only %d of %d microbatches have their kernels "+
			"and collectives: a trace holds at most %d of those.", microbatches, t.Microbatches, maxEvents))
	}
	w := &writer{out: out, separator: `{"traceEvents":[` + "\n"}
	crowded := 0
	for index, stage := range t.Stages {
		p := newProcess(w, index, len(t.Stages), stage)
		for _, run := range stage.Runs {
			p.addRun(run, detailed[run.Microbatch])
		}
		crowded += p.crowded
	}
	if crowded > 0 {
		notes = append(notes, fmt.Sprintf("%d collectives are left out, since %d others of their lane run beside them.",
			crowded, maxRows))
	}
	about := strings.Join(append(caveat.OfSummary(s), notes...), " ")
	w.write("\n"+`],"displayTimeUnit":"ms","metadata":`, map[string]string{"mesh": s.Mesh, "about": about})
	if w.err != nil {
		return nil, w.err
	}
	_, err = io.WriteString(out, "}\n")
	return notes, err
}

func checkSize(t *distattrv1.Timeline) error {
	runs := 0
	for _, stage := range t.Stages {
		runs += len(stage.Runs)
	}
	if runs > maxRuns {
		return fmt.Errorf("the step runs %d passes, and a trace holds at most %d; plan it with fewer microbatches",
			runs, maxRuns)
	}
	if t.Seconds > maxSeconds {
		return fmt.Errorf("the step takes %s, and a trace lasts at most %s; check the units of the cluster's rates",
			units.Seconds(t.Seconds), units.Seconds(maxSeconds))
	}
	return nil
}
