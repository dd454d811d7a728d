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

	"google.golang.org/protobuf/proto"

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
				// The worker may be gone.
				_ = attach.Write(conn, &pb.AttachResponse{Error: strings.ToValidUTF8(err.Error(), "?")})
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
		return fmt.Errorf("ask for one version from 1, or for any after one; not for %d after %d",
			req.Version, req.AfterVersion)
	}
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	requests := make(chan *pb.UpdateRequest)
	go func() {
		defer hangUp()
		readUpdates(ctx, conn, requests)
	}()
	w, fresh, err := a.admit(ctx, conn, req, rank)
	if err != nil {
		return err
	}
	defer a.dismiss(w)
	if fresh == nil {
		fresh = a.stillUnfilled(w)
	}
	if err := a.send(conn, w, fresh); err != nil {
		return err
	}
	for {
		select {
		case <-ctx.Done():
			return nil
		case update := <-requests:
			a.serveUpdate(ctx, conn, w, update)
		}
	}
}

// readUpdates serves a worker's update requests until it disconnects. No request releases its
// memory; only disconnecting does.
func readUpdates(ctx context.Context, conn *net.UnixConn, requests chan<- *pb.UpdateRequest) {
	for {
		req := &pb.UpdateRequest{}
		if attach.Read(conn, req, attach.MaxRequest) != nil {
			_, _ = io.Copy(io.Discard, conn)
			return
		}
		select {
		case requests <- req:
		case <-ctx.Done():
			return
		}
	}
}

func (a *agent) serveUpdate(ctx context.Context, conn *net.UnixConn, w *worker, req *pb.UpdateRequest) {
	res, err := a.answer(ctx, w, req)
	if err != nil {
		// Close only the sending side: the worker sees that no answer will come, and stays attached.
		_ = conn.CloseWrite()
		return
	}
	_ = attach.Write(conn, res) // If the worker is gone, its reader says so.
	if req.Action == attach.End && w.begun == 1 {
		a.stillUnfilled(w)
	}
}

// admit waits for memory that answers a request, and tells the worker why it
// waits. For a rank's first worker it also returns all the unfilled tensors.
func (a *agent) admit(
	ctx context.Context, conn *net.UnixConn, req *pb.AttachRequest, rank int,
) (w *worker, unfilled []*pb.TensorView, err error) {
	defer a.update(func() { delete(a.waiting, req) })
	for said := ""; ; {
		var reason string
		err := a.await(ctx, func() bool {
			var h *holding
			h, reason = a.offer(req, rank)
			if h != nil {
				w, unfilled = a.enter(h, rank)
				delete(a.waiting, req)
			} else if !a.waiting[req] {
				a.waiting[req] = true
				a.notify()
			}
			return w != nil || reason != said
		})
		if err != nil || w != nil {
			return w, unfilled, err
		}
		said = reason
		if err := attach.Write(conn, &pb.AttachResponse{Waiting: strings.ToValidUTF8(reason, "?")}); err != nil {
			return nil, nil, err
		}
	}
}

// enter attaches a new worker to a rank of h. For the rank's first worker it also returns the
// unfilled tensors. The caller has the lock.
func (a *agent) enter(h *holding, rank int) (w *worker, unfilled []*pb.TensorView) {
	m := h.memory
	if !m.exposed[rank] {
		unfilled = m.reportedUnfilled(rank)
	}
	w = &worker{holding: h, rank: rank}
	h.workers++
	m.gate.enter(w)
	m.exposed[rank] = true
	m.weights = proto.CloneOf(m.weights)
	m.weights.Touched = true
	return w, unfilled
}

func (a *agent) dismiss(w *worker) {
	m := w.holding.memory
	a.update(func() {
		m.torn[w.rank] = m.torn[w.rank] || w.open
		m.gate.leave(w)
	})
	a.stillUnfilled(w)
	a.update(func() {
		w.holding.workers--
		a.freeRetired()
	})
}

// stillUnfilled looks whether workers have filled a rank's unfilled tensors, and returns the rest.
func (a *agent) stillUnfilled(w *worker) (shards []*pb.TensorView) {
	m := w.holding.memory
	a.inspect(func() { shards = m.reportedUnfilled(w.rank) })
	if err := a.recheck(m, w.rank, shards); err != nil {
		a.Log.Warn("cannot tell which tensors workers have filled", "rank", w.rank, "cause", err)
	}
	a.inspect(func() { shards = m.reportedUnfilled(w.rank) })
	return shards
}

func asksFor(req *pb.AttachRequest, version int64) bool {
	return req.Version == version || req.Version == 0 && version > req.AfterVersion
}

// offer returns the holding that answers a request, or why there is none yet. The caller has the lock.
func (a *agent) offer(req *pb.AttachRequest, rank int) (*holding, string) {
	if a.displaced {
		return nil, "another agent has claimed this one's ranks"
	}
	for _, h := range a.holdings() {
		if !a.mayOffer(h, req) {
			continue
		}
		if h.view(rank) == nil {
			return nil, fmt.Sprintf("version %d has no rank %d", h.Version, rank)
		}
		return h, ""
	}
	if a.sealed && a.outOfTouch {
		return nil, "the agent lost touch with the server at the end of a change of weights, " +
			"and must first hear whether that took effect"
	}
	text := fmt.Sprintf("the agent is at version %d, %s: %s", a.status.version, a.status.state, a.status.detail)
	return nil, strings.TrimSuffix(text, ": ")
}

func (a *agent) mayOffer(h *holding, req *pb.AttachRequest) bool {
	stored := a.catalog.stored[h.ID] && h.memory.incarnation == a.catalog.incarnation
	switch {
	case !stored || !h.resident || a.sealed || a.behind() || !asksFor(req, h.Version):
		return false
	case h != a.current:
		// A worker that names an older version may attach to it again, unless a rollback is about
		// to replace those weights.
		return req.Version != 0 &&
			(h.memory == a.current.sharedMemory() || h.previous && h.Version != a.catalog.wanted.Version)
	case req.Version != 0:
		return true
	}
	// Until a newer version is reported as ready, a restarted worker still gets the whole, old one.
	standsBy := a.next != nil && a.next.checked && !a.job.GetBlocked() && !a.outOfTouch
	return !a.draining && !standsBy
}

// sharedMemory may be called on nil.
func (h *holding) sharedMemory() *memory {
	if h == nil {
		return nil
	}
	return h.memory
}

// send writes the layout, and then the files. They are exported for each worker
// and closed at once, since an open one keeps its memory alive.
func (a *agent) send(conn *net.UnixConn, w *worker, unfilled []*pb.TensorView) (err error) {
	h, res := w.holding, a.describe(w, unfilled)
	var files []*os.File
	regions := []*gpu.Region{h.memory.ranks[w.rank].Region, h.graphs[w.rank]}
	for i, sizes := range []*[]int64{&res.VariablePieces, &res.GraphPieces} {
		if regions[i] == nil || regions[i].Size() == 0 {
			continue
		}
		exported, failed := regions[i].Export()
		if failed != nil {
			return failed
		}
		defer func() { err = errors.Join(err, exported.Close()) }()
		for _, piece := range exported.Pieces {
			files, *sizes = append(files, piece.File), append(*sizes, piece.Size)
		}
	}
	if err := attach.Write(conn, res); err != nil {
		return err
	}
	return attach.SendFiles(conn, files)
}

// describe returns the answer to a worker, but for the sizes of its files.
func (a *agent) describe(w *worker, unfilled []*pb.TensorView) *pb.AttachResponse {
	h, info := w.holding, a.devices[w.rank].Device().Info()
	res := &pb.AttachResponse{
		Version: h.Version, Commit: h.ID, View: h.view(w.rank),
		Host: info.Host, DeviceUuid: info.UUID, Granularity: info.Granularity,
	}
	a.inspect(func() { res.Weights, res.Torn = h.memory.weights, h.memory.torn[w.rank] })
	for _, t := range unfilled {
		res.Unfilled = append(res.Unfilled, t.Name)
	}
	for _, t := range res.View.Tensors {
		if !slices.Contains(res.Meshes, h.meshOf[t.Name]) {
			res.Meshes = append(res.Meshes, h.meshOf[t.Name])
		}
		res.TensorMeshes = append(res.TensorMeshes, int32(slices.Index(res.Meshes, h.meshOf[t.Name])))
	}
	return res
}
