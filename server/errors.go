package server

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"strings"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connectproto"
	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/store"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// guarded turns a panic into an error, so that it fails one call only.
func guarded(work func() error) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("panic: %v\n%s", r, debug.Stack())
		}
	}()
	return work()
}

var storeCodes = map[error]connect.Code{
	store.ErrInvalid:     connect.CodeInvalidArgument,
	store.ErrTooLarge:    connect.CodeResourceExhausted,
	store.ErrNotFound:    connect.CodeNotFound,
	store.ErrConflict:    connect.CodeAborted,
	store.ErrExists:      connect.CodeAlreadyExists,
	store.ErrHeld:        connect.CodeFailedPrecondition,
	store.ErrDamaged:     connect.CodeDataLoss,
	store.ErrFormat:      connect.CodeFailedPrecondition,
	store.ErrFull:        connect.CodeResourceExhausted,
	store.ErrUnavailable: connect.CodeUnavailable,
}

// toConnect is the one place where an error becomes what the caller reads.
// Text that was not written for callers stays in the log.
func toConnect(err error) *connect.Error {
	// Connect calls whatever a codec returns an invalid argument.
	if e, ok := errors.AsType[limitError](err); ok {
		return connect.NewError(connect.CodeResourceExhausted, e.Error())
	}
	if e, ok := errors.AsType[*budget.Error](err); ok && e.Busy {
		return connect.NewError(connect.CodeUnavailable, e.Error())
	} else if ok {
		return connect.NewError(connect.CodeResourceExhausted, e.Error())
	}
	if e, ok := errors.AsType[*connect.Error](err); ok {
		return e
	}
	if e, ok := errors.AsType[*store.Error](err); ok {
		out := connect.NewError(storeCodes[e.Kind], err.Error())
		switch {
		case errors.Is(e, store.ErrConflict):
			return withDetail(out, &pb.VersionConflict{Latest: e.Latest})
		case e.Agent != "":
			return withDetail(out, &pb.RankConflict{Rank: int32(e.Rank), Agent: e.Agent})
		}
		return out
	}
	switch {
	case errors.Is(err, context.Canceled):
		return connect.NewError(connect.CodeCanceled, "the call was cancelled")
	case errors.Is(err, context.DeadlineExceeded):
		return connect.NewError(connect.CodeDeadlineExceeded, "the call's deadline passed")
	}
	return connect.NewError(connect.CodeInternal, "the server failed on this call; its log has the cause")
}

func withDetail(e *connect.Error, detail proto.Message) *connect.Error {
	if d, err := connectproto.NewErrorDetail(detail); err == nil {
		return e.WithDetail(d)
	}
	return e
}

// refused gives a code to an error from the core, whose messages are written
// for users. Nil and the errors of a context or a budget pass through.
func refused(err error) error {
	code := connect.CodeInvalidArgument
	switch {
	case err == nil, errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded), budget.Exceeded(err):
		return err
	case errors.Is(err, plan.ErrCorrupt):
		code = connect.CodeDataLoss
	case errors.Is(err, plan.ErrNotFound):
		code = connect.CodeNotFound
	case errors.Is(err, plan.ErrTooLarge):
		code = connect.CodeResourceExhausted
	}
	return connect.NewError(code, strings.ToValidUTF8(brief.Error(err).Error(), "?"))
}

func invalidf(format string, args ...any) error {
	return connect.Errorf(connect.CodeInvalidArgument, format, args...)
}
