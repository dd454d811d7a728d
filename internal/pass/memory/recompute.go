package memory

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/sharded"
)

// A recomputation is a section that runs again. It does so within one tick, the first of its backward pass.
type recomputation struct {
	section, tick int32
	// The forward pass made the buffers from first up to end in it, over the ticks from start up to stop.
	first, end, start, stop int32
	// twins holds, for those that the backward pass reads, the buffer that they are made again in.
	twins map[int32]int32
}

// recompute starts the backward pass of a section, which keeps its inputs until that has ended.
func (b *backwardTracer) recompute(code []lowered.Instruction) {
	p, ops, last := &b.Program, len(b.graph.Ops), &code[len(code)-1]
	s, made := &p.Sections[last.Section], b.made[last.Section]
	b.again = &recomputation{
		section: last.Section, tick: sharded.BackwardTick(last.Tick, ops),
		first: made[0], end: made[1], start: s.Tick, stop: last.Tick + 1,
		twins: map[int32]int32{},
	}
	until := sharded.BackwardTick(s.Tick, ops) + 1
	for _, value := range s.Inputs {
		b.keep(b.values[value], until)
	}
	for _, value := range s.Copied {
		b.keep(b.allocate(p.Values[value].Var, Copy, p.Values[value].Place, s.Tick), until)
	}
}

// kept returns where the backward pass finds a value.
func (b *backwardTracer) kept(value int32) location {
	at, r := b.values[value], b.again
	if r == nil || at.buffer < r.first || at.buffer >= r.end {
		return at
	}
	if r.twins[at.buffer] == 0 {
		twin := b.buffers[at.buffer]
		twin.Start, twin.End = r.tick, r.tick+1
		r.twins[at.buffer] = b.add(twin.Buffer, twin.mesh).buffer
	}
	return location{r.twins[at.buffer], at.strided}
}

// endRecomputation adds one buffer for the most that running the section needs, beyond what it leaves.
func (b *backwardTracer) endRecomputation() {
	r := b.again
	b.again = nil
	b.work.Spend(budget.Program, 50*int(r.end-r.first)+10*int(r.stop-r.start))
	change := make([]int64, r.stop-r.start+1)
	var largest lifetime
	for id := r.first; id < r.end; id++ {
		made := b.buffers[id]
		change[max(made.Start-r.start, 0)] += made.Bytes
		change[min(made.End, r.stop)-r.start] -= made.Bytes
		if r.twins[id] != 0 {
			// It is counted from the start, as its twin, and lasts beyond the end.
			change[0] -= made.Bytes
			change[min(made.End, r.stop)-r.start] += made.Bytes
		} else if made.Bytes > largest.Bytes {
			largest = made
		}
	}
	var alive, most int64
	for _, bytes := range change {
		alive += bytes
		most = max(most, alive)
	}
	b.add(Buffer{Var: largest.Var, Kind: Activation, Start: r.tick, End: r.tick + 1, Bytes: most}, largest.mesh)
}
