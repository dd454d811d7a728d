package infer

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// An outcome is what a builder made of an op. Ops with the same key share it.
type outcome struct {
	outputs []*value
	rule    *rule.Rule
}

// plainOp infers an op that has no bodies.
func (n *inferrer) plainOp(i int32) error {
	op := &n.graph.Ops[i]
	n.opKey = n.appendOp(n.opKey[:0], op)
	n.work.Spend(budget.Program, 300+200*len(op.Attrs)+10*len(n.opKey))
	o := n.outcomes[string(n.opKey)]
	if o == nil {
		var err error
		o, err = n.build(op)
		if err != nil {
			return err
		}
		n.work.Hold(budget.Program, len(n.opKey))
		n.outcomes[string(n.opKey)] = o
	}
	n.Rules[i] = o.rule
	for k, v := range op.Out {
		if err := n.write(v, o.outputs[k]); err != nil {
			return err
		}
	}
	return nil
}

// build runs the builder for an op.
func (n *inferrer) build(op *flat.Op) (*outcome, error) {
	c := n.newCall(op)
	var err error = ops.NoRuleError("")
	if b := n.builderOf(op); b != nil {
		err = c.Run(b)
		c.Meaning = n.dialects.meaning(op)
	}
	// An op in a body may be on a branch that is never taken, so nothing there is an error.
	if _, noRule := errors.AsType[ops.NoRuleError](err); err != nil && !noRule && op.Owner < 0 {
		return nil, err
	}
	o := &outcome{outputs: make([]*value, len(op.Out))}
	if err == nil {
		o.rule = n.number(c.Rule)
		n.useKnownIndexes(c)
	} else {
		o.rule = n.replicatedRule(op)
		o.rule.Missing = true
		n.Reasons[o.rule] = err.Error()
	}
	o.rule.MayAlias = o.rule.View == rule.Copies && n.dialects.mayAlias(op)
	if len(o.rule.Updates) == 0 {
		o.rule.Updates = n.dialects.updates(op)
	}
	for k, v := range op.Out {
		switch {
		case v < 0:
		case err != nil || c.Outputs[k] == c.Declared[k]:
			o.outputs[k] = n.declared[v]
		default:
			o.outputs[k] = n.intern(*c.Outputs[k])
		}
	}
	return o, nil
}

// builderOf returns the plan file's builder for an op, or else a dialect's, or nil.
func (n *inferrer) builderOf(op *flat.Op) ops.Builder {
	if custom := n.custom[op.Type]; custom != nil {
		return custom.Build
	}
	return n.dialects.builder(op.Type)
}

func (n *inferrer) newCall(op *flat.Op) *ops.Call {
	n.chargeOperands(op)
	inputs := make([]*ops.Value, len(op.In))
	for k, v := range op.In {
		if v >= 0 {
			inputs[k] = &n.value(v).Value
		}
	}
	declared := make([]*ops.Value, len(op.Out))
	for k, v := range op.Out {
		if v >= 0 {
			declared[k] = &n.declared[v].Value
		}
	}
	return ops.NewCall(n.work, op, n.graph.Program.ONNXOpset, inputs, declared)
}

// replicatedRule returns a new rule in which all of an op's operands are replicated.
func (n *inferrer) replicatedRule(op *flat.Op) *rule.Rule {
	n.chargeOperands(op)
	return n.number(&rule.Rule{In: make([]rule.Tensor, len(op.In)), Out: make([]rule.Tensor, len(op.Out))})
}

// chargeOperands pays for a rule's entry for each operand.
func (n *inferrer) chargeOperands(op *flat.Op) {
	n.work.Hold(budget.Program, 400+100*op.Operands())
}

// number gives a rule its ID, and returns it.
func (n *inferrer) number(r *rule.Rule) *rule.Rule {
	r.ID = n.nextRuleID
	n.nextRuleID++
	return r
}

// write records what an op puts in a variable. One that has several values over
// time keeps only their type, and they must agree on the shape.
func (n *inferrer) write(v int32, val *value) error {
	if v < 0 {
		return nil
	}
	source := n.graph.Vars[v]
	if source.Writes <= 1 && source.Role == program.Activation {
		n.values[v] = val
		return nil
	}
	old := n.values[v]
	if old == nil && source.Role != program.Activation {
		old = n.declared[v]
	}
	switch {
	case old != nil && (!old.Known() || !val.Known()):
		n.values[v] = old
	case old != nil && !slices.Equal(old.Shape, val.Shape):
		return fmt.Errorf("it writes %q with shape %v, but that has shape %v; a variable keeps one shape",
			source.Name, val.Shape, old.Shape)
	default:
		n.values[v] = val.typeOnly
	}
	return nil
}
