package bucket

import (
	"cmp"
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// This file fuses the gathers of small weights under FSDP. A bucket is gathered for the first op
// that needs any of it, and its gradients are scattered together after that op's backward pass.

// weightShares is into how many buckets the gathered weights go at least, so that even a small model is never whole.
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
	for _, group := range f.groupWeights(indexes, min(f.MaxBytes, total/weightShares)) {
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
	unchanged := source.Role == program.Parameter && source.Writes == 0 && !f.overwritten[move.Var]
	return unchanged && f.out.IsVar(in.In[0]) && g.Ops[in.Op].Owner < 0 && f.canFuse(move.Route)
}

// groupWeights returns the runs of several gathers that can share a call, and whose results take at most so many bytes.
func (f *fuser) groupWeights(indexes []int, most int64) (groups [][]int) {
	open, filled := map[string]int{}, map[string]int64{}
	for _, i := range indexes {
		in := &f.out.Code[i]
		sort, bytes := f.sortOf(in.Move.Route), sharded.Align(f.out.PlaceOfValue(in.Out[0]).Bytes, fieldAlignment)
		if bytes > most {
			continue
		}
		if _, started := open[sort]; !started || filled[sort]+bytes > most {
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
	add := func(list *[]member, m *lowered.Move, route, tick int32, bucket *int32, offset *int64) {
		*list = append(*list, member{route: route, tensor: m.Var, ready: tick, due: math.MaxInt32, bucket: bucket, offset: offset})
	}
	for _, i := range group {
		m := f.out.Code[i].Move
		add(&gathers, m, m.Route, first, &m.Bucket, &m.BucketOffset)
		if route, ok := f.fusableBack(m); ok {
			add(&gradients, m, route, sharded.BackwardTick(first, ops), &m.BackBucket, &m.BackOffset)
		}
		if m.Regather {
			add(&regathers, m, m.Route, sharded.BackwardTick(sharded.OutputTick(m.Op), ops), &m.RegatherBucket, &m.RegatherOffset)
		}
	}
	f.fuse(gathers)
	f.fuse(gradients)
	f.fuse(regathers)
}

// regatherTogether has the last op that reads a bucket's weights, whose backward pass comes first, gather them all again.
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
