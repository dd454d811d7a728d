package server

import (
	"context"
	"crypto/sha256"
	"encoding/binary"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/plan"
)

// The ranks of a job ask the same things at the same moment, and encoding the
// answer is most of the work, so binary encodings are kept.
const answerCacheBytes = 32 << 20

// An answerKey names one tensor's attributes, or the tensors of a rank's view.
type answerKey struct {
	commit, tensor string
	shards         [sha256.Size]byte
}

func speaksBinary(ctx context.Context) bool {
	call, _ := connect.CallInfoForServerContext(ctx)
	return call.Codec == connect.CodecNameProto
}

// encodeOnce adds the fields of the message that build makes to another of its
// type. They go in as unknown fields, which the binary codec copies out as they are.
func (s *service) encodeOnce(
	ctx context.Context, into proto.Message, key answerKey, build func(context.Context) (proto.Message, error),
) error {
	wire, err := s.answers.get(ctx, key, func(ctx context.Context) ([]byte, int64, error) {
		// Others may be waiting for this, so the first caller's budget must not fail it.
		msg, err := build(budget.Without(ctx))
		if err != nil {
			return nil, 0, err
		}
		wire, err := proto.Marshal(msg)
		return wire, int64(len(wire) + len(key.tensor) + 512), err
	})
	into.ProtoReflect().SetUnknown(wire)
	return err
}

// shardsDigest is equal for ranks of one version that hold the same, such as
// data-parallel replicas. All else about a tensor follows from the stage and
// its ranges.
func shardsDigest(view *plan.RankView) [sha256.Size]byte {
	b := binary.AppendVarint(make([]byte, 0, 16*len(view.Tensors)), int64(view.Stage))
	for _, t := range view.Tensors {
		for _, dim := range t.Dims {
			b = binary.AppendVarint(b, int64(len(dim.Ranges)))
			for _, r := range dim.Ranges {
				b = binary.AppendVarint(binary.AppendVarint(b, r.Start), r.Stop)
			}
		}
	}
	return sha256.Sum256(b)
}
