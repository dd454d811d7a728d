package client

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"io"
	mathrand "math/rand/v2"
	"strings"
	"sync/atomic"
	"time"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// failover is a Connect transport over several servers. It stays with one
// until that one fails. It repeats unary calls itself; whoever opens a stream
// does so under retry.
type failover struct {
	addresses  []string
	transports []connect.Transport
	patience   time.Duration
	// turn counts the failures that have moved us on to the next server.
	turn atomic.Uint64
}

// retryable reports whether err is the fault of the server or of the network, and not of the request.
func retryable(err error) bool {
	e, ok := errors.AsType[*connect.Error](err)
	if _, distrusted := errors.AsType[*tls.CertificateVerificationError](err); !ok || distrusted {
		return false
	}
	switch e.Code() {
	case connect.CodeUnavailable:
		return true
	case connect.CodeInternal, connect.CodeUnknown, connect.CodeInvalidArgument,
		connect.CodeCanceled, connect.CodeDeadlineExceeded:
		// A connection that breaks in mid-answer shows up as any of these.
		return !e.IsRemote()
	}
	return false
}

// retry calls try until it succeeds or fails for good. It gives up when every
// server has failed and patience has passed since the first failure.
func (f *failover) retry(ctx context.Context, try func() error) error {
	var since time.Time
	for failures := 1; ; failures++ {
		err := try()
		if err == nil || ctx.Err() != nil || !retryable(err) {
			return err
		}
		if failures == 1 {
			since = time.Now()
		}
		if failures >= len(f.transports) && time.Since(since) >= f.patience {
			if e, _ := errors.AsType[*connect.Error](err); !e.IsRemote() {
				servers := strings.Join(f.addresses, ", ")
				return connect.Errorf(connect.CodeUnavailable, "no server answers at %s: %s", servers, e.Message()).
					WithCause(e.Unwrap())
			}
			return err
		}
		if err := f.backOff(ctx, failures); err != nil {
			return err
		}
	}
}

// backOff waits after each round of the servers, longer each time, and at
// random so that clients who failed together do not return together.
func (f *failover) backOff(ctx context.Context, failures int) error {
	if failures%len(f.transports) != 0 {
		return ctx.Err()
	}
	most := 50 * time.Millisecond << min(failures/len(f.transports), 5)
	timer := time.NewTimer(most/4 + mathrand.N(most*3/4))
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (f *failover) NewClientStream(ctx context.Context, spec connect.Spec) (connect.ClientStream, error) {
	if spec.StreamType == connect.StreamTypeUnary {
		return &unaryCall{f: f, ctx: ctx, spec: spec}, nil
	}
	return f.open(ctx, spec)
}

func (f *failover) open(ctx context.Context, spec connect.Spec) (connect.ClientStream, error) {
	turn := f.turn.Load()
	inner, err := f.transports[turn%uint64(len(f.transports))].NewClientStream(ctx, spec)
	s := &stream{inner, f, ctx, turn}
	return s, s.note(err)
}

// A stream moves its client on to the next server when it fails.
type stream struct {
	connect.ClientStream
	f    *failover
	ctx  context.Context
	turn uint64
}

func (s *stream) note(err error) error {
	if err != nil && !ended(err) && s.ctx.Err() == nil && retryable(err) {
		s.f.turn.CompareAndSwap(s.turn, s.turn+1)
	}
	return err
}

func (s *stream) Send(msg any) error    { return s.note(s.ClientStream.Send(msg)) }
func (s *stream) CloseSend() error      { return s.note(s.ClientStream.CloseSend()) }
func (s *stream) Receive(msg any) error { return s.note(s.ClientStream.Receive(msg)) }

// A unaryCall keeps its request, and makes the call when the answer is asked for.
type unaryCall struct {
	f        *failover
	ctx      context.Context
	spec     connect.Spec
	request  any
	answered bool
}

func (*unaryCall) SendHeaders() error { return nil }
func (*unaryCall) CloseSend() error   { return nil }
func (*unaryCall) Close() error       { return nil }

// Send gives a write a request id, without which repeating it would be unsafe.
func (u *unaryCall) Send(msg any) error {
	u.request = msg
	if w, ok := msg.(interface {
		proto.Message
		GetRequestId() string
	}); ok && w.GetRequestId() == "" {
		m := proto.Clone(w).ProtoReflect()
		m.Set(m.Descriptor().Fields().ByName("request_id"), protoreflect.ValueOfString(rand.Text()))
		u.request = m.Interface()
	}
	return nil
}

func (u *unaryCall) Receive(msg any) error {
	if u.answered {
		return io.EOF
	}
	u.answered = true
	return u.f.retry(u.ctx, func() error {
		return connect.NewClient(opener(u.f.open)).CallUnary(u.ctx, u.spec, u.request, msg)
	})
}

type opener func(context.Context, connect.Spec) (connect.ClientStream, error)

func (open opener) NewClientStream(ctx context.Context, spec connect.Spec) (connect.ClientStream, error) {
	return open(ctx, spec)
}

// ended reports whether err is the clean end of a stream.
func ended(err error) bool { return errors.Is(err, io.EOF) }
