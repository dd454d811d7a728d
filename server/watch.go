package server

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/store"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
	rpc "github.com/distattr/distattrd/proto/distattr/v1/distattrv1connect"
)

const (
	defaultWait = 30 * time.Second
	maxWait     = 10 * time.Minute
)

// interrupts ends the watches of a server that can no longer keep them current.
type interrupts struct {
	mu     sync.Mutex
	ctx    context.Context
	cancel context.CancelFunc
}

// next returns a context that ends at the next fire.
func (i *interrupts) next() context.Context {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.ctx == nil {
		i.ctx, i.cancel = context.WithCancel(context.Background())
	}
	return i.ctx
}

func (i *interrupts) fire() {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.ctx != nil {
		i.cancel()
		i.ctx = nil
	}
}

// watching runs watch as one watcher, under a context that an interrupt ends.
func (s *service) watching(ctx context.Context, watch func(context.Context) error) error {
	watchers := &callOf(ctx).lane.watchers
	if err := watchers.enter(); err != nil {
		return err
	}
	defer watchers.leave()
	inner, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.interrupts.next(), cancel)()
	if err := s.ready(); err != nil {
		return err
	}
	err := watch(inner)
	if errors.Is(err, context.Canceled) && ctx.Err() == nil {
		return connect.NewError(connect.CodeUnavailable,
			"the server is shutting down or has lost etcd; resume the watch, at another server if there is one")
	}
	return err
}

// sight returns the state of a name, no older than the start of the call.
func (s *service) sight(ctx context.Context, name string) (*store.Sighting, error) {
	h, err := s.store.Peek(ctx, name)
	if err != nil {
		return nil, err
	}
	seen := s.store.Sight(name)
	if h.Damage != nil && seen.Revision == 0 {
		seen = &store.Sighting{Head: h, Superseded: seen.Superseded}
	}
	return seen, nil
}

// supersede waits for the next state of seen's name.
func (s *service) supersede(ctx context.Context, seen *store.Sighting) (*store.Sighting, error) {
	for wake := seen.Superseded; ; {
		select {
		case <-wake:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		next := s.store.Sight(seen.Name)
		if next.Revision != 0 {
			return next, nil
		}
		wake = next.Superseded
	}
}

// A sharedEvent is made once for all watchers. encoded is the same event as
// unknown fields, which the binary codec copies out as they are.
type sharedEvent struct {
	*pb.WatchResponse
	encoded *pb.WatchResponse
}

// latestEvent announces a state's latest version.
func latestEvent(seen *store.Sighting) sharedEvent {
	return seen.Memo(func() any {
		h := seen.Head
		h.Summary = nil
		event := &pb.WatchResponse{Kind: "committed", Version: h.Latest, Head: headProto(h)}
		wire, err := proto.Marshal(event)
		if err != nil {
			return sharedEvent{event, event} // Sending it reports the error.
		}
		encoded := &pb.WatchResponse{}
		encoded.ProtoReflect().SetUnknown(wire)
		return sharedEvent{event, encoded}
	}).(sharedEvent)
}

// A bookmark is how far a watcher has heard of one program: of every version up
// to version, and of the head at revision.
type bookmark struct{ version, revision int64 }

// announce tells a watcher about a state, and about a delete and the versions
// that it slept through. It can name those because they are consecutive.
func announce(
	stream rpc.ProgramServiceWatchServerStream, seen *store.Sighting, heard *bookmark, first, binary bool,
) error {
	if !first && seen.DeletedAt > heard.revision {
		tombstone := &pb.Head{Name: seen.Name, Deleted: true, Revision: seen.DeletedAt}
		if err := stream.Send(&pb.WatchResponse{Kind: "deleted", Head: tombstone}); err != nil {
			return err
		}
	}
	heard.revision = seen.Revision
	latest := latestEvent(seen)
	if seen.Latest > heard.version {
		for v := max(heard.version+1, seen.First); v < seen.Latest; v++ {
			if err := stream.Send(&pb.WatchResponse{Kind: "committed", Version: v, Head: latest.Head}); err != nil {
				return err
			}
		}
		heard.version = seen.Latest
		if binary {
			return stream.Send(latest.encoded)
		}
		return stream.Send(latest.WatchResponse)
	}
	event := &pb.WatchResponse{Head: latest.Head}
	switch {
	case first:
		event.Kind = "current"
	case seen.Damage != nil:
		event.Kind = "damaged"
	case seen.Deleted:
		event.Kind = "deleted"
	default:
		event.Kind, event.Version = "activated", seen.Active
	}
	return stream.Send(event)
}

func (s *service) Watch(ctx context.Context, req *pb.WatchRequest, stream rpc.ProgramServiceWatchServerStream) error {
	return s.watching(ctx, func(ctx context.Context) error {
		if req.Name == "" {
			if req.AfterVersion != nil {
				return invalidf("after_version needs the name of a program")
			}
			return s.watchAll(ctx, stream)
		}
		seen, err := s.sight(ctx, req.Name)
		if err != nil {
			return err
		}
		heard := bookmark{version: seen.Latest}
		if req.AfterVersion != nil {
			heard.version = max(0, *req.AfterVersion)
		}
		binary := speaksBinary(ctx)
		for first := true; err == nil; first = false {
			err = announce(stream, seen, &heard, first, binary)
			if err == nil {
				seen, err = s.supersede(ctx, seen)
			}
		}
		return err
	})
}

func (s *service) watchAll(ctx context.Context, stream rpc.ProgramServiceWatchServerStream) error {
	if err := stream.SendHeaders(); err != nil {
		return err
	}
	heard := map[string]bookmark{}
	var cursor int64
	for first := true; ; first = false {
		changed, next, more := s.store.SightAll(cursor)
		for _, seen := range changed {
			mark := heard[seen.Name]
			if first {
				mark = bookmark{seen.Latest, seen.Revision}
			}
			if !first || !seen.Deleted {
				if err := announce(stream, seen, &mark, first, speaksBinary(ctx)); err != nil {
					return err
				}
			}
			heard[seen.Name] = mark
		}
		cursor = next
		select {
		case <-more:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *service) WaitVersion(
	ctx context.Context, req *pb.WaitVersionRequest,
) (res *pb.WaitVersionResponse, err error) {
	wait := cmp.Or(time.Duration(req.TimeoutSeconds)*time.Second, defaultWait)
	if wait < 0 || wait > maxWait {
		return nil, invalidf("timeout_seconds is %d; want 1 to %d, or 0 for %d",
			req.TimeoutSeconds, maxWait/time.Second, defaultWait/time.Second)
	}
	err = s.watching(ctx, func(ctx context.Context) error {
		seen, err := s.sight(ctx, req.Name)
		if err != nil {
			return err
		}
		waiting, cancel := context.WithTimeout(ctx, wait)
		defer cancel()
		for begun := seen.Revision; ; {
			if seen.Damage != nil {
				return seen.Damage
			}
			res = &pb.WaitVersionResponse{Version: seen.Latest, Head: latestEvent(seen).Head}
			deleted := seen.Deleted && seen.Revision != begun || seen.DeletedAt > begun
			if seen.Latest > req.AfterVersion || req.Revision != nil && *req.Revision != seen.Revision || deleted {
				return nil
			}
			seen, err = s.supersede(waiting, seen)
			if err != nil {
				res.TimedOut = true
				return ctx.Err()
			}
		}
	})
	return res, err
}
