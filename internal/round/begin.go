package round

import (
	"errors"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/mesh"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// ErrBusy is a request that can be made again in a moment.
var ErrBusy = errors.New("the agents are busy")

// beginFill starts a round that fills a version, if some agents have staged it and no agent must be
// waited for. Otherwise it records in job.Waiting which agent that is.
func beginFill(job *pb.Job, members []*pb.Agent, random func() string) {
	job.Waiting, job.Blocked = "", false
	holds := func(a *pb.Agent) bool { return Holds(a, job.Weights) }
	holders := filter(members, holds)
	for _, a := range holders {
		if a.Report.State == "failed" && !member(a).Staged && a.Report.Commit != member(a).HeldCommit {
			job.Waiting, job.Blocked = fmt.Sprintf("%s failed: %s", Describe(a), a.Report.Detail), true
			return
		}
	}
	staged := filter(slices.Concat(holders, members), func(a *pb.Agent) bool { return member(a).Staged })
	if len(staged) == 0 {
		return
	}
	target := staged[0].Report
	r := &pb.Round{Kind: Fill, Version: target.Version, Commit: target.Commit, From: job.Weights}
	r.Moves = anyMember(holders, (*pb.Member).GetMoves)
	var present []*pb.Agent
	for _, a := range members {
		m := member(a)
		prepared := a.Report.Commit == r.Commit && m.Vote == nil && (m.Staged || holds(a) && m.HeldCommit == r.Commit)
		switch {
		case prepared:
			present = append(present, a)
		case holds(a), r.Moves && a.Report.State != "failed":
			job.Waiting = Describe(a)
			return
		}
	}
	attached := anyMember(holders, (*pb.Member).GetAttached)
	r.Dry = r.Moves && attached && !anyMember(present, (*pb.Member).GetAsked)
	if attached && !r.Moves {
		present, r.Dry = withoutReturning(job.Weights, present)
	}
	isDue := func(m *pb.Member) bool { return m.Staged && (!r.Dry || !m.Checked) }
	if !anyMember(present, isDue) {
		return
	}
	r.To = proto.CloneOf(r.From)
	if r.Moves || r.From == nil {
		r.To = successor(r.From, random)
	}
	copies := !r.Dry && (r.Moves || len(present) > len(holders))
	begin(job, r, random(), present, copies, random)
}

// withoutReturning leaves out the agents that replace lost ones, until a worker
// asks for their ranks. The lost agent's workers may still be stepping with the
// others, in memory that is no longer the job's, so a copy made now would fall
// behind. If nobody else has anything staged, it returns all for a dry round.
func withoutReturning(state *pb.WeightsState, present []*pb.Agent) (agents []*pb.Agent, dry bool) {
	once := rankSet(state.Ranks)
	others := filter(present, func(a *pb.Agent) bool {
		returns := slices.ContainsFunc(Ranks(a), func(rank int) bool { return once[rank] })
		return Holds(a, state) || !returns || member(a).Asked
	})
	if anyMember(others, (*pb.Member).GetStaged) {
		return others, false
	}
	return present, true
}

// begin makes r the job's round. copies says that it reads the ranks' memory.
func begin(job *pb.Job, r *pb.Round, id string, present []*pb.Agent, copies bool, random func() string) {
	r.Id, r.Secret, r.Phase = id, random(), Survey
	if copies && anyMember(present, (*pb.Member).GetAttached) {
		r.Phase = Pause
	}
	for _, a := range present {
		r.Agents = append(r.Agents, a.Id)
	}
	job.Round = r
}

// successor returns the state that follows one, which may be nil.
func successor(from *pb.WeightsState, random func() string) *pb.WeightsState {
	id := shortID(random)
	if from == nil {
		return &pb.WeightsState{Id: id, Lineage: id, Generation: 1}
	}
	return &pb.WeightsState{Id: id, Lineage: from.Lineage, Generation: from.Generation + 1, Checkpoint: from.Checkpoint}
}

// BeginReload returns the job with a round that loads the checkpoint afresh.
// ranks are those of the version that the members are on.
func BeginReload(job *pb.Job, members []*pb.Agent, id string, ranks []int, random func() string) (*pb.Job, error) {
	job, err := idle(job, members)
	if err != nil {
		return nil, err
	}
	target := members[0].Report
	if slices.ContainsFunc(members, func(a *pb.Agent) bool { return a.Report.Commit != target.Commit }) {
		return nil, fmt.Errorf("%w: they are on different versions", ErrBusy)
	}
	lost, _ := mesh.ParseIDs(Lost(job.Weights, members)) // Lost has formatted them.
	lost = slices.DeleteFunc(lost, func(rank int) bool { return !slices.Contains(ranks, rank) })
	if len(lost) > 0 {
		return nil, fmt.Errorf("ranks %s have lost their agent, and a reload is for all ranks or none; "+
			"start it again first", mesh.FormatIDs(lost))
	}
	r := &pb.Round{
		Kind:    Reload,
		Version: target.Version,
		Commit:  target.Commit,
		From:    job.Weights,
		To:      successor(job.Weights, random),
	}
	begin(job, r, id, members, false, random)
	return job, nil
}

// BeginSave returns the job with a round that saves its weights.
func BeginSave(job *pb.Job, members []*pb.Agent, id, label string, random func() string) (*pb.Job, error) {
	job, err := idle(job, members)
	if err != nil {
		return nil, err
	}
	holders := filter(members, func(a *pb.Agent) bool { return Holds(a, job.Weights) })
	if len(holders) == 0 {
		return nil, errors.New("no agent holds its weights yet")
	}
	held := member(holders[0])
	r := &pb.Round{
		Kind:    Save,
		Label:   label,
		Version: held.HeldVersion,
		Commit:  held.HeldCommit,
		From:    job.Weights,
		To:      proto.CloneOf(job.Weights),
	}
	begin(job, r, id, holders, true, random)
	return job, nil
}

// idle returns an up-to-date copy of a job that can begin a round.
func idle(job *pb.Job, members []*pb.Agent) (*pb.Job, error) {
	if len(members) == 0 {
		return nil, errors.New("it has no live agent")
	}
	if job.Round != nil || anyMember(members, func(m *pb.Member) bool { return m.Vote != nil }) {
		return nil, ErrBusy
	}
	job = proto.CloneOf(job)
	job.Weights = leading(job.Weights, members)
	return job, nil
}
