package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/carry"
	"github.com/distattr/distattrd/internal/round"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/internal/source"
	"github.com/distattr/distattrd/mesh"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A filling is this agent's task in a round that fills a staged version: from the checkpoint for
// the job's first version, and from the running weights afterwards.
type filling struct {
	*agent
	// staged is nil for an agent that has nothing to fill, and only lets joining agents read its memory.
	staged *staging
	held   *holding
	// first says that the job has no weights yet.
	first bool
	// dry says that the copy phase only checked the routes, and wrote that it wrote to the staged memory.
	dry, wrote bool
	diverges   bool
}

var (
	errOtherCheckpoint = errors.New("`distattrd reload` loads the new one on every rank, in place of what they hold")
	errRewritten       = fmt.Errorf("its files have been written anew; %w", errOtherCheckpoint)
)

// sameCheckpoint fails unless c is the checkpoint from which the weights in state were first
// loaded. origin is that checkpoint's identity as this agent saw it then, or zero if it did not.
func sameCheckpoint(c *source.Checkpoint, origin source.Identity, state *pb.WeightsState, path string) error {
	switch {
	case path == "" && state.Checkpoint != "":
		return errors.New("this agent has no --weights")
	case c.Fingerprint != state.Checkpoint:
		return fmt.Errorf("%s is checkpoint %s, but the job's weights started from %s; %w",
			path, c.Fingerprint, cmp.Or(state.Checkpoint, "none"), errOtherCheckpoint)
	case origin.Fingerprint == c.Fingerprint && !origin.Same(c.Identity):
		return fmt.Errorf("%s may not be the checkpoint that the job's weights started from: %w", path, errRewritten)
	}
	return nil
}

func (f *filling) survey(ctx context.Context, r *pb.Round, vote *pb.Vote) error {
	f.held, f.first = f.holder(r), r.From == nil
	if err := f.checkPrepared(r); err != nil {
		return err
	}
	if r.Moves && !r.Dry {
		f.update(func() { f.sealed = true })
	}
	if s := f.staged; s != nil && !s.shares() {
		f.surveyCheckpoint(ctx, r)
		if s.unusable == nil {
			vote.Checkpoint = &s.checkpoint.Fingerprint
		} else if f.first {
			return s.unusable
		}
	}
	if f.held == nil {
		return nil
	}
	c, err := f.takeCensus(ctx, r)
	if err != nil || !r.Moves && len(c.holders) == len(r.Agents) {
		return err
	}
	return f.surveyMemory(ctx, r, c, vote)
}

// checkPrepared fails if the agent has moved on since the report that the round began from.
func (f *filling) checkPrepared(r *pb.Round) error {
	s := f.next
	switch {
	case s == nil && f.held != nil && f.held.ID == r.Commit && !r.Moves:
		return nil
	case s == nil || !s.staged || s.ID != r.Commit || s.base != f.held:
		return errStale
	}
	f.staged = s
	if s.base != nil && s.change.Moves != r.Moves {
		return errors.New("the agents do not agree on whether the layout changes; they may be of different releases")
	}
	return nil
}

// surveyCheckpoint finds out whether the staged version can take anything from the checkpoint.
func (f *filling) surveyCheckpoint(ctx context.Context, r *pb.Round) {
	s := f.staged
	if !s.preloaded {
		f.openCheckpoint(ctx, s)
	}
	if f.first || s.checkpoint == nil {
		return
	}
	if f.held != nil {
		s.memory.origin = f.held.memory.origin
	}
	s.unusable = cmp.Or(sameCheckpoint(s.checkpoint, s.memory.origin, r.From, f.Weights), s.unusable)
	if s.unusable == nil {
		s.memory.origin = s.checkpoint.Identity
	}
}

// surveyMemory pauses the workers, adds the tensors that they have written to the vote, and lets
// other agents read the memory.
func (f *filling) surveyMemory(ctx context.Context, r *pb.Round, c census, vote *pb.Vote) (err error) {
	m := f.held.memory
	if r.Dry {
		err = f.checkWhole(m)
	} else {
		err = f.freeze(ctx, r, m)
	}
	if err != nil {
		return err
	}
	index := shard.NewIndex(f.held.plan)
	if err := f.surveyUnfilled(m, index, vote); err != nil {
		return err
	}
	// Finding out whether a tensor was written means reading the checkpoint. Skip that for tensors
	// that will be copied from memory either way.
	matters := func(string) bool { return true }
	if r.Moves && c.allReadable(f.held.plan, f.staged.plan) {
		doubtful := f.staged.change.Doubtful()
		matters = func(tensor string) bool { return doubtful[tensor] }
	}
	vote.Written, err = f.findWritten(ctx, f.held, index, vote.Unfilled, matters)
	if err == nil && !r.Dry {
		f.lender.Lend(r.Secret, m.readable())
	}
	return err
}

func (f *filling) copy(ctx context.Context, r *pb.Round, vote *pb.Vote) error {
	s := f.staged
	f.dry = r.Dry
	if s == nil || s.shares() {
		return nil
	}
	c, err := f.takeCensus(ctx, r)
	if err != nil {
		return err
	}
	if f.first {
		return f.loadFirst(ctx, r, c)
	}
	if err := c.checkVotes(r); err != nil {
		return err
	}
	change, err := f.changeFor(ctx, r, c)
	if err != nil {
		return err
	}
	running, lenders := c.running(r, change.From, f.id)
	if f.held != nil {
		running.Dropped = f.held.memory.dropped
	}
	checkpoint := carry.Checkpoint{Unusable: s.unusable, Preloaded: s.preloaded && s.unusable == nil, Has: s.loader.Has}
	checkpoint.Everywhere = !slices.ContainsFunc(c.present, func(other *pb.Agent) bool {
		vote := other.Report.Member.GetVote()
		return vote == nil || vote.Checkpoint == nil
	})
	routes, err := change.Route(s.views, running, checkpoint, round.Ranks(c.present...))
	if err != nil && len(c.outsiders) > 0 {
		return fmt.Errorf("%w; %s has another --version, so it is not of this job", err, round.Describe(c.outsiders[0]))
	}
	if err != nil || r.Dry {
		return err
	}
	f.wrote, f.diverges = true, routes.Diverges
	s.memory.dropped = routes.Dropped
	vote.Forfeited = mesh.FormatIDs(routes.Forfeited)
	return f.followRoutes(ctx, r, routes, lenders)
}

// loadFirst fills a version of a job that has no weights yet.
func (f *filling) loadFirst(ctx context.Context, r *pb.Round, c census) error {
	s := f.staged
	states := []*pb.WeightsState{r.To}
	for _, other := range c.all {
		// Agents with different --version flags form separate jobs, but their workers may belong to
		// one run. So their weights must come from the same checkpoint too.
		if other.Live && other.Report.GetWeights() != nil && other.Report.Member.GetHeldCommit() == r.Commit {
			states = append(states, other.Report.Weights)
		}
	}
	for _, state := range states {
		if err := sameCheckpoint(s.checkpoint, source.Identity{}, state, f.Weights); err != nil {
			f.first = false // The fault may be another agent's, so this one stays.
			return err
		}
	}
	if s.preloaded {
		return nil
	}
	return f.preload(ctx, s)
}

// changeFor returns the step from the running plan, which an agent that joins must first fetch.
func (f *filling) changeFor(ctx context.Context, r *pb.Round, c census) (*carry.Change, error) {
	s := f.staged
	switch {
	case s.change != nil:
		return s.change, nil
	case len(c.holders) == 0:
		return nil, errStale
	case !r.Moves:
		return carry.NewChange(ctx, s.plan, s.plan, f.Ranks)
	}
	held := c.holders[0].Report.Member
	from, err := f.Client.PlanOf(ctx, f.Name, client.Commit{Version: held.HeldVersion, ID: held.HeldCommit})
	if err != nil {
		return nil, fmt.Errorf("the running version %d: %w", held.HeldVersion, err)
	}
	return carry.NewChange(ctx, from, s.plan, f.Ranks)
}

func (f *filling) commit(to *pb.WeightsState) error {
	s := f.staged
	if s == nil {
		f.update(func() { f.held.memory.setWeights(to) })
		return nil
	}
	if s.shares() {
		s.detail = fmt.Sprintf("the same memory as version %d", s.base.Version)
	}
	to = proto.CloneOf(to)
	to.Touched = to.Touched || f.diverges
	f.adopt(s, to)
	return nil
}

func (f *filling) conclude(e ending) error {
	s := f.next
	switch {
	case e.committed || s == nil:
	case e.problem != "" && !e.stale():
		f.fail(s.Commit, e.problem)
		if f.first && !f.placed && e.own != nil && !isTransient(e.own) {
			return fmt.Errorf("version %d: %w", s.Version, e.own)
		}
	case f.wrote:
		f.update(func() { f.discard(s) })
	case f.dry && e.problem == "":
		f.failure = failure{}
		f.update(func() { s.checked = true })
	}
	return nil
}
