package weights

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/internal/sources"
)

// tiedSample is how much is compared at each of three places in two copies of a tied weight.
const tiedSample = 4 << 10

// checkTied refuses a checkpoint that holds different tensors under two names of
// one weight, as that of a model whose head was trained apart from its embedding does.
func (c *Checkpoint) checkTied(model *sources.Model) error {
	for i, t := range model.Tensors {
		var copies []safetensors.Tensor
		for _, name := range model.Copies(i) {
			if stored, ok := c.tensors[name]; ok {
				copies = append(copies, stored)
			}
		}
		for k := 1; k < len(copies); k++ {
			same, err := c.lookAlike(copies[0], copies[k])
			if err != nil {
				return err
			}
			if !same {
				return fmt.Errorf("tensor %q: the checkpoint has it as both %q and %q, which differ; "+
					"untie them in the model, or name one under sources",
					t.Name(), copies[0].Name, copies[k].Name)
			}
		}
	}
	return nil
}

// lookAlike compares two tensors' types, and their bytes at the start, the middle and the end.
func (c *Checkpoint) lookAlike(a, b safetensors.Tensor) (bool, error) {
	if a.DType != b.DType || !slices.Equal(a.Shape, b.Shape) {
		return false, nil
	}
	size := min(a.Size, tiedSample)
	first, second := make([]byte, size), make([]byte, size)
	for _, offset := range []int64{0, (a.Size - size) / 2, a.Size - size} {
		if err := cmp.Or(c.read(a, first, offset), c.read(b, second, offset)); err != nil {
			return false, err
		}
		if !bytes.Equal(first, second) {
			return false, nil
		}
	}
	return true, nil
}
