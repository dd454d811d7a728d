package client

import (
	"context"
	"fmt"

	"connectrpc.com/connect/v2"

	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// Plan fetches a whole version, or Active or Latest, and returns its number
// too. All that package plan offers then needs no server: the program, every
// rank's view, explanations, diffs.
func (c *Client) Plan(ctx context.Context, name string, version int64) (*plan.Plan, int64, error) {
	return c.download(ctx, name, version, "")
}

// PlanOf is Plan for one entry of History. It fails with ErrNotFound if that
// number now belongs to another version.
func (c *Client) PlanOf(ctx context.Context, name string, commit Commit) (*plan.Plan, error) {
	p, _, err := c.download(ctx, name, commit.Version, commit.ID)
	return p, err
}

func (c *Client) download(ctx context.Context, name string, version int64, commit string) (*plan.Plan, int64, error) {
	var sizes []int64
	var data []byte
	err := c.failover.retry(ctx, func() error {
		stream, err := c.service.DownloadPlan(ctx, &pb.DownloadPlanRequest{
			Name:    name,
			Version: version,
			Commit:  commit,
		})
		if err != nil {
			return err
		}
		defer stream.Close()
		for data = nil; ; {
			msg, err := stream.Receive()
			if ended(err) {
				return nil
			} else if err != nil {
				return err
			}
			if data == nil {
				var total int64
				for _, size := range msg.PartSizes {
					total += size
				}
				version, sizes, data = msg.Version, msg.PartSizes, make([]byte, 0, min(max(total, 0), maxAnswerBytes))
			}
			data = append(data, msg.Data...)
		}
	})
	if err != nil {
		return nil, 0, wrap(err)
	}
	parts := make([][]byte, len(sizes))
	for i, size := range sizes {
		if size < 0 || size > int64(len(data)) {
			return nil, 0, fmt.Errorf("program %q, version %d: the server sent less than it announced", name, version)
		}
		parts[i], data = data[:size:size], data[size:]
	}
	p, err := plan.FromParts(parts)
	return p, version, err
}

// Rank returns what one rank holds at a version, and that version's number.
func (c *Client) Rank(ctx context.Context, name string, version int64, rank int) (*plan.RankView, int64, error) {
	if rank != int(int32(rank)) {
		return nil, 0, fmt.Errorf("rank %d is out of range", rank)
	}
	res, err := c.service.GetRank(ctx, &pb.GetRankRequest{Name: name, Version: version, Rank: int32(rank)})
	return res.GetView(), res.GetVersion(), wrap(err)
}

// Tensor describes one tensor at a version, with its attribute.
func (c *Client) Tensor(ctx context.Context, name string, version int64, tensor string) (*plan.TensorInfo, error) {
	res, err := c.service.GetAttrs(ctx, &pb.GetAttrsRequest{Name: name, Version: version, Tensors: []string{tensor}})
	return only(res.GetTensors(), err)
}

// Op describes one op at a version, with its attribute and reshards. op is its
// name, or its index in execution order.
func (c *Client) Op(ctx context.Context, name string, version int64, op string) (*plan.OpInfo, error) {
	res, err := c.service.GetAttrs(ctx, &pb.GetAttrsRequest{Name: name, Version: version, Ops: []string{op}})
	return only(res.GetOps(), err)
}

func only[T any](list []*T, err error) (*T, error) {
	if err != nil {
		return nil, wrap(err)
	}
	if len(list) != 1 {
		return nil, fmt.Errorf("the server gave %d answers to one question", len(list))
	}
	return list[0], nil
}

// Evaluate has the server plan a version's program under each of the plan
// files, and stores nothing. One that fails is a rejected candidate, not an error.
// If they are too many for one call, it makes several.
func (c *Client) Evaluate(
	ctx context.Context, name string, version int64, specs ...*plan.Spec,
) ([]*plan.Candidate, error) {
	var all []*plan.Candidate
	for batch := len(specs); ; {
		rest := specs[len(all):]
		batch = min(batch, len(rest))
		res, err := c.service.Evaluate(ctx, &pb.EvaluateRequest{Name: name, Version: version, Specs: rest[:batch]})
		if batch > 1 && connect.CodeOf(err) == connect.CodeResourceExhausted {
			batch /= 2
			version, err = c.numberOf(ctx, name, version)
		}
		if err != nil {
			return nil, wrap(err)
		}
		all = append(all, res.GetCandidates()...)
		if len(all) >= len(specs) {
			return all, nil
		}
	}
}

// numberOf resolves Active and Latest, so that several calls concern one version.
func (c *Client) numberOf(ctx context.Context, name string, version int64) (int64, error) {
	if version > 0 {
		return version, nil
	}
	res, err := c.service.GetAttrs(ctx, &pb.GetAttrsRequest{Name: name, Version: version})
	return res.GetVersion(), err
}

// A Ref names one version of one program. Its zero Version is Active.
type Ref struct {
	Name    string
	Version int64
}

// Transfers returns what one rank, or plan.AllRanks, sends and receives to fill
// one version's weights from another's. Ranks that must agree should name both
// versions by number.
func (c *Client) Transfers(ctx context.Context, from, to Ref, rank int) ([]*plan.TensorTransfers, error) {
	req := &pb.GetTransfersRequest{
		From: &pb.VersionRef{Name: from.Name, Version: from.Version},
		To:   &pb.VersionRef{Name: to.Name, Version: to.Version},
	}
	if rank != int(int32(rank)) {
		return nil, fmt.Errorf("rank %d is out of range", rank)
	} else if rank != plan.AllRanks {
		req.Rank = new(int32(rank))
	}
	res, err := c.service.GetTransfers(ctx, req)
	return res.GetTensors(), wrap(err)
}
