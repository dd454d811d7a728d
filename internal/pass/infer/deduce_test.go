package infer_test

import (
	"testing"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/program"
)

// afterUnknownOp returns a program in which an unknown op gives u, of no declared type, and the last op gives y.
func afterUnknownOp(y ...int64) *program.Program {
	p := &program.Program{ONNXOpset: 18}
	p.AddVar("x", program.Input, program.Float16, 2)
	p.AddVar("u", program.Activation, "").Unranked = true
	p.AddVar("y", program.Activation, program.Float16, y...)
	p.AddOp("my.Op").In("", "x").Out("", "u")
	return p
}

func TestOpsAfterAnUnknownOneKeepTheirRules(t *testing.T) {
	p := afterUnknownOp(1, 8, 100)
	p.AddVar("up", program.Parameter, program.Float16, 32, 64)
	p.AddVar("down", program.Parameter, program.Float16, 64, 100)
	for _, name := range []string{"a", "b", "c", "side"} {
		p.AddVar(name, program.Activation, "").Unranked = true
	}
	p.AddOp("MatMul").In("", "u", "up").Out("", "a")
	p.AddOp("Relu").In("", "a").Out("", "b")
	p.AddOp("Softmax").In("", "b").Out("", "c")
	p.AddOp("MatMul").In("", "c", "down").Out("", "y")
	p.AddOp("Add").In("", "u", "u").Out("", "side")
	result := run(t, p, nil)

	want := flat.Type{DType: program.Float16, Shape: []int64{1, 8, 32}}
	if got := result.Type(1); !got.Equal(want) {
		t.Errorf("u has the type %v, want %v", got, want)
	}
	for i, r := range result.Rules {
		if r.Missing != (i == 0) {
			t.Errorf("op %d lacks a rule: got %v, want %v", i, r.Missing, i == 0)
		}
	}
}

func TestATypeThatCouldBeAnotherIsNotDeduced(t *testing.T) {
	for name, addOp := range map[string]func(*program.Program) *program.Op{
		"it may be broadcast": func(p *program.Program) *program.Op {
			p.AddVar("other", program.Input, program.Float16, 1, 8)
			return p.AddOp("Add").In("", "u", "other")
		},
		"it may have any dtype": func(p *program.Program) *program.Op { return p.AddOp("Cast").In("", "u").Set("to", 10) },
		"it is reshaped":        func(p *program.Program) *program.Op { return p.AddOp("Flatten").In("", "u") },
		"it is reduced": func(p *program.Program) *program.Op {
			return p.AddOp("ReduceSum").In("", "u").Set("axes", []int64{0})
		},
	} {
		p := afterUnknownOp(1, 8)
		addOp(p).Out("", "y")
		if got := run(t, p, nil).Type(1); got.Known() {
			t.Errorf("%s, but u got the type %v", name, got)
		}
	}
}
