package agent_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/agent"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/internal/weights/weightstest"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func int32s(data []byte) (values []int64) {
	for element := range slices.Chunk(data, 4) {
		values = append(values, int64(binary.LittleEndian.Uint32(element)))
	}
	return values
}

// merged returns a save's tensors, taken as int32.
func (n *node) merged(save string) map[string][]int64 {
	n.run("merge", save, save+".safetensors")
	data, tensors := must(os.ReadFile(save+".safetensors")), map[string][]int64{}
	for _, t := range must(safetensors.Open(save + ".safetensors")) {
		tensors[t.Name] = int32s(data[t.Offset:][:t.Size])
	}
	return tensors
}

func (n *node) fails(err error, reason string) {
	n.Helper()
	if err == nil || !strings.Contains(err.Error(), reason) {
		n.Errorf("got %v, want %q", err, reason)
	}
}

// tells waits until all are ready, and each says why the last request failed.
func (n *node) tells(reason string) {
	n.Helper()
	n.eventually("told of "+reason, func(s *pb.GetStatusResponse) bool {
		return allReady(s) && !slices.ContainsFunc(s.Agents, func(a *pb.Agent) bool { return !strings.Contains(a.Report.Detail, reason) })
	})
}

func TestASaveLoadsIntoAnotherLayout(t *testing.T) {
	eachDevice(t, func(n *node) {
		const spec = `{mesh: tp=2, shard: {ab: %s}, sources: {ab: {concat: [%s]}},
tensors: {ab: "parameter int32[4,2]", e: "parameter int32[3]", cache: "state int32[1]", blank: "buffer int32[1]"}}`
		weightstest.Write(n.T, n.Weights, weightstest.Counting("gate", 0, 2, 2),
			weightstest.Counting("up", 10, 2, 2), weightstest.Counting("e", 20, 3))
		n.pushSpec(fmt.Sprintf(spec, "[tp, _]", "gate, up"))
		stops := []func(){n.startWith(n.member(0)), n.startWith(n.member(1))}
		for rank := range 2 {
			w := n.attachRank(rank, current)
			w.set("ab", int64(50+rank))
			w.set("cache", 77)
			w.close()
		}
		n.run("save", "m", "one")
		save := filepath.Join(n.SaveDir, "one")
		// Each file starts with 32 bytes of id. Only the first has e and the cache.
		for rank, want := range []int64{32 + 16 + 12 + 4, 32 + 16} {
			if size := must(os.Stat(filepath.Join(save, fmt.Sprintf("rank-0000%d.shards", rank)))).Size(); size != want {
				n.Errorf("rank %d wrote %d bytes, want %d", rank, size, want)
			}
		}
		if got := n.merged(save); fmt.Sprint(got) != "map[ab:[50 1 2 3 51 11 12 13] cache:[77] e:[20 21 22]]" {
			n.Errorf("merged: %v", got)
		}
		stops[0]()
		stops[1]()

		n.pushSpec(fmt.Sprintf(spec, "[_, tp]", "up, gate"))
		for _, n.Weights = range []string{save, save + ".safetensors"} {
			stop := n.start()
			w := n.attachRank(0, current)
			w.has("ab", 51, 12, 50, 2)
			w.has("e", 20, 21, 22)
			w.has("cache", 77)
			if !slices.Equal(w.Unfilled, []string{"blank"}) {
				n.Errorf("unfilled: %v", w.Unfilled)
			}
			w.close()
			stop()
		}
	})
}

func TestADamagedSaveIsRefused(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	stop := n.start()
	n.ready()
	must(n.Client.Save(n.ctx, "m", "one"))
	must(n.Client.Save(n.ctx, "m", "two"))
	stop()
	n.Once = true
	const file = "rank-00001.shards"
	for reason, damage := range map[string]func(dir string) error{
		"lacks the files of ranks 1": func(dir string) error { return os.Remove(filepath.Join(dir, file)) },
		"has 40 bytes":               func(dir string) error { return os.Truncate(filepath.Join(dir, file), 40) },
		"belongs to another save": func(dir string) error {
			return exec.Command("cp", filepath.Join(n.SaveDir, "two", file), dir).Run()
		},
		"save.json is damaged":   func(dir string) error { return os.Truncate(filepath.Join(dir, "save.json"), 9) },
		"stored plan is damaged": func(dir string) error { return os.Truncate(filepath.Join(dir, "plan-1.part"), 9) },
	} {
		n.Weights = t.TempDir()
		must(0, os.CopyFS(n.Weights, os.DirFS(filepath.Join(n.SaveDir, "one"))))
		must(0, damage(n.Weights))
		n.fails(agent.Run(n.ctx, n.Config), reason)
	}
}

func TestAFailedSaveLeavesNothing(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 1<<20)
	n.startWith(n.member(1))
	_, err := n.Client.Save(n.ctx, "absent", "x")
	n.fails(err, "absent")
	n.attach(current).set("cache", 1)
	_, err = n.Client.Save(n.ctx, "m", "x")
	n.fails(err, `no agent has the weights of ranks 0, so the save would lack some of tensor "a"`)

	// A limit on the size of files fails a write as a full disk does.
	limited := n.command("agent", "m", "--ranks", "0", "--device", "host", "--weights", n.Weights, "--socket-dir", n.SocketDir,
		"--save-dir", n.SaveDir, "--peer-listen", "127.0.0.1:0")
	must(0, limited.Start())
	defer end(limited)
	n.ready()
	n.attachRank(0, current).set("cache", 1)
	must(0, exec.Command("prlimit", "--fsize=100000", fmt.Sprint("--pid=", limited.Process.Pid)).Run())
	_, err = n.Client.Save(n.ctx, "m", "x")
	n.fails(err, "file too large")
	n.tells("file too large")

	for _, label := range []string{"../x", "a/b", "/x", "..", ".", "", "a\x00b", ".partial-1"} {
		_, err = n.Client.Save(n.ctx, "m", label)
		n.fails(err, "label")
	}
	must(0, os.Symlink(t.TempDir(), filepath.Join(n.SaveDir, "taken")))
	_, err = n.Client.Save(n.ctx, "m", "taken")
	n.fails(err, "exists")
	n.tells("exists")
	if left := must(os.ReadDir(n.SaveDir)); len(left) != 1 {
		t.Errorf("left: %v", left)
	}
	n.attach(current).has("a", 2, 3)
}

func TestReloadIsForAllRanksOrNone(t *testing.T) {
	eachDevice(t, func(n *node) {
		n.push("[tp, _]", 8)
		second := n.member(1)
		second.Weights = filepath.Join(n.TempDir(), "w.safetensors")
		must(0, os.Link(n.Weights, second.Weights))
		n.startWith(n.member(0))
		stop := n.startWith(second)
		n.ready()
		old := n.attachRank(0, current)
		old.set("a", 9)

		n.save(100)
		must(0, os.Remove(second.Weights))
		_, err := n.Client.Reload(n.ctx, "m")
		n.fails(err, "nothing has changed: the agent of ranks 1")
		n.tells("the last reload failed")
		n.attachRank(0, current).has("a", 9, 1)

		must(0, os.Link(n.Weights, second.Weights))
		state := must(n.Client.Reload(n.ctx, "m"))
		for rank := range 2 {
			w := n.attachRank(rank, client.AttachOptions{Version: 1})
			w.has("a", int64(100+2*rank))
			if w.Weights.Id != state.Id || state.Checkpoint == old.Weights.Checkpoint {
				n.Errorf("rank %d has %v after %v, want %v", rank, w.Weights, old.Weights, state)
			}
		}
		old.has("a", 9, 1)
		if out := n.run("status", "m"); !strings.Contains(out, "Ranks 0-1: weights "+state.Id+", from checkpoint "+state.Checkpoint) {
			n.Errorf("status says:\n%s", out)
		}
		stop()
		_, err = n.Client.Reload(n.ctx, "m")
		n.fails(err, "ranks 1 have lost their agent")
	})
}

func TestReloadWhereBothDoNotFit(t *testing.T) {
	eachDevice(t, func(n *node) {
		n.MemoryLimit = 6 << 20
		n.push("[tp, _]", 3<<20)
		n.start()
		w := n.attach(current)
		n.save(100)
		_, err := n.Client.Reload(n.ctx, "m")
		n.fails(err, "detach the workers from version [1] first")
		w.has("a", 2, 3)
		w.close()
		for err != nil {
			// The agent hears of the detach a moment later.
			_, err = n.Client.Reload(n.ctx, "m")
			must(0, n.ctx.Err())
		}
		n.attach(current).has("a", 102, 103)
	})
}

// A reload takes the memory of the waiting version, which is then staged again.
func TestAFailedReloadIsToldOfWhileAVersionWaits(t *testing.T) {
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	n.start()
	n.attach(current)
	n.push("[_, tp]", 8)
	n.ready()
	must(0, os.Remove(n.Weights))
	_, err := n.Client.Reload(n.ctx, "m")
	n.fails(err, "no such file")
	n.tells("the last reload failed")
}

func TestACheckpointThatChangesDuringAReload(t *testing.T) {
	for name, change := range map[string]func(n *node){
		"in place": func(n *node) {
			n.save(100)
			must(0, os.Chtimes(n.Weights, time.Time{}, time.Now().Add(time.Hour)))
		},
		"by renaming": func(n *node) {
			must(0, exec.Command("cp", n.Weights, n.Weights+".new").Run())
			must(0, os.Rename(n.Weights+".new", n.Weights))
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, "host")
			n.push("[tp, _]", 8)
			n.startWith(n.member(0))
			w := n.attachRank(0, current)
			w.set("a", 9)
			// The test plays the other agent, to hold the round between the survey and the copy.
			claim := must(n.Client.Claim(n.ctx, "m", []int{1}, time.Minute))
			report := client.Report{Version: 1, Commit: w.Commit, State: "loading", Member: &pb.Member{}}
			must(0, claim.Report(n.ctx, report))
			failed := make(chan error)
			go func() {
				_, err := n.Client.Reload(n.ctx, "m")
				failed <- err
			}()
			report.Member.Vote = reloadVote(n)
			change(n)
			must(0, claim.Report(n.ctx, report))
			n.fails(<-failed, "changed while it was being read")
			n.attachRank(0, current).has("a", 9, 1)
		})
	}
}

func reloadVote(n *node) *pb.Vote {
	for {
		for _, a := range n.job().Agents {
			if vote := a.Report.GetMember().GetVote(); strings.HasPrefix(vote.GetRound(), "reload") {
				return vote
			}
		}
	}
}
