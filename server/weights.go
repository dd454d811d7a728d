package server

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"connectrpc.com/connect/v2"

	"github.com/distattr/distattrd/internal/round"
	"github.com/distattr/distattrd/internal/store"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func (s *service) WaitJob(ctx context.Context, req *pb.WaitJobRequest) (*pb.WaitJobResponse, error) {
	if err := checkFollows(req.Follows); err != nil {
		return nil, err
	}
	key, res := jobKey{req.Name, req.Follows}, &pb.WaitJobResponse{}
	err := s.watching(ctx, func(ctx context.Context) (err error) {
		res.Job, err = s.jobs.read(ctx, key)
		if err == nil && req.Revision != nil && *req.Revision == res.Job.Revision {
			res.Job, err = s.jobs.next(ctx, key, res.Job)
		}
		if err == nil && req.Agents {
			res.Agents, err = agentsOf(ctx, s.store, req.Name)
		}
		return err
	})
	return res, err
}

func (s *service) Reload(ctx context.Context, req *pb.ReloadRequest) (*pb.ReloadResponse, error) {
	id := roundID(round.Reload, req.RequestId)
	begin := func(job *pb.Job, members []*pb.Agent) (*pb.Job, error) {
		if len(members) == 0 || members[0].Report.Version == 0 {
			return nil, errors.New("no agent is on a version of it")
		}
		report := members[0].Report
		v, err := s.versions.verified(ctx, req.Name, report.Version)
		if err != nil {
			return nil, err
		}
		if report.Commit != "" && report.Commit != v.Commit {
			return nil, fmt.Errorf("its agents are on a version %d that has since been replaced", v.Version)
		}
		return round.BeginReload(job, members, id, v.ranks(), rand.Text)
	}
	weights, err := s.runRound(ctx, req.Name, req.RequestId, id, begin)
	return &pb.ReloadResponse{Weights: weights}, err
}

func (s *service) Save(ctx context.Context, req *pb.SaveRequest) (*pb.SaveResponse, error) {
	if err := store.CheckWord("label", req.Label); err != nil {
		return nil, err
	}
	id := roundID(round.Save+" "+req.Label, req.RequestId)
	begin := func(job *pb.Job, members []*pb.Agent) (*pb.Job, error) {
		return round.BeginSave(job, members, id, req.Label, rand.Text)
	}
	weights, err := s.runRound(ctx, req.Name, req.RequestId, id, begin)
	return &pb.SaveResponse{Weights: weights}, err
}

// roundID is the same for a repeat of a request, and only for that.
func roundID(what, requestID string) string { return what + " " + cmp.Or(requestID, store.NewID()) }

// runRound begins a round as soon as the job is free, and waits for its end.
func (s *service) runRound(
	ctx context.Context, name, requestID, id string, begin func(*pb.Job, []*pb.Agent) (*pb.Job, error),
) (*pb.WeightsState, error) {
	if requestID != "" {
		if err := store.CheckWord("request id", requestID); err != nil {
			return nil, err
		}
	}
	key, err := s.onlyJob(ctx, name)
	if err != nil {
		return nil, err
	}
	var outcome *pb.RoundOutcome
	err = s.watching(ctx, func(ctx context.Context) error {
		if err := s.beginRound(ctx, key, id, begin); err != nil {
			return err
		}
		job, err := s.jobs.read(ctx, key)
		for err == nil && job.Round.GetId() == id {
			job, err = s.jobs.next(ctx, key, job)
		}
		outcome = round.Outcome(job, id)
		return err
	})
	if ctx.Err() != nil {
		s.callOff(key, id)
	}
	switch {
	case err != nil:
		return nil, err
	case outcome == nil:
		return nil, unmet(name, "it was deleted, or lost all its agents, before they had finished")
	case outcome.Switched && outcome.Problem != "":
		return nil, unmet(name, "it took effect, but not everywhere: "+outcome.Problem)
	case !outcome.Switched:
		return nil, unmet(name, "nothing has changed: "+outcome.Problem)
	}
	return outcome.Weights, nil
}

func (s *service) beginRound(
	ctx context.Context, key jobKey, id string, begin func(*pb.Job, []*pb.Agent) (*pb.Job, error),
) error {
	for {
		var refusal error
		_, err := s.jobs.change(ctx, key, func(job *pb.Job, members []*pb.Agent) (*pb.Job, error) {
			refusal = nil
			if job.Round.GetId() == id || round.Outcome(job, id) != nil {
				return job, nil
			}
			next, err := begin(job, members)
			if _, fromStore := errors.AsType[*store.Error](err); err == nil || fromStore {
				return next, err
			}
			refusal = err
			return job, nil
		})
		switch {
		case err != nil || refusal == nil:
			return err
		case !errors.Is(refusal, round.ErrBusy):
			return unmet(key.name, refusal.Error())
		}
		select {
		case <-time.After(100 * time.Millisecond):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// callOff ends the round of a caller who has hung up, so that no worker stays held for it.
func (s *service) callOff(key jobKey, id string) {
	_, err := s.jobs.change(s.jobs.ctx, key, func(job *pb.Job, _ []*pb.Agent) (*pb.Job, error) {
		return round.CallOff(job, id, "the caller gave up"), nil
	})
	if err != nil {
		s.log.Warn("cannot call off a round", "program", key.name, "error", err)
	}
}

// onlyJob returns the job that all of a program's live agents belong to.
func (s *service) onlyJob(ctx context.Context, name string) (jobKey, error) {
	if _, err := s.store.Head(ctx, name); err != nil {
		return jobKey{}, err
	}
	agents, err := agentsOf(ctx, s.store, name)
	if err != nil {
		return jobKey{}, err
	}
	var first *pb.Agent
	for _, a := range agents {
		switch {
		case !a.Live || a.Report == nil:
		case a.Report.Member == nil:
			return jobKey{}, unmet(name, round.Describe(a)+" cannot take part: it runs with --once, "+
				"or is of an earlier release")
		case first == nil:
			first = a
		case a.Report.Member.Follows != first.Report.Member.Follows:
			return jobKey{}, unmet(name, fmt.Sprintf("%s and %s differ in --version, so they are not one job",
				round.Describe(first), round.Describe(a)))
		}
	}
	if first == nil {
		return jobKey{}, unmet(name, "it has no live agent")
	}
	return jobKey{name, first.Report.Member.Follows}, nil
}

func unmet(name, why string) error {
	return connect.Errorf(connect.CodeFailedPrecondition, "program %q: %s", name, why)
}
