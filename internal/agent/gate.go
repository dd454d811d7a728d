package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/attach"
	"github.com/distattr/distattrd/mesh"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A worker is one attachment. Its counts are under the agent's lock.
type worker struct {
	holding *holding
	rank    int
	// begun counts the worker's updates, and open says that the last has not ended. An abandoned
	// update is not counted, so a worker that repeats it still has the same count as the others.
	begun int64
	open  bool
}

// A gate pauses workers between two updates of the weights, for as long as their memory is being copied.
type gate struct {
	workers []*worker
	// While it is closed, only a worker that has begun fewer than upTo updates may begin another.
	closed bool
	upTo   int64
	// past has, by rank, the update count of a worker that has detached, until another attaches.
	past map[int]int64
}

func (g *gate) enter(w *worker) {
	g.workers = append(g.workers, w)
	delete(g.past, w.rank)
}

func (g *gate) leave(w *worker) {
	g.workers = slices.DeleteFunc(g.workers, func(other *worker) bool { return other == w })
	if w.begun > 0 {
		g.past[w.rank] = w.begun
	}
}

// lagging returns a worker that has begun some update and is exactly one behind the given count,
// on a rank where no worker has reached it. It returns nil if there is none.
func (g *gate) lagging(updates int64) *worker {
	reached := map[int]bool{}
	for _, w := range g.workers {
		reached[w.rank] = reached[w.rank] || w.begun == updates
	}
	for _, w := range g.workers {
		if w.begun > 0 && w.begun == updates-1 && !reached[w.rank] {
			return w
		}
	}
	return nil
}

// answer carries out one of a worker's requests.
func (a *agent) answer(ctx context.Context, w *worker, req *pb.UpdateRequest) (*pb.UpdateResponse, error) {
	m, res := w.holding.memory, &pb.UpdateResponse{}
	if !slices.Contains([]string{attach.Begin, attach.End, attach.Abandon}, req.Action) {
		return nil, fmt.Errorf("unknown action %q", req.Action)
	}
	err := a.await(ctx, func() bool {
		switch {
		case req.Action != attach.Begin:
			m.finishUpdate(w, req.Action == attach.Abandon)
		case w.open:
		case m.gate.closed && w.begun >= m.gate.upTo:
			return false
		default:
			w.begun++
			w.open = true
		}
		running := a.running()
		res.Superseded = running == nil || running.memory != m
		a.notify()
		return true
	})
	return res, err
}

// finishUpdate closes a worker's update, if it has one open. The caller has the lock.
func (m *memory) finishUpdate(w *worker, abandoned bool) {
	if !w.open {
		return
	}
	w.open = false
	m.torn[w.rank] = abandoned
	if abandoned {
		w.begun--
	}
}

// pause closes the gate, and adds to a vote how far the workers have got.
func (a *agent) pause(m *memory, vote *pb.Vote) {
	a.update(func() {
		m.gate.closed, m.gate.upTo = true, 0
		for _, w := range m.gate.workers {
			vote.Updates = max(vote.Updates, w.begun)
		}
		vote.PastUpdates = slices.Compact(slices.Sorted(maps.Values(m.gate.past)))
	})
}

// settle lets the workers catch up with those of the job that are ahead, and
// returns once none is inside an update. The gate stays closed.
func (a *agent) settle(ctx context.Context, m *memory, updates int64) error {
	ahead := false
	a.update(func() {
		m.gate.closed, m.gate.upTo = true, updates
		ahead = slices.ContainsFunc(m.gate.workers, func(w *worker) bool { return w.begun > updates })
	})
	// The round had no pause, because the server had not yet heard of these workers.
	if ahead {
		return errStale
	}
	isOpen := func(w *worker) bool { return w.open }
	// Wait only for workers that are inside an update or exactly one behind. One that is further
	// behind began counting at another time, and one that has begun no update may only be reading.
	// A torn rank (with a half-finished update) is refused anyway, so there is no need to wait for
	// it.
	isDue := func(w *worker) bool { return w.open || w.begun == updates-1 && !m.torn[w.rank] }
	grace, cancel := context.WithTimeout(ctx, a.TTL/2)
	defer cancel()
	_ = a.await(grace, func() bool { return !slices.ContainsFunc(m.gate.workers, isDue) })

	limit := 3 * a.TTL
	patience, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	var unsettled error
	err := a.await(patience, func() bool {
		if i := slices.IndexFunc(m.gate.workers, isOpen); i >= 0 {
			unsettled = fmt.Errorf("a worker of rank %d has been inside one update for over %v",
				m.gate.workers[i].rank, limit)
			return false
		}
		if w := m.gate.lagging(updates); w != nil && !m.torn[w.rank] {
			unsettled = fmt.Errorf("after %v a worker of rank %d is still at update %d, and other ranks are at %d; "+
				"every rank that writes must make one update for each step", limit, w.rank, w.begun, updates)
			return false
		}
		m.gate.upTo = 0
		return true
	})
	if errors.Is(err, context.DeadlineExceeded) {
		return unsettled
	}
	return err
}

// tornRanks lists the ranks on which a worker left an update unfinished. The caller has the lock.
func (m *memory) tornRanks() []int {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(m.torn)), func(rank int) bool { return !m.torn[rank] })
}

// checkWhole refuses memory that may hold half of an update.
func (a *agent) checkWhole(m *memory) error {
	var torn []int
	a.inspect(func() { torn = m.tornRanks() })
	if len(torn) > 0 {
		return fmt.Errorf("a worker of ranks %s began an update and never finished it, so they may hold half of one; "+
			"finish an update there, or reload", mesh.FormatIDs(torn))
	}
	return nil
}
