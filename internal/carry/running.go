package carry

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/shard"
)

// A Set holds positions among a plan's persistent tensors, a bit each.
type Set []byte

// Has reports whether i is in s.
func (s Set) Has(i int) bool { return i >= 0 && i/8 < len(s) && s[i/8]&(1<<(i%8)) != 0 }

// Add puts i in s.
func (s *Set) Add(i int) {
	for len(*s) <= i/8 {
		*s = append(*s, 0)
	}
	(*s)[i/8] |= 1 << (i % 8)
}

// A Holder is a live agent that has some ranks of the running weights.
type Holder struct {
	// Name is for errors.
	Name  string
	Ranks []int
	// Own says that it is the agent that asks, and Lends that others can read its memory.
	Own, Lends bool
	// Written has the tensors that may differ from the checkpoint on any of its
	// ranks, and Unfilled those that nothing has filled on any.
	Written, Unfilled Set
	// UnfilledOn has, by rank, the other tensors that nothing has filled there.
	UnfilledOn map[int]Set
}

// An Absence says what became of a rank that has no holder.
type Absence int

const (
	// NeverHeld is a rank that no agent has held, so nothing has written to it.
	NeverHeld Absence = iota
	// Lost is a rank whose memory is gone. A tensor counts as unwritten on it if it is unwritten on
	// the other ranks.
	Lost
	// LostWritten is a rank that had workers, so its memory may hold writes that still matter.
	LostWritten
)

// Running is what is known of the running weights.
type Running struct {
	// Dropped has the parameters and optimiser state that workers had written to
	// when an earlier version left them out, as far as the agent that asks has seen.
	Dropped map[string]bool

	index   *shard.Index
	absent  map[int]Absence
	holders map[int]*Holder
	all     []*Holder
	// trained names a written parameter or optimiser state, if there is one.
	trained string
}

// NewRunning gathers the holders' answers about the plan of index.
func NewRunning(index *shard.Index, holders []*Holder, absent map[int]Absence) *Running {
	r := &Running{index: index, absent: absent, holders: map[int]*Holder{}, all: holders}
	for _, h := range holders {
		for _, rank := range h.Ranks {
			r.holders[rank] = h
		}
	}
	for _, t := range index.Tensors {
		if isTrained(t.Role) && r.written(t.Name) {
			r.trained = t.Name
			break
		}
	}
	return r
}

func (r *Running) written(tensor string) bool {
	i := r.index.Position(tensor)
	return slices.ContainsFunc(r.all, func(h *Holder) bool { return h.Written.Has(i) })
}

// Blank reports whether a tensor has a holder, and nothing has filled it on any.
func (r *Running) Blank(tensor string) bool {
	replicas, _ := r.index.Replicas(tensor) // A tensor that the plan lacks has no holder.
	i, held := r.index.Position(tensor), false
	for _, h := range r.all {
		if slices.ContainsFunc(h.Ranks, func(rank int) bool { return replicas[rank] != nil }) {
			if !h.Unfilled.Has(i) {
				return false
			}
			held = true
		}
	}
	return held
}

// Filled reports whether a rank has a holder, and something has filled its shard of a tensor.
func (r *Running) Filled(tensor string, rank int) bool {
	h, i := r.holders[rank], r.index.Position(tensor)
	return h != nil && !h.Unfilled.Has(i) && !h.UnfilledOn[rank].Has(i)
}

// wasWhole reports whether each of the running plan's ranks has had an agent.
func (r *Running) wasWhole() bool {
	return !slices.ContainsFunc(r.index.Plan.Ranks(), func(rank int) bool {
		return r.holders[rank] == nil && r.absent[rank] == NeverHeld
	})
}

// worstAbsence returns the most serious Absence, and the lowest rank that has it.
func (r *Running) worstAbsence() (worst Absence, which int) {
	for rank, absence := range r.absent {
		if absence > worst || absence == worst && rank < which {
			worst, which = absence, rank
		}
	}
	return worst, which
}

// sender returns a rank among replicas that can be read, and if possible one on which the tensor is filled.
func (r *Running) sender(tensor string, replicas []int, receiver, listed int) (rank int, holder *Holder) {
	rank, holder = r.nearest(replicas, receiver, listed)
	if holder == nil || r.Filled(tensor, rank) {
		return rank, holder
	}
	filled := slices.DeleteFunc(slices.Clone(replicas), func(replica int) bool { return !r.Filled(tensor, replica) })
	if other, h := r.nearest(filled, receiver, listed); h != nil {
		return other, h
	}
	return rank, holder
}

// nearest returns a rank among replicas that can be read: the receiver itself,
// another of its agent's, the one that the list names, or any other.
func (r *Running) nearest(replicas []int, receiver, listed int) (rank int, holder *Holder) {
	best := 0
	for i := range replicas {
		// Receivers start at different replicas, to share the load.
		replica := replicas[(i+receiver)%len(replicas)]
		h, worth := r.holders[replica], 0
		switch {
		case h == nil:
		case h.Own && replica == receiver:
			return replica, h
		case h.Own:
			worth = 3
		case h.Lends && replica == listed:
			worth = 2
		case h.Lends:
			worth = 1
		}
		if worth > best {
			best, rank, holder = worth, replica, h
		}
	}
	return rank, holder
}

// differs says why the replicas' shard of a tensor may differ from the checkpoint, or nil if it cannot.
func (r *Running) differs(tensor string, replicas []int) error {
	held := false
	for _, rank := range replicas {
		if h := r.holders[rank]; h != nil && h.Written.Has(r.index.Position(tensor)) {
			return fmt.Errorf("workers may have written to it on rank %d", rank)
		}
		held = held || r.holders[rank] != nil
	}
	if held {
		return nil
	}
	for _, rank := range replicas {
		switch {
		case r.absent[rank] == NeverHeld:
		case r.absent[rank] == LostWritten:
			return fmt.Errorf("rank %d had workers, who may have written to it", rank)
		case r.written(tensor):
			return fmt.Errorf("workers may have written to it on other ranks than %d", rank)
		case r.trained != "" && isTrained(r.index.Tensor(tensor).Role):
			return fmt.Errorf("the other ranks have moved on from it: workers may have written to %q", r.trained)
		}
	}
	return nil
}

// unreadable says why none of the replicas can be read.
func (r *Running) unreadable(replicas []int) string {
	for _, rank := range replicas {
		if h := r.holders[rank]; h != nil {
			return h.Name + " has no --peer-listen"
		}
	}
	return fmt.Sprintf("no live agent holds what rank %d had", replicas[0])
}
