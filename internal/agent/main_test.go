package agent_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/gpu/cuda"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/gpu/host"
	"github.com/distattr/distattrd/internal/agent"
	"github.com/distattr/distattrd/internal/cli"
	"github.com/distattr/distattrd/internal/weights/weightstest"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/server"
)

// The test binary is also the command, so that tests can run and kill real agents.
func TestMain(m *testing.M) {
	if os.Getenv("DISTATTR_TEST_COMMAND") != "" {
		os.Exit(cli.Main())
	}
	os.Exit(m.Run())
}

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A node is a server, a checkpoint of the tensors a and b, and the settings of an agent for them.
type node struct {
	*testing.T
	agent.Config
	ctx          context.Context
	url, dataDir string
	stopServer   func()
	standIn      *gputest.StandIn
	events       chan client.Report
}

func newNode(t *testing.T, device string) *node {
	if runtime.GOOS != "linux" {
		t.Skip("agents need Linux")
	}
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	t.Cleanup(cancel)
	dir := t.TempDir()
	n := &node{T: t, ctx: ctx, url: "http://127.0.0.1:0", dataDir: filepath.Join(dir, "data"), events: make(chan client.Report, 1000)}
	n.startServer()
	t.Cleanup(func() { n.stopServer() })
	n.Config = agent.Config{Client: must(client.New(n.url, client.Options{})), Name: "m", Ranks: []int{0, 1}, Device: device,
		Weights: filepath.Join(dir, "w.safetensors"), SaveDir: filepath.Join(dir, "saves"),
		SocketDir: filepath.Join(dir, strings.Repeat("long", 30)),
		Log:       slog.New(slog.DiscardHandler), Events: func(r client.Report) { n.events <- r }}
	t.Cleanup(n.Client.Close)
	if device == "cuda" {
		n.standIn = gputest.NewStandIn(t, gputest.Options{Devices: 2})
		n.Driver = n.standIn.Path
	}
	n.save(0)
	return n
}

// startServer starts it at the address that it had, if any.
func (n *node) startServer() {
	s := must(server.Start(n.ctx, server.Config{Listen: strings.TrimPrefix(n.url, "http://"), DataDir: n.dataDir}))
	n.url, n.stopServer = s.URL(), sync.OnceFunc(func() { must(0, s.Shutdown(context.Background())) })
}

func eachDevice(t *testing.T, test func(n *node)) {
	for _, device := range []string{"host", "cuda"} {
		t.Run(device, func(t *testing.T) { test(newNode(t, device)) })
	}
}

// save writes a checkpoint in which a counts from first, b from first+10 and e from first+20.
func (n *node) save(first int64) {
	weightstest.Write(n.T, n.Weights, weightstest.Counting("a", first, 2, 2), weightstest.Counting("b", first+10, 2, 2),
		weightstest.Counting("e", first+20, 3))
}

// push stores a version with a cut by rows, b as given, and a cache of so many bytes.
func (n *node) push(b string, cache int) {
	n.pushSpec(fmt.Sprintf(`{mesh: tp=2, shard: {a: [tp, _], b: %s},
tensors: {cache: "state uint8[%d]", a: "parameter int32[2,2]", b: "parameter int32[2,2]"}}`, b, cache))
}

func (n *node) pushSpec(text string) int64 {
	return must(n.Client.Push(n.ctx, "m", client.Any, nil, must(plan.ParseSpec([]byte(text))), nil)).Version
}

// start runs the agent until stop is called, or the test ends.
func (n *node) start() (stop func()) { return n.startWith(n.Config) }

func (n *node) startWith(c agent.Config) (stop func()) {
	ctx, cancel := context.WithCancel(n.ctx)
	done := make(chan error)
	go func() { done <- agent.Run(ctx, c) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil {
			n.Errorf("the agent failed: %v", err)
		}
	})
	n.Cleanup(stop)
	return stop
}

// expect waits for the agent to reach a state, whose detail must hold some text.
func (n *node) expect(version int64, state, detail string) client.Report {
	n.Helper()
	for {
		select {
		case r := <-n.events:
			if r.Version != version || r.State == "loading" {
				continue
			}
			if r.State != state || !strings.Contains(r.Detail, detail) {
				n.Fatalf("got %+v, want %s with %q", r, state, detail)
			}
			return r
		case <-n.ctx.Done():
			n.Fatalf("version %d never became %s", version, state)
		}
	}
}

// awaitFreed returns once the stand-in driver has no memory left.
func (n *node) awaitFreed() {
	for bytes, _ := n.standIn.Live(); bytes > 0; bytes, _ = n.standIn.Live() {
		must(0, n.ctx.Err())
		time.Sleep(10 * time.Millisecond)
	}
}

// A worker has a rank mapped.
type worker struct {
	*client.Attachment
	n       *node
	manager *gpu.Manager
	region  *gpu.Region
	close   func()
}

func (n *node) attach(opts client.AttachOptions) *worker { return n.attachRank(1, opts) }

func (n *node) attachRank(rank int, opts client.AttachOptions) *worker {
	opts.SocketDir = n.SocketDir
	return n.mapped(must(client.Attach(n.ctx, "m", rank, &opts)))
}

func (n *node) mapped(a *client.Attachment) *worker {
	w := &worker{Attachment: a, n: n}
	var dev gpu.Device
	if w.Host {
		dev = must(host.Open(0, 1))
	} else {
		dev = must(must(cuda.Load(n.Driver)).Open(int(a.View.Rank)))
	}
	if !w.Host && dev.Info().UUID != w.UUID {
		n.Fatalf("rank %d is on %s, not on the GPU of its number", a.View.Rank, w.UUID)
	}
	w.manager = must(gpu.NewManager(dev, nil))
	w.region = must(w.manager.Import(w.Variables))
	w.close = sync.OnceFunc(func() { must(0, w.manager.Close()); must(0, dev.Close()); must(0, w.Close()) })
	n.Cleanup(w.close)
	return w
}

func (w *worker) addr(name string) gpu.Ptr {
	for _, t := range w.View.Tensors {
		if t.Name == name {
			return w.region.Addr().Add(t.Offset)
		}
	}
	panic("no tensor " + name)
}

// get returns the first elements of a tensor.
func (w *worker) get(name string, count int) []int64 {
	data := make([]byte, 4*count)
	must(0, w.manager.Read(data, w.addr(name)))
	return int32s(data)
}

// has checks the first elements of a tensor.
func (w *worker) has(name string, want ...int64) {
	w.n.Helper()
	if got := w.get(name, len(want)); !slices.Equal(got, want) {
		w.n.Errorf("version %d, rank %d: %s starts with %v, want %v", w.Version, w.View.Rank, name, got, want)
	}
}

func (w *worker) set(name string, values ...int64) {
	must(0, w.manager.Write(w.addr(name), weightstest.Int32s(values)))
}
