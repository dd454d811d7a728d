package local

import (
	"math"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/digit"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file has the arithmetic of boxes. A box lists, for each dim, some ranges
// that ascend and do not touch, and holds the product of those.

type box = [][]distattr.Range

func countRanges(dims box) (n int) {
	for _, ranges := range dims {
		n += len(ranges)
	}
	return n
}

func elements(dims box) int64 { return digit.Product(distattr.Shard{Dims: dims}.Shape()) }

// countBetween returns how many of the indexes from start up to stop are held.
func (b *builder) countBetween(held []distattr.Range, start, stop int64) (n int64) {
	b.work.Spend(budget.Shardings, 10+3*len(held))
	for _, r := range held {
		n += max(0, min(r.Stop, stop)-max(r.Start, start))
	}
	return n
}

// intersect returns the indexes that are in both lists.
func (b *builder) intersect(x, y []distattr.Range) (both []distattr.Range) {
	b.work.Spend(budget.Shardings, 20+10*(len(x)+len(y)))
	for len(x) > 0 && len(y) > 0 {
		if start, stop := max(x[0].Start, y[0].Start), min(x[0].Stop, y[0].Stop); start < stop {
			both = append(both, distattr.Range{Start: start, Stop: stop})
		}
		if x[0].Stop < y[0].Stop {
			x = x[1:]
		} else {
			y = y[1:]
		}
	}
	return both
}

func (b *builder) without(list []distattr.Range, gone distattr.Range) []distattr.Range {
	return b.intersect(list, []distattr.Range{{Stop: gone.Start}, {Start: gone.Stop, Stop: math.MaxInt64}})
}

// positions returns where some of the held indexes are among them all.
func positions(held, some []distattr.Range) (local []distattr.Range) {
	var before int64
	for _, r := range some {
		for held[0].Stop < r.Stop {
			before += held[0].Len()
			held = held[1:]
		}
		start := before + r.Start - held[0].Start
		if n := len(local) - 1; n >= 0 && local[n].Stop == start {
			local[n].Stop += r.Len()
		} else {
			local = append(local, distattr.Range{Start: start, Stop: start + r.Len()})
		}
	}
	return local
}

// piece returns where a box of the whole tensor is in a shard that has all of it, or nil if the box is empty.
func (b *builder) piece(peer int, shard distattr.Shard, dims box) *distattrv1.Piece {
	if elements(dims) == 0 {
		return nil
	}
	local := make(box, len(dims))
	for d := range dims {
		local[d] = positions(shard.Dims[d], dims[d])
	}
	return &distattrv1.Piece{Peer: int32(peer), Dims: b.rangesMessage(local)}
}

func (b *builder) rangesMessage(dims box) []*distattrv1.DimRanges {
	b.work.Hold(budget.Answer, 80+80*len(dims)+128*countRanges(dims))
	return convert.Each(dims, func(ranges []distattr.Range) *distattrv1.DimRanges {
		return &distattrv1.DimRanges{Ranges: convert.Each(ranges, rangeMessage)}
	})
}

func rangeMessage(r distattr.Range) *distattrv1.Range {
	return &distattrv1.Range{Start: r.Start, Stop: r.Stop}
}
