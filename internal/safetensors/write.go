package safetensors

import (
	"encoding/binary"
	"encoding/json"
	"fmt"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/program"
)

const metadataKey = "__metadata__"

var spellings = map[program.DType]string{
	program.Bool: "BOOL", program.Complex64: "C64",
	program.Int8: "I8", program.Int16: "I16", program.Int32: "I32", program.Int64: "I64",
	program.Uint8: "U8", program.Uint16: "U16", program.Uint32: "U32", program.Uint64: "U64",
	program.Float16: "F16", program.BFloat16: "BF16", program.Float32: "F32", program.Float64: "F64",
	program.Float4E2M1: "F4", program.Float6E2M3: "F6_E2M3", program.Float6E3M2: "F6_E3M2",
	program.Float8E4M3FN: "F8_E4M3", program.Float8E5M2: "F8_E5M2", program.Float8E8M0: "F8_E8M0",
	program.Float8E4M3FNUZ: "F8_E4M3FNUZ", program.Float8E5M2FNUZ: "F8_E5M2FNUZ",
}

// Header returns the start of a file whose data holds the tensors end to end,
// in the order given: the length, and the header padded to 8 bytes. It uses
// only their names, dtypes and shapes.
func Header(tensors []Tensor, metadata map[string]string) ([]byte, error) {
	entries := map[string]any{}
	var end int64
	for _, t := range tensors {
		spelling, ok := spellings[t.DType]
		if !ok {
			return nil, fmt.Errorf("tensor %q: safetensors has no dtype for %s", t.Name, t.DType)
		}
		elements, err := distattr.Elements(t.Shape)
		if err != nil {
			return nil, fmt.Errorf("tensor %q: %w", t.Name, err)
		}
		if elements*int64(t.DType.Bits())%8 != 0 {
			return nil, fmt.Errorf("tensor %q: %s%v ends inside a byte", t.Name, t.DType, t.Shape)
		}
		if entries[t.Name] != nil || t.Name == metadataKey {
			return nil, fmt.Errorf("tensor %q: the name is taken", t.Name)
		}
		size := t.DType.Bytes(elements)
		entries[t.Name] = map[string]any{
			"dtype":        spelling,
			"shape":        append([]int64{}, t.Shape...),
			"data_offsets": []int64{end, end + size},
		}
		end += size
	}
	if len(metadata) > 0 {
		entries[metadataKey] = metadata
	}
	header, err := json.Marshal(entries)
	if err != nil {
		return nil, err
	}
	for len(header)%8 != 0 {
		header = append(header, ' ')
	}
	if len(header) > maxHeader {
		return nil, fmt.Errorf("the header would have %d bytes, and the limit is %d", len(header), maxHeader)
	}
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), nil
}
