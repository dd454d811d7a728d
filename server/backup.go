package server

import (
	"bufio"
	"context"
	"errors"
	"io"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	rpc "github.com/distattr/distattrd/proto/distattr/v1/distattrv1connect"
)

// A sender writes to a stream, in messages of at most pieceBytes.
type sender func([]byte) error

func (send sender) Write(p []byte) (int, error) {
	for piece := range slices.Chunk(p, pieceBytes) {
		if err := send(piece); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// backupBytes is about what a backup's compressor and buffers take, and so bounds how many run at once.
const backupBytes = 16 << 20

func (s *service) Backup(
	ctx context.Context, req *pb.BackupRequest, stream rpc.ProgramServiceBackupServerStream,
) error {
	if err := budget.Run(ctx, func(work *budget.Meter) { work.Hold(budget.Answer, backupBytes) }); err != nil {
		return err
	}
	send := func(p []byte) error { return stream.Send(&pb.BackupResponse{Data: p}) }
	w := bufio.NewWriterSize(sender(send), pieceBytes)
	if !req.SkipDamaged {
		if _, err := s.store.Backup(ctx, w); err != nil {
			return err
		}
		return w.Flush()
	}
	damaged, err := s.store.BackupSound(ctx, w)
	if err != nil {
		return err
	}
	if err := w.Flush(); err != nil {
		return err
	}
	for _, d := range damaged {
		if err := stream.Send(&pb.BackupResponse{LeftOut: damageProto(d)}); err != nil {
			return err
		}
	}
	return nil
}

type restoreReader struct {
	stream rpc.ProgramServiceRestoreServerStream
	rest   []byte
}

func (r *restoreReader) Read(p []byte) (int, error) {
	for len(r.rest) == 0 {
		msg, err := r.stream.Receive()
		if errors.Is(err, io.EOF) {
			return 0, io.EOF // Readers compare it, so it cannot stay wrapped.
		} else if err != nil {
			return 0, err
		}
		r.rest = msg.Data
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

func (s *service) Restore(
	ctx context.Context, stream rpc.ProgramServiceRestoreServerStream,
) (*pb.RestoreResponse, error) {
	first, err := stream.Receive()
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	totals, err := s.store.Restore(ctx, &restoreReader{stream, first.GetData()}, first.GetOnly()...)
	return &pb.RestoreResponse{Programs: int32(totals.Programs), Versions: int32(totals.Versions)}, err
}
