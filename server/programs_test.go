package server_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

// twoServers returns clients of two servers on one store.
func twoServers(t *testing.T) [2]*client.Client {
	c := server.Config{Root: newRoot()}
	return [2]*client.Client{dial(t, start(t, c).URL()), dial(t, start(t, c).URL())}
}

func TestRacingConditionalWriters(t *testing.T) {
	t.Parallel()
	clients := twoServers(t)
	for latest := range int64(4) {
		var wins, winner atomic.Int64
		var wg sync.WaitGroup
		for i := range 8 {
			wg.Go(func() {
				p := mul()
				p.Ops[1].Set("writer", i)
				_, err := clients[i%2].Put(t.Context(), "m", latest, p,
					&plan.Spec{Tensors: oneTensor(fmt.Sprint("w", i)).Tensors}, &client.WriteOptions{Message: fmt.Sprint(i)})
				if err == nil {
					wins.Add(1)
					winner.Store(int64(i))
				} else if !errors.Is(err, client.ErrConflict) {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		wantEqual(t, int64(1), wins.Load())
		for _, c := range clients {
			p, version, err := c.Plan(t.Context(), "m", client.Active)
			must(0, err)
			who := winner.Load()
			wantEqual(t, []any{latest + 1, who, fmt.Sprint("w", who), fmt.Sprint(who)},
				[]any{version, p.Program().Ops[1].Attrs["writer"], p.Spec().Tensors[0].Name, must(c.History(t.Context(), "m"))[0].Message})
		}
	}
}

func TestConcurrentEditsAreAllKept(t *testing.T) {
	t.Parallel()
	clients, spec := twoServers(t), &plan.Spec{Mesh: "tp=4"}
	for i := range 12 {
		spec.Tensors = append(spec.Tensors, oneTensor(fmt.Sprint("w", i)).Tensors...)
	}
	must(clients[0].Put(t.Context(), "m", 0, nil, spec, nil))
	var wg sync.WaitGroup
	for i := range 12 {
		wg.Go(func() {
			edits := []*plan.Edit{client.Shard(fmt.Sprint("w", i), "[tp, _]")}
			if i%3 == 0 {
				must(clients[i%2].Modify(t.Context(), "m", nil, func(int64) ([]*plan.Edit, error) { return edits, nil }))
			} else {
				must(clients[i%2].Update(t.Context(), "m", client.Any, edits, nil))
			}
		})
	}
	wg.Wait()
	p, version, err := clients[1].Plan(t.Context(), "m", client.Latest)
	if err != nil || version != 13 || len(p.Spec().Overrides) != 12 {
		t.Fatalf("version %d, %v", version, err)
	}

	// Its own plan file keeps the edits; the first would drop them.
	must(clients[0].Put(t.Context(), "m", 13, nil, p.Spec(), nil))
	wantCode(t, errOf(clients[0].Put(t.Context(), "m", 14, nil, spec, nil)),
		connect.CodeFailedPrecondition, "12 edit(s) that this plan file would drop")
	must(clients[0].Put(t.Context(), "m", 14, nil, spec, &client.WriteOptions{Replace: true}))
	wantEqual(t, "[_, _]", must(clients[1].Tensor(t.Context(), "m", client.Active, "w0")).Sharding)
}

func TestRetryAppliesOnce(t *testing.T) {
	t.Parallel()
	clients, ctx := twoServers(t), t.Context()
	first := must(clients[0].Put(ctx, "m", client.Any, mul(), nil, &client.WriteOptions{RequestID: "put"}))
	edits := []*plan.Edit{client.Shard("Y", "[y, _]")}
	must(clients[0].Update(ctx, "m", 1, edits, &client.WriteOptions{RequestID: "edit"}))
	rollBack := &pb.ActivateRequest{Name: "m", Version: 1, RequestId: "back"}
	must(clients[0].Service().Activate(ctx, rollBack))
	must(0, clients[0].Activate(ctx, "m", 2))

	c := clients[1]
	wantEqual(t, first, must(c.Put(ctx, "m", client.Any, mul(), nil, &client.WriteOptions{RequestID: "put"})))
	wantEqual(t, int64(2), must(c.Update(ctx, "m", 1, edits, &client.WriteOptions{RequestID: "edit"})).Version)
	wantEqual(t, int64(1), must(c.Service().Activate(ctx, rollBack)).Active)
	if h := must(c.Head(ctx, "m")); h.Latest != 2 || h.Active != 2 {
		t.Errorf("after the repeats: %+v", h)
	}
	other := mul()
	other.Ops[1].Type = "my.other"
	wantCode(t, errOf(c.Put(ctx, "m", client.Any, other, nil, &client.WriteOptions{RequestID: "put"})),
		connect.CodeInvalidArgument, "already used")
}

func TestPlanThatDoesNotFitNeedsForce(t *testing.T) {
	t.Parallel()
	c, spec := dial(t, start(t, server.Config{}).URL()), oneTensor("w")
	spec.Memory = "100B"
	if _, err := c.Push(t.Context(), "m", 0, nil, spec, nil); !errors.Is(err, client.ErrDoesNotFit) {
		t.Fatal(err)
	}
	wantEqual(t, "no", must(c.Push(t.Context(), "m", 0, nil, spec, &client.WriteOptions{Force: true})).Summary.Fits)
}

func TestProgramTravelsInParts(t *testing.T) {
	t.Parallel()
	c, p := dial(t, start(t, server.Config{}).URL()), mul()
	for i := range 6 {
		p.AddOp("my.table").In("in", "Z").Set("data", bytes.Repeat([]byte{byte(i)}, 900<<10))
	}
	whole := p.Proto()
	up := must(c.Service().UploadProgram(t.Context()))
	must(0, up.Send(&pb.UploadProgramRequest{
		Request: &pb.PutProgramRequest{Name: "m"}, Part: &pb.Program{Meshes: whole.Meshes, Vars: whole.Vars},
	}))
	for ops := range slices.Chunk(whole.Ops, 2) {
		must(0, up.Send(&pb.UploadProgramRequest{Part: &pb.Program{Ops: ops}}))
	}
	must(up.CloseAndReceive())

	down, got := must(c.Service().DownloadProgram(t.Context(), &pb.DownloadProgramRequest{Name: "m"})), &pb.Program{}
	for {
		msg, err := down.Receive()
		if errors.Is(err, io.EOF) {
			break
		}
		if size := proto.Size(must(msg, err)); size > 4<<20 {
			t.Errorf("a part of %d bytes is more than clients take by default", size)
		}
		proto.Merge(got, msg.Part)
	}
	if !proto.Equal(whole, got) {
		t.Error("the program came back changed")
	}
}

func TestVersionIsLoadedOnceAndForgottenWhenPruned(t *testing.T) {
	t.Parallel()
	config, ctx := server.Config{Root: newRoot()}, t.Context()
	writer, cold := dial(t, start(t, config).URL()), start(t, config)
	p, spec := tinyLlama()
	must(writer.Put(ctx, "m", 0, p, spec, nil))
	reader := dial(t, cold.URL())
	var wg sync.WaitGroup
	for i := range 64 {
		wg.Go(func() {
			if view, _, err := reader.Rank(ctx, "m", client.Active, i%4); err != nil || int(view.Rank) != i%4 {
				t.Error(view.GetRank(), err)
			}
		})
	}
	wg.Wait()
	wantEqual(t, 1.0, metric(cold.URL(), "distattr_version_loads_total"))

	must(writer.Put(ctx, "m", 1, nil, spec, nil))
	wantEqual(t, int64(1), must(writer.Service().Prune(ctx, &pb.PruneRequest{Name: "m", Keep: 1})).Pruned)
	eventually(t, "the other server stops serving version 1", func() bool {
		_, _, err := reader.Rank(ctx, "m", 1, 0)
		return errors.Is(err, client.ErrNotFound)
	})
}

func TestCacheIsBounded(t *testing.T) {
	t.Parallel()
	const limit = 100 << 10
	s := start(t, server.Config{CacheBytes: limit})
	c := dial(t, s.URL())
	for i := range int64(20) {
		must(c.Put(t.Context(), "m", i, nil, oneTensor(fmt.Sprint("w", i+1)), nil))
	}
	if size := metric(s.URL(), "distattr_cache_bytes"); size == 0 || size > limit {
		t.Errorf("the cache holds %v bytes", size)
	}
	must(c.Tensor(t.Context(), "m", 20, "w20"))
	must(c.Tensor(t.Context(), "m", 1, "w1"))
	wantEqual(t, 1.0, metric(s.URL(), "distattr_version_loads_total"))
}

// survivesRestart pushes a model, restarts the server, and looks for one
// weight's sharding with the etcdctl line that the server gives.
func survivesRestart(t *testing.T, p *program.Program, spec *plan.Spec, weight, sharding string) {
	config := server.Config{DataDir: t.TempDir(), EtcdListen: "127.0.0.1:0"}
	s := start(t, config)
	must(dial(t, s.URL()).Push(t.Context(), "llama", 0, p, spec, &client.WriteOptions{Force: true}))
	stop(s)

	s = start(t, config)
	got, _, err := dial(t, s.URL()).Plan(t.Context(), "llama", client.Active)
	must(0, err)
	want := must(plan.New(t.Context(), p, spec))
	if !slices.EqualFunc(must(want.Parts()), must(got.Parts()), bytes.Equal) ||
		!bytes.Equal(must(want.Program().MarshalBinary()), must(got.Program().MarshalBinary())) {
		t.Error("the stored plan differs from one made offline")
	}

	if _, err := exec.LookPath("etcdctl"); err != nil {
		t.Skip("etcdctl is not on PATH; make test builds it")
	}
	out, err := exec.Command("sh", "-c", s.Etcdctl()+" | grep -F "+weight).CombinedOutput()
	if err != nil || strings.Count(string(out), "\n") != 1 || !strings.Contains(string(out), `"sharding":"`+sharding+`"`) {
		t.Errorf("etcdctl and grep gave %s (%v)", out, err)
	}
}

func TestTinyLlamaSurvivesRestart(t *testing.T) {
	t.Parallel()
	p, spec := tinyLlama()
	survivesRestart(t, p, spec, "layers.1.self_attn.o_proj.weight", "[_, tp]")
}

func Test405BSurvivesRestart(t *testing.T) {
	t.Parallel()
	p, spec := llama405(t)
	survivesRestart(t, p, spec, "layers.77.self_attn.k_proj.weight", "[tp:8, _]")
}
