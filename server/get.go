package server

import (
	"context"
	"slices"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	rpc "github.com/distattr/distattrd/proto/distattr/v1/distattrv1connect"
)

func (s *service) programOf(ctx context.Context, v *version, submitted bool) (*pb.Program, error) {
	return onCore(ctx, func() (_ *pb.Program, err error) {
		work := budget.Open(ctx)
		defer work.Close(&err)
		ops, vars := countProgram(v.plan.Graph().Program())
		work.Hold(budget.Answer, 3000*ops+1000*vars)
		work.Check()
		var p *program.Program
		if submitted {
			p = v.plan.Graph().Program()
		} else {
			p = v.plan.Program()
		}
		return p.Proto(), nil
	})
}

func (s *service) GetProgram(ctx context.Context, req *pb.GetProgramRequest) (*pb.GetProgramResponse, error) {
	v, err := s.versions.get(ctx, req.Name, req.Version)
	if err != nil {
		return nil, err
	}
	if ops, _ := countProgram(v.plan.Graph().Program()); ops > maxAnswerOps {
		return nil, overLimit("ops in one answer; DownloadProgram sends a program in parts", maxAnswerOps)
	}
	msg, err := s.programOf(ctx, v, req.Submitted)
	return &pb.GetProgramResponse{Version: v.Version, Program: msg}, err
}

// inPieces calls send with runs of items that come to about pieceBytes.
func inPieces[T proto.Message](items []T, send func([]T) error) error {
	start, size := 0, 0
	for i, item := range items {
		size += proto.Size(item)
		if size >= pieceBytes || i == len(items)-1 {
			if err := send(items[start : i+1]); err != nil {
				return err
			}
			start, size = i+1, 0
		}
	}
	return nil
}

func (s *service) DownloadProgram(
	ctx context.Context, req *pb.DownloadProgramRequest, stream rpc.ProgramServiceDownloadProgramServerStream,
) error {
	v, err := s.versions.get(ctx, req.Name, req.Version)
	if err != nil {
		return err
	}
	msg, err := s.programOf(ctx, v, req.Submitted)
	if err != nil {
		return err
	}
	send := func(part *pb.Program) error {
		return stream.Send(&pb.DownloadProgramResponse{Version: v.Version, Part: part})
	}
	vars, ops := msg.Vars, msg.Ops
	msg.Vars, msg.Ops = nil, nil
	if err := send(msg); err != nil {
		return err
	}
	if err := inPieces(vars, func(vars []*pb.Var) error { return send(&pb.Program{Vars: vars}) }); err != nil {
		return err
	}
	return inPieces(ops, func(ops []*pb.Op) error { return send(&pb.Program{Ops: ops}) })
}

func (s *service) GetPlan(ctx context.Context, req *pb.GetPlanRequest) (*pb.GetPlanResponse, error) {
	v, err := s.versions.get(ctx, req.Name, req.Version)
	if err != nil {
		return nil, err
	}
	p := v.plan
	res := &pb.GetPlanResponse{
		Version:   v.Version,
		Summary:   p.Summary(),
		Warnings:  p.Warnings(),
		Spec:      p.Spec(),
		Completed: p.Completed(),
	}
	if !req.Tensors && !req.Collectives {
		return res, nil
	}
	return listing(ctx, v, func() (*pb.GetPlanResponse, error) {
		if req.Tensors {
			res.Tensors = p.Tensors()
		}
		if req.Collectives {
			res.Collectives = p.Collectives()
		}
		return res, nil
	})
}

func (s *service) DownloadPlan(
	ctx context.Context, req *pb.DownloadPlanRequest, stream rpc.ProgramServiceDownloadPlanServerStream,
) error {
	v, err := s.versions.get(ctx, req.Name, req.Version)
	if err == nil && req.Commit != "" && req.Commit != v.Commit {
		v, err = s.versions.verified(ctx, req.Name, req.Version)
	}
	if err != nil {
		return err
	}
	if req.Commit != "" && req.Commit != v.Commit {
		return connect.Errorf(connect.CodeNotFound, "program %q: version %d is no longer commit %.140q",
			req.Name, v.Version, req.Commit)
	}
	parts, err := v.plan.Parts()
	if err != nil {
		return err
	}
	// The graph is shared, but the rest is encoded for each caller.
	if err := budget.Run(ctx, func(work *budget.Meter) { work.Hold(budget.Answer, len(parts[1])) }); err != nil {
		return err
	}
	first := &pb.DownloadPlanResponse{Version: v.Version}
	for _, part := range parts {
		first.PartSizes = append(first.PartSizes, int64(len(part)))
	}
	if err := stream.Send(first); err != nil {
		return err
	}
	for _, part := range parts {
		for piece := range slices.Chunk(part, pieceBytes) {
			if err := stream.Send(&pb.DownloadPlanResponse{Version: v.Version, Data: piece}); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *service) GetAttrs(ctx context.Context, req *pb.GetAttrsRequest) (*pb.GetAttrsResponse, error) {
	if len(req.Tensors)+len(req.Ops) > maxLookups {
		return nil, overLimit("tensors and ops in one call", maxLookups)
	}
	v, err := s.versions.get(ctx, req.Name, req.Version)
	if err != nil {
		return nil, err
	}
	if len(req.Tensors) != 1 || len(req.Ops) != 0 || !speaksBinary(ctx) {
		return attrsOf(ctx, v, req)
	}
	res := &pb.GetAttrsResponse{}
	key := answerKey{commit: v.Commit, tensor: req.Tensors[0]}
	return res, s.encodeOnce(ctx, res, key, func(ctx context.Context) (proto.Message, error) {
		return attrsOf(ctx, v, req)
	})
}

// attrsOf pays for each entry as it goes, since a few bytes can ask for a long one again.
func attrsOf(ctx context.Context, v *version, req *pb.GetAttrsRequest) (_ *pb.GetAttrsResponse, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	charge := func(entry proto.Message) {
		size := proto.Size(entry)
		work.Hold(budget.Answer, 500+8*size)
		work.Spend(budget.Answer, 3000+100*size)
	}
	res := &pb.GetAttrsResponse{Version: v.Version}
	for _, name := range req.Tensors {
		info, err := v.plan.Tensor(name)
		if err != nil {
			return nil, refused(err)
		}
		charge(info)
		res.Tensors = append(res.Tensors, info)
	}
	for _, ref := range req.Ops {
		info, err := v.plan.Op(ref)
		if err != nil {
			return nil, refused(err)
		}
		charge(info)
		res.Ops = append(res.Ops, info)
	}
	return res, nil
}

func (s *service) GetRank(ctx context.Context, req *pb.GetRankRequest) (*pb.GetRankResponse, error) {
	v, err := s.versions.get(ctx, req.Name, req.Version)
	if err != nil {
		return nil, err
	}
	return listing(ctx, v, func() (*pb.GetRankResponse, error) { return s.rankOf(ctx, v, int(req.Rank)) })
}

func (s *service) rankOf(ctx context.Context, v *version, rank int) (*pb.GetRankResponse, error) {
	view, err := v.plan.RankContext(ctx, rank)
	if err != nil || !speaksBinary(ctx) {
		return &pb.GetRankResponse{Version: v.Version, View: view}, refused(err)
	}
	res := &pb.GetRankResponse{Version: v.Version, View: &pb.RankView{
		Rank:                view.Rank,
		Stage:               view.Stage,
		VariableRegionBytes: view.VariableRegionBytes,
		GraphRegionBytes:    view.GraphRegionBytes,
	}}
	key := answerKey{commit: v.Commit, shards: shardsDigest(view)}
	return res, s.encodeOnce(ctx, res.View, key, func(context.Context) (proto.Message, error) {
		return &pb.RankView{Tensors: view.Tensors}, nil
	})
}
