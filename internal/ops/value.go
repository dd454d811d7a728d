package ops

import (
	"encoding/binary"
	"math"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/program"
)

// MaxFolded is the most elements that a value may have for constant folding to follow it.
const MaxFolded = 256

// A Value is what is known of a variable.
type Value struct {
	flat.Type
	// Elements holds those of a small constant, row-major, and is otherwise nil.
	Elements []Num
	// CountsAlong, unless 0, says that each element is its own index along dim CountsAlong-1.
	CountsAlong int
	// Sequence, unless nil, says that the value is a list of tensors. Type is then that of their concatenation.
	Sequence *Sequence
}

// A Sequence says how a tensor was split into a list.
type Sequence struct {
	Axis  int
	Sizes []int64
	// DropsAxis says that each item has lost the axis, whose size in it was 1.
	DropsAxis bool
}

// At returns a constant's element. The value is broadcast to the index, which may have more dims.
func (v *Value) At(index []int64) Num {
	var offset int64
	for i, at := range index[len(index)-len(v.Shape):] {
		offset = offset*v.Shape[i] + min(at, v.Shape[i]-1)
	}
	return v.Elements[offset]
}

// A Num is one element, both as an integer and as a float. The tensor's dtype says which counts.
type Num struct {
	Int   int64
	Float float64
}

// FromInt returns an integer as a Num.
func FromInt(i int64) Num { return Num{i, float64(i)} }

// FromBool returns 1 or 0.
func FromBool(b bool) Num {
	if b {
		return FromInt(1)
	}
	return Num{}
}

// FromFloat returns a float as a Num. Its Int is truncated, or 0 if that does not fit.
func FromFloat(f float64) Num {
	if math.Abs(f) < 1<<63 {
		return Num{int64(f), f}
	}
	return Num{Float: f}
}

// cast converts a number to a dtype. It reports false for the dtypes whose rounding is not modelled.
func (n Num) cast(t program.DType) (Num, bool) {
	switch t {
	case program.Bool:
		return FromBool(n.Float != 0), true
	case program.Int64:
		return FromInt(n.Int), true
	case program.Int32:
		return FromInt(int64(int32(n.Int))), true
	case program.Float32:
		return FromFloat(float64(float32(n.Float))), true
	case program.Float64:
		return FromFloat(n.Float), true
	}
	return n, false
}

// foldable reports whether a shape has at most MaxFolded elements.
func foldable(shape []int64) bool {
	n := int64(1)
	for _, size := range shape {
		if size < 0 || size > MaxFolded || n*size > MaxFolded {
			return false
		}
		n *= size
	}
	return true
}

// Decode returns the elements in a constant's little-endian data, or nil if folding does not follow its type.
func Decode(t flat.Type, data []byte) []Num {
	width := t.DType.Bits() / 8
	if t.Unranked || !foldable(t.Shape) || int64(len(data)) != digit.Product(t.Shape)*int64(width) {
		return nil
	}
	nums := make([]Num, digit.Product(t.Shape))
	for i := range nums {
		b := data[i*width:]
		switch t.DType {
		case program.Bool, program.Uint8:
			nums[i] = FromInt(int64(b[0]))
		case program.Int32:
			nums[i] = FromInt(int64(int32(binary.LittleEndian.Uint32(b))))
		case program.Int64:
			nums[i] = FromInt(int64(binary.LittleEndian.Uint64(b)))
		case program.Float32:
			nums[i] = FromFloat(float64(math.Float32frombits(binary.LittleEndian.Uint32(b))))
		case program.Float64:
			nums[i] = FromFloat(math.Float64frombits(binary.LittleEndian.Uint64(b)))
		default:
			return nil
		}
	}
	return nums
}
