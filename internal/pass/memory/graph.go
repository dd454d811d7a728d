package memory

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/pack"
	"github.com/distattr/distattrd/internal/schedule"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// largestListed is how many buffers a peak names.
const largestListed = 8

// layOutGraph packs the buffers that are on a group's meshes.
func (l *planner) layOutGraph(group *Group, order schedule.Schedule, all []lifetime) error {
	group.MicrobatchesInFlight = order.InFlight()
	var buffers []Buffer
	var total int64
	inFlight := int64(group.MicrobatchesInFlight)
	for _, b := range all {
		if !slices.Contains(group.Meshes, b.mesh) {
			continue
		}
		buffers = append(buffers, b.Buffer)
		total += b.Bytes
		if total > sharded.MaxBytes/inFlight {
			return errOverflow
		}
	}
	if len(buffers) == 0 {
		return nil
	}
	// Each further microbatch keeps what its backward pass will need. With no
	// backward pass to tell, it keeps a whole region.
	regions, extra := inFlight, int64(0)
	if saved, ok := l.savedForBackward(buffers, order.Chunks); ok {
		l.work.Spend(budget.Ranks, 30*order.Steps())
		regions, extra = 1, order.MostHeld(saved)
		for _, bytes := range saved {
			extra -= bytes
		}
	}
	room := (l.File.Memory - l.File.Reserve - group.VariableRegionBytes - extra) / regions
	sizes := make([]pack.Buffer, len(buffers))
	for i, b := range buffers {
		sizes[i] = pack.Buffer{Start: int(b.Start), End: int(b.End), Size: b.aligned()}
	}
	packed, err := pack.Pack(l.work.Context(), sizes, pack.Options{Capacity: max(room, 0)})
	if err != nil {
		return err
	}
	l.work.Hold(budget.Program, 64*len(buffers))
	l.work.Spend(budget.Program, 20*len(l.graph.Ops))
	for i := range buffers {
		buffers[i].Offset = packed.Offsets[i]
	}
	group.Buffers = buffers
	group.GraphRegionBytes = regions*packed.Height + extra
	group.GraphLowerBound = regions*packed.LowerBound + extra
	group.Peak = l.peak(buffers)
	group.Peak.ActivationBytes = regions*group.Peak.ActivationBytes + extra
	group.Peak.CommunicationBytes *= regions
	return nil
}

// savedForBackward returns, for each of a stage's chunks, the bytes that are
// alive as a pipeline's backward pass starts. It reports false if there is none.
func (l *planner) savedForBackward(buffers []Buffer, chunks int) (saved []int64, ok bool) {
	if l.Stages == nil {
		return nil, false
	}
	first := len(l.graph.Ops)
	for i, op := range slices.Backward(l.graph.Ops) {
		if op.Phase == program.Backward && !l.Stages.WeightOnly[i] {
			first = i
		}
	}
	if first == len(l.graph.Ops) && !l.Program.Backward {
		return nil, false
	}
	tick := sharded.InputTick(int32(first))
	saved = make([]int64, chunks)
	for _, b := range buffers {
		if b.Start < tick && tick < b.End {
			saved[sharded.ChunkAt(l.Stages.ChunkStarts, sharded.OpAt(b.Start))/l.File.Pipeline.Stages] += b.aligned()
		}
	}
	return saved, true
}

// peak describes the first tick in which the most is alive, for one microbatch.
func (l *planner) peak(buffers []Buffer) Peak {
	tick := fullestTick(buffers)
	peak := Peak{Op: sharded.OpAt(tick)}
	switch {
	case tick >= l.endOfCode():
		peak.Op = sharded.OptimizerOp
	case int(peak.Op) >= len(l.graph.Ops):
		peak = Peak{Op: sharded.OpAt(sharded.BackwardTick(tick, len(l.graph.Ops))), Backward: true}
	}
	var alive []Buffer
	for _, b := range buffers {
		if b.Start > tick || b.End <= tick {
			continue
		}
		alive = append(alive, b)
		if b.Kind == Activation || b.Kind == Gradient {
			peak.ActivationBytes += b.Bytes
		} else {
			peak.CommunicationBytes += b.Bytes
		}
	}
	slices.SortStableFunc(alive, func(a, b Buffer) int { return cmp.Compare(b.Bytes, a.Bytes) })
	peak.Largest = alive[:min(len(alive), largestListed)]
	return peak
}

// endOfCode returns the tick after the last op's, or after its backward pass's.
func (l *planner) endOfCode() int32 {
	if l.Program.Backward {
		return sharded.BackwardTick(-1, len(l.graph.Ops))
	}
	return sharded.InputTick(int32(len(l.graph.Ops)))
}

func fullestTick(buffers []Buffer) (fullest int32) {
	end := slices.MaxFunc(buffers, func(a, b Buffer) int { return cmp.Compare(a.End, b.End) }).End
	change := make([]int64, end+1)
	for _, b := range buffers {
		change[b.Start] += b.aligned()
		change[b.End] -= b.aligned()
	}
	var alive, most int64
	for tick, bytes := range change {
		alive += bytes
		if alive > most {
			fullest = int32(tick)
			most = alive
		}
	}
	return fullest
}
