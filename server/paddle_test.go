package server_test

import (
	"encoding/hex"
	"testing"

	"connectrpc.com/connect/v2"

	pb "github.com/distattr/distattrd/proto/distattr/v1"
	"github.com/distattr/distattrd/server"
)

func TestConvertPaddle(t *testing.T) {
	t.Parallel()
	api := dial(t, start(t, server.Config{}).URL()).Service()
	convert := func(from *pb.AttrForm) (*pb.ConvertPaddleResponse, error) {
		return api.ConvertPaddle(t.Context(), &pb.ConvertPaddleRequest{From: from})
	}
	grid := &pb.Mesh{Axes: "x=2,y=4"}
	tensor := func(a *pb.TensorAttr) *pb.AttrForm {
		a.ProcessMesh = grid
		return &pb.AttrForm{Form: &pb.AttrForm_Tensor{Tensor: a}}
	}

	theirs := must(convert(tensor(&pb.TensorAttr{Sharding: "[x, _]", DynamicDims: []bool{true, false}})))
	wantEqual(t, "0a1a08020804100010011002100310041005100610071a01781a0179100010ffffffffffffffffff011800200120002800",
		hex.EncodeToString(theirs.To.GetPaddleTensor()))
	wantEqual(t, "[x, _]", must(convert(theirs.To)).To.GetTensor().Sharding)

	meshForm := &pb.AttrForm{Form: &pb.AttrForm_Mesh{Mesh: grid}}
	wantEqual(t, meshForm, must(convert(must(convert(meshForm)).To)).To)
	op := mulRequest().Program.Ops[0].DistAttr
	op.ProcessMesh, op.StreamPriority = grid, 3
	theirs = must(convert(&pb.AttrForm{Form: &pb.AttrForm_Op{Op: op}}))
	back := must(convert(theirs.To)).To.GetOp()
	wantEqual(t, []any{true, "dist_mul", "[x, y]"}, []any{len(theirs.Lost) > 0, back.GetImplType(), back.Outputs[0].Attr.Sharding})

	wantCode(t, errOf(convert(tensor(&pb.TensorAttr{Sharding: "[x*y, _]"}))), connect.CodeInvalidArgument, "x*y")
	wantCode(t, errOf(convert(tensor(&pb.TensorAttr{DimsMapping: []int32{5}}))), connect.CodeInvalidArgument, "5")
	coShard := &pb.AttrForm{Form: &pb.AttrForm_PaddleTensor{PaddleTensor: []byte{0x12, 2, 8, 0, 0x12, 0}}}
	wantCode(t, errOf(convert(coShard)), connect.CodeInvalidArgument, "co-shard")
}
