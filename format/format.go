// Package format reads programs from the files that frameworks write. It tells
// formats apart by content, and any of them may be gzipped. Weights are never
// loaded.
package format

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/klauspost/compress/gzip"

	"github.com/distattr/distattrd/format/internal/onnx"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/program"
)

// ReadFile reads and verifies the program in a file, or in a folder of safetensors.
func ReadFile(path string) (*program.Program, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	var p *program.Program
	if !info.IsDir() {
		p, err = read(f, info.Size())
	}
	if info.IsDir() || errors.Is(err, errIndex) {
		tensors, err := safetensors.Open(path)
		if err != nil {
			return nil, err
		}
		p = safetensors.Program(tensors)
		return p, p.Verify()
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return p, nil
}

// Read is ReadFile for a file's contents.
func Read(data []byte) (*program.Program, error) {
	return read(bytes.NewReader(data), int64(len(data)))
}

var errIndex = errors.New("a safetensors index can be read only beside the files that it names")

func read(file io.Reader, size int64) (*program.Program, error) {
	// Real graphs take up to 40 times their gzipped size in memory.
	budget := min(64<<20+200*size, 4<<30)
	in := bufio.NewReader(file)
	if head, _ := in.Peek(2); string(head) == "\x1f\x8b" {
		unzipped, err := gzip.NewReader(in)
		if err != nil {
			return nil, fmt.Errorf("gzip: %w", err)
		}
		in, size = bufio.NewReader(unzipped), -1
	}
	p, err := sniff(in, size, budget)
	if err == nil {
		err = p.Verify()
	}
	if err != nil {
		return nil, err
	}
	return p, nil
}

func sniff(in *bufio.Reader, size, budget int64) (*program.Program, error) {
	head, _ := in.Peek(4096)
	switch {
	case len(head) == 0:
		return nil, errors.New("the file is empty")
	case safetensors.Is(head):
		tensors, err := safetensors.ReadHeader(in, size)
		return safetensors.Program(tensors), err
	case head[0] == 0x08:
		p, err := onnx.Read(in, budget)
		if err != nil {
			return nil, fmt.Errorf("ONNX: %w", err)
		}
		return p, nil
	case bytes.Contains(head, []byte(`"weight_map"`)):
		return nil, errIndex
	case bytes.HasPrefix(head, []byte("version https://git-lfs")):
		return nil, errors.New("it is a Git LFS pointer, not the model; run git lfs pull")
	}
	return nil, fmt.Errorf("it starts with %q, which is no known format; use ONNX or safetensors", head[:min(len(head), 12)])
}
