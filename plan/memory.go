package plan

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

const (
	// alignment is that of every slot and buffer.
	alignment = 512
	// maxRegion keeps sums of sizes from overflowing.
	maxRegion = 1 << 60
)

var errRegionOverflow = errors.New("the tensors of one rank overflow the limit of 2^60 bytes")

func align(n, to int64) int64 { return (n + to - 1) / to * to }

// A rankClass is the ranks that belong to the same meshes.
type rankClass struct {
	meshes []int32
	// Where the class is a whole mesh, whole is that mesh; otherwise ids lists it.
	whole mesh.Mesh
	ids   []int
}

func (c rankClass) first() int {
	if c.ids != nil {
		return c.ids[0]
	}
	return c.whole.ID(0)
}

func (c rankClass) all(yield func(rank int) bool) {
	if c.ids != nil {
		slices.Values(c.ids)(yield)
		return
	}
	for position := range c.whole.Size() {
		if !yield(c.whole.ID(position)) {
			return
		}
	}
}

func (d *draft) rankClasses() []rankClass {
	var classes []rankClass
	if !d.foreign {
		wholes := d.stageMeshes
		if wholes == nil {
			wholes = []int32{0}
		}
		for _, m := range wholes {
			d.work.Spend(budget.Ranks, d.membershipSteps())
			classes = append(classes, rankClass{meshes: d.membership(d.meshes[m].ID(0)), whole: d.meshes[m]})
		}
		return classes
	}
	index := map[string]int{}
	for _, id := range d.ranks(d.work) {
		d.work.Spend(budget.Ranks, d.membershipSteps())
		in := d.membership(id)
		key := string(in)
		if _, ok := index[key]; !ok {
			d.work.Hold(budget.Ranks, 1000+16*len(in))
			index[key], classes = len(classes), append(classes, rankClass{meshes: in})
		}
		classes[index[key]].ids = append(classes[index[key]].ids, id)
	}
	return classes
}

// layOut gives each class of ranks its two regions, and sums up the plan.
func (d *draft) layOut() error {
	summary, persistent := d.frozen.Summary, d.persistent()
	persistent = slices.DeleteFunc(persistent, func(v int32) bool {
		pl := d.placeOf(v)
		if pl.layout == nil || pl.dtype.Bits() == 0 {
			d.uncountedTensor(v)
		}
		return pl.layout == nil
	})
	region := d.graphBuffers()
	for i, class := range d.rankClasses() {
		d.work.Spend(budget.Program, (10+len(class.meshes))*(len(persistent)+len(region)))
		stage := &distattrv1.FrozenStage{Meshes: class.meshes}
		figures := &distattrv1.Stage{Ranks: class.whole.IDsText(), PeakOpIndex: -1}
		if class.ids != nil {
			figures.Ranks = mesh.FormatIDs(class.ids)
		}
		summary.Ranks += int32(class.whole.Size() + len(class.ids))
		if err := d.variableRegion(class, persistent, stage, figures); err != nil {
			return err
		}
		if err := d.graphRegion(i, class, region, stage, figures); err != nil {
			return err
		}
		figures.PeakBytes = figures.VariableRegionBytes + figures.GraphRegionBytes + d.cfg.reserve
		d.frozen.Stages, summary.Stages = append(d.frozen.Stages, stage), append(summary.Stages, figures)
		if figures.PeakBytes > summary.PeakBytes || len(summary.Stages) == 1 {
			summary.PeakBytes, summary.ParameterBytes = figures.PeakBytes, figures.ParameterBytes
			summary.ActivationBytes, summary.ActivationLowerBound = figures.GraphRegionBytes, figures.GraphLowerBound
		}
	}
	d.sumCollectives()
	if d.uncounted > 0 {
		d.notCounted(fmt.Sprintf("%d tensor(s) of unknown size, such as %q", d.uncounted, d.name(d.firstUncounted)))
	}
	switch {
	case d.cfg.memory > 0 && summary.PeakBytes > d.cfg.memory:
		summary.Fits, summary.OverBytes = "no", summary.PeakBytes-d.cfg.memory
	case d.cfg.memory > 0 && len(summary.NotCounted) == 0:
		summary.Fits = "yes"
	default:
		summary.Fits = "unknown"
	}
	return nil
}

func (d *draft) uncountedTensor(v int32) {
	if d.uncounted++; d.uncounted == 1 {
		d.firstUncounted = v
	}
}

func (d *draft) variableRegion(class rankClass, persistent []int32, stage *distattrv1.FrozenStage, figures *distattrv1.Stage) error {
	type use struct {
		place int32
		total *int64
	}
	totals := map[string]*int64{
		program.Parameter.String(): &figures.ParameterBytes, program.Buffer.String(): &figures.ConstantBytes,
		program.Const.String(): &figures.ConstantBytes, program.State.String(): &figures.StateBytes,
		roleGradient: &figures.GradientBytes, roleOptimizer: &figures.OptimizerBytes,
	}
	counts := map[use]int64{}
	for _, v := range persistent {
		pl := d.placeOf(v)
		if !slices.Contains(class.meshes, pl.mesh) {
			continue
		}
		d.work.Hold(budget.Program, 50)
		stage.Vars, stage.Offsets = append(stage.Vars, v), append(stage.Offsets, figures.VariableRegionBytes)
		if figures.VariableRegionBytes += align(pl.bytes, alignment); figures.VariableRegionBytes > maxRegion {
			return errRegionOverflow
		}
		counts[use{d.frozen.VarPlaces[v], totals[d.role(v)]}]++
	}
	// held returns a rank's bytes, and whether no rank could hold more.
	held := func(rank int, record bool) (sum int64, most bool) {
		most = true
		for u, count := range counts {
			pl := &d.places[u.place]
			d.work.Spend(budget.Ranks, 300+40*metered.Terms(pl.sharding.Dims...))
			local, _ := pl.layout.LocalShape(rank)
			n := pl.dtype.Bytes(product(local))
			if sum, most = sum+n*count, most && n == pl.bytes; record {
				*u.total += n * count
			}
		}
		return sum, most
	}
	heaviest := class.first()
	if best, most := held(heaviest, false); !most {
		for rank := range class.all {
			if sum, _ := held(rank, false); sum > best {
				heaviest, best = rank, sum
			}
		}
	}
	held(heaviest, true)
	return nil
}

var collectiveKinds = []string{"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute", "send"}

func (d *draft) sumCollectives() {
	summary := d.frozen.Summary
	totals := make([]*distattrv1.CollectiveTotal, len(collectiveKinds))
	for i, kind := range collectiveKinds {
		totals[i] = &distattrv1.CollectiveTotal{Kind: kind}
	}
	called := map[int32]bool{}
	d.eachCollective(func(r *distattrv1.FrozenReshard, route *distattrv1.FrozenRoute, k int) {
		step := route.Reshard.Steps[k]
		total := totals[slices.Index(collectiveKinds, step.Kind)]
		total.Count++
		total.RecvBytes = min(total.RecvBytes+step.RecvBytes, maxRegion)
		total.Seconds += route.Seconds[k]
		if r.Bucket == 0 || !called[r.Bucket] {
			called[r.Bucket] = true
			total.Calls++
		}
	})
	for _, total := range totals {
		if total.Count > 0 {
			summary.Collectives = append(summary.Collectives, total)
			summary.RecvBytes += total.RecvBytes
			summary.CommSeconds += total.Seconds
		}
	}
}
