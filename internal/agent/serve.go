package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/attach"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// requestTimeout is how long a connection may stay silent at first.
const requestTimeout = 30 * time.Second

// accept serves a rank's workers until the listener is closed.
func (a *agent) accept(ctx context.Context, l *attach.Listener, rank int, serving *sync.WaitGroup) {
	for {
		conn, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			a.Log.Warn("cannot accept a worker", "rank", rank, "cause", err)
			time.Sleep(time.Second)
			continue
		}
		serving.Go(func() {
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { conn.Close() })()
			if err := a.serve(ctx, conn, rank); err != nil && ctx.Err() == nil {
				_ = attach.Write(conn, &pb.AttachResponse{Error: strings.ToValidUTF8(err.Error(), "?")}) // The worker may be gone.
			}
		})
	}
}

// serve hands over a rank's memory, and holds it for as long as the connection lasts.
func (a *agent) serve(ctx context.Context, conn *net.UnixConn, rank int) error {
	if err := errors.Join(attach.CheckPeer(conn), conn.SetReadDeadline(time.Now().Add(requestTimeout))); err != nil {
		return err
	}
	req := &pb.AttachRequest{}
	if err := errors.Join(attach.Read(conn, req, attach.MaxRequest), conn.SetReadDeadline(time.Time{})); err != nil {
		return fmt.Errorf("the request is malformed: %w", err)
	}
	if req.Version < 0 || req.AfterVersion < 0 || req.Version > 0 && req.AfterVersion > 0 {
		return fmt.Errorf("ask for one version from 1, or for any after one; not for %d after %d", req.Version, req.AfterVersion)
	}
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	go func() {
		_, _ = io.Copy(io.Discard, conn) // However it ends, the worker has let go.
		hangUp()
	}()
	var h *holding
	var s *share
	for said := ""; s == nil; {
		var waiting string
		err := a.await(ctx, func() bool {
			if h, s, waiting = a.offer(req, rank); s != nil {
				h.workers, s.exposed = h.workers+1, true
			}
			return s != nil || waiting != said
		})
		if said = waiting; err == nil && s == nil {
			err = attach.Write(conn, &pb.AttachResponse{Waiting: strings.ToValidUTF8(waiting, "?")})
		}
		if err != nil {
			return err
		}
	}
	defer a.update(func() { h.workers--; a.freeRetired() })
	if err := s.send(conn); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

// offer returns the memory that answers a request, or why there is none yet. The caller has the lock.
func (a *agent) offer(req *pb.AttachRequest, rank int) (*holding, *share, string) {
	for _, h := range a.holdings() {
		// While a newer version is on its way, a restarted worker still gets the whole, old one.
		if h.version == req.Version || req.Version == 0 && h == a.current && !a.draining && h.version > req.AfterVersion {
			if s := h.share(rank); s != nil {
				return h, s, ""
			}
			return nil, nil, fmt.Sprintf("version %d has no rank %d", h.version, rank)
		}
	}
	return nil, nil, strings.TrimSuffix(fmt.Sprintf("the agent is at version %d, %s: %s", a.report.Version, a.report.State, a.report.Detail), ": ")
}

// send writes the layout, and then the files. They are exported for each worker
// and closed at once, since an open one keeps its memory alive.
func (s *share) send(conn *net.UnixConn) (err error) {
	var files []*os.File
	for _, region := range s.regions() {
		exported, failed := region.Export()
		if failed != nil {
			return failed
		}
		defer func() { err = errors.Join(err, exported.Close()) }()
		for _, piece := range exported.Pieces {
			files = append(files, piece.File)
		}
	}
	if _, err := conn.Write(s.frame); err != nil {
		return err
	}
	return attach.SendFiles(conn, files)
}

// describe prepares the answer that every worker of the rank gets.
func (s *share) describe(version int64, meshOf map[string]string) (err error) {
	info := s.manager.Device().Info()
	res := &pb.AttachResponse{Version: version, View: s.view, Host: info.Host, DeviceUuid: info.UUID, Granularity: info.Granularity,
		VariablePieces: s.variablePieces, GraphPieces: s.graphPieces}
	for _, t := range s.view.Tensors {
		if !slices.Contains(res.Meshes, meshOf[t.Name]) {
			res.Meshes = append(res.Meshes, meshOf[t.Name])
		}
		res.TensorMeshes = append(res.TensorMeshes, int32(slices.Index(res.Meshes, meshOf[t.Name])))
	}
	s.frame, err = attach.Frame(res)
	return err
}

// pieceSizes also proves, before any worker asks, that a region can be exported.
func pieceSizes(region *gpu.Region) (sizes []int64, err error) {
	if region == nil || region.Size() == 0 {
		return nil, nil
	}
	exported, err := region.Export()
	if err != nil {
		return nil, err
	}
	for _, piece := range exported.Pieces {
		sizes = append(sizes, piece.Size)
	}
	return sizes, exported.Close()
}
