package planfile

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/distattr/distattrd/distattr"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// BatchDim is the symbolic dim that counts one microbatch's sequences, over all ranks.
const BatchDim = "batch"

// maxMicrobatches is the most that a step can have.
const maxMicrobatches = 1<<31 - 1

// readGlobalBatch works out whichever of the batch and the microbatches the file leaves out, if it gives the other.
func (f *File) readGlobalBatch() error {
	if f.spec.GlobalBatch == nil {
		return nil
	}
	f.GlobalBatch = *f.spec.GlobalBatch
	global, count := f.GlobalBatch, int64(f.Microbatches)
	batch, hasBatch := f.Dims[BatchDim]
	var err error
	switch {
	case global < 1 || global > distattr.MaxElements:
		err = fmt.Errorf("it is %d; it must be from 1 to 2^55", global)
	case f.StatesMicrobatches() && hasBatch && (global%count != 0 || global/count != batch):
		err = fmt.Errorf("it is %d, but there are %d microbatches with a batch of %d; leave one of the three out",
			global, count, batch)
	case hasBatch:
		return f.divideGlobalBatch(batch)
	case f.StatesMicrobatches() && global%count != 0:
		err = fmt.Errorf("%d sequences cannot be shared among %d microbatches; %s",
			global, count, NearestMultiples(global, count))
	case f.StatesMicrobatches():
		f.Dims[BatchDim] = global / count
	}
	return f.At("global_batch", Whole, err)
}

// StatesMicrobatches reports whether the file gives their number itself.
func (f *File) StatesMicrobatches() bool {
	return cmp.Or(f.spec.GetMicrobatches(), f.spec.Pipeline.GetMicrobatches()) != 0
}

// DerivesMicrobatches reports whether the file gives the global batch and a microbatch's, and their number follows.
func (f *File) DerivesMicrobatches() bool {
	isBatch := func(d *distattrv1.DimValue) bool { return d.GetName() == BatchDim }
	return f.GlobalBatch > 0 && slices.ContainsFunc(f.spec.Dims, isBatch) && !f.StatesMicrobatches()
}

// WithBatch returns a copy of f in which a microbatch has so many sequences. If f has a global batch, that is kept.
func (f *File) WithBatch(batch int64) (*File, error) {
	resized := *f
	resized.Dims = maps.Clone(f.Dims)
	resized.Dims[BatchDim] = batch
	if f.GlobalBatch == 0 {
		return &resized, nil
	}
	return &resized, resized.divideGlobalBatch(batch)
}

func (f *File) divideGlobalBatch(batch int64) (err error) {
	switch global := f.GlobalBatch; {
	case batch < 1:
		err = fmt.Errorf("a batch of %d sequences never adds up to %d", batch, global)
	case global%batch != 0:
		err = fmt.Errorf("%d sequences are no whole number of microbatches, each of which has %d over all ranks; %s",
			global, batch, NearestMultiples(global, batch))
	case global/batch > maxMicrobatches:
		err = fmt.Errorf("it makes %d microbatches, over the limit of %d", global/batch, maxMicrobatches)
	default:
		f.Microbatches = int(global / batch)
	}
	return f.At("global_batch", Whole, err)
}

// NearestMultiples advises the positive multiples of unit on either side of n, as in "use 96 or 128".
func NearestMultiples(n, unit int64) string {
	below := n - n%unit
	if below == 0 {
		return fmt.Sprintf("use %d", unit)
	}
	return fmt.Sprintf("use %d or %d", below, below+unit)
}
