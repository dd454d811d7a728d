// Package bucket fuses small collectives of one kind, group and dtype into one
// call, where they can wait for each other.
package bucket

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// fieldAlignment is that of the tensors in a bucket, as gpu.LayOutFields has it.
const fieldAlignment = 64

var fusable = []reshard.Kind{reshard.AllReduce, reshard.ReduceScatter, reshard.AllGather}

// An Input is a program with all its reshards.
type Input struct {
	Program sharded.Program
	// Gathered marks the operands that FSDP gathers. It may be nil if only the optimiser has reshards.
	Gathered []bool
	// MaxBytes caps a bucket.
	MaxBytes int64
}

// A Result is the program with each reshard's bucket and offset filled in.
type Result struct {
	Program sharded.Program
	// Buckets holds those of several members. A reshard's Bucket is an index here, plus 1.
	Buckets []*Bucket
}

// A Bucket is the collectives that one call serves.
type Bucket struct {
	// Members holds indexes into the program's reshards.
	Members []int32
	Bytes   int64
	// The first member's input is ready in tick First, and the last one's in Issue, when the call is made.
	First, Issue int32
	// due is the tick in which the first result is needed.
	due int32
}

// A window is the ticks between which a reshard may run.
type window struct{ reshard, ready, due int32 }

// Run fuses the collectives.
func Run(work *budget.Meter, in Input) *Result {
	in.Program.Flat.Charge(work)
	out := in.Program
	out.Reshards = slices.Clone(out.Reshards)
	var buckets []*Bucket
	// open holds the bucket that is being filled for each sort of call, and sorts each route's sort.
	open, sorts := map[string]*Bucket{}, map[int32]string{}
	for _, w := range in.windows(in.Program.Uses(work)) {
		r := &out.Reshards[w.reshard]
		step, from := &out.Routes[r.Route].Steps[0], &out.Places[out.Routes[r.Route].From]
		if sorts[r.Route] == "" {
			sorts[r.Route] = fmt.Sprint(step.Kind, step.Axes, step.Reduce, " ", from.DType, " ", from.Mesh)
		}
		b, size := open[sorts[r.Route]], sharded.Align(from.Bytes, fieldAlignment)
		if b == nil || w.ready >= b.due || b.Bytes+size > in.MaxBytes {
			b = &Bucket{First: w.ready, due: w.due}
			open[sorts[r.Route]] = b
			buckets = append(buckets, b)
		}
		r.BucketOffset = b.Bytes
		b.Members = append(b.Members, w.reshard)
		b.Bytes += size
		b.Issue = w.ready
		b.due = min(b.due, w.due)
	}
	buckets = slices.DeleteFunc(buckets, func(b *Bucket) bool { return len(b.Members) == 1 })
	for i, b := range buckets {
		for _, member := range b.Members {
			out.Reshards[member].Bucket = int32(i + 1)
		}
	}
	return &Result{Program: out, Buckets: buckets}
}

// windows lists the reshards that could be fused, in the order in which they become ready.
func (in *Input) windows(uses *sharded.Uses) (windows []window) {
	p := &in.Program
	for index, r := range p.Reshards {
		steps, bytes := p.Routes[r.Route].Steps, p.Places[p.Routes[r.Route].From].Bytes
		if len(steps) != 1 || bytes == 0 || bytes > in.MaxBytes || !slices.Contains(fusable, steps[0].Kind) {
			continue
		}
		if w, ok := in.window(int32(index), uses); ok {
			windows = append(windows, w)
		}
	}
	slices.SortStableFunc(windows, func(a, b window) int { return cmp.Compare(a.ready, b.ready) })
	return windows
}

// window returns when a reshard may run, and false if it must stay where it is.
func (in *Input) window(index int32, uses *sharded.Uses) (window, bool) {
	g, r := in.Program.Flat, in.Program.Reshards[index]
	if r.Op == sharded.OptimizerOp {
		// Gradients are reduced before the step, and parameters gathered after it.
		ready := sharded.InputTick(int32(len(g.Ops)))
		if in.Program.Role(r.Var) != flat.RoleGradient {
			ready++
		}
		return window{index, ready, ready + 1}, true
	}
	source := g.Vars[r.Var]
	if source.Writes != 1 || source.Role != program.Activation {
		return window{}, false
	}
	writer := &g.Ops[source.Writer]
	if g.Ops[r.Op].Owner >= 0 || writer.Owner >= 0 || len(writer.Bodies) > 0 {
		return window{}, false
	}
	if r.Output {
		return window{index, sharded.OutputTick(r.Op), sharded.InputTick(g.FirstRead(r.Var))}, true
	}
	// A weight is gathered as late as can be, since saving its memory is why it is cut.
	if in.Gathered[g.Ops[r.Op].InputIndex(int(r.Operand))] {
		return window{}, false
	}
	// One that starts from the result of another has to wait for that.
	written := writer.OutputIndex(slices.Index(writer.Out, r.Var))
	if uses.Sources[index] >= 0 || uses.ByOperand[written] >= 0 {
		return window{}, false
	}
	return window{index, sharded.OutputTick(source.Writer), sharded.InputTick(r.Op)}, true
}
