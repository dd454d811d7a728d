package search

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/schedule"
	"github.com/distattr/distattrd/mesh"
)

// This file estimates a whole plan from its profile, in microseconds. That only decides which are planned in full.

// A sketch is a design that has no statements yet, with its estimate.
type sketch struct {
	design
	profile *profile
	// bounds is as split returns it.
	bounds []int
	links  links
	// bias is what a plan of it has shown the peak to be short by.
	bias float64

	score, peak float64
	// over is by how much that does not fit.
	over float64
}

// links holds the times of moving one byte in one call.
type links struct {
	// gather is for FSDP, and sum for the ranks that are left. Each is for dense weights, and then for experts.
	gather, sum [2]ring
	send        cost.Time
}

// A ring is an all-gather or a reduce-scatter.
type ring struct {
	cost.Time
	ranks float64
}

// seconds returns that of weights which have so many times some bytes where they are whole.
func (r ring) seconds(w weightFigures, times float64) float64 {
	if r.ranks == 1 {
		return 0
	}
	return w.bytes*times*(1-1/r.ranks)*r.Seconds + w.calls*r.Latency
}

// replicating lists the axes along which dense weights are the same, and then those for experts.
var replicating = [2][]string{
	{replicaAxis, dataAxis, expertAxis, contextAxis},
	{replicaAxis, dataAxis, contextAxis},
}

func (j *job) linksOf(work *budget.Meter, m mesh.Mesh, fsdp []string) (l links) {
	rates := map[int]float64{}
	for i, axis := range m.Axes() {
		for _, stated := range j.Spec.Bandwidth {
			if own, err := j.probe.File.Mesh.Index(axis.Name); err == nil && stated.GetAxis() == axis.Name {
				rates[i] = j.probe.File.Prices.On(j.probe.File.Mesh).Of(own)
			}
		}
	}
	prices := cost.OnCluster(j.probe.File.Cluster, m, rates, 0)
	timeOf := func(pattern cost.Pattern, names []string) ring {
		group := digitsOf(m, names...)
		if len(group) == 0 {
			return ring{ranks: 1}
		}
		return ring{prices.Collective(work, pattern, m, group, 1), float64(sizeOf(m, names...))}
	}
	for group, names := range replicating {
		isStored := func(name string) bool { return slices.Contains(fsdp, name) }
		l.gather[group] = timeOf(cost.Ring, fsdp)
		l.sum[group] = timeOf(cost.Ring, slices.DeleteFunc(slices.Clone(names), isStored))
	}
	l.send = timeOf(cost.Pairs, []string{stageAxis}).Time
	return l
}

// A stageFigures adds up a stage's blocks.
type stageFigures struct {
	blockFigures
	// again is the seconds that are recomputed, and largest what its largest block keeps.
	again, largest float64
	// chunks holds what each keeps.
	chunks []int64
}

// estimate fills in a sketch's figures, for the fewest recomputed layers on each stage with which it fits.
func (j *job) estimate(work *budget.Meter, s *sketch) {
	most := 0
	if len(j.blocks.modules()) > 0 {
		for stage := range s.stages {
			most = max(most, len(s.blocksOf(stage)))
		}
	}
	memory := float64(j.probe.File.Memory)
	fits := func(count int) bool {
		work.Spend(budget.Program, 100*len(j.blocks)+50*s.stages*s.stages*s.chunks)
		j.estimateWith(s, count)
		return s.peak <= memory
	}
	if !fits(0) && most > 0 && fits(most) {
		low, high := 0, most
		for low+1 < high {
			if middle := (low + high) / 2; fits(middle) {
				high = middle
			} else {
				low = middle
			}
		}
		fits(high)
	}
	s.over = max(s.peak-memory, 0)
}

// blocksOf lists a stage's, in order.
func (s *sketch) blocksOf(stage int) (indexes []int) {
	for part := stage; part < len(s.bounds)-1; part += s.stages {
		for k := s.bounds[part]; k < s.bounds[part+1]; k++ {
			indexes = append(indexes, k)
		}
	}
	return indexes
}

// addUp returns a stage's figures if its first so many layers are recomputed, and adds those to the sketch.
func (j *job) addUp(s *sketch, stage, recomputed int) stageFigures {
	total := stageFigures{chunks: make([]int64, s.chunks)}
	for chunk := range s.chunks {
		part := chunk*s.stages + stage
		for k := s.bounds[part]; k < s.bounds[part+1]; k++ {
			own := s.profile.blocks[k]
			total.largest = max(total.largest, own.kept)
			if recomputed > 0 && j.blocks[k].isModule {
				recomputed--
				s.recomputed = append(s.recomputed, k)
				total.again, own.kept = total.again+own.seconds, s.profile.crossing
			}
			total.seconds, total.cache = total.seconds+own.seconds, total.cache+own.cache
			total.chunks[chunk] += int64(own.kept)
			for group := range own.weights {
				total.weights[group].add(own.weights[group])
			}
		}
	}
	return total
}

func (j *job) estimateWith(s *sketch, recomputed int) {
	count := j.microbatches(s.batch, s.stages)
	order := &planfile.File{Microbatches: int(count)}
	if s.stages > 1 {
		order.Pipeline = &planfile.Pipeline{Stages: s.stages, Chunks: s.chunks}
		order.Pipeline.GPipe = j.probe.File.Pipeline != nil && j.probe.File.Pipeline.GPipe
	}
	s.recomputed, s.peak = nil, 0
	var slowest, all, last float64
	for stage := range s.stages {
		own := j.addUp(s, stage, recomputed)
		each, once := j.stageSeconds(s, own)
		slowest, all, last = max(slowest, each), all+each, max(last, once)
		s.peak = max(s.peak, j.stageBytes(s, own, schedule.Of(order, stage), stage == s.stages-1)+s.bias)
	}
	slices.Sort(s.recomputed)
	send := s.profile.crossing*s.links.send.Seconds + s.links.send.Latency
	if j.hasBackward() {
		send *= 2
		// With one chunk a stage waits for each send. With more it has other work meanwhile.
		waits := send * float64(s.stages-1) / float64(s.stages)
		if s.chunks > 1 && j.probe.File.Framework.Overlap.Sends {
			waits = max(send*float64(s.chunks)-slowest, 0)
		}
		slowest += waits
	}
	// Fewer microbatches than stages leave gaps between a stage's chunks.
	steady := float64(count) * slowest
	filling := max(all-slowest, 0)/float64(s.chunks) + send*float64(s.stages-1)
	s.score = j.score(max(steady+filling, all)+last, s.batch*count)
}

// stageSeconds returns what a stage takes for each microbatch, and once for the step.
func (j *job) stageSeconds(s *sketch, own stageFigures) (each, once float64) {
	file, p := j.probe.File, s.profile
	// exposed returns what some communication adds to the kernels beside it.
	exposed := func(seconds, beside float64, overlaps bool) float64 {
		if !overlaps {
			return seconds
		}
		return max(file.Cluster.Contention*min(seconds, beside), seconds-beside)
	}
	forward, backward := own.seconds, own.seconds*p.backward+own.again
	var gather, scatter, sum, share, update float64
	for group, w := range own.weights {
		stored, left := 1/s.links.gather[group].ranks, s.links.sum[group]
		gather += s.links.gather[group].seconds(w, 1)
		scatter += s.links.gather[group].seconds(w, max(p.gradientBytes, 1))
		sum += left.seconds(w, stored*max(p.gradientBytes, 1))
		share += left.seconds(w, stored)
		if len(s.state.zero) > 0 {
			stored /= left.ranks
		}
		update += w.bytes * stored * p.optimizer
	}
	overlap := file.Framework.Overlap
	each = forward + exposed(gather, forward, overlap.Weights)
	if !j.hasBackward() {
		return each, 0
	}
	if s.state.cutsGradients {
		scatter, sum = scatter+sum, 0
	}
	each += backward + exposed(gather+scatter, backward, overlap.Gradients)
	once = exposed(sum, backward, overlap.Gradients) + exposed(share, forward, overlap.Weights)
	return each, once + update + file.Framework.StepTime
}

func (j *job) stageBytes(s *sketch, own stageFigures, order schedule.Schedule, isLast bool) float64 {
	p := s.profile
	held := p.fixed + own.cache*float64(order.Microbatches)
	graph := min(own.largest, p.transient)
	if isLast || s.stages == 1 || !j.hasBackward() {
		graph = p.transient
	}
	if !j.hasBackward() {
		graph *= float64(order.InFlight())
	}
	if own.again > 0 && !isLast {
		graph += own.largest
	}
	for group, w := range own.weights {
		stored, gradient, state := w.bytes/s.links.gather[group].ranks, p.gradientBytes, p.stateBytes
		if len(s.state.zero) > 0 {
			state /= s.links.sum[group].ranks
		}
		if s.state.cutsGradients {
			gradient /= s.links.sum[group].ranks
		}
		held += stored * (1 + gradient + state)
	}
	if len(s.state.fsdp) > 0 {
		graph += max(own.weights[0].largest, own.weights[1].largest)
	}
	return held + (graph+float64(order.MostHeld(own.chunks)))*(1+j.probe.File.Framework.Slack)
}
