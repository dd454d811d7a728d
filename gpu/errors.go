package gpu

import (
	"errors"
	"fmt"
)

// Classes of error, to be tested with [errors.Is].
var (
	// ErrInvalid is a caller's mistake: a bad size, a foreign address, a double
	// free, an unknown device, use after Close.
	ErrInvalid = errors.New("invalid argument")
	// ErrNotFound is an unknown job, variable, scope or field.
	ErrNotFound = errors.New("not found")
	// ErrOutOfMemory is a refusal by the device, or a [LimitError].
	ErrOutOfMemory = errors.New("out of memory")
	// ErrUnavailable means that there is no usable driver or device.
	ErrUnavailable = errors.New("device unavailable")
	// ErrBroken means that the device's contents can no longer be trusted, and
	// the process should restart.
	ErrBroken = errors.New("device memory is in an unknown state")
)

// A LimitError is a refusal by a ledger, a budget or a simulated device's
// capacity. It is an [ErrOutOfMemory].
type LimitError struct {
	// What names the thing that is limited, such as "device 0".
	What                 string
	Limit, Used, Request int64
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("%s: out of memory: %d bytes requested, with %d in use and a limit of %d",
		e.What, e.Request, e.Used, e.Limit)
}

func (e *LimitError) Unwrap() error { return ErrOutOfMemory }

// A DriverError is a failed call to the CUDA driver or to the kernel.
type DriverError struct {
	Call string
	// Code is the CUresult or errno, and Reason its name or text.
	Code   int
	Reason string
	// Class is one of this package's Err values, or nil if none applies.
	Class error
}

func (e *DriverError) Error() string { return fmt.Sprintf("%s: %s (%d)", e.Call, e.Reason, e.Code) }

func (e *DriverError) Unwrap() error { return e.Class }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// maxSize is beyond any device, and small enough that sizes can be rounded and
// added in pairs without overflow.
const maxSize = 1 << 56

func checkSize(what string, size, least int64) error {
	if size < least || size > maxSize {
		return invalid("%s of %d bytes: want %d to %d", what, size, least, int64(maxSize))
	}
	return nil
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }
