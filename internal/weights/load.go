package weights

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/distattr/distattrd/gpu"
)

const (
	// A GPU wants few, large copies. Host memory is filled fastest from a buffer that stays in the cache.
	gpuChunk, hostChunk = 4 << 20, 512 << 10
	// maxReaders each have four buffers of one chunk.
	maxReaders = 8
)

// A Target is a rank's variable region and the shards to fill in it.
type Target struct {
	Manager *gpu.Manager
	Region  *gpu.Region
	Fills   []Fill
}

// Progress counts bytes while a load runs.
type Progress struct{ Read, Written atomic.Int64 }

// A use is a part, and the index of its target.
type use struct {
	*part
	target int
}

// A chunk is a contiguous box of one tensor of the checkpoint, and all that may want some of it.
type chunk struct {
	box
	uses []use
}

// Load fills the targets, which must all be on one back end. It reads just the
// bytes that they need, each once. After an error their contents are unspecified.
func (c *Checkpoint) Load(ctx context.Context, targets []Target, progress *Progress) error {
	if len(targets) > 0 && targets[0].Manager.Device().Info().Host {
		return c.load(ctx, targets, progress, hostChunk)
	}
	return c.load(ctx, targets, progress, gpuChunk)
}

func (c *Checkpoint) load(ctx context.Context, targets []Target, progress *Progress, chunkBytes int64) (err error) {
	type source struct {
		name   string
		scaled bool
	}
	bySource := map[source][]use{}
	for i, t := range targets {
		for _, p := range slices.Concat(t.Fills...) {
			key := source{p.source.Name, p.values != nil}
			bySource[key] = append(bySource[key], use{p, i})
		}
	}
	if len(bySource) == 0 {
		return nil
	}
	sources := slices.SortedFunc(maps.Values(bySource), func(a, b []use) int {
		x, y := &a[0].source, &b[0].source
		return cmp.Or(cmp.Compare(x.File, y.File), cmp.Compare(x.Offset, y.Offset))
	})
	sinks, err := openSinks(targets)
	defer func() { err = errors.Join(err, closeSinks(sinks)) }()
	if err != nil {
		return err
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	// Each reader takes whole runs of chunks, so that readers seldom write to one place at once.
	work := make(chan []chunk, maxReaders)
	var readers sync.WaitGroup
	for range min(max(runtime.GOMAXPROCS(0), 2), maxReaders) {
		readers.Go(func() {
			r := &reader{Checkpoint: c, stage: newStage(sinks, chunkBytes), progress: progress}
			for batch := range work {
				for i := 0; i < len(batch) && ctx.Err() == nil; i++ {
					if err := r.load(batch[i]); err != nil {
						fail(err)
					}
				}
			}
			if err := r.stage.close(); err != nil {
				fail(err)
			}
		})
	}
	for _, uses := range sources {
		for batch := range slices.Chunk(slices.Collect(chunks(uses, chunkBytes)), 16) {
			work <- batch
		}
	}
	close(work)
	readers.Wait()
	return cmp.Or(context.Cause(ctx), c.unchanged())
}

// chunks cuts a tensor so that no piece passes limit, before a cast or after.
func chunks(uses []use, limit int64) iter.Seq[chunk] {
	shape, width := uses[0].shape, uses[0].sourceWidth
	for _, u := range uses {
		width = max(width, u.width)
	}
	size, room := slices.Repeat([]int64{1}, len(shape)), limit/width
	for dim := len(shape) - 1; dim >= 0 && room > 0; dim-- {
		size[dim], room = min(shape[dim], room), room/shape[dim]
	}
	return func(yield func(chunk) bool) {
		for at := make([]int64, len(shape)); at[0] < shape[0]; {
			c := chunk{box{from: slices.Clone(at), size: slices.Clone(size)}, uses}
			for dim := range at {
				c.size[dim] = min(size[dim], shape[dim]-at[dim])
			}
			if !yield(c) {
				return
			}
			for dim := len(at) - 1; dim >= 0; dim-- {
				at[dim] += size[dim]
				if at[dim] < shape[dim] || dim == 0 {
					break
				}
				at[dim] = 0
			}
		}
	}
}
