package server

import (
	"context"
	"errors"
	"strings"

	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func (s *service) Verify(ctx context.Context, req *pb.VerifyRequest) (*pb.VerifyResponse, error) {
	read, damaged, err := s.store.Verify(ctx, req.Name, s.decoder())
	res := &pb.VerifyResponse{Programs: int32(read.Programs), Versions: int32(read.Versions)}
	for _, d := range damaged {
		res.Damaged = append(res.Damaged, damageProto(d))
	}
	return res, err
}

func damageProto(d store.Damage) *pb.Damage {
	return &pb.Damage{Name: d.Name, Problems: d.Problems, Remedy: d.Remedy}
}

// decoder returns a store.Decoder for one call. It goes round the cache, which
// would hide damage, and keeps only the last graph, which the next version tends to share.
func (s *service) decoder() store.Decoder {
	var last *plan.Graph
	return func(ctx context.Context, blobs [][]byte) (int, error) {
		return onCore(ctx, func() (int, error) {
			p, err := plan.FromParts(blobs, last)
			if errors.Is(err, plan.ErrCorrupt) {
				return 0, &store.Error{Kind: store.ErrDamaged, Message: strings.ToValidUTF8(err.Error(), "?")}
			} else if err != nil {
				return 0, err
			}
			last = p.Graph()
			return len(p.Tensors()), nil
		})
	}
}
