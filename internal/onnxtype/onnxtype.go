// Package onnxtype numbers element types as ONNX does, in files and in op attributes.
package onnxtype

import "github.com/distattr/distattrd/program"

var dtypes = []program.DType{
	1: program.Float32, program.Uint8, program.Int8, program.Uint16, program.Int16, program.Int32, program.Int64,
	program.String, program.Bool, program.Float16, program.Float64, program.Uint32, program.Uint64, program.Complex64,
	program.Complex128, program.BFloat16, program.Float8E4M3FN, program.Float8E4M3FNUZ, program.Float8E5M2,
	program.Float8E5M2FNUZ, program.Uint4, program.Int4, program.Float4E2M1, program.Float8E8M0,
	program.Uint2, program.Int2,
}

// DType returns the type with a number, which is "" for 0. It reports false for an unknown number.
func DType(number int64) (program.DType, bool) {
	if number < 0 || number >= int64(len(dtypes)) {
		return "", false
	}
	return dtypes[number], true
}
