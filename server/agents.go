package server

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/timestamppb"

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
	text, err := protojson.Marshal(req.Report)
	if err != nil {
		return nil, refused(err)
	}
	holds := append([]int64{req.Report.Version}, req.Report.HeldVersions...)
	return &pb.ReportResponse{}, s.store.Report(ctx, req.Name, req.Agent, holds, text)
}

func (s *service) ReleaseRanks(ctx context.Context, req *pb.ReleaseRanksRequest) (*pb.ReleaseRanksResponse, error) {
	return &pb.ReleaseRanksResponse{}, s.store.Release(ctx, req.Name, req.Agent)
}

func (s *service) GetStatus(ctx context.Context, req *pb.GetStatusRequest) (*pb.GetStatusResponse, error) {
	v, err := s.versions.get(ctx, req.Name, req.Version)
	if err != nil {
		return nil, err
	}
	agents, err := s.store.Agents(ctx, req.Name)
	if err != nil {
		return nil, err
	}
	res := &pb.GetStatusResponse{Name: req.Name, Version: v.Version}
	ready := map[int]bool{}
	for _, a := range agents {
		msg := &pb.Agent{Id: a.ID, Host: a.Host, Live: a.Live, Time: timestamppb.New(a.Time), Report: stored[pb.AgentReport](a.Report)}
		for _, r := range a.Ranks {
			msg.Ranks = append(msg.Ranks, int32(r))
			if a.Live && msg.Report.GetState() == "ready" && msg.Report.Version == v.Version {
				ready[int(r)] = true
			}
		}
		res.Agents = append(res.Agents, msg)
	}
	ranks := v.ranks()
	missing := slices.DeleteFunc(slices.Clone(ranks), func(r int) bool { return ready[r] })
	res.Ranks, res.Ready, res.Missing = int32(len(ranks)), int32(len(ranks)-len(missing)), mesh.FormatIDs(missing)
	return res, nil
}
