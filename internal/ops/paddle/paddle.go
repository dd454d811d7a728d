// Package paddle describes PaddlePaddle's ops, in both their forms.
//
// A ProgramDesc names an op's slots. PIR, whose types start with "pd_op.",
// numbers them, and has made operands of many attributes. One builder serves
// both. The shapes that files record are often stale, so they are inferred afresh.
package paddle

import (
	"cmp"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/paddletype"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// Dialect has the ops of ProgramDesc and of PIR.
var Dialect = newDialect()

func newDialect() *ops.Dialect {
	t := table{ops.Table{}}
	defineElementwise(t)
	defineReductions(t)
	defineProducts(t)
	defineConstants(t)
	defineStructure(t)
	defineShapes(t)
	defineSlices(t)
	defineIndexing(t)
	defineImages(t)
	defineNorms(t)
	defineSequenceModels(t)
	defineGradients(t)
	defineOptimizers(t)
	for _, form := range []string{"", "pd_op."} {
		for name := range strings.FieldsSeq("exp log_softmax reciprocal relu rsqrt sigmoid softmax sqrt tanh") {
			t.builders.Keeping(rule.KeepsOutput, form+name)
		}
		t.builders.Keeping(rule.KeepsNothing, form+"scale")
		t.builders.Keeping(rule.KeepsMask, form+"dropout")
	}
	return &ops.Dialect{IsOriginOf: isPaddle, Builders: t.builders, Controls: controls}
}

// isPaddle knows PIR by its types, and a ProgramDesc by its named slots.
func isPaddle(p *program.Program) bool {
	named := func(s program.Slot) bool { return s.Name != "" }
	return slices.ContainsFunc(p.Ops, func(op *program.Op) bool {
		return strings.HasPrefix(op.Type, "pd_op.") || slices.ContainsFunc(op.Inputs, named)
	})
}

type table struct{ builders ops.Table }

// define adds a builder for some types of ProgramDesc and of PIR. The types are separated
// by spaces, and PIR's lack their "pd_op.". Each form has its signature, as [ops.Slots] takes it.
func (t table) define(descTypes, descSignature, pirTypes, pirSignature string, b ops.Builder) {
	t.defineDesc(descTypes, descSignature, b)
	t.definePIR(pirTypes, pirSignature, b)
}

// defineDesc is define for types that only ProgramDesc has.
func (t table) defineDesc(types, signature string, b ops.Builder) {
	t.builders.Define(types, withSlots(signature, b))
}

// definePIR is define for types that only PIR has.
func (t table) definePIR(types, signature string, b ops.Builder) {
	for name := range strings.FieldsSeq(types) {
		t.builders.Define("pd_op."+name, withSlots(signature, b))
	}
}

// withSlots is [ops.Slots] for an op that has at least one of the signature's outputs.
func withSlots(signature string, b ops.Builder) ops.Builder {
	build := ops.Slots(signature, b)
	_, outputs, _ := strings.Cut(signature, "->")
	return func(c *ops.Call) {
		// This may be another framework's op of the same name.
		if !slices.ContainsFunc(ops.Operands(c.Op.Outputs, outputs), func(k int) bool { return k >= 0 }) {
			c.NoRule("its slots are not those of Paddle's op")
		}
		c.StaleShapes = true
		build(c)
	}
}

// anyFlag reports whether any of the attributes is set.
func anyFlag(c *ops.Call, names ...string) bool { return slices.ContainsFunc(names, c.Flag) }

// attrDType returns the element type that an attribute gives by number or name.
func attrDType(c *ops.Call, name string, otherwise program.DType) program.DType {
	if text := c.AttrText(name, ""); text != "" {
		t, _ := program.ParseDType(text)
		return cmp.Or(t, otherwise)
	}
	return cmp.Or(paddletype.DType(c.AttrInt(name, -1)), otherwise)
}

func attrFloat(c *ops.Call, name string, otherwise float64) float64 {
	switch v := c.Op.Attrs[name].(type) {
	case float64:
		return v
	case int64:
		return float64(v)
	}
	return otherwise
}

// intArray returns a list of integers that an op may have as a tensor, as a list of
// tensors or as an attribute, like Paddle's IntArray. It takes the first of the named
// slots that has operands, or else the first of the named attributes, or else nil.
func intArray(c *ops.Call, names ...string) []int64 {
	for _, name := range names {
		if values, found := c.SlotSizes(name); found {
			return values
		}
	}
	for _, name := range names {
		if c.Op.Attrs[name] != nil {
			return c.AttrInts(name)
		}
	}
	return nil
}

// localArray has a rank put sizes in an intArray: in PIR's slot if the op has
// that, and otherwise in the attribute, without the slots that would overrule it.
func localArray(c *ops.Call, sizes []rule.Count, pirSlot, attr string, descSlots ...string) {
	if len(ops.Operands(c.Op.Inputs, pirSlot+"*")) > 0 {
		c.SetSlot(pirSlot, sizes...)
		return
	}
	c.RemoveSlots(descSlots...)
	c.SetAttr(attr, sizes...)
}

// axisArgument returns the dim of input 0 that an intArray names, which is 0 by default.
func axisArgument(c *ops.Call, names ...string) int {
	return c.Axis(ops.ItemOr(intArray(c, names...), 0, 0), c.Rank(0))
}

// keepOneElement gives a scalar first output the shape [1] if it is declared so, as old versions do.
func keepOneElement(c *ops.Call) {
	if out := c.Outputs[0]; out.Rank() == 0 && slices.Equal(c.Declared[0].Shape, []int64{1}) {
		out.Shape = []int64{1}
		c.Out[0].Dims = []rule.Dim{{}}
	}
}
