package agent

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/internal/carry"
	"github.com/distattr/distattrd/internal/source"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/internal/weights"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A staging is a holding that is being prepared, and that no worker can attach to yet.
type staging struct {
	*holding
	// base is the running holding that it follows, and change the step from that. Both are nil if there is none.
	base   *holding
	change *carry.Change
	// since is when it got its memory.
	since time.Time

	// loader is nil unless checkpoint is open and suits the version. unusable then says why.
	checkpoint *source.Checkpoint
	loader     *source.Loader
	unusable   error
	// preloaded says that the memory has been loaded from the checkpoint, and loaded says how that went.
	preloaded bool
	loaded    string

	// These are under the agent's lock. staged says that it waits only for a
	// round, and checked that a dry one has passed.
	staged, checked bool
}

// newStaging works out a version that is to follow base, which may be nil. It touches no device.
func (a *agent) newStaging(ctx context.Context, v version, base *holding, incarnation int) (*staging, error) {
	h, err := a.newHolding(v)
	if err != nil {
		return nil, err
	}
	s := &staging{holding: h, base: base}
	h.memory = newMemory(h.views, incarnation)
	if base == nil {
		return s, nil
	}
	s.change, err = carry.NewChange(ctx, base.plan, v.plan, a.Ranks)
	if err != nil {
		return nil, err
	}
	if !s.change.Moves {
		h.memory = base.memory
	}
	return s, nil
}

// shares reports whether s needs no memory but that which is running.
func (s *staging) shares() bool { return s.base != nil && s.memory == s.base.memory }

// openCheckpoint opens --weights afresh.
func (a *agent) openCheckpoint(ctx context.Context, s *staging) {
	s.checkpoint.Close()
	s.loader = nil
	s.checkpoint, s.unusable = source.Open(a.Weights)
	if s.unusable == nil {
		s.loader, s.unusable = s.checkpoint.For(ctx, s.plan, s.views)
	}
}

// reserve allocates the memory of s: on the devices if it fits beside the other holdings, and
// otherwise in spare host memory. In the second case it allocates nothing while workers are
// attached to other versions, and returns those versions.
func (a *agent) reserve(s *staging) (inTheWay []int64, err error) {
	fits, err := a.fitsBeside(s.holding)
	if err != nil {
		return nil, err
	}
	if !fits {
		inTheWay = a.attachedVersions()
	}
	if len(inTheWay) > 0 {
		return inTheWay, nil
	}
	if !s.shares() {
		s.memory.parked = !fits
		err = a.allocate(s.memory)
	}
	if err == nil && fits && !s.memory.parked {
		err = a.allocateGraphs(s.holding)
		s.resident = err == nil
	}
	s.since = time.Now()
	return nil, err
}

// discard frees a staging, which may be nil. The caller has the lock.
func (a *agent) discard(s *staging) {
	if s == nil {
		return
	}
	if s == a.next {
		a.next, a.draining = nil, false
	}
	s.checkpoint.Close()
	a.release(s.holding)
}

// preload fills all of s from its checkpoint.
func (a *agent) preload(ctx context.Context, s *staging) (err error) {
	everything := source.Everything(s.views)
	s.preloaded = true
	s.loaded, err = a.load(ctx, s, everything)
	s.memory.origin = s.checkpoint.Identity
	s.memory.unfilled = byRank(lacking(s.loader, everything))
	s.detail = describeFill(s.loaded, "", 0, s.memory.unfilled)
	return err
}

// load fills shards from the checkpoint, and says how that went.
func (a *agent) load(ctx context.Context, s *staging, wants []source.Want) (string, error) {
	total := s.loader.Bytes(wants)
	var progress weights.Progress
	took, err := a.showProgress(s.Commit, total, &progress, func() error {
		return s.loader.Fill(ctx, s.memory.ranks, wants, &progress)
	})
	if total == 0 {
		return "", err
	}
	return fmt.Sprintf("loaded %s, reading %s", speed(total, took), units.Bytes(progress.Read.Load())), err
}

// showProgress runs work and times it. If that takes long, and the version is not
// yet offered to workers, the agent's report says how far the work has got.
func (a *agent) showProgress(
	commit client.Commit, total int64, progress *weights.Progress, work func() error,
) (time.Duration, error) {
	start := time.Now()
	var ticking sync.WaitGroup
	defer ticking.Wait()
	done := make(chan struct{})
	defer close(done)
	onOffer := a.current != nil && a.current.ID == commit.ID && a.status.state == stateReady
	ticking.Go(func() {
		for tick := time.Tick(time.Second); !onOffer; {
			select {
			case <-tick:
				written := progress.Written.Load()
				a.announce(commit, stateLoading, fmt.Sprintf("%s of %s at %s",
					units.Bytes(written), units.Bytes(total), rate(written, time.Since(start))))
			case <-done:
				return
			}
		}
	})
	err := work()
	return time.Since(start), err
}

func rate(bytes int64, took time.Duration) string {
	return units.Bytes(int64(float64(bytes)/took.Seconds())) + "/s"
}

func speed(bytes int64, took time.Duration) string {
	return fmt.Sprintf("%s in %.2fs (%s)", units.Bytes(bytes), took.Seconds(), rate(bytes, took))
}

func describeFill(loaded, copied string, kept int, unfilled map[int][]*pb.TensorView) string {
	zero := 0
	for _, shards := range unfilled {
		zero += len(shards)
	}
	return joinClauses(loaded, copied, fmt.Sprintf("%d shard(s) kept, %d zero", kept, zero))
}

// joinClauses leaves out the empty ones.
func joinClauses(clauses ...string) string {
	var kept []string
	for _, clause := range clauses {
		if clause != "" {
			kept = append(kept, clause)
		}
	}
	return strings.Join(kept, "; ")
}

// lacking returns the wants that a loader does not fill.
func lacking(loader *source.Loader, wants []source.Want) (lacks []source.Want) {
	for _, w := range wants {
		if !loader.Has(w) {
			lacks = append(lacks, w)
		}
	}
	return lacks
}

func byRank(wants []source.Want) map[int][]*pb.TensorView {
	shards := map[int][]*pb.TensorView{}
	for _, w := range wants {
		shards[w.Rank] = append(shards[w.Rank], w.Tensor)
	}
	return shards
}

// adopt makes s the current holding, with a state of the weights.
func (a *agent) adopt(s *staging, state *pb.WeightsState) {
	s.checkpoint.Close()
	a.failure, a.notice, a.placed = failure{}, "", true
	a.update(func() {
		s.memory.setWeights(state)
		if s == a.next {
			a.next = nil
		}
		a.replaceCurrent(s.holding)
	})
}

// makeResident moves the current holding to the devices, once earlier holdings have left room.
// Until then it returns the versions that still have workers.
func (a *agent) makeResident(ctx context.Context) (inTheWay []int64, err error) {
	h := a.current
	fits, err := a.fitsBeside(h)
	if !fits {
		return a.attachedVersions(), err
	}
	if h.memory.parked {
		err = a.unpark(ctx, h.memory)
	}
	if err == nil {
		err = a.allocateGraphs(h)
	}
	if err == nil {
		a.update(func() { h.resident = true })
	}
	return nil, err
}

// placeOnce loads a version, and tells no other agent.
func (a *agent) placeOnce(ctx context.Context, v version) error {
	s, err := a.newStaging(ctx, v, nil, 0)
	if err == nil {
		a.openCheckpoint(ctx, s)
		defer s.checkpoint.Close()
		err = s.unusable
	}
	if err == nil {
		_, err = a.reserve(s)
	}
	if err == nil {
		err = a.preload(ctx, s)
	}
	if err != nil {
		a.announce(v.Commit, stateFailed, err.Error())
		return fmt.Errorf("version %d: %w", v.Version, err)
	}
	a.update(func() { a.replaceCurrent(s.holding) })
	a.announce(v.Commit, stateReady, s.detail)
	return nil
}
