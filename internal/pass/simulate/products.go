package simulate

import (
	"math"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/rule"
)

// This file works out a rank's part of an op's matrix products.

// product returns the task of an op that multiplies, and moves so many bytes.
func (t *tracer) product(in *lowered.Instruction, source Source, bytes float64) task {
	r := t.Typed.Rules[in.Op]
	flops := r.FLOPs()
	if r.Attention != nil && r.Attention.Backward {
		flops *= cost.AttentionRecompute
	}
	return t.kernels(in, source, 1, flops, bytes)
}

// productGradient is product for the op's backward pass. That has a kernel for each gradient, or one for attention.
func (t *tracer) productGradient(in *lowered.Instruction, source Source, bytes float64) task {
	r := t.Typed.Rules[in.Op]
	flops := r.GradientFLOPs(in.Derivative.Inputs)
	if r.Attention != nil {
		return t.kernels(in, source, 1, flops*cost.AttentionRecompute, bytes)
	}
	count := 1.0
	if flops > 0 {
		count = max(math.Round(flops/r.FLOPs()), 1)
	}
	return t.kernels(in, source, count, flops, bytes)
}

// kernels returns a task of so many equal kernels. flops are those of all ranks together, and bytes one rank's.
func (t *tracer) kernels(in *lowered.Instruction, source Source, count, flops, bytes float64) task {
	k := cost.Kernel{FLOPs: flops * t.share(in) / count, Bits: t.bitsOf(in), Bytes: bytes / count}
	own := task{Source: source, kind: Product, launches: count}
	isUnstored := func(v int32) bool { return v >= 0 && t.Unstored[t.Values[v].Var] }
	spelledOut := slices.ContainsFunc(in.In, isUnstored) || slices.ContainsFunc(in.Out, isUnstored)
	if spelledOut {
		k.Bits = 16 // whatever the export on a CPU converted it to
	}
	if spelledOut || t.Typed.Rules[in.Op].Attention != nil {
		own.kind, k.AttentionSpeed = Attention, t.framework.AttentionSpeed
	}
	own.seconds = count * t.cluster.KernelSeconds(k)
	return own
}

// bitsOf returns the width in which an op multiplies. Under autocast, its output shows that and its input does not.
func (t *tracer) bitsOf(in *lowered.Instruction) int {
	bits := 64
	for _, operands := range [][]int32{in.In, in.Out} {
		if len(operands) > 0 && operands[0] >= 0 {
			bits = min(bits, t.PlaceOfValue(operands[0]).DType.Bits())
		}
	}
	return bits
}

// localShape returns that of a place's largest shard, or nil if it is not known.
func (t *tracer) localShape(place int32) []int64 {
	shape, known := t.shapes[place]
	if layout := t.Places[place].Layout; !known && layout != nil {
		_, shape = metered.Bounds(t.work, layout)
		t.shapes[place] = shape
	}
	return shape
}

// share returns how much of an op's products the busiest rank does. Ranks that hold the same operands each do it all.
func (t *tracer) share(in *lowered.Instruction) float64 {
	r, share := t.Typed.Rules[in.Op], 1.0
	// A rank has fewer groups because it has fewer rows, and those count already.
	counted := make([]bool, len(r.Factors))
	if experts := r.Pinned(rule.Experts); experts >= 0 && r.Pinned(rule.Rows) >= 0 {
		counted[experts] = true
	}
	isCounted := func(factor int) bool { return counted[factor] }
	for n := range len(r.In) + len(r.Out) {
		k := (len(r.In) + n) % (len(r.In) + len(r.Out)) // the outputs go first
		place := t.OperandPlace(in.Op, k)
		if place < 0 || len(t.localShape(place)) != len(r.Operand(k).Dims) {
			continue
		}
		for i, dim := range r.Operand(k).Dims {
			local, whole := t.localShape(place)[i], t.Places[place].Shape[i]
			if local == whole || slices.ContainsFunc(dim.Factors, isCounted) {
				continue
			}
			share *= float64(local) / float64(whole)
			for _, factor := range dim.Factors {
				counted[factor] = true
			}
		}
	}
	if t.RunsAway[in.Op] != nil {
		share *= t.File.Imbalance
	}
	if r.Attention != nil && r.Attention.Causal {
		share *= t.causalShare(in.Op, r)
	}
	return share
}

type shareKey struct {
	rule  *rule.Rule
	place int32
}

// maxQueryRanges bounds the ranges of queries that are looked at. More are spread about evenly.
const maxQueryRanges = 4096

// causalShare returns how much of the counted scores the last rank's queries see. No rank's see more.
func (t *tracer) causalShare(op int32, r *rule.Rule) float64 {
	key := shareKey{r, t.OperandPlace(op, 0)}
	operand, dim, found := r.Find(r.Attention.Queries)
	if found {
		key.place = t.OperandPlace(op, operand)
	}
	if share, known := t.shares[key]; known {
		return share
	}
	queries := r.Queries()
	held := []distattr.Range{{Stop: queries}}
	if layout := t.Places[key.place].Layout; found && layout != nil && layout.RangeBound() <= maxQueryRanges {
		t.work.Spend(budget.Shardings, 100*int(layout.RangeBound()))
		last, _ := layout.Shard(layout.Mesh().ID(layout.Mesh().Size() - 1))
		if len(last.Dims[dim]) > 0 {
			held = last.Dims[dim]
		}
	}
	t.shares[key] = r.SeenShare(held)
	return t.shares[key]
}

// groupsWithRows returns the share of input k that a grouped product reads. With few
// rows, as in decoding, most experts get none, if each row picks one at random.
func (t *tracer) groupsWithRows(in *lowered.Instruction, k int) float64 {
	rows, matrices := t.localShape(t.Values[in.In[0]].Place), t.localShape(t.Values[in.In[k]].Place)
	if len(rows) != 2 || len(matrices) < 3 || matrices[0] == 0 {
		return 1
	}
	return rule.ShareWithRows(matrices[0], rows[0])
}
