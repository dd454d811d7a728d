package quant

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/program"
)

const (
	maxConfig = 64 << 20
	// maxInputs bounds the group index of one weight, which is read whole.
	maxInputs = 1 << 24
)

// A ReadFunc fills data from an offset of a tensor.
type ReadFunc func(t safetensors.Tensor, data []byte, offset int64) error

// A Checkpoint is the quantised weights of safetensors files.
type Checkpoint struct {
	Weights []*Weight
	// stored and tensors are the same tensors.
	stored  []safetensors.Tensor
	tensors []Tensor
	config  config
	// configErr says why the config could not be read. That stops scaling, but not loading tensors as they are.
	configErr error
}

// A config is what a quantization_config says that the tensors do not show.
type config struct {
	Method  string  `json:"quant_method"`
	Bits    int64   `json:"bits"`
	Block   []int64 `json:"weight_block_size"`
	DescAct bool    `json:"desc_act"`
	// Format is "gptq_v2" if zero points are stored as they are, and not less 1.
	Format string `json:"checkpoint_format"`
	// Version is text for AWQ, and may be anything for other methods.
	Version any `json:"version"`
	Groups  map[string]struct {
		Weights struct {
			Bits int64 `json:"num_bits"`
			// Block is a list, or in early files text such as "128x128".
			Block json.RawMessage `json:"block_structure"`
		}
	} `json:"config_groups"`
}

// Open finds the quantised weights among the tensors of a checkpoint. If there
// are any, it reads the config.json beside them, and their group indexes.
func Open(stored []safetensors.Tensor, read ReadFunc) (*Checkpoint, error) {
	c := &Checkpoint{stored: stored, tensors: make([]Tensor, len(stored))}
	for i, t := range stored {
		c.tensors[i] = Tensor{Name: t.Name, DType: t.DType, Shape: t.Shape}
	}
	found := Find(c.tensors)
	if len(found) == 0 {
		return c, nil
	}
	c.configErr = c.config.read(filepath.Dir(stored[0].File))
	block := c.config.block()
	for _, w := range found {
		codes := &c.tensors[w.Codes()]
		if w.Layout == Bytes {
			codes.ScaleBlock = block
		}
		if w.Layout != GPTQ || w.Member(Groups) == nil {
			continue
		}
		groups, err := readInts(stored[w.Member(Groups).Tensor], read)
		if err != nil {
			return nil, err
		}
		codes.ActOrder = c.config.DescAct || !slices.IsSorted(groups)
	}
	c.Weights = Find(c.tensors)
	return c, nil
}

// Settings returns what was read from the config, as a value that can be marshalled.
func (c *Checkpoint) Settings() any { return c.config }

// Program returns a program with the checkpoint's tensors as parameters, in order, and no ops.
func (c *Checkpoint) Program() *program.Program {
	p := safetensors.Program(c.stored)
	for i, t := range c.tensors {
		p.Vars[i].ScaleBlock, p.Vars[i].ActOrder = t.ScaleBlock, t.ActOrder
	}
	return p
}

// read takes the config from a folder's config.json, or from where older GPTQ and AWQ tools put it.
func (c *config) read(dir string) error {
	type holder struct {
		Config *config `json:"quantization_config"`
	}
	var model struct {
		holder
		Text holder `json:"text_config"`
	}
	if err := readJSON(filepath.Join(dir, "config.json"), &model); err != nil {
		return err
	}
	if found := cmp.Or(model.Config, model.Text.Config); found != nil {
		*c = *found
		return nil
	}
	return cmp.Or(
		readJSON(filepath.Join(dir, "quantize_config.json"), c),
		readJSON(filepath.Join(dir, "quant_config.json"), c),
	)
}

// nonFinite matches the numbers that Python writes and JSON lacks, as in Mamba's time_step_limit.
// It also matches inside text, but in none that is read.
var nonFinite = regexp.MustCompile(`-?\bInfinity\b|\bNaN\b`)

// readJSON leaves value as it is if there is no file.
func readJSON(path string, value any) error {
	f, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxConfig))
	if err != nil {
		return err
	}
	if err := json.Unmarshal(nonFinite.ReplaceAll(data, []byte("null")), value); err != nil {
		return fmt.Errorf("%s should say how the weights beside it are quantised, but is malformed: %w", path, err)
	}
	return nil
}

// block returns the rows and columns that share a scale, or nil unless the config states just one such block.
func (c *config) block() []int64 {
	block := c.Block
	for _, group := range c.Groups {
		var stated []int64
		_ = json.Unmarshal(group.Weights.Block, &stated) // Anything but a list states nothing.
		if stated != nil && block != nil && !slices.Equal(stated, block) {
			return nil
		}
		if stated != nil {
			block = stated
		}
	}
	if len(block) != 2 || slices.Min(block) < 1 || slices.Max(block) > math.MaxInt32 {
		return nil
	}
	return block
}

// readInts reads a small tensor of 32 or 64-bit integers.
func readInts(t safetensors.Tensor, read ReadFunc) ([]int64, error) {
	if t.DType != program.Int32 && t.DType != program.Int64 {
		return nil, fmt.Errorf("tensor %q is %s, but should be int32 or int64", t.Name, t.DType)
	}
	width := int64(t.DType.Bits() / 8)
	if t.Size/width > maxInputs {
		return nil, fmt.Errorf("tensor %q has more than the limit of %d elements", t.Name, maxInputs)
	}
	data := make([]byte, t.Size)
	if err := read(t, data, 0); err != nil {
		return nil, err
	}
	values := make([]int64, t.Size/width)
	for i := range values {
		if width == 8 {
			values[i] = int64(le.Uint64(data[8*i:]))
		} else {
			values[i] = int64(int32(le.Uint32(data[4*i:])))
		}
	}
	return values, nil
}
