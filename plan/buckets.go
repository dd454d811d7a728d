package plan

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/program"
)

// fieldAlignment is that of the fields in a bucket, as gpu.LayOutFields has it.
const fieldAlignment = 64

// A bucket is collectives that one call serves.
type bucket struct {
	members []int32 // reshards
	bytes   int64
	// The first input is ready in tick first, and the last in issue, which is
	// before due, when the first result is needed.
	first, issue, due int32
}

// fuse groups the small collectives of one kind, group and dtype that can wait for each other.
func (d *draft) fuse() []*bucket {
	f := d.frozen
	type candidate struct{ reshard, ready, due int32 }
	var candidates []candidate
	var firstRead []int32
	for index, r := range f.Reshards {
		steps, from := d.steps(r.Route), &d.places[f.Routes[r.Route].From]
		if len(steps) != 1 || from.bytes > d.cfg.bucket || from.bytes == 0 ||
			!slices.Contains([]string{"all_reduce", "reduce_scatter", "all_gather"}, steps[0].Kind) {
			continue
		}
		if firstRead == nil {
			firstRead = d.firstReads()
		}
		if ready, due, ok := d.window(int32(index), firstRead); ok {
			candidates = append(candidates, candidate{int32(index), ready, due})
		}
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.ready, b.ready) })
	var buckets []*bucket
	open, keys := map[string]*bucket{}, map[int32]string{}
	for _, c := range candidates {
		r := f.Reshards[c.reshard]
		step, from := d.steps(r.Route)[0], &d.places[f.Routes[r.Route].From]
		if keys[r.Route] == "" {
			keys[r.Route] = fmt.Sprint(step.Kind, step.Axes, step.Reduce, from.dtype, from.mesh)
		}
		b, size := open[keys[r.Route]], align(from.bytes, fieldAlignment)
		if b == nil || c.ready >= b.due || b.bytes+size > d.cfg.bucket {
			b = &bucket{first: c.ready, due: c.due}
			open[keys[r.Route]], buckets = b, append(buckets, b)
		}
		r.BucketOffset = b.bytes
		b.members, b.bytes, b.issue, b.due = append(b.members, c.reshard), b.bytes+size, c.ready, min(b.due, c.due)
	}
	buckets = slices.DeleteFunc(buckets, func(b *bucket) bool { return len(b.members) == 1 })
	for i, b := range buckets {
		for _, member := range b.members {
			f.Reshards[member].Bucket = int32(i + 1)
		}
	}
	return buckets
}

// firstReads returns the first op that reads each variable, or the number of ops.
func (d *draft) firstReads() []int32 {
	g := d.graph.flat
	first := slices.Repeat([]int32{int32(len(g.Ops))}, len(g.Vars))
	for i, op := range slices.Backward(g.Ops) {
		for _, v := range op.In {
			if v >= 0 {
				first[v] = d.outermost(int32(i))
			}
		}
		for _, body := range op.Bodies {
			for _, v := range body.Out {
				first[v] = d.outermost(int32(i))
			}
		}
	}
	return first
}

// outermost returns the op of the outermost block that is, or holds, op i.
func (d *draft) outermost(i int32) int32 {
	for d.graph.flat.Ops[i].Owner >= 0 {
		i = d.graph.flat.Ops[i].Owner
	}
	return i
}

// window returns the ticks between which a reshard may run, and false if it must stay where it is.
func (d *draft) window(index int32, firstRead []int32) (ready, due int32, ok bool) {
	g, r := d.graph.flat, d.frozen.Reshards[index]
	if end := 3 * int32(len(g.Ops)); r.Op < 0 {
		// Gradients are reduced before the step, and parameters gathered after it.
		if d.role(r.Var) != roleGradient {
			end++
		}
		return end, end + 1, true
	}
	// A weight is gathered as late as can be, which is the point of cutting it.
	source, op := g.Vars[r.Var], g.Ops[r.Op]
	if source.Writes != 1 || source.Role != program.Activation || op.Owner >= 0 || g.Ops[source.Writer].Owner >= 0 || len(g.Ops[source.Writer].Bodies) > 0 ||
		d.sources[index] >= 0 || !r.Output && d.solution.Gathered[op.First+r.Operand] {
		return 0, 0, false
	}
	if r.Output {
		return 3*r.Op + 2, 3 * firstRead[r.Var], true
	}
	writer := g.Ops[source.Writer]
	if d.reads[int(writer.First)+len(writer.In)+slices.Index(writer.Out, r.Var)] >= 0 {
		return 0, 0, false // it has to wait for another reshard
	}
	return 3*source.Writer + 2, 3 * r.Op, true
}
