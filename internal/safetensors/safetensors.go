// Package safetensors reads and writes the headers of safetensors checkpoints.
package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/program"
)

// maxHeader is the safetensors library's own limit. It serves for an index too.
const maxHeader = 100_000_000

// A Tensor is where a checkpoint keeps one tensor, row-major and little-endian.
type Tensor struct {
	Name  string
	DType program.DType
	Shape []int64
	// File is a path, and Offset counts from its start.
	File         string
	Offset, Size int64
}

// Read fills data from an offset of the tensor. file is its File, open.
func (t Tensor) Read(file io.ReaderAt, data []byte, offset int64) error {
	if offset < 0 || offset+int64(len(data)) > t.Size {
		return fmt.Errorf("internal error: a read lies outside tensor %q", t.Name)
	}
	_, err := file.ReadAt(data, t.Offset+offset)
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%s was cut short while tensor %q was being read", t.File, t.Name)
	}
	if err != nil {
		return fmt.Errorf("tensor %q: %w", t.Name, err)
	}
	return nil
}

// Is reports whether a file that starts with head looks like safetensors.
func Is(head []byte) bool {
	return len(head) > 8 && head[8] == '{' && binary.LittleEndian.Uint64(head) < 1<<40
}

// Open lists the tensors of one file, of an index, or of a folder that holds
// an index or else the files alone.
func Open(path string) ([]Tensor, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	if info.IsDir() {
		return openFolder(path)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	head := make([]byte, 64)
	n, _ := f.ReadAt(head, 0)
	if !Is(head[:n]) && bytes.HasPrefix(bytes.TrimLeft(head[:n], "\ufeff \t\r\n"), []byte("{")) {
		return openIndex(path, f)
	}
	return openFile(path)
}

func openFolder(dir string) ([]Tensor, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var indexes, files []string
	for _, e := range entries {
		if ok, _ := filepath.Match("[^.]*.safetensors.index.json", e.Name()); ok {
			indexes = append(indexes, e.Name())
		} else if ok, _ := filepath.Match("[^.]*.safetensors", e.Name()); ok {
			files = append(files, e.Name())
		}
	}
	switch {
	case len(indexes) == 1:
		return Open(filepath.Join(dir, indexes[0]))
	case len(indexes) > 1:
		return nil, fmt.Errorf("%s holds several indexes %q; name one", dir, indexes)
	case len(files) == 0:
		return nil, fmt.Errorf("%s holds no .safetensors file", dir)
	}
	var all []Tensor
	seen := map[string]string{}
	for _, name := range files {
		tensors, err := openFile(filepath.Join(dir, name))
		if err != nil {
			return nil, err
		}
		for _, t := range tensors {
			if other, ok := seen[t.Name]; ok {
				return nil, fmt.Errorf("%s: tensor %q is in both %q and %q; name one file, or an index",
					dir, t.Name, other, name)
			}
			seen[t.Name] = name
		}
		all = append(all, tensors...)
	}
	return all, nil
}

func openIndex(path string, in io.Reader) ([]Tensor, error) {
	data, err := io.ReadAll(io.LimitReader(in, maxHeader))
	if err != nil {
		return nil, err
	}
	var index struct {
		WeightMap map[string]string `json:"weight_map"`
	}
	if err := json.Unmarshal(bytes.TrimPrefix(data, []byte("\ufeff")), &index); err != nil ||
		len(index.WeightMap) == 0 {
		return nil, fmt.Errorf("%s is no safetensors index: %w", path, cmp.Or(err, errors.New("it has no weight_map")))
	}
	var all []Tensor
	for _, name := range slices.Compact(slices.Sorted(maps.Values(index.WeightMap))) {
		// Links inside the folder are followed: model caches are made of them.
		if !filepath.IsLocal(name) {
			return nil, fmt.Errorf("%s: it names %q, which is outside its folder", path, name)
		}
		tensors, err := openFile(filepath.Join(filepath.Dir(path), name))
		if err != nil {
			return nil, err
		}
		for _, t := range tensors {
			if index.WeightMap[t.Name] == name {
				all = append(all, t)
				delete(index.WeightMap, t.Name)
			}
		}
	}
	if len(index.WeightMap) > 0 {
		name := slices.Min(slices.Collect(maps.Keys(index.WeightMap)))
		return nil, fmt.Errorf("%s: it puts tensor %q in %q, which does not hold it", path, name, index.WeightMap[name])
	}
	return all, nil
}

func openFile(path string) ([]Tensor, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	tensors, err := ReadHeader(f, info.Size())
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	for i := range tensors {
		tensors[i].File = path
	}
	return tensors, nil
}

// readEntries reads a header, and returns where the data starts.
func readEntries(in io.Reader) (map[string]json.RawMessage, int64, error) {
	var length uint64
	if err := binary.Read(in, binary.LittleEndian, &length); err != nil {
		return nil, 0, errors.New("it is too short to be safetensors")
	}
	if length > maxHeader {
		return nil, 0, fmt.Errorf("it is not safetensors: its header would have %d bytes, and the limit is %d",
			length, maxHeader)
	}
	header, err := io.ReadAll(io.LimitReader(in, int64(length)))
	if err != nil || uint64(len(header)) != length {
		return nil, 0, fmt.Errorf("the file is truncated: it has %d of its header's %d bytes", len(header), length)
	}
	var entries map[string]json.RawMessage
	if err := json.Unmarshal(header, &entries); err != nil {
		return nil, 0, fmt.Errorf("its safetensors header is malformed: %w", err)
	}
	return entries, 8 + int64(length), nil
}

// ReadMetadata returns the free-form text in one file's header. Values that
// are not text, which the format does not allow, are left out.
func ReadMetadata(in io.Reader) (map[string]string, error) {
	entries, _, err := readEntries(in)
	if err != nil {
		return nil, err
	}
	var values map[string]any
	_ = json.Unmarshal(entries[metadataKey], &values) // Absent or malformed, it holds nothing.
	metadata := map[string]string{}
	for key, value := range values {
		if text, ok := value.(string); ok {
			metadata[key] = text
		}
	}
	return metadata, nil
}

// ReadHeader lists the tensors of one file in the order of their data. size is
// the file's, or -1 if unknown.
func ReadHeader(in io.Reader, size int64) ([]Tensor, error) {
	entries, end, err := readEntries(in)
	if err != nil {
		return nil, err
	}
	delete(entries, metadataKey)
	var tensors []Tensor
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		t, err := readEntry(entries[name])
		if err != nil {
			return nil, fmt.Errorf("tensor %q: %w", name, err)
		}
		t.Name, t.Offset = name, t.Offset+end
		tensors = append(tensors, t)
	}
	slices.SortStableFunc(tensors, func(a, b Tensor) int {
		return cmp.Or(cmp.Compare(a.Offset, b.Offset), cmp.Compare(a.Size, b.Size))
	})
	for _, t := range tensors {
		if t.Offset != end {
			return nil, fmt.Errorf("tensor %q starts at byte %d, but what precedes it ends at %d; "+
				"there may be no gap or overlap", t.Name, t.Offset, end)
		}
		end += t.Size
		if size >= 0 && end > size {
			return nil, fmt.Errorf("the file is truncated: tensor %q ends at byte %d, but the file has %d",
				t.Name, end, size)
		}
	}
	if size > end {
		return nil, fmt.Errorf("the file has %d bytes, but its tensors end at %d", size, end)
	}
	return tensors, nil
}

func readEntry(data []byte) (Tensor, error) {
	var entry struct {
		DType   string  `json:"dtype"`
		Shape   []int64 `json:"shape"`
		Offsets []int64 `json:"data_offsets"`
	}
	if err := json.Unmarshal(data, &entry); err != nil {
		return Tensor{}, err
	}
	dtype, err := program.ParseDType(entry.DType)
	if err != nil {
		return Tensor{}, err
	}
	elements, err := distattr.Elements(entry.Shape)
	if err != nil {
		return Tensor{}, err
	}
	size := dtype.Bytes(elements)
	if elements*int64(dtype.Bits())%8 != 0 {
		return Tensor{}, fmt.Errorf("%s%v ends inside a byte", dtype, entry.Shape)
	}
	if o := entry.Offsets; len(o) != 2 || o[0] < 0 || o[0] > 1<<60 || o[1] != o[0]+size {
		return Tensor{}, fmt.Errorf("its data_offsets are %v, but %s%v takes %d bytes", o, dtype, entry.Shape, size)
	}
	return Tensor{DType: dtype, Shape: entry.Shape, Offset: entry.Offsets[0], Size: size}, nil
}

// Program returns a program with the tensors as parameters, and no ops.
func Program(tensors []Tensor) *program.Program {
	p := &program.Program{}
	for _, t := range tensors {
		p.AddVar(t.Name, program.Parameter, t.DType, t.Shape...)
	}
	return p
}
