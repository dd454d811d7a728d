package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"

	"connectrpc.com/connect/v2"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func (s *service) Evaluate(ctx context.Context, req *pb.EvaluateRequest) (*pb.EvaluateResponse, error) {
	if len(req.Specs)+len(req.PlanFiles) > maxCandidates {
		return nil, overLimit("candidates in one call", maxCandidates)
	}
	specs := req.Specs
	for i, text := range req.PlanFiles {
		spec, err := parsePlanFile(ctx, text)
		if err != nil {
			return nil, refused(fmt.Errorf("plan_files[%d]: %w", i, err))
		}
		specs = append(specs, spec)
	}
	var g *plan.Graph
	var err error
	switch {
	case req.Name != "" && req.Program != nil:
		return nil, invalidf("give either the name of a stored program or a program, not both")
	case req.Name != "":
		var v *version
		v, err = s.versions.get(ctx, req.Name, req.Version)
		if err == nil {
			g = v.plan.Graph()
			callOf(ctx).readFor(v, len(specs))
		}
	default:
		g, err = s.prepare(ctx, req.Program, nil)
	}
	if err != nil {
		return nil, err
	}
	candidates, err := evaluate(ctx, g, specs)
	if e, ok := errors.AsType[*budget.Error](err); ok && !e.Busy {
		if done := slices.Index(candidates, nil); done > 0 {
			return nil, connect.Errorf(connect.CodeResourceExhausted,
				"%v; it covered %d of the %d candidates, so send fewer at once", e, done, len(specs))
		}
	}
	return &pb.EvaluateResponse{Candidates: candidates}, refused(err)
}

// evaluate waits for a core for each candidate, so that other reads get their turns in between.
func evaluate(ctx context.Context, g *plan.Graph, specs []*plan.Spec) ([]*plan.Candidate, error) {
	candidates := make([]*plan.Candidate, len(specs))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i := 0; i < len(specs) && ctx.Err() == nil; i++ {
		group.Go(func() error {
			outcome, err := onCore(ctx, func() ([]*plan.Candidate, error) { return g.Evaluate(ctx, specs[i]) })
			if err != nil {
				return err
			}
			candidates[i] = outcome[0]
			return budget.Run(ctx, func(work *budget.Meter) { work.Hold(budget.Answer, 4*proto.Size(outcome[0])) })
		})
	}
	// group.Wait cancels ctx, so read the cause of any earlier cancellation first.
	return candidates, cmp.Or(context.Cause(ctx), group.Wait())
}

func (s *service) Explain(ctx context.Context, req *pb.ExplainRequest) (*pb.ExplainResponse, error) {
	v, err := s.versions.get(ctx, req.Name, req.Version)
	if err != nil {
		return nil, err
	}
	res := &pb.ExplainResponse{Version: v.Version}
	switch subject := req.Subject.(type) {
	case *pb.ExplainRequest_Tensor:
		res.Explanation, err = v.plan.ExplainContext(ctx, subject.Tensor)
	case *pb.ExplainRequest_Collective:
		res.Explanation, err = v.plan.ExplainCollectiveContext(ctx, int(subject.Collective))
	default:
		return nil, invalidf("say what to explain: a tensor or a collective")
	}
	return res, refused(err)
}

func (s *service) pair(ctx context.Context, a, b *pb.VersionRef) (from, to *version, err error) {
	if a == nil || b == nil {
		return nil, nil, invalidf("give both from and to, each with a name and optionally a version")
	}
	from, err = s.versions.get(ctx, a.Name, a.Version)
	if err == nil {
		to, err = s.versions.get(ctx, b.Name, b.Version)
	}
	return from, to, err
}

func (s *service) Diff(ctx context.Context, req *pb.DiffRequest) (*pb.DiffResponse, error) {
	from, to, err := s.pair(ctx, req.From, req.To)
	if err != nil {
		return nil, err
	}
	diff, err := onCore(ctx, func() (*pb.Diff, error) { return plan.Diff(ctx, from.plan, to.plan) })
	return &pb.DiffResponse{FromVersion: from.Version, ToVersion: to.Version, Diff: diff}, refused(err)
}

func rankOrAll(rank *int32) (int, error) {
	if rank == nil {
		return plan.AllRanks, nil
	}
	if *rank < 0 {
		return 0, invalidf("rank is %d; want a process id, or none for every rank", *rank)
	}
	return int(*rank), nil
}

// GetTransfers waits for a core but is never refused for it, since every rank
// of a job asks at the same moment.
func (s *service) GetTransfers(ctx context.Context, req *pb.GetTransfersRequest) (*pb.GetTransfersResponse, error) {
	rank, err := rankOrAll(req.Rank)
	if err != nil {
		return nil, err
	}
	from, to, err := s.pair(ctx, req.From, req.To)
	if err != nil {
		return nil, err
	}
	tensors, err := onCore(ctx, func() ([]*plan.TensorTransfers, error) {
		return to.plan.TransfersFrom(ctx, from.plan, rank)
	})
	return &pb.GetTransfersResponse{FromVersion: from.Version, ToVersion: to.Version, Tensors: tensors}, refused(err)
}

func layoutOf(
	work *budget.Meter, field, meshText string, shape []int64, sharding string,
) (l *distattr.Layout, err error) {
	metered.ShardingText(work, sharding)
	m, err := mesh.Parse(meshText)
	if err == nil {
		l, err = distattr.ParseLayout(m, shape, sharding)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", field, err)
	}
	return l, nil
}

func (s *service) PlanReshard(ctx context.Context, req *pb.PlanReshardRequest) (*pb.PlanReshardResponse, error) {
	rank, err := rankOrAll(req.Rank)
	if err != nil {
		return nil, err
	}
	if req.Rank != nil && !req.Transfers {
		return nil, invalidf("rank needs transfers; collectives are the same for every rank")
	}
	reshard, err := onCore(ctx, func() (_ *pb.Reshard, err error) {
		work := budget.Open(ctx)
		defer work.Close(&err)
		dtype, typeErr := program.ParseDType(cmp.Or(req.Dtype, "float32"))
		from, fromErr := layoutOf(work, "from", req.Mesh, req.Shape, req.From)
		to, toErr := layoutOf(work, "to", cmp.Or(req.ToMesh, req.Mesh), req.Shape, req.To)
		if err := cmp.Or(typeErr, fromErr, toErr); err != nil {
			return nil, err
		}
		if req.Transfers {
			return plan.Transfers(ctx, from, to, dtype, rank)
		}
		return plan.Reshard(ctx, from, to, dtype, req.MaxPeakBytes)
	})
	return &pb.PlanReshardResponse{Reshard: reshard}, refused(err)
}
