// Package round decides, from the agents' reports alone, what a job does next.
//
// A round is a two-phase commit whose coordinator has no state of its own: any
// server reads the job's record and the reports, calls [Advance], and swaps the
// result in. docs/rounds.md gives the phases and the reasons.
package round

import (
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// The kinds of round.
const (
	Fill   = "fill"
	Reload = "reload"
	Save   = "save"
)

// The phases, in order. A round with no worker to hold starts at Survey.
const (
	Pause  = "pause"
	Survey = "survey"
	Copy   = "copy"
	Switch = "switch"
)

// keptOutcomes is enough for a caller or an agent that was away for a few rounds.
const keptOutcomes = 16

// Advance returns the job one step on, or an equal one if it must wait. members
// come from [Members], and random gives a new unguessable word at each call.
func Advance(job *pb.Job, members []*pb.Agent, random func() string) *pb.Job {
	if len(members) == 0 && job.Round == nil {
		return dormant(job)
	}
	job = proto.CloneOf(job)
	job.Roster = roster(members)
	if job.Round != nil {
		proceed(job, members)
		return job
	}
	job.Weights = leading(job.Weights, members)
	beginFill(job, members, random)
	return job
}

// dormant returns what is kept of a job with no live agent. That is nothing, unless
// some missed a switch: they may only be out of touch, and must hear of it.
func dormant(job *pb.Job) *pb.Job {
	kept := &pb.Job{}
	for _, o := range job.Outcomes {
		if o.Switched && o.Problem != "" {
			kept.Outcomes = append(kept.Outcomes, proto.CloneOf(o))
		}
	}
	return kept
}

// CallOff returns the job without the round of that id, unless it is too late.
func CallOff(job *pb.Job, id, reason string) *pb.Job {
	job = proto.CloneOf(job)
	if job.Round.GetId() == id && job.Round.Phase != Switch {
		finish(job, reason)
	}
	return job
}

// Outcome returns how a round ended, or nil if it has not, or is forgotten.
func Outcome(job *pb.Job, id string) *pb.RoundOutcome {
	for _, o := range job.GetOutcomes() {
		if o.Id == id {
			return o
		}
	}
	return nil
}

func finish(job *pb.Job, problem string) {
	r := job.Round
	job.Round = nil
	outcome := &pb.RoundOutcome{Id: r.Id, Switched: r.Phase == Switch, Problem: problem}
	if outcome.Switched {
		outcome.Weights = r.To
	}
	job.Outcomes = append(job.Outcomes, outcome)
	job.Outcomes = job.Outcomes[max(0, len(job.Outcomes)-keptOutcomes):]
}

// voteIn returns an agent's vote in a round, or nil.
func voteIn(r *pb.Round, a *pb.Agent) *pb.Vote {
	if v := member(a).GetVote(); v.GetRound() == r.Id {
		return v
	}
	return nil
}

// proceed ends the round's phase once all have voted, or the round once one cannot.
func proceed(job *pb.Job, members []*pb.Agent) {
	r := job.Round
	present := Participants(r, members)
	problem := ""
	if len(present) < len(r.Agents) {
		problem = "an agent died or lost touch with the server"
		if missing := Lost(r.From, members); missing != "" {
			problem = fmt.Sprintf("the agent of ranks %s died or lost touch with the server", missing)
		}
	}
	voted := true
	for _, a := range present {
		v := voteIn(r, a)
		switch {
		case v.GetProblem() == "":
			voted = voted && v.GetPhase() == r.Phase
		case r.Kind == Fill && !r.Moves && !Holds(a, r.From) && r.Phase != Switch && len(r.Agents) > 1:
			// One newcomer that cannot join does not keep the others out.
			r.Agents = slices.DeleteFunc(r.Agents, func(id string) bool { return id == a.Id })
		case problem == "":
			problem = fmt.Sprintf("%s: %s", Describe(a), v.Problem)
		}
	}
	switch {
	case r.Phase == Switch && !voted:
		// Once the switch has begun the round cannot be undone, so it ends only after the other
		// agents have finished.
	case problem != "" || r.Phase == Switch:
		finish(job, problem)
	case voted:
		nextPhase(job, Participants(r, members))
	}
}

func nextPhase(job *pb.Job, present []*pb.Agent) {
	r := job.Round
	// A worker that stays on the old version may write again, so the copy waits until some worker
	// asks for the new one.
	early := r.Moves && anyMember(present, (*pb.Member).GetAttached) && !anyMember(present, (*pb.Member).GetAsked)
	switch {
	case r.Phase == Pause:
		r.Updates = commonUpdate(r, present)
		r.Phase = Survey
	case r.Phase == Survey:
		if problem := settleCheckpoint(r, present); problem != "" {
			finish(job, problem)
			return
		}
		for _, a := range present {
			if r.Kind != Reload && Holds(a, r.From) && a.Report.Weights.Touched {
				r.To.Touched = true
			}
		}
		r.Dry = r.Dry || early
		r.Phase = Copy
	case r.Dry || early:
		finish(job, "")
	default:
		if r.Kind != Save {
			r.To.Ranks = unite(r.To.Ranks, present)
			job.Weights = r.To
		}
		r.Phase = Switch
	}
}

// commonUpdate returns the highest update count among the workers, which the others must reach before the copy.
func commonUpdate(r *pb.Round, present []*pb.Agent) int64 {
	var most int64
	var past []int64
	for _, a := range present {
		v := voteIn(r, a)
		most = max(most, v.Updates)
		past = append(past, v.PastUpdates...)
	}
	// A worker may finish a step and detach before the others have begun it, which leaves a past
	// count of most+1. Any other past count was left by an earlier run.
	if slices.Contains(past, most+1) {
		return most + 1
	}
	return most
}

// settleCheckpoint names the checkpoint of a state that starts from one, or says why it cannot.
func settleCheckpoint(r *pb.Round, present []*pb.Agent) (problem string) {
	if r.Kind != Reload && r.From != nil {
		return ""
	}
	first := present[0]
	r.To.Checkpoint = voteIn(r, first).GetCheckpoint()
	for _, a := range present {
		// Only a reload fails here. In a first load, an agent with a different checkpoint refuses
		// the round itself.
		if other := voteIn(r, a).GetCheckpoint(); other != r.To.Checkpoint && r.Kind == Reload {
			return fmt.Sprintf("the agents have different checkpoints: %s has %s, and %s has %s",
				Describe(first), r.To.Checkpoint, Describe(a), other)
		}
	}
	return ""
}

// shortID returns a word that is long enough to tell states apart, and short enough to read.
func shortID(random func() string) string { return strings.ToLower(random()[:10]) }
