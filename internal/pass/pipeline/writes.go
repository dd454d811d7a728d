package pipeline

import (
	"fmt"
	"iter"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/pass/infer"
)

// This file keeps a tensor on the stage of the ops that write into it.

// bindingWrites yields, in order, the writes that must reach the tensor itself, and not a copy that was sent.
func (s *stager) bindingWrites(withUpdates bool) iter.Seq2[int32, infer.Write] {
	return func(yield func(int32, infer.Write) bool) {
		for i := range int32(len(s.graph.Ops)) {
			if write := s.Writes.InPlace[i]; write.Seen && !yield(i, write) {
				return
			}
			for _, write := range s.Writes.Updated[i] {
				if withUpdates && !yield(i, write) {
					return
				}
			}
		}
	}
}

// needsOneCopy reports whether v is an activation that is written into, which would not reach other stages' copies.
func (s *stager) needsOneCopy(v int32) bool {
	o := s.Writes.Overwritten[v]
	binds := o.InPlace && o.Seen || o.Updated && s.heedsUpdates
	return binds && !s.graph.Vars[s.Writes.Roots[v]].Role.Persistent()
}

// updatesReach reports whether each op that updates a tensor is on just the stages that hold it.
func (s *stager) updatesReach() bool {
	for i, writes := range s.Writes.Updated {
		isElsewhere := func(v int32) bool { return !slices.Equal(s.Vars[v], s.Ops[i]) }
		for _, write := range writes {
			s.work.Spend(budget.Program, (20+s.count)*len(write.Aliases))
			if slices.ContainsFunc(write.Aliases, isElsewhere) {
				return false
			}
		}
	}
	return true
}

// checkWritesAcrossChunks refuses a write that must be seen in a tensor of an earlier chunk. Even
// on one stage, the chunks' backward passes are apart, and the write would be missing from one.
func (s *stager) checkWritesAcrossChunks() error {
	if s.parts == s.count {
		return nil
	}
	for i, write := range s.bindingWrites(true) {
		if v := write.Aliases[0]; write.Seen && !s.isShared(v) && !s.Holds(v, i) {
			return fmt.Errorf("%s writes into %q, which an earlier chunk made; split elsewhere",
				s.graph.Label(i), s.graph.Name(v))
		}
	}
	return nil
}
