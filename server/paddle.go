package server

import (
	"context"
	"errors"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format/paddleattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/mesh"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func (s *service) ConvertPaddle(
	ctx context.Context, req *pb.ConvertPaddleRequest,
) (_ *pb.ConvertPaddleResponse, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	to, lost, err := convertPaddle(work, req.From)
	return &pb.ConvertPaddleResponse{To: to, Lost: lost}, refused(err)
}

// chargeIDs pays for a mesh in Paddle's form, which lists every process.
func chargeIDs(work *budget.Meter, m mesh.Mesh) {
	work.Hold(budget.Ranks, 32*m.Size())
	work.Spend(budget.Ranks, (50+10*m.NumAxes())*m.Size())
}

func convertPaddle(work *budget.Meter, from *pb.AttrForm) (to *pb.AttrForm, lost []string, err error) {
	switch from := from.GetForm().(type) {
	case *pb.AttrForm_PaddleMesh:
		m, err := paddleattr.UnmarshalMesh(from.PaddleMesh)
		return &pb.AttrForm{Form: &pb.AttrForm_Mesh{Mesh: m.Proto()}}, nil, err
	case *pb.AttrForm_PaddleTensor:
		a, err := paddleattr.UnmarshalTensor(from.PaddleTensor)
		if err != nil {
			return nil, nil, err
		}
		return &pb.AttrForm{Form: &pb.AttrForm_Tensor{Tensor: a.Proto(nil)}}, nil, nil
	case *pb.AttrForm_PaddleOp:
		a, err := paddleattr.UnmarshalOp(from.PaddleOp)
		if err != nil {
			return nil, nil, err
		}
		return &pb.AttrForm{Form: &pb.AttrForm_Op{Op: a.Proto(nil)}}, nil, nil
	case *pb.AttrForm_Mesh:
		m, err := mesh.FromProto(from.Mesh)
		if err != nil {
			return nil, nil, err
		}
		chargeIDs(work, m)
		return &pb.AttrForm{Form: &pb.AttrForm_PaddleMesh{PaddleMesh: paddleattr.MarshalMesh(m)}}, nil, nil
	case *pb.AttrForm_Tensor:
		metered.TensorAttr(work, from.Tensor)
		a, err := distattr.TensorAttrFromProto(from.Tensor, nil, -1)
		if err == nil {
			// The tensor's sizes are unknown, but its axes can be checked.
			err = a.Verify(slices.Repeat([]int64{-1}, len(a.Sharding.Dims)))
		}
		if err != nil {
			return nil, nil, err
		}
		chargeIDs(work, a.Mesh)
		data, lost, err := paddleattr.MarshalTensor(a)
		return &pb.AttrForm{Form: &pb.AttrForm_PaddleTensor{PaddleTensor: data}}, lost, err
	case *pb.AttrForm_Op:
		metered.OpAttr(work, from.Op)
		a, err := distattr.OpAttrFromProto(from.Op, nil, nil)
		if err != nil {
			return nil, nil, err
		}
		chargeIDs(work, a.Mesh())
		for _, e := range slices.Concat(a.Inputs(), a.Outputs()) {
			chargeIDs(work, e.Attr.Mesh)
		}
		data, lost, err := paddleattr.MarshalOp(a)
		return &pb.AttrForm{Form: &pb.AttrForm_PaddleOp{PaddleOp: data}}, lost, err
	}
	return nil, nil, errors.New("from is empty; give one of mesh, tensor, op, paddle_mesh, paddle_tensor and paddle_op")
}
