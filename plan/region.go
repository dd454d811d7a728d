package plan

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/pack"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// largestListed is how many buffers a stage's report names.
const largestListed = 8

// graphRegion packs the buffers of the class of ranks with the given index.
func (d *draft) graphRegion(index int, class rankClass, all []buffer, stage *distattrv1.FrozenStage, figures *distattrv1.Stage) error {
	var buffers []buffer
	var packed []pack.Buffer
	var total int64
	for _, b := range all {
		if slices.Contains(class.meshes, b.mesh) {
			buffers = append(buffers, b)
			packed = append(packed, pack.Buffer{Start: int(b.start), End: int(b.end), Size: align(b.bytes, alignment)})
			if total += b.bytes; total > maxRegion {
				return errRegionOverflow
			}
		}
	}
	inFlight := int64(1)
	if d.stageMeshes != nil {
		// Under 1F1B a stage starts one microbatch for each stage from it to the end.
		inFlight = int64(min(max(int(d.cfg.Pipeline.Microbatches), 1), len(d.stageMeshes)-index))
	}
	if figures.MicrobatchesInFlight = int32(inFlight); len(buffers) == 0 {
		return nil
	}
	if total > maxRegion/inFlight {
		return errRegionOverflow
	}
	// Each further microbatch keeps what its backward pass will need. With no
	// backward pass to tell, it keeps a whole region.
	saved, joint := d.savedBytes(buffers)
	copies, extra := inFlight, int64(0)
	if joint {
		copies, extra = 1, (inFlight-1)*saved
	}
	room := (d.cfg.memory - d.cfg.reserve - figures.VariableRegionBytes - extra) / copies
	result, err := pack.Pack(d.work.Context(), packed, pack.Options{Capacity: max(room, 0)})
	if err != nil {
		return err
	}
	figures.GraphRegionBytes, figures.GraphLowerBound = copies*result.Height+extra, copies*result.LowerBound+extra
	d.work.Hold(budget.Program, 64*len(buffers))
	d.work.Spend(budget.Program, 20*len(d.graph.flat.Ops))
	var last buffer
	for i, b := range buffers {
		stage.BufferVars, stage.BufferKinds = append(stage.BufferVars, b.v-last.v), append(stage.BufferKinds, b.kind)
		stage.BufferStarts, stage.BufferLifetimes = append(stage.BufferStarts, b.start-last.start), append(stage.BufferLifetimes, b.end-b.start)
		stage.BufferBytes, stage.BufferOffsets = append(stage.BufferBytes, b.bytes), append(stage.BufferOffsets, result.Offsets[i])
		last = b
	}
	d.describePeak(buffers, result.Offsets, figures)
	figures.ActivationBytes, figures.BufferBytes = copies*figures.ActivationBytes+extra, copies*figures.BufferBytes
	return nil
}

// savedBytes returns what is alive as the backward pass starts, and false if there is none.
func (d *draft) savedBytes(buffers []buffer) (saved int64, joint bool) {
	if d.completion == nil || d.stages == nil {
		return 0, false
	}
	for i, op := range d.graph.flat.Ops {
		if op.Phase != program.Backward || d.stages.floating[i] {
			continue
		}
		for _, b := range buffers {
			if tick := 3 * int32(i); b.start < tick && tick < b.end {
				saved += align(b.bytes, alignment)
			}
		}
		return saved, true
	}
	return 0, false
}

// describePeak finds the tick in which the most is alive.
func (d *draft) describePeak(buffers []buffer, offsets []int64, figures *distattrv1.Stage) {
	change := make([]int64, slices.MaxFunc(buffers, func(a, b buffer) int { return cmp.Compare(a.end, b.end) }).end+1)
	for _, b := range buffers {
		change[b.start] += align(b.bytes, alignment)
		change[b.end] -= align(b.bytes, alignment)
	}
	var peak int32
	var alive, most int64
	for tick, bytes := range change {
		if alive += bytes; alive > most {
			peak, most = int32(tick), alive
		}
	}
	if int(peak/3) < len(d.graph.flat.Ops) {
		figures.PeakOpIndex = peak / 3
	}
	figures.PeakOp = d.opTitle(figures.PeakOpIndex)
	d.work.Hold(budget.Names, 4*len(figures.PeakOp))
	var then []int
	for i, b := range buffers {
		if b.start > peak || b.end <= peak {
			continue
		}
		if then = append(then, i); b.kind == activationBuffer {
			figures.ActivationBytes += b.bytes
		} else {
			figures.BufferBytes += b.bytes
		}
	}
	slices.SortStableFunc(then, func(a, b int) int { return cmp.Compare(buffers[b].bytes, buffers[a].bytes) })
	for _, i := range then[:min(len(then), largestListed)] {
		b := buffers[i]
		d.work.Hold(budget.Names, 200+4*len(d.name(b.v)))
		figures.Largest = append(figures.Largest, &Buffer{Name: d.name(b.v), Kind: bufferKinds[b.kind], Offset: offsets[i], Bytes: b.bytes, Start: b.start, End: b.end})
	}
}
