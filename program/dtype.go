package program

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/suggest"
)

// A DType is an element type, by its name. The zero DType is unknown.
type DType string

// The element types.
const (
	Bool           DType = "bool"
	Int2           DType = "int2"
	Int4           DType = "int4"
	Int8           DType = "int8"
	Int16          DType = "int16"
	Int32          DType = "int32"
	Int64          DType = "int64"
	Uint2          DType = "uint2"
	Uint4          DType = "uint4"
	Uint8          DType = "uint8"
	Uint16         DType = "uint16"
	Uint32         DType = "uint32"
	Uint64         DType = "uint64"
	Float4E2M1     DType = "float4_e2m1"
	Float6E2M3     DType = "float6_e2m3"
	Float6E3M2     DType = "float6_e3m2"
	Float8E4M3FN   DType = "float8_e4m3fn"
	Float8E4M3FNUZ DType = "float8_e4m3fnuz"
	Float8E5M2     DType = "float8_e5m2"
	Float8E5M2FNUZ DType = "float8_e5m2fnuz"
	Float8E8M0     DType = "float8_e8m0"
	Float16        DType = "float16"
	BFloat16       DType = "bfloat16"
	Float32        DType = "float32"
	Float64        DType = "float64"
	Complex32      DType = "complex32"
	Complex64      DType = "complex64"
	Complex128     DType = "complex128"
	// String has no fixed width, and counts as no bytes.
	String DType = "string"
)

var dtypeBits = map[DType]int{
	Bool: 8, Int2: 2, Int4: 4, Int8: 8, Int16: 16, Int32: 32, Int64: 64,
	Uint2: 2, Uint4: 4, Uint8: 8, Uint16: 16, Uint32: 32, Uint64: 64,
	Float4E2M1: 4, Float6E2M3: 6, Float6E3M2: 6, Float8E4M3FN: 8, Float8E4M3FNUZ: 8, Float8E5M2: 8,
	Float8E5M2FNUZ: 8, Float8E8M0: 8, Float16: 16, BFloat16: 16, Float32: 32, Float64: 64,
	Complex32: 32, Complex64: 64, Complex128: 128, String: 0,
}

var dtypeAliases = map[string]DType{
	"f16": Float16, "fp16": Float16, "half": Float16, "bf16": BFloat16,
	"f32": Float32, "fp32": Float32, "float": Float32, "f64": Float64, "fp64": Float64, "double": Float64,
	"i8": Int8, "i16": Int16, "i32": Int32, "i64": Int64, "long": Int64,
	"u8": Uint8, "u16": Uint16, "u32": Uint32, "u64": Uint64, "c64": Complex64,
	"f4": Float4E2M1, "f6_e2m3": Float6E2M3, "f6_e3m2": Float6E3M2,
	"f8_e4m3": Float8E4M3FN, "f8_e4m3fnuz": Float8E4M3FNUZ, "f8_e5m2": Float8E5M2, "f8_e5m2fnuz": Float8E5M2FNUZ,
	"f8_e8m0": Float8E8M0, "float8_e8m0fnu": Float8E8M0,
}

// ParseDType reads a type's name in any case, or one of the usual other
// spellings, such as "bf16", "F32" and "torch.float16".
func ParseDType(text string) (DType, error) {
	name := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(text)), "torch.")
	if _, ok := dtypeBits[DType(name)]; ok {
		return DType(name), nil
	}
	if t, ok := dtypeAliases[name]; ok {
		return t, nil
	}
	var names []string
	for t := range dtypeBits {
		names = append(names, string(t))
	}
	slices.Sort(names)
	return "", fmt.Errorf("no dtype %q%s", text, suggest.Hint(name, names))
}

// Bits returns the width of an element, or 0 if it has none.
func (t DType) Bits() int { return dtypeBits[t] }

// Bytes returns the size of so many elements, packed and rounded up to a byte.
func (t DType) Bytes(elements int64) int64 { return (elements*int64(t.Bits()) + 7) / 8 }

// IsFloat reports whether t is a real floating-point type.
func (t DType) IsFloat() bool { return t == BFloat16 || strings.HasPrefix(string(t), "float") }
