package bucket

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// This file fuses the gathers of small weights under FSDP. A bucket is gathered for the first op
// that needs any of it, and its gradients are scattered together after that op's backward pass.

// A bucket is full once it has a share of all that is gathered, so that even a small model is never whole.
const weightShares = 4

func (f *fuser) fuseWeights() {
	var indexes []int
	var total int64
	for i, in := range f.out.Code {
		if in.Kind == lowered.Transfer && in.Move.Gathered {
			total = min(total+f.out.PlaceOfValue(in.Out[0]).Bytes, sharded.MaxBytes)
			if f.canGatherEarly(&in) {
				indexes = append(indexes, i)
			}
		}
	}
	if len(indexes) < 2 {
		return
	}
	f.own(indexes)
	// together holds, by the index of its first member, each bucket's. Later members have a nil entry.
	together := map[int][]int{}
	for _, group := range f.groupWeights(indexes, total/weightShares) {
		for _, i := range group {
			together[i] = nil
		}
		together[group[0]] = group
		f.fuseGroup(group)
	}
	code := make([]lowered.Instruction, 0, len(f.out.Code))
	for i, in := range f.out.Code {
		group, moved := together[i]
		if !moved {
			code = append(code, in)
		}
		for _, member := range group {
			code = append(code, f.out.Code[member])
			code[len(code)-1].Tick = in.Tick
		}
	}
	f.out.Code = code
	f.regatherTogether()
}

func (f *fuser) canGatherEarly(in *lowered.Instruction) bool {
	g, move := f.out.Flat, in.Move
	source := g.Vars[move.Var]
	unchanged := source.Role == program.Parameter && source.Writes == 0 && !f.meetsWrite(move)
	return unchanged && f.out.IsVar(in.In[0]) && g.Ops[in.Op].Owner < 0 && f.canFuse(move.Route)
}

// groupWeights returns the runs of several gathers that can share a call. Sizes are those of their results.
func (f *fuser) groupWeights(indexes []int, share int64) (groups [][]int) {
	open, filled := map[sortKey]int{}, map[sortKey]int64{}
	for _, i := range indexes {
		in := &f.out.Code[i]
		sort := sortKey{f.sortOf(in.Move.Route), in.Section}
		bytes := sharded.Align(f.out.PlaceOfValue(in.Out[0]).Bytes, fieldAlignment)
		if bytes > min(share, f.MaxBytes) {
			continue
		}
		if _, started := open[sort]; !started || filled[sort] >= share || filled[sort]+bytes > f.MaxBytes {
			open[sort], filled[sort] = len(groups), 0
			groups = append(groups, nil)
		}
		groups[open[sort]] = append(groups[open[sort]], i)
		filled[sort] += bytes
	}
	return slices.DeleteFunc(groups, func(group []int) bool { return len(group) == 1 })
}

// fuseGroup makes the buckets of some gathers, of their gradients, and of gathering them again.
func (f *fuser) fuseGroup(group []int) {
	ops := len(f.out.Flat.Ops)
	first := f.out.Code[group[0]].Tick
	var gathers, gradients, regathers []member
	for _, i := range group {
		m := f.out.Code[i].Move
		gathers = append(gathers, waiting(m.Route, m.Var, first, &m.Bucket, &m.BucketOffset))
		if route, ok := f.fusableBack(m); ok {
			tick := sharded.BackwardTick(first, ops)
			gradients = append(gradients, waiting(route, m.Var, tick, &m.BackBucket, &m.BackOffset))
		}
		if m.Regather {
			tick := sharded.BackwardTick(sharded.OutputTick(m.Op), ops)
			regathers = append(regathers, waiting(m.Route, m.Var, tick, &m.RegatherBucket, &m.RegatherOffset))
		}
	}
	f.fuse(gathers)
	f.fuse(gradients)
	f.fuse(regathers)
}

// regatherTogether has a bucket's weights gathered again for the last op that reads one, whose backward pass is first.
func (f *fuser) regatherTogether() {
	defined := f.out.Definitions()
	takers := map[int32]*lowered.Derivative{} // by bucket
	for i := len(f.out.Code) - 1; i >= 0; i-- {
		in := &f.out.Code[i]
		if in.Derivative == nil || len(in.Derivative.Regathers) == 0 {
			continue
		}
		own := in.Derivative.Regathers
		in.Derivative = &lowered.Derivative{Inputs: in.Derivative.Inputs, Keeps: in.Derivative.Keeps}
		for _, value := range own {
			bucket, taker := f.out.Code[defined[value]].Move.RegatherBucket, in.Derivative
			if bucket > 0 {
				takers[bucket] = cmp.Or(takers[bucket], taker)
				taker = takers[bucket]
			}
			taker.Regathers = append(taker.Regathers, value)
		}
	}
}
