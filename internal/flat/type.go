package flat

import (
	"slices"

	"github.com/distattr/distattrd/program"
)

// A Type is a tensor's dtype and shape, in which -1 is an unknown size.
type Type struct {
	DType program.DType
	Shape []int64
	// Unranked says that not even the number of dims is known.
	Unranked bool
}

// Known reports whether the whole shape is known.
func (t Type) Known() bool { return !t.Unranked && !slices.Contains(t.Shape, -1) }

// Rank returns the number of dims, or -1 if that is not known.
func (t Type) Rank() int {
	if t.Unranked {
		return -1
	}
	return len(t.Shape)
}

// Equal reports whether two types are the same.
func (t Type) Equal(u Type) bool {
	return t.DType == u.DType && t.Unranked == u.Unranked && slices.Equal(t.Shape, u.Shape)
}
