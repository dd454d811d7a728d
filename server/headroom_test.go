package server_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

// Real models must fit a quarter of the budget, in whatever form they come and whatever is asked of them.
func TestRealModelsStayFarWithinTheBudget(t *testing.T) {
	t.Parallel()
	read := func(path string) string { return string(must(os.ReadFile(corpus.Path(t, path)))) }
	onRanks := func(path, mesh string) string {
		return regexp.MustCompile(`(?m)^mesh: .*`).ReplaceAllString(read(path), "mesh: "+mesh)
	}
	const staged = "pipeline: {axis: pp, microbatches: 32}\noptimizer: {kind: adamw, shard: dp}\ncluster: H100\n"
	cases := [][3]string{
		{"models/llama-3.1-405b.onnx.gz", onRanks("specs/llama.yaml", "pp=16,dp=128,tp=8") + staged,
			onRanks("specs/llama.yaml", "dp=256,pp=8,tp=8") + staged},
		{"models/llama-3-8b.forward.json.gz", onRanks("specs/llama-fsdp.yaml", "rep=32,dp=512"),
			onRanks("specs/llama.yaml", "dp=2048,tp=8")},
		{"models/mixtral-8x7b.onnx.gz", read("specs/mixtral.yaml"), "mesh: dp=8"},
		{"models/bert-base.onnx.gz", read("specs/bert.yaml"), "mesh: dp=8"},
		{"models/resnet-50.named.onnx", read("specs/resnet.yaml"), "mesh: dp=8"},
		{"torch/qwen3-8b.joint.json.gz", read("torch/qwen3-8b.pp.yaml"), read("torch/qwen3-8b.64.yaml")},
		{"torch/qwen3.joint.json.gz", read("torch/qwen3.2d.yaml"), read("torch/qwen3.hsdp.yaml")},
		{"torch/qwen3moe.joint.json.gz", read("torch/moe.ep.yaml"), read("torch/moe.dp.yaml")},
		{"torch/dsv3.fwd.json.gz", read("torch/moe.ep.yaml"), read("torch/dsv3.tp.yaml")},
	}
	for _, path := range must(filepath.Glob(corpus.Path(t, "others", "*.plan.json"))) {
		name := "others/" + filepath.Base(path)
		cases = append(cases, [3]string{strings.TrimSuffix(name, ".plan.json"), read(name), read(name)})
	}
	s := start(t, server.Config{Budget: 0.25, Viewer: http.NotFoundHandler()})
	c := dial(t, s.URL())
	for i, row := range cases {
		t.Run(filepath.Base(row[0]), func(t *testing.T) {
			name, file := fmt.Sprint("m", i), []byte(read(row[0]))
			ok := func(_ any, err error) {
				t.Helper()
				if err != nil {
					t.Error(err)
				}
			}
			ctx, rpc := t.Context(), c.Service()
			ok(rpc.PutProgram(ctx, &pb.PutProgramRequest{Name: name, ModelFile: file, PlanFile: row[1], Complete: true, Force: true}))
			ok(c.Push(ctx, name, 1, must(format.Read(file)), must(plan.ParseSpec([]byte(row[2]))), &client.WriteOptions{Force: true}))
			from, to := &pb.VersionRef{Name: name, Version: 1}, &pb.VersionRef{Name: name, Version: 2}
			ok(rpc.Diff(ctx, &pb.DiffRequest{From: from, To: to}))
			ok(rpc.GetTransfers(ctx, &pb.GetTransfersRequest{From: from, To: to, Rank: new(int32(0))}))
			ok(rpc.Evaluate(ctx, &pb.EvaluateRequest{Name: name, PlanFiles: row[1:]}))
			for _, call := range [][2]string{
				{"GetRank", ""}, {"GetProgram", ""}, {"GetPlan", `, "tensors": true, "collectives": true`},
				{"GetRankProgram", `, "backward": true`}, {"GetRankProgram", `, "backward": true, "listing": true`},
			} {
				request := fmt.Sprintf(`{"name": %q, "version": 1%s}`, name, call[1])
				if status, body := fetch(s.URL()+routeOf(call[0]), request); status != 200 {
					t.Errorf("%s: %s", call[0], body)
				}
			}
			if status, body := fetch(s.URL()+"/viewer/plan?version=1&name="+name, ""); status != 200 {
				t.Errorf("the viewer: %s", body)
			}
			if status, body := fetch(s.URL()+"/viewer/plan?part=program&rank=0&version=1&name="+name, ""); status != 200 {
				t.Errorf("the viewer's program: %s", body)
			}
			if strings.Contains(row[1], "cluster:") {
				if status, body := fetch(s.URL()+"/viewer/plan?part=timeline&version=1&name="+name, ""); status != 200 {
					t.Errorf("the viewer's timeline: %s", body)
				}
			}
		})
	}
}

// The costliest real input for its size: a trillion quantised parameters in 17 KB, which names 187,000 sources.
func TestStackedExpertsFitTheBudget(t *testing.T) {
	t.Parallel()
	const layer = `  model.layers.N.mlp.experts.w13.weight: float8_e4m3fn[384,4096,7168]
  model.layers.N.mlp.experts.w13.weight_scale_inv: float32[384,32,56]
  model.layers.N.mlp.experts.w2.weight: float8_e4m3fn[384,7168,2048]
  model.layers.N.mlp.experts.w2.weight_scale_inv: float32[384,56,16]
`
	layers := joined(61, "", func(i int) string { return strings.ReplaceAll(layer, "N", fmt.Sprint(i)) })
	text := "tensors:\n" + layers + `shard: {"*": [ep, _, _]}
sources:
  "*.experts.w13.weight*": {stack: ["*.experts.{0..383}.gate_up.weight*"]}
  "*.gate_up.weight*": {concat: ["*.{gate,up}_proj.weight*"]}
  "*.experts.w2.weight*": {stack: ["*.experts.{0..383}.down_proj.weight*"]}
`
	rpc := dial(t, start(t, server.Config{}).URL()).Service()
	for _, mesh := range []string{"dp=16,ep=128", "dp=32,ep=64"} {
		must(rpc.PutProgram(t.Context(), &pb.PutProgramRequest{Name: "m", PlanFile: text + "mesh: " + mesh, Complete: true}))
	}
	from, to := &pb.VersionRef{Name: "m", Version: 1}, &pb.VersionRef{Name: "m", Version: 2}
	wantEqual(t, 4*61, len(must(rpc.GetTransfers(t.Context(), &pb.GetTransfersRequest{From: from, To: to, Rank: new(int32(5))})).Tensors))
}

// A plan file that lists a checkpoint compresses 25-fold, and so earns little.
func TestALongPlanFileMayBeCompressed(t *testing.T) {
	t.Parallel()
	text := "mesh: tp=8\nshard: {'*': [tp, _]}\ntensors:\n" + joined(15_000, "", func(i int) string {
		return fmt.Sprintf("  model.layers.%d.mlp.experts.%d.down_proj.weight: bfloat16[2048,7168]\n", i/256, i%256)
	})
	body := gzipped(must(proto.Marshal(&pb.PutProgramRequest{Name: "m", PlanFile: text, Complete: true})))
	post := must(http.NewRequestWithContext(t.Context(), http.MethodPost,
		start(t, server.Config{}).URL()+route+"PutProgram", bytes.NewReader(body)))
	post.Header = http.Header{"Content-Type": {"application/proto"}, "Content-Encoding": {"gzip"}}
	res := must(http.DefaultClient.Do(post))
	defer res.Body.Close()
	if res.StatusCode != http.StatusOK {
		t.Errorf("%s", must(io.ReadAll(res.Body)))
	}
}
