package server_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	rpc "github.com/distattr/distattrd/proto/distattr/v1/distattrv1connect"
	"github.com/distattr/distattrd/server"
)

// Each benchmark alternates with its baseline and reports medians, so one
// iteration is a whole measurement.

var force = &client.WriteOptions{Force: true}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

func millis(work func()) float64 {
	runtime.GC()
	start := time.Now()
	work()
	return float64(time.Since(start)) / 1e6
}

func alternate(rounds int, works ...func() float64) []float64 {
	samples := make([][]float64, len(works))
	for range rounds {
		for i, work := range works {
			samples[i] = append(samples[i], work())
		}
	}
	var medians []float64
	for _, s := range samples {
		medians = append(medians, median(s))
	}
	return medians
}

// spread makes n calls from 64 callers.
func spread(n int, call func(i int)) {
	var next atomic.Int64
	var wg sync.WaitGroup
	for range 64 {
		wg.Go(func() {
			for i := int(next.Add(1)); i <= n; i = int(next.Add(1)) {
				call(i - 1)
			}
		})
	}
	wg.Wait()
}

// bare is the least that a Connect server can be: an empty call, a constant
// answer, and a relay of one etcd watch. It has no interceptor and does not compress.
type bare struct {
	rpc.UnimplementedProgramServiceHandler
	mu      sync.Mutex
	streams []chan *pb.WatchResponse
	attrs   atomic.Pointer[pb.GetAttrsResponse]
}

func (s *bare) GetAttrs(context.Context, *pb.GetAttrsRequest) (*pb.GetAttrsResponse, error) {
	return s.attrs.Load(), nil
}

func (*bare) ReleaseRanks(context.Context, *pb.ReleaseRanksRequest) (*pb.ReleaseRanksResponse, error) {
	return &pb.ReleaseRanksResponse{}, nil
}

func (s *bare) Watch(ctx context.Context, _ *pb.WatchRequest, stream rpc.ProgramServiceWatchServerStream) error {
	events := make(chan *pb.WatchResponse, 16)
	s.mu.Lock()
	s.streams = append(s.streams, events)
	s.mu.Unlock()
	for event := (&pb.WatchResponse{}); stream.Send(event) == nil; {
		select {
		case event = <-events:
		case <-ctx.Done():
			return nil
		}
	}
	return nil
}

func startBare(b *testing.B) (*bare, string) {
	s, methods, mux := &bare{}, connect.NewServer(), http.NewServeMux()
	rpc.RegisterProgramServiceHandler(methods, s)
	connecthttp.Mount(mux, methods, connecthttp.WithCompressMinBytes(1<<30))
	web, listener := &http.Server{Handler: mux, Protocols: new(http.Protocols)}, must(net.Listen("tcp", "127.0.0.1:0"))
	web.Protocols.SetUnencryptedHTTP2(true)
	go web.Serve(listener) //nolint:errcheck // It ends at Close.
	b.Cleanup(func() { web.Close() })
	return s, "http://" + listener.Addr().String()
}

func generated(url string) rpc.ProgramServiceClient {
	return rpc.NewProgramServiceClient(connect.NewClient(connecthttp.NewTransport(h2c(), url)))
}

func BenchmarkTensorAttr(b *testing.B) {
	p, spec := llama405(b)
	s, ctx := start(b, server.Config{}), b.Context()
	must(dial(b, s.URL()).Push(ctx, "m", 0, p, spec, force))
	constant, bareURL := startBare(b)
	ours, empty := generated(s.URL()), generated(bareURL)
	var requests []*pb.GetAttrsRequest
	for _, v := range p.Vars {
		if v.Role == program.Parameter {
			requests = append(requests, &pb.GetAttrsRequest{Name: "m", Version: 1, Tensors: []string{v.Name}})
		}
	}
	constant.attrs.Store(must(ours.GetAttrs(ctx, requests[len(requests)/2])))
	const calls = 4000
	rate := func(call func(int)) func() float64 {
		return func() float64 { return calls * 1000 / millis(func() { spread(calls, call) }) }
	}
	got := alternate(15,
		rate(func(i int) { must(ours.GetAttrs(ctx, requests[i%len(requests)])) }),
		rate(func(int) { must(empty.ReleaseRanks(ctx, &pb.ReleaseRanksRequest{})) }),
		rate(func(i int) { must(empty.GetAttrs(ctx, requests[i%len(requests)])) }))
	b.ReportMetric(got[0]/got[2], "ratio-to-constant")
	b.ReportMetric(got[0], "calls/s")
	b.ReportMetric(got[1], "empty-calls/s")
	b.ReportMetric(got[0]/got[1], "ratio")
}

// The time runs from the start of the write until the last watcher has it.
func BenchmarkWatchers(b *testing.B) {
	const watchers, connections = 10000, 100
	config := server.Config{Root: newRoot()}
	s, ctx := start(b, config), b.Context()
	relay, relayURL := startBare(b)
	kv, key := must(store.Dial(ctx, store.Cluster{Endpoints: []string{etcd.Endpoint}})), newRoot()
	defer kv.Close()
	changes := kv.Watch(ctx, key)
	go func() {
		for change := range changes {
			for _, e := range change.Events {
				event := &pb.WatchResponse{Kind: string(e.Kv.Value), Version: e.Kv.Version}
				relay.mu.Lock()
				for _, events := range relay.streams {
					events <- event
				}
				relay.mu.Unlock()
			}
		}
	}()
	fanOut := func(url string, write func()) func() float64 {
		var pending sync.WaitGroup
		for range connections {
			c := generated(url)
			for range watchers / connections {
				stream := must(c.Watch(ctx, &pb.WatchRequest{Name: "m"}))
				must(stream.Receive())
				go func() {
					for want := int64(1); ; want++ {
						event, err := stream.Receive()
						if err != nil {
							return
						}
						if event.Version != want {
							b.Errorf("got version %d, want %d", event.Version, want)
						}
						pending.Done()
					}
				}()
			}
		}
		return func() float64 {
			pending.Add(watchers)
			return millis(func() {
				write()
				pending.Wait()
			})
		}
	}
	// The writer is at another server, so the version arrives through etcd's watch.
	writer := dial(b, start(b, config).URL())
	got := alternate(11,
		fanOut(s.URL(), func() { must(writer.Put(ctx, "m", client.Any, nil, oneTensor("w"), nil)) }),
		fanOut(relayURL, func() { must(kv.Put(ctx, key, strings.Repeat("x", 42))) })) // About the size of our event.
	b.ReportMetric(got[0], "ms")
	b.ReportMetric(got[1], "relay-ms")
	b.ReportMetric(got[0]/got[1], "ratio")
}

func (p *process) peakMB() float64 {
	_, rest, _ := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid)))), "VmHWM:")
	var kb float64
	must(fmt.Sscan(rest, &kb))
	return kb * 1024 / 1e6
}

// coldServer starts a server process on the shared etcd, under the default root.
func coldServer(b *testing.B) *process {
	p := (&process{child: child{Listen: freeAddr(), Etcd: []string{etcd.Endpoint}}}).launch(b)
	p.awaitListening(b)
	return p
}

func BenchmarkEveryRankFromAColdServer(b *testing.B) {
	const ranks = 16384
	p, spec := llama405(b)
	spec.Mesh = "dp=1024,tp=16"
	name := store.NewID()
	must(dial(b, start(b, server.Config{Root: store.DefaultRoot}).URL()).Push(b.Context(), name, 0, p, spec, force))
	cold, web := coldServer(b), h2c()
	cpu := metric(cold.url(), "process_cpu_seconds_total")
	var size atomic.Int64
	spread(ranks, func(rank int) {
		body := must(proto.Marshal(&pb.GetRankRequest{Name: name, Rank: int32(rank)}))
		res := must(web.Post(cold.url()+route+"GetRank", "application/proto", bytes.NewReader(body)))
		defer res.Body.Close()
		size.Add(must(io.Copy(io.Discard, res.Body)))
		if res.StatusCode != http.StatusOK {
			b.Error(res.Status)
		}
	})
	b.ReportMetric((metric(cold.url(), "process_cpu_seconds_total")-cpu)*1000/ranks, "server-cpu-ms/rank")
	b.ReportMetric(metric(cold.url(), "distattr_version_loads_total"), "loads")
	b.ReportMetric(cold.peakMB(), "server-peak-MB")
	b.ReportMetric(float64(size.Load())/ranks/1000, "KB/view")
}

// There are two baselines: planning a program that is in memory, and doing so
// after reading its file, as the plan command does.
func BenchmarkChangeOneAnnotation(b *testing.B) {
	p, spec := llama405(b)
	root, ctx := newRoot(), b.Context()
	c := dial(b, start(b, server.Config{Root: root}).URL())
	must(c.Push(ctx, "m", 0, p, spec, force))
	var added []float64
	got := alternate(11,
		func() float64 {
			before := must(etcd.Client.Get(ctx, root)).Header.Revision
			edit := client.Shard(fmt.Sprintf("model.layers.%d.mlp.up_proj.weight", len(added)), "[_, tp]")
			took := millis(func() { must(c.Update(ctx, "m", client.Any, []*plan.Edit{edit}, force)) })
			size := 0
			for _, kv := range must(etcd.Client.Get(ctx, root, clientv3.WithPrefix(), clientv3.WithMinModRev(before+1))).Kvs {
				size += len(kv.Key) + len(kv.Value)
			}
			added = append(added, float64(size)/1000)
			return took
		},
		func() float64 { return millis(func() { must(plan.New(ctx, p, spec)) }) },
		func() float64 {
			return millis(func() {
				p, spec := llama405(b)
				must(plan.New(ctx, p, spec))
			})
		})
	b.ReportMetric(got[0], "ms")
	b.ReportMetric(got[1], "plan-ms")
	b.ReportMetric(got[2], "read-and-plan-ms")
	b.ReportMetric(got[0]/got[1], "ratio")
	b.ReportMetric(slices.Max(added), "KB-added")
}

// repeated returns n copies of a program without nested blocks, side by side.
func repeated(p *program.Program, n int, tag string) *program.Program {
	out := &program.Program{ONNXOpset: p.ONNXOpset}
	for i := range n {
		rename := func(names ...string) (renamed []string) {
			for _, name := range names {
				if name != "" && (i > 0 || name != "lm_head.weight") { // The plan file has this name in full.
					name = fmt.Sprintf("%s%d.%s", tag, i, name)
				}
				renamed = append(renamed, name)
			}
			return renamed
		}
		slots := func(list []program.Slot) (renamed []program.Slot) {
			for _, s := range list {
				renamed = append(renamed, program.Slot{Name: s.Name, Vars: rename(s.Vars...)})
			}
			return renamed
		}
		for _, v := range p.Vars {
			v := *v
			v.Name, v.OriginalName, v.Aliases = rename(v.Name)[0], rename(v.OriginalName)[0], rename(v.Aliases...)
			out.Vars = append(out.Vars, &v)
		}
		for _, op := range p.Ops {
			op := *op
			op.Name, op.Scope, op.Inputs, op.Outputs = rename(op.Name)[0], rename(op.Scope)[0], slots(op.Inputs), slots(op.Outputs)
			out.Ops = append(out.Ops, &op)
		}
		out.Inputs, out.Outputs = append(out.Inputs, rename(p.Inputs...)...), append(out.Outputs, rename(p.Outputs...)...)
	}
	return out
}

// Each round pushes a graph that etcd has not seen to one new server, and gets
// it from another. Memory is the larger of their peaks.
func BenchmarkTenTimesTheOps(b *testing.B) {
	p, spec := llama405(b)
	var peaks [2][]float64
	round := func(copies int, peaks *[]float64) func() float64 {
		return func() float64 {
			name := store.NewID()
			graph, to, from := repeated(p, copies, name[:4]), coldServer(b), coldServer(b)
			defer to.kill()
			defer from.kill()
			took := millis(func() {
				must(dial(b, to.url()).Push(b.Context(), name, 0, graph, spec, force))
				if got, _, err := dial(b, from.url()).Plan(b.Context(), name, 1); err != nil ||
					len(got.Program().Ops) != copies*len(p.Ops) {
					b.Fatal(err)
				}
			})
			*peaks = append(*peaks, max(to.peakMB(), from.peakMB()))
			return took
		}
	}
	got := alternate(5, round(10, &peaks[0]), round(1, &peaks[1]))
	b.ReportMetric(got[0], "ms")
	b.ReportMetric(got[1], "405B-ms")
	b.ReportMetric(got[0]/got[1], "time-ratio")
	b.ReportMetric(median(peaks[0]), "server-peak-MB")
	b.ReportMetric(median(peaks[0])/median(peaks[1]), "memory-ratio")
}
