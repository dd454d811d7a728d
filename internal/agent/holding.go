package agent

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/weights"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A holding is one version of the agent's ranks.
type holding struct {
	version int64
	shares  []*share
	// meshOf gives each tensor's mesh.
	meshOf map[string]string
	// workers counts the open attachments, under the agent's lock.
	workers int
}

// A share is one rank of a holding.
type share struct {
	manager *gpu.Manager
	view    *plan.RankView
	budget  gpu.Budget
	// fills and values hold, by tensor, what comes from the checkpoint and what from the program.
	fills  map[string]weights.Fill
	values map[string][]byte

	memory
	// frame is the answer to a worker.
	frame []byte
}

// memory is a share's allocation. Its job is nil until then.
type memory struct {
	job              *gpu.Job
	variables, graph *gpu.Region
	// The sizes of the regions' physical allocations.
	variablePieces, graphPieces []int64
	// exposed says that a worker may have written to it. It is under the agent's lock.
	exposed bool
}

func (h *holding) share(rank int) *share {
	for i := 0; h != nil && i < len(h.shares); i++ {
		if int(h.shares[i].view.Rank) == rank {
			return h.shares[i]
		}
	}
	return nil
}

// holdings lists the whole versions, the current one first. The caller has the lock.
func (a *agent) holdings() []*holding {
	if a.current == nil {
		return a.retired
	}
	return append([]*holding{a.current}, a.retired...)
}

// replaceCurrent offers next, which may be nil, from now on. The caller has the lock.
func (a *agent) replaceCurrent(next *holding) {
	a.retired = slices.DeleteFunc(slices.Clone(a.holdings()), func(h *holding) bool { return h == next })
	a.current, a.draining = next, false
	a.freeRetired()
}

// freeRetired frees the old versions that no worker has. The caller has the lock.
func (a *agent) freeRetired() {
	a.retired = slices.DeleteFunc(a.retired, func(h *holding) bool {
		if h.workers == 0 {
			a.free(h.shares...)
		}
		return h.workers == 0
	})
}

func (a *agent) free(shares ...*share) {
	for _, s := range shares {
		if s.job == nil {
			continue
		}
		// Closing again resumes where a failed call left off.
		if s.job.Close() != nil {
			if err := s.job.Close(); err != nil {
				a.Log.Warn("cannot free a rank's memory", "rank", s.view.Rank, "cause", err)
			}
		}
		s.job = nil
	}
}

// allocate gives a share its zeroed regions.
func (a *agent) allocate(s *share) (err error) {
	a.jobs++
	s.memory = memory{}
	if s.job, err = s.manager.NewJob(fmt.Sprintf("rank %d #%d", s.view.Rank, a.jobs), s.budget); err == nil {
		err = s.lay()
	}
	if err != nil {
		return fmt.Errorf("rank %d on %s: %w", s.view.Rank, deviceName(s.manager), err)
	}
	return nil
}

func (s *share) lay() (err error) {
	// The job refuses shards that overlap or leave the region.
	for _, t := range s.view.Tensors {
		if t.Bytes > 0 {
			if _, err := s.job.Place(t.Name, t.Offset, t.Bytes); err != nil {
				return err
			}
		}
	}
	if s.variables, err = s.job.VariableRegion(); err == nil && s.budget.Graph > 0 {
		s.graph, err = s.job.GraphRegion()
	}
	if err == nil {
		s.variablePieces, err = pieceSizes(s.variables)
	}
	if err == nil {
		s.graphPieces, err = pieceSizes(s.graph)
	}
	return err
}

// regions lists those that have memory.
func (s *share) regions() []*gpu.Region {
	return slices.DeleteFunc([]*gpu.Region{s.variables, s.graph}, func(r *gpu.Region) bool { return r == nil || r.Size() == 0 })
}

// footprint is the device memory that a share takes.
func (s *share) footprint() int64 {
	unit := s.manager.Device().Info().Granularity
	return (s.budget.Variable+unit-1)/unit*unit + (s.budget.Graph+unit-1)/unit*unit
}

// unchanged returns, for each tensor of s whose shard old also has, old's.
// That takes the same elements in the same order, from the same sources.
func (s *share) unchanged(old *share) map[string]*pb.TensorView {
	if old == nil {
		return nil
	}
	before, same := map[string]*pb.TensorView{}, map[string]*pb.TensorView{}
	for _, t := range old.view.Tensors {
		before[t.Name] = t
	}
	partial := func(t *pb.TensorView) string {
		_, rest, _ := strings.Cut(t.Sharding, "partial(")
		return rest
	}
	for _, t := range s.view.Tensors {
		o := before[t.Name]
		if o != nil && o.Dtype == t.Dtype && slices.Equal(o.Shape, t.Shape) && partial(o) == partial(t) &&
			slices.Equal(o.Stored.GetOriginalDims(), t.Stored.GetOriginalDims()) &&
			slices.EqualFunc(o.Dims, t.Dims, func(a, b *pb.DimRanges) bool { return proto.Equal(a, b) }) &&
			old.fills[t.Name].Equal(s.fills[t.Name]) && bytes.Equal(old.values[t.Name], s.values[t.Name]) {
			same[t.Name] = o
		}
	}
	return same
}

// identical reports whether old's memory, as it is, would do for h.
func (h *holding) identical(old *holding) bool {
	return old != nil && slices.EqualFunc(h.shares, old.shares, func(s, o *share) bool {
		same := s.unchanged(o)
		return s.view.Rank == o.view.Rank && s.budget == o.budget && len(s.view.Tensors) == len(o.view.Tensors) &&
			!slices.ContainsFunc(s.view.Tensors, func(t *pb.TensorView) bool { return same[t.Name] == nil || same[t.Name].Offset != t.Offset })
	})
}

// A move takes bytes from one offset of a rank's old region to one of its new.
type move struct{ from, to, size int64 }

// moves lists the unchanged shards that may hold anything but zeros, with neighbours joined.
func (s *share) moves(old *share, exposed bool) []move {
	var moves []move
	same, joinable := s.unchanged(old), false
	for _, t := range s.view.Tensors {
		o := same[t.Name]
		if o == nil || !exposed && s.fills[t.Name] == nil && s.values[t.Name] == nil {
			joinable = false
			continue
		}
		if n := len(moves) - 1; joinable && o.Offset-moves[n].from == t.Offset-moves[n].to {
			moves[n].size = t.Offset + t.Bytes - moves[n].to
		} else {
			moves, joinable = append(moves, move{o.Offset, t.Offset, t.Bytes}), true
		}
	}
	return slices.DeleteFunc(moves, func(m move) bool { return m.size == 0 })
}

// copyFrom carries out moves on the device.
func (s *share) copyFrom(old *share, moves []move) error {
	if len(moves) == 0 {
		return nil
	}
	stream, err := s.manager.Device().NewStream()
	if err != nil {
		return err
	}
	for i := 0; i < len(moves) && err == nil; i++ {
		err = stream.Copy(s.variables.Addr().Add(moves[i].to), old.variables.Addr().Add(moves[i].from), moves[i].size)
	}
	return errors.Join(err, stream.Synchronize(), stream.Close())
}
