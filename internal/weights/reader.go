package weights

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/gpu"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/safetensors"
)

// A reader loads one chunk after another.
type reader struct {
	*Checkpoint
	stage    *stage
	progress *Progress
	spans    []span
	decoder  *quant.Decoder
}

type span struct{ start, stop int64 }

func (r *reader) load(c chunk) error {
	first := c.uses[0]
	strides := denseStrides(first.shape, nil, first.sourceWidth)
	wanted := make([][]box, len(c.uses))
	var hulls []box
	for i, u := range c.uses {
		wanted[i] = u.clip(c.box)
		for _, b := range wanted[i] {
			hulls = append(hulls, u.hull(b))
		}
	}
	spans := r.union(hulls, strides, first.sourceWidth)
	if len(spans) == 0 {
		return nil
	}
	in, err := r.stage.next(reading)
	if err != nil {
		return err
	}
	offset := dot(c.from, strides)
	for _, s := range spans {
		if err := r.fetch(first.part, in.Bytes()[s.start:s.stop], offset+s.start); err != nil {
			return err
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

// fetch fills data from an offset of a part's source.
func (r *reader) fetch(p *part, data []byte, offset int64) error {
	if p.values == nil {
		return r.readCounting(p.source, data, offset)
	}
	if r.decoder == nil || r.decoder.Values != p.values {
		r.decoder = p.values.NewDecoder(r.readCounting)
	}
	return r.decoder.Read(data, offset)
}

func (r *reader) readCounting(t safetensors.Tensor, data []byte, offset int64) error {
	r.progress.Read.Add(int64(len(data)))
	return r.read(t, data, offset)
}

// union returns the bytes of a chunk that lie in any of the boxes, in order. It changes the boxes.
func (r *reader) union(boxes []box, strides []int64, width int64) []span {
	// Joining neighbours first spares listing each row of a column cut.
	var joined []box
	for _, b := range boxes {
		if n := len(joined); n == 0 || !joined[n-1].absorb(b) {
			joined = append(joined, b)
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

// deliver sends one part's boxes from the chunk in a buffer to their shard.
// They are the product of ascending ranges, so in the shard they make one box.
func (r *reader) deliver(u use, boxes []box, in *buffer, chunkStrides []int64) error {
	to, size, elements := boundsInShard(boxes)
	if elements != digit.Product(size) {
		return fmt.Errorf("internal error: the pieces of tensor %q do not tile their shard", u.source.Name)
	}
	inStrides := slices.Clone(chunkStrides)
	for dim, step := range u.steps {
		inStrides[dim] *= step
	}
	out, start, strides := in, dot(boxes[0].from, chunkStrides), inStrides
	_, direct := contiguous(u.order, size, inStrides, u.strides, u.width, u.width)
	dense := denseStrides(size, u.order, u.width)
	outer, run := contiguous(u.order, size, dense, u.strides, u.width, u.width)
	// Gathering pays only if it makes for longer copies.
	if !u.verbatim || len(boxes) > 1 || direct < run {
		var err error
		out, err = r.stage.next(gathering)
		if err != nil {
			return err
		}
		start, strides = 0, dense
		for _, b := range boxes {
			dst, src := out.Bytes()[dot(b.to, dense)-dot(to, dense):], in.Bytes()[dot(b.from, chunkStrides):]
			u.gather(dst, src, b.size, dense, inStrides)
		}
	}
	// Runs that are evenly spaced at both ends go in one copy.
	rows := gpu.Rows{Width: run * u.width, Height: 1}
	if n := len(outer); n > 0 {
		rows.SrcPitch, rows.DstPitch = strides[outer[n-1]], u.strides[outer[n-1]]
		outer, rows.Height = contiguous(outer, size, strides, u.strides, rows.SrcPitch, rows.DstPitch)
	}
	first := u.slot + u.base + dot(to, u.strides)
	err := eachRow(outer, size, strides, u.strides, start, first, func(from, at int64) error {
		return r.stage.write(u.target, at, out, from, rows)
	})
	r.progress.Written.Add(elements * u.width)
	return err
}

// boundsInShard returns the least box of the shard that holds all the boxes, and how many elements they have.
func boundsInShard(boxes []box) (to, size []int64, elements int64) {
	to, size = slices.Clone(boxes[0].to), make([]int64, len(boxes[0].to))
	for _, b := range boxes {
		elements += digit.Product(b.size)
		for dim := range to {
			to[dim], size[dim] = min(to[dim], b.to[dim]), max(size[dim], b.to[dim]+b.size[dim])
		}
	}
	for dim := range to {
		size[dim] -= to[dim]
	}
	return to, size, elements
}
