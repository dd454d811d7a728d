package carry

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/internal/source"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

// A Checkpoint says what the checkpoint that the running weights started from can do.
type Checkpoint struct {
	// Unusable says why this agent cannot load from it, or is nil.
	Unusable error
	// Everywhere says that all who take part can.
	Everywhere bool
	// Preloaded says that this agent's new memory has been loaded from it already.
	Preloaded bool
	// Has reports whether it fills a shard. It is called only if Unusable is nil.
	Has func(source.Want) bool
}

// Routes says how an agent's new shards are filled. Each is in at most one of the
// lists. Boxes are copied last, over whatever the lists have put there.
type Routes struct {
	// Load is for the checkpoint. What that lacks stays zero.
	Load []source.Want
	// Values get only what the program keeps for them, and Blank nothing at all.
	Values, Blank []source.Want
	Boxes         map[*Holder][]source.Want
	// Diverges says that the result differs from a fresh load even if no worker has written.
	Diverges bool
	// Forfeited lists the ranks with no agent to which written elements should
	// have gone. They must count as Lost from now on.
	Forfeited []int
	// Dropped is the new version's [Running.Dropped].
	Dropped map[string]bool
}

// Route returns the routes for this agent's views of the new plan, or why it
// must not be filled. present lists the ranks of all who take part.
func (c *Change) Route(
	views []*plan.RankView, running *Running, checkpoint Checkpoint, present []int,
) (*Routes, error) {
	r := &router{
		Change:     c,
		running:    running,
		checkpoint: checkpoint,
		routes:     &Routes{Boxes: map[*Holder][]source.Want{}},
	}
	if c.Moves {
		if err := cmp.Or(r.checkDropped(), r.checkVacant(present)); err != nil {
			return nil, err
		}
	}
	for _, want := range source.Everything(views) {
		if err := r.route(want); err != nil {
			return nil, err
		}
	}
	r.routes.Dropped = r.dropped()
	return r.routes, nil
}

type router struct {
	*Change
	running    *Running
	checkpoint Checkpoint
	routes     *Routes
}

// dropsWrites reports whether the new version leaves out a running tensor that workers may have written to.
func (r *router) dropsWrites(tensor string) bool { return !r.used[tensor] && r.running.written(tensor) }

// dropped returns the trained tensors that this change or an earlier one has left behind.
func (r *router) dropped() map[string]bool {
	dropped := map[string]bool{}
	maps.Copy(dropped, r.running.Dropped)
	for _, t := range r.From.Tensors {
		if isTrained(t.Role) && r.dropsWrites(t.Name) {
			dropped[t.Name] = true
		}
	}
	maps.DeleteFunc(dropped, func(name string, _ bool) bool { return r.To.Tensor(name) != nil })
	return dropped
}

// checkDropped refuses to load a tensor from the checkpoint while dropping a tensor that workers
// have written and that may be the same one, perhaps under another name. That would silently undo
// training.
func (r *router) checkDropped() error {
	dropped := ""
	for _, t := range r.From.Tensors {
		if t.Role == string(program.Parameter) && r.dropsWrites(t.Name) {
			dropped = t.Name
		}
	}
	for _, name := range slices.Sorted(maps.Keys(r.rest)) {
		t, old, why := r.To.Tensor(name), r.From.Tensor(name), r.rest[name]
		switch {
		case why == nil || t.Role == shard.Gradient:
		case old != nil && r.running.written(name) && (isTrained(t.Role) || slices.Equal(old.Shape, t.Shape)):
			return fmt.Errorf("workers may have written to a tensor that cannot be carried over: %w", why)
		case isTrained(t.Role) && dropped != "":
			return fmt.Errorf("%q, which workers may have written to, "+
				"would be dropped while another is loaded afresh; "+
				"if the two are one, say so under sources: %w", dropped, why)
		}
	}
	return nil
}

// checkVacant refuses to send written elements to ranks that no agent holds.
// A job that never had all its ranks, as when one is tried alone, forfeits them instead.
func (r *router) checkVacant(present []int) error {
	taken := map[int]bool{}
	for _, rank := range present {
		taken[rank] = true
	}
	vacant := slices.DeleteFunc(slices.Clone(r.To.Plan.Ranks()), func(rank int) bool { return taken[rank] })
	if len(vacant) == 0 {
		return nil
	}
	start := fmt.Sprintf("start agents for ranks %s first", brief.IDs(mesh.FormatIDs(vacant), 200))
	if worst, rank := r.running.worstAbsence(); worst == LostWritten || worst == Lost && r.running.trained != "" {
		return fmt.Errorf("rank %d has lost its weights, which workers may have written to; %s", rank, start)
	}
	for _, t := range r.From.Tensors {
		if !r.moved[t.Name] || t.Role == shard.Gradient || !r.running.written(t.Name) {
			continue
		}
		if r.running.wasWhole() {
			return fmt.Errorf("workers may have written to tensor %q, and some of it could be lost; %s", t.Name, start)
		}
		r.routes.Forfeited = vacant
	}
	return nil
}

func (r *router) route(want source.Want) error {
	name := want.Tensor.Name
	lists := r.lists[want.Rank][name]
	why, isRest := r.rest[name]
	switch {
	case isRest && r.running.Dropped[name] && r.checkpoint.Unusable == nil && r.checkpoint.Has(want):
		return fmt.Errorf("an earlier version dropped %q, which workers may have written to, "+
			"and the checkpoint has it only as it was before; "+
			"reload, or ignore it under sources", name)
	case isRest && why != nil && isTrained(want.Tensor.Role):
		if r.checkpoint.Unusable != nil {
			return fmt.Errorf("the running version cannot supply %w; nor can the checkpoint: %w",
				why, r.checkpoint.Unusable)
		}
		r.routes.Load = append(r.routes.Load, want)
	case isRest || everyList(lists, r.running.Blank):
		r.loadIfAllCan(want)
	case r.restated[name] && r.canReload(lists):
		r.routes.Load = append(r.routes.Load, want)
	default:
		return r.routeBoxes(want, lists)
	}
	return nil
}

func everyList(lists []*plan.TensorTransfers, is func(source string) bool) bool {
	return !slices.ContainsFunc(lists, func(list *plan.TensorTransfers) bool { return !is(list.Source) })
}

// loadIfAllCan loads a shard from the checkpoint only if every agent can, so that no rank has zeros
// where another has loaded values.
func (r *router) loadIfAllCan(want source.Want) {
	if r.checkpoint.Everywhere {
		r.routes.Load = append(r.routes.Load, want)
	} else {
		r.routes.Values = append(r.routes.Values, want)
	}
}

// canReload reports whether every rank can take a tensor from the checkpoint, and lose nothing.
func (r *router) canReload(lists []*plan.TensorTransfers) bool {
	worst, _ := r.running.worstAbsence()
	return r.checkpoint.Everywhere && worst == NeverHeld && everyList(lists, func(name string) bool {
		return !r.running.written(name)
	})
}

// A choice is where one box can come from.
type choice struct {
	box *source.Box
	// holder is nil if none can be read.
	holder *Holder
	// inCheckpoint says that the checkpoint has the same elements.
	inCheckpoint bool
}

var errRestated = errors.New("its dtype, its value or the plan's sources have changed, " +
	"and the other ranks do not load it afresh")

func (r *router) routeBoxes(want source.Want, lists []*plan.TensorTransfers) error {
	var choices []choice
	for _, list := range lists {
		for _, transfer := range list.Transfers {
			c, err := r.choose(want, list, transfer)
			if err != nil && r.mayGoWithout(want) {
				r.routes.Blank = append(r.routes.Blank, want)
				return nil
			}
			if err != nil {
				return err
			}
			choices = append(choices, c)
		}
	}
	if len(choices) > 0 && !slices.ContainsFunc(choices, r.isFilled) {
		r.routes.Blank = append(r.routes.Blank, want)
		return nil
	}
	loads := r.checkpoint.Preloaded || slices.ContainsFunc(choices, func(c choice) bool { return c.holder == nil })
	if loads {
		r.routes.Load = append(r.routes.Load, want)
	}
	for _, c := range choices {
		if !loads || !c.inCheckpoint {
			want.Box = c.box
			r.routes.Boxes[c.holder] = append(r.routes.Boxes[c.holder], want)
		}
	}
	r.routes.Diverges = r.routes.Diverges || r.restated[want.Tensor.Name]
	return nil
}

// isFilled is false for a box that would bring only the zeros of an unfilled shard.
func (r *router) isFilled(c choice) bool {
	return c.holder == nil || r.running.Filled(c.box.List.Source, c.box.Rank)
}

// mayGoWithout reports whether a shard that cannot be read can be handed over as unfilled.
func (r *router) mayGoWithout(want source.Want) bool {
	switch {
	case want.Tensor.Role == shard.Gradient:
		// Each training step computes a gradient again, so none is lost.
		return true
	case r.Moves:
		return !isTrained(want.Tensor.Role) && r.onlyWorkersFill(want) && r.isExtraReplica(want)
	case isTrained(want.Tensor.Role):
		// A rank that is placed for the first time gets what it would have got at the start of the job.
		return r.running.absent[want.Rank] == NeverHeld && r.onlyWorkersFill(want)
	}
	// Untrained state, such as a cache, was lost with its agent, and the replacement cannot bring it back.
	return true
}

func (r *router) onlyWorkersFill(want source.Want) bool {
	return r.checkpoint.Unusable == nil && !r.checkpoint.Has(want)
}

// isExtraReplica reports whether a shard is one more copy of a whole tensor
// that all who have it now will keep, so that no write is lost without it.
func (r *router) isExtraReplica(want source.Want) bool {
	name := want.Tensor.Name
	if !everyList(r.lists[want.Rank][name], func(from string) bool { return from == name }) {
		return false
	}
	// The boxes were made from both layouts, so both exist.
	before, _ := r.From.Replicas(name)
	after, _ := r.To.Replicas(name)
	for rank, replicas := range before {
		if rank == want.Rank || len(replicas) < len(before) || len(after[rank]) < len(after) {
			return false
		}
	}
	return true
}

func (r *router) choose(want source.Want, list *plan.TensorTransfers, transfer *plan.Transfer) (choice, error) {
	byRank, err := r.From.Replicas(list.Source)
	if err != nil {
		return choice{}, err
	}
	replicas := byRank[int(transfer.FromRank)]
	cannot := cmp.Or(r.checkpoint.Unusable, r.running.differs(list.Source, replicas))
	if r.restated[list.Tensor] {
		cannot = cmp.Or(cannot, errRestated)
	}
	rank, holder := r.running.sender(list.Source, replicas, want.Rank, int(transfer.FromRank))
	if holder == nil && cannot != nil {
		return choice{}, fmt.Errorf("rank %d needs some of tensor %q, but %s, and the checkpoint cannot stand in: %w",
			want.Rank, list.Source, r.running.unreadable(replicas), cannot)
	}
	if holder == nil {
		return choice{inCheckpoint: true}, nil
	}
	from, err := r.From.Shard(list.Source, rank)
	box := &source.Box{List: list, Transfer: transfer, Rank: rank, Tensor: from}
	return choice{box, holder, cannot == nil}, err
}
