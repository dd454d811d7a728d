package server_test

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"encoding/json"
	"os"
	"strings"
	"testing"

	"connectrpc.com/connect/v2"

	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

func wantAnswer(t *testing.T, body, code, text string) {
	t.Helper()
	var got struct{ Code, Message string }
	if err := json.Unmarshal([]byte(body), &got); err != nil || got.Code != code || !strings.Contains(got.Message, text) {
		t.Errorf("got %.400s, want %s with %q", body, code, text)
	}
}

func TestBadInputStoresNothing(t *testing.T) {
	t.Parallel()
	root := newRoot()
	s := start(t, server.Config{Root: root})
	good := string(must(os.ReadFile("../examples/curl/mul.json")))
	if status, body := fetch(s.URL()+route+"PutProgram", "\ufeff"+strings.ReplaceAll(good, "\n", "\r\n")); status != 200 {
		t.Fatalf("with a BOM and CRLF: %s", body)
	}
	before := keysUnder(t, root)
	put := func(from, to string) string {
		return strings.Replace(strings.NewReplacer(`"mul-first"`, `""`, `"ifVersion": 0`, `"ifVersion": 1`).Replace(good), from, to, 1)
	}
	for _, c := range []struct{ method, body, code, text string }{
		{"PutProgram", good[:200], "invalid_argument", "unexpected EOF"},
		{"PutProgram", put(`"sharding"`, `"shardng"`), "invalid_argument", `unknown field "shardng"`},
		{"PutProgram", put(`[_, x]`, `[_, z]`), "invalid_argument", `"z"`},
		{"PutProgram", put(`[x, y]`, `[x, x]`), "invalid_argument", `"Out"`},
		{"PutProgram", put(`[_, x]`, `[x]`), "invalid_argument", `"Y"`},
		{"PutProgram", put(`"x=2,y=4"`, `"x=2,y=4", "processIds": [0,1,2,3,4,5,6,6]`), "invalid_argument", "6"},
		{"PutProgram", put(`[784, 100]`, `[4611686018427387904, 4]`), "invalid_argument", `"Y"`},
		{"PutProgram", put(`["Z"]`, `["Zed"]`), "invalid_argument", `"Zed"`},
		{"PutProgram", put(`"ifVersion": 1`, `"ifVersion": 7`), "aborted", "version 7 is not the latest (1)"},
		{"PutProgram", put(`"name": "mul"`, `"name": "../heads/x"`), "invalid_argument", "program name"},
		{"PutProgram", put(`"requestId": ""`, `"requestId": "a/b"`), "invalid_argument", "request id"},
		{"PutProgram", put(`"requestId": ""`, `"message": "`+strings.Repeat("x", 5000)+`"`), "resource_exhausted", "bytes of message"},
		{"PutProgram", `{"name": "mul"}`, "invalid_argument", "nothing to store"},
		{"PutProgram", `{"name": "mul", "planFile": "mesh: x=2,y=4\nshards: {}"}`, "invalid_argument", "line 2"},
		{"PutProgram", `{"name": "mul", "planFile": "mesh: x=2,y=4\nshard: {nope: [x]}"}`, "invalid_argument", "nope"},
		{"UpdateAttrs", `{"name": "mul"}`, "invalid_argument", "edits is empty"},
		{"UpdateAttrs", `{"name": "other", "edits": [{"tensor": "Y"}]}`, "not_found", `no program "other"`},
		{"UpdateAttrs", `{"name": "mul", "edits": [{"tensor": "Y", "tensorAttr": {}}, {"tensor": "W", "tensorAttr": {}}]}`,
			"not_found", `"W"`},
		{"UpdateAttrs", `{"name": "mul", "edits": [{"tensor": "Y", "tensorAttr": {"sharding": "[q, _]"}}]}`, "invalid_argument", `"q"`},
		{"Activate", `{"name": "mul", "version": 2}`, "not_found", "the latest is 1"},
		{"Prune", `{"name": "mul"}`, "invalid_argument", "at least 1"},
		{"GetRank", `{"name": "mul", "rank": 8}`, "not_found", "0-7"},
		{"GetRank", `{"name": "mul", "version": -2}`, "invalid_argument", "-1 for the latest"},
		{"GetRankProgram", `{"name": "mul"}`, "invalid_argument", "stored as stated"},
		{"GetRankProgram", `{"name": "other"}`, "not_found", `no program "other"`},
		{"WaitVersion", `{"name": "mul", "timeoutSeconds": 601}`, "invalid_argument", "600"},
		{"ClaimRanks", `{"name": "mul", "agent": "a"}`, "invalid_argument", "at least one rank"},
		{"Report", `{"name": "mul", "agent": "a", "report": {"state": "ready"}}`, "not_found", "no claim"},
		{"Diff", `{"from": {"name": "mul"}}`, "invalid_argument", "both from and to"},
		{"PlanReshard", `{"mesh": "x=2", "shape": [4], "from": "[x]", "to": "[y]"}`, "invalid_argument", "to: "},
		{"NoSuchMethod", `{}`, "unimplemented", ""},
	} {
		_, body := fetch(s.URL()+cmp.Or(routeOf(c.method), route+c.method), c.body)
		wantAnswer(t, body, c.code, c.text)
	}
	wantEqual(t, before, keysUnder(t, root))
}

func TestLimits(t *testing.T) {
	t.Parallel()
	s := start(t, server.Config{MaxWatchers: 1})
	c := dial(t, s.URL())

	var bomb bytes.Buffer
	zw := gzip.NewWriter(&bomb)
	must(zw.Write(bytes.Repeat([]byte(" "), 5<<20)))
	zw.Close()
	_, body := fetch(s.URL()+route+"GetHead", bomb.String(), "Content-Encoding", "gzip")
	wantAnswer(t, body, "resource_exhausted", "4194304")

	_, body = fetch(s.URL()+route+"WaitVersion", `{"name": "m"}`+strings.Repeat(" ", 5000))
	wantAnswer(t, body, "resource_exhausted", "4096")
	_, body = fetch(s.URL()+route+"Evaluate", strings.Repeat(bomb.String(), 4), "Content-Encoding", "gzip")
	wantAnswer(t, body, "resource_exhausted", "256 times its size")

	_, body = fetch(s.URL()+route+"PutProgram", `{"program":`+strings.Repeat(`{"ops":[{"blocks":[`, 60))
	wantAnswer(t, body, "resource_exhausted", "100 levels of nesting")
	_, body = fetch(s.URL()+route+"PutProgram", `{"program":{"ops":[`+strings.Repeat("{},", 1<<22))
	wantAnswer(t, body, "resource_exhausted", "objects in one message")
	deep := &pb.Op{}
	for range 60 {
		deep = &pb.Op{Blocks: []*pb.Block{{Ops: []*pb.Op{deep}}}}
	}
	wantCode(t, errOf(c.Service().PutProgram(t.Context(), &pb.PutProgramRequest{Name: "m", Program: &pb.Program{Ops: []*pb.Op{deep}}})),
		connect.CodeResourceExhausted, "levels of nesting")

	strided := &plan.Spec{Mesh: "tp=2", Shard: []*plan.ShardPattern{{Match: "*", Sharding: "[tp(blocks=3000000)]"}},
		Tensors: []*plan.DeclaredTensor{{Name: "a", Type: "int8[6000000]"}, {Name: "b", Type: "int8[6000000]"}}}
	must(c.Put(t.Context(), "strided", 0, nil, strided, nil))
	wantCode(t, errOf(c.Service().GetRank(t.Context(), &pb.GetRankRequest{Name: "strided"})), connect.CodeResourceExhausted, "ranges")

	ctx, cancel := context.WithCancel(t.Context())
	watch := must(c.Service().Watch(ctx, &pb.WatchRequest{Name: "m"}))
	must(watch.Receive())
	wantCode(t, errOf(c.Service().WaitVersion(ctx, &pb.WaitVersionRequest{Name: "m"})), connect.CodeResourceExhausted, "1 watchers")
	cancel()
	eventually(t, "the watcher leaves", func() bool { return metric(s.URL(), "distattr_watchers") == 0 })
	wantEqual(t, int64(1), must(c.Put(t.Context(), "m", 0, mul(), nil, nil)).Version)
}
