package infer

import (
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/ops/aten"
	"github.com/distattr/distattrd/internal/ops/onnx"
	"github.com/distattr/distattrd/internal/ops/paddle"
	"github.com/distattr/distattrd/program"
)

// dialects lists the tables in which a program's op types are looked up. The first that has a type describes it.
type dialects []*ops.Dialect

// dialectsOf has the dialects for each origin. A program that states none may mix
// the first three, as stored ones do. A new dialect needs its origin, and does not join them.
var dialectsOf = map[program.Origin]dialects{
	"":             {onnx.Dialect, aten.Dialect, paddle.Dialect},
	program.ONNX:   {onnx.Dialect},
	program.ATen:   {aten.Dialect},
	program.Paddle: {paddle.Dialect},
}

// builder returns the builder for an op type without bodies, or nil.
func (ds dialects) builder(opType string) ops.Builder {
	for _, d := range ds {
		if b := d.Builder(opType); b != nil {
			return b
		}
	}
	return nil
}

// control returns the control for an op type with bodies, or nil.
func (ds dialects) control(opType string) ops.Control {
	for _, d := range ds {
		if c := d.Controls[opType]; c != nil {
			return c
		}
	}
	return nil
}

// inPlace reports whether an op writes into its first input.
func (ds dialects) inPlace(opType string) bool {
	for _, d := range ds {
		if d.InPlace != nil && d.InPlace(opType) {
			return true
		}
	}
	return false
}
