package plan_test

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/program"
)

func TestLongListsInOpsAreCharged(t *testing.T) {
	const n = 20_000
	withOp := func(opType string, fill func(*program.Op)) *program.Program {
		g := newGraph().input("x", 4).input("other", 5).ints("ones", slices.Repeat([]int64{1}, 256)...)
		g.Vars = append(g.Vars, &program.Var{Name: "y", Unranked: true})
		fill(g.AddOp(opType).In("X", "x").Out("Out", "y"))
		return g.Program
	}
	// Each loop goes through its body twice, since its value changes shape.
	loops := withOp("many", func(op *program.Op) {
		for range n {
			op.AddBlock("")
		}
	})
	for range 8 {
		body := &program.Block{
			Vars:    []*program.Var{{Name: "arg", Unranked: true}},
			Inputs:  []string{"arg"},
			Outputs: []string{"x", "other"},
			Ops:     loops.Ops[1:],
		}
		loop := &program.Op{Type: "pd_op.while", Blocks: []*program.Block{body}}
		loops.Ops = append(loops.Ops[:1:1], loop.In("", "x", "x").Out("", "y"))
	}
	for name, p := range map[string]*program.Program{
		"axes":     withOp("unsqueeze2", func(op *program.Op) { op.Set("axes", make([]int64, n)) }),
		"operands": withOp("reshape2", func(op *program.Op) { op.In("ShapeTensor", slices.Repeat([]string{"ones"}, n)...) }),
		"bodies":   loops,
	} {
		ctx, _ := budget.New(t.Context(), budget.NewPool("plans", 1<<40, 0), func() budget.Limits {
			return budget.Limits{Steps: 100e6, Bytes: 1 << 40}
		})
		if err := planning(p, "")(ctx); !budget.Exceeded(err) {
			t.Errorf("%s: %.200v", name, err)
		}
	}
}

func TestExplainingAWideOpTakesLinearSteps(t *testing.T) {
	steps := func(n int) int64 {
		g, text := newGraph().input("x", 4), "y = Sum"
		for i := range n {
			g.weight(fmt.Sprint("w", i), 4)
			text += fmt.Sprint(" w", i)
		}
		p := complete(t, g.op(text+" x").Program, "mesh: x=2\nshard: {x: [x]}")
		expect(t, len(must(p.Op("0")).Attr.Inputs), n+1)
		return must(stepsOf(t.Context(), func(ctx context.Context) error {
			_, err := p.ExplainContext(ctx, "w0")
			return err
		}))
	}
	if few, many := steps(50), steps(500); few == 0 || many > 12*few {
		t.Errorf("%d steps, and %d for ten times the operands", few, many)
	}
}
