// Package weightstest writes checkpoints for tests.
package weightstest

import (
	"encoding/binary"
	"encoding/json"
	"os"
	"slices"
	"testing"
)

// A Tensor has a dtype as safetensors spells it.
type Tensor struct {
	Name, DType string
	Shape       []int64
	Data        []byte
}

// Int32s returns values as a tensor's data.
func Int32s(values []int64) []byte {
	data := make([]byte, 0, 4*len(values))
	for _, v := range values {
		data = binary.LittleEndian.AppendUint32(data, uint32(v))
	}
	return data
}

// Counting returns an int32 tensor whose elements count up from first.
func Counting(name string, first int64, shape ...int64) Tensor {
	n := int64(1)
	for _, size := range shape {
		n *= size
	}
	values := make([]int64, n)
	for i := range values {
		values[i] = first + int64(i)
	}
	return Tensor{name, "I32", shape, Int32s(values)}
}

// Write writes a safetensors file.
func Write(t testing.TB, path string, tensors ...Tensor) {
	t.Helper()
	entries, parts, end := map[string]any{}, make([][]byte, 2), 0
	for _, tensor := range tensors {
		entries[tensor.Name] = map[string]any{
			"dtype":        tensor.DType,
			"shape":        append([]int64{}, tensor.Shape...),
			"data_offsets": []int{end, end + len(tensor.Data)},
		}
		parts, end = append(parts, tensor.Data), end+len(tensor.Data)
	}
	header, err := json.Marshal(entries)
	if err == nil {
		parts[0], parts[1] = binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header
		err = os.WriteFile(path, slices.Concat(parts...), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
}
