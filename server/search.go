package server

import (
	"context"
	"errors"

	"github.com/distattr/distattrd/internal/search"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func (s *service) Search(ctx context.Context, req *pb.SearchRequest) (*pb.SearchResponse, error) {
	options, err := searchOptions(req)
	if err != nil {
		return nil, err
	}
	spec, err := specOf(ctx, req.Spec, req.PlanFile)
	if err != nil {
		return nil, err
	}
	g, version, err := s.graphToSearch(ctx, req, spec)
	if err != nil {
		return nil, err
	}
	result, err := onCore(ctx, func() (*plan.SearchResult, error) { return g.Search(ctx, spec, options) })
	if errors.Is(err, search.ErrInternal) {
		return nil, err
	}
	// The best so far is not given: it would depend on the budget, and on how the cores were shared.
	if err != nil {
		return nil, refused(err)
	}
	return &pb.SearchResponse{Version: version, Result: result}, nil
}

func searchOptions(req *pb.SearchRequest) (plan.SearchOptions, error) {
	options := plan.SearchOptions{Devices: int(req.Devices), Aim: plan.Aim(req.Aim), Top: int(req.Top)}
	switch {
	case options.Aim != "" && options.Aim != plan.LeastTime && options.Aim != plan.MostThroughput:
		return options, invalidf("aim is %.80q; want %q or %q", req.Aim, plan.LeastTime, plan.MostThroughput)
	case req.Devices < 0:
		return options, invalidf("devices is %d; want their number, or 0 to keep the plan file's mesh", req.Devices)
	case req.Top < 0:
		return options, invalidf("top is %d; want the most candidates to list, or 0 for the default", req.Top)
	case req.Top > search.MaxTop:
		return options, overLimit("candidates in a search's answer", search.MaxTop)
	}
	return options, nil
}

// graphToSearch returns the request's graph and, if that is a stored one, its version.
func (s *service) graphToSearch(
	ctx context.Context, req *pb.SearchRequest, spec *plan.Spec,
) (g *plan.Graph, version int64, err error) {
	hasName, hasProgram, hasFile := req.Name != "", req.Program != nil, len(req.ModelFile) > 0
	switch {
	case hasName && (hasProgram || hasFile) || hasProgram && hasFile:
		return nil, 0, invalidf("give only one of the name of a stored program, a program and model_file")
	case hasName:
		v, err := s.versions.get(ctx, req.Name, req.Version)
		if err != nil {
			return nil, 0, err
		}
		return v.plan.Graph(), v.Version, nil
	case hasFile:
		g, err = s.prepareFile(ctx, req.ModelFile, spec)
	case hasProgram:
		g, err = s.prepare(ctx, req.Program, nil)
	default:
		err = invalidf("there is nothing to search: give the name of a stored program, a program or model_file")
	}
	return g, 0, err
}
