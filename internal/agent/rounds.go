package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/round"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A task is this agent's part in one kind of round.
type task interface {
	// survey adds to the vote what the others need to know.
	survey(ctx context.Context, r *pb.Round, vote *pb.Vote) error
	// copy does all that can fail, and changes nothing that workers see.
	copy(ctx context.Context, r *pb.Round, vote *pb.Vote) error
	// commit makes the copy take effect.
	commit(to *pb.WeightsState) error
	// conclude cleans up, however the round went. Its error ends the agent.
	conclude(e ending) error
}

// An ending says how a round went for this agent.
type ending struct {
	committed bool
	// undecided says that the agent is stopping after its copy, and the others may yet switch.
	undecided bool
	// own is this agent's failure, if any. problem describes that or another agent's.
	own     error
	problem string
}

var (
	errRoundOver  = errors.New("the round is over")
	errOutOfTouch = errors.New("it lost touch with the server")
	// errStale is no failure: the next round starts from fresh reports.
	errStale    = errors.New("it was not yet prepared for this; try again")
	errRepeated = errors.New("it has been through this round before; etcd may have been restored from a snapshot")
)

func (e ending) stale() bool { return strings.HasSuffix(e.problem, errStale.Error()) }

// followJob keeps job up to date. It outlasts any outage.
func (a *agent) followJob(ctx context.Context) error {
	req := &pb.WaitJobRequest{Name: a.Name, Follows: a.Version}
	for {
		// The server answers a long poll within seconds, unless it has been cut off.
		call, cancel := context.WithTimeout(ctx, 15*time.Second)
		res, err := a.Client.WeightsService().WaitJob(call, req)
		cancel()
		if connect.CodeOf(err) == connect.CodeUnimplemented && req.Revision == nil {
			return errors.New("the server is of an earlier release, through which agents cannot agree; " +
				"upgrade the servers first")
		}
		if err == nil {
			req.Revision = &res.Job.Revision
			a.update(func() { a.job = res.Job })
			continue
		}
		select {
		case <-time.After(200 * time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// agents returns the program's agents, with their votes.
func (a *agent) agents(ctx context.Context) ([]*pb.Agent, error) {
	res, err := a.Client.WeightsService().WaitJob(ctx, &pb.WaitJobRequest{
		Name:    a.Name,
		Follows: a.Version,
		Agents:  true,
	})
	return res.GetAgents(), err
}

// roundNamed returns the job's round if it has that id and includes this agent. The caller has the lock.
func (a *agent) roundNamed(id string) *pb.Round {
	if r := a.job.GetRound(); r.GetId() == id && slices.Contains(r.Agents, a.id) {
		return r
	}
	return nil
}

// takePart returns once the round is over.
func (a *agent) takePart(ctx context.Context, r *pb.Round) error {
	var t task
	switch r.Kind {
	case round.Reload:
		t = &reloading{agent: a}
	case round.Save:
		t = &saving{agent: a}
	default:
		t = &filling{agent: a}
	}
	vote := &pb.Vote{Round: r.Id}
	copied, own := a.prepareSwitch(ctx, r, t, vote)
	if own != nil {
		a.withdraw(vote, copied, own)
	}
	to, err := a.awaitDecision(ctx, r.Id)
	e := ending{own: own, undecided: copied && err != nil}
	// The other agents' workers were not paused for an agent that only joins. If it has withdrawn
	// from the round, its copy may therefore be out of date.
	outdated := own != nil && r.Kind == round.Fill && r.From != nil && !r.Moves && a.holder(r) == nil
	if err == nil && to != nil && copied && !outdated {
		a.lender.Recall()
		e.own, e.committed = t.commit(to), true
		a.castVote(vote, round.Switch, e.own)
	}
	a.thaw()
	if err == nil {
		err = a.await(ctx, func() bool {
			e.problem = round.Outcome(a.job, r.Id).GetProblem()
			return a.roundNamed(r.Id) == nil
		})
	}
	e.problem = explain(e.problem, e.own)
	fatal := t.conclude(e)
	// Clear the vote last: no new round begins while this agent still reports one.
	a.update(func() { a.vote = nil })
	if errors.Is(e.own, gpu.ErrBroken) {
		fatal = e.own
	}
	return cmp.Or(err, fatal)
}

// explain combines the server's reason for ending a round with this agent's own failure. If they
// differ both are shown, since the agent's failure may be only a consequence of the other.
func explain(ended string, own error) string {
	switch {
	case own == nil:
		return ended
	case ended == "" || strings.HasSuffix(ended, clip(own.Error(), maxProblem)):
		return own.Error()
	}
	return fmt.Sprintf("%s; and here: %v", clip(ended, maxProblem/2), own)
}

// withdraw tells the server why the agent cannot go on, and unpauses its workers at once.
//
// After the copy phase it may be too late to withdraw: the other agents may have switched, and this
// one must then follow. So if the round replaces the weights, they stay unchanged and no worker may
// attach until the agent has heard how it ended.
func (a *agent) withdraw(vote *pb.Vote, copied bool, problem error) {
	if !copied || !a.sealed {
		a.thaw()
	}
	a.castVote(vote, vote.Phase, problem)
}

// prepareSwitch goes through the phases before the switch. It fails only for a
// cause of this agent's own, and not because the round has ended.
func (a *agent) prepareSwitch(ctx context.Context, r *pb.Round, t task, vote *pb.Vote) (copied bool, err error) {
	// A second reload would drop what workers have written since the first.
	if a.joined[r.Id] {
		return false, errRepeated
	}
	a.joined[r.Id] = true
	ctx, stop := a.whileRound(ctx, r.Id)
	defer stop()
	defer func() {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		if errors.Is(err, errRoundOver) {
			err = nil
		}
	}()
	for r.Phase != round.Switch {
		switch r.Phase {
		case round.Pause:
			if h := a.holder(r); h != nil {
				a.pause(h.memory, vote)
			}
		case round.Survey:
			err = t.survey(ctx, r, vote)
		case round.Copy:
			err = t.copy(ctx, r, vote)
			copied = err == nil
		default:
			err = fmt.Errorf("it does not know the phase %q; it may be of an earlier release than the server", r.Phase)
		}
		if err != nil {
			return false, err
		}
		a.castVote(vote, r.Phase, nil)
		err = a.await(ctx, func() bool {
			if now := a.roundNamed(r.Id); now != nil {
				r = now
			}
			return r.Phase != vote.Phase
		})
		if err != nil {
			return copied, err
		}
	}
	return copied, nil
}

// whileRound returns a context that ends with the round. It also ends if the server
// has been unreachable for so long that workers should no longer be kept waiting.
func (a *agent) whileRound(ctx context.Context, id string) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	go func() {
		cause := errRoundOver
		err := a.await(ctx, func() bool {
			if a.outOfTouch {
				cause = errOutOfTouch
			}
			return a.outOfTouch || a.roundNamed(id) == nil
		})
		cancel(cmp.Or(err, cause))
	}()
	return ctx, func() { cancel(nil) }
}

// awaitDecision returns the state that a round has switched to, or nil if it never will.
func (a *agent) awaitDecision(ctx context.Context, id string) (to *pb.WeightsState, err error) {
	err = a.await(ctx, func() bool {
		r := a.roundNamed(id)
		switch {
		case r == nil:
			to = round.Outcome(a.job, id).GetWeights()
		case r.Phase == round.Switch:
			to = r.To
		}
		return r == nil || to != nil
	})
	return to, err
}

// maxProblem leaves room in a report's detail for whose problem it is.
const maxProblem = maxDetail - 300

// castVote reports that a phase is finished, or why the agent cannot go on.
func (a *agent) castVote(vote *pb.Vote, phase string, problem error) {
	vote.Phase, vote.Problem = phase, ""
	if problem != nil {
		vote.Problem = clip(problem.Error(), maxProblem)
	}
	a.update(func() { a.vote = proto.CloneOf(vote) })
}

// holder returns the current holding if it has the weights that a round starts from.
func (a *agent) holder(r *pb.Round) (h *holding) {
	a.inspect(func() {
		if a.current != nil && r.From != nil && a.current.memory.weights.GetId() == r.From.Id {
			h = a.current
		}
	})
	return h
}

// freeze holds the workers of a memory between two updates, until thaw.
func (a *agent) freeze(ctx context.Context, r *pb.Round, m *memory) error {
	if err := a.settle(ctx, m, r.Updates); err != nil {
		return err
	}
	return a.checkWhole(m)
}

// thaw lets workers attach and update again.
func (a *agent) thaw() {
	a.lender.Recall()
	a.update(func() {
		a.sealed = false
		for _, h := range a.holdings() {
			h.memory.gate.closed = false
		}
	})
}

// setWeights records a new state of the weights, but keeps this agent's note that workers may have
// written to them. The caller has the lock.
func (m *memory) setWeights(state *pb.WeightsState) {
	touched := m.weights.GetTouched()
	m.weights = proto.CloneOf(state)
	m.weights.Touched = m.weights.Touched || touched
}
