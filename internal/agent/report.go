package agent

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/client"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// These keep a report within what the server stores.
const (
	maxDetail        = 2000
	maxUnfilledNames = 20
	maxNameBytes     = 200
)

func clip(text string, limit int) string {
	return strings.ToValidUTF8(text[:min(len(text), limit)], "?")
}

// A status is the part of a report that says what the agent is doing.
type status struct {
	version               int64
	commit, state, detail string
}

// announce sets the status. Its calls must not overlap.
func (a *agent) announce(commit client.Commit, state, detail string) {
	next := status{commit.Version, commit.ID, state, clip(detail, maxDetail)}
	if next == a.status {
		return
	}
	var report client.Report
	a.update(func() {
		a.status = next
		report = a.report()
	})
	report.Member = nil
	a.Events(report)
}

// report adds what is held to the status. The caller has the lock.
func (a *agent) report() client.Report {
	r := client.Report{
		Version: a.status.version,
		Commit:  a.status.commit,
		State:   a.status.state,
		Detail:  a.status.detail,
		Member:  a.member(),
	}
	for _, h := range a.holdings() {
		if h.Version != r.Version && !slices.Contains(r.Held, h.Version) {
			r.Held = append(r.Held, h.Version)
		}
	}
	if a.current == nil {
		return r
	}
	for _, view := range a.current.views {
		rank := int(view.Rank)
		r.Ranks = append(r.Ranks, client.RankReport{
			Rank:   rank,
			Device: deviceName(a.devices[rank]),
			Bytes:  view.VariableRegionBytes + a.graphBytes(view),
		})
	}
	m := a.current.memory
	unfilled := m.unfilledNames()
	r.Weights, r.Torn, r.UnfilledCount = m.weights, m.tornRanks(), len(unfilled)
	for _, name := range unfilled[:min(len(unfilled), maxUnfilledNames)] {
		r.Unfilled = append(r.Unfilled, clip(name, maxNameBytes))
	}
	return r
}

// member returns what the other agents need to know. The caller has the lock.
func (a *agent) member() *pb.Member {
	if a.Once {
		return nil
	}
	m := &pb.Member{Follows: a.Version, PeerAddress: a.PeerAddress, PeerCertificate: a.certificate, Vote: a.vote}
	if h := a.current; h != nil {
		m.HeldVersion, m.HeldCommit, m.Attached = h.Version, h.ID, len(h.memory.gate.workers) > 0
	}
	if s := a.next; s != nil && s.staged && s.ID == a.status.commit {
		m.Staged, m.Checked = true, s.checked
		m.Moves = s.change != nil && s.change.Moves
		for req := range a.waiting {
			m.Asked = m.Asked || asksFor(req, s.Version)
		}
	}
	return m
}

// keepReporting reports every change, and often enough to keep the claim. It
// outlasts any outage, but not the loss of the ranks to another agent that stays.
func (a *agent) keepReporting(ctx context.Context, claim *client.Claim) error {
	var report client.Report
	reached, lastReached := true, time.Now()
	var displacedSince time.Time
	for {
		quiet, cancel := context.WithTimeout(ctx, a.TTL/4)
		sent := report.Proto()
		_ = a.await(quiet, func() bool { // Running out of time is as good a reason to report.
			report = a.report()
			return !proto.Equal(sent, report.Proto())
		})
		cancel()
		call, cancel := context.WithTimeout(ctx, a.TTL/2)
		err := claim.Report(call, report)
		cancel()
		if errors.Is(err, client.ErrNotFound) && a.programIsGone() {
			// The claim has been renewed all the same.
			err = nil
		}
		claimed := errors.Is(err, client.ErrClaimed)
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case claimed && !a.displaced:
			// Wait, and do not exit yet. Restoring a snapshot of etcd brings back the claims of
			// dead agents, which soon expire, and exiting would lose the weights.
			displacedSince = time.Now()
			a.Log.Warn("the ranks are claimed by another agent; offering nothing while that claim may expire",
				"cause", err)
		case claimed && time.Since(displacedSince) > 3*a.TTL:
			return err
		case err != nil && reached:
			a.Log.Warn("cannot report to the server; workers are still served", "cause", err)
		case err == nil && !reached:
			a.Log.Info("reporting to the server again")
		}
		reached = err == nil
		if reached {
			lastReached = time.Now()
		}
		// Only this goroutine changes the flags.
		out := time.Since(lastReached) > a.TTL
		displaced := claimed || a.displaced && !reached
		if out != a.outOfTouch || displaced != a.displaced {
			a.update(func() { a.outOfTouch, a.displaced = out, displaced })
		}
	}
}

func (a *agent) programIsGone() (gone bool) {
	a.inspect(func() { gone = a.catalog.read && len(a.catalog.stored) == 0 })
	return gone
}

// leave records the last state and frees the ranks. If the server is away, the claim expires instead.
func (a *agent) leave(claim *client.Claim) {
	if claim == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	a.mu.Lock()
	report := a.report()
	a.mu.Unlock()
	err := errors.Join(claim.Report(ctx, report), claim.Release(ctx))
	if err != nil && !errors.Is(err, client.ErrClaimed) && !errors.Is(err, client.ErrNotFound) {
		a.Log.Warn("could not release the ranks; the claim will expire", "after", a.TTL)
	}
}
