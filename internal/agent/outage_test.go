package agent_test

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/agent"
	"github.com/distattr/distattrd/internal/round"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A puppet is an agent of rank 1 whose votes a test casts, to hold a round at a phase.
type puppet struct {
	n      *node
	claim  *client.Claim
	report client.Report
}

func (n *node) newPuppet(report client.Report) *puppet {
	p := &puppet{n, must(n.Client.Claim(n.ctx, "m", []int{1}, time.Minute)), report}
	must(0, p.claim.Report(n.ctx, report))
	return p
}

// startBesidePuppet starts the agent of rank 0 with a worker, and a puppet that has yet to load rank 1.
func (n *node) startBesidePuppet(c agent.Config) (*worker, *puppet) {
	n.push("[tp, _]", 8)
	n.startWith(c)
	w := n.attachRank(0, current)
	return w, n.newPuppet(client.Report{Version: 1, Commit: w.Commit, State: "loading", Member: &pb.Member{}})
}

// awaitVote returns once the agent of rank 0 has finished a phase.
func (p *puppet) awaitVote(phase string) *pb.Vote {
	for ; ; time.Sleep(time.Millisecond) {
		res := p.n.job()
		vote := res.Agents[0].Report.GetMember().GetVote()
		if vote.GetPhase() == phase && vote.Round == res.Job.Round.GetId() {
			return vote
		}
	}
}

// agree votes as the agent of rank 0 does.
func (p *puppet) agree(phases ...string) {
	for _, phase := range phases {
		p.report.Member.Vote = p.awaitVote(phase)
		must(0, p.claim.Report(p.n.ctx, p.report))
	}
}

// The others may have switched, and be handing out the new weights under the same version.
func TestAnAgentThatMissesTheEndOfAReloadOffersNothing(t *testing.T) {
	t.Parallel()
	n := newNode(t, "host")
	w, other := n.startBesidePuppet(n.member(0))
	n.save(100)
	go func() { _, _ = n.Client.Reload(n.ctx, "m") }() // The outage fails it.
	other.agree(round.Survey)
	other.awaitVote(round.Copy)
	n.stopServer()
	time.Sleep(4 * time.Second)
	n.offersNothing(0, current)
	must(0, w.Updating(func() error { return nil }))

	n.startServer()
	n.attachRank(0, current).has("a", 0, 1)
}

// The copy may have taken effect, and then a write to the old memory would be lost.
func TestAnAgentThatMissesTheEndOfACopyHoldsItsWorkers(t *testing.T) {
	t.Parallel()
	n := newNode(t, "host")
	w, other := n.startBesidePuppet(n.member(0))
	n.push("[_, tp]", 8)
	other.report.Version = 2
	other.report.Commit = must(n.Client.History(n.ctx, "m"))[0].ID
	other.report.Member = &pb.Member{Staged: true, Asked: true}
	must(0, other.claim.Report(n.ctx, other.report))
	other.agree(round.Pause, round.Survey)
	other.awaitVote(round.Copy)
	n.stopServer()
	updated := make(chan error, 1)
	go func() { updated <- w.Updating(func() error { return nil }) }()
	time.Sleep(4 * time.Second)
	n.offersNothing(0, current)
	if len(updated) > 0 {
		t.Error("a worker updated memory that may have been replaced")
	}

	n.startServer()
	must(0, <-updated)
}

// On a shared disk the folder also has the others' files, and they may be publishing it.
func TestAnAgentThatStopsAfterWritingASaveLeavesItsFiles(t *testing.T) {
	n := newNode(t, "host")
	n.pushSpec(`{mesh: dp=2, tensors: {a: "parameter int32[2,2]"}}`)
	stop := n.startWith(n.member(0))
	w := n.attachRank(0, current)
	w.close()
	held := &pb.Member{HeldVersion: 1, HeldCommit: w.Commit}
	other := n.newPuppet(client.Report{Version: 1, Commit: w.Commit, State: "ready", Weights: w.Weights, Member: held})
	n.eventually("detached", func(*pb.GetStatusResponse) bool {
		res := n.job()
		return res.Agents[0].Report.Weights.GetTouched() && !res.Agents[0].Report.Member.Attached
	})
	ctx, giveUp := context.WithCancel(n.ctx)
	defer giveUp()
	go func() { _, _ = n.Client.Save(ctx, "m", "x") }() // It cannot succeed.
	other.agree(round.Survey)
	other.awaitVote(round.Copy)
	stop()
	if files := must(filepath.Glob(filepath.Join(n.SaveDir, ".partial-*", "*.shards"))); len(files) != 1 {
		t.Errorf("left: %v", files)
	}
}

func TestASnapshotThatBringsBackADeadAgentsClaim(t *testing.T) {
	t.Parallel()
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	stop := n.startWith(n.member(0, 1))
	n.ready()
	snapshot := filepath.Join(t.TempDir(), "snapshot")
	n.copyData(n.dataDir, snapshot)
	stop()
	n.startWith(n.member(0, 1))
	w := n.attach(current)
	w.set("a", 9)
	w.close()

	n.copyData(snapshot, n.dataDir)
	n.eventually("the same weights", func(s *pb.GetStatusResponse) bool {
		return slices.ContainsFunc(s.Agents, func(a *pb.Agent) bool {
			return a.Live && a.Report.GetState() == "ready" && a.Report.GetWeights().GetId() == w.Weights.Id
		})
	})
	n.attach(current).has("a", 9, 3)
}

func TestAnAgentWhoseRanksAreTakenOffersNothingAndExits(t *testing.T) {
	t.Parallel()
	n := newNode(t, "host")
	n.push("[tp, _]", 8)
	exited := make(chan error, 1)
	go func() { exited <- agent.Run(n.ctx, n.member(0)) }()
	n.attachRank(0, current).close()
	for taken := false; !taken; {
		must(n.Client.Service().ReleaseRanks(n.ctx, &pb.ReleaseRanksRequest{Name: "m", Agent: n.status().Agents[0].Id}))
		_, err := n.Client.Claim(n.ctx, "m", []int{0}, time.Minute)
		taken = err == nil
	}
	time.Sleep(2 * time.Second)
	n.offersNothing(0, current)
	n.fails(<-exited, "rank 0 is claimed")
}

// copyData stops the server while it copies a data folder.
func (n *node) copyData(from, to string) {
	n.stopServer()
	must(0, os.RemoveAll(to))
	must(0, exec.Command("cp", "-a", from, to).Run())
	n.startServer()
}

func TestASnapshotThatBringsBackARound(t *testing.T) {
	phases := []string{round.Survey, round.Copy, round.Switch}
	for i, phase := range phases {
		t.Run(phase, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, "host")
			c := n.member(0)
			c.TTL = 20 * time.Second
			_, other := n.startBesidePuppet(c)
			reloaded := make(chan error)
			go func() {
				_, err := n.Client.Reload(n.ctx, "m")
				reloaded <- err
			}()
			other.agree(phases[:i]...)
			other.awaitVote(phase)
			snapshot := filepath.Join(t.TempDir(), "snapshot")
			n.copyData(n.dataDir, snapshot)
			other.agree(phases[i:]...)
			must(0, <-reloaded)
			must(0, other.claim.Release(n.ctx))
			// Another round comes between, though it fails.
			_, err := n.Client.Save(n.ctx, "m", "x")
			n.fails(err, "the save would lack")
			n.attachRank(0, current).set("a", 9)

			n.copyData(snapshot, n.dataDir)
			refusal := other.awaitRefusal()
			if !strings.Contains(refusal, "has been through this round before") {
				t.Errorf("it refused with %q", refusal)
			}
			must(0, other.claim.Release(n.ctx))
			n.attachRank(0, current).has("a", 9, 1)
		})
	}
}

// awaitRefusal returns why the agent of rank 0 cannot go on with the latest round.
func (p *puppet) awaitRefusal() string {
	for deadline := time.Now().Add(15 * time.Second); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		res := p.n.job()
		problem := res.Agents[0].Report.GetMember().GetVote().GetProblem()
		if res.Job.Round == nil {
			problem = res.Job.Outcomes[len(res.Job.Outcomes)-1].Problem
		}
		if problem != "" {
			return problem
		}
	}
	return ""
}

func TestInterruptingASaveCallsItOff(t *testing.T) {
	n := newNode(t, "host")
	other := n.startSavers()
	var out strings.Builder
	save := n.command("save", "m", "x")
	save.Stderr = &out
	must(0, save.Start())
	other.agree(round.Survey)
	other.awaitVote(round.Copy)
	must(0, save.Process.Signal(os.Interrupt))
	if save.Wait() == nil || !strings.Contains(out.String(), "unless it has already taken effect") {
		t.Errorf("it said %q", out.String())
	}
	n.eventually("told", func(s *pb.GetStatusResponse) bool {
		return strings.Contains(s.Agents[0].Report.Detail, "the caller gave up")
	})
	if left := must(os.ReadDir(n.SaveDir)); len(left) > 0 {
		t.Errorf("left: %v", left)
	}
}

// startSavers starts the agent of rank 0, and returns a puppet that holds its replica.
func (n *node) startSavers() *puppet {
	n.pushSpec(`{mesh: dp=2, tensors: {a: "parameter int32[2,2]"}}`)
	n.startWith(n.member(0))
	report := n.eventually("loaded", func(s *pb.GetStatusResponse) bool { return s.Ready == 1 }).Agents[0].Report
	held := &pb.Member{HeldVersion: 1, HeldCommit: report.Commit}
	return n.newPuppet(client.Report{Version: 1, Commit: report.Commit, State: "ready", Weights: report.Weights, Member: held})
}

// The others have published theirs, so these files are the rest of the save.
func TestASaveThatCannotTakeItsLabelKeepsItsFiles(t *testing.T) {
	n := newNode(t, "host")
	other := n.startSavers()
	failed := make(chan error)
	go func() {
		_, err := n.Client.Save(n.ctx, "m", "x")
		failed <- err
	}()
	other.agree(round.Survey)
	other.awaitVote(round.Copy)
	must(0, os.Mkdir(filepath.Join(n.SaveDir, "x"), 0o777))
	other.agree(round.Copy, round.Switch)
	n.fails(<-failed, "it took effect, but not everywhere")
	n.eventually("told", func(s *pb.GetStatusResponse) bool {
		return strings.Contains(s.Agents[0].Report.Detail, "the last save failed")
	})
	if files := must(filepath.Glob(filepath.Join(n.SaveDir, ".partial-*", "*.shards"))); len(files) != 1 {
		t.Errorf("left: %v", files)
	}
}
