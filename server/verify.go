package server

import (
	"context"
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
	return func(ctx context.Context, blobs [][]byte) ([2][]byte, error) {
		return onCore(ctx, func() ([2][]byte, error) {
			p, err := plan.FromParts(blobs, last)
			if err != nil {
				reason := strings.TrimPrefix(err.Error(), plan.ErrCorrupt.Error()+": ")
				return [2][]byte{}, &store.Error{
					Kind:    store.ErrDamaged,
					Message: "this release cannot decode its plan: " + strings.ToValidUTF8(reason, "?"),
				}
			}
			last = p.Graph()
			planFile, table, err := tablesOf(p)
			return [2][]byte{planFile, table}, err
		})
	}
}
