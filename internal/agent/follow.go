package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/distattr/distattrd/client"
	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/source"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A failed version is tried again after a pause that doubles.
const firstPause, longestPause = 2 * time.Second, time.Minute

// A failure is why a version could not be placed.
type failure struct {
	commit, reason string
	// The version is tried again at this time, or as soon as the job's set of agents changes.
	retry  time.Time
	roster string
	pause  time.Duration
}

// reminder describes the last failure for a report. It is empty if there has been none.
func (f failure) reminder() string {
	if f.commit == "" {
		return ""
	}
	return "the last try failed: " + f.reason
}

// A situation is what the agent knows at one moment.
type situation struct {
	catalog
	job *pb.Job
	// running is the current holding, unless the job has other weights.
	running *holding
}

// follow does whatever the program and the job call for, until ctx ends or the agent cannot go on.
func (a *agent) follow(ctx context.Context) error {
	// Nothing signals the end of a pause before a retry, so the loop also wakes on a timer.
	tick := time.NewTicker(250 * time.Millisecond)
	defer tick.Stop()
	defer a.update(func() { a.discard(a.next) })
	for {
		var now situation
		var changed chan struct{}
		a.inspect(func() { now, changed = situation{a.catalog, a.job, a.running()}, a.changed })
		if err := a.step(ctx, now); err != nil {
			return err
		}
		select {
		case <-changed:
		case <-tick.C:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// step takes the next step, if there is one. Its errors end the agent.
func (a *agent) step(ctx context.Context, now situation) error {
	r := now.job.GetRound()
	switch {
	case now.job == nil:
		return nil
	case a.current != nil && a.current.memory.incarnation != now.incarnation:
		a.update(func() {
			a.discard(a.next)
			a.replaceCurrent(nil)
		})
		return nil
	case r != nil && slices.Contains(r.Agents, a.id):
		return a.takePart(ctx, r)
	}
	s := a.next
	if s != nil && (s.ID != now.wanted.ID || s.base != now.running || s.memory.incarnation != now.incarnation) {
		a.update(func() { a.discard(s) })
	}
	if a.failure.commit != now.wanted.ID {
		a.failure = failure{}
	}
	if h := a.current; h != nil && !h.resident && h.ID != now.wanted.ID && a.next == nil {
		// Workers get the current version until the wanted one is ready, so move it to the devices.
		// If that fails, it stays intact where it is.
		_, _ = a.makeResident(ctx)
	}
	var err error
	switch {
	case now.wanted.Version == 0:
		a.announce(client.Commit{}, stateWaiting, a.nothingWanted())
	case time.Now().Before(a.failure.retry) && a.failure.roster == now.job.Roster:
		a.show(now.wanted, stateFailed, a.failure.reason)
	case now.running != nil && now.running.ID == now.wanted.ID:
		err = a.offerCurrent(ctx)
	case a.next == nil || !a.next.staged:
		err = a.stage(ctx, now)
	default:
		a.showStaged(now.job)
	}
	if err == nil || ctx.Err() != nil {
		return ctx.Err()
	}
	a.fail(now.wanted, err.Error())
	if !a.placed && !isTransient(err) || errors.Is(err, gpu.ErrBroken) {
		return fmt.Errorf("version %d: %w", now.wanted.Version, err)
	}
	return nil
}

type downloadError struct{ error }

// isTransient reports whether a failure has its cause outside this machine, such as an unreachable
// server. Even the first version is tried again after one.
func isTransient(err error) bool {
	_, remote := errors.AsType[downloadError](err)
	return remote || errors.Is(err, errOutOfTouch) || errors.Is(err, source.ErrChanged)
}

func (a *agent) nothingWanted() string {
	if a.Version > 0 {
		return fmt.Sprintf("the program has no version %d", a.Version)
	}
	return "the program has no active version"
}

// show announces a state, and why the last reload or save failed.
func (a *agent) show(commit client.Commit, state, detail string) {
	if state == stateReady && a.notice != "" {
		detail = ""
	}
	a.announce(commit, state, joinClauses(a.notice, detail))
}

// fail gives up a version for a while.
func (a *agent) fail(commit client.Commit, reason string) {
	pause := min(max(2*a.failure.pause, firstPause), longestPause)
	a.failure = failure{commit: commit.ID, reason: reason, retry: time.Now().Add(pause), pause: pause}
	a.update(func() {
		a.discard(a.next)
		a.failure.roster = a.job.GetRoster()
	})
	a.show(commit, stateFailed, reason)
}

func (a *agent) offerCurrent(ctx context.Context) error {
	h := a.current
	if !h.resident {
		inTheWay, err := a.makeResident(ctx)
		if len(inTheWay) > 0 && err == nil {
			a.show(h.Commit, stateWaiting, waitingForWorkers(inTheWay))
		}
		if !h.resident {
			return err
		}
	}
	a.failure = failure{}
	a.show(h.Commit, stateReady, h.detail)
	return nil
}

// stage gets the wanted version as far as it can go without a round.
func (a *agent) stage(ctx context.Context, now situation) error {
	if a.next == nil {
		if err := a.prepare(ctx, now); err != nil {
			return err
		}
	}
	s := a.next
	inTheWay, err := a.reserve(s)
	if err != nil {
		return err
	}
	a.drainFor(s, now.job)
	if len(inTheWay) > 0 {
		a.show(s.Commit, stateWaiting, joinClauses(waitingForWorkers(inTheWay), a.failure.reminder()))
		return nil
	}
	// Loading now keeps the round short, which matters because the other agents' workers are paused during it.
	agreed := now.job.Weights
	if s.base == nil && s.loader != nil && (agreed == nil || agreed.Checkpoint == s.checkpoint.Fingerprint) {
		if err := a.preload(ctx, s); err != nil {
			return err
		}
	}
	a.update(func() { s.staged = true })
	return nil
}

// prepare sets next, and checks all that can be checked before any memory is touched.
func (a *agent) prepare(ctx context.Context, now situation) error {
	if a.status.commit != now.wanted.ID {
		a.notice = ""
	}
	if a.failure.commit == "" {
		a.announce(now.wanted, stateLoading, "")
	}
	v, err := a.download(ctx, now.wanted)
	if err != nil {
		return downloadError{err}
	}
	s, err := a.newStaging(ctx, v, now.running, now.incarnation)
	if err != nil {
		return err
	}
	a.update(func() { a.next = s })
	if s.base == nil {
		a.openCheckpoint(ctx, s)
	}
	// Where other agents hold the weights, the checkpoint may not be needed.
	if now.job.Weights == nil {
		return s.unusable
	}
	return nil
}

// drainFor keeps new workers off the old version if s needs its room, unless some agent has failed to place s.
func (a *agent) drainFor(s *staging, job *pb.Job) {
	drain := !s.resident && !job.Blocked && a.failure.commit == ""
	if drain != a.draining {
		a.update(func() { a.draining = drain })
	}
}

// showStaged says what the staged version waits for.
func (a *agent) showStaged(job *pb.Job) {
	s := a.next
	a.drainFor(s, job)
	switch {
	case s.checked && !job.Blocked:
		a.show(s.Commit, stateReady, "it takes over the running weights when a worker attaches")
	case a.failure.commit != "":
		// Keep showing why the last round failed until one succeeds.
	case job.Waiting == "" || time.Since(s.since) < time.Second:
		// The job's reason for waiting may be out of date: it may be waiting for this agent's own report.
	case job.Blocked:
		a.show(s.Commit, stateWaiting, job.Waiting)
	default:
		a.show(s.Commit, stateWaiting, "waiting for "+job.Waiting)
	}
}
