package weights

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
)

const (
	// wholeBytes is the size up to which a fingerprint covers every byte.
	wholeBytes = 64 << 20
	// sampleBytes is about how much of a larger checkpoint it covers, in windows of windowBytes.
	sampleBytes = 16 << 20
	windowBytes = 4 << 10
)

// Fingerprint returns a digest of the tensors' names, types and contents, which
// does not depend on how they are split into files. exact is false if it covers
// only samples of each tensor, among them its first and last bytes.
func (c *Checkpoint) Fingerprint() (digest []byte, exact bool, err error) {
	var total int64
	for _, t := range c.tensors {
		total += t.Size
	}
	exact = total <= wholeBytes
	sum := sha256.New()
	// These change what the same bytes load as.
	settings, err := json.Marshal([]any{c.saved.GetSources(), c.quantised.Settings()})
	if err != nil {
		return nil, false, err
	}
	sum.Write(settings)
	buffer := make([]byte, 256<<10)
	for _, name := range slices.Sorted(maps.Keys(c.tensors)) {
		t := c.tensors[name]
		fmt.Fprintf(sum, "%q %s %v\n", name, t.DType, t.Shape)
		windows, size := int64(1), t.Size
		if !exact && t.Size > 2*windowBytes {
			windows, size = 2+t.Size/(total/(sampleBytes/windowBytes)), windowBytes
		}
		for i := range windows {
			start := (t.Size - size) * i / max(windows-1, 1)
			section := io.NewSectionReader(c.files[t.File], t.Offset+start, size)
			if _, err := io.CopyBuffer(sum, section, buffer); err != nil {
				return nil, false, err
			}
		}
	}
	return sum.Sum(nil), exact, c.unchanged()
}

// Files returns, by path, what the files were when they were opened.
func (c *Checkpoint) Files() map[string]os.FileInfo {
	infos := map[string]os.FileInfo{}
	for path, f := range c.files {
		infos[path] = f.opened
	}
	return infos
}
