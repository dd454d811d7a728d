// Package weights fills ranks' device memory from a safetensors checkpoint.
//
// A checkpoint is seen as a plan with one rank, so that loading follows the
// same transfer lists, and the same sources, as a move between two programs.
package weights

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/plan"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Checkpoint is a set of open files whose headers have been checked. A file
// that is replaced under its name after Open does not affect it.
type Checkpoint struct {
	tensors map[string]safetensors.Tensor
	files   map[string]*file
	// listed holds the tensors in the order of the files.
	listed    []safetensors.Tensor
	quantised *quant.Checkpoint
	// saved holds the sources of the plan that the files were written from, and is nil for any other checkpoint.
	saved *plan.Spec
}

type file struct {
	*os.File
	opened os.FileInfo
}

// Open opens one file, an index or a folder.
func Open(path string) (_ *Checkpoint, err error) {
	tensors, err := safetensors.Open(path)
	if err != nil {
		return nil, err
	}
	c := &Checkpoint{tensors: map[string]safetensors.Tensor{}, files: map[string]*file{}, listed: tensors}
	defer func() {
		if err != nil {
			c.Close()
		}
	}()
	headers := map[[2]string]safetensors.Tensor{}
	for _, t := range tensors {
		if c.files[t.File] == nil {
			if err := c.openFile(t.File, headers); err != nil {
				return nil, err
			}
		}
		h, ok := headers[[2]string{t.File, t.Name}]
		if !ok || h.DType != t.DType || h.Offset != t.Offset || !slices.Equal(h.Shape, t.Shape) {
			return nil, fmt.Errorf("%s changed while it was being opened", t.File)
		}
		c.tensors[t.Name] = t
	}
	if err := safetensors.Program(tensors).Verify(); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if err := c.readSavedSources(); err != nil {
		return nil, err
	}
	c.quantised, err = quant.Open(tensors, c.read)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// read fills data from an offset of a tensor.
func (c *Checkpoint) read(t safetensors.Tensor, data []byte, offset int64) error {
	return t.Read(c.files[t.File], data, offset)
}

// openFile keeps a file open, and reads its header through that descriptor.
func (c *Checkpoint) openFile(path string, headers map[[2]string]safetensors.Tensor) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	info, err := f.Stat()
	c.files[path] = (&file{f, info})
	if err != nil {
		return err
	}
	tensors, err := safetensors.ReadHeader(f, info.Size())
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	for _, t := range tensors {
		headers[[2]string{path, t.Name}] = t
	}
	return nil
}

// Close closes the files. It may be called on nil.
func (c *Checkpoint) Close() {
	if c != nil {
		for _, f := range c.files {
			_ = f.Close() // Nothing was written.
		}
	}
}

// unchanged fails if a file was written to since Open, as by a trainer that saves in place.
func (c *Checkpoint) unchanged() error {
	for path, f := range c.files {
		now, err := f.Stat()
		if err != nil {
			return err
		}
		if now.Size() != f.opened.Size() || !now.ModTime().Equal(f.opened.ModTime()) {
			return fmt.Errorf("%s changed while it was being read", path)
		}
	}
	return nil
}

// Fills returns, for each of the ranks and by tensor name, what it needs from
// the checkpoint. A shard that is empty, or all padding, has an empty Fill. It
// refuses a checkpoint that cannot fill p, and reads only a few samples and indexes.
func (c *Checkpoint) Fills(ctx context.Context, p *plan.Plan, views []*plan.RankView) ([]map[string]Fill, error) {
	model, err := namesOf(p)
	if err != nil {
		return nil, err
	}
	if err := c.checkTied(model); err != nil {
		return nil, err
	}
	scaled, err := c.scaledFor(model, p.Spec().GetOptimizer() != nil)
	if err != nil {
		return nil, err
	}
	source, err := c.asPlan(ctx, p, scaled)
	if err != nil {
		return nil, err
	}
	fills := make([]map[string]Fill, len(views))
	for i, view := range views {
		lists, err := c.lists(ctx, p, source, int(view.Rank))
		if err != nil {
			return nil, err
		}
		fills[i], err = c.fillsOf(view, lists, scaled)
		if err != nil {
			return nil, err
		}
	}
	return fills, nil
}

func (c *Checkpoint) fillsOf(
	view *plan.RankView, lists []*plan.TensorTransfers, scaled map[string]*quant.Values,
) (map[string]Fill, error) {
	held := make(map[string]*distattrv1.TensorView, len(view.Tensors))
	for _, t := range view.Tensors {
		held[t.Name] = t
	}
	fills := map[string]Fill{}
	for _, list := range lists {
		t := held[list.Tensor]
		if t == nil {
			continue
		}
		parts, err := c.parts(t, list, scaled[list.Source])
		if err != nil {
			return nil, fmt.Errorf("tensor %q: %w", t.Name, err)
		}
		fills[t.Name] = append(fills[t.Name], parts...)
	}
	return fills, nil
}

// parts returns what a shard takes from one tensor, or if values is not nil, from that weight once it is scaled.
func (c *Checkpoint) parts(
	t *distattrv1.TensorView, list *plan.TensorTransfers, values *quant.Values,
) ([]*part, error) {
	if len(list.Transfers) == 0 {
		return nil, nil
	}
	source := c.tensors[list.Source]
	if values != nil {
		source = values.Tensor
		if values.Transposed {
			list = asStored(list)
		}
	}
	skipping := slices.ContainsFunc(c.saved.GetSources(), func(s *plan.Source) bool { return len(s.Interleave) > 0 })
	parts, err := newParts(source, t, list, skipping)
	for _, p := range parts {
		p.values = values
	}
	return parts, err
}
