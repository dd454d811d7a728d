package server_test

import (
	"testing"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

func TestFrontendHasItsProgramCompleted(t *testing.T) {
	t.Parallel()
	c, ctx := dial(t, start(t, server.Config{}).URL()), t.Context()
	p := mul()
	p.Ops[0].DistAttr = nil
	must(c.Push(ctx, "m", 0, p, &plan.Spec{Rules: []*plan.OpRule{{OpType: "mul", Rule: "m k, k n -> m n; sum k"}}}, nil))
	if op := must(c.Op(ctx, "m", 1, "product")); len(op.Reshards) == 0 || len(op.Attr.GetInputs()) != 2 {
		t.Errorf("the three shardings contradict each other, yet the op is %v", op)
	}
	for name, want := range map[string]string{"X": "[x, _]", "Y": "[_, x]", "Out": "[x, y]"} {
		wantEqual(t, want, must(c.Tensor(ctx, "m", 1, name)).Sharding)
	}
	wantEqual(t, p.Proto(), must(c.Service().GetProgram(ctx, &pb.GetProgramRequest{Name: "m", Submitted: true})).Program)

	// With Y cut as Out is, completing it again leaves the product nothing to move.
	must(c.Update(ctx, "m", 1, []*plan.Edit{client.Shard("Y", "[_, y]")}, nil))
	wantEqual(t, 0, len(must(c.Op(ctx, "m", 2, "product")).Reshards))
}

// The server, working from what it has stored, answers as the package does.
func TestPlannerCallsMatchTheLibrary(t *testing.T) {
	t.Parallel()
	config, ctx := server.Config{Root: newRoot()}, t.Context()
	writer, c := dial(t, start(t, config).URL()), dial(t, start(t, config).URL())
	p, spec := tinyLlama()
	_, other := tinyLlama()
	other.Mesh = "dp=1,tp=2"
	other.ProcessIds = "4-5"
	must(writer.Push(ctx, "a", 0, p, spec, nil))
	must(writer.Push(ctx, "b", 0, p, other, nil))
	a, b := must(plan.New(ctx, p, spec)), must(plan.New(ctx, p, other))

	candidates := must(c.Evaluate(ctx, "a", client.Active, other, &plan.Spec{Mesh: "tp=0"}, spec))
	wantEqual(t, []*plan.Summary{b.Summary(), nil, a.Summary()}, []*plan.Summary{
		candidates[0].Summary, candidates[1].Summary, candidates[2].Summary,
	})
	if candidates[1].Rejected == "" || must(c.Head(ctx, "a")).Latest != 1 {
		t.Error("a bad candidate must be rejected, and none stored")
	}

	const weight = "model.layers.0.mlp.down_proj.weight"
	wantEqual(t, must(a.Explain(weight)), must(c.Service().Explain(ctx, &pb.ExplainRequest{
		Name: "a", Subject: &pb.ExplainRequest_Tensor{Tensor: weight},
	})).Explanation)
	wantEqual(t, must(a.ExplainCollective(0)), must(c.Service().Explain(ctx, &pb.ExplainRequest{
		Name: "a", Subject: &pb.ExplainRequest_Collective{},
	})).Explanation)
	wantEqual(t, a.Collectives(), must(c.Service().GetPlan(ctx, &pb.GetPlanRequest{Name: "a", Collectives: true})).Collectives)
	wantEqual(t, must(plan.Diff(ctx, a, b)), must(c.Service().Diff(ctx, &pb.DiffRequest{
		From: &pb.VersionRef{Name: "a"}, To: &pb.VersionRef{Name: "b"},
	})).Diff)
	for _, rank := range []int{0, 5, plan.AllRanks} {
		wantEqual(t, must(b.TransfersFrom(ctx, a, rank)), must(c.Transfers(ctx, client.Ref{Name: "a"}, client.Ref{Name: "b"}, rank)))
	}

	req := &pb.PlanReshardRequest{Shape: []int64{8, 8}, Mesh: "x=4", From: "[x, _]", To: "[_, x]"}
	from := must(distattr.ParseLayout(mesh.MustParse("x=4"), req.Shape, req.From))
	to := must(distattr.ParseLayout(mesh.MustParse("x=4"), req.Shape, req.To))
	wantEqual(t, must(plan.Reshard(ctx, from, to, program.Float32, 0)), must(c.Service().PlanReshard(ctx, req)).Reshard)
	req.Transfers, req.Rank = true, new(int32(2))
	wantEqual(t, must(plan.Transfers(ctx, from, to, program.Float32, 2)), must(c.Service().PlanReshard(ctx, req)).Reshard)
}

// Binary answers are put together from encodings that are kept and shared.
func TestKeptAnswersMatchTheLibrary(t *testing.T) {
	t.Parallel()
	c, ctx := dial(t, start(t, server.Config{}).URL()), t.Context()
	p, spec := tinyLlama()
	spec.Pipeline = &plan.Pipeline{Axis: "pp"}
	for latest, grid := range []string{"pp=2,dp=2,tp=2", "pp=2,dp=2,tp=3"} {
		spec.Mesh = grid
		version := must(c.Push(ctx, "m", int64(latest), p, spec, nil)).Version
		want := must(plan.New(ctx, p, spec))
		for range 2 {
			for _, rank := range want.Ranks() {
				got := must(c.Service().GetRank(ctx, &pb.GetRankRequest{Name: "m", Rank: int32(rank)}))
				wantEqual(t, &pb.GetRankResponse{Version: version, View: must(want.Rank(rank))}, got)
			}
			for _, name := range []string{"lm_head.weight", "input_ids"} {
				got := must(c.Service().GetAttrs(ctx, &pb.GetAttrsRequest{Name: "m", Tensors: []string{name}}))
				wantEqual(t, &pb.GetAttrsResponse{Version: version, Tensors: []*pb.TensorInfo{must(want.Tensor(name))}}, got)
			}
		}
	}
}
