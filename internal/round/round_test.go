package round

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A scene is a job and its members, whose reports a test edits.
type scene struct {
	*testing.T
	job     *pb.Job
	members []*pb.Agent
	words   int
}

// running returns a scene whose agents each hold one rank of version 1.
func running(t *testing.T, agents int) *scene {
	state := func() *pb.WeightsState {
		return &pb.WeightsState{Id: "old", Lineage: "old", Generation: 1, Checkpoint: "file", Ranks: fmt.Sprint("0-", agents-1)}
	}
	s := &scene{T: t, job: &pb.Job{Weights: state()}}
	for i := range agents {
		s.members = append(s.members, &pb.Agent{Id: fmt.Sprint(i), Live: true, Ranks: []int32{int32(i)}, Report: &pb.AgentReport{
			Version: 1, Commit: "one", State: "ready", Weights: state(), Member: &pb.Member{HeldVersion: 1, HeldCommit: "one"},
		}})
	}
	return s
}

func (s *scene) random() string {
	s.words++
	return fmt.Sprintf("%010d", s.words)
}

func (s *scene) stage(agents ...int) {
	for _, i := range agents {
		r := s.members[i].Report
		r.Version, r.Commit, r.Member.Staged, r.Member.Moves = 2, "two", true, true
	}
}

// expect advances the job, and checks the phase of its round; "" is none.
func (s *scene) expect(phase string) {
	s.Helper()
	s.job = Advance(s.job, s.members, s.random)
	if got := s.job.Round.GetPhase(); got != phase {
		s.Fatalf("the phase is %q, want %q: %v", got, phase, s.job)
	}
}

func (s *scene) vote(agents ...int) {
	for _, i := range agents {
		s.members[i].Report.Member.Vote = &pb.Vote{Round: s.job.Round.Id, Phase: s.job.Round.Phase}
	}
}

func (s *scene) outcome() *pb.RoundOutcome { return s.job.Outcomes[len(s.job.Outcomes)-1] }

func TestAllSwitchOrNone(t *testing.T) {
	for _, dies := range []string{Survey, Copy, Switch, ""} {
		s := running(t, 2)
		s.stage(0)
		s.expect("")
		s.stage(1)
		for _, phase := range []string{Survey, Copy, Switch} {
			s.expect(phase)
			s.vote(0)
			s.expect(phase)
			if phase == dies {
				s.members = s.members[:1]
				break
			}
			s.vote(1)
		}
		s.expect("")
		switched, o := dies == Switch || dies == "", s.outcome()
		if o.Switched != switched || (s.job.Weights.Id != "old") != switched ||
			strings.Contains(o.Problem, "ranks 1 died") != (dies != "") {
			t.Errorf("with a death at %q: %v", dies, s.job)
		}
	}
}

func TestASwitchIsRememberedForAgentsThatMissedIt(t *testing.T) {
	s := running(t, 2)
	s.stage(0, 1)
	for _, phase := range []string{Survey, Copy} {
		s.expect(phase)
		s.vote(0, 1)
	}
	s.expect(Switch)
	id := s.job.Round.Id
	s.members = nil
	s.expect("")
	s.expect("")
	if Outcome(s.job, id).GetWeights() == nil || s.job.Weights != nil {
		t.Errorf("the job is %v", s.job)
	}
}

func TestTheCopyWaitsForTheFirstWorkerWhoAsks(t *testing.T) {
	s := running(t, 2)
	s.stage(0, 1)
	member(s.members[0]).Attached = true
	for _, phase := range []string{Survey, Copy} {
		s.expect(phase)
		if !s.job.Round.Dry {
			t.Fatal("the round is not dry")
		}
		s.vote(0, 1)
	}
	s.expect("")
	for _, a := range s.members {
		member(a).Vote, member(a).Checked = nil, true
	}
	s.expect("")
	member(s.members[1]).Asked = true
	s.expect(Pause)
	s.vote(0, 1)
	member(s.members[0]).Vote.Updates = 7
	member(s.members[1]).Vote.PastUpdates = []int64{8, 100}
	s.expect(Survey)
	if s.job.Round.Updates != 8 {
		t.Errorf("workers are held at %d, though one left after 8", s.job.Round.Updates)
	}
}

func TestAWorkerWhoAttachesDuringTheCopyPutsItOff(t *testing.T) {
	s := running(t, 1)
	s.stage(0)
	s.expect(Survey)
	s.vote(0)
	s.expect(Copy)
	s.vote(0)
	member(s.members[0]).Attached = true
	s.expect("")
	if s.outcome().Switched || s.outcome().Problem != "" {
		t.Errorf("it ended as %v", s.outcome())
	}
}

func TestOneFailureBlocksTheOthers(t *testing.T) {
	s := running(t, 2)
	s.stage(0, 1)
	r := s.members[1].Report
	r.State, r.Detail, r.Member.Staged = "failed", "no room", false
	s.expect("")
	if !s.job.Blocked || !strings.Contains(s.job.Waiting, "no room") {
		t.Errorf("the job is %v", s.job)
	}
}

func TestANewcomerThatCannotJoinIsLeftOut(t *testing.T) {
	s := running(t, 3)
	for _, a := range s.members[1:] {
		a.Report.Weights, a.Report.Member = nil, &pb.Member{Staged: true}
	}
	s.expect(Survey)
	s.vote(0, 1, 2)
	member(s.members[1]).Vote.Problem = "no"
	s.expect(Copy)
	if !slices.Equal(s.job.Round.Agents, []string{"0", "2"}) || s.job.Round.To.Id != "old" {
		t.Errorf("the round is %v", s.job.Round)
	}
}

func TestWhichWeightsLead(t *testing.T) {
	for want, change := range map[string]func(w *pb.WeightsState){
		"descendant": func(w *pb.WeightsState) { w.Generation = 2 },
		"written":    func(w *pb.WeightsState) { w.Lineage, w.Touched = "other", true },
		"old":        func(w *pb.WeightsState) { w.Id, w.Lineage = "fewer ranks", "other" },
	} {
		s := running(t, 3)
		s.members[2].Report.Weights.Id = want
		change(s.members[2].Report.Weights)
		s.expect("")
		if s.job.Weights.Id != want {
			t.Errorf("%s leads, want %s", s.job.Weights.Id, want)
		}
		if ready := Ready(s.members, 1, "one"); len(ready) != 2 {
			t.Errorf("ranks with different weights count as ready together: %v", ready)
		}
	}
}

// The agent of rank 1 was restarted while that of rank 0 was out of touch, and has had a worker since.
func TestWeightsLoadedInAnAbsenceGiveWayToThoseOfTheWholeJob(t *testing.T) {
	s := running(t, 2)
	s.members[0].Report.Weights.Touched = true
	s.job.Weights = &pb.WeightsState{Id: "fresh", Lineage: "fresh", Generation: 1, Checkpoint: "file", Ranks: "1", Touched: true}
	s.members[1].Report.Weights = s.job.Weights
	s.expect("")
	if s.job.Weights.Id != "old" {
		t.Errorf("%s leads", s.job.Weights.Id)
	}
}

func TestARequestCanBeCalledOffUntilTheSwitch(t *testing.T) {
	s := running(t, 1)
	s.job, _ = BeginSave(s.job, s.members, "save", "label", s.random)
	if _, err := BeginReload(s.job, s.members, "reload", []int{0}, s.random); !errors.Is(err, ErrBusy) {
		t.Errorf("a second request got %v", err)
	}
	for _, phase := range []string{Survey, Copy, Switch} {
		s.expect(phase)
		if off := CallOff(s.job, "save", "gave up"); (off.Round == nil) != (phase != Switch) {
			t.Errorf("called off at %s: %v", phase, off)
		}
		s.vote(0)
	}
}
