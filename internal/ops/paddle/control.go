package paddle

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
)

var controls = map[string]ops.Control{
	"conditional_block":      subBlock,
	"conditional_block_grad": subBlock,
	"while":                  subBlock,
	"while_grad":             subBlock,
	"pd_op.if":               func(_ *flat.Op, flow ops.Flow) error { return flow.Branches(-1) },
	"pd_op.while":            pirWhile,
}

// subBlock describes an op whose body reads and writes the outer variables under their own names.
func subBlock(op *flat.Op, flow ops.Flow) error {
	for _, k := range ops.Operands(op.Inputs, "Condition|Cond*") {
		flow.KeepWhole(op.In[k])
	}
	for k := range op.In {
		flow.PassInput(k)
	}
	for k := range op.Out {
		flow.PassOutput(k)
	}
	return flow.Inline(strings.HasPrefix(op.Type, "while"))
}

// pirWhile has the inputs (condition, carried...). Its body maps carried... to (condition, carried...).
func pirWhile(op *flat.Op, flow ops.Flow) error {
	body := op.Bodies[0]
	carried := len(body.In)
	if len(op.Bodies) != 1 || len(op.In) != carried+1 || len(body.Out) != carried+1 || len(op.Out) != carried ||
		slices.Contains(op.In, -1) {
		return flow.Opaque()
	}
	flow.KeepWhole(body.Out[0])
	return flow.Loop(1, body.In, body.Out[1:])
}

// defineStructure adds the ops that compute nothing, but name or group a block's inputs, parameters and results.
func defineStructure(t table) {
	t.builders.Define(`feed fetch pd_op.feed pd_op.data pd_op.fetch
		builtin.parameter builtin.combine builtin.shadow_output cf.yield`, func(c *ops.Call) {
		c.IgnoreInputs()
		for k := range c.Out {
			c.Out[k].Use = rule.Any
			c.Out[k].Passive = true
		}
	})
	t.builders.Define("builtin.split", func(c *ops.Call) {
		for k := range c.Outputs {
			c.GivePassive(k, c.DType(k), c.BindNew(k)...)
		}
	})
}
