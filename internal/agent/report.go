package agent

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"time"

	"github.com/distattr/distattrd/client"
)

// maxDetail keeps a report within what the server stores.
const maxDetail = 2000

// announce sets the state that is reported.
func (a *agent) announce(version int64, state, detail string) {
	var report client.Report
	changed := false
	a.update(func() {
		before := a.report
		a.report = client.Report{Version: version, State: state, Detail: detail[:min(len(detail), maxDetail)]}
		report, changed = a.fullReport(), !reflect.DeepEqual(before, a.report)
	})
	if changed {
		a.Events(report)
	}
}

// fullReport adds what is held to the state. The caller has the lock.
func (a *agent) fullReport() client.Report {
	r := a.report
	for _, h := range a.holdings() {
		if h.version != r.Version && !slices.Contains(r.Held, h.version) {
			r.Held = append(r.Held, h.version)
		}
	}
	if a.current != nil {
		for _, s := range a.current.shares {
			r.Ranks = append(r.Ranks, client.RankReport{Rank: int(s.view.Rank), Device: deviceName(s.manager), Bytes: s.budget.Variable + s.budget.Graph})
		}
	}
	return r
}

// keepReporting reports every change, and often enough to keep the claim. It
// outlasts any outage, but not the loss of the ranks to another agent.
func (a *agent) keepReporting(ctx context.Context, claim *client.Claim) error {
	var report client.Report
	for reached := true; ; {
		quiet, cancel := context.WithTimeout(ctx, a.TTL/4)
		_ = a.await(quiet, func() bool { // Running out of time is as good a reason to report.
			last := report
			report = a.fullReport()
			return !reflect.DeepEqual(last, report)
		})
		cancel()
		call, cancel := context.WithTimeout(ctx, a.TTL/2)
		err := claim.Report(call, report)
		cancel()
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(err, client.ErrClaimed):
			return err
		case err != nil && reached:
			a.Log.Warn("cannot report to the server; workers are still served", "cause", err)
		case err == nil && !reached:
			a.Log.Info("reporting to the server again")
		}
		reached = err == nil
	}
}

// leave records the last state and frees the ranks. If the server is away, the claim expires instead.
func (a *agent) leave(claim *client.Claim) {
	if claim == nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	a.mu.Lock()
	report := a.fullReport()
	a.mu.Unlock()
	if err := errors.Join(claim.Report(ctx, report), claim.Release(ctx)); err != nil && !errors.Is(err, client.ErrClaimed) {
		a.Log.Warn("could not release the ranks; the claim will expire", "after", a.TTL)
	}
}
