package client

import (
	"errors"
	"slices"

	"connectrpc.com/connect/v2"
)

// Failures that a program may want to act on. Match them with errors.Is. For
// any other, connect.CodeOf gives the server's code.
var (
	// ErrNotFound is a program, version, tensor or rank that does not exist, or
	// a claim that has expired.
	ErrNotFound = errors.New("not found")
	// ErrConflict is a conditional write whose version or commit is not the latest.
	ErrConflict = errors.New("version conflict")
	// ErrDoesNotFit is a plan that needs more memory than its plan file gives.
	ErrDoesNotFit = errors.New("plan does not fit")
	// ErrClaimed is a rank that another agent has.
	ErrClaimed = errors.New("rank already claimed")
	// ErrUnavailable means that no server could answer. A write that fails so
	// may have happened; repeating it with the same request id settles that.
	ErrUnavailable = errors.New("unavailable")
)

var sentinels = map[connect.Code]error{
	connect.CodeNotFound:      ErrNotFound,
	connect.CodeAborted:       ErrConflict,
	connect.CodeAlreadyExists: ErrClaimed,
	connect.CodeUnavailable:   ErrUnavailable,
}

// callError reads as the server's message, without the code in front.
type callError struct{ err *connect.Error }

func (e callError) Error() string {
	if e.err.Message() == "" {
		return e.err.Error()
	}
	return e.err.Message()
}

func (e callError) Is(target error) bool {
	if target == ErrDoesNotFit {
		return slices.ContainsFunc(e.err.Details(), func(d *connect.ErrorDetail) bool {
			return d.Type == "distattr.v1.Report"
		})
	}
	return sentinels[e.err.Code()] == target
}

func (e callError) Unwrap() error { return e.err }

func wrap(err error) error {
	if e, ok := errors.AsType[*connect.Error](err); ok {
		return callError{e}
	}
	return err
}
