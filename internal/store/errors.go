package store

import (
	"errors"
	"fmt"
)

// The classes of failure. Match them with errors.Is.
var (
	// ErrInvalid is bad input.
	ErrInvalid = errors.New("invalid")
	// ErrTooLarge is input beyond a limit.
	ErrTooLarge = errors.New("too large")
	// ErrNotFound is a program, version or claim that does not exist.
	ErrNotFound = errors.New("not found")
	// ErrConflict is a conditional write whose version is not the latest.
	ErrConflict = errors.New("conflict")
	// ErrExists is a rank or a name that someone else has.
	ErrExists = errors.New("exists")
	// ErrHeld is a delete of a program that agents hold.
	ErrHeld = errors.New("held")
	// ErrDamaged is stored data that is not as we wrote it.
	ErrDamaged = errors.New("damaged")
	// ErrFormat is a store or backup written by a newer release.
	ErrFormat = errors.New("unknown format")
	// ErrFull is a write that etcd's quota refused. Nothing was published.
	ErrFull = errors.New("full")
	// ErrUnavailable is an etcd that did not answer. A write that fails so may
	// have happened; repeating it with its request id settles the doubt.
	ErrUnavailable = errors.New("unavailable")
)

// An Error has a message written for the user, and the facts that a program
// would act on.
type Error struct {
	Kind    error
	Message string
	// Latest is the latest version, for ErrConflict.
	Latest int64
	// Rank and Agent say who has what, for the ErrExists of Claim.
	Rank  int64
	Agent string

	cause error
}

func (e *Error) Error() string { return e.Message }

// Is matches the error's class.
func (e *Error) Is(target error) bool { return target == e.Kind }

// Unwrap returns etcd's error, if there was one.
func (e *Error) Unwrap() error { return e.cause }

func errorf(kind error, format string, args ...any) *Error {
	return &Error{Kind: kind, Message: fmt.Sprintf(format, args...)}
}

func (e *Error) because(cause error) *Error {
	e.cause = cause
	return e
}

func damagedHead(name, why string) error {
	return errorf(ErrDamaged, "program %q: %s; rebuild it from the stored versions with `distattrd repair %s`",
		name, why, name)
}

func damagedVersion(name string, version int64, why string) error {
	return errorf(ErrDamaged, "program %q, version %d: %s; `distattrd verify %s` gives the remedy",
		name, version, why, name)
}

func (s *Store) full(cause error) error {
	way := "drop old versions with `distattrd prune NAME --keep 1`, then run `etcdctl compaction REVISION`, " +
		"`etcdctl defrag --cluster` and `etcdctl alarm disarm`"
	if s.opts.Reclaim != nil {
		way = "drop old versions with `distattrd prune NAME --keep 1`, which also reclaims their space, " +
			"or restart `distattrd serve` with a larger --etcd-quota"
	}
	return errorf(ErrFull, "etcd is full, so nothing was stored; reads still work. To recover, %s", way).because(cause)
}
