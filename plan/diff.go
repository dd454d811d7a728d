package plan

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sources"
	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// maxDiffNotes bounds the reasons that a diff gives for tensors it cannot fill.
const maxDiffNotes = 5

// A move is the parts that need the same transfers.
type move struct {
	mover *reshard.Mover
	bytes func(elements int64) int64
	// total is the bytes that one such part moves, and count how many there are.
	total, count int64
}

type differ struct {
	*movers
	matcher *sources.Matcher
	diff    *distattrv1.Diff
	moves   map[string]*move
	same    map[string]bool
	// read marks the old tensors that have a successor.
	read    map[int]bool
	reasons int
}

// Diff says what changes from one plan to another, how many bytes must move
// between ranks, and how much memory a rank needs while it holds both.
// Persistent tensors match by name, or through their sources. One that is
// cast travels in the narrower dtype, unless it has yet to be reduced.
func Diff(ctx context.Context, from, to *Plan) (_ *distattrv1.Diff, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	m, err := newMovers(work, from, to)
	if err != nil {
		return nil, err
	}
	matcher, err := sources.NewMatcher(ctx, m.from.Model, m.to.Model, sources.Options{})
	if err != nil {
		return nil, err
	}
	d := &differ{movers: m, matcher: matcher, diff: &distattrv1.Diff{Notes: diffNotes(from, to)},
		moves: map[string]*move{}, same: map[string]bool{}, read: map[int]bool{}}
	for i := range m.to.Tensors {
		if err := d.compare(i); err != nil {
			return nil, err
		}
	}
	for i, v := range m.from.vars {
		if !d.read[i] {
			d.diff.Tensors = append(d.diff.Tensors, &distattrv1.TensorChange{Name: from.name(v), Kind: "removed", From: d.placeText(from, v)})
		}
	}
	received := map[int]int64{}
	for _, mv := range d.moves {
		mv.mover.Missing(func(rank int, elements int64) {
			work.Spend(budget.Ranks, 100)
			n := mv.bytes(elements)
			received[rank] = min(received[rank]+min(n, maxRegion/mv.count+1)*mv.count, maxRegion)
			d.diff.RecvBytes = max(d.diff.RecvBytes, received[rank])
		})
	}
	for _, rank := range slices.Concat(from.ranks(work), to.ranks(work)) {
		work.Spend(budget.Ranks, 2*(from.membershipSteps()+to.membershipSteps()))
		d.diff.ChangeoverBytes = max(d.diff.ChangeoverBytes, from.variableBytes(rank)+to.variableBytes(rank))
	}
	if memory := to.Summary().MemoryBytes; memory > 0 && d.diff.ChangeoverBytes > memory {
		d.diff.Notes = append(d.diff.Notes, fmt.Sprintf("both versions do not fit in %s at once, so an agent waits for its workers to detach", units.Bytes(memory)))
	}
	return d.diff, nil
}

func (p *Plan) variableBytes(rank int) int64 {
	if stage := p.stageOf(rank); stage >= 0 {
		return p.Summary().Stages[stage].VariableRegionBytes
	}
	return 0
}

// placeText describes a tensor as in "bfloat16[8,4] [tp, _] on tp=2".
func (d *differ) placeText(p *Plan, v int32) string {
	pl := p.placeOf(v)
	d.work.Hold(budget.Answer, 1000+len(p.shardingText(v)))
	shape := strings.ReplaceAll(fmt.Sprint(toOriginal(pl.shape, p.originalDims(v))), " ", ",")
	return fmt.Sprintf("%s%s %s on %.200s", pl.dtype, shape, p.shardingText(v), p.meshText(pl.mesh))
}

// compare records what becomes of one tensor of the new plan.
func (d *differ) compare(i int) error {
	t := &d.to.Tensors[i]
	a, why := d.matcher.Find(i)
	change := &distattrv1.TensorChange{Name: t.Name(), Kind: "added", To: d.placeText(d.to.plan, d.to.vars[i])}
	// An entry that fails here may be meant for a checkpoint, so the name still counts.
	if old, ok := d.from.Find(t.Names...); a == nil && ok {
		d.read[old] = true
		if before := &d.from.Tensors[old]; before.DType == t.DType && slices.Equal(before.Shape, t.Shape) && !sources.IsUnsafe(why) {
			a = d.from.Whole(old)
		} else {
			change.Kind, change.From = "replaced", d.placeText(d.from.plan, d.from.vars[old])
		}
	}
	switch {
	case a == nil:
		if why != nil && (d.to.HasRule(i) || sources.IsUnsafe(why)) {
			d.explain(t.Name(), why)
		}
	case len(a.Parts) == 1 && d.unchanged(i, a.Parts[0]):
		d.read[a.Parts[0].Tensor] = true
		d.diff.Unchanged++
		return nil
	default:
		change.Kind, change.From = "resharded", d.placeText(d.from.plan, d.from.vars[a.Parts[0].Tensor])
		if a.Mapped {
			change.Kind, change.From = "mapped", d.from.Describe(a)
			d.work.Hold(budget.Answer, len(change.From))
		}
		if err := d.count(i, a, change); err != nil {
			return fmt.Errorf("tensor %q: %w", change.Name, tooLarge(err))
		}
	}
	d.diff.Tensors = append(d.diff.Tensors, change)
	return nil
}

// explain notes why a tensor cannot be filled, for the first few.
func (d *differ) explain(name string, why error) {
	d.reasons++
	if d.reasons <= maxDiffNotes {
		d.diff.Notes = append(d.diff.Notes, fmt.Sprintf("tensor %q: %v", name, why))
	}
}

// unchanged reports whether a part is tensor i itself, lying where it did.
func (d *differ) unchanged(i int, part sources.Part) bool {
	source := &d.from.Tensors[part.Tensor]
	if !slices.Contains(d.to.Tensors[i].Names, source.Name()) {
		return false
	}
	key := d.key(i, part)
	same, ok := d.same[key]
	if !ok {
		before, after := d.from.place(part.Tensor), d.to.place(i)
		sameOrder := slices.Equal(d.from.plan.originalDims(d.from.vars[part.Tensor]), d.to.plan.originalDims(d.to.vars[i]))
		same = before.dtype == after.dtype && sameOrder && part.Equal(reshard.Whole(source.Shape)) && metered.Equal(d.work, before.layout, after.layout)
		d.same[key] = same
	}
	return same
}

// count adds the bytes that fill tensor i from its parts.
func (d *differ) count(i int, a *sources.Assembly, change *distattrv1.TensorChange) error {
	for _, part := range a.Parts {
		d.read[part.Tensor] = true
		if !d.to.Tensors[i].Loadable() || len(d.to.place(i).sharding.Partial) > 0 {
			continue
		}
		key := d.key(i, part)
		mv := d.moves[key]
		if mv == nil {
			mover, err := d.mover(i, part)
			if err != nil {
				return err
			}
			before, after := d.from.place(part.Tensor), d.to.place(i)
			mv = &move{mover: mover, bytes: before.dtype.Bytes}
			if after.dtype.Bits() < before.dtype.Bits() && len(before.sharding.Partial) == 0 {
				mv.bytes = after.dtype.Bytes
			}
			mover.Missing(func(_ int, elements int64) { mv.total = min(mv.total+mv.bytes(elements), maxRegion) })
			d.moves[key] = mv
		}
		mv.count++
		change.MovedBytes, d.diff.MovedBytes = min(change.MovedBytes+mv.total, maxRegion), min(d.diff.MovedBytes+mv.total, maxRegion)
	}
	return nil
}

// diffNotes lists the figures of the two summaries that differ.
func diffNotes(from, to *Plan) []string {
	figures := func(p *Plan) [][2]string {
		s := p.Summary()
		var collectives int32
		for _, c := range s.Collectives {
			collectives += c.Count
		}
		return [][2]string{
			{"mesh", fmt.Sprintf("%.200s", p.Mesh())}, {"stages", fmt.Sprint(len(s.Stages))}, {"ops", fmt.Sprint(s.Ops)},
			{"collectives", fmt.Sprintf("%d receiving %s", collectives, units.Bytes(s.RecvBytes))},
			{"peak memory", units.Bytes(s.PeakBytes)}, {"fits", s.Fits}, {"edits", fmt.Sprint(len(p.Spec().Overrides))},
		}
	}
	var notes []string
	after := figures(to)
	for i, before := range figures(from) {
		if before != after[i] {
			notes = append(notes, fmt.Sprintf("%s: from %s to %s", before[0], before[1], after[i][1]))
		}
	}
	return notes
}
