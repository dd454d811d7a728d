package server

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/round"
	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/mesh"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

var agentStates = []string{"loading", "waiting", "ready", "failed"}

func (s *service) ClaimRanks(ctx context.Context, req *pb.ClaimRanksRequest) (*pb.ClaimRanksResponse, error) {
	ttl := cmp.Or(req.TtlSeconds, 10)
	if ttl < 2 || ttl > 3600 {
		return nil, invalidf("ttl_seconds is %d; want 2 to 3600, or 0 for 10", ttl)
	}
	a := store.Agent{ID: req.Agent, Host: req.Host}
	for _, r := range req.Ranks {
		a.Ranks = append(a.Ranks, int64(r))
	}
	return &pb.ClaimRanksResponse{TtlSeconds: ttl}, s.store.Claim(ctx, req.Name, a, time.Duration(ttl)*time.Second)
}

func (s *service) Report(ctx context.Context, req *pb.ReportRequest) (*pb.ReportResponse, error) {
	if !slices.Contains(agentStates, req.Report.GetState()) {
		return nil, invalidf("report.state is %q; want one of %q", req.Report.GetState(), agentStates)
	}
	if err := checkFollows(req.Report.Member.GetFollows()); err != nil {
		return nil, err
	}
	text, err := protojson.Marshal(req.Report)
	if err != nil {
		return nil, refused(err)
	}
	holds := append([]int64{req.Report.Version}, req.Report.HeldVersions...)
	changed, err := s.store.Report(ctx, req.Name, req.Agent, holds, text)
	if changed && req.Report.Member != nil {
		s.jobs.nudge(jobKey{req.Name, req.Report.Member.Follows})
	}
	return &pb.ReportResponse{}, err
}

func checkFollows(follows int64) error {
	if follows < -1 {
		return invalidf("follows is %d; want a version from 1, 0 for the active one or -1 for the latest", follows)
	}
	return nil
}

func (s *service) ReleaseRanks(ctx context.Context, req *pb.ReleaseRanksRequest) (*pb.ReleaseRanksResponse, error) {
	if err := s.store.Release(ctx, req.Name, req.Agent); err != nil {
		return nil, err
	}
	jobs, err := s.store.Jobs(ctx, req.Name)
	for _, follows := range jobs {
		s.jobs.nudge(jobKey{req.Name, follows})
	}
	return &pb.ReleaseRanksResponse{}, err
}

// agentsOf returns a program's live agents, and the dead ones that nobody has replaced.
func agentsOf(ctx context.Context, st *store.Store, name string) ([]*pb.Agent, error) {
	agents, err := st.Agents(ctx, name)
	var list []*pb.Agent
	for _, a := range agents {
		msg := &pb.Agent{
			Id:     a.ID,
			Host:   a.Host,
			Live:   a.Live,
			Time:   timestamppb.New(a.Time),
			Report: stored[pb.AgentReport](a.Report),
		}
		for _, r := range a.Ranks {
			msg.Ranks = append(msg.Ranks, int32(r))
		}
		list = append(list, msg)
	}
	return list, err
}

func (s *service) GetStatus(ctx context.Context, req *pb.GetStatusRequest) (*pb.GetStatusResponse, error) {
	v, err := s.versions.verified(ctx, req.Name, req.Version)
	if err != nil {
		return nil, err
	}
	agents, err := agentsOf(ctx, s.store, req.Name)
	if err != nil {
		return nil, err
	}
	ready := round.Ready(agents, v.Version, v.Commit)
	for _, a := range agents {
		if a.Report != nil {
			a.Report.Member = nil
		}
	}
	holdRanks := func(work *budget.Meter) { work.Hold(budget.Ranks, 48*int(v.plan.Summary().Ranks)) }
	if err := budget.Run(ctx, holdRanks); err != nil {
		return nil, err
	}
	ranks := v.ranks()
	missing := slices.DeleteFunc(slices.Clone(ranks), func(r int) bool { return ready[r] })
	return &pb.GetStatusResponse{
		Name: req.Name, Version: v.Version, Agents: agents,
		Ranks: int32(len(ranks)), Ready: int32(len(ranks) - len(missing)), Missing: mesh.FormatIDs(missing),
	}, nil
}
