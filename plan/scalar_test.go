package plan_test

import (
	"fmt"
	"testing"

	"github.com/distattr/distattrd/program"
)

func TestOpsOnScalarsHaveRules(t *testing.T) {
	for _, c := range []struct {
		op    string
		attrs []any
		shape []int64
	}{
		{"aten.flip.default scalar", []any{"dims", []int64{0}}, nil},
		{"aten.gather.default scalar index", nil, nil},
		{"aten.scatter.src scalar index scalar", nil, nil},
		{"aten.index_select.default scalar index", nil, nil},
		{"aten.index_select.default matrix index", nil, []int64{1, 4}},
		{"aten.index_add.default matrix index row", nil, []int64{3, 4}},
		{"BatchNormalization vector one one one one", nil, []int64{4}},
		{"Mod three half", []any{"fmod", 1}, nil},
		{"softmax scalar", nil, nil},
		{"arg_max scalar", []any{"axis", -1}, nil},
		{"squeeze2 scalar", []any{"axes", []int64{0}}, nil},
		{"flatten_contiguous_range scalar", []any{"start_axis", 0}, []int64{1}},
	} {
		g := newGraph().input("scalar").input("one", 1).input("vector", 4).input("row", 1, 4).input("matrix", 3, 4).
			op("three = Constant", "value_float", 3.0).op("half = Constant", "value_float", 0.5)
		g.AddVar("index", program.Input, program.Int64)
		g.AddVar("y", program.Activation, program.Float32, c.shape...)
		op := addOp(&g.Block, "y = "+c.op, c.attrs...)
		op.Inputs[0].Name, op.Outputs[0].Name = "X", "Out"
		p, err := tryPlan(t, g.Program, "mesh: x=2")
		if err != nil {
			t.Errorf("%s: %v", c.op, err)
		} else if shape := must(p.Tensor("y")).Shape; p.Summary().OpsWithoutRule > 0 || fmt.Sprint(shape) != fmt.Sprint(c.shape) {
			t.Errorf("%s: shape %v, and warnings %q", c.op, shape, p.Warnings())
		}
	}
}
