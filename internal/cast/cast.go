// Package cast converts little-endian tensor elements as PyTorch does: floats
// round to the nearest, ties to even, and integers wrap.
//
// A float past the range becomes infinite, or NaN in the FP8 types that have no
// infinity, as in PyTorch 2.10. Later releases saturate instead. NaN is kept
// since it shows at once, whereas a clipped weight is silently wrong.
package cast

import (
	"encoding/binary"
	"fmt"
	"math"
	"strings"

	"github.com/distattr/distattrd/program"
)

var le = binary.LittleEndian

// A Func fills dst with elements that lie stride bytes apart in src.
type Func func(dst, src []byte, stride int)

// New returns the conversion between two floating-point types, between two
// integer types, or from a type of whole bytes to itself.
func New(to, from program.DType) (Func, error) {
	width := to.Bits() / 8
	decode, encode := floats[from].decode, floats[to].encode
	switch {
	case to == from && width > 0:
		return mover(width), nil
	case to == program.BFloat16 && from == program.Float32:
		return func(dst, src []byte, stride int) {
			for i, j := 0, 0; i < len(dst); i, j = i+2, j+stride {
				le.PutUint16(dst[i:i+2], toBFloat16(le.Uint32(src[j:j+4])))
			}
		}, nil
	case decode != nil && encode != nil:
		return func(dst, src []byte, stride int) {
			for i, j := 0, 0; i < len(dst); i, j = i+width, j+stride {
				encode(dst[i:], decode(src[j:]))
			}
		}, nil
	case isInteger(to) && isInteger(from):
		return integers(width, from), nil
	}
	return nil, fmt.Errorf("%s cannot be cast to %s; casts are between floating-point types, "+
		"or between integer types, of 8 bits or more", from, to)
}

func mover(width int) Func {
	return func(dst, src []byte, stride int) {
		switch {
		case stride == width:
			copy(dst, src)
		case width == 2:
			for i, j := 0, 0; i < len(dst); i, j = i+2, j+stride {
				*(*[2]byte)(dst[i:]) = [2]byte(src[j:])
			}
		case width == 4:
			for i, j := 0, 0; i < len(dst); i, j = i+4, j+stride {
				*(*[4]byte)(dst[i:]) = [4]byte(src[j:])
			}
		default:
			for i, j := 0, 0; i < len(dst); i, j = i+width, j+stride {
				copy(dst[i:i+width], src[j:])
			}
		}
	}
}

func isInteger(t program.DType) bool { return t.Bits() >= 8 && strings.Contains(string(t), "int") }

func integers(width int, from program.DType) Func {
	size, signed := from.Bits()/8, from[0] == 'i'
	return func(dst, src []byte, stride int) {
		for i, j := 0, 0; i < len(dst); i, j = i+width, j+stride {
			var fill byte
			if signed && src[j+size-1] >= 0x80 {
				fill = 0xff
			}
			for k := copy(dst[i:i+width], src[j:j+size]); k < width; k++ {
				dst[i+k] = fill
			}
		}
	}
}

func toBFloat16(bits uint32) uint16 {
	if bits&0x7fffffff > 0x7f800000 {
		return 0x7fc0
	}
	return uint16((bits + 0x7fff + bits>>16&1) >> 16)
}

// A codec takes a type to and from float32, through which PyTorch also casts.
type codec struct {
	decode func([]byte) float32
	encode func([]byte, float32)
}

var floats = map[program.DType]codec{
	program.Float64: {
		func(b []byte) float32 { return float32(math.Float64frombits(le.Uint64(b))) },
		func(b []byte, f float32) { le.PutUint64(b, math.Float64bits(float64(f))) },
	},
	program.Float32: {
		func(b []byte) float32 { return math.Float32frombits(le.Uint32(b)) },
		func(b []byte, f float32) { le.PutUint32(b, math.Float32bits(f)) },
	},
	program.BFloat16: {
		func(b []byte) float32 { return math.Float32frombits(uint32(le.Uint16(b)) << 16) },
		func(b []byte, f float32) { le.PutUint16(b, toBFloat16(math.Float32bits(f))) },
	},
	program.Float16:        minifloat{bits: 16, fraction: 10, bias: 15, largest: 0x7bff, nan: 0x7e00}.codec(),
	program.Float8E5M2:     minifloat{bits: 8, fraction: 2, bias: 15, largest: 0x7b, nan: 0x7f}.codec(),
	program.Float8E4M3FN:   minifloat{bits: 8, fraction: 3, bias: 7, largest: 0x7e, nan: 0x7f}.codec(),
	program.Float8E4M3FNUZ: minifloat{bits: 8, fraction: 3, bias: 8, largest: 0x7f, nan: 0x80}.codec(),
	program.Float8E5M2FNUZ: minifloat{bits: 8, fraction: 2, bias: 16, largest: 0x7f, nan: 0x80}.codec(),
}

// A minifloat is a type whose values are all normal float32 values. The code
// after the largest finite one is infinity, unless it is nan. Where nan is the
// sign bit alone, there is no negative zero.
type minifloat struct {
	bits, fraction, bias uint32
	largest, nan         uint32
}

func (m minifloat) codec() codec {
	if m.bits == 16 {
		return codec{
			func(b []byte) float32 { return m.decode(uint32(le.Uint16(b))) },
			func(b []byte, f float32) { le.PutUint16(b, uint16(m.encode(f))) },
		}
	}
	return codec{
		func(b []byte) float32 { return m.decode(uint32(b[0])) },
		func(b []byte, f float32) { b[0] = byte(m.encode(f)) },
	}
}

func (m minifloat) decode(code uint32) float32 {
	sign := code >> (m.bits - 1)
	magnitude := code &^ (1 << (m.bits - 1))
	var bits uint32
	switch {
	case code == m.nan || magnitude == m.nan || magnitude > m.largest+1:
		bits = 0x7fc00000
	case magnitude > m.largest:
		bits = 0x7f800000
	case magnitude < 1<<m.fraction:
		step := math.Float32frombits((128 - m.bias - m.fraction) << 23)
		bits = math.Float32bits(float32(magnitude) * step)
	default:
		bits = magnitude<<(23-m.fraction) + (127-m.bias)<<23
	}
	return math.Float32frombits(sign<<31 | bits)
}

func (m minifloat) encode(f float32) uint32 {
	bits := math.Float32bits(f)
	sign, bits := bits>>31<<(m.bits-1), bits&0x7fffffff
	if bits > 0x7f800000 {
		return sign | m.nan
	}
	// value is the code with drop more bits of precision.
	value, drop := uint64(bits-(127-m.bias)<<23), 23-m.fraction
	if least := 128 - m.bias; bits>>23 < least {
		value, drop = uint64(bits&0x7fffff|1<<23), min(drop+least-bits>>23, 32)
	}
	code := min(uint32((value+1<<(drop-1)-1+value>>drop&1)>>drop), m.largest+1)
	if code == 0 && m.nan == 1<<(m.bits-1) {
		return 0
	}
	return sign | code
}
