package weights

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/cast"
	"github.com/distattr/distattrd/internal/safetensors"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Fill is the parts of a checkpoint that make up one shard.
type Fill []*part

// A part is what one shard takes from one tensor of the checkpoint. All its
// lists are by dim of that tensor, which has at least one. Types narrower than
// a byte are counted in bytes.
type part struct {
	source safetensors.Tensor
	shape  []int64
	boxes  []box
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

// A box starts at from in the source, and at to in the shard.
type box struct{ from, to, size []int64 }

// Equal reports whether two fills give a shard the same elements of the same tensors.
func (f Fill) Equal(other Fill) bool {
	return slices.EqualFunc(f, other, func(a, b *part) bool {
		return a.source.Name == b.source.Name && a.base == b.base && slices.Equal(a.strides, b.strides) &&
			slices.EqualFunc(a.boxes, b.boxes, func(a, b box) bool {
				return slices.Equal(a.from, b.from) && slices.Equal(a.to, b.to) && slices.Equal(a.size, b.size)
			})
	})
}

// Bytes returns how much of the shard f writes.
func (f Fill) Bytes() (n int64) {
	for _, p := range f {
		for _, b := range p.boxes {
			n += volume(b.size) * p.width
		}
	}
	return n
}

func volume(size []int64) int64 {
	n := int64(1)
	for _, s := range size {
		n *= s
	}
	return n
}

// denseStrides returns the strides of a dense array whose dims lie in the given order, or row-major for nil.
func denseStrides(shape []int64, order []int, width int64) []int64 {
	strides := make([]int64, len(shape))
	for i := len(shape) - 1; i >= 0; i-- {
		dim := i
		if order != nil {
			dim = order[i]
		}
		strides[dim], width = width, width*shape[dim]
	}
	return strides
}

func dot(a, b []int64) (sum int64) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}

func newPart(source safetensors.Tensor, t *distattrv1.TensorView, list *plan.TensorTransfers) (_ *part, err error) {
	dtype, rank := program.DType(t.Dtype), max(len(source.Shape), 1)
	var stored []int
	for _, dim := range t.Stored.GetOriginalDims() {
		stored = append(stored, int(dim))
	}
	p := &part{source: source, shape: slices.Repeat([]int64{1}, rank), slot: t.Offset, strides: make([]int64, rank)}
	copy(p.shape, source.Shape)
	// Offsets are in bits until the end.
	strides := denseStrides(t.LocalShape, stored, int64(dtype.Bits()))
	p.strides[0] = int64(dtype.Bits())
	for dim, along := range list.SourceDims {
		if along >= 0 {
			p.strides[along] = strides[dim]
		} else {
			p.base += list.Transfers[0].ToOffset[dim] * strides[dim]
		}
	}
	for _, tr := range list.Transfers {
		b := box{make([]int64, rank), make([]int64, rank), slices.Repeat([]int64{1}, rank)}
		copy(b.from, tr.FromOffset)
		for dim, along := range list.SourceDims {
			if along >= 0 {
				b.to[along], b.size[along] = tr.ToOffset[dim], tr.Shape[dim]
			}
		}
		p.boxes = append(p.boxes, b)
	}
	sourceType := source.DType
	if dtype == sourceType && dtype.Bits()%8 != 0 {
		if !p.countInBytes(int64(dtype.Bits())) {
			return nil, fmt.Errorf("a shard of %s%v must be cut between whole bytes, and keep its last dim last", dtype, t.Shape)
		}
		dtype, sourceType = program.Uint8, program.Uint8
	}
	if p.convert, err = cast.New(dtype, sourceType); err != nil {
		return nil, err
	}
	p.base, p.width, p.sourceWidth = p.base/8, int64(dtype.Bits()/8), int64(sourceType.Bits()/8)
	for dim := range rank {
		p.strides[dim], p.order = p.strides[dim]/8, append(p.order, dim)
	}
	slices.SortStableFunc(p.order, func(a, b int) int { return cmp.Compare(p.strides[b], p.strides[a]) })
	p.verbatim = dtype == sourceType && slices.IsSorted(p.order)
	return p, nil
}

// countInBytes turns the last dim from elements into bytes, if every edge lies between two.
func (p *part) countInBytes(bits int64) bool {
	last := len(p.shape) - 1
	ok := p.strides[last] == bits && p.base%8 == 0 && !slices.ContainsFunc(p.strides[:last], func(s int64) bool { return s%8 != 0 })
	scale := func(n *int64) { ok, *n = ok && *n*bits%8 == 0, *n*bits/8 }
	scale(&p.shape[last])
	for _, b := range p.boxes {
		scale(&b.from[last])
		scale(&b.to[last])
		scale(&b.size[last])
	}
	p.strides[last] = 8
	return ok
}

// clip returns what p's boxes have inside a chunk, counting from the chunk's start.
func (p *part) clip(chunk box) []box {
	var boxes []box
next:
	for _, b := range p.boxes {
		for dim, start := range chunk.from {
			if b.from[dim] >= start+chunk.size[dim] || b.from[dim]+b.size[dim] <= start {
				continue next
			}
		}
		n := len(b.from)
		numbers := make([]int64, 3*n)
		c := box{numbers[:n], numbers[n : 2*n], numbers[2*n:]}
		for dim, start := range chunk.from {
			low, high := max(b.from[dim], start), min(b.from[dim]+b.size[dim], start+chunk.size[dim])
			c.from[dim], c.to[dim], c.size[dim] = low-start, b.to[dim]+low-b.from[dim], high-low
		}
		boxes = append(boxes, c)
	}
	return boxes
}

// eachRow visits the offsets, in two arrays, of every index of a box along the given dims.
func eachRow(dims []int, size, stridesA, stridesB []int64, a, b int64, visit func(a, b int64) error) error {
	if len(dims) == 0 {
		return visit(a, b)
	}
	for i, dim := int64(0), dims[0]; i < size[dim]; i++ {
		if err := eachRow(dims[1:], size, stridesA, stridesB, a+i*stridesA[dim], b+i*stridesB[dim], visit); err != nil {
			return err
		}
	}
	return nil
}

// contiguous takes off the innermost of dims for as long as a box is one run
// along them in both arrays. It returns the others, and the run's elements.
func contiguous(dims []int, size, stridesA, stridesB []int64, widthA, widthB int64) (outer []int, run int64) {
	for run = 1; len(dims) > 0; dims = dims[:len(dims)-1] {
		dim := dims[len(dims)-1]
		if size[dim] > 1 && (stridesA[dim] != run*widthA || stridesB[dim] != run*widthB) {
			break
		}
		run *= size[dim]
	}
	return dims, run
}
