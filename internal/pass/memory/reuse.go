package memory

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// A reuse is an op that could write its output buffer over one of its input buffers.
type reuse struct{ op, in, out int32 }

// noteReuses records the inputs of an element-wise op whose elements line up with those of its output.
func (t *tracer) noteReuses(i int32, inputs []location, output location) {
	op, p := &t.graph.Ops[i], &t.Program
	out := &p.Places[p.OperandPlaces[op.OutputIndex(0)]]
	linesUp := func(k int) bool {
		in := &p.Places[p.OperandPlaces[op.InputIndex(k)]]
		return !inputs[k].strided && in.Bytes == out.Bytes &&
			in.DType.Bits() == out.DType.Bits() && slices.Equal(in.Shape, out.Shape)
	}
	t.work.Spend(budget.Program, 10*len(inputs)*len(inputs))
	for _, at := range inputs {
		b := &t.buffers[at.buffer]
		safe := at.buffer != 0 && b.Bytes == out.Bytes && b.mesh == out.Mesh
		safe = safe && t.graph.Vars[b.Var].Role != program.Input
		// Another input may be a transposed view of the same buffer.
		for k, other := range inputs {
			safe = safe && (other.buffer != at.buffer || linesUp(k))
		}
		if safe {
			t.reuses = append(t.reuses, reuse{i, at.buffer, output.buffer})
		}
	}
}

// reuseInputs lets each element-wise op write over an input that nothing reads after it.
func (t *tracer) reuseInputs() {
	for _, r := range t.reuses {
		in, out := cmp.Or(t.buffers[r.in].mergedInto, r.in), &t.buffers[r.out]
		if out.mergedInto == 0 && t.buffers[in].End == sharded.RunTick(r.op)+1 {
			out.mergedInto = in
			t.buffers[in].End = out.End
		}
	}
}
