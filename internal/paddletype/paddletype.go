// Package paddletype numbers element types as Paddle does, in files and in op attributes.
package paddletype

import "github.com/distattr/distattrd/program"

var dtypes = map[int64]program.DType{
	0: program.Bool, 1: program.Int16, 2: program.Int32, 3: program.Int64,
	4: program.Float16, 5: program.Float32, 6: program.Float64,
	19: program.Uint64, 20: program.Uint8, 21: program.Int8, 22: program.BFloat16,
	23: program.Complex64, 24: program.Complex128,
	25: program.String, 29: program.String, 32: program.Float8E4M3FN, 33: program.Float8E5M2,
	36: program.Uint16, 37: program.Uint32, 38: program.Uint64,
}

// DType returns the type with a number, or "" if there is none.
func DType(number int64) program.DType { return dtypes[number] }
