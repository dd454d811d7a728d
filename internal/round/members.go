package round

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/mesh"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func member(a *pb.Agent) *pb.Member { return a.GetReport().GetMember() }

func filter(agents []*pb.Agent, keep func(*pb.Agent) bool) []*pb.Agent {
	return slices.DeleteFunc(slices.Clone(agents), func(a *pb.Agent) bool { return !keep(a) })
}

func anyMember(agents []*pb.Agent, is func(*pb.Member) bool) bool {
	return slices.ContainsFunc(agents, func(a *pb.Agent) bool { return is(member(a)) })
}

// Members returns the live agents of the job that follows a version.
func Members(agents []*pb.Agent, follows int64) []*pb.Agent {
	return filter(agents, func(a *pb.Agent) bool { return a.Live && member(a) != nil && member(a).Follows == follows })
}

// Participants returns the live agents that take part in a round.
func Participants(r *pb.Round, agents []*pb.Agent) []*pb.Agent {
	return filter(agents, func(a *pb.Agent) bool { return a.Live && slices.Contains(r.Agents, a.Id) })
}

// Holds reports whether an agent's ranks hold a state, which may be nil.
func Holds(a *pb.Agent, state *pb.WeightsState) bool {
	return state != nil && a.GetReport().GetWeights().GetId() == state.Id
}

// Ranks returns the ranks that the agents have claimed.
func Ranks(agents ...*pb.Agent) []int {
	var ranks []int
	for _, a := range agents {
		for _, rank := range a.Ranks {
			ranks = append(ranks, int(rank))
		}
	}
	return ranks
}

// Describe names an agent in a message.
func Describe(a *pb.Agent) string {
	return fmt.Sprintf("the agent of ranks %s on %.60s", brief.IDs(mesh.FormatIDs(Ranks(a)), 60), a.Host)
}

// rankSet parses a state's ranks. Text that is none gives none.
func rankSet(text string) map[int]bool {
	ranks, _ := mesh.ParseIDs(text)
	set := map[int]bool{}
	for _, rank := range ranks {
		set[rank] = true
	}
	return set
}

func formatSet(set map[int]bool) string { return mesh.FormatIDs(slices.Sorted(maps.Keys(set))) }

// unite adds to a list the agents' ranks, and those that they have forfeited.
func unite(ranks string, agents []*pb.Agent) string {
	set := rankSet(ranks)
	for _, rank := range Ranks(agents...) {
		set[rank] = true
	}
	for _, a := range agents {
		maps.Copy(set, rankSet(member(a).GetVote().GetForfeited()))
	}
	return formatSet(set)
}

// Lost lists the ranks that have held a state and are none of the agents'.
func Lost(state *pb.WeightsState, agents []*pb.Agent) string {
	set := rankSet(state.GetRanks())
	for _, rank := range Ranks(agents...) {
		delete(set, rank)
	}
	return formatSet(set)
}

func roster(members []*pb.Agent) string {
	sum := sha256.New()
	for _, a := range members {
		fmt.Fprintln(sum, a.Id)
	}
	return fmt.Sprintf("%x", sum.Sum(nil)[:8])
}

// leading returns the state of the weights that the job continues with. The members hold different
// states only after some were out of touch. A state then loses to its own descendants. Among
// unrelated states, the one whose loss would cost most wins.
func leading(incumbent *pb.WeightsState, members []*pb.Agent) *pb.WeightsState {
	newest := map[string]int64{}
	for _, a := range members {
		w := a.Report.Weights
		newest[w.GetLineage()] = max(newest[w.GetLineage()], w.GetGeneration())
	}
	var best *pb.WeightsState
	var bestWorth []int
	seen := map[string]bool{}
	for _, a := range members {
		w := a.Report.Weights
		if w == nil || seen[w.Id] || w.Generation < newest[w.Lineage] {
			continue
		}
		seen[w.Id] = true
		holders := filter(members, func(other *pb.Agent) bool { return Holds(other, w) })
		touched := slices.ContainsFunc(holders, func(h *pb.Agent) bool { return h.Report.Weights.Touched })
		// Prefer the state that workers have touched, then the one held on more ranks, then the one
		// that has ever had more ranks: the other was loaded while this one's holders were away.
		worth := []int{count(touched), len(Ranks(holders...)), len(rankSet(w.Ranks)), count(w.Id == incumbent.GetId())}
		if slices.Compare(worth, bestWorth) > 0 {
			best, bestWorth = w, worth
		}
	}
	if best != nil && best.Id == incumbent.GetId() {
		return incumbent
	}
	return proto.CloneOf(best)
}

func count(is bool) int {
	if is {
		return 1
	}
	return 0
}

// Ready returns the ranks that live agents have ready at a version. Where those
// hold different weights, only the ones that agree with the first count.
func Ready(agents []*pb.Agent, version int64, commit string) map[int]bool {
	ready := map[int]bool{}
	var first *pb.Agent
	for _, a := range agents {
		r := a.Report
		if !a.Live || r.GetState() != "ready" || r.Version != version || r.Commit != "" && r.Commit != commit {
			continue
		}
		if first == nil && r.Weights != nil {
			first = a
		}
		if r.Weights != nil && !sameModel(a, first) {
			continue
		}
		for _, rank := range Ranks(a) {
			ready[rank] = true
		}
	}
	return ready
}

// sameModel compares two agents' weights. Those of different jobs have only a checkpoint in common.
func sameModel(a, b *pb.Agent) bool {
	if member(a).GetFollows() == member(b).GetFollows() {
		return Holds(a, b.Report.Weights)
	}
	return a.Report.Weights.Checkpoint == b.Report.Weights.Checkpoint
}
