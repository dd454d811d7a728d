// Package onnx describes the ops of ONNX's default domain, in every version of its operator set, and the
// fused and quantised ops that onnxruntime adds.
package onnx

import (
	"cmp"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/onnxtype"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// Dialect has ONNX's ops, under their op_type.
var Dialect = newDialect()

func newDialect() *ops.Dialect {
	t := ops.Table{}
	defineElementwise(t)
	defineQuantization(t)
	defineReductions(t)
	defineProducts(t)
	defineConstants(t)
	defineShapes(t)
	defineIndexing(t)
	defineImages(t)
	defineNorms(t)
	defineStatistics(t)
	defineSequenceModels(t)
	lenient := ops.Table{}
	defineSignals(lenient)
	defineRegions(lenient)
	defineUnshaped(lenient)
	defineIntegerOps(lenient)
	defineFusedLayers(lenient)
	defineFusedAttention(lenient)
	defineBlockQuantized(lenient)
	for opType, b := range lenient {
		t.Define(opType, ops.Lenient(b))
	}
	t.Keeping(rule.KeepsOutput, "Exp LogSoftmax Reciprocal Relu Sigmoid Softmax Sqrt Tanh")
	t.Keeping(rule.KeepsInputsAndOutput, "Attention")
	t.Keeping(rule.KeepsNothing, "GlobalAveragePool Pad")
	t.Keeping(rule.KeepsMask, "Dropout")
	return &ops.Dialect{
		IsOriginOf: func(p *program.Program) bool { return p.ONNXOpset > 0 },
		Builders:   t,
		Meaning:    meaning,
		Controls:   map[string]ops.Control{"If": ifOp, "Loop": loop, "Scan": wholeBody, "SequenceMap": wholeBody},
	}
}

// contrib returns the types of the space-separated ops in onnxruntime's domain.
func contrib(names string) string {
	const domain = "com.microsoft."
	return domain + strings.Join(strings.Fields(names), " "+domain)
}

// hasOutput reports whether output k is there and not omitted.
func hasOutput(c *ops.Call, k int) bool { return k < len(c.Declared) && c.Declared[k] != nil }

// bindLeading binds the first dims of input k, which may be omitted or have 1 for any of them. The rest stay whole.
func bindLeading(c *ops.Call, k int, dims ...ops.Dim) {
	if c.Has(k) {
		c.BindBroadcast(k, slices.Concat(dims, c.WholeDims(c.Shape(k)[len(dims):]))...)
	}
}

// since reports whether the op follows the given version of the operator set or a newer one.
func since(c *ops.Call, version int) bool { return c.Opset == 0 || c.Opset >= version }

// attrDType returns the element type that an attribute names.
func attrDType(c *ops.Call, name string, otherwise program.DType) program.DType {
	t, _ := onnxtype.DType(c.AttrInt(name, 0))
	return cmp.Or(t, otherwise)
}

// attrAxis returns the dim of input 0 that the attribute axis names.
func attrAxis(c *ops.Call, otherwise int64) int {
	return c.Axis(c.AttrInt("axis", otherwise), c.Rank(0))
}

// inputOrAttr returns a list that newer versions have as input k and older ones as an attribute, or nil.
func inputOrAttr(c *ops.Call, k int, name string) []int64 {
	if c.Has(k) {
		return c.Ints(k)
	}
	return c.AttrInts(name)
}
