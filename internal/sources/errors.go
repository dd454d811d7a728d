package sources

import (
	"errors"
	"fmt"

	"github.com/distattr/distattrd/internal/suggest"
)

// A missingError is a name that the source lacks.
type missingError struct {
	name string
	from *Model
}

func (e missingError) Error() string {
	names := make([]string, len(e.from.Tensors))
	for i, t := range e.from.Tensors {
		names[i] = t.Name()
	}
	for _, w := range e.from.Weights {
		if w.Name == e.name {
			return fmt.Sprintf("the source has no tensor %q, only its quantised codes %q; "+
				"loading from a checkpoint scales those, given cast: true",
				e.name, names[w.Codes()])
		}
	}
	return fmt.Sprintf("the source has no tensor %q%s", e.name, suggest.Hint(e.name, names))
}

// IsMissing reports whether err says that the source lacks a name.
func IsMissing(err error) bool {
	_, missing := errors.AsType[missingError](err)
	return missing
}

type unsafeError struct{ error }

func (e unsafeError) Unwrap() error { return e.error }

func unsafef(format string, args ...any) error { return unsafeError{fmt.Errorf(format, args...)} }

// IsUnsafe reports whether err says that the source has a tensor's elements,
// but that taking them might give wrong values.
func IsUnsafe(err error) bool {
	_, unsafe := errors.AsType[unsafeError](err)
	return unsafe
}
