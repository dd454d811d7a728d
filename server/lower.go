package server

import (
	"context"

	"github.com/distattr/distattrd/internal/budget"
	listings "github.com/distattr/distattrd/internal/listing"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func (s *service) GetRankProgram(
	ctx context.Context, req *pb.GetRankProgramRequest,
) (*pb.GetRankProgramResponse, error) {
	v, err := s.versions.get(ctx, req.Name, req.Version)
	if err != nil {
		return nil, err
	}
	if ops, _ := countProgram(v.plan.Graph().Program()); ops > maxAnswerOps {
		return nil, overLimit("ops in one answer; distattrd lower has no such limit", maxAnswerOps)
	}
	return onCore(ctx, func() (*pb.GetRankProgramResponse, error) { return rankProgram(ctx, v, req) })
}

func rankProgram(ctx context.Context, v *version, req *pb.GetRankProgramRequest) (*pb.GetRankProgramResponse, error) {
	options := plan.LowerOptions{Backward: req.Backward, InputGradients: req.InputGradients}
	own, err := v.plan.LowerContext(ctx, int(req.Rank), options)
	if err != nil || !req.Listing {
		return &pb.GetRankProgramResponse{Version: v.Version, Program: own}, refused(err)
	}
	text, err := listingOf(ctx, own)
	return &pb.GetRankProgramResponse{Version: v.Version, Listing: text}, refused(err)
}

func listingOf(ctx context.Context, own *pb.RankProgram) (_ string, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	return listings.Text(work, own), nil
}
