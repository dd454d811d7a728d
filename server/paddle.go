package server

import (
	"context"
	"errors"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format/paddleattr"
	"github.com/distattr/distattrd/mesh"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

func (s *service) ConvertPaddle(_ context.Context, req *pb.ConvertPaddleRequest) (*pb.ConvertPaddleResponse, error) {
	to, lost, err := convertPaddle(req.From)
	return &pb.ConvertPaddleResponse{To: to, Lost: lost}, refused(err)
}

func convertPaddle(from *pb.AttrForm) (to *pb.AttrForm, lost []string, err error) {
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
		return &pb.AttrForm{Form: &pb.AttrForm_PaddleMesh{PaddleMesh: paddleattr.MarshalMesh(m)}}, nil, nil
	case *pb.AttrForm_Tensor:
		a, err := distattr.TensorAttrFromProto(from.Tensor, nil, -1)
		if err == nil {
			// The tensor's sizes are unknown, but its axes can be checked.
			err = a.Verify(slices.Repeat([]int64{-1}, len(a.Sharding.Dims)))
		}
		if err != nil {
			return nil, nil, err
		}
		data, lost, err := paddleattr.MarshalTensor(a)
		return &pb.AttrForm{Form: &pb.AttrForm_PaddleTensor{PaddleTensor: data}}, lost, err
	case *pb.AttrForm_Op:
		a, err := distattr.OpAttrFromProto(from.Op, nil, nil)
		if err != nil {
			return nil, nil, err
		}
		data, lost, err := paddleattr.MarshalOp(a)
		return &pb.AttrForm{Form: &pb.AttrForm_PaddleOp{PaddleOp: data}}, lost, err
	}
	return nil, nil, errors.New("from is empty; give one of mesh, tensor, op, paddle_mesh, paddle_tensor and paddle_op")
}
