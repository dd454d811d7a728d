package server_test

import (
	"fmt"
	"os"
	"testing"

	"connectrpc.com/connect/v2"

	"github.com/distattr/distattrd/internal/plantest"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

func TestSearch(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), start(t, server.Config{})
	c := dial(t, s.URL())
	model, stored := tinyLlama()
	must(c.Push(ctx, "llama", 0, model, stored, nil))
	const job = "cluster: H100"
	spec, options := must(plan.ParseSpec([]byte(job))), plan.SearchOptions{Devices: 4, Top: 2}
	want := must(must(plan.Prepare(model)).Search(ctx, spec, options))
	wantEqual(t, want, must(c.Search(ctx, "llama", 0, spec, options)))
	for _, req := range []*pb.SearchRequest{
		{Name: "llama", Version: -1}, {Program: model.Proto()}, {ModelFile: must(os.ReadFile("../testdata/tiny-llama.onnx.gz"))},
	} {
		req.PlanFile, req.Devices, req.Top = job, 4, 2
		wantEqual(t, &pb.SearchResponse{Version: -req.Version, Result: want}, must(c.SearchService().Search(ctx, req)))
	}

	tight := &pb.SearchRequest{Program: plantest.MLP().Proto(), PlanFile: "memory: 1KiB", Devices: 2}
	if miss := must(c.SearchService().Search(ctx, tight)).Result; miss.Candidates[0].Rejected == "" {
		t.Errorf("%v fits", miss.Candidates[0])
	}

	for _, bad := range []struct{ fields, code, text string }{
		{`"name": "other"`, "not_found", `no program "other"`},
		{`"devices": 4`, "invalid_argument", "nothing to search"},
		{`"name": "llama", "program": {}`, "invalid_argument", "only one of"},
		{`"name": "llama", "spec": {}, "planFile": "{}"`, "invalid_argument", "not both"},
		{`"name": "llama", "planFile": "mseh: x=2"`, "invalid_argument", "line 1"},
		{`"name": "llama"`, "invalid_argument", "mesh"},
		{`"name": "llama", "devices": -1`, "invalid_argument", "devices is -1"},
		{`"name": "llama", "devices": 2000000000`, "invalid_argument", "4194304"},
		{`"name": "llama", "aim": "money"`, "invalid_argument", `"throughput"`},
		{`"name": "llama", "top": -1`, "invalid_argument", "top is -1"},
		{`"name": "llama", "top": 101`, "resource_exhausted", "limit of 100"},
		{`"modelFile": "AAAA"`, "invalid_argument", "model_file"},
	} {
		_, body := fetch(s.URL()+routeOf("Search"), fmt.Sprintf("{%s}", bad.fields))
		wantAnswer(t, body, bad.code, bad.text)
	}
}

func searchOfAn8BConfig() *pb.SearchRequest {
	return &pb.SearchRequest{
		ModelFile: must(os.ReadFile("../examples/llama/config.json")),
		PlanFile:  "{cluster: H100, dims: {seq: 4096}, global_batch: 512, optimizer: adamw}",
		Devices:   64,
	}
}

func TestASearchOfAn8BConfigFitsTheBudget(t *testing.T) {
	t.Parallel()
	res := must(dial(t, start(t, server.Config{}).URL()).SearchService().Search(t.Context(), searchOfAn8BConfig()))
	wantEqual(t, "", res.Result.Candidates[0].Rejected)
}

func TestASearchStopsWhenItsBudgetRunsOut(t *testing.T) {
	t.Parallel()
	_, err := dial(t, start(t, server.Config{Budget: 0.02}).URL()).SearchService().Search(t.Context(), searchOfAn8BConfig())
	wantCode(t, err, connect.CodeResourceExhausted, "budget")
}
