package agent_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/agent"
	"github.com/distattr/distattrd/internal/weights/weightstest"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

var current = client.AttachOptions{}

func TestWritesSurviveTheSameLayout(t *testing.T) {
	eachDevice(t, func(n *node) {
		n.GraphRegion = true
		n.push("[tp, _]", 8)
		n.start()
		for version, change := range []func(){func() { n.push("[tp, _]", 8) }, func() { must(0, n.Client.Activate(n.ctx, "m", 1)) }} {
			w := n.attach(current)
			w.set("a", 2)
			change()
			n.ready()
			other := n.attach(current)
			w.set("a", int64(30+version))
			w.close()
			other.has("a", int64(30+version))
			other.close()
			next := n.attach(current)
			next.has("a", int64(30+version))
			next.close()
		}
	})
}

func TestWritesBeforeTheFirstAttachAreInTheNewLayout(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	n.start()
	w := n.attach(current)
	w.set("b", 2, 2)
	n.push("[_, tp]", 8)
	n.ready()
	w.set("b", 3, 4)
	w.close()
	// The last detach is enough: the old memory goes with no worker asking.
	n.eventually("switched", func(s *pb.GetStatusResponse) bool { return s.Agents[0].Report.Weights.Generation == 2 })
	n.attach(current).has("b", 11, 4)
	n.attachRank(0, current).has("b", 10, 3)
}

// Without --peer-listen, the checkpoint stands in for the other agent's rank.
func TestTheCheckpointStandsInOnlyForUnwrittenRanks(t *testing.T) {
	for name, c := range map[string]struct {
		change  func(n *node, other *worker)
		refusal string
	}{
		"attached but unwritten": {change: func(*node, *worker) {}},
		"another tensor written": {change: func(_ *node, w *worker) { w.set("a", 9) }},
		"saved again, the same":  {change: func(n *node, _ *worker) { n.save(0) }},
		"written": {func(_ *node, w *worker) { w.set("b", 9) },
			"has no --peer-listen, and the checkpoint cannot stand in: workers may have written to it on rank 1"},
		"replaced": {func(n *node, _ *worker) { n.save(100) }, "but the job's weights started from"},
		"deleted":  {func(n *node, _ *worker) { must(0, os.Remove(n.Weights)) }, "no such file"},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, "host")
			n.push("[tp, _]", 8)
			n.startWith(n.member(0))
			n.startWith(n.member(1))
			n.ready()
			w := n.attach(current)
			c.change(n, w)
			w.close()
			n.push("[_, tp]", 8)
			if c.refusal == "" {
				n.attachRank(0, client.AttachOptions{Version: 2}).has("b", 10, 12)
				n.attach(client.AttachOptions{Version: 2}).has("b", 11, 13)
				return
			}
			n.refused(c.refusal)
			for rank := range 2 {
				if w := n.attachRank(rank, current); w.Version != 1 {
					t.Errorf("rank %d has gone on alone", rank)
				}
			}
		})
	}
}

// Over 64 MiB a fingerprint covers samples, and a change elsewhere shows only in the file's times.
func TestALargeCheckpointThatChangedInOnePlace(t *testing.T) {
	n := newNode(t, "host")
	big := weightstest.Tensor{Name: "a", DType: "I32", Shape: []int64{2, 10 << 20}, Data: make([]byte, 80<<20)}
	weightstest.Write(t, n.Weights, big)
	const spec = `{mesh: tp=2, tensors: {a: "parameter int32[2,10485760]"}, shard: {a: %s}}`
	n.pushSpec(fmt.Sprintf(spec, "[_, _]"))
	n.startWith(n.member(0))
	n.eventually("half ready", func(s *pb.GetStatusResponse) bool { return s.Ready == 1 })
	big.Data[5000] = 1
	weightstest.Write(t, n.Weights, big)
	n.startWith(n.member(1))
	n.refused("the checkpoint cannot stand in")
}

func TestAgentsWithDifferentCheckpoints(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	n.startWith(n.member(0))
	n.attachRank(0, current).close()
	second := n.member(1)
	second.Weights = filepath.Join(t.TempDir(), "other.safetensors")
	weightstest.Write(t, second.Weights, weightstest.Counting("a", 7, 2, 2), weightstest.Counting("b", 7, 2, 2))
	stop := n.startWith(second)
	n.refused("but the job's weights started from")
	n.offersNothing(1, current)
	if _, err := n.Client.Reload(n.ctx, "m"); err == nil || !strings.Contains(err.Error(), "different checkpoints") {
		t.Errorf("reload gave %v", err)
	}
	stop()

	// One that stays on a number is of another job, but its workers may not be.
	second.Version = 1
	n.startWith(second)
	n.refused("but the job's weights started from")
	n.save(0)
	must(0, os.Rename(n.Weights, second.Weights))
	n.attach(current).has("a", 2, 3)
}

func TestARestartedAgentRejoinsFromReplicas(t *testing.T) {
	eachDevice(t, func(n *node) {
		n.pushSpec(`{mesh: dp=2, shard: {cache: [dp]}, tensors: {a: "parameter int32[2,2]", cache: "state int32[2]"}}`)
		n.startWith(n.lending(n.member(0)))
		stop := n.startWith(n.lending(n.member(1)))
		for rank := range 2 {
			w := n.attachRank(rank, current)
			w.set("a", 5, 6)
			w.set("cache", 7)
			w.close()
		}
		stop()
		n.startWith(n.lending(n.member(1)))
		w := n.attach(current)
		w.has("a", 5, 6, 2, 3)
		w.has("cache", 0)
		if !slices.Equal(w.Unfilled, []string{"cache"}) || w.Weights.Id != n.attachRank(0, current).Weights.Id {
			n.Errorf("it has weights %v, and %v unfilled", w.Weights, w.Unfilled)
		}
	})
}

func TestWorkersThatTrainOnAfterTheirAgentHasDied(t *testing.T) {
	n := newNode(t, "host")
	const spec = `{mesh: dp=2, tensors: {a: "parameter int32[2,2]"}}`
	n.pushSpec(spec)
	n.startWith(n.lending(n.member(0)))
	stop := n.startWith(n.lending(n.member(1)))
	workers := []*worker{n.attachRank(0, current), n.attachRank(1, current)}
	stop()
	n.startWith(n.lending(n.member(1)))
	n.ready()
	n.pushSpec(spec)
	n.ready()
	for _, w := range workers {
		w.set("a", 9)
	}
	n.attach(current).has("a", 9, 1)
}

func TestGrowingAndShrinking(t *testing.T) {
	n := newNode(t, "host")
	const spec = `{mesh: tp=%d, shard: {a: [tp, _]}, tensors: {a: "parameter int32[2,2]"}}`
	n.pushSpec(fmt.Sprintf(spec, 1))
	n.startWith(n.lending(n.member(0)))
	w := n.attachRank(0, current)
	w.set("a", 5, 6, 7, 8)
	w.close()
	n.pushSpec(fmt.Sprintf(spec, 2))
	n.refused("start agents for ranks 1 first")
	stop := n.startWith(n.lending(n.member(1)))
	w = n.attach(current)
	w.has("a", 7, 8)
	w.set("a", 9)
	w.close()

	// Rank 1's agent holds nothing of version 3, but lends to it.
	n.pushSpec(fmt.Sprintf(spec, 1))
	w = n.attachRank(0, client.AttachOptions{Version: 3})
	w.has("a", 5, 6, 9, 8)
	w.close()
	n.pushSpec(fmt.Sprintf(spec, 2))
	n.attach(client.AttachOptions{Version: 4}).close()
	stop()
	n.pushSpec(fmt.Sprintf(spec, 1))
	n.refused("no live agent holds what rank 1 had, and the checkpoint cannot stand in: rank 1 had workers")
}

func TestARankThatMissedWritesCannotJoin(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	n.startWith(n.member(0))
	w := n.attachRank(0, current)
	w.set("b", 5, 6)
	w.close()
	n.push("[_, tp]", 8)
	n.attachRank(0, client.AttachOptions{Version: 2}).has("b", 5, 12)
	n.startWith(n.member(1))
	n.refused(`rank 1 needs some of tensor "a"`)
}

func TestARenamedTrainedTensorIsNotLoadedAfresh(t *testing.T) {
	n := newNode(t, "host")
	n.pushSpec(`{mesh: tp=2, tensors: {a: "parameter int32[2,2]"}}`)
	n.start()
	w := n.attach(current)
	w.set("a", 9)
	w.close()
	n.pushSpec(`{mesh: tp=2, tensors: {b: "parameter int32[2,2]"}}`)
	n.refused(`"a", which workers may have written to, would be dropped`)
	n.pushSpec(`{mesh: tp=2, tensors: {b: "parameter int32[2,2]"}, sources: {b: a}}`)
	n.attach(client.AttachOptions{Version: 3}).has("b", 9, 1)
}

func TestOtherSourcesLoadAnUnwrittenTensorAfresh(t *testing.T) {
	n := newNode(t, "host")
	n.pushSpec(`{mesh: tp=2, tensors: {a: "parameter int32[2,2]"}, sources: {a: b}}`)
	n.start()
	n.attach(current).has("a", 10, 11)
	n.pushSpec(`{mesh: tp=2, tensors: {a: "parameter int32[2,2]"}}`)
	n.attach(client.AttachOptions{Version: 2}).has("a", 0, 1)
}

func TestAResizedCacheStartsAgain(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	n.start()
	w := n.attach(current)
	w.set("cache", 77)
	w.close()
	n.push("[tp, _]", 16)
	w = n.attach(client.AttachOptions{Version: 2})
	w.has("cache", 0)
	if !slices.Equal(w.Unfilled, []string{"cache"}) {
		t.Errorf("unfilled: %v", w.Unfilled)
	}
}

func TestANewMasterStartsAsTheTrainedWeight(t *testing.T) {
	n := newNode(t, "host")
	const one, two = 0x3f80, 0x4000 // In bfloat16.
	weightstest.Write(t, n.Weights, weightstest.Tensor{
		Name: "w", DType: "BF16", Shape: []int64{2}, Data: weightstest.Int32s([]int64{one<<16 | one}),
	})
	n.pushSpec(`{mesh: dp=2, tensors: {w: "parameter bfloat16[2]"}}`)
	n.start()
	w := n.attach(current)
	w.set("w", two<<16|one)
	w.close()
	n.pushSpec(`{mesh: dp=2, tensors: {w: "parameter bfloat16[2]"}, optimizer: adam}`)
	w = n.attach(client.AttachOptions{Version: 2})
	i := slices.IndexFunc(w.View.Tensors, func(t *pb.TensorView) bool { return strings.Contains(t.Name, "master") })
	w.has(w.View.Tensors[i].Name, one<<16, two<<16)
}

func TestAVersionIsKnownByItsCommit(t *testing.T) {
	n := newNode(t, "host")
	n.TTL = 2 * time.Second
	n.push("[tp, _]", 8)
	n.start()
	n.ready()
	snapshot := filepath.Join(t.TempDir(), "snapshot")
	n.copyData(n.dataDir, snapshot)
	n.push("[_, tp]", 8)
	before := n.attach(client.AttachOptions{Version: 2})
	before.set("b", 5, 6)

	// The agent reaches the restored server only once that has another version 2.
	n.stopServer()
	aside := &node{T: t, ctx: n.ctx, url: "http://127.0.0.1:0", dataDir: snapshot}
	aside.startServer()
	aside.Client = must(client.New(aside.url, client.Options{}))
	aside.push("[_, _]", 8)
	aside.Client.Close()
	aside.stopServer()
	n.copyData(snapshot, n.dataDir)
	n.ready()
	after := n.attach(client.AttachOptions{Version: 2})
	after.has("b", 10, 5, 12, 6)
	if want := must(n.Client.History(n.ctx, "m"))[0].ID; after.Commit != want || before.Commit == want {
		t.Errorf("the commit went from %s to %s, want %s", before.Commit, after.Commit, want)
	}
}

func TestDeletingFreesAVersionThatIsStayedOn(t *testing.T) {
	n := newNode(t, "cuda")
	n.Version = 1
	n.push("[tp, _]", 8)
	n.start()
	w := n.attach(current)
	must(0, n.Client.Delete(n.ctx, "m", true))
	n.expect(0, "waiting", "no version 1")
	n.offersNothing(0, current)
	n.offersNothing(1, client.AttachOptions{Version: 1})
	w.has("a", 2, 3)
	w.close()
	n.awaitFreed()
}

func TestUnfilledTensorsAreNamed(t *testing.T) {
	eachDevice(t, func(n *node) {
		n.pushSpec(`{mesh: tp=2, tensors: {a: "parameter int32[2,2]", cache: "state int32[2]", inv_freq: "buffer int32[2]"}}`)
		n.start()
		if r := n.expect(1, "ready", ""); !slices.Equal(r.Unfilled, []string{"inv_freq", "cache"}) {
			n.Errorf("the report names %v", r.Unfilled)
		}
		n.ready()
		if out := n.run("status", "m"); !strings.Contains(out, "Ranks 0-1: nothing has filled inv_freq, cache") {
			n.Errorf("status says:\n%s", out)
		}
		for _, want := range [][]string{{"cache", "inv_freq"}, {"inv_freq"}, nil} {
			w := n.attach(current)
			if got := slices.Sorted(slices.Values(w.Unfilled)); !slices.Equal(got, want) {
				n.Errorf("the attachment names %v, want %v", got, want)
			}
			if len(want) == 1 {
				w.set("inv_freq", 0, 1)
			}
			w.close()
		}
	})
}

func TestASocketFolderThatOthersCanWriteTo(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	for _, mode := range []os.FileMode{0o777, 0o777 | os.ModeSticky, 0o770, 0o702} {
		n.SocketDir = t.TempDir()
		must(0, os.Chmod(n.SocketDir, mode))
		brief, cancel := context.WithTimeout(n.ctx, 10*time.Second)
		if err := agent.Run(brief, n.Config); err == nil || !strings.Contains(err.Error(), "only this user can write to") {
			t.Errorf("mode %v: %v", mode, err)
		}
		cancel()
	}
}

func TestABufferThatOnlySomeRanksHaveFilled(t *testing.T) {
	for name, c := range map[string]struct {
		start func(n *node)
		// reaches says that rank 0 can read rank 1.
		reaches bool
	}{
		"one agent": {func(n *node) { n.startWith(n.member(0, 1)) }, true},
		"peers":     {func(n *node) { n.startWith(n.lending(n.member(0))); n.startWith(n.lending(n.member(1))) }, true},
		"no peers":  {func(n *node) { n.startWith(n.member(0)); n.startWith(n.member(1)) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, "host")
			const spec = `{mesh: tp=2, shard: {a: %s, cut: [tp]}, ` +
				`tensors: {a: "parameter int32[2,2]", whole: "buffer int32[1]", cut: "buffer int32[2]"}}`
			n.pushSpec(fmt.Sprintf(spec, "[tp, _]"))
			c.start(n)
			n.ready()
			w := n.attach(current)
			w.set("whole", 5)
			w.set("cut", 6)
			w.close()
			must(n.Client.Save(n.ctx, "m", "x"))
			if got := n.merged(filepath.Join(n.SaveDir, "x")); !slices.Equal(got["whole"], []int64{5}) {
				t.Errorf("saved: %v", got)
			}

			n.pushSpec(fmt.Sprintf(spec, "[_, tp]"))
			n.attach(client.AttachOptions{Version: 2}).has("cut", 6)
			w = n.attachRank(0, client.AttachOptions{Version: 2})
			want := []string{"cut", "whole"}
			if c.reaches {
				w.has("whole", 5)
				want = []string{"cut"}
			}
			if got := slices.Sorted(slices.Values(w.Unfilled)); !slices.Equal(got, want) {
				t.Errorf("the attachment names %v, want %v", got, want)
			}
		})
	}
}

func TestARefusedVersionThatNeedsTheRoomKeepsNoWorkerOut(t *testing.T) {
	t.Parallel()
	n := newNode(t, "host")
	n.MemoryLimit = 6 << 20
	const spec = `{mesh: tp=2, tensors: {%s: "parameter int32[2,2]", cache: "state uint8[3145728]"}}`
	n.pushSpec(fmt.Sprintf(spec, "a"))
	n.start()
	w := n.attach(current)
	w.set("a", 9)
	w.close()
	n.pushSpec(fmt.Sprintf(spec, "b"))
	n.refused("would be dropped")
	n.attach(current).has("a", 9)
	s := n.eventually("tried again", func(s *pb.GetStatusResponse) bool { return s.Agents[0].Report.State == "waiting" })
	if detail := s.Agents[0].Report.Detail; !strings.Contains(detail, "would be dropped") {
		t.Errorf("the reason is gone: %s", detail)
	}
	brief, cancel := context.WithTimeout(n.ctx, 5*time.Second)
	defer cancel()
	a, err := client.Attach(brief, "m", 0, &client.AttachOptions{SocketDir: n.SocketDir})
	if err != nil {
		t.Fatal(err)
	}
	must(0, a.Close())
}

// Each is a job of its own, and is in the middle of its own change when the other looks at it.
func TestAgentsThatDifferInWhatTheyFollowDoNotDropEachOthersWrites(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	second := n.member(1)
	second.Version = client.Latest
	n.startWith(n.member(0))
	n.startWith(second)
	for rank := range 2 {
		w := n.attachRank(rank, current)
		w.set("b", 5, 6)
		w.close()
	}
	n.eventually("detached", func(s *pb.GetStatusResponse) bool {
		return s.Agents[0].Report.Weights.GetTouched() && s.Agents[1].Report.Weights.GetTouched() && !n.anyAttached()
	})
	n.push("[_, tp]", 8)
	n.refused("has another --version")
	for rank := range 2 {
		n.attachRank(rank, current).has("b", 5, 6)
	}
}

func TestARollbackDoesNotLoadADroppedTrainedTensorAfresh(t *testing.T) {
	const both, one = `a: "parameter int32[2,2]", b: "parameter int32[2,2]"`, `a: "parameter int32[2,2]"`
	for _, written := range []string{"a", "b"} {
		t.Run(written, func(t *testing.T) {
			n := newNode(t, "host")
			n.pushSpec(fmt.Sprintf(`{mesh: tp=2, tensors: {%s}}`, both))
			n.start()
			w := n.attach(current)
			w.set(written, 9)
			w.close()
			for _, sharding := range []string{"[_, _]", "[tp, _]"} {
				version := n.pushSpec(fmt.Sprintf(`{mesh: tp=2, tensors: {%s}, shard: {a: %s}}`, one, sharding))
				n.attach(client.AttachOptions{Version: version}).close()
			}
			must(0, n.Client.Activate(n.ctx, "m", 1))
			if written == "a" {
				n.attach(client.AttachOptions{Version: 1}).has("b", 10, 11)
				return
			}
			n.refused(`an earlier version dropped "b"`)

			version := n.pushSpec(fmt.Sprintf(`{mesh: tp=2, tensors: {%s}, sources: {b: ignore}}`, both))
			w = n.attach(client.AttachOptions{Version: version})
			if !slices.Equal(w.Unfilled, []string{"b"}) {
				t.Errorf("unfilled: %v", w.Unfilled)
			}
		})
	}
}

// Agents start at different times, and the first one's worker need not wait for the rest.
func TestALateAgentLeavesUnfilledWhatOnlyWorkersCanFill(t *testing.T) {
	for name, weights := range map[string]bool{"no checkpoint": false, "a checkpoint without it": true} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, "host")
			if !weights {
				n.Weights = ""
			}
			n.pushSpec(`{mesh: dp=2, tensors: {head: "parameter int32[2]"}, sources: {head: ignore}}`)
			n.startWith(n.member(0))
			n.attachRank(0, current).set("head", 9)
			stop := n.startWith(n.member(1))
			n.ready()
			w := n.attach(current)
			if !slices.Equal(w.Unfilled, []string{"head"}) {
				t.Errorf("unfilled: %v", w.Unfilled)
			}

			// A rank that had been filled is another matter.
			w.set("head", 9)
			w.close()
			stop()
			n.startWith(n.member(1))
			n.refused("has no --peer-listen")
		})
	}
}

// Workers fill a rotary table when they attach, and that must not keep a job that only serves from growing.
func TestAJobGrowsWithoutPeersThoughWorkersHaveFilledABuffer(t *testing.T) {
	for sharding, grows := range map[string]bool{"[_]": true, "[tp]": false} {
		t.Run(sharding, func(t *testing.T) {
			n := newNode(t, "host")
			const spec = `{mesh: tp=%d, shard: {a: [tp, _], table: %s}, tensors: {a: "parameter int32[2,2]", table: "buffer int32[2]"}}`
			n.pushSpec(fmt.Sprintf(spec, 1, "[_]"))
			n.startWith(n.member(0))
			w := n.attachRank(0, current)
			w.set("table", 5, 6)
			w.close()
			n.pushSpec(fmt.Sprintf(spec, 2, sharding))
			n.startWith(n.member(1))
			if !grows {
				n.eventually("refused", func(s *pb.GetStatusResponse) bool {
					return strings.Contains(failure(s), `rank 1 needs some of tensor "table"`)
				})
				return
			}
			n.attachRank(0, client.AttachOptions{Version: 2}).has("table", 5, 6)
			w = n.attachRank(1, client.AttachOptions{Version: 2})
			w.has("a", 2, 3)
			if !slices.Equal(w.Unfilled, []string{"table"}) {
				t.Errorf("unfilled: %v", w.Unfilled)
			}
		})
	}
}
