package shard

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// The roles of tensors that planning adds to a program's.
const (
	Gradient  = "gradient"
	Optimizer = "optimizer"
)

// An Index looks up a plan's shards by rank and name, and remembers what it
// has found. It is for one goroutine.
type Index struct {
	Plan *plan.Plan
	// Tensors are the persistent ones, in the plan's order.
	Tensors []*pb.TensorInfo

	positions map[string]int
	shards    map[int]map[string]*pb.TensorView
	// replicas has, by layout, each rank's group.
	replicas map[string]map[int][]int
}

// NewIndex returns an index of p.
func NewIndex(p *plan.Plan) *Index {
	x := &Index{
		Plan:      p,
		positions: map[string]int{},
		shards:    map[int]map[string]*pb.TensorView{},
		replicas:  map[string]map[int][]int{},
	}
	for _, t := range p.Tensors() {
		if program.Role(t.Role).Persistent() {
			x.positions[t.Name] = len(x.Tensors)
			x.Tensors = append(x.Tensors, t)
		}
	}
	return x
}

// Position returns a tensor's place in Tensors, or -1.
func (x *Index) Position(name string) int {
	if i, ok := x.positions[name]; ok {
		return i
	}
	return -1
}

// Tensor returns the persistent tensor of that name, or nil.
func (x *Index) Tensor(name string) *pb.TensorInfo {
	if i, ok := x.positions[name]; ok {
		return x.Tensors[i]
	}
	return nil
}

// Shard returns what a rank holds of a tensor.
func (x *Index) Shard(name string, rank int) (*pb.TensorView, error) {
	if x.shards[rank] == nil {
		view, err := x.Plan.Rank(rank)
		if err != nil {
			return nil, err
		}
		x.shards[rank] = make(map[string]*pb.TensorView, len(view.Tensors))
		for _, t := range view.Tensors {
			x.shards[rank][t.Name] = t
		}
	}
	t := x.shards[rank][name]
	if t == nil {
		return nil, fmt.Errorf("rank %d has no shard of %q", rank, name)
	}
	return t, nil
}

// Replicas returns, for each rank with elements of a tensor, the ranks that hold
// the same ones, ascending. Each rank of a partial tensor is alone, since its
// term is its own. The result must not be changed.
func (x *Index) Replicas(name string) (map[int][]int, error) {
	t := x.Tensor(name)
	if t == nil {
		return nil, fmt.Errorf("the plan has no tensor %q", name)
	}
	key := fmt.Sprint(t.Mesh, t.Sharding, t.Shape)
	if x.replicas[key] == nil {
		layout, err := x.Plan.Layout(name)
		if err != nil {
			return nil, err
		}
		x.replicas[key] = replicasOf(layout)
	}
	return x.replicas[key], nil
}

func replicasOf(layout *distattr.Layout) map[int][]int {
	partial := IsPartial(layout)
	groups := map[string][]int{}
	for _, s := range layout.Shards() {
		key := fmt.Sprint(s.Dims)
		if partial {
			key = fmt.Sprint(s.Rank)
		}
		if !slices.Contains(s.Shape(), 0) {
			groups[key] = append(groups[key], s.Rank)
		}
	}
	byRank := map[int][]int{}
	for _, group := range groups {
		slices.Sort(group)
		for _, rank := range group {
			byRank[rank] = group
		}
	}
	return byRank
}

// IsPartial reports whether a tensor's value is spread over ranks as the terms of a reduction.
func IsPartial(layout *distattr.Layout) bool {
	reduced := distattr.Sharding{Dims: layout.Sharding().Dims}
	whole, err := distattr.NewLayout(layout.Mesh(), layout.Shape(), reduced)
	return err != nil || !whole.Equal(layout)
}
