package onnx

import (
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/program"
)

// defineUnshaped adds the ops whose outputs' shapes depend on data, and those on sequences and optional values.
func defineUnshaped(t ops.Table) {
	t.Define("Compress ImageDecoder NonMaxSuppression NonZero StringNormalizer StringSplit Unique", asDeclared)
	t.Define("Optional OptionalGetElement SequenceConstruct SequenceEmpty SequenceErase SequenceInsert", asDeclared)
	t.Define("OptionalHasElement", func(c *ops.Call) { c.Give(0, program.Bool) })
	t.Define("SequenceLength", func(c *ops.Call) { c.Give(0, program.Int64) })
	t.Define("ConcatFromSequence", concatFromSequence)
}

// asDeclared describes an op that runs whole. Its outputs have a shape only if the program or plan file gives one.
func asDeclared(c *ops.Call) {
	for k := range c.Out {
		c.Out[k].Passive = true
	}
}

// concatFromSequence keeps the cuts of a tensor that is put together as it was split, but for those along that axis.
func concatFromSequence(c *ops.Call) {
	seq := c.Inputs[0].Sequence
	if seq == nil || seq.DropsAxis != c.Flag("new_axis") || attrAxis(c, 0) != seq.Axis {
		asDeclared(c)
		return
	}
	c.Along(seq.Axis)
}
