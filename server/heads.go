package server

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/distattr/distattrd/internal/store"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// stored decodes JSON that a server wrote, perhaps a newer one with more
// fields. It returns nil if there is none, or it was spoilt by hand.
func stored[M any, P interface {
	*M
	proto.Message
}](text []byte) P {
	msg := P(new(M))
	if len(text) == 0 || (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(text, msg) != nil {
		return nil
	}
	return msg
}

func headProto(h store.Head) *pb.Head {
	msg := &pb.Head{
		Name: h.Name, Latest: h.Latest, Active: h.Active, Deleted: h.Deleted, Revision: h.Revision,
		Mesh: h.Mesh, Summary: stored[pb.Summary](h.Summary),
	}
	if !h.Time.IsZero() {
		msg.Time = timestamppb.New(h.Time)
	}
	if h.Damage != nil {
		msg.Damage = h.Damage.Error()
	}
	return msg
}

func versionProto(m store.Listed) *pb.VersionInfo {
	msg := &pb.VersionInfo{
		Version: m.Version, Author: m.Author, Message: m.Message,
		Mesh: m.Mesh, Summary: stored[pb.Summary](m.Summary), Commit: m.Commit,
	}
	if !m.Time.IsZero() {
		msg.Time = timestamppb.New(m.Time)
	}
	if m.Damage != nil {
		msg.Damage = m.Damage.Error()
	}
	return msg
}

type writeRequest interface {
	proto.Message
	GetName() string
	GetRequestId() string
}

// writeOf describes a request to the store. Its fingerprint covers the method,
// the message and any more bytes that belong to it.
func writeOf(req writeRequest, ifVersion *int64, more ...[]byte) (store.Write, error) {
	w := store.Write{Name: req.GetName(), RequestID: req.GetRequestId(), IfVersion: ifVersion}
	if conditional, ok := req.(interface{ GetIfCommit() string }); ok {
		w.IfCommit = conditional.GetIfCommit()
	}
	if w.RequestID == "" {
		return w, nil
	}
	data, err := proto.MarshalOptions{Deterministic: true}.Marshal(req)
	if err != nil {
		return w, refused(err)
	}
	sum := sha256.New()
	fmt.Fprintln(sum, req.ProtoReflect().Descriptor().Name())
	for _, b := range append(more, data) {
		sum.Write(b)
	}
	w.Fingerprint = hex.EncodeToString(sum.Sum(nil)[:16])
	return w, nil
}

func pageSize(asked int32) (int, error) {
	if asked < 0 {
		return 0, invalidf("page_size is %d; want 1 to %d, or 0 for the most", asked, maxPage)
	}
	return min(cmp.Or(int(asked), maxPage), maxPage), nil
}

func (s *service) GetHead(ctx context.Context, req *pb.GetHeadRequest) (*pb.GetHeadResponse, error) {
	h, err := s.store.Head(ctx, req.Name)
	if err != nil {
		return nil, err
	}
	latest, err := s.store.ManifestUnder(ctx, h, h.Latest)
	if err != nil && !errors.Is(err, store.ErrDamaged) {
		return nil, err
	}
	return &pb.GetHeadResponse{Head: headProto(h), LatestCommit: latest.Commit}, nil
}

func (s *service) ListPrograms(ctx context.Context, req *pb.ListProgramsRequest) (*pb.ListProgramsResponse, error) {
	limit, err := pageSize(req.PageSize)
	if err != nil {
		return nil, err
	}
	list := s.store.List
	if req.Check {
		list = s.store.ListChecked
	}
	heads, more, err := list(ctx, req.After, limit)
	res := &pb.ListProgramsResponse{More: more}
	for _, h := range heads {
		res.Programs = append(res.Programs, headProto(h))
	}
	return res, err
}

func (s *service) ListVersions(ctx context.Context, req *pb.ListVersionsRequest) (*pb.ListVersionsResponse, error) {
	limit, err := pageSize(req.PageSize)
	if err != nil {
		return nil, err
	}
	h, err := s.store.Head(ctx, req.Name)
	if err != nil {
		return nil, err
	}
	history, more, err := s.store.History(ctx, h, req.Before, limit)
	res := &pb.ListVersionsResponse{Active: h.Active, More: more}
	for _, listed := range history {
		res.Versions = append(res.Versions, versionProto(listed))
	}
	return res, err
}

func (s *service) Activate(ctx context.Context, req *pb.ActivateRequest) (*pb.ActivateResponse, error) {
	w, err := writeOf(req, req.IfVersion)
	if err != nil {
		return nil, err
	}
	out, err := s.store.Activate(ctx, w, req.Version)
	return &pb.ActivateResponse{Active: out.Active}, err
}

func (s *service) DeleteProgram(ctx context.Context, req *pb.DeleteProgramRequest) (*pb.DeleteProgramResponse, error) {
	w, err := writeOf(req, req.IfVersion)
	if err != nil {
		return nil, err
	}
	defer s.versions.forget(req.Name)
	_, err = s.store.Delete(ctx, w, req.Force)
	return &pb.DeleteProgramResponse{}, err
}

func (s *service) Prune(ctx context.Context, req *pb.PruneRequest) (*pb.PruneResponse, error) {
	w, err := writeOf(req, nil)
	if err != nil {
		return nil, err
	}
	defer s.versions.forget(req.Name)
	out, err := s.store.Prune(ctx, w, int(req.Keep))
	return &pb.PruneResponse{Pruned: out.Pruned}, err
}

func (s *service) Repair(ctx context.Context, req *pb.RepairRequest) (*pb.RepairResponse, error) {
	w, err := writeOf(req, nil)
	if err != nil {
		return nil, err
	}
	defer s.versions.forget(req.Name)
	out, err := s.store.Repair(ctx, w, store.RepairOptions{
		Active:      req.Active,
		DropDamaged: req.DropDamaged,
		Decode:      s.decoder(),
	})
	return &pb.RepairResponse{Active: out.Active, Latest: out.Version, Dropped: out.Dropped}, err
}
