package infer_test

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/program"
)

// chain returns a program that passes x, of shape [4, 4], through ops of the given types into a, b, c and so on.
func chain(opTypes ...string) *program.Program {
	p := &program.Program{}
	last := p.AddVar("x", program.Input, program.Float32, 4, 4)
	for i, opType := range opTypes {
		next := p.AddVar(string(rune('a'+i)), program.Activation, program.Float32, 4, 4)
		p.AddOp(opType).In("X", last.Name).Out("Out", next.Name)
		last = next
	}
	return p
}

func run(t *testing.T, p *program.Program, custom map[string]*ops.Custom) *infer.Result {
	t.Helper()
	g := flat.New(p)
	var declared []flat.Type
	for _, v := range g.Vars {
		declared = append(declared, flat.Type{DType: v.DType, Shape: v.Shape, Unranked: v.Unranked})
	}
	result, err := infer.Run(nil, g, declared, custom)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func TestTypesFollowFromInputsAndFoldedConstants(t *testing.T) {
	p := &program.Program{}
	p.AddVar("x", program.Input, program.Float16, 4, 6)
	for _, name := range []string{"transposed", "shape", "y"} {
		p.AddVar(name, program.Activation, "").Unranked = true
	}
	p.AddOp("Transpose").In("", "x").Out("", "transposed")
	p.AddOp("Shape").In("", "transposed").Out("", "shape")
	p.AddOp("Reshape").In("", "x", "shape").Out("", "y")
	result := run(t, p, nil)

	want := []flat.Type{
		{DType: program.Float16, Shape: []int64{4, 6}},
		{DType: program.Float16, Shape: []int64{6, 4}},
		{DType: program.Int64, Shape: []int64{2}},
		{DType: program.Float16, Shape: []int64{6, 4}},
	}
	for v := range want {
		if diff := cmp.Diff(want[v], result.Type(int32(v))); diff != "" {
			t.Errorf("%s: -want +got:\n%s", p.Vars[v].Name, diff)
		}
	}
	if len(result.Types) != 3 || !slices.Equal(result.Static, []bool{false, false, true, false}) {
		t.Errorf("got types %v and constants %v, want three types and only the shape constant", result.Types, result.Static)
	}
}

func TestOpsThatAreAlikeShareARule(t *testing.T) {
	rules := run(t, chain("Relu", "Softmax", "Relu"), nil).Rules
	if rules[0] != rules[2] || rules[0].ID != 0 || rules[1].ID != 1 {
		t.Errorf("got the rules %d, %d and %d, want 0, 1 and 0", rules[0].ID, rules[1].ID, rules[2].ID)
	}
}

func TestAProgramMayMixFrameworks(t *testing.T) {
	custom, err := ops.ParseCustom(nil, "m n -> m n")
	if err != nil {
		t.Fatal(err)
	}
	for _, opset := range []int{0, 18} {
		p := chain("Relu", "aten.relu_.default", "relu", "my.op")
		p.ONNXOpset = opset
		result := run(t, p, map[string]*ops.Custom{"my.op": custom})
		for i, r := range result.Rules {
			if r.Missing {
				t.Errorf("with opset %d, %s has no rule", opset, p.Ops[i].Type)
			}
		}
		if len(result.InPlace) != 1 {
			t.Errorf("with opset %d, the writes are %v; only ATen's op writes in place", opset, result.InPlace)
		}
	}
}

func TestOpsetChoosesTheRule(t *testing.T) {
	// Hardmax normalises over the dims from its axis on until version 13, and over that axis alone since.
	for opset, wantWhole := range map[int]bool{11: true, 13: false, 0: false} {
		p := chain("Hardmax")
		p.Ops[0].Set("axis", 0)
		p.ONNXOpset = opset
		r := run(t, p, nil).Rules[0]
		if whole := r.Factors[r.In[0].Dims[1].Factors[0]].Whole; whole != wantWhole {
			t.Errorf("in opset %d, dim 1 stays whole: got %v, want %v", opset, whole, wantWhole)
		}
	}
}
