package search

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file sums up the trials.

// A kind is a family of layouts that one would think of first.
type kind struct {
	name string
	has  func(*job, roles) bool
}

func (r roles) isDataOnly() bool { return r.data > 1 && r.context*r.tensor*r.expert*r.stages == 1 }

var obvious = []kind{
	{"data parallelism alone", func(_ *job, r roles) bool { return r.isDataOnly() && r.fsdp == 1 }},
	{"FSDP alone", func(_ *job, r roles) bool { return r.isDataOnly() && r.fsdp == r.data }},
	{"tensor parallelism over a node", func(j *job, r roles) bool {
		return r.tensor > 1 && r.tensor == min(j.probe.File.Cluster.GPUsPerNode, max(j.Devices, j.mesh.Size()))
	}},
	{"a pipeline", func(_ *job, r roles) bool { return r.stages > 1 }},
	{"expert parallelism", func(_ *job, r roles) bool { return r.expert > 1 }},
}

// conclude returns the result of a search that has ended with some error, or nil.
func (s *searcher) conclude(err error) (*distattrv1.SearchResult, error) {
	ranked := s.ranked()
	interrupted := s.ctx.Err() != nil && !budget.Exceeded(err)
	switch {
	case err != nil && (!interrupted || len(ranked) == 0 || ranked[0].Summary == nil):
		return nil, err
	case len(ranked) == 0:
		return nil, errors.New("no layout could be planned")
	case ranked[0].Summary == nil:
		// The shortest plan file has the least in it that the user did not write.
		return nil, slices.MinFunc(ranked, func(a, b *trial) int { return len(a.text) - len(b.text) }).failure
	}
	best := ranked[0]
	result := &distattrv1.SearchResult{
		PlanFile: best.text, Bound: best.bound, Planned: int32(len(ranked) + s.dropped),
		Alternatives: s.alternatives(ranked),
	}
	shown := s.leading(ranked)
	result.Candidates = convert.Each(shown, func(t *trial) *distattrv1.Candidate { return t.Candidate })
	if best.fits() {
		result.Settings = s.nearestSettings(ranked)
	}
	if !interrupted {
		err = s.complete(result, best)
	}
	result.Warnings = slices.Concat(s.warnings, s.idleStatements(best), slices.Sorted(slices.Values(s.troubles)))
	if s.ctx.Err() != nil && !budget.Exceeded(err) {
		result.Interrupted = true
		return result, s.ctx.Err()
	}
	if err != nil {
		return nil, err
	}
	return result, nil
}

// leading returns the best few that read differently. Those that do not fit are shown only if none does.
func (s *searcher) leading(ranked []*trial) (shown []*trial) {
	for _, t := range ranked {
		isAlike := func(other *trial) bool {
			readsAlike := other.Description == t.Description || other.roles == t.roles && s.mesh.IsZero()
			return readsAlike && other.mesh.Equal(t.mesh)
		}
		isEligible := t.Summary != nil && t.fits() == ranked[0].fits()
		if isEligible && len(shown) < s.Top && !slices.ContainsFunc(shown, isAlike) {
			shown = append(shown, t)
		}
	}
	return shown
}

// complete plans the candidates as a user would, which adds what no trial needs.
// It looks for more devices if none fits.
func (s *searcher) complete(result *distattrv1.SearchResult, best *trial) error {
	specs := convert.Each(result.Candidates, (*distattrv1.Candidate).GetSpec)
	candidates, err := s.Planner.Evaluate(s.ctx, specs...)
	if err != nil {
		return err
	}
	for k, c := range candidates {
		c.Description = result.Candidates[k].Description
	}
	result.Candidates = candidates
	if best.fits() {
		return nil
	}
	fewest, err := s.fewestDevices(best)
	result.FewestDevices = int32(fewest)
	return err
}

// alternatives returns the best trial of each obvious kind that the best of all is not of.
func (s *searcher) alternatives(ranked []*trial) (all []*distattrv1.Alternative) {
	add := func(name string, isOfKind func(*trial) bool) {
		k := slices.IndexFunc(ranked, func(t *trial) bool { return t.Summary != nil && isOfKind(t) })
		if k > 0 {
			all = append(all, &distattrv1.Alternative{
				Name: name, Candidate: ranked[k].Candidate, Reason: whyLost(ranked[k], ranked[0]),
			})
		}
	}
	if len(s.Spec.Shard) > 0 && !s.mesh.IsZero() {
		add("the plan file as it is", func(t *trial) bool {
			added := len(t.statements) + len(t.state.fsdp) + len(t.state.zero) + len(t.recomputed)
			return added == 0 && !t.recomputesScores && t.Spec.Pipeline.GetBalance() == s.Spec.Pipeline.GetBalance() &&
				(t.Spec.Pipeline == nil) == (s.Spec.Pipeline == nil)
		})
	}
	for _, own := range obvious {
		add(own.name, func(t *trial) bool { return own.has(s.job, t.roles) })
	}
	return all
}

// whyLost names the part of a step in which a trial is furthest behind the best.
func whyLost(t, best *trial) string {
	if !t.fits() {
		return t.Rejected
	}
	if float32(t.score) == float32(best.score) {
		return "as fast, with a longer plan file"
	}
	type part struct {
		what        string
		own, theirs float64
	}
	// Where batches differ, the best's times are scaled to as many sequences.
	scale := t.Summary.StepSeconds / t.score * best.score / best.Summary.StepSeconds
	a, b := t.Summary.Prediction, best.Summary.Prediction
	computing := "computing"
	if len(t.recomputed) > len(best.recomputed) {
		computing = fmt.Sprintf("computing, with %d layers recomputed to fit", len(t.recomputed))
	}
	worst := slices.MaxFunc([]part{
		{computing, a.ComputeSeconds, scale * b.ComputeSeconds},
		{"exposed communication", a.CommunicationSeconds, scale * b.CommunicationSeconds},
		{"waiting for the host", a.HostSeconds, scale * b.HostSeconds},
		{"waiting for other stages", a.IdleSeconds - a.HostSeconds, scale * (b.IdleSeconds - b.HostSeconds)},
	}, func(p, q part) int { return cmp.Compare(p.own-p.theirs, q.own-q.theirs) })
	return fmt.Sprintf("%.1f%% slower, mostly by %s more of %s",
		100*(t.score/best.score-1), units.Seconds(worst.own-worst.theirs), worst.what)
}
