package saved

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/internal/weights"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// Merge writes the saved tensors that keep accepts, whole and in their original
// dim order, as one safetensors file. The file is complete or absent, and an
// existing one is refused. It returns the tensors.
func (s *Save) Merge(ctx context.Context, path string, keep func(*pb.TensorInfo) bool) ([]safetensors.Tensor, error) {
	if _, err := os.Lstat(path); err == nil {
		return nil, fmt.Errorf("%s exists; choose another name, or remove it", path)
	}
	var tensors []safetensors.Tensor
	for _, t := range s.index.Tensors {
		if _, listed := s.Tensors[t.Name]; listed && keep(t) {
			tensors = append(tensors, safetensors.Tensor{Name: t.Name, DType: program.DType(t.Dtype), Shape: t.Shape})
		}
	}
	// Wide elements go first, so that each tensor is aligned to its own.
	slices.SortStableFunc(tensors, func(a, b safetensors.Tensor) int { return b.DType.Bits() - a.DType.Bits() })
	sources, err := protojson.Marshal(&plan.Spec{Sources: s.Plan.Spec().GetSources()})
	if err != nil {
		return nil, err
	}
	header, err := safetensors.Header(tensors, map[string]string{"format": "pt", weights.SourcesKey: string(sources)})
	if err != nil {
		return nil, err
	}
	end := int64(len(header))
	for i := range tensors {
		t := &tensors[i]
		t.Offset, t.Size = end, t.DType.Bytes(digit.Product(t.Shape))
		end += t.Size
	}
	hidden := filepath.Join(filepath.Dir(path), ".partial-"+rand.Text())
	err = createFile(hidden, header, func(f *os.File) error {
		for _, t := range tensors {
			if err := s.gather(ctx, shard.File{File: f, Bytes: end}, t); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		err = os.Rename(hidden, path)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot write %s: %w", path, errors.Join(err, os.RemoveAll(hidden)))
	}
	return tensors, nil
}

// gather copies each of a tensor's shards to its place in the whole.
func (s *Save) gather(ctx context.Context, to shard.File, t safetensors.Tensor) error {
	replicas, err := s.index.Replicas(t.Name)
	if err != nil {
		return err
	}
	whole := &pb.TensorView{Dtype: string(t.DType), LocalShape: t.Shape, Offset: t.Offset, Bytes: t.Size}
	list := &plan.TensorTransfers{Tensor: t.Name, Source: t.Name}
	for dim := range t.Shape {
		list.SourceDims = append(list.SourceDims, int32(dim))
	}
	for _, rank := range slices.Sorted(maps.Keys(replicas)) {
		if replicas[rank][0] != rank {
			continue
		}
		holder, from, err := s.Shard(t.Name, rank)
		if err != nil {
			return err
		}
		var pieces []shard.Piece
		for _, box := range boxes(from) {
			cut, err := shard.Cut(list, box, from, whole, shard.MaxPiece)
			if err != nil {
				return err
			}
			pieces = append(pieces, cut...)
		}
		if err := shard.CopyAll(ctx, to, s.Ranks[holder], pieces); err != nil {
			return err
		}
	}
	return nil
}

// boxes lists the products of a shard's ranges, as transfers into the whole tensor.
func boxes(t *pb.TensorView) []*plan.Transfer {
	list := []*plan.Transfer{{}}
	for _, dim := range t.Dims {
		var longer []*plan.Transfer
		for _, box := range list {
			var local int64
			for _, r := range dim.Ranges {
				shape := append(slices.Clone(box.Shape), r.Stop-r.Start)
				longer = append(longer, &plan.Transfer{
					Shape: shape, FromShape: shape,
					FromOffset: append(slices.Clone(box.FromOffset), local),
					ToOffset:   append(slices.Clone(box.ToOffset), r.Start),
				})
				local += r.Stop - r.Start
			}
		}
		list = longer
	}
	return list
}
