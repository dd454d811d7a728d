package perfetto

import (
	"fmt"
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file lays one stage's slices out on tracks. Perfetto needs those of a track to nest or not to overlap.

// The tracks of a stage. The last three are the timeline's lanes 1 to 3.
const (
	passesTrack = iota
	kernelsTrack
	waitedTrack
	weightsTrack
	gradientsTrack
	sendsTrack
	trackCount
)

var trackNames = [trackCount]string{
	"passes", "kernels", "collectives between kernels", "fetching weights", "summing gradients", "sending to stages",
}

const (
	// Times are rounded to eighths of a microsecond. Those are exact both as binary fractions and as
	// nanoseconds, so slices that touch still do so however a reader adds and converts them.
	ticksPerMicrosecond = 8
	// A collective that outlasts its pass may overlap the next pass's. It then takes a further row of its track.
	maxRows = 16
)

func ticks(seconds float64) int64 { return int64(math.Round(seconds * 1e6 * ticksPerMicrosecond)) }

// A process writes one stage.
type process struct {
	*writer
	stage *distattrv1.StageTimeline
	// Thread ids differ from those of all other threads and processes, as an operating system's do.
	id, firstThread int
	hasChunks       bool
	// ends holds the tick at which each row of each track is free.
	ends [trackCount][]int64
	// crowded counts the slices that found no row.
	crowded int
}

func newProcess(w *writer, index, stages int, stage *distattrv1.StageTimeline) *process {
	p := &process{writer: w, stage: stage, id: 1 + index, firstThread: 1 + stages + index*trackCount*maxRows}
	p.hasChunks = slices.ContainsFunc(stage.Passes, func(pass *distattrv1.Pass) bool { return pass.Chunk > 0 })
	// Zeros in front keep the stages in order where they are sorted by name.
	digits := len(fmt.Sprint(stages - 1))
	w.describe(p.id, 0, fmt.Sprintf("stage %0*d (ranks %s)", digits, index, brief.IDs(stage.Ranks, 60)))
	return p
}

func (p *process) addRun(run *distattrv1.PassRun, withEvents bool) {
	pass := p.stage.Passes[run.Pass]
	whole := event{Name: pass.Kind, Category: "pass"}
	if run.Microbatch != wholeStep {
		whole.Name += fmt.Sprint(" ", run.Microbatch)
		if p.hasChunks {
			whole.Name += fmt.Sprint(", chunk ", pass.Chunk)
		}
	}
	if withEvents {
		whole.Args = map[string]any{
			"compute":               units.Seconds(pass.ComputeSeconds),
			"exposed communication": units.Seconds(pass.CommunicationSeconds),
			"waiting for the host":  units.Seconds(pass.HostSeconds),
		}
	}
	p.addSlice(passesTrack, whole, run.Start, pass.Seconds)
	if !withEvents {
		return
	}
	for _, e := range pass.Events {
		track := waitedTrack + int(e.Lane)
		if e.Kind != "collective" {
			track = kernelsTrack
		}
		p.addSlice(track, event{Name: fmt.Sprintf("%.300s", e.Name), Category: e.Kind}, run.Start+e.Start, e.Seconds)
	}
}

// addSlice puts a slice on the first row of a track that is free.
func (p *process) addSlice(track int, e event, start, seconds float64) {
	first, last := ticks(start), ticks(start+seconds)
	// Two sums that give the same moment may round to neighbouring ticks.
	row := slices.IndexFunc(p.ends[track], func(end int64) bool { return end <= first+1 })
	if row < 0 && len(p.ends[track]) == maxRows {
		p.crowded++
		return
	}
	if row < 0 {
		row = p.addRow(track)
	}
	first = max(first, p.ends[track][row])
	last = max(last, first)
	p.ends[track][row] = last
	e.Phase, e.Process, e.Thread = "X", p.id, p.thread(track, row)
	e.Start, e.Duration = float64(first)/ticksPerMicrosecond, new(float64(last-first)/ticksPerMicrosecond)
	p.add(e)
}

func (p *process) addRow(track int) (row int) {
	row = len(p.ends[track])
	p.ends[track] = append(p.ends[track], 0)
	name := trackNames[track]
	if row > 0 {
		name += fmt.Sprintf(" (%d)", row+1)
	}
	p.describe(p.id, p.thread(track, row), name)
	return row
}

func (p *process) thread(track, row int) int { return p.firstThread + track*maxRows + row }
