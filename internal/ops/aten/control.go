package aten

import (
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
)

var controls = map[string]ops.Control{
	"higher_order.cond":                       cond,
	"higher_order.hints_wrapper":              wrap,
	"higher_order.invoke_subgraph":            wrap,
	"higher_order.tag_activation_checkpoint":  wrap,
	"higher_order.wrap":                       wrap,
	"higher_order.wrap_with_autocast":         wrap,
	"higher_order.wrap_with_set_grad_enabled": setGradEnabled,
}

// wrap describes an op that runs its body once.
func wrap(op *flat.Op, flow ops.Flow) error { return runOneBody(op, flow, 0) }

// setGradEnabled is torch.no_grad if its first argument is false.
func setGradEnabled(op *flat.Op, flow ops.Flow) error {
	if op.Attrs["0"] == false {
		flow.StopGradients()
	}
	return wrap(op, flow)
}

// cond runs one of two bodies. Its first input is the predicate, unless that is
// an expression over sizes, in which case the input may have more than one element.
func cond(op *flat.Op, flow ops.Flow) error {
	if len(op.In) > 0 && op.In[0] >= 0 && digit.Product(flow.Value(op.In[0]).Shape) > 1 {
		return runOneBody(op, flow, 0)
	}
	return runOneBody(op, flow, 1)
}

// runOneBody describes an op whose bodies take no arguments, but read its inputs from first on under their own names.
func runOneBody(op *flat.Op, flow ops.Flow, first int) error {
	if len(op.Bodies[0].In) > 0 {
		return flow.Opaque()
	}
	for k := first; k < len(op.In); k++ {
		flow.PassInput(k)
	}
	return flow.Branches(-1)
}
