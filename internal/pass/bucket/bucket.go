// Package bucket fuses small collectives of one kind, group and dtype into one
// call, where they can wait for each other. It moves them together in the code.
package bucket

import (
	"fmt"
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
)

// fieldAlignment is that of the tensors in a bucket, as gpu.LayOutFields has it.
const fieldAlignment = 64

var fusable = []reshard.Kind{reshard.AllReduce, reshard.ReduceScatter, reshard.AllGather}

// An Input is a program with all its moves.
type Input struct {
	Program lowered.Program
	// Typed is nil if there is no code.
	Typed *infer.Result
	// MaxBytes caps a bucket.
	MaxBytes int64
}

// A Result is the program with each move's buckets and offsets filled in.
type Result struct {
	Program lowered.Program
	// Buckets holds those of several members. A move's bucket is an index here, plus 1.
	Buckets []*Bucket
}

// A Bucket is the collectives that one call serves.
type Bucket struct {
	// Var is the first member's tensor, and Mesh that of them all.
	Var, Mesh int32
	Bytes     int64
	// Tick is when the call is made, or -1 for the optimiser's.
	Tick int32

	members []member
	// due is the tick in which the first result is needed.
	due int32
}

// A member is a collective that may be fused. It may run from tick ready, and must before due.
type member struct {
	route, tensor int32
	ready, due    int32
	// section is that of its instruction. Members of two are never fused.
	section int32
	// bucket and offset point to where its move keeps those.
	bucket *int32
	offset *int64
	// instruction is nil unless it has to move in the code.
	instruction *lowered.Instruction
}

// waiting returns a member that can wait for any other.
func waiting(route, tensor, ready int32, bucket *int32, offset *int64) member {
	return member{route: route, tensor: tensor, ready: ready, due: math.MaxInt32, bucket: bucket, offset: offset}
}

// Run fuses the collectives.
func Run(work *budget.Meter, in Input) *Result {
	in.Program.Flat.Charge(work)
	f := &fuser{Input: in, work: work, out: in.Program, sorts: map[int32]string{}}
	f.out.Updates = slices.Clone(f.out.Updates)
	f.fuseActivations()
	f.fuseWeights()
	f.fuseRecomputed()
	f.fuseUpdates()
	return &Result{Program: f.out, Buckets: f.buckets}
}

type fuser struct {
	Input
	work    *budget.Meter
	out     lowered.Program
	buckets []*Bucket
	// sorts remembers sortOf.
	sorts map[int32]string
}

// meetsWrite reports whether a move might pass a write into its tensor, if it shared a call. That of an
// input is then made earlier, and that of an output later, but before the tensor is first read.
func (f *fuser) meetsWrite(m *lowered.Move) bool {
	o, until := f.Typed.Overwritten[m.Var], m.Op
	if o.Updated && m.Output {
		until = f.out.Flat.FirstRead(m.Var)
	}
	return o.InPlace || o.Updated && o.First < until
}

// A sortKey is equal for the members that can share a call.
type sortKey struct {
	route   string
	section int32
}

// sortOf returns a text that is equal for routes that can share a call.
func (f *fuser) sortOf(route int32) string {
	if f.sorts[route] == "" {
		step, from := &f.out.Routes[route].Steps[0], &f.out.Places[f.out.Routes[route].From]
		f.sorts[route] = fmt.Sprint(step.Kind, step.Axes, step.Reduce, " ", from.DType, " ", from.Mesh)
	}
	return f.sorts[route]
}

// fusableBack returns the route of a move's gradient, and whether that can share a call.
func (f *fuser) fusableBack(m *lowered.Move) (route int32, ok bool) {
	if len(m.Back) != 1 || m.Back[0].Kind != lowered.Routed {
		return 0, false
	}
	return m.Back[0].Route, f.canFuse(m.Back[0].Route)
}

// own gives the output its own code, and its own copy of the moves at some indexes.
func (f *fuser) own(indexes []int) {
	f.work.Hold(budget.Program, 200*len(f.out.Code))
	f.out.Code = slices.Clone(f.out.Code)
	for _, i := range indexes {
		f.out.Code[i].Move = new(*f.out.Code[i].Move)
	}
}

// canFuse reports whether a route is one small collective of a kind that can share a call.
func (f *fuser) canFuse(route int32) bool {
	r := &f.out.Routes[route]
	bytes := f.out.Places[r.From].Bytes
	small := bytes > 0 && bytes <= f.MaxBytes
	return small && len(r.Steps) == 1 && r.From != r.To && slices.Contains(fusable, r.Steps[0].Kind)
}

// fuse puts members, which are in the order in which they become ready, into buckets. It returns those of several.
func (f *fuser) fuse(members []member) (buckets []*Bucket) {
	open := map[sortKey]*Bucket{}
	for _, m := range members {
		f.work.Spend(budget.Reshards, 200)
		sort, from := sortKey{f.sortOf(m.route), m.section}, &f.out.Places[f.out.Routes[m.route].From]
		b, size := open[sort], sharded.Align(from.Bytes, fieldAlignment)
		if b == nil || m.ready >= b.due || b.Bytes+size > f.MaxBytes {
			b = &Bucket{Var: m.tensor, Mesh: from.Mesh, due: m.due}
			open[sort] = b
			buckets = append(buckets, b)
		}
		*m.offset = b.Bytes
		b.members = append(b.members, m)
		b.Bytes += size
		b.Tick = m.ready
		b.due = min(b.due, m.due)
	}
	buckets = slices.DeleteFunc(buckets, func(b *Bucket) bool { return len(b.members) == 1 })
	for _, b := range buckets {
		f.buckets = append(f.buckets, b)
		for _, m := range b.members {
			*m.bucket = int32(len(f.buckets))
		}
	}
	return buckets
}

// fuseRecomputed gives each bucket of a recomputed section a twin, for the second time that it runs.
func (f *fuser) fuseRecomputed() {
	twins := map[int32]int32{}
	for i := range f.out.Code {
		code := f.out.RecomputedUntil(i)
		for _, in := range code {
			// A move in a bucket is the output's own.
			m := in.Move
			if m == nil || m.Bucket == 0 {
				continue
			}
			if twins[m.Bucket] == 0 {
				twin := *f.buckets[m.Bucket-1]
				twin.Tick = sharded.BackwardTick(code[len(code)-1].Tick, len(f.out.Flat.Ops))
				f.buckets = append(f.buckets, &twin)
				twins[m.Bucket] = int32(len(f.buckets))
			}
			m.RegatherBucket, m.RegatherOffset = twins[m.Bucket], m.BucketOffset
		}
	}
}

// fuseUpdates fuses the reductions of gradients before the optimiser's step, and the gathers of parameters after it.
func (f *fuser) fuseUpdates() {
	var before, after []member
	for i := range f.out.Updates {
		u := &f.out.Updates[i]
		if route, ok := f.fusableBack(&u.Move); ok {
			tensor := max(u.Gradient, u.Var)
			m := waiting(route, tensor, -1, &u.BackBucket, &u.BackOffset)
			if u.EachMicrobatch {
				m.section = 1 // it cannot wait for those that are summed once
			}
			before = append(before, m)
		}
		if f.canFuse(u.Route) {
			after = append(after, waiting(u.Route, u.Var, -1, &u.Bucket, &u.BucketOffset))
		}
	}
	f.fuse(before)
	f.fuse(after)
}
