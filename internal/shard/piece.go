// Package shard moves the boxes of a transfer list from one rank's memory to another's.
//
// A transfer is cut into pieces of bounded size. The sender packs a piece in the order of its own
// memory, so it needs to know nothing but offsets; the receiver reorders and casts.
package shard

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/cast"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// MaxPiece bounds the bytes of a piece, before a cast and after.
const MaxPiece = 4 << 20

// A Block is runs of bytes in one rank's memory. The run with indexes i starts
// at Offset plus the sum of i[k]*Strides[k]. Packed, the last index varies fastest.
type Block struct {
	Offset, Run     int64
	Counts, Strides []int64
}

// Size returns the bytes of b when packed.
func (b Block) Size() int64 {
	size := b.Run
	for _, count := range b.Counts {
		size *= count
	}
	return size
}

// Check fails unless b is no larger than a piece, and ends within the given number of bytes. It is
// safe for any values.
func (b Block) Check(within int64) error {
	outside := errors.New("a block is too large, or lies outside its rank's memory")
	if b.Offset < 0 || b.Offset > within || b.Run < 1 ||
		b.Run > min(MaxPiece, within-b.Offset) || len(b.Counts) != len(b.Strides) {
		return outside
	}
	// Counting down what is left, and dividing before multiplying, cannot overflow.
	size, room := b.Run, within-b.Offset-b.Run
	for i, count := range b.Counts {
		stride := b.Strides[i]
		if count < 1 || count > MaxPiece/size || stride < b.Run || stride > within || count-1 > room/stride {
			return outside
		}
		size *= count
		room -= (count - 1) * stride
	}
	return nil
}

// planes visits b in packed order as sets of rows that are pitch bytes apart.
func (b Block) planes(visit func(offset, rows, pitch int64) error) error {
	switch len(b.Counts) {
	case 0:
		return visit(b.Offset, 1, b.Run)
	case 1:
		return visit(b.Offset, b.Counts[0], b.Strides[0])
	}
	for i := range b.Counts[0] {
		inner := Block{b.Offset + i*b.Strides[0], b.Run, b.Counts[1:], b.Strides[1:]}
		if err := inner.planes(visit); err != nil {
			return err
		}
	}
	return nil
}

// An axis is one dim of a box, with its strides in bytes at both ends.
type axis struct{ count, from, to int64 }

// A Piece is a box of elements on its way from one shard to another.
type Piece struct {
	from, to int64
	// axes are in the sender's order, outermost first.
	axes []axis
	*elements
}

// elements says what happens to the elements of a transfer.
type elements struct {
	fromWidth, toWidth int64
	// convert is nil if they are neither cast nor reordered.
	convert cast.Func
}

func fromStride(a axis) int64 { return a.from }
func toStride(a axis) int64   { return a.to }

// From returns the bytes that the piece occupies in the sender's memory.
func (p Piece) From() Block { return block(p.from, p.fromWidth, p.axes, fromStride) }

// To returns the bytes that the piece occupies in the receiver's memory.
func (p Piece) To() Block { return block(p.to, p.toWidth, sorted(p.axes, toStride), toStride) }

func sorted(axes []axis, stride func(axis) int64) []axis {
	axes = slices.Clone(axes)
	slices.SortStableFunc(axes, func(a, b axis) int { return cmp.Compare(stride(b), stride(a)) })
	return axes
}

// block joins the innermost axes into a run for as long as they are contiguous.
func block(offset, width int64, axes []axis, stride func(axis) int64) Block {
	b := Block{Offset: offset, Run: width}
	for _, a := range slices.Backward(axes) {
		switch {
		case a.count == 1:
		case len(b.Counts) == 0 && stride(a) == b.Run:
			b.Run *= a.count
		default:
			b.Counts = slices.Insert(b.Counts, 0, a.count)
			b.Strides = slices.Insert(b.Strides, 0, stride(a))
		}
	}
	return b
}

// Whole returns the pieces that copy size bytes as they are.
func Whole(from, to, size, limit int64) []Piece {
	if size == 0 {
		return nil
	}
	return Piece{from, to, []axis{{size, 1, 1}}, &elements{fromWidth: 1, toWidth: 1}}.split(nil, limit)
}

// Cut returns one transfer of a list as pieces of at most limit bytes. from and
// to are the sender's and the receiver's shards.
func Cut(list *plan.TensorTransfers, t *plan.Transfer, from, to *pb.TensorView, limit int64) ([]Piece, error) {
	if t.Reduce != "" {
		return nil, fmt.Errorf("tensor %q is partial, and an agent cannot add up its terms", list.Source)
	}
	if slices.Contains(t.Shape, 0) {
		return nil, nil
	}
	fromType, toType := program.DType(from.Dtype), program.DType(to.Dtype)
	// Until the widths are settled, offsets and strides count elements.
	fromStrides, toStrides := strides(from), strides(to)
	p := Piece{from: dot(t.FromOffset, fromStrides), to: dot(t.ToOffset, toStrides)}
	for dim, along := range list.SourceDims {
		if along >= 0 && t.Shape[dim] > 1 {
			p.axes = append(p.axes, axis{t.Shape[dim], fromStrides[along], toStrides[dim]})
		}
	}
	p.axes = merge(sorted(p.axes, fromStride))
	if fromType == toType && toType.Bits()%8 != 0 {
		whole := slices.Equal(t.FromShape, from.LocalShape) && slices.Equal(t.Shape, to.LocalShape)
		if whole && (len(p.axes) == 0 || len(p.axes) == 1 && p.axes[0].from == p.axes[0].to) {
			return Whole(from.Offset, to.Offset, to.Bytes, limit), nil
		}
		if !p.countInBytes(int64(toType.Bits())) {
			return nil, fmt.Errorf("tensor %q: shards of %s must be cut between whole bytes, "+
				"and keep their last dim last", list.Tensor, toType)
		}
		fromType, toType = program.Uint8, program.Uint8
	}
	p.elements = &elements{fromWidth: int64(fromType.Bits() / 8), toWidth: int64(toType.Bits() / 8)}
	if fromType != toType || p.reorders() {
		convert, err := cast.New(toType, fromType)
		if err != nil {
			return nil, fmt.Errorf("tensor %q: %w", list.Tensor, err)
		}
		p.convert = convert
	}
	p.from = from.Offset + p.from*p.fromWidth
	p.to = to.Offset + p.to*p.toWidth
	for i := range p.axes {
		p.axes[i].from *= p.fromWidth
		p.axes[i].to *= p.toWidth
	}
	return p.split(nil, limit), nil
}

// strides returns, for each original dim of a shard, how many elements apart consecutive indexes are.
func strides(t *pb.TensorView) []int64 {
	order := t.Stored.GetOriginalDims()
	strides, step := make([]int64, len(t.LocalShape)), int64(1)
	for i := len(strides) - 1; i >= 0; i-- {
		dim := i
		if len(order) > 0 {
			dim = int(order[i])
		}
		strides[dim] = step
		step *= t.LocalShape[dim]
	}
	return strides
}

func dot(a, b []int64) (sum int64) {
	for i := range a {
		sum += a[i] * b[i]
	}
	return sum
}

// merge joins neighbours that are one axis at both ends.
func merge(axes []axis) []axis {
	var merged []axis
	for _, a := range axes {
		if n := len(merged); n > 0 && merged[n-1].from == a.count*a.from && merged[n-1].to == a.count*a.to {
			merged[n-1] = axis{merged[n-1].count * a.count, a.from, a.to}
		} else {
			merged = append(merged, a)
		}
	}
	return merged
}

func (p Piece) reorders() bool { return !slices.Equal(p.axes, sorted(p.axes, toStride)) }

// countInBytes converts offsets and sizes from sub-byte elements to bytes, if every boundary falls
// on a whole byte.
func (p *Piece) countInBytes(bits int64) bool {
	last := len(p.axes) - 1
	if last < 0 || p.axes[last].from != 1 || p.axes[last].to != 1 {
		return false
	}
	numbers := []*int64{&p.from, &p.to, &p.axes[last].count}
	for i := range last {
		numbers = append(numbers, &p.axes[i].from, &p.axes[i].to)
	}
	for _, n := range numbers {
		if *n*bits%8 != 0 {
			return false
		}
		*n = *n * bits / 8
	}
	return true
}

// split appends p in halves that are small enough. Halving the outermost axis
// keeps runs long; a transpose has long runs at both ends only if it is square.
func (p Piece) split(pieces []Piece, limit int64) []Piece {
	size := max(p.fromWidth, p.toWidth)
	for _, a := range p.axes {
		size *= a.count
	}
	along := slices.IndexFunc(p.axes, func(a axis) bool { return a.count > 1 })
	if size <= limit || along < 0 {
		return append(pieces, p)
	}
	if p.reorders() {
		along = slices.Index(p.axes, slices.MaxFunc(p.axes, func(a, b axis) int {
			return cmp.Compare(a.count, b.count)
		}))
	}
	a := p.axes[along]
	first, second := p, p
	first.axes, second.axes = slices.Clone(p.axes), slices.Clone(p.axes)
	first.axes[along].count = a.count / 2
	second.axes[along].count = a.count - a.count/2
	second.from += a.count / 2 * a.from
	second.to += a.count / 2 * a.to
	return second.split(first.split(pieces, limit), limit)
}

// rearrange turns the piece as the sender packs it into the piece as the receiver does.
func (p Piece) rearrange(dst, src []byte) {
	axes, step := slices.Clone(p.axes), p.fromWidth
	for i := len(axes) - 1; i >= 0; i-- {
		axes[i].from = step
		step *= axes[i].count
	}
	axes = slices.DeleteFunc(sorted(axes, toStride), func(a axis) bool { return a.count == 1 })
	if len(axes) == 0 {
		axes = []axis{{count: 1, from: p.fromWidth}}
	}
	var walk func(axes []axis, at int64)
	walk = func(axes []axis, at int64) {
		if len(axes) == 1 {
			size := axes[0].count * p.toWidth
			p.convert(dst[:size], src[at:], int(axes[0].from))
			dst = dst[size:]
			return
		}
		for i := range axes[0].count {
			walk(axes[1:], at+i*axes[0].from)
		}
	}
	walk(axes, 0)
}
