package plan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/reshard"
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
	*mapper
	movers *movers
	diff   *distattrv1.Diff
	moves  map[string]*move
	same   map[string]bool
	// read marks the old tensors that have a successor.
	read    map[int32]bool
	reasons int
}

// Diff says what changes from one plan to another, how many bytes must move
// between ranks, and how much memory a rank needs while it holds both.
// Persistent tensors match by name, or through the sources of to. One that is
// cast travels in the narrower dtype, unless it has yet to be reduced.
func Diff(ctx context.Context, from, to *Plan) (*distattrv1.Diff, error) {
	m, err := newMapper(ctx, from, to)
	if err != nil {
		return nil, err
	}
	d := &differ{mapper: m, movers: newMovers(from, to), diff: &distattrv1.Diff{Notes: diffNotes(from, to)},
		moves: map[string]*move{}, same: map[string]bool{}, read: map[int32]bool{}}
	for _, v := range to.persistent() {
		if err := cmp.Or(ctx.Err(), d.compare(v)); err != nil {
			return nil, err
		}
	}
	for _, v := range from.persistent() {
		if !d.read[v] && from.placeOf(v).layout != nil {
			d.diff.Tensors = append(d.diff.Tensors, &distattrv1.TensorChange{Name: from.name(v), Kind: "removed", From: from.placeText(v)})
		}
	}
	received := map[int]int64{}
	for _, mv := range d.moves {
		mv.mover.Missing(func(rank int, elements int64) {
			n := mv.bytes(elements)
			received[rank] = min(received[rank]+min(n, maxRegion/mv.count+1)*mv.count, maxRegion)
			d.diff.RecvBytes = max(d.diff.RecvBytes, received[rank])
		})
		if err := ctx.Err(); err != nil {
			return nil, err
		}
	}
	for _, rank := range slices.Concat(from.Ranks(), to.Ranks()) {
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
func (p *Plan) placeText(v int32) string {
	pl := p.placeOf(v)
	shape := strings.ReplaceAll(fmt.Sprint(toOriginal(pl.shape, p.originalDims(v))), " ", ",")
	return fmt.Sprintf("%s%s %s on %.200s", pl.dtype, shape, p.shardingText(v), p.meshes[pl.mesh])
}

// compare records what becomes of one tensor of the new plan.
func (d *differ) compare(v int32) error {
	if d.to.placeOf(v).layout == nil {
		return nil
	}
	var a *assembly
	var why error
	if d.to.transferable(v) {
		if a, why = d.find(v); errors.Is(why, ErrTooLarge) {
			return why
		}
	}
	change := &distattrv1.TensorChange{Name: d.to.name(v), Kind: "added"}
	// An entry that fails here may be meant for a checkpoint, so the name still counts.
	if namesake, _ := d.direct(d.to.sourceNames(v)...); a == nil && namesake != nil {
		old := namesake.parts[0].v
		if d.read[old], a = true, namesake; d.check(v, a) != nil {
			a, change.Kind, change.From = nil, "replaced", d.from.placeText(old)
		}
	}
	if a != nil {
		old := a.parts[0].v
		if len(a.parts) == 1 && d.unchanged(v, a.parts[0]) {
			d.read[old] = true
			d.diff.Unchanged++
			return nil
		}
		if change.Kind, change.From = "resharded", d.from.placeText(old); a.mapped {
			change.Kind, change.From = "mapped", d.describe(a)
		}
		if err := d.count(v, a, change); err != nil {
			return fmt.Errorf("tensor %q: %w", change.Name, tooLarge(err))
		}
	} else if rule, _ := d.rules.match(nil, d.to.sourceNames(v)...); why != nil && rule != nil {
		if d.reasons++; d.reasons <= maxDiffNotes {
			d.diff.Notes = append(d.diff.Notes, why.Error())
		}
	}
	change.To = d.to.placeText(v)
	d.diff.Tensors = append(d.diff.Tensors, change)
	return nil
}

// unchanged reports whether a part is v itself, lying where it did.
func (d *differ) unchanged(v int32, part sourcePart) bool {
	if !slices.Contains(d.to.sourceNames(v), d.from.name(part.v)) {
		return false
	}
	key := d.movers.key(v, part)
	same, ok := d.same[key]
	if !ok {
		before, after := d.from.placeOf(part.v), d.to.placeOf(v)
		same = before.dtype == after.dtype && slices.Equal(d.from.originalDims(part.v), d.to.originalDims(v)) &&
			slices.Equal(part.window.SourceDims, reshard.Whole(len(before.shape)).SourceDims) && before.layout.Equal(after.layout)
		d.same[key] = same
	}
	return same
}

// count adds the bytes that fill v from its parts.
func (d *differ) count(v int32, a *assembly, change *distattrv1.TensorChange) error {
	for _, part := range a.parts {
		d.read[part.v] = true
		if !d.to.transferable(v) || len(d.to.placeOf(v).sharding.Partial) > 0 {
			continue
		}
		key := d.movers.key(v, part)
		mv := d.moves[key]
		if mv == nil {
			mover, err := d.movers.mover(v, part)
			if err != nil {
				return err
			}
			before, after := d.from.placeOf(part.v), d.to.placeOf(v)
			if mv = (&move{mover: mover, bytes: before.dtype.Bytes}); after.dtype.Bits() < before.dtype.Bits() && len(before.sharding.Partial) == 0 {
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
