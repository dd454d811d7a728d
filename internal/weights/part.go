package weights

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/cast"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Fill is the parts of a checkpoint that make up one shard. What they leave is padding.
type Fill []*part

// A part is boxes of one tensor of the checkpoint that make one box in a shard.
// All its lists are by dim of that tensor, which has at least one. Types
// narrower than a byte are counted in bytes.
type part struct {
	source safetensors.Tensor
	// values is set if the source is no stored tensor, but a quantised weight once it is scaled.
	values *quant.Values
	shape  []int64
	boxes  []box
	// steps says how far apart a box's indexes are in the source.
	steps []int64
	// slot is the shard's offset in its region. base, from there, and strides locate its elements, in bytes.
	slot, base int64
	strides    []int64
	// order lists the dims as the shard stores them, outermost first.
	order              []int
	width, sourceWidth int64
	convert            cast.Func
	// verbatim says that elements are neither cast nor reordered.
	verbatim bool
}

// Equal reports whether two fills give a shard the same elements of the same tensors.
func (f Fill) Equal(other Fill) bool { return slices.EqualFunc(f, other, (*part).equal) }

func (p *part) equal(other *part) bool {
	if p.source.Name != other.source.Name || p.source.DType != other.source.DType || p.base != other.base {
		return false
	}
	sameBoxes := slices.EqualFunc(p.boxes, other.boxes, func(a, b box) bool {
		return slices.Equal(a.from, b.from) && slices.Equal(a.to, b.to) && slices.Equal(a.size, b.size)
	})
	return sameBoxes && slices.Equal(p.strides, other.strides) && slices.Equal(p.steps, other.steps)
}

// Bytes returns how much of the shard f writes.
func (f Fill) Bytes() (n int64) {
	for _, p := range f {
		for _, b := range p.boxes {
			n += digit.Product(b.size) * p.width
		}
	}
	return n
}

// newParts turns a rank's transfers from one tensor into parts. There is one,
// unless rows are interleaved. skipping is as for bandsOf.
func newParts(
	source safetensors.Tensor, t *distattrv1.TensorView, list *plan.TensorTransfers, skipping bool,
) ([]*part, error) {
	runs, err := runsOf(list)
	if err != nil {
		return nil, err
	}
	shape := source.Shape
	if len(shape) == 0 {
		shape, runs = []int64{1}, [][]run{{{size: 1}}}
	}
	bands := make([][]band, len(runs))
	for dim := range runs {
		bands[dim] = bandsOf(runs[dim], skipping)
	}
	base, strides := locate(t, list, len(shape))
	var parts []*part
	eachChoice(bands, func(chosen []band) {
		p := &part{
			source:  source,
			shape:   slices.Clone(shape),
			slot:    t.Offset,
			base:    base,
			strides: slices.Clone(strides),
		}
		p.take(chosen)
		parts = append(parts, p)
	})
	for _, p := range parts {
		if err := p.countInBytes(t); err != nil {
			return nil, err
		}
	}
	return parts, nil
}

// locate returns the offset and strides of a source's elements in a shard, in bits. The stride is 0
// for a dim of the source that runs along none of the shard's.
func locate(t *distattrv1.TensorView, list *plan.TensorTransfers, rank int) (base int64, strides []int64) {
	var stored []int
	for _, dim := range t.Stored.GetOriginalDims() {
		stored = append(stored, int(dim))
	}
	inShard := denseStrides(t.LocalShape, stored, int64(program.DType(t.Dtype).Bits()))
	strides = make([]int64, rank)
	for dim, along := range list.SourceDims {
		if along >= 0 {
			strides[along] = inShard[dim]
		} else {
			base += list.Transfers[0].ToOffset[dim] * inShard[dim]
		}
	}
	return base, strides
}

// take gives p the boxes of one band in each dim.
func (p *part) take(bands []band) {
	runs := make([][]run, len(bands))
	for dim, b := range bands {
		p.base += b.start * p.strides[dim]
		p.strides[dim] *= b.toStep
		p.steps = append(p.steps, b.fromStep)
		runs[dim] = b.runs
	}
	eachChoice(runs, func(chosen []run) {
		b := newBox(len(chosen))
		for dim, r := range chosen {
			b.from[dim], b.to[dim], b.size[dim] = r.from, r.to, r.size
		}
		p.boxes = append(p.boxes, b)
	})
}

// countInBytes finishes a part whose offsets are in bits.
func (p *part) countInBytes(t *distattrv1.TensorView) (err error) {
	dtype, sourceType := program.DType(t.Dtype), p.source.DType
	if dtype == sourceType && dtype.Bits()%8 != 0 {
		if !p.packLastDim(int64(dtype.Bits())) {
			return fmt.Errorf("a shard of %s%v must be cut between whole bytes, and keep its last dim last",
				dtype, t.Shape)
		}
		dtype, sourceType = program.Uint8, program.Uint8
	}
	p.convert, err = cast.New(dtype, sourceType)
	if err != nil {
		return err
	}
	p.base, p.width, p.sourceWidth = p.base/8, int64(dtype.Bits()/8), int64(sourceType.Bits()/8)
	for dim := range p.strides {
		p.strides[dim] /= 8
		p.order = append(p.order, dim)
	}
	slices.SortStableFunc(p.order, func(a, b int) int { return cmp.Compare(p.strides[b], p.strides[a]) })
	p.verbatim = dtype == sourceType && slices.IsSorted(p.order)
	return nil
}

// packLastDim converts the last dim from sub-byte elements to bytes, if every boundary falls on a whole byte.
func (p *part) packLastDim(bits int64) bool {
	last := len(p.shape) - 1
	insideByte := func(n int64) bool { return n%8 != 0 }
	if p.strides[last] != bits || p.steps[last] != 1 || insideByte(p.base) ||
		slices.ContainsFunc(p.strides[:last], insideByte) {
		return false
	}
	counts := []*int64{&p.shape[last]}
	for _, b := range p.boxes {
		counts = append(counts, &b.from[last], &b.to[last], &b.size[last])
	}
	for _, n := range counts {
		if insideByte(*n * bits) {
			return false
		}
		*n = *n * bits / 8
	}
	p.strides[last] = 8
	return true
}

// clip returns what p's boxes have inside a chunk, counting from the chunk's start.
func (p *part) clip(chunk box) []box {
	// within returns which of a box's indexes along a dim lie in the chunk.
	within := func(b box, dim int) (low, high int64) {
		before := func(index int64) int64 {
			return min((max(index-b.from[dim], 0)+p.steps[dim]-1)/p.steps[dim], b.size[dim])
		}
		return before(chunk.from[dim]), before(chunk.from[dim] + chunk.size[dim])
	}
	var boxes []box
next:
	for _, b := range p.boxes {
		for dim := range chunk.from {
			if low, high := within(b, dim); low == high {
				continue next
			}
		}
		c := newBox(len(b.from))
		for dim, start := range chunk.from {
			low, high := within(b, dim)
			c.from[dim], c.to[dim], c.size[dim] = b.from[dim]+low*p.steps[dim]-start, b.to[dim]+low, high-low
		}
		boxes = append(boxes, c)
	}
	return boxes
}

// hull returns the least box of the source that holds one of p's, whose indexes may be spaced.
func (p *part) hull(b box) box {
	size := make([]int64, len(b.size))
	for dim, n := range b.size {
		size[dim] = (n-1)*p.steps[dim] + 1
	}
	return box{from: slices.Clone(b.from), size: size}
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
