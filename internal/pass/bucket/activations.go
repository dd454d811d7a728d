package bucket

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// fuseActivations fuses the moves of activations. Each bucket's call is made as soon as its last input is ready.
func (f *fuser) fuseActivations() {
	var members []member
	var indexes []int
	for i := range f.out.Code {
		in := &f.out.Code[i]
		if in.Kind != lowered.Transfer || !f.canFuse(in.Move.Route) || f.meetsWrite(in.Move) {
			continue
		}
		if f.out.MovesRows(in) { // their number is not known
			continue
		}
		ready, due := f.window(in)
		if len(f.out.Sections) > 0 {
			ready = max(ready, f.out.Sections[in.Section].Tick)
		}
		if ready < due {
			m := member{route: in.Move.Route, tensor: in.Move.Var, ready: ready, due: due, section: in.Section}
			members = append(members, m)
			indexes = append(indexes, i)
		}
	}
	if len(members) < 2 {
		return
	}
	f.own(indexes)
	for k, i := range indexes {
		in := &f.out.Code[i]
		members[k].instruction, members[k].bucket, members[k].offset = in, &in.Move.Bucket, &in.Move.BucketOffset
	}
	slices.SortStableFunc(members, func(a, b member) int { return cmp.Compare(a.ready, b.ready) })
	f.reorder(f.fuse(members))
}

// window returns the ticks between which a transfer may run. They are equal if it must stay where it is.
func (f *fuser) window(in *lowered.Instruction) (ready, due int32) {
	p, g, move := &f.out, f.out.Flat, in.Move
	source := g.Vars[move.Var]
	if source.Writes != 1 || source.Role != program.Activation || move.Gathered || move.Cause != sharded.ForOperand {
		return 0, 0
	}
	writer := &g.Ops[source.Writer]
	if g.Ops[move.Op].Owner >= 0 || writer.Owner >= 0 || len(writer.Bodies) > 0 {
		return 0, 0
	}
	ready = sharded.OutputTick(source.Writer)
	if move.Output {
		if !p.IsVar(in.Out[0]) {
			return 0, 0
		}
		// A result is read as the last op ends.
		return ready, min(sharded.InputTick(g.FirstRead(move.Var)), f.endOfOps())
	}
	// One that starts from the result of another has to wait for that.
	written := p.OperandPlaces[writer.OutputIndex(slices.Index(writer.Out, move.Var))]
	if !p.IsVar(in.In[0]) || written != p.VarPlaces[move.Var] {
		return 0, 0
	}
	return ready, in.Tick
}

// endOfOps returns the tick after the last op's.
func (f *fuser) endOfOps() int32 { return sharded.InputTick(int32(len(f.out.Flat.Ops))) }

// reorder puts the members of each bucket together, after all else that happens in its tick.
func (f *fuser) reorder(buckets []*Bucket) {
	if len(buckets) == 0 {
		return
	}
	moved := map[*lowered.Instruction]bool{}
	for _, b := range buckets {
		for _, m := range b.members {
			moved[m.instruction] = true
		}
	}
	slices.SortStableFunc(buckets, func(a, b *Bucket) int { return cmp.Compare(a.Tick, b.Tick) })
	code := make([]lowered.Instruction, 0, len(f.out.Code))
	callBefore := func(tick int32) {
		for ; len(buckets) > 0 && buckets[0].Tick < tick; buckets = buckets[1:] {
			for _, m := range buckets[0].members {
				in := *m.instruction
				in.Tick = buckets[0].Tick
				code = append(code, in)
			}
		}
	}
	for i := range f.out.Code {
		in := &f.out.Code[i]
		// The moves that a backward pass adds to the results stay behind every bucket.
		if in.Kind == lowered.Transfer && in.Move.Op == sharded.OptimizerOp && in.Move.Output {
			callBefore(f.endOfOps())
		}
		if !moved[in] {
			callBefore(in.Tick)
			code = append(code, *in)
		}
	}
	callBefore(f.endOfOps())
	f.out.Code = code
}
