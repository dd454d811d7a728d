package transfer

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/sources"
	"github.com/distattr/distattrd/internal/units"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// maxDiffReasons bounds the reasons that a diff gives for tensors it cannot fill.
const maxDiffReasons = 5

// A move is the parts of tensors that need the same transfers.
type move struct {
	mover *reshard.Mover
	bytes func(elements int64) int64
	// total is the bytes that one such part moves, and count how many there are.
	total, count int64
}

type differ struct {
	*movers
	diff *distattrv1.Diff
	// moves and same are by a part's key.
	moves map[string]*move
	same  map[string]bool
	// read marks the old tensors that have a successor.
	read    map[int]bool
	reasons int
}

// Diff says what changes from one plan to another, as plan.Diff describes.
func Diff(work *budget.Meter, from, to Side) (*distattrv1.Diff, error) {
	m, err := newMovers(work, from, to, sources.Options{})
	if err != nil {
		return nil, err
	}
	d := &differ{
		movers: m,
		diff:   &distattrv1.Diff{Notes: changedFigures(from.Plan, to.Plan)},
		moves:  map[string]*move{},
		same:   map[string]bool{},
		read:   map[int]bool{},
	}
	for i := range to.Tensors {
		if err := d.compare(i); err != nil {
			return nil, err
		}
	}
	for i := range from.Tensors {
		if !d.read[i] {
			change := &distattrv1.TensorChange{Name: from.Tensors[i].Name(), Kind: "removed", From: d.describe(from, i)}
			d.diff.Tensors = append(d.diff.Tensors, change)
		}
	}
	d.diff.RecvBytes = d.mostReceived()
	d.diff.ChangeoverBytes = d.mostHeld()
	if memory := to.Plan.Summary.MemoryBytes; memory > 0 && d.diff.ChangeoverBytes > memory {
		const format = "both versions do not fit in %s at once, so an agent waits for its workers to detach"
		d.diff.Notes = append(d.diff.Notes, fmt.Sprintf(format, units.Bytes(memory)))
	}
	return d.diff, nil
}

func cappedSum(a, b int64) int64 { return min(a+b, sharded.MaxBytes) }

// mostReceived returns the bytes of the rank that receives the most.
func (d *differ) mostReceived() (most int64) {
	received := map[int]int64{}
	for _, mv := range d.moves {
		mv.mover.Missing(func(rank int, elements int64) {
			d.work.Spend(budget.Ranks, 100)
			each := min(mv.bytes(elements), sharded.MaxBytes/mv.count+1)
			received[rank] = cappedSum(received[rank], each*mv.count)
			most = max(most, received[rank])
		})
	}
	return most
}

// mostHeld returns the most that a rank's variable regions take in both plans together.
func (d *differ) mostHeld() (most int64) {
	held := func(p *frozen.Plan, rank int) int64 {
		// Finding the stage costs about as much again as finding the meshes.
		d.work.Spend(budget.Ranks, 2*p.MeshesOfSteps())
		if stage := p.StageOf(rank); stage >= 0 {
			return p.Summary.Stages[stage].VariableRegionBytes
		}
		return 0
	}
	for _, rank := range slices.Concat(d.from.Plan.Ranks(d.work), d.to.Plan.Ranks(d.work)) {
		most = max(most, held(d.from.Plan, rank)+held(d.to.Plan, rank))
	}
	return most
}

// describe writes a side's tensor i as in "bfloat16[8,4] [tp, _] on tp=2".
func (d *differ) describe(side Side, i int) string {
	p, sharding := side.Place(i), side.Plan.ShardingText(side.Vars[i])
	d.work.Hold(budget.Answer, 1000+len(sharding))
	shape := strings.ReplaceAll(fmt.Sprint(side.Tensors[i].Shape), " ", ",")
	return fmt.Sprintf("%s%s %s on %s", p.DType, shape, sharding, brief.IDs(side.Plan.MeshText(p.Mesh), 200))
}

// compare records what becomes of one tensor of the new plan.
func (d *differ) compare(i int) error {
	t := &d.to.Tensors[i]
	a, why := d.matcher.Find(i)
	change := &distattrv1.TensorChange{Name: t.Name(), Kind: "added", To: d.describe(d.to, i)}
	// An entry of sources that fails here may be meant for a checkpoint, so a tensor of the same name still counts.
	if old, ok := d.from.Find(t.Names...); a == nil && ok {
		d.read[old] = true
		before := &d.from.Tensors[old]
		if before.DType == t.DType && slices.Equal(before.Shape, t.Shape) && !sources.IsUnsafe(why) {
			a = d.from.Whole(old)
		} else {
			change.Kind = "replaced"
			change.From = d.describe(d.from, old)
		}
	}
	switch {
	case a == nil:
		if why != nil && (d.to.HasRule(i) || sources.IsUnsafe(why)) {
			d.giveReason(t.Name(), why)
		}
	case len(a.Parts) == 1 && d.unchanged(i, a.Parts[0]):
		d.read[a.Parts[0].Tensor] = true
		d.diff.Unchanged++
		return nil
	default:
		change.Kind = "resharded"
		change.From = d.describe(d.from, a.Parts[0].Tensor)
		if a.Mapped {
			change.Kind = "mapped"
			change.From = d.from.Describe(a)
			d.work.Hold(budget.Answer, len(change.From))
		}
		if err := d.count(i, a, change); err != nil {
			return fmt.Errorf("tensor %q: %w", change.Name, tooLarge(err))
		}
	}
	d.diff.Tensors = append(d.diff.Tensors, change)
	return nil
}

// giveReason notes why a tensor cannot be filled, for the first few.
func (d *differ) giveReason(name string, why error) {
	d.reasons++
	if d.reasons <= maxDiffReasons {
		d.diff.Notes = append(d.diff.Notes, fmt.Sprintf("tensor %q: %v", name, why))
	}
}

// unchanged reports whether a part is tensor i itself, with the same layout as before.
func (d *differ) unchanged(i int, part sources.Part) bool {
	source := &d.from.Tensors[part.Tensor]
	if !slices.Contains(d.to.Tensors[i].Names, source.Name()) {
		return false
	}
	key := d.key(i, part)
	if same, ok := d.same[key]; ok {
		return same
	}
	before, after := d.from.Place(part.Tensor), d.to.Place(i)
	d.same[key] = before.DType == after.DType &&
		slices.Equal(d.from.Placed.OriginalDims(d.from.Vars[part.Tensor]), d.to.Placed.OriginalDims(d.to.Vars[i])) &&
		part.Equal(reshard.Whole(source.Shape)) &&
		metered.Equal(d.work, before.Layout, after.Layout)
	return d.same[key]
}

// count adds the bytes that fill tensor i from its parts.
func (d *differ) count(i int, a *sources.Assembly, change *distattrv1.TensorChange) error {
	for _, part := range a.Parts {
		d.read[part.Tensor] = true
		if !d.to.Tensors[i].Loadable() || len(d.to.Place(i).Sharding.Partial) > 0 {
			continue
		}
		mv, err := d.moveOf(i, part)
		if err != nil {
			return err
		}
		mv.count++
		change.MovedBytes = cappedSum(change.MovedBytes, mv.total)
		d.diff.MovedBytes = cappedSum(d.diff.MovedBytes, mv.total)
	}
	return nil
}

func (d *differ) moveOf(i int, part sources.Part) (*move, error) {
	key := d.key(i, part)
	if mv := d.moves[key]; mv != nil {
		return mv, nil
	}
	mover, err := d.mover(i, part)
	if err != nil {
		return nil, err
	}
	before, after := d.from.Place(part.Tensor), d.to.Place(i)
	mv := &move{mover: mover, bytes: before.DType.Bytes}
	if after.DType.Bits() < before.DType.Bits() && len(before.Sharding.Partial) == 0 {
		mv.bytes = after.DType.Bytes
	}
	mover.Missing(func(_ int, elements int64) { mv.total = cappedSum(mv.total, mv.bytes(elements)) })
	d.moves[key] = mv
	return mv, nil
}

type figure struct{ name, value string }

func figures(p *frozen.Plan) []figure {
	s := p.Summary
	var collectives int64
	for _, c := range s.Collectives {
		collectives += int64(c.Count)
	}
	return []figure{
		{"mesh", brief.IDs(p.Meshes[0].String(), 200)},
		{"stages", fmt.Sprint(len(s.Stages))},
		{"ops", fmt.Sprint(s.Ops)},
		{"collectives", fmt.Sprintf("%d receiving %s", collectives, units.Bytes(s.RecvBytes))},
		{"peak memory", units.Bytes(s.PeakBytes)},
		{"fits", s.Fits},
		{"edits", fmt.Sprint(len(p.Spec.Overrides))},
	}
}

// changedFigures lists the figures of the two summaries that differ.
func changedFigures(from, to *frozen.Plan) (notes []string) {
	after := figures(to)
	for i, before := range figures(from) {
		if before != after[i] {
			notes = append(notes, fmt.Sprintf("%s: from %s to %s", before.name, before.value, after[i].value))
		}
	}
	if from.Summary.Prediction != nil && to.Summary.Prediction != nil {
		was, is := units.Seconds(from.Summary.StepSeconds), units.Seconds(to.Summary.StepSeconds)
		if was != is {
			notes = append(notes, fmt.Sprintf("predicted time of a step: from %s to %s", was, is))
		}
	}
	return notes
}
