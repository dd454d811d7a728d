package agent

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/internal/weights"
	"github.com/distattr/distattrd/plan"
)

// errSuperseded ends the wait for a version that is no longer wanted.
var errSuperseded = errors.New("another version is wanted")

// place makes a version the current one. Until it is whole no worker sees it,
// and all that can be checked is checked before the old one is touched.
func (a *agent) place(ctx context.Context, p *plan.Plan, version int64) (err error) {
	if a.resume(version) {
		a.announce(version, stateReady, "")
		return nil
	}
	if a.report.Version != version || a.report.State != stateFailed {
		a.announce(version, stateLoading, "")
	}
	next, checkpoint, err := a.prepare(ctx, p, version)
	defer checkpoint.Close()
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			a.update(func() { a.draining = false })
			a.free(next.shares...)
		}
	}()
	old := a.current // Only this goroutine changes it.
	if err := a.makeRoom(ctx, next, old); err != nil {
		return err
	}
	detail, err := a.fill(ctx, next, old, checkpoint)
	if err != nil {
		return err
	}
	for _, s := range next.shares {
		if err := s.describe(version, next.meshOf); err != nil {
			return err
		}
	}
	a.update(func() { a.replaceCurrent(next) })
	a.placed = true
	a.announce(version, stateReady, detail)
	return nil
}

// resume goes back to a version that is still held.
func (a *agent) resume(version int64) (held bool) {
	a.update(func() {
		if i := slices.IndexFunc(a.holdings(), func(h *holding) bool { return h.version == version }); i >= 0 {
			held = true
			a.replaceCurrent(a.holdings()[i])
		}
	})
	return held
}

// prepare works out a holding, and touches no device. A rank that the version lacks holds nothing.
func (a *agent) prepare(ctx context.Context, p *plan.Plan, version int64) (h *holding, checkpoint *weights.Checkpoint, err error) {
	h = &holding{version: version, meshOf: map[string]string{}}
	for _, t := range p.Tensors() {
		h.meshOf[t.Name] = t.Mesh
	}
	var views []*plan.RankView
	for i, rank := range a.Ranks {
		view, err := p.Rank(rank)
		if errors.Is(err, plan.ErrNotFound) {
			continue
		} else if err != nil {
			return nil, nil, err
		}
		s := &share{manager: a.devices[i], view: view, budget: gpu.Budget{Variable: view.VariableRegionBytes}}
		if a.GraphRegion {
			s.budget.Graph = view.GraphRegionBytes
		}
		h.shares, views = append(h.shares, s), append(views, view)
	}
	fills := make([]map[string]weights.Fill, len(views))
	if a.Weights != "" {
		if checkpoint, err = weights.Open(a.Weights); err != nil {
			return nil, nil, err
		}
		if fills, err = checkpoint.Fills(ctx, p, views); err != nil {
			return nil, checkpoint, fmt.Errorf("checkpoint %s: %w", a.Weights, err)
		}
	}
	values := programValues(p)
	for i, s := range h.shares {
		s.fills = fills[i]
		s.takeValues(values)
	}
	return h, checkpoint, nil
}

// makeRoom gives next its memory, with the contents of the shards that it has in common with old.
func (a *agent) makeRoom(ctx context.Context, next, old *holding) error {
	identical := next.identical(old)
	for {
		if identical && a.takeCurrent() {
			for i, s := range next.shares {
				s.memory, old.shares[i].job = old.shares[i].memory, nil
			}
			return nil
		}
		a.mu.Lock()
		retired := len(a.retired)
		a.mu.Unlock()
		err := a.placeBeside(next, old)
		if !errors.Is(err, gpu.ErrOutOfMemory) || old == nil && retired == 0 {
			return err
		}
		a.free(next.shares...)
		if err := a.fitsAlone(next); err != nil {
			return fmt.Errorf("it would not fit even in place of the old version: %w", err)
		}
		a.update(func() { a.draining = true })
		if retired == 0 && !identical && a.takeCurrent() {
			return a.placeInstead(next, old)
		}
		if err := a.awaitWorkers(ctx, next.version, retired); err != nil {
			return err
		}
	}
}

// takeCurrent withdraws the current holding, if no worker is attached to it.
func (a *agent) takeCurrent() (taken bool) {
	a.update(func() {
		if taken = a.current != nil && a.current.workers == 0; taken {
			a.current = nil
		}
	})
	return taken
}

// awaitWorkers returns once fewer versions are retired, or none is and the current one has no workers.
func (a *agent) awaitWorkers(ctx context.Context, version int64, retired int) error {
	var held []int64
	a.update(func() {
		for _, h := range a.holdings() {
			if h.workers > 0 {
				held = append(held, h.version)
			}
		}
	})
	a.announce(version, stateWaiting, fmt.Sprintf("old and new do not fit together; waiting for the workers to detach from version %v", held))
	superseded := false
	err := a.await(ctx, func() bool {
		superseded = a.wanted != version
		return superseded || len(a.retired) < retired || retired == 0 && a.current.workers == 0
	})
	if err == nil && superseded {
		return errSuperseded
	}
	return err
}

// exposed reports whether a worker may have written to a share, which may be nil.
func (a *agent) exposed(s *share) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return s != nil && s.exposed
}

// placeBeside allocates next while old, which may be nil, stays whole.
func (a *agent) placeBeside(next, old *holding) error {
	for _, s := range next.shares {
		if err := a.allocate(s); err != nil {
			return err
		}
	}
	for _, s := range next.shares {
		before := old.share(int(s.view.Rank))
		s.exposed = a.exposed(before)
		if err := s.copyFrom(before, s.moves(before, s.exposed)); err != nil {
			return err
		}
	}
	return nil
}

// fitsAlone finds out whether next would fit if all else were freed, by
// allocating the difference. Only the device knows what other processes have left.
func (a *agent) fitsAlone(next *holding) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	more := map[*gpu.Manager]int64{}
	for _, s := range next.shares {
		more[s.manager] += s.footprint()
	}
	for _, h := range a.holdings() {
		for _, s := range h.shares {
			more[s.manager] -= s.footprint()
		}
	}
	for m, size := range more {
		region, err := m.NewRegion(max(size, 0))
		if err == nil {
			err = region.Close()
		}
		if err != nil {
			return fmt.Errorf("%s needs %s more: %w", deviceName(m), units.Bytes(size), err)
		}
	}
	return nil
}

// placeInstead frees old, which has been withdrawn, to allocate next. It goes
// one device at a time, whose unchanged shards wait in host memory.
func (a *agent) placeInstead(next, old *holding) error {
	defer a.free(old.shares...)
	for _, m := range a.managers {
		elsewhere := func(s *share) bool { return s.manager != m }
		if err := a.swap(slices.DeleteFunc(slices.Clone(next.shares), elsewhere), slices.DeleteFunc(slices.Clone(old.shares), elsewhere)); err != nil {
			return err
		}
		debug.FreeOSMemory()
	}
	return nil
}

func (a *agent) swap(next, old []*share) error {
	type parked struct {
		at   int64
		data []byte
	}
	saved, exposed := make([][]parked, len(next)), make([]bool, len(next))
	for i, s := range next {
		before := (&holding{shares: old}).share(int(s.view.Rank))
		exposed[i] = a.exposed(before)
		for _, m := range s.moves(before, exposed[i]) {
			data := make([]byte, m.size)
			if err := s.manager.Read(data, before.variables.Addr().Add(m.from)); err != nil {
				return err
			}
			saved[i] = append(saved[i], parked{m.to, data})
		}
	}
	a.free(old...)
	for i, s := range next {
		if err := a.allocate(s); err != nil {
			return err
		}
		s.exposed = exposed[i]
		for _, p := range saved[i] {
			if err := s.manager.Write(s.variables.Addr().Add(p.at), p.data); err != nil {
				return err
			}
		}
	}
	return nil
}

// fill writes the shards that next does not have from old, and says what it did.
func (a *agent) fill(ctx context.Context, next, old *holding, checkpoint *weights.Checkpoint) (detail string, err error) {
	var targets []weights.Target
	var total int64
	var kept, zero int
	for _, s := range next.shares {
		same, target := s.unchanged(old.share(int(s.view.Rank))), weights.Target{Manager: s.manager, Region: s.variables}
		for _, t := range s.view.Tensors {
			if fill := s.fills[t.Name]; same[t.Name] != nil {
				kept++
			} else if fill != nil {
				target.Fills, total = append(target.Fills, fill), total+fill.Bytes()
			} else if s.values[t.Name] == nil && t.Bytes > 0 {
				zero++
			}
		}
		if err := s.writeValues(same); err != nil {
			return "", err
		}
		targets = append(targets, target)
	}
	detail = fmt.Sprintf("%d shard(s) kept, %d zero", kept, zero)
	if total == 0 {
		return detail, nil
	}
	var progress weights.Progress
	start := time.Now()
	rate := func() string {
		return units.Bytes(int64(float64(progress.Written.Load())/time.Since(start).Seconds())) + "/s"
	}
	var ticking sync.WaitGroup
	done := make(chan struct{})
	ticking.Go(func() {
		for tick := time.Tick(time.Second); ; {
			select {
			case <-tick:
				a.announce(next.version, stateLoading, fmt.Sprintf("%s of %s at %s", units.Bytes(progress.Written.Load()), units.Bytes(total), rate()))
			case <-done:
				return
			}
		}
	})
	err = checkpoint.Load(ctx, targets, &progress)
	close(done)
	ticking.Wait()
	return fmt.Sprintf("loaded %s in %.2fs (%s), reading %s; %s", units.Bytes(total), time.Since(start).Seconds(), rate(), units.Bytes(progress.Read.Load()), detail), err
}
