package agent_test

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/gpu/gputest"
	"github.com/distattr/distattrd/internal/agent"
	"github.com/distattr/distattrd/internal/weights/weightstest"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

func TestNewVersionIsFilledFromTheRunningOne(t *testing.T) {
	eachDevice(t, func(n *node) {
		n.start()
		n.push("[tp, _]", 8)
		old := n.attach(client.AttachOptions{})
		old.has("a", 2, 3)
		old.has("b", 12, 13)
		old.set("cache", 77)

		// Another checkpoint under the same name supplies nothing.
		n.save(100)
		n.push("[_, tp]", 8)
		n.expect(2, "ready", "when a worker attaches")
		old.set("b", 52)
		w := n.attach(client.AttachOptions{})
		w.has("a", 2, 3)
		w.has("b", 11, 13)
		n.attachRank(0, client.AttachOptions{}).has("b", 10, 52)
		w.has("cache", 77)
		w.set("a", 0)
		old.has("a", 2, 3)
		old.has("b", 52, 13)
		// Rank 0's cache has never been filled, so there is nothing of it to keep.
		if r := n.expect(2, "ready", "3 shard(s) kept"); !slices.Equal(r.Held, []int64{1}) {
			n.Errorf("it holds %v besides, want version 1", r.Held)
		}
		n.attach(client.AttachOptions{Version: 1}).has("b", 52, 13)

		// A rollback does not go back to the memory of that version, though that is still held.
		w.set("b", 61, 63)
		must(0, n.Client.Activate(n.ctx, "m", 1))
		n.expect(1, "ready", "")
		back := n.attach(client.AttachOptions{Version: 1})
		back.has("b", 52, 63)
		back.has("a", 0, 3)
	})
}

func TestWaitsForWorkersWhereBothDoNotFit(t *testing.T) {
	eachDevice(t, func(n *node) {
		n.MemoryLimit = 6 << 20
		n.push("[tp, _]", 3<<20)
		n.start()
		w := n.attach(client.AttachOptions{})
		w.set("cache", 77)

		for i, b := range [][]int64{{11, 13}, {12, 13}} {
			version := int64(i + 2)
			n.push([]string{"[_, tp]", "[tp, _]"}[i], 3<<20)
			n.expect(version, "waiting", "waiting for the workers to detach")
			brief, cancel := context.WithTimeout(n.ctx, 100*time.Millisecond)
			_, err := client.Attach(brief, "m", 0, &client.AttachOptions{SocketDir: n.SocketDir})
			if !errors.Is(err, context.DeadlineExceeded) {
				n.Errorf("a new worker got %v", err)
			}
			cancel()
			w.has("cache", 77)
			w.close()
			w = n.attach(client.AttachOptions{Version: version})
			w.has("cache", 77)
			w.has("a", 2, 3)
			w.has("b", b...)
		}

		// The same layout needs no more memory.
		n.push("[tp, _]", 3<<20)
		n.expect(4, "ready", "the same memory as version 3")
	})
}

func TestFailedVersionLeavesTheOldWhole(t *testing.T) {
	eachDevice(t, func(n *node) {
		n.MemoryLimit = 4 << 20
		n.push("[tp, _]", 8)
		stop := n.start()
		n.expect(1, "ready", "loaded 32 B")
		n.push("[tp, _]", 5<<20)
		n.expect(2, "failed", "would not fit even in place of the old version")
		must(0, os.Rename(n.Weights, n.Weights+".away"))
		n.pushSpec(`{mesh: tp=2, tensors: {b: "parameter int32[2,2]", c: "parameter int32[2,2]"}, sources: {c: a}, shard: {b: [_, tp]}}`)
		n.expect(3, "ready", "")
		n.pushSpec(`{mesh: tp=2, tensors: {b: "parameter int32[2,2]", c: "parameter int32[2,2]", e: "parameter int32[3]"}, ` +
			`sources: {c: a}}`)
		n.expect(4, "failed", `the running version cannot supply tensor "e"`)
		w := n.attach(client.AttachOptions{})
		w.has("b", 11, 13)
		w.has("c", 0, 1, 2, 3)
		w.close()

		// It tries again by itself.
		must(0, os.Rename(n.Weights+".away", n.Weights))
		w = n.attach(client.AttachOptions{After: 3})
		w.has("e", 20, 21, 22)
		w.close()
		stop()
		if n.standIn != nil {
			if bytes, objects := n.standIn.Live(); bytes != 0 || objects != 0 {
				n.Errorf("%d bytes and %d driver objects are left", bytes, objects)
			}
		}
	})
}

func TestWorkersOutliveServerAndAgent(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	stop := n.start()
	for len(must(n.Client.Status(n.ctx, "m", 1)).Missing) > 0 {
		time.Sleep(10 * time.Millisecond)
	}
	if info := must(os.Stat(filepath.Join(n.SocketDir, "m.1.sock"))); info.Mode().Perm() != 0o600 {
		t.Errorf("the socket has mode %v", info.Mode())
	}
	n.stopServer()
	w := n.attach(client.AttachOptions{})
	stop()
	w.has("a", 2, 3)
}

func TestDeletingFreesNothingUnderAWorker(t *testing.T) {
	n := newNode(t, "cuda")
	n.push("[tp, _]", 8)
	n.start()
	w := n.attach(client.AttachOptions{})
	must(0, n.Client.Delete(n.ctx, "m", true))
	n.expect(0, "waiting", "no active version")
	w.has("a", 2, 3)
	w.close()
	n.awaitFreed()
}

func TestOutlastsTheAbsenceOfItsProgram(t *testing.T) {
	n := newNode(t, "host")
	n.TTL = 2 * time.Second
	n.start()
	n.push("[tp, _]", 8)
	n.expect(1, "ready", "")
	must(0, n.Client.Delete(n.ctx, "m", true))
	n.expect(0, "waiting", "no active version")
	// The server refuses its reports, but it keeps its claim.
	time.Sleep(2 * n.TTL)
	if _, err := n.Client.Claim(n.ctx, "m", n.Ranks, 0); !errors.Is(err, client.ErrClaimed) {
		t.Errorf("claiming its ranks: %v", err)
	}
	n.push("[tp, _]", 8)
	n.attach(client.AttachOptions{Version: 2}).has("a", 2, 3)
}

func TestWritesTheProgramsConstants(t *testing.T) {
	n, prog := newNode(t, "host"), &program.Program{}
	prog.AddVar("c", program.Const, program.Int32, 2, 2).Value = weightstest.Int32s([]int64{1, 2, 3, 4})
	prog.AddVar("d", program.Buffer, program.Int32).Value = weightstest.Int32s([]int64{5})
	must(n.Client.Put(n.ctx, "m", 0, prog, must(plan.ParseSpec([]byte("{mesh: tp=2, shard: {c: [_, tp]}}"))), nil))
	n.start()
	w := n.attach(client.AttachOptions{})
	w.has("c", 2, 4)
	w.has("d", 5)
}

func TestRanksAndDevices(t *testing.T) {
	n := newNode(t, "cuda")
	n.push("[tp, _]", 8)
	broken := gputest.NewStandIn(t, gputest.Options{InitError: 100}).Path
	var warnings strings.Builder
	n.Once, n.Log = true, slog.New(slog.NewTextHandler(&warnings, nil))
	for want, change := range map[string]func(c *agent.Config){
		"0 cuda:0 1 cuda:1":        func(c *agent.Config) { c.Ranks = nil },
		"1 cuda:0":                 func(c *agent.Config) { c.Ranks, c.NodeRank, c.RanksPerNode = nil, 1, 1 },
		"0 cuda:1 1 cuda:1":        func(c *agent.Config) { c.Devices = []int{1, 1} },
		"0 host 1 host":            func(c *agent.Config) { c.Device, c.Driver = "auto", broken },
		"CUDA_ERROR_NO_DEVICE":     func(c *agent.Config) { c.Driver = broken },
		"there is no node 1":       func(c *agent.Config) { c.Ranks, c.NodeRank = nil, 1 },
		"rank 2 not found":         func(c *agent.Config) { c.Ranks = []int{2} },
		"rank 0 is named twice":    func(c *agent.Config) { c.Ranks = []int{0, 0} },
		"visible ones are 0 to 1":  func(c *agent.Config) { c.Devices = []int{0, 2} },
		"1 devices for 2 ranks":    func(c *agent.Config) { c.Devices = []int{0} },
		"version 1: rank 0 on cud": func(c *agent.Config) { c.MemoryLimit = 1 << 20 },
	} {
		c, got := n.Config, ""
		c.Events = func(r client.Report) {
			for _, rank := range r.Ranks {
				got += " " + string(rune('0'+rank.Rank)) + " " + rank.Device
			}
		}
		change(&c)
		if err := agent.Run(n.ctx, c); err == nil && got != " "+want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("got %q and %v, want %s", got, err, want)
		}
	}
	if !strings.Contains(warnings.String(), "using host memory") {
		t.Errorf("falling back was not said: %s", &warnings)
	}

	n.Once = false
	n.start()
	n.expect(1, "ready", "")
	if err := agent.Run(n.ctx, n.Config); err == nil || !strings.Contains(err.Error(), "another agent on this machine") {
		t.Errorf("a second agent here got %v", err)
	}
	n.SocketDir = t.TempDir()
	if err := agent.Run(n.ctx, n.Config); !errors.Is(err, client.ErrClaimed) {
		t.Errorf("a second agent elsewhere got %v", err)
	}
}

func TestDriverCallsDoNotGrowWithTensors(t *testing.T) {
	n := newNode(t, "cuda")
	n.Once, n.Weights = true, ""
	var calls []int64
	for _, count := range []int{1, 1, 500} {
		prog := &program.Program{}
		for i := range count {
			prog.AddVar(strings.Repeat("w", i+1), program.Parameter, program.Float32, 100)
		}
		must(n.Client.Put(n.ctx, "m", client.Any, prog, &plan.Spec{Mesh: "tp=2"}, nil))
		before := n.standIn.Calls()
		must(0, agent.Run(n.ctx, n.Config))
		calls = append(calls, n.standIn.Calls()-before)
	}
	if calls[1] != calls[2] {
		t.Errorf("one tensor takes %d calls, and 500 take %d", calls[1], calls[2])
	}
}

func TestDiagnose(t *testing.T) {
	d := agent.Diagnose(gputest.NewStandIn(t, gputest.Options{Devices: 2}).Path, t.TempDir())
	if len(d.Devices) != 2 || d.Devices[1].Problem+d.CudaProblem+d.HostProblem+d.SocketProblem != "" {
		t.Errorf("with two GPUs: %v", d)
	}
	d = agent.Diagnose(gputest.NewStandIn(t, gputest.Options{Lacks: 103}).Path, t.TempDir())
	if d.Devices[0].Problem == "" {
		t.Errorf("with a GPU that cannot export: %v", d)
	}
	d = agent.Diagnose(filepath.Join(t.TempDir(), "absent.so"), t.TempDir())
	if !strings.Contains(d.CudaProblem, "cannot load") {
		t.Errorf("with no driver: %v", d)
	}
}
