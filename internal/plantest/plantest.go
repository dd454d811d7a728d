// Package plantest gives the tests of passes their inputs.
package plantest

import (
	"testing"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// MLP returns y = MatMul(a, down), with a = Relu(h) and h = MatMul(x, up). x and y
// have shape [8, 16], and the hidden dim has size 32.
func MLP() *program.Program {
	p := &program.Program{}
	p.AddVar("x", program.Input, program.Float32, 8, 16)
	p.AddVar("up", program.Parameter, program.Float32, 16, 32)
	p.AddVar("down", program.Parameter, program.Float32, 32, 16)
	for _, name := range []string{"h", "a", "y"} {
		p.Vars = append(p.Vars, &program.Var{Name: name, Unranked: true})
	}
	p.AddOp("MatMul").In("", "x", "up").Out("", "h")
	p.AddOp("Relu").In("", "h").Out("", "a")
	p.AddOp("MatMul").In("", "a", "down").Out("", "y")
	return p
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// File returns a plan file's text, checked.
func File(t testing.TB, text string) *planfile.File {
	t.Helper()
	spec, err := planfile.Parse(nil, []byte(text))
	check(t, err)
	file, err := planfile.Check(nil, spec, mesh.Mesh{})
	check(t, err)
	return file
}

// Finished returns a program's plan after all the passes, as it is once it has been stored.
func Finished(t testing.TB, p *program.Program, planFile string) *frozen.Plan {
	t.Helper()
	spec, err := plan.ParseSpec([]byte(planFile))
	check(t, err)
	planned, err := plan.New(t.Context(), p, spec)
	check(t, err)
	parts, err := planned.Parts()
	check(t, err)
	finished, err := frozen.Decode(flat.New(p), parts[1])
	check(t, err)
	return finished
}
