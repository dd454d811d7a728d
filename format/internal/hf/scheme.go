package hf

import (
	"strings"

	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/program"
)

// This file says which tensors hold a quantised matrix of n outputs and k inputs.

// The layouts, as the ops name them.
const (
	bytesLayout  = "bytes"
	packedLayout = "packed"
	gptqLayout   = "gptq"
	awqLayout    = "awq"
	float4Layout = "float4"
	blocksLayout = "mxfp4_blocks"
	flatLayout   = "bitsandbytes_4bit"
	rowsLayout   = "bitsandbytes_8bit"
)

// all is the size of a block that spans its dim.
const all = 0

// A scheme is one way to store matrices.
type scheme struct {
	layout string
	// bits is the width of a code, or 0 if that is an element.
	bits int64
	// outputs and inputs are how many share a scale.
	outputs, inputs int64
	codes, scale    program.DType
	// scaleName is the ending of the scale's name. packedName ends that of the codes in "_packed".
	scaleName  string
	packedName bool
	zeros      bool
	// reordered says that any input may be in any group, and nested that the scales are quantised too.
	reordered, nested bool
	// scalars are beside each weight. listed stores a single scale as a list of one.
	scalars []scalar
	listed  bool
}

// A scalar is a single number that is stored with a module.
type scalar struct {
	name  string
	dtype program.DType
	// shape is nil, or [1] for a list of one.
	shape []int64
}

// floats returns float32 scalars that have no dims.
func floats(names ...string) []scalar {
	return convert.Each(names, func(name string) scalar { return scalar{name: name, dtype: program.Float32} })
}

func listOfOne(name string, dtype program.DType) scalar { return scalar{name, dtype, []int64{1}} }

// A member is one stored tensor of a matrix.
type member struct {
	slot, name string
	dtype      program.DType
	shape      []int64
	// axes has for each dim n if it runs along the outputs, k if along the inputs, and otherwise _.
	axes string
}

// A storage is all the tensors of one matrix, starting with its codes.
type storage struct {
	members []member
	// unit holds how many outputs, and how many inputs, must stay on one rank.
	unit [2]int64
	// packs holds what the outputs and inputs must be multiples of, for the codes to fill their words.
	packs [2]int64
}

// storageOf takes the name of the unquantised weight: "weight", or that of stacked experts.
func (s *scheme) storageOf(name string, n, k int64) storage {
	var stored storage
	switch s.layout {
	case gptqLayout, awqLayout:
		stored = s.wordsByColumn(name, n, k)
	case blocksLayout:
		stored = storage{unit: [2]int64{1, 32}, packs: [2]int64{1, 32}, members: []member{
			{"weight", name + "_blocks", program.Uint8, []int64{n, k / 32, 16}, "nk_"},
			{"scale", name + "_scales", program.Uint8, []int64{n, k / 32}, "nk"},
		}}
	case flatLayout:
		stored = s.flat(name, n, k)
	case rowsLayout:
		stored = storage{unit: [2]int64{1, 1}, packs: [2]int64{1, 1}, members: []member{
			{"weight", name, program.Int8, []int64{n, k}, "nk"},
			{"scale", "SCB", program.Float32, []int64{n}, "n"},
			{"others", name + "_format", program.Uint8, nil, ""},
		}}
	default:
		stored = s.rowsOfCodes(name, n, k)
	}
	for _, one := range s.scalars {
		m := member{slot: "others", name: sibling(name, one.name), dtype: one.dtype, shape: one.shape}
		stored.members = append(stored.members, m)
	}
	return stored
}

// sibling returns the name that a tensor such as "input_scale" or "weight_scale_2" has beside a weight.
func sibling(weight, name string) string {
	if weight == "weight" {
		return name
	}
	return weight + "_" + strings.TrimPrefix(name, "weight_")
}

// blocks returns how many scales lie along a dim, and the letter of that dim among their axes.
func blocks(size, block int64, axis string) (int64, string) {
	if block == all {
		return 1, "_"
	}
	return ceilDiv(size, block), axis
}

// rowsOfCodes is for the layouts that have a row of codes for each output.
func (s *scheme) rowsOfCodes(name string, n, k int64) storage {
	codes := member{"weight", name, s.codes, []int64{n, k}, "nk"}
	outputs, perWord, packs := s.outputs, int64(1), int64(1)
	switch s.layout {
	case packedLayout:
		codes.dtype, perWord = program.Int32, 32/s.bits
	case float4Layout:
		codes.dtype, outputs, perWord, packs = program.Uint8, 1, 2, 2
	}
	codes.shape[1] = ceilDiv(k, perWord)
	if s.packedName {
		codes.name += "_packed"
	}
	rows, rowAxis := blocks(n, outputs, "n")
	columns, columnAxis := blocks(k, s.inputs, "k")
	stored := storage{unit: [2]int64{max(outputs, 1), lcm(max(s.inputs, 1), perWord)}, packs: [2]int64{1, packs}}
	if s.reordered {
		columnAxis, stored.unit[1] = "_", perWord
	}
	scale := member{"scale", name + s.scaleName, s.scale, []int64{rows, columns}, rowAxis + columnAxis}
	switch {
	case outputs != all || s.inputs != all || name != "weight":
	case s.listed:
		scale.shape, scale.axes = []int64{1}, "_"
	default:
		scale.shape, scale.axes = nil, ""
	}
	stored.members = []member{codes, scale}
	if s.zeros {
		zero := member{"zero", name + "_zero_point", program.Int8, scale.shape, scale.axes}
		if s.layout == packedLayout && outputs == 1 {
			zero.dtype, zero.shape, stored.unit[0] = program.Int32, []int64{ceilDiv(n, perWord), columns}, perWord
		}
		stored.members = append(stored.members, zero)
	}
	if s.reordered {
		stored.members = append(stored.members, member{"groups", name + "_g_idx", program.Int32, []int64{k}, "k"})
	}
	if s.layout == packedLayout {
		stored.members = append(stored.members, member{"others", name + "_shape", program.Int64, []int64{2}, "_"})
	}
	return stored
}

// wordsByColumn is for GPTQ and AWQ, which have a column for each output.
func (s *scheme) wordsByColumn(name string, n, k int64) storage {
	run := 32 / digit.GCD(32, s.bits) // so many codes fill whole words
	words := func(codes int64) int64 { return codes * s.bits / 32 }
	groups, groupAxis := blocks(k, s.inputs, "k")
	codes := member{"weight", sibling(name, "qweight"), program.Int32, []int64{k, words(n)}, "kn"}
	stored := storage{packs: [2]int64{run, 1}}
	if s.layout == gptqLayout {
		codes.shape, stored.packs[1] = []int64{words(k), n}, run
	}
	stored.unit = [2]int64{run, lcm(stored.packs[1], max(s.inputs, 1))}
	if s.reordered {
		groupAxis, stored.unit[1] = "_", run
	}
	stored.members = []member{
		codes,
		{"scale", sibling(name, "scales"), program.Float16, []int64{groups, n}, groupAxis + "n"},
		{"zero", sibling(name, "qzeros"), program.Int32, []int64{groups, words(n)}, groupAxis + "n"},
	}
	if s.layout == gptqLayout {
		index := member{"groups", sibling(name, "g_idx"), program.Int32, []int64{k}, "k"}
		stored.members = append(stored.members, index)
	}
	return stored
}

// flat is for the 4 bits of bitsandbytes, whose blocks run on from one row into the next.
func (s *scheme) flat(name string, n, k int64) storage {
	scales := ceilDiv(n*k, 64)
	stored := storage{unit: [2]int64{n, k}, packs: [2]int64{1, 1}, members: []member{
		{"weight", name, program.Uint8, []int64{ceilDiv(n*k, 2), 1}, "n_"},
		{"scale", name + ".absmax", program.Float32, []int64{scales}, "_"},
		{"others", name + ".quant_map", program.Float32, []int64{16}, "_"},
	}}
	if s.nested {
		stored.members[1].dtype = program.Uint8
		stored.members = append(stored.members,
			member{"others", name + ".nested_absmax", program.Float32, []int64{ceilDiv(scales, 256)}, "_"},
			member{"others", name + ".nested_quant_map", program.Float32, []int64{256}, "_"})
	}
	return stored
}

func ceilDiv(a, b int64) int64 { return (a + b - 1) / b }

func lcm(a, b int64) int64 { return a / digit.GCD(a, b) * b }
