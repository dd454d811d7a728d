package infer

import (
	"slices"
	"testing"

	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/ops/aten"
	"github.com/distattr/distattrd/internal/ops/onnx"
	"github.com/distattr/distattrd/internal/ops/paddle"
	"github.com/distattr/distattrd/program"
)

func withOp(opset int, opType, slot string) *program.Program {
	p := &program.Program{ONNXOpset: opset}
	p.AddOp(opType).In(slot, "x")
	return p
}

func TestTheOriginsDialectIsAskedFirst(t *testing.T) {
	for name, c := range map[string]struct {
		program *program.Program
		want    *ops.Dialect
	}{
		"ONNX":                 {withOp(18, "Relu", ""), onnx.Dialect},
		"ONNX with an ATen op": {withOp(18, "aten.relu.default", ""), onnx.Dialect},
		"ONNX with no opset":   {withOp(0, "Relu", ""), onnx.Dialect},
		"torch.export":         {withOp(0, "aten.relu.default", "self"), aten.Dialect},
		"ProgramDesc":          {withOp(0, "relu", "X"), paddle.Dialect},
		"PIR":                  {withOp(0, "pd_op.relu", ""), paddle.Dialect},
	} {
		if got := allDialects.of(c.program); got[0] != c.want || len(got) != len(allDialects) {
			t.Errorf("%s: dialect %d comes first of %d", name, slices.Index(allDialects, got[0]), len(got))
		}
	}
}

func TestDialectsMayShareAName(t *testing.T) {
	var used int
	dialect := func(opset int) *ops.Dialect {
		return &ops.Dialect{
			IsOriginOf: func(p *program.Program) bool { return p.ONNXOpset == opset },
			Builders:   ops.Table{"add": func(*ops.Call) { used = opset }},
		}
	}
	both := dialects{dialect(1), dialect(2)}
	for _, opset := range []int{1, 2} {
		both.of(withOp(opset, "add", "")).builder("add")(nil)
		if used != opset {
			t.Errorf("a program of dialect %d got the builder of %d", opset, used)
		}
	}
}
