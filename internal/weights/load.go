package weights

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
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
	bySource := map[string][]use{}
	for i, t := range targets {
		for _, p := range slices.Concat(t.Fills...) {
			bySource[p.source.Name] = append(bySource[p.source.Name], use{p, i})
		}
	}
	if len(bySource) == 0 {
		return nil
	}
	sources := slices.SortedFunc(maps.Values(bySource), func(a, b []use) int {
		return cmp.Or(cmp.Compare(a[0].source.File, b[0].source.File), cmp.Compare(a[0].source.Offset, b[0].source.Offset))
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
				if at[dim] += size[dim]; at[dim] < shape[dim] || dim == 0 {
					break
				}
				at[dim] = 0
			}
		}
	}
}

// A reader loads one chunk after another.
type reader struct {
	*Checkpoint
	stage    *stage
	progress *Progress
	spans    []span
}

type span struct{ start, stop int64 }

func (r *reader) load(c chunk) error {
	first := c.uses[0]
	strides := denseStrides(first.shape, nil, first.sourceWidth)
	wanted := make([][]box, len(c.uses))
	for i, u := range c.uses {
		wanted[i] = u.clip(c.box)
	}
	spans := r.union(slices.Concat(wanted...), strides, first.sourceWidth)
	if len(spans) == 0 {
		return nil
	}
	in, err := r.stage.next(reading)
	if err != nil {
		return err
	}
	offset := first.source.Offset + dot(c.from, strides)
	for _, s := range spans {
		n, err := r.files[first.source.File].ReadAt(in.Bytes()[s.start:s.stop], offset+s.start)
		if r.progress.Read.Add(int64(n)); errors.Is(err, io.EOF) {
			return fmt.Errorf("%s was cut short while tensor %q was being read", first.source.File, first.source.Name)
		} else if err != nil {
			return fmt.Errorf("tensor %q: %w", first.source.Name, err)
		}
	}
	for i, u := range c.uses {
		if len(wanted[i]) > 0 {
			if err := r.deliver(u, wanted[i], in, strides); err != nil {
				return err
			}
		}
	}
	return nil
}

// union returns the bytes of a chunk that lie in any of the boxes, in order.
func (r *reader) union(boxes []box, strides []int64, width int64) []span {
	// Joining neighbours first spares listing each row of a column cut.
	var joined []box
	for _, b := range boxes {
		if n := len(joined); n == 0 || !joined[n-1].absorb(b) {
			joined = append(joined, box{from: slices.Clone(b.from), size: slices.Clone(b.size)})
		}
	}
	dims := make([]int, len(strides))
	for i := range dims {
		dims[i] = i
	}
	r.spans = r.spans[:0]
	for _, b := range joined {
		outer, run := contiguous(dims, b.size, strides, strides, width, width)
		_ = eachRow(outer, b.size, strides, strides, dot(b.from, strides), 0, func(at, _ int64) error {
			r.spans = append(r.spans, span{at, at + run*width})
			return nil
		})
	}
	slices.SortFunc(r.spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	merged := r.spans[:0]
	for _, s := range r.spans {
		if n := len(merged); n > 0 && s.start <= merged[n-1].stop {
			merged[n-1].stop = max(merged[n-1].stop, s.stop)
		} else {
			merged = append(merged, s)
		}
	}
	return merged
}

// absorb grows b to take in another box of the source, if their union is a box.
func (b box) absorb(other box) bool {
	along := -1
	for dim := range b.from {
		if b.from[dim] != other.from[dim] || b.size[dim] != other.size[dim] {
			if along >= 0 || other.from[dim] < b.from[dim] || other.from[dim] > b.from[dim]+b.size[dim] {
				return false
			}
			along = dim
		}
	}
	if along >= 0 {
		b.size[along] = max(b.size[along], other.from[along]+other.size[along]-b.from[along])
	}
	return true
}

// deliver sends one part's boxes from the chunk in a buffer to their shard.
// They are the product of ascending ranges, so in the shard they make one box.
func (r *reader) deliver(u use, boxes []box, in *buffer, inStrides []int64) error {
	to, size := slices.Clone(boxes[0].to), make([]int64, len(inStrides))
	var elements int64
	for _, b := range boxes {
		elements += volume(b.size)
		for dim := range to {
			to[dim], size[dim] = min(to[dim], b.to[dim]), max(size[dim], b.to[dim]+b.size[dim])
		}
	}
	for dim := range to {
		size[dim] -= to[dim]
	}
	if elements != volume(size) {
		return fmt.Errorf("internal error: the pieces of tensor %q do not tile their shard", u.source.Name)
	}
	out, start, strides := in, dot(boxes[0].from, inStrides), inStrides
	_, direct := contiguous(u.order, size, inStrides, u.strides, u.width, u.width)
	dense := denseStrides(size, u.order, u.width)
	outer, run := contiguous(u.order, size, dense, u.strides, u.width, u.width)
	// Gathering pays only if it makes for longer copies.
	if !u.verbatim || len(boxes) > 1 || direct < run {
		var err error
		if out, err = r.stage.next(gathering); err != nil {
			return err
		}
		start, strides = 0, dense
		for _, b := range boxes {
			u.gather(out.Bytes()[dot(b.to, dense)-dot(to, dense):], in.Bytes()[dot(b.from, inStrides):], b.size, dense, inStrides)
		}
	}
	err := eachRow(outer, size, strides, u.strides, start, u.slot+u.base+dot(to, u.strides), func(from, at int64) error {
		return r.stage.write(u.target, at, out, out.Bytes()[from:from+run*u.width])
	})
	r.progress.Written.Add(elements * u.width)
	return err
}

// gather converts a box of in to a box of out, which is dense in the shard's order.
func (p *part) gather(out, in []byte, size, outStrides, inStrides []int64) {
	outer, run := contiguous(p.order, size, outStrides, inStrides, p.width, p.sourceWidth)
	step := p.sourceWidth
	if n := len(outer); run == 1 && n > 0 && outStrides[outer[n-1]] == p.width {
		outer, run, step = outer[:n-1], size[outer[n-1]], inStrides[outer[n-1]]
	}
	_ = eachRow(outer, size, outStrides, inStrides, 0, 0, func(to, from int64) error {
		p.convert(out[to:to+run*p.width], in[from:], int(step))
		return nil
	})
}
