package server_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect/v2"

	"github.com/distattr/distattrd/client"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

// watcher returns a function that checks a watch's next events.
func watcher(t *testing.T, c *client.Client, name string, after int64) func(want ...string) {
	next, stop := iter.Pull2(c.Watch(t.Context(), name, after))
	t.Cleanup(stop)
	return func(want ...string) {
		t.Helper()
		for _, want := range want {
			e, err, _ := next()
			if got := fmt.Sprintf("%s %s %d", e.Head.Name, e.Kind, e.Version); err != nil || got != want {
				t.Fatalf("got %q (%v), want %q", got, err, want)
			}
		}
	}
}

func TestWatch(t *testing.T) {
	t.Parallel()
	clients, ctx := twoServers(t), t.Context()
	put := func(name string) { must(clients[0].Put(ctx, name, client.Any, nil, oneTensor("w"), nil)) }
	expect := watcher(t, clients[1], "m", client.Latest)
	expect("m current 0")
	put("other")
	put("m")
	put("m")
	put("m")
	expect("m committed 1", "m committed 2", "m committed 3")
	must(0, clients[0].Activate(ctx, "m", 1))
	expect("m activated 1")
	watcher(t, clients[1], "m", 1)("m committed 2", "m committed 3")
	watcher(t, clients[1], "m", 3)("m current 0")

	all := watcher(t, clients[1], "", client.Latest)
	all("other current 0", "m current 0")
	must(0, clients[0].Delete(ctx, "m", false))
	expect("m deleted 0")
	all("m deleted 0")
	put("m")
	expect("m committed 4")
	all("m committed 4")
	watcher(t, clients[1], "m", 0)("m committed 4")
}

func TestLongPoll(t *testing.T) {
	t.Parallel()
	s, ctx := start(t, server.Config{}), t.Context()
	c := dial(t, s.URL())
	must(c.Put(ctx, "m", 0, nil, oneTensor("w"), nil))
	idle := must(c.Service().WaitVersion(ctx, &pb.WaitVersionRequest{Name: "m", AfterVersion: 1, TimeoutSeconds: 1}))
	wantEqual(t, []any{true, int64(1)}, []any{idle.TimedOut, idle.Version})

	during := func(req *pb.WaitVersionRequest, change func()) *pb.WaitVersionResponse {
		answer := make(chan *pb.WaitVersionResponse)
		go func() { answer <- must(c.Service().WaitVersion(ctx, req)) }()
		eventually(t, "the poll waits", func() bool { return metric(s.URL(), "distattr_watchers") == 1 })
		change()
		return <-answer
	}
	second := during(&pb.WaitVersionRequest{Name: "m", AfterVersion: 1}, func() { must(c.Put(ctx, "m", 1, nil, oneTensor("w"), nil)) })
	back := during(&pb.WaitVersionRequest{Name: "m", AfterVersion: 2, Revision: &second.Head.Revision}, func() {
		must(0, c.Activate(ctx, "m", 1))
	})
	wantEqual(t, []any{false, int64(2), false, int64(1)}, []any{second.TimedOut, second.Version, back.TimedOut, back.Head.Active})
}

func TestShutdownDrainsAndClientsMoveOn(t *testing.T) {
	t.Parallel()
	config, ctx := server.Config{Root: newRoot()}, t.Context()
	first := start(t, config)
	direct := dial(t, first.URL())
	upload := must(direct.Service().UploadProgram(ctx))
	must(0, upload.Send(&pb.UploadProgramRequest{Request: mulRequest()}))

	// The second address is down at first, so the watch settles on the first.
	config.Listen = freeAddr()
	roaming := dial(t, first.URL()+","+config.Listen)
	expect := watcher(t, roaming, "mul", 0)
	expect("mul current 0")
	// This follows the upload on one connection, so the server has then begun both.
	raw := must(direct.Service().Watch(ctx, &pb.WatchRequest{Name: "mul"}))
	must(raw.Receive())

	stopped := make(chan error)
	go func() { stopped <- first.Shutdown(context.Background()) }()
	wantCode(t, errOf(raw.Receive()), connect.CodeUnavailable, "shutting down")
	wantEqual(t, int64(1), must(upload.CloseAndReceive()).Version)
	must(0, <-stopped)

	start(t, config)
	must(roaming.Put(ctx, "mul", 1, mul(), nil, nil))
	expect("mul committed 1", "mul committed 2")
}

func TestHeadEditedByHand(t *testing.T) {
	t.Parallel()
	root, ctx := newRoot(), t.Context()
	c := dial(t, start(t, server.Config{Root: root}).URL())
	must(c.Put(ctx, "fine", 0, mul(), nil, nil))
	must(c.Put(ctx, "m", 0, mul(), nil, nil))
	expect := watcher(t, c, "m", 0)
	expect("m committed 1")

	must(etcd.Client.Put(ctx, root+"v1/heads/m", `{"name":"m","latest":1,"active":7}`))
	expect("m damaged 0")
	wantCode(t, errOf(c.Tensor(ctx, "m", client.Active, "Y")), connect.CodeDataLoss, "distattrd repair m")
	if heads := must(c.List(ctx)); heads[0].Damage != "" || !strings.Contains(heads[1].Damage, "repair") {
		t.Errorf("listed %+v", heads)
	}
	must(c.Tensor(ctx, "fine", client.Active, "Y"))
	must(c.Service().Repair(ctx, &pb.RepairRequest{Name: "m"}))
	expect("m activated 1")
}

func TestAgentsAndStatus(t *testing.T) {
	t.Parallel()
	clients, ctx := twoServers(t), t.Context()
	c := clients[0]
	must(c.Put(ctx, "m", 0, nil, oneTensor("w"), nil))
	a := must(c.Claim(ctx, "m", []int{0, 1}, 0))
	if _, err := clients[1].Claim(ctx, "m", []int{1, 2}, 0); !errors.Is(err, client.ErrClaimed) {
		t.Fatal(err)
	}
	b := must(clients[1].Claim(ctx, "m", []int{2, 3}, 0))
	must(0, a.Report(ctx, client.Report{Version: 1, State: "ready"}))
	must(0, b.Report(ctx, client.Report{Version: 1, State: "loading"}))
	wantEqual(t, client.Status{Version: 1, Ranks: 4, Missing: []int{2, 3}}, must(c.Status(ctx, "m", client.Active)))

	// A report makes a lapsed claim again.
	must(0, b.Release(ctx))
	must(0, b.Report(ctx, client.Report{Version: 1, State: "ready"}))
	wantEqual(t, 0, len(must(c.Status(ctx, "m", client.Active)).Missing))

	must(c.Put(ctx, "m", 1, nil, oneTensor("w"), nil))
	wantEqual(t, 4, len(must(c.Status(ctx, "m", client.Active)).Missing))
	wantEqual(t, int64(0), must(c.Service().Prune(ctx, &pb.PruneRequest{Name: "m", Keep: 1})).Pruned)
	wantCode(t, c.Delete(ctx, "m", false), connect.CodeFailedPrecondition, "2 agent(s)")
	must(0, c.Delete(ctx, "m", true))
}

func TestAgentsCannotFillTheStore(t *testing.T) {
	t.Parallel()
	c, ctx := dial(t, start(t, server.Config{DataDir: t.TempDir(), EtcdQuota: 16 << 20}).URL()), t.Context()
	early := must(c.Claim(ctx, "absent", []int{0}, 0))
	wantCode(t, early.Report(ctx, client.Report{State: "waiting"}), connect.CodeNotFound, `no program "absent"`)
	must(c.Put(ctx, "m", 0, nil, oneTensor("w"), nil))
	var err error
	for rank := 0; err == nil && rank < 100; rank++ {
		err = must(c.Claim(ctx, "m", []int{rank}, time.Hour)).Report(ctx, client.Report{
			State: "failed", Detail: strings.Repeat("x", 400<<10),
		})
	}
	wantCode(t, err, connect.CodeResourceExhausted, "over the limit of 2097152 bytes")
	must(c.Put(ctx, "m", 1, nil, oneTensor("w"), nil))

	// Asking about a job stores nothing.
	job := must(c.WeightsService().WaitJob(ctx, &pb.WaitJobRequest{Name: "other", Follows: 7})).Job
	wantEqual(t, &pb.Job{}, job)
	wantCode(t, errOf(c.WeightsService().WaitJob(ctx, &pb.WaitJobRequest{Name: "m", Follows: -2})),
		connect.CodeInvalidArgument, "follows is -2")
}
