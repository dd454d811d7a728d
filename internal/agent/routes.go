package agent

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/carry"
	"github.com/distattr/distattrd/internal/peer"
	"github.com/distattr/distattrd/internal/source"
	"github.com/distattr/distattrd/internal/units"
	"github.com/distattr/distattrd/internal/weights"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// sourcesAtOnce bounds the agents that are read at one time, and so the buffers.
const sourcesAtOnce = 4

// followRoutes fills the staged memory.
func (f *filling) followRoutes(
	ctx context.Context, r *pb.Round, routes *carry.Routes, lenders map[*carry.Holder]*pb.Agent,
) error {
	s := f.staged
	empty, err := f.loadRoutes(ctx, routes)
	if err != nil {
		return err
	}
	copied, err := f.copyBoxes(ctx, r, routes.Boxes, lenders)
	if err != nil {
		return err
	}
	kept, overlaid := 0, map[*pb.TensorView]bool{}
	for _, wants := range routes.Boxes {
		for _, w := range wants {
			overlaid[w.Tensor] = true
			if w.Box.Rank == w.Rank && slices.Equal(w.Box.Transfer.Shape, w.Tensor.LocalShape) {
				kept++
			}
		}
	}
	s.memory.unfilled = byRank(slices.DeleteFunc(empty, func(w source.Want) bool { return overlaid[w.Tensor] }))
	s.detail = describeFill(s.loaded, copied, kept, s.memory.unfilled)
	if len(routes.Forfeited) > 0 {
		s.detail += fmt.Sprintf("; ranks %s have no agent, so their part of what workers wrote was dropped",
			brief.IDs(mesh.FormatIDs(routes.Forfeited), 100))
	}
	return nil
}

// loadRoutes fills what comes from the checkpoint and the program, and returns the shards that those leave empty.
func (f *filling) loadRoutes(ctx context.Context, routes *carry.Routes) (empty []source.Want, err error) {
	s := f.staged
	if s.preloaded {
		unwanted := slices.Concat(routes.Values, routes.Blank)
		if s.unusable != nil {
			unwanted, s.loaded = source.Everything(s.views), ""
		}
		unwanted = slices.DeleteFunc(unwanted, func(w source.Want) bool { return !s.loader.Has(w) })
		err = source.Zeros{}.Fill(ctx, s.memory.ranks, unwanted, nil)
	} else if len(routes.Load) > 0 {
		s.loaded, err = f.load(ctx, s, routes.Load)
	}
	if err != nil {
		return nil, err
	}
	values, err := new(source.Checkpoint).For(ctx, s.plan, s.views)
	if err != nil {
		return nil, err
	}
	empty = slices.Concat(lacking(s.loader, routes.Load), lacking(values, routes.Values), routes.Blank)
	return empty, values.Fill(ctx, s.memory.ranks, routes.Values, &weights.Progress{})
}

// copyBoxes fills what comes from the running weights, and says how that went.
func (f *filling) copyBoxes(
	ctx context.Context, r *pb.Round, boxes map[*carry.Holder][]source.Want, lenders map[*carry.Holder]*pb.Agent,
) (string, error) {
	var total, fetched int64
	sources := map[*carry.Holder]source.Source{}
	for holder, wants := range boxes {
		total += boxBytes(wants)
		if holder.Own && f.held == nil {
			return "", errors.New("the server takes it to hold weights that it does not")
		}
		if holder.Own {
			sources[holder] = f.held.memory.readable()
			continue
		}
		fetched += boxBytes(wants)
		member := lenders[holder].Report.Member
		client := peer.NewClient(member.PeerAddress, member.PeerCertificate, r.Secret, f.TTL)
		defer client.Close()
		sources[holder] = source.Peer{Name: fmt.Sprintf("%s (%.100s)", holder.Name, member.PeerAddress), Client: client}
	}
	var progress weights.Progress
	took, err := f.showProgress(f.staged.Commit, total, &progress, func() error {
		group, ctx := errgroup.WithContext(ctx)
		group.SetLimit(sourcesAtOnce)
		for holder, from := range sources {
			group.Go(func() error { return from.Fill(ctx, f.staged.memory.ranks, boxes[holder], &progress) })
		}
		return group.Wait()
	})
	f.copiedBytes.Add(progress.Written.Load())
	if total == 0 {
		return "", err
	}
	return fmt.Sprintf("copied %s, %s of it from other agents", speed(total, took), units.Bytes(fetched)), err
}

func boxBytes(wants []source.Want) (total int64) {
	for _, w := range wants {
		elements := int64(1)
		for _, size := range w.Box.Transfer.Shape {
			elements *= size
		}
		total += program.DType(w.Tensor.Dtype).Bytes(elements)
	}
	return total
}
