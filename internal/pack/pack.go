// Package pack gives buffers with known lifetimes offsets in one region, so
// that no two buffers alive together overlap and the region is small.
//
// Packing is pure: effort is counted in steps, never in time, so the same
// input gives the same offsets on every machine.
package pack

import (
	"context"
	"fmt"
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
)

// A Buffer needs Size bytes during the half-open interval [Start, End). One with no size or an
// empty lifetime conflicts with nothing and gets offset 0.
type Buffer struct {
	Start, End int
	Size       int64
}

// Options control the search that follows the fast packer.
type Options struct {
	// Capacity is a height worth searching for even when the packing is
	// already within 1% of the lower bound. 0 means none. Missing it is no
	// error: compare Result.Height.
	Capacity int64
	// Steps bounds the search. A step is about one pass of an inner loop.
	// 0 means DefaultSteps.
	Steps int64
}

// DefaultSteps is the search budget when Options.Steps is 0.
const DefaultSteps = 100_000_000

// A Result is a packing.
type Result struct {
	// Offsets is parallel to the input. Each is a sum of buffer sizes, so an
	// alignment that all sizes share holds for the offsets too.
	Offsets []int64
	// Height is the largest offset plus size of a buffer that is ever alive.
	Height int64
	// LowerBound is the most bytes alive at once. No packing is lower.
	LowerBound int64
}

// Pack places the buffers. It fails only on bad input or when ctx ends.
func Pack(ctx context.Context, buffers []Buffer, opts Options) (_ Result, err error) {
	if err := validate(buffers, opts); err != nil {
		return Result{}, err
	}
	work := budget.Open(ctx)
	defer work.Close(&err)
	work.Spend(budget.Packing, 1000*len(buffers))
	work.Check()
	p := newProblem(buffers)
	res := Result{Offsets: make([]int64, len(buffers)), LowerBound: p.bound}
	if len(p.items) == 0 {
		return res, nil
	}

	goal := p.bound + p.bound/100
	if opts.Capacity >= p.bound {
		goal = min(goal, opts.Capacity)
	}
	best := p.fast(work, goal)
	if best.height > goal {
		steps := opts.Steps
		if steps == 0 {
			steps = DefaultSteps
		}
		best = p.search(work, best, goal, opts.Capacity, steps)
	}
	for i, it := range p.items {
		res.Offsets[it.index] = best.offsets[i]
	}
	res.Height = best.height
	return res, nil
}

// maxTotal leaves room to add two heights without overflow.
const maxTotal = math.MaxInt64 / 4

func validate(buffers []Buffer, opts Options) error {
	if opts.Capacity < 0 || opts.Steps < 0 {
		return fmt.Errorf("pack: capacity %d and steps %d must not be negative", opts.Capacity, opts.Steps)
	}
	var total int64
	for i, b := range buffers {
		switch {
		case b.Size < 0:
			return fmt.Errorf("pack: buffer %d: size %d is negative", i, b.Size)
		case b.End < b.Start:
			return fmt.Errorf("pack: buffer %d: lifetime [%d,%d) ends before it starts", i, b.Start, b.End)
		case b.Size > maxTotal-total:
			return fmt.Errorf("pack: buffer %d: sizes overflow: they add up to more than %d bytes", i, int64(maxTotal))
		}
		total += b.Size
	}
	return nil
}

// A layout is one valid packing of a problem's items.
type layout struct {
	offsets []int64
	height  int64
}

// fast tries the greedy packers until one reaches goal. The skyline is exact on
// nested lifetimes, the shape of a training graph; first fit by size does better
// where a few large buffers dominate. Only the first must finish: the others are
// dropped on inputs that would make them much worse than linear.
func (p *problem) fast(work *budget.Meter, goal int64) layout {
	byLifetime := func(it item) float64 { return float64(it.end-it.start) + p.share(it) }
	byArea := func(it item) float64 { return float64(it.end-it.start) * float64(it.size) }
	best, _ := p.skyline(byLifetime, &allowance{left: math.MaxInt64, work: work})
	for _, packer := range []func(*allowance) (layout, bool){
		func(b *allowance) (layout, bool) { return newFitter(p).run(p.bySize(), b) },
		func(b *allowance) (layout, bool) { return p.skyline(byArea, b) },
	} {
		if best.height <= goal {
			break
		}
		l, ok := packer(&allowance{left: 1_000_000 + 500*int64(len(p.items)), work: work})
		if ok && l.height < best.height {
			best = l
		}
	}
	return best
}

// An allowance counts a packer's steps down. Running out of it only ends that
// packer, whereas running out of the request's budget ends the whole packing.
type allowance struct {
	left int64
	work *budget.Meter
}

// stepWeight is how many of a budget's steps one of a packer's takes.
const stepWeight = 4

// spend takes n steps and reports whether the allowance covered them.
func (b *allowance) spend(n int) bool {
	b.work.Spend(budget.Packing, stepWeight*n)
	b.left -= int64(n)
	return b.left >= 0
}

// maxExactItems is the size above which one descent of the exact search, which
// is quadratic, would eat a default budget.
const maxExactItems = 2500

// search improves on best until it reaches goal or the steps run out.
func (p *problem) search(work *budget.Meter, best layout, goal, capacity, steps int64) layout {
	if len(p.items) > maxExactItems {
		return p.promote(best, goal, &allowance{left: steps, work: work})
	}
	best = p.promote(best, goal, &allowance{left: min(steps/4, DefaultSteps), work: work})
	steps -= min(steps/4, DefaultSteps)

	try := func(height, allowed int64) bool {
		b := allowance{left: allowed, work: work}
		l, ok := p.exact(height, &b)
		steps -= allowed - max(b.left, 0)
		if ok {
			best = l
		}
		return ok
	}
	// Fitting the device matters more than the last percent.
	if p.bound <= capacity && capacity < best.height {
		try(capacity, steps)
	}
	// Aim at the goal, then bisect between what failed and what is known.
	floor, height := goal, goal
	for range 6 {
		if best.height <= floor || steps <= 0 {
			break
		}
		if !try(height, steps/2) {
			floor = height + 1
		}
		height = floor + (best.height-floor)/2
	}
	return best
}

// promote repeats first fit, each time moving the items that ended above goal
// to a random earlier place in the order.
func (p *problem) promote(best layout, goal int64, b *allowance) layout {
	order := p.bySize()
	rank := make([]float64, len(order))
	f, rng := newFitter(p), newRand()
	for best.height > goal && b.spend(20*len(order)) {
		l, ok := f.run(order, b)
		if !ok {
			break
		}
		if l.height < best.height {
			best = l
		}
		for pos, i := range order {
			rank[i] = float64(pos)
			if l.offsets[i]+p.items[i].size > goal {
				rank[i] = float64(rank[i]*rng.Float64()) - 0.5 // The conversion forbids a fused multiply-add.
			}
		}
		slices.SortFunc(order, func(i, j int32) int {
			switch {
			case rank[i] < rank[j]:
				return -1
			case rank[i] > rank[j]:
				return 1
			}
			return int(i - j)
		})
	}
	return best
}
