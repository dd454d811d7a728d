package agent

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/internal/source"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A memory is the variable regions of the agent's ranks, with one state of the
// weights in them. Versions with the same layout share it, so that a write
// through one is a write through all.
type memory struct {
	views []*plan.RankView
	// incarnation is that of the catalog when the memory was made.
	incarnation int
	// origin is the checkpoint that the weights started from, if this agent has seen it.
	origin source.Identity
	// dropped is as in [carry.Running].
	dropped map[string]bool
	// parked says that the regions are in spare host memory, because the devices have no room for them yet.
	parked bool
	ranks  source.Targets
	jobs   []*gpu.Job

	// The rest is under the agent's lock.
	// weights is replaced, never changed.
	weights *pb.WeightsState
	// unfilled has, by rank, the shards that had no source and were zeros when last looked at.
	unfilled map[int][]*pb.TensorView
	// exposed marks the ranks that have had a worker, and torn those on which one left an update unfinished.
	exposed, torn map[int]bool
	gate          gate
}

func newMemory(views []*plan.RankView, incarnation int) *memory {
	return &memory{
		views: views, incarnation: incarnation,
		exposed: map[int]bool{}, torn: map[int]bool{}, gate: gate{past: map[int]int64{}},
	}
}

// allocate gives m zeroed regions, on the devices unless it is parked.
func (a *agent) allocate(m *memory) error {
	m.ranks = source.Targets{}
	for _, view := range m.views {
		rank := int(view.Rank)
		manager := a.devices[rank]
		if m.parked {
			manager = a.spare
		}
		a.allocations++
		name := fmt.Sprintf("rank %d #%d", rank, a.allocations)
		job, err := manager.NewJob(name, gpu.Budget{Variable: view.VariableRegionBytes})
		if err == nil {
			m.jobs = append(m.jobs, job)
			m.ranks[rank], err = layOut(manager, job, view)
		}
		if err != nil {
			a.free(m)
			return fmt.Errorf("rank %d on %s: %w", rank, deviceName(manager), err)
		}
	}
	return nil
}

func layOut(manager *gpu.Manager, job *gpu.Job, view *plan.RankView) (*shard.Region, error) {
	// The job refuses shards that overlap or leave the region.
	for _, t := range view.Tensors {
		if t.Bytes > 0 {
			if _, err := job.Place(t.Name, t.Offset, t.Bytes); err != nil {
				return nil, err
			}
		}
	}
	region, err := job.VariableRegion()
	if err != nil {
		return nil, err
	}
	if err := checkExport(region); err != nil {
		return nil, err
	}
	return shard.NewRegion(manager, region)
}

// checkExport proves, before any worker asks, that a region can be handed over.
func checkExport(region *gpu.Region) error {
	if region.Size() == 0 {
		return nil
	}
	exported, err := region.Export()
	if err != nil {
		return err
	}
	return exported.Close()
}

func (a *agent) free(m *memory) { a.closeJobs(m.detach()) }

// detach leaves m without regions, and returns the jobs that own them.
func (m *memory) detach() []*gpu.Job {
	jobs := m.jobs
	m.jobs, m.ranks = nil, nil
	return jobs
}

func (a *agent) closeJobs(jobs []*gpu.Job) {
	for _, job := range jobs {
		a.closeTwice(job.Close)
	}
}

// closeTwice tries again after a failure, since closing resumes where it left off.
func (a *agent) closeTwice(closeIt func() error) {
	if closeIt() == nil {
		return
	}
	if err := closeIt(); err != nil {
		a.Log.Warn("cannot free a rank's memory", "cause", err)
	}
}

// unpark moves m to the devices. After an error it is as it was.
func (a *agent) unpark(ctx context.Context, m *memory) error {
	resident := &memory{views: m.views}
	if err := a.allocate(resident); err != nil {
		return err
	}
	for _, view := range m.views {
		from, to := m.ranks[int(view.Rank)], resident.ranks[int(view.Rank)]
		var pieces []shard.Piece
		for _, t := range without(view.Tensors, m.unfilled[int(view.Rank)]) {
			pieces = append(pieces, shard.Whole(t.Offset, t.Offset, t.Bytes, to.PieceLimit())...)
		}
		if err := shard.CopyAll(ctx, to, from, pieces); err != nil {
			a.free(resident)
			return err
		}
	}
	a.free(m)
	m.ranks, m.jobs, m.parked = resident.ranks, resident.jobs, false
	return nil
}

// without returns the shards whose tensors are not among the others.
func without(shards, others []*pb.TensorView) []*pb.TensorView {
	names := map[string]bool{}
	for _, t := range others {
		names[t.Name] = true
	}
	return slices.DeleteFunc(slices.Clone(shards), func(t *pb.TensorView) bool { return names[t.Name] })
}

// readable returns the regions as a source.
func (m *memory) readable() source.Ranks {
	ranks := source.Ranks{}
	for rank, region := range m.ranks {
		ranks[rank] = region
	}
	return ranks
}

// startsAsZeros reports whether zeros are a tensor's usual first value, as they are for a cache or a moment.
func startsAsZeros(t *pb.TensorView) bool {
	return t.Role == string(program.State) || t.Role == shard.Gradient || t.Role == shard.Optimizer
}

// reportedUnfilled returns the unfilled shards that workers are told of. Once a rank has had a
// worker, it leaves out those that normally start as zeros, since filling them is up to that
// worker. The caller has the lock.
func (m *memory) reportedUnfilled(rank int) []*pb.TensorView {
	return slices.DeleteFunc(slices.Clone(m.unfilled[rank]), func(t *pb.TensorView) bool {
		return m.exposed[rank] && startsAsZeros(t)
	})
}

// unfilledNames lists the reported unfilled tensors of all ranks, with those that start as zeros
// last. The caller has the lock.
func (m *memory) unfilledNames() []string {
	var first, last []string
	seen := map[string]bool{}
	for _, rank := range slices.Sorted(maps.Keys(m.unfilled)) {
		for _, t := range m.reportedUnfilled(rank) {
			switch {
			case seen[t.Name]:
			case startsAsZeros(t):
				last = append(last, t.Name)
			default:
				first = append(first, t.Name)
			}
			seen[t.Name] = true
		}
	}
	return append(first, last...)
}

// recheck reads the given shards of a rank, and stops listing as unfilled those that are no longer all zeros.
func (a *agent) recheck(m *memory, rank int, shards []*pb.TensorView) error {
	zero, err := m.ranks[rank].Zero(shards)
	if err == nil && len(zero) < len(shards) {
		a.update(func() { m.unfilled[rank] = without(m.unfilled[rank], without(shards, zero)) })
	}
	return err
}
