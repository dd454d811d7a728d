// Package carry decides where each element of a new version comes from, given
// what the agents say of the running one. It refuses whatever could mix two
// states of the weights, and touches no memory. docs/agent.md gives the rules.
package carry

import (
	"bytes"
	"cmp"
	"context"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/internal/source"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Change is the step from a running plan to a new one, as one agent sees it.
type Change struct {
	From, To *shard.Index
	// Moves is false if the running memory, as it is, serves the new plan. All agents find the same.
	Moves bool

	ranks []int
	// lists has what each rank receives, by tensor.
	lists map[int]map[string][]*plan.TensorTransfers
	// rest has the new plan's tensors that are not carried over, as [plan.Plan.CarryFrom] returns them.
	rest map[string]error
	// restated marks the new tensors that might differ if they were loaded afresh,
	// since their dtype, the program's value for them or the plan's sources have changed.
	restated map[string]bool
	// used and moved mark the running tensors that are carried, and that change place on the way.
	used, moved map[string]bool
}

// NewChange compares two plans for an agent with at least one rank, which they need not have.
func NewChange(ctx context.Context, from, to *plan.Plan, ranks []int) (*Change, error) {
	c := &Change{
		From: shard.NewIndex(from), To: shard.NewIndex(to), ranks: ranks,
		lists:    map[int]map[string][]*plan.TensorTransfers{},
		restated: map[string]bool{}, used: map[string]bool{}, moved: map[string]bool{},
	}
	for _, rank := range ranks {
		lists, rest, err := to.CarryFrom(ctx, from, rank)
		if err != nil {
			return nil, err
		}
		c.rest, c.lists[rank] = rest, map[string][]*plan.TensorTransfers{}
		for _, list := range lists {
			c.lists[rank][list.Tensor] = append(c.lists[rank][list.Tensor], list)
		}
	}
	c.classify()
	c.Moves = len(c.moved)+len(c.restated) > 0 || !c.sameRegions() || c.restNeedsFilling()
	return c, nil
}

func (c *Change) classify() {
	oldValues, newValues := source.Values(c.From.Plan), source.Values(c.To.Plan)
	sameSources := slices.EqualFunc(c.From.Plan.Spec().GetSources(), c.To.Plan.Spec().GetSources(),
		func(a, b *plan.Source) bool { return proto.Equal(a, b) })
	for name, lists := range c.lists[c.ranks[0]] {
		t := c.To.Tensor(name)
		value := newValues[storedName(t)]
		for _, list := range lists {
			old := c.From.Tensor(list.Source)
			c.used[list.Source] = true
			otherValue := value != nil && !bytes.Equal(value, oldValues[storedName(old)])
			if list.Dtype != list.SourceDtype || otherValue || !sameSources {
				c.restated[name] = true
			}
			if !sameSources || !c.samePlace(old, t) {
				c.moved[list.Source] = true
			}
		}
	}
}

func storedName(t *pb.TensorInfo) string { return cmp.Or(t.Stored.GetName(), t.Name) }

func (c *Change) samePlace(old, t *pb.TensorInfo) bool {
	return old.Name == t.Name && old.Mesh == t.Mesh && old.Sharding == t.Sharding && slices.Equal(old.Shape, t.Shape) &&
		slices.Equal(old.Stored.GetOriginalDims(), t.Stored.GetOriginalDims())
}

// restNeedsFilling reports whether some tensor that takes memory cannot be carried.
func (c *Change) restNeedsFilling() bool {
	for name := range c.rest {
		if c.To.Tensor(name).GetShardBytes() > 0 {
			return true
		}
	}
	return false
}

// sameRegions reports whether both plans put every shard at the same offset. All ranks of a
// pipeline stage have the same offsets, so it is enough to check one rank of each mesh.
func (c *Change) sameRegions() bool {
	if len(c.From.Tensors) != len(c.To.Tensors) || !slices.Equal(c.From.Plan.Ranks(), c.To.Plan.Ranks()) {
		return false
	}
	ranks, meshes := slices.Clone(c.ranks), map[string]bool{}
	for _, t := range c.To.Tensors {
		if meshes[t.Mesh] {
			continue
		}
		meshes[t.Mesh] = true
		if layout, err := c.To.Plan.Layout(t.Name); err == nil {
			ranks = append(ranks, layout.Mesh().ID(0))
		}
	}
	sameShard := func(a, b *pb.TensorView) bool {
		return a.Name == b.Name && a.Offset == b.Offset && a.Bytes == b.Bytes
	}
	for _, rank := range ranks {
		// A rank that the plans lack has no view in either.
		old, _ := c.From.Plan.Rank(rank)
		view, _ := c.To.Plan.Rank(rank)
		if old.GetVariableRegionBytes() != view.GetVariableRegionBytes() ||
			!slices.EqualFunc(old.GetTensors(), view.GetTensors(), sameShard) {
			return false
		}
	}
	return true
}

// Doubtful lists the running tensors of which Route needs to know whether they
// were written, even if every rank can be read.
func (c *Change) Doubtful() map[string]bool {
	doubtful := map[string]bool{}
	for name := range c.restated {
		for _, list := range c.lists[c.ranks[0]][name] {
			doubtful[list.Source] = true
		}
	}
	loadsAfresh := c.restNeedsFilling()
	for _, t := range c.From.Tensors {
		if !c.used[t.Name] && (isTrained(t.Role) || loadsAfresh) {
			doubtful[t.Name] = true
		}
	}
	return doubtful
}

// isTrained reports whether tensors of a role change together at each step, so
// that one at another step would spoil the model.
func isTrained(role string) bool { return role == string(program.Parameter) || role == shard.Optimizer }
