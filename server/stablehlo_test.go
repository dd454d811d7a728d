package server_test

import (
	"os"
	"strings"
	"testing"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/web"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

func TestAModuleThroughEveryRoute(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"mlp_named", "while_cond", "shard_map"} {
		t.Run(name, func(t *testing.T) {
			ctx, url := t.Context(), start(t, server.Config{Viewer: server.Viewer()}).URL()
			c := dial(t, url)
			file := must(os.ReadFile("../testdata/stablehlo/" + name + ".mlir.gz"))
			model, spec := must(format.Read(file)), must(plan.ParseSpec([]byte("cluster: H100")))
			offline := must(plan.New(ctx, model, spec))
			want, _, err := offline.StableHLO(ctx, "")
			must(0, err)

			must(c.Push(ctx, "push", 0, model, spec, nil))
			must(c.Service().PutProgram(ctx, &pb.PutProgramRequest{Name: "file", ModelFile: file, Spec: spec, Complete: true}))
			request := &pb.PutProgramRequest{Name: "json", Program: model.Proto(), Spec: spec, Complete: true}
			fetch(url+route+"PutProgram", protojson.Format(request))
			restoredURL := start(t, server.Config{}).URL()
			restored := dial(t, restoredURL)
			must(0, restore(t, restored, must(backUp(t, c))))
			for _, name := range []string{"push", "file", "json"} {
				for method, got := range readEveryWay(t, restored, restoredURL, name) {
					if got.GetStablehlo() != model.StableHLO {
						t.Errorf("%q by %s has %d bytes of its module", name, method, len(got.GetStablehlo()))
					}
				}
				p, _, err := restored.Plan(ctx, name, 1)
				text, _, err := must(p, err).StableHLO(ctx, "")
				wantEqual(t, want, must(text, err))
				wantEqual(t, offline.Summary(), p.Summary())
			}

			lowered := must(c.RankService().GetRankProgram(ctx, &pb.GetRankProgramRequest{Name: "file", Rank: 3}))
			wantEqual(t, must(offline.Lower(3)), lowered.Program)
			for method, fields := range map[string]string{
				"GetPlan": "", "GetRank": `, "rank": 7`, "GetAttrs": `, "tensors": ["arg0"]`, "Explain": `, "tensor": "result0"`,
				"Evaluate": `, "specs": [{"mesh": "dp=2,tp=4"}]`, "Search": `, "planFile": "cluster: H100"`,
			} {
				if status, body := fetch(url+routeOf(method), `{"name": "file"`+fields+"}"); status != 200 {
					t.Errorf("%s: status %d: %s", method, status, body)
				}
			}
			for _, part := range []string{"", "timeline"} {
				if status, body := fetch(url+web.PlanPath+"?name=file&part="+part, ""); status != 200 {
					t.Errorf("the viewer's %q: status %d: %s", part, status, body)
				}
			}
		})
	}
}

func TestEditingAndRefusingModules(t *testing.T) {
	t.Parallel()
	ctx, c := t.Context(), dial(t, start(t, server.Config{}).URL())
	model := must(format.ReadFile("../testdata/stablehlo/mlp_named.mlir.gz"))
	must(c.Push(ctx, "mlp", 0, model, &plan.Spec{}, nil))
	must(c.Update(ctx, "mlp", 1, []*plan.Edit{client.Shard("params.w1", "[dp, tp]")}, nil))
	written := func(name string, version int64) (string, error) {
		p, _, err := c.Plan(ctx, name, version)
		text, _, err := must(p, err).StableHLO(ctx, "")
		return text, err
	}
	text := must(written("mlp", 2))
	if !strings.Contains(text, `tensor<64x256xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"dp"}, {"tp"}]>}`) {
		t.Errorf("the edit is not in\n%s", text)
	}
	must(c.Put(ctx, "stated", 0, model, nil, nil))
	if _, err := written("stated", 1); err == nil || !strings.Contains(err.Error(), "stored as stated") {
		t.Errorf("a program with no plan: %v", err)
	}

	put := func(text string) error {
		return errOf(c.Service().PutProgram(ctx, &pb.PutProgramRequest{Name: "bad", ModelFile: []byte(text), PlanFile: "mesh: x=2"}))
	}
	wantCode(t, put("module {\n  ?"), connect.CodeInvalidArgument, "line 2, column 3")
	wantCode(t, put("ML\xefR"), connect.CodeInvalidArgument, "MLIR bytecode")
	// A few kilobytes stand for 490,000 ops, which a command would read.
	calls := func(from, to string) string {
		return "func.func @" + from + "() {\n" + strings.Repeat(to+"\n", 700) + "return\n}\n"
	}
	wantCode(t, put(calls("main", "call @f() : () -> ()")+calls("f", "my.op")), connect.CodeResourceExhausted, "budget")
}
