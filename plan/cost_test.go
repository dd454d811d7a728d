package plan_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// manyTensors are jobs that name each of n tensors on its own.
var manyTensors = map[string]func(n int) func(context.Context) error{
	"shard":    namedInPlanFile("shard", "model.layers.%d.weight: [x, _]"),
	"starred":  namedInPlanFile("shard", "'*.%d.weight': [x, _]"),
	"sources":  namedInPlanFile("sources", "model.layers.%d.weight: {cast: true}"),
	"override": namedInPlanFile("overrides", "model.layers.%d.weight: [x, _]"),
	"declared": func(n int) func(context.Context) error {
		return planning(nil, lines(n, "tensors", "model.layers.%d.weight: float32[8,8]")+
			lines(n, "shard", "model.layers.%d.weight: [x, _]"))
	},
	"edited": func(n int) func(context.Context) error {
		var edits []*plan.Edit
		for i := range n {
			edits = append(edits, &plan.Edit{
				Tensor: fmt.Sprintf("model.layers.%d.weight", i), TensorAttr: &distattrv1.TensorAttr{Sharding: "[x, _]"},
			})
		}
		p := must(plan.New(context.Background(), weights(n), &plan.Spec{Mesh: "x=2", Overrides: edits}))
		return func(ctx context.Context) error {
			_, err := p.Update(ctx, edits...)
			return err
		}
	},
}

func weights(n int) *program.Program {
	g := newGraph()
	for i := range n {
		g.weight(fmt.Sprintf("model.layers.%d.weight", i), 8, 8)
	}
	return g.Program
}

func lines(n int, key, format string) string {
	var text strings.Builder
	fmt.Fprintln(&text, key+":")
	for i := range n {
		fmt.Fprintf(&text, "  "+format+"\n", i)
	}
	return text.String()
}

func namedInPlanFile(key, format string) func(n int) func(context.Context) error {
	return func(n int) func(context.Context) error { return planning(weights(n), lines(n, key, format)) }
}

func planning(p *program.Program, text string) func(context.Context) error {
	return func(ctx context.Context) error {
		_, err := plan.New(ctx, p, must(plan.ParseSpec([]byte("mesh: x=2\n"+text))))
		return err
	}
}

func stepsOf(ctx context.Context, job func(context.Context) error) (int64, error) {
	ctx, b := budget.New(ctx, budget.NewPool("jobs", 1<<50, 0), func() budget.Limits {
		return budget.Limits{Steps: 1 << 50, Bytes: 1 << 50}
	})
	err := job(ctx)
	return b.Used().Steps, err
}

func TestNamingEachTensorTakesLinearSteps(t *testing.T) {
	for name, job := range manyTensors {
		if few, many := must(stepsOf(t.Context(), job(300))), must(stepsOf(t.Context(), job(3000))); many > 12*few {
			t.Errorf("%s: %d steps, and %d for ten times the tensors", name, few, many)
		}
	}
}

func BenchmarkNamingEachTensor(b *testing.B) {
	for name, job := range manyTensors {
		for _, n := range []int{1500, 15000} {
			b.Run(fmt.Sprint(name, "/", n), func(b *testing.B) {
				run := job(n)
				for b.Loop() {
					must(0, run(b.Context()))
				}
			})
		}
	}
}

func TestCancelledPlanRunsNoStep(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	// Its first step would fail, since the name is taken.
	spec := must(plan.ParseSpec([]byte("mesh: x=2\ntensors: {model.layers.0.weight: 'int8[1]'}")))
	job := func(n int) func(context.Context) error {
		return func(ctx context.Context) error {
			_, err := plan.New(ctx, weights(n), spec)
			return err
		}
	}
	few, _ := stepsOf(ctx, job(1))
	many, err := stepsOf(ctx, job(1000))
	if !errors.Is(err, context.Canceled) || many != few {
		t.Errorf("%v after %d steps, and after %d for a smaller program", err, many, few)
	}
}

func TestLastEditOfATensorWins(t *testing.T) {
	edit := func(i int, sharding string) *plan.Edit {
		e := &plan.Edit{Tensor: fmt.Sprintf("model.layers.%d.weight", i)}
		if sharding != "" {
			e.TensorAttr = &distattrv1.TensorAttr{Sharding: sharding}
		}
		return e
	}
	p := must(complete(t, weights(4), "mesh: x=2").Update(t.Context(), edit(0, "[x, _]"), edit(1, "[x, _]"), edit(2, "[x, _]")))
	p = must(p.Update(t.Context(), edit(0, "[_, _]"), edit(3, "[x, _]"), edit(1, ""), edit(3, ""), edit(0, "[_, x]")))
	var got []string
	for _, e := range p.Spec().Overrides {
		got = append(got, e.Tensor+e.TensorAttr.Sharding)
	}
	expect(t, got, "[model.layers.2.weight[x, _] model.layers.0.weight[_, x]]")
}

func TestWhatAliasesAddIsCharged(t *testing.T) {
	steps := func(item string) int64 {
		text := "lines: &a [" + strings.Repeat("1,", 100) + "]\nshapes: [" + strings.Repeat("{shape: "+item+"},", 10) + "]"
		return must(stepsOf(t.Context(), func(ctx context.Context) error {
			_, err := plan.ParseSpecContext(ctx, []byte(text))
			return err
		}))
	}
	if plain, aliased := steps("[]"), steps("*a"); aliased < 2*plain {
		t.Errorf("%d steps, and %d with aliases", plain, aliased)
	}
}
