package server_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

const allToAll = `{"shape":[2048,2048],"mesh":"x=2048","from":"[x,_]","to":"[_,x]","transfers":true}`

// hostilePlanFiles are short, and stand for far more.
func hostilePlanFiles() []string {
	aliases := func(first string, levels int, level func(alias string) string) string {
		text := "mesh: x=2\nlines:\n- &a0 " + first + "\n"
		for i := 1; i <= levels; i++ {
			text += fmt.Sprintf("- &a%d %s\n", i, level(fmt.Sprint("*a", i-1)))
		}
		return text + fmt.Sprintf("shard: {t: *a%d}\n", levels)
	}
	nested := func(depth int) func(string) string {
		return func(alias string) string { return strings.Repeat("[", depth) + alias + strings.Repeat("]", depth) }
	}
	tenfold := func(alias string) string { return "[" + strings.Repeat(alias+",", 9) + alias + "]" }
	const tensor = "mesh: x=2\ntensors: {t: 'int8[8]'}\n"
	return []string{
		aliases("x", 330, nested(9000)),
		aliases("x", 330, nested(50)),
		aliases(strings.Repeat("x", 2000), 6, tenfold),
		aliases("x", 9, tenfold),
		tensor + "shard:\n" + joined(14, "", func(i int) string {
			return fmt.Sprintf("- {match: '{t,%d{0..4000}%s}', sharding: '[x]'}\n", i, strings.Repeat("{a}", 1300))
		}),
		tensor + "sources: {t: {concat: ['{0..4000}.x']}, '*.x': {concat: ['*.{0..250}" + strings.Repeat("y", 4000) + "']}}",
		"mesh: x=4194304@1-4194303,0\ntensors: {t: 'int8[8]'}",
		"mesh: x=2048,y=2048\ntensors: {t: 'int8[200000]'}\nshard: {t: '[" + strings.Repeat("101@x*y+", 1000) + "99000@y*x]'}",
	}
}

func TestHostilePlanFilesAreRefused(t *testing.T) {
	t.Parallel()
	c := dial(t, start(t, server.Config{Budget: 0.1}).URL())
	wants := []string{"deeper than the limit of 64", "deeper than the limit of 64", "aliases add more than", "aliases add more than",
		"matching patterns", "comparing names", "mesh's ranks", "mesh's ranks"}
	for i, text := range hostilePlanFiles() {
		if len(text) > 1<<20 {
			// A tenth of a budget would refuse it for its size.
			if _, err := plan.ParseSpec([]byte(text)); err == nil || !strings.Contains(err.Error(), wants[i]) {
				t.Errorf("file %d: %v", i, err)
			}
			continue
		}
		code := connect.CodeResourceExhausted
		if strings.Contains(text, "&a0") {
			code = connect.CodeInvalidArgument
		}
		wantCode(t, errOf(c.Service().Evaluate(t.Context(), &pb.EvaluateRequest{PlanFiles: []string{text}})), code, wants[i])
		wantCode(t, errOf(c.Service().PutProgram(t.Context(), &pb.PutProgramRequest{Name: "m", PlanFile: text})), code, wants[i])
	}
}

func TestTransfersOfALargeMeshAreGivenByRank(t *testing.T) {
	t.Parallel()
	s := start(t, server.Config{})
	_, body := fetch(s.URL()+route+"PlanReshard", allToAll)
	wantAnswer(t, body, "resource_exhausted", "ask for one rank at a time")
	_, body = fetch(s.URL()+route+"PlanReshard", strings.Replace(allToAll, "{", `{"rank":7,`, 1))
	// It sends to 2,047 others, receives from as many, and keeps one element.
	wantEqual(t, 2*2047+1, strings.Count(body, "fromRank"))
}

func TestBudgetCanBeRaised(t *testing.T) {
	t.Parallel()
	const request = `{"shape":[64,64],"mesh":"x=64","from":"[x,_]","to":"[_,x]","transfers":true}`
	_, body := fetch(start(t, server.Config{Budget: 0.01}).URL()+route+"PlanReshard", request)
	wantAnswer(t, body, "resource_exhausted", "(--budget)")
	_, body = fetch(start(t, server.Config{Budget: 0.1}).URL()+route+"PlanReshard", request)
	wantEqual(t, 64*64, strings.Count(body, "fromRank"))
}

// endless takes hours to evaluate, given the budget for it.
func endless() *pb.EvaluateRequest {
	files := hostilePlanFiles()
	return &pb.EvaluateRequest{PlanFiles: slices.Repeat(files[len(files)-1:], 8)}
}

func TestCostlyReadsNeitherStarveWritesNorOutliveTheirCallers(t *testing.T) {
	t.Parallel()
	s := start(t, server.Config{Budget: 1e6, MaxPlanning: 2})
	c := dial(t, s.URL())
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	for range 2 {
		go c.Service().Evaluate(ctx, endless()) //nolint:errcheck // It is hung up on.
	}
	eventually(t, "both plan", func() bool { return metric(s.URL(), "distattr_planning") == 2 })
	wantCode(t, errOf(c.Service().Evaluate(ctx, &pb.EvaluateRequest{})),
		connect.CodeResourceExhausted, "2 reads that plan at once (--max-planning)")
	wantEqual(t, int64(1), must(c.Push(t.Context(), "m", 0, mul(), nil, nil)).Version)
	hangUp()
	eventually(t, "both stop", func() bool { return metric(s.URL(), `distattr_calls_total{code="canceled",method="Evaluate"}`) == 2 })
	wantEqual(t, 0.0, metric(s.URL(), "distattr_planning"))
}

// BenchmarkHangUp gives the longest time from hanging up on two costly calls until the server has stopped both.
func BenchmarkHangUp(b *testing.B) {
	model, spec := llama405(b)
	s := start(b, server.Config{Budget: 1e6})
	c := dial(b, s.URL())
	must(c.Push(b.Context(), "m", 0, model, spec, &client.WriteOptions{Force: true}))
	for name, req := range map[string]*pb.EvaluateRequest{
		"crafted": endless(), "405B": {Name: "m", Specs: slices.Repeat([]*plan.Spec{spec}, 4096)},
	} {
		var longest time.Duration
		for round := range 20 {
			ctx, hangUp := context.WithCancel(b.Context())
			for range 2 {
				go c.Service().Evaluate(ctx, req) //nolint:errcheck // It is hung up on.
			}
			eventually(b, "both plan", func() bool { return metric(s.URL(), "distattr_planning") == 2 })
			time.Sleep(time.Duration(100+7*round) * time.Millisecond)
			began := time.Now()
			hangUp()
			for metric(s.URL(), "distattr_planning") > 0 {
				time.Sleep(time.Millisecond)
			}
			longest = max(longest, time.Since(began))
		}
		b.ReportMetric(longest.Seconds()*1000, name+"-ms")
	}
}

func TestSlowBodiesHoldNoPlaceAndTimeOut(t *testing.T) {
	t.Parallel()
	s := start(t, server.Config{MaxPlanning: 1})
	c := dial(t, s.URL())
	answers := make(chan string)
	for _, caller := range []*http.Client{h2c(), {Transport: new(http.Transport)}} {
		for _, method := range []string{"Evaluate", "PutProgram", "GetHead"} {
			body, feed := io.Pipe()
			defer feed.Close()
			go func() {
				res, err := caller.Post(s.URL()+route+method, "application/json", body)
				if err != nil {
					answers <- err.Error()
					return
				}
				defer res.Body.Close()
				answers <- string(must(io.ReadAll(res.Body)))
			}()
			must(feed.Write([]byte("{")))
		}
	}
	upload := must(c.Service().UploadProgram(t.Context()))
	must(0, upload.Send(&pb.UploadProgramRequest{Request: &pb.PutProgramRequest{Name: "slow", Spec: oneTensor("t")}}))

	must(c.Push(t.Context(), "m", 0, mul(), nil, nil))
	must(c.Evaluate(t.Context(), "m", 1, &plan.Spec{}))
	waited := make(chan string)
	go func() {
		_, body := fetch(s.URL()+route+"WaitVersion", `{"name": "m", "afterVersion": 1, "timeoutSeconds": 600}`)
		waited <- body
	}()
	for range 6 {
		wantAnswer(t, <-answers, "unavailable", "came too slowly")
	}

	// A stream may pause for longer, and a call whose body is in may last.
	wantEqual(t, int64(1), must(upload.CloseAndReceive()).Version)
	must(c.Push(t.Context(), "m", 1, mul(), nil, nil))
	if body := <-waited; !strings.Contains(strings.ReplaceAll(body, " ", ""), `"version":"2"`) {
		t.Errorf("the long poll: %s", body)
	}
}

func TestTextsThatErrorsWouldQuoteAreCharged(t *testing.T) {
	t.Parallel()
	s := start(t, server.Config{})
	long := strings.Repeat("\x7f", 4_000_000)
	req := &pb.EvaluateRequest{Program: &pb.Program{Meshes: []*pb.Mesh{{Axes: long}}}}
	for codec, body := range map[string][]byte{"json": must(protojson.Marshal(req)), "proto": must(proto.Marshal(req))} {
		post := must(http.NewRequestWithContext(t.Context(), http.MethodPost, s.URL()+route+"Evaluate", bytes.NewReader(gzipped(body))))
		post.Header = http.Header{"Content-Type": {"application/" + codec}, "Content-Encoding": {"gzip"}}
		res := must(http.DefaultClient.Do(post))
		wantAnswer(t, string(must(io.ReadAll(io.LimitReader(res.Body, 1000)))), "resource_exhausted", "reading the request")
		res.Body.Close()
	}
}

func gzipped(data []byte) []byte {
	var out bytes.Buffer
	zw := gzip.NewWriter(&out)
	must(zw.Write(data))
	must(0, zw.Close())
	return out.Bytes()
}

func TestClientSplitsASweepThatIsOverTheBudget(t *testing.T) {
	t.Parallel()
	c := dial(t, start(t, server.Config{Budget: 0.02}).URL())
	must(c.Push(t.Context(), "m", 0, mul(), nil, nil))
	var specs []*plan.Spec
	for i := range 1000 {
		specs = append(specs, &plan.Spec{Reserve: fmt.Sprint(i)})
	}
	wantCode(t, errOf(c.Service().Evaluate(t.Context(), &pb.EvaluateRequest{Name: "m", Specs: specs})),
		connect.CodeResourceExhausted, "of the 1000 candidates, so send fewer at once")
	candidates := must(c.Evaluate(t.Context(), "m", client.Active, specs...))
	wantEqual(t, len(specs), len(candidates))
	for i, candidate := range candidates {
		wantEqual(t, int64(i), candidate.Summary.GetReserveBytes())
	}
}
