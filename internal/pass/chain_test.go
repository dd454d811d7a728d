package pass_test

import (
	"fmt"
	"testing"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/annotate"
	"github.com/distattr/distattrd/internal/pass/bind"
	"github.com/distattr/distattrd/internal/pass/bucket"
	"github.com/distattr/distattrd/internal/pass/dataflow"
	"github.com/distattr/distattrd/internal/pass/declare"
	"github.com/distattr/distattrd/internal/pass/grad"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/pass/lower"
	"github.com/distattr/distattrd/internal/pass/memory"
	"github.com/distattr/distattrd/internal/pass/operands"
	"github.com/distattr/distattrd/internal/pass/optimizer"
	"github.com/distattr/distattrd/internal/pass/pipeline"
	"github.com/distattr/distattrd/internal/pass/place"
	"github.com/distattr/distattrd/internal/pass/spmd"
	"github.com/distattr/distattrd/internal/plantest"
	"github.com/distattr/distattrd/internal/sharded"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// contents writes out all that a later pass could change of a program, spare capacity included.
func contents(p lowered.Program) string {
	text := fmt.Sprint(p.Extras[:cap(p.Extras)], p.Meshes[:cap(p.Meshes)], p.Places[:cap(p.Places)], p.Routes[:cap(p.Routes)],
		p.VarPlaces[:cap(p.VarPlaces)], p.Origins[:cap(p.Origins)], p.OperandPlaces, p.OpMeshes,
		p.Values[:cap(p.Values)], p.Code[:cap(p.Code)], p.Updates[:cap(p.Updates)], p.Inputs, p.Results)
	for _, in := range p.Code {
		text += fmt.Sprint(in.Move, in.Derivative)
	}
	return text
}

func collectives(p lowered.Program) (all []string) {
	listed := p.Sharded(nil)
	for c := range listed.Collectives {
		all = append(all, fmt.Sprint(c.Step().Kind, " ", p.TensorOf(c.Reshard)))
	}
	return all
}

// Each pass's result is checked only after all have run, which shows that no later one changed it.
func TestEachPassOnThreeOps(t *testing.T) {
	g := flat.New(plantest.MLP())
	file := plantest.File(t, `{mesh: "pp=2,dp=2,tp=2", pipeline: pp, optimizer: sgd, shard: {x: [dp, _], up: [_, tp], down: [tp, _]}}`)
	var unchanged []func()
	keep := func(pass string, p lowered.Program) {
		before := contents(p)
		unchanged = append(unchanged, func() {
			if after := contents(p); after != before {
				t.Errorf("the result of %s was\n%s\nand is now\n%s", pass, before, after)
			}
		})
	}

	bound := must(bind.Run(nil, g, file))
	typed := must(infer.Run(nil, g, bound.Types, bound.Rules))
	flow := dataflow.Run(nil, g, typed)
	tensors := must(declare.Run(nil, g, typed.Type, file))
	stated := must(annotate.Run(nil, tensors, file, true))
	solution := must(spmd.Run(nil, spmd.Input{Graph: g, Typed: typed, Flow: flow, Stated: stated, File: file}))
	placed := must(place.Run(nil, place.Input{Tensors: tensors, Stated: stated, Solution: solution, File: file}))
	keep("place", lowered.Program{Graph: sharded.Graph{Tensors: placed}})
	staged := must(pipeline.Run(nil, pipeline.Input{Tensors: placed, Rules: typed.Rules, Stated: stated, File: file}))
	keep("pipeline", lowered.Program{Graph: sharded.Graph{Tensors: staged.Tensors}})
	whole := must(operands.Run(nil, operands.Input{
		Tensors: staged.Tensors, Typed: typed, Stated: stated, Solution: solution, Stages: staged.Stages, File: file,
	}))
	keep("operands", lowered.Program{Graph: whole.Graph})
	code := must(lower.Run(nil, lower.Input{Graph: whole.Graph, Typed: typed, Flow: flow, File: file}))
	keep("lower", code.Program)
	trained := must(optimizer.Run(nil, optimizer.Input{Program: code.Program, File: file}))
	keep("optimizer", trained.Program)
	derived := must(grad.Run(nil, grad.Input{Program: trained.Program, Typed: typed, Flow: flow, File: file}))
	keep("grad", derived)
	fused := bucket.Run(nil, bucket.Input{Program: derived, Typed: typed, MaxBytes: file.Bucket})
	keep("bucket", fused.Program)
	laidOut := must(memory.Run(nil, memory.Input{
		Program: fused.Program, Buckets: fused.Buckets, Stated: stated, Typed: typed, Stages: staged.Stages, File: file,
	}))

	for _, check := range unchanged {
		check()
	}
	h, y := g.Names["h"], g.Names["y"]
	for _, c := range []struct {
		pass      string
		got, want any
	}{
		{"bind", bound.Type(h).Known(), false},
		{"infer", typed.Type(h).Shape, "[8 32]"},
		{"dataflow", flow.Weight, "[false true true false false false]"},
		{"declare", tensors.Count(), 6},
		{"annotate", stated.Origins, "[3 4 5 0 0 0]"},
		{"spmd", solution.Layouts[solution.Vars[h]].Sharding.Text(file.Mesh), "[dp, tp]"},
		{"place", placed.Meshes[placed.PlaceOf(y).Mesh].IDsText(), "0-3"},
		{"pipeline", staged.Stages.Ops, "[[0] [0] [1]]"},
		{"pipeline", staged.Tensors.Meshes[staged.Tensors.PlaceOf(y).Mesh].IDsText(), "4-7"},
		{"operands", whole.Graph.Places[whole.Graph.OperandPlaces[g.Ops[2].OutputIndex(0)]].Text, "[dp, _] partial(tp)"},
		{"lower", collectives(code.Program), "[send a all_reduce y]"},
		{"optimizer", len(trained.Program.Updates), 2},
		{"optimizer", trained.LacksBackward, true},
		// The backward pass reaches down first.
		{"grad", collectives(derived)[2:], "[send a.grad all_reduce down.grad all_reduce up.grad]"},
		// The two gradients are on different stages.
		{"bucket", len(fused.Buckets), 0},
		// Half of a weight of 16 x 32 floats, with its gradient and its momentum.
		{"memory", laidOut.Groups[1].Held, "{1024 0 0 1024 1024}"},
	} {
		if fmt.Sprint(c.got) != fmt.Sprint(c.want) {
			t.Errorf("%s: got %v, want %v", c.pass, c.got, c.want)
		}
	}
}
