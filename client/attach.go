package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/attach"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// AttachOptions adjusts Attach. Nil is the same as the zero value.
type AttachOptions struct {
	// Version asks for exactly that version. Default: the agent's current one.
	Version int64
	// After, in place of Version, waits for a version above it.
	After int64
	// SocketDir is the agent's. Default: $DISTATTR_SOCKET_DIR, or else /tmp/distattr-UID.
	SocketDir string
}

// An Attachment is a hold on one rank's memory at one version. Until it is
// closed the agent neither moves nor overwrites that memory, which also
// outlives the agent.
type Attachment struct {
	Version int64
	// View gives each tensor's offset in the variable region. A shard is dense
	// and row-major in its stored dim order.
	View *plan.RankView
	// Host says that the memory is of package gpu/host. Otherwise it is on the
	// GPU whose [gpu.Info] has this UUID.
	Host bool
	UUID string
	// Variables and Graph are the two regions, for [gpu.Manager.Import]. Graph
	// is empty unless the agent allocates it. Close closes the files.
	Variables, Graph []gpu.Piece

	// Commit is the ID of Version's commit.
	Commit string
	// Weights says which state of the weights this is. Ranks with the same Id
	// hold parts of one model.
	Weights *pb.WeightsState
	// Unfilled names the tensors that hold zeros because nothing has filled them.
	Unfilled []string
	// Torn says that an earlier worker never finished an update of this memory.
	// The next update that finishes is taken to have mended it.
	Torn bool

	conn    *net.UnixConn
	updates *updates
}

// Attach asks the agent on this machine for a rank's memory. It needs no
// server. Until ctx ends it waits for the agent to start, and for the version
// to be fully loaded.
func Attach(ctx context.Context, name string, rank int, opts *AttachOptions) (*Attachment, error) {
	if opts == nil {
		opts = &AttachOptions{}
	}
	dir := attach.Dir(opts.SocketDir)
	for {
		waiting := fmt.Sprintf("no agent serves it in %s", dir)
		conn, err := attach.Dial(dir, name, rank)
		if err == nil {
			a := &Attachment{conn: conn, updates: &updates{conn: conn}}
			// It fails only once conn is closed.
			stop := context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Unix(1, 0)) })
			err = a.receive(opts, &waiting)
			if stop() && err == nil {
				return a, nil
			}
			_ = a.Close() // The first failure is the one to report.
		}
		absent := []error{
			os.ErrNotExist,
			syscall.ECONNREFUSED,
			syscall.EAGAIN,
			syscall.ECONNRESET,
			syscall.EPIPE,
			io.EOF,
			io.ErrUnexpectedEOF,
		}
		if ctx.Err() == nil && !slices.ContainsFunc(absent, func(target error) bool { return errors.Is(err, target) }) {
			return nil, fmt.Errorf("attach to rank %d of %q: %w", rank, name, err)
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("attach to rank %d of %q: %s: %w", rank, name, waiting, ctx.Err())
		case <-time.After(50 * time.Millisecond):
		}
	}
}

func (a *Attachment) receive(opts *AttachOptions, waiting *string) error {
	if err := attach.Write(a.conn, &pb.AttachRequest{Version: opts.Version, AfterVersion: opts.After}); err != nil {
		return err
	}
	res := &pb.AttachResponse{Waiting: "the agent has not answered"}
	for res.Waiting != "" {
		*waiting = res.Waiting
		if err := attach.Read(a.conn, res, attach.MaxResponse); err != nil {
			return err
		}
	}
	if res.Error != "" {
		return errors.New(res.Error)
	}
	sizes := slices.Concat(res.VariablePieces, res.GraphPieces)
	files, err := attach.ReceiveFiles(a.conn, len(sizes))
	for _, f := range files {
		a.Variables = append(a.Variables, gpu.Piece{File: f})
	}
	if err != nil {
		return err
	}
	for i, size := range sizes {
		a.Variables[i].Size = size
	}
	n := len(res.VariablePieces)
	a.Variables, a.Graph = a.Variables[:n:n], a.Variables[n:]
	a.Version, a.View, a.Host, a.UUID = res.Version, res.View, res.Host, res.DeviceUuid
	a.Commit, a.Weights, a.Unfilled, a.Torn = res.Commit, res.Weights, res.Unfilled, res.Torn
	a.updates.alone = res.Weights == nil
	return nil
}

// Close lets the agent reuse the memory, so close the imported regions first.
// Closing again does nothing.
func (a *Attachment) Close() (err error) {
	if a.conn == nil {
		return nil
	}
	for _, piece := range slices.Concat(a.Variables, a.Graph) {
		err = errors.Join(err, piece.File.Close())
	}
	err, a.conn = errors.Join(err, a.conn.Close()), nil
	return err
}
