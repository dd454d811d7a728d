package onnx

import (
	"slices"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

func ifOp(op *flat.Op, flow ops.Flow) error {
	if len(op.In) != 1 || op.In[0] < 0 {
		return flow.Opaque()
	}
	taken := -1
	if condition := flow.Value(op.In[0]).Elements; len(condition) == 1 {
		holds := condition[0].Float != 0
		taken = slices.IndexFunc(op.Bodies, func(b flat.Block) bool { return (b.Name == "then_branch") == holds })
	}
	return flow.Branches(taken)
}

// loop has the inputs (count, condition, carried...). Its body maps
// (iteration, condition, carried...) to (condition, carried..., scanned...).
func loop(op *flat.Op, flow ops.Flow) error {
	body, carried := op.Bodies[0], len(op.In)-2
	if len(op.Bodies) != 1 || carried < 0 || len(body.In) != len(op.In) || len(body.Out) != len(op.Out)+1 ||
		len(op.Out) < carried || slices.Contains(op.In[2:], -1) {
		return flow.Opaque()
	}
	for i, dtype := range []program.DType{program.Int64, program.Bool} {
		if !flow.Value(body.In[i]).Known() {
			flow.SetType(body.In[i], flat.Type{DType: dtype})
		}
	}
	flow.KeepWhole(body.In[0], body.In[1], body.Out[0])
	for k := carried; k < len(op.Out); k++ {
		flow.PassOutput(k)
		flow.KeepWhole(body.Out[k+1], op.Out[k])
	}
	return flow.Loop(2, body.In[2:], body.Out[1:carried+1])
}

// wholeBody describes an op that runs its body for each slice of some tensors, or each item of some sequences.
// All that enters or leaves the body is whole.
func wholeBody(op *flat.Op, flow ops.Flow) error {
	for _, body := range op.Bodies {
		flow.KeepWhole(body.In...)
		flow.KeepWhole(body.Out...)
	}
	return flow.Inline(true)
}
