package search

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/inmesh"
	"github.com/distattr/distattrd/internal/naming"
	"github.com/distattr/distattrd/internal/pass/simulate"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
)

// This file plans a shape once, with no pipeline, and notes what each block then takes on a rank.

// A profile is a shape with its layout and its figures, which are for one microbatch.
type profile struct {
	shape
	// design has the layout, on a mesh with few replicas.
	design design
	// isShort says that it has no more statements than it needs.
	isShort bool
	// weights has the parameters' places there.
	weights map[int32]sharded.Place
	blocks  []blockFigures
	// backward is how many times as long as its forward pass a block's backward one takes.
	backward float64
	// optimizer is the seconds of the update, for a byte of parameters.
	optimizer float64
	// gradientBytes and stateBytes are those of the gradient and the optimiser, for such a byte.
	gradientBytes, stateBytes float64
	// transient is what the peak has beyond what the blocks keep, and fixed what any stage has besides.
	transient, fixed float64
	// crossing is the bytes that pass from one layer to the next.
	crossing float64
}

// blockFigures are one block's.
type blockFigures struct {
	// seconds is for the forward pass. kept is the bytes for the backward one, and cache those that outlive the step.
	seconds, kept, cache float64
	// weights has the dense ones, and then those that are cut as experts.
	weights [2]weightFigures
}

type weightFigures struct {
	bytes, largest float64
	// calls counts the collectives that would gather them all.
	calls float64
}

func (w *weightFigures) add(other weightFigures) {
	w.bytes, w.largest, w.calls = w.bytes+other.bytes, max(w.largest, other.largest), w.calls+other.calls
}

// profile returns a shape's, or an error if it cannot be planned.
func (s *searcher) profile(own shape) (p *profile, err error) {
	// Two replicas show where the data axis goes. More would only repeat them.
	replicas := min(2, mesh.MaxSize/own.ranks())
	if s.batch != 0 {
		replicas = s.batch / own.batchOver(1)
	}
	d := design{batch: own.batchOver(replicas), stages: 1, chunks: 1, recomputesScores: own.recomputesScores}
	d.mesh = s.newMesh(usualAxes, own.axes(int(replicas), 1))
	p = &profile{shape: own}
	alone := newSearcher(s.ctx, s.withoutPipeline())
	return p, s.metered(func(work *budget.Meter) (err error) {
		p.design, err = alone.layOut(work, own, d, false)
		if err != nil {
			return err
		}
		var step simulate.Result
		planned, err := alone.planSoundly(work, p.design, alone.spec(work, p.design), &step)
		if err == nil {
			p.measure(s.job, planned, &step)
		}
		return err
	})
}

// axes returns the sizes of a mesh with so many replicas and stages of a shape.
func (s shape) axes(replicas, stages int) map[string]int {
	return map[string]int{
		stageAxis:   stages,
		dataAxis:    replicas,
		expertAxis:  int(s.sizes[expertWays]),
		contextAxis: int(s.sizes[contextWays]),
		tensorAxis:  int(s.sizes[tensorWays]),
	}
}

// layOut gives a design the layout of a shape, in few statements or in any number.
// The solver finds what to do with the tensor axis.
func (s *searcher) layOut(work *budget.Meter, own shape, d design, few bool) (design, error) {
	m, err := s.openMesh(work, d, nil)
	if err != nil {
		return d, err
	}
	d.statements = slices.Concat(
		s.cutBatch(d.mesh, []string{dataAxis, expertAxis}, []string{contextAxis}), s.cutExperts(d.mesh))
	d.taken = m.taken
	for k := range d.statements {
		isTaken := func(v int32) bool { return m.taken[v] }
		d.statements[k].Vars = slices.DeleteFunc(d.statements[k].Vars, isTaken)
	}
	if own.sizes[tensorWays] == 1 {
		return d, nil
	}
	if err := m.free(d, tensorAxis); err != nil {
		return d, err
	}
	p, err := m.problem(d)
	if err != nil {
		return d, err
	}
	d.statements, err = p.State(p.Solve(lean(p, own.cutsActivations)), few)
	return d, err
}

// shorten leaves a profile's layout with few statements, as a plan file that is shown should have.
func (s *searcher) shorten(p *profile) (_ *profile, err error) {
	if p.isShort || p.sizes[tensorWays] == 1 {
		return p, nil
	}
	err = s.metered(func(work *budget.Meter) error {
		d, err := newSearcher(s.ctx, s.withoutPipeline()).layOut(work, p.shape, p.design, true)
		if err == nil {
			p.design, p.isShort = d, true
		}
		return err
	})
	return p, s.ifStopping(err)
}

func (p *profile) measure(j *job, planned *frozen.Plan, step *simulate.Result) {
	p.blocks = make([]blockFigures, max(len(j.blocks), 1))
	p.measureWeights(j, planned)
	p.measureMemory(j, planned)
	var forward float64
	for _, pass := range step.Stages[0].Passes {
		switch {
		case pass.Phase == simulate.Forward:
			forward = pass.Total()
			p.share(j, pass.Events)
		case pass.Phase == simulate.Backward && p.backward == 0 && forward > 0:
			p.backward = pass.Total() / forward
		case pass.Phase == simulate.Optimizer:
			p.optimizer = pass.Compute() / max(float64(planned.Summary.ParameterBytes), 1)
		}
	}
}

// share gives each block the time until its events end, and so that for which they wait too.
func (p *profile) share(j *job, events []simulate.Event) {
	var ended float64
	for _, e := range events {
		if e.Lane == simulate.MainLane {
			p.blocks[j.blocks.at(e.Op)].seconds += e.Start + e.Seconds - ended
			ended = e.Start + e.Seconds
		}
	}
}

func (p *profile) measureWeights(j *job, planned *frozen.Plan) {
	p.weights = map[int32]sharded.Place{}
	experts, _ := p.design.mesh.Index(expertAxis)
	bucket := float64(max(j.probe.File.Bucket, 1))
	for k, own := range j.blocks {
		for _, v := range own.parameters {
			place, group := *planned.PlaceOf(v), 0
			if p.sizes[expertWays] > 1 && digit.AxesOf(place.Sharding)&(1<<experts) != 0 {
				group = 1
			}
			bytes := float64(place.Bytes)
			p.weights[v] = place
			p.blocks[k].weights[group].add(weightFigures{bytes, bytes, min(bytes/bucket, 1)})
		}
	}
}

func (p *profile) measureMemory(j *job, planned *frozen.Plan) {
	stage, turn := planned.Summary.Stages[0], sharded.InputTick(int32(inmesh.ForwardOps(j.Graph)))
	parameters := max(float64(stage.ParameterBytes), 1)
	p.gradientBytes, p.stateBytes = float64(stage.GradientBytes)/parameters, float64(stage.OptimizerBytes)/parameters
	p.transient = float64(planned.Summary.ActivationBytes)
	for _, b := range planned.Regions[0].Buffers {
		if b.Start < turn && turn < b.End && j.hasBackward() {
			p.blocks[j.blocks.at(sharded.OpAt(b.Start))].kept += float64(b.Bytes)
			p.transient -= float64(b.Bytes)
		}
	}
	p.fixed = float64(stage.ConstantBytes + j.probe.File.Reserve + j.probe.File.Framework.Workspace)
	var middle int32
	if len(j.blocks) > 0 {
		middle = j.blocks[len(j.blocks)/2].start
	}
	for i, source := range j.Graph.Vars {
		v := int32(i)
		if source.Role == program.State {
			p.blocks[j.blocks.at(j.Graph.FirstRead(v))].cache += float64(planned.PlaceOf(v).Bytes)
		}
		isLater := func(reader int32) bool { return reader >= middle && sharded.InputTick(reader) < turn }
		if source.Writer >= 0 && source.Writer < middle && !j.probe.Flow.Weight[v] &&
			slices.ContainsFunc(j.Graph.Readers(v), isLater) {
			p.crossing = max(p.crossing, float64(planned.PlaceOf(v).Bytes))
		}
	}
}

// statementsOn returns the profile's layout for a design's mesh. Under FSDP, its parameters are cut further.
func (p *profile) statementsOn(j *job, d design) []naming.Statement {
	statements := translated(p.design.statements, p.design.mesh, d.mesh)
	if sizeOf(d.mesh, d.state.fsdp...) == 1 {
		return statements
	}
	stored := map[int32]bool{}
	var added []naming.Statement
	for _, v := range j.Graph.Persistent {
		place, isWeight := p.weights[v]
		if !isWeight || place.Rank() == 0 || place.Layout == nil || p.design.taken[v] {
			continue
		}
		own := naming.Statement{Vars: []int32{v}, Sharding: distattr.Replicated(place.Rank())}
		if moved := translated([]naming.Statement{{Sharding: place.Sharding}}, p.design.mesh, d.mesh); len(moved) > 0 {
			own.Sharding = moved[0].Sharding
		}
		local, _ := place.Layout.LocalShape(place.Layout.Mesh().ID(0))
		own.Sharding = storedInParts(own.Sharding, local, d)
		added, stored[v] = append(added, own), true
	}
	for _, s := range statements {
		s.Vars = slices.DeleteFunc(slices.Clone(s.Vars), func(v int32) bool { return stored[v] })
		added = append(added, s)
	}
	return added
}
