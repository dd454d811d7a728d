package agent

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/carry"
	"github.com/distattr/distattrd/internal/round"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/internal/source"
	"github.com/distattr/distattrd/internal/weights"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// surveyUnfilled adds to a vote the tensors that nothing has filled, on all of the ranks or on some.
func (a *agent) surveyUnfilled(m *memory, index *shard.Index, vote *pb.Vote) error {
	blank, filled := map[int][]*pb.TensorView{}, map[string]bool{}
	for _, view := range m.views {
		rank := int(view.Rank)
		var suspect []*pb.TensorView
		a.inspect(func() {
			if m.exposed[rank] {
				suspect = m.unfilled[rank]
			}
		})
		if err := a.recheck(m, rank, suspect); err != nil {
			return err
		}
		a.inspect(func() { blank[rank] = m.unfilled[rank] })
		for _, t := range without(view.Tensors, blank[rank]) {
			filled[t.Name] = filled[t.Name] || t.Bytes > 0
		}
	}
	var everywhere carry.Set
	// Ranks that lack the same tensors share an entry, which keeps the report small.
	alike := map[string][]int{}
	for _, rank := range slices.Sorted(maps.Keys(blank)) {
		var here carry.Set
		for _, t := range blank[rank] {
			if filled[t.Name] {
				here.Add(index.Position(t.Name))
			} else {
				everywhere.Add(index.Position(t.Name))
			}
		}
		if here != nil {
			alike[string(here)] = append(alike[string(here)], rank)
		}
	}
	vote.Unfilled, vote.UnfilledOn = everywhere, map[string][]byte{}
	for set, ranks := range alike {
		vote.UnfilledOn[mesh.FormatIDs(ranks)] = []byte(set)
	}
	return nil
}

// unfilledByRank unpacks a vote's UnfilledOn.
func unfilledByRank(vote *pb.Vote) map[int]carry.Set {
	sets := map[int]carry.Set{}
	for text, set := range vote.UnfilledOn {
		ranks, _ := mesh.ParseIDs(text) // An agent has formatted them.
		for _, rank := range ranks {
			sets[rank] = set
		}
	}
	return sets
}

// findWritten returns the tensors that may differ from the checkpoint on some rank. Workers do not
// say what they write, so it compares memory with the checkpoint. It does so only for tensors for
// which matters returns true, and only if the checkpoint is unchanged. All others count as written.
func (a *agent) findWritten(
	ctx context.Context, h *holding, index *shard.Index, unfilled carry.Set, matters func(tensor string) bool,
) (carry.Set, error) {
	var state *pb.WeightsState
	a.inspect(func() { state = h.memory.weights })
	checkpoint, unusable := source.Open(a.Weights)
	if unusable == nil {
		defer checkpoint.Close()
		unusable = sameCheckpoint(checkpoint, h.memory.origin, state, a.Weights)
	}
	// If no worker has attached, nothing is written. The exception is a checkpoint that was
	// rewritten but kept its fingerprint: other agents cannot tell it from the original, so they
	// must not use it in place of this memory.
	if !state.Touched && !errors.Is(unusable, errRewritten) {
		return nil, nil
	}
	suspects := slices.DeleteFunc(source.Everything(h.views), func(w source.Want) bool {
		return unfilled.Has(index.Position(w.Tensor.Name))
	})
	var written carry.Set
	var compared []source.Want
	for _, w := range suspects {
		if unusable == nil && matters(w.Tensor.Name) {
			compared = append(compared, w)
		} else {
			written.Add(index.Position(w.Tensor.Name))
		}
	}
	if len(compared) == 0 {
		return written, nil
	}
	differing, err := a.compare(ctx, h, checkpoint, compared)
	if err != nil {
		a.Log.Warn("cannot compare the weights with the checkpoint, so they count as written", "cause", err)
		differing = compared
	}
	for _, w := range differing {
		written.Add(index.Position(w.Tensor.Name))
	}
	return written, ctx.Err()
}

// batchBytes bounds the host memory that comparing takes, but for a larger shard.
const batchBytes = 1 << 30

// compare returns the shards whose bytes are not those that the checkpoint would give them.
func (a *agent) compare(
	ctx context.Context, h *holding, checkpoint *source.Checkpoint, wants []source.Want,
) (differing []source.Want, err error) {
	loader, err := checkpoint.For(ctx, h.plan, h.views)
	if err != nil {
		return nil, err
	}
	for len(wants) > 0 {
		n, size := 0, int64(0)
		for n < len(wants) && wants[n].Rank == wants[0].Rank && size < batchBytes {
			size += wants[n].Tensor.Bytes
			n++
		}
		found, err := a.compareBatch(ctx, h, loader, wants[:n])
		if err != nil {
			return nil, err
		}
		differing, wants = append(differing, found...), wants[n:]
	}
	return differing, nil
}

// compareBatch loads shards of one rank into spare memory, whose other pages cost nothing.
func (a *agent) compareBatch(
	ctx context.Context, h *holding, loader *source.Loader, wants []source.Want,
) (differing []source.Want, err error) {
	rank := wants[0].Rank
	fresh := &memory{views: []*plan.RankView{h.view(rank)}, parked: true}
	if err := a.allocate(fresh); err != nil {
		return nil, err
	}
	defer a.free(fresh)
	if err := loader.Fill(ctx, fresh.ranks, wants, &weights.Progress{}); err != nil {
		return nil, err
	}
	lane := shard.NewLane()
	defer func() { err = errors.Join(err, lane.Close()) }()
	for _, w := range wants {
		var loaded shard.Memory
		if loader.Has(w) {
			loaded = fresh.ranks[rank]
		}
		equal, err := lane.Equal(h.memory.ranks[rank], loaded, w.Tensor.Offset, w.Tensor.Bytes)
		if err != nil {
			return nil, err
		}
		if !equal {
			differing = append(differing, w)
		}
	}
	return differing, nil
}

// A census sorts a program's agents by their part in a round.
type census struct {
	all []*pb.Agent
	// present take part, and holders are those of them with the running weights.
	present, holders []*pb.Agent
	// outsiders are live agents that hold weights for another job. Their workers may still belong
	// to the same run as this job's.
	outsiders []*pb.Agent
}

func (a *agent) takeCensus(ctx context.Context, r *pb.Round) (census, error) {
	all, err := a.agents(ctx)
	if err != nil {
		return census{}, downloadError{err}
	}
	c := census{all: all, present: round.Participants(r, all)}
	for _, other := range c.present {
		if round.Holds(other, r.From) {
			c.holders = append(c.holders, other)
		}
	}
	for _, other := range all {
		member := other.Report.GetMember()
		if other.Live && member != nil && member.Follows != a.Version && other.Report.Weights != nil {
			c.outsiders = append(c.outsiders, other)
		}
	}
	return c, nil
}

// checkVotes makes sure that the census has everyone's survey. One that is missing would read as "nothing is written".
func (c census) checkVotes(r *pb.Round) error {
	for _, holder := range c.holders {
		vote := holder.Report.Member.GetVote()
		if vote.GetRound() != r.Id || vote.Phase != round.Survey && vote.Phase != round.Copy {
			return errStale
		}
	}
	return nil
}

// running returns what the votes say of the running weights, and each holder's agent.
func (c census) running(r *pb.Round, index *shard.Index, self string) (*carry.Running, map[*carry.Holder]*pb.Agent) {
	var holders []*carry.Holder
	agents := map[*carry.Holder]*pb.Agent{}
	for _, other := range c.holders {
		member := other.Report.Member
		h := &carry.Holder{
			Name:       round.Describe(other),
			Ranks:      round.Ranks(other),
			Own:        other.Id == self,
			Lends:      member.PeerAddress != "",
			Written:    member.Vote.Written,
			Unfilled:   member.Vote.Unfilled,
			UnfilledOn: unfilledByRank(member.Vote),
		}
		holders, agents[h] = append(holders, h), other
	}
	return carry.NewRunning(index, holders, c.absences(r, index.Plan)), agents
}

// absences says what became of the ranks of the running plan that have no holder.
func (c census) absences(r *pb.Round, p *plan.Plan) map[int]carry.Absence {
	known := map[int]carry.Absence{}
	once, _ := mesh.ParseIDs(r.From.Ranks) // The server has formatted them.
	for _, rank := range once {
		known[rank] = carry.Lost
	}
	for _, other := range c.all {
		// A dead agent matters if it had these weights, and a live one if it serves workers beside this job's.
		serves := other.Live && other.Report.GetState() == stateReady || slices.Contains(c.outsiders, other)
		relevant := round.Holds(other, r.From) || serves
		if !relevant || slices.Contains(c.present, other) {
			continue
		}
		for _, rank := range round.Ranks(other) {
			known[rank] = carry.Lost
			if other.Report.Weights.GetTouched() {
				known[rank] = carry.LostWritten
			}
		}
	}
	for _, rank := range round.Ranks(c.holders...) {
		delete(known, rank)
	}
	absent := map[int]carry.Absence{}
	for _, rank := range p.Ranks() {
		if known[rank] != carry.NeverHeld {
			absent[rank] = known[rank]
		}
	}
	return absent
}

// allReadable reports whether each new rank has an agent, which can read each old one.
func (c census) allReadable(from, to *plan.Plan) bool {
	silent := slices.ContainsFunc(c.holders, func(h *pb.Agent) bool { return h.Report.Member.PeerAddress == "" })
	return covers(c.holders, from) && covers(c.present, to) && (!silent || len(c.present) == 1)
}

func covers(agents []*pb.Agent, p *plan.Plan) bool {
	held := rankSet(agents)
	return !slices.ContainsFunc(p.Ranks(), func(rank int) bool { return !held[rank] })
}

func rankSet(agents []*pb.Agent) map[int]bool {
	set := map[int]bool{}
	for _, rank := range round.Ranks(agents...) {
		set[rank] = true
	}
	return set
}
