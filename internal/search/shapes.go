package search

import (
	"cmp"
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
)

// This file lists the ways to share one layer among devices.

// A shape settles what one rank does in a layer. Stages and replicas only repeat that.
type shape struct {
	// sizes is by the constants below.
	sizes [4]int64
	// cutsActivations asks for sequence parallelism, or whatever else keeps less for the backward pass.
	cutsActivations  bool
	recomputesScores bool
}

// The sizes of a shape: the ranks along three axes, and the sequences that a rank has of a microbatch.
const (
	tensorWays = iota
	contextWays
	expertWays
	localBatch
)

const (
	maxLocalBatch = 1 << 14
	maxTensorWays = 128
	// minLocalSequence is the fewest tokens of a sequence that context parallelism leaves a rank.
	minLocalSequence = 512
)

func (s shape) ranks() int64 { return s.sizes[tensorWays] * s.sizes[contextWays] * s.sizes[expertWays] }

func gcd(a, b int64) int64 { return digit.GCD(a, b) }

// divisors lists those of n, ascending. It leaves out any between 2²⁰ and n/2²⁰.
func divisors(n int64) (all []int64) {
	for k := int64(1); k*k <= n && k <= 1<<20; k++ {
		if n%k == 0 {
			all = append(all, k, n/k)
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// localBatches lists some divisors of n from 1 up, each at least half as much again as the one before.
func localBatches(n int64) (sizes []int64) {
	for _, size := range divisors(n) {
		if size <= maxLocalBatch && (len(sizes) == 0 || 2*size >= 3*sizes[len(sizes)-1]) {
			sizes = append(sizes, size)
		}
	}
	return sizes
}

// listShapes returns, in order, all that can be repeated over the devices.
func (v *survey) listShapes(work *budget.Meter) (shapes []shape) {
	// The second list is of those that suit any number of replicas, which the first may have thinned out.
	all := cmp.Or(v.Spec.GetGlobalBatch(), maxLocalBatch)
	batches := slices.Concat(localBatches(all), localBatches(all/gcd(all, v.devices)))
	batches = slices.Compact(slices.Sorted(slices.Values(batches)))
	switch {
	case v.batch != 0:
		batches = divisors(v.batch)
	case v.Spec.GlobalBatch == nil && !v.Throughput:
		batches = []int64{1}
	}
	for _, tensor := range divisors(v.devices) {
		for _, context := range divisors(gcd(v.devices/tensor, max(v.sequence, 1))) {
			isTooShort := context > 1 && v.sequence/context < minLocalSequence
			isTooFine := isTooShort || tensor > maxTensorWays && len(shapes) > 0
			for _, experts := range divisors(gcd(v.devices/tensor/context, max(v.experts, 1))) {
				for k := 0; k < len(batches) && !isTooFine; k++ {
					work.Spend(budget.Ranks, 100+100*len(v.lengths))
					own := shape{sizes: [4]int64{tensor, context, experts, batches[k]}}
					if len(v.stageCounts(own)) > 0 {
						work.Hold(budget.Ranks, 80)
						shapes = append(shapes, own)
					}
				}
			}
		}
	}
	return shapes
}

// stageCounts lists the lengths of pipeline with which a shape fills the devices, and its microbatches add up.
func (v *survey) stageCounts(own shape) (counts []int) {
	for _, stages := range v.lengths {
		left := v.devices / own.ranks()
		if left%int64(stages) != 0 {
			continue
		}
		replicas := left / int64(stages)
		batch := own.batchOver(replicas)
		if v.batch != 0 && v.batch != batch || v.microbatches(batch, stages) == 0 {
			continue
		}
		if usesAll(own.axes(int(replicas), stages), v.required) {
			counts = append(counts, stages)
		}
	}
	return counts
}

// batchOver returns the microbatch of so many replicas.
func (s shape) batchOver(replicas int64) int64 {
	return replicas * s.sizes[expertWays] * s.sizes[localBatch]
}

// nearest returns the shape that differs from some sizes by the fewest doublings, of those that pass a test.
func nearest(shapes []shape, sizes [4]int64, test func(shape) bool) (best shape, found bool) {
	least := math.Inf(1)
	for _, own := range shapes {
		var distance float64
		for k, size := range own.sizes {
			distance += math.Abs(math.Log2(float64(size) / float64(sizes[k])))
		}
		if distance < least-1e-9 && test(own) {
			best, least, found = own, distance, true
		}
	}
	return best, found
}

// firstShapes returns those that a search starts from: tensor parallelism over each part of a node.
func (j *job) firstShapes(shapes []shape) (first []shape) {
	// A microbatch should keep the GPU busier than its host.
	const tokens, samples = 4096, 32
	batch, node := int64(samples), int64(j.probe.File.Cluster.GPUsPerNode)
	if j.sequence > 1 {
		batch = max(tokens/j.sequence, 1)
	}
	add := func(tensor, experts, batch int64) {
		sizes := [4]int64{tensor, 1, min(experts, max(j.experts, 1)), batch}
		if own, found := nearest(shapes, sizes, func(s shape) bool { return s.sizes[tensorWays] >= tensor }); found {
			own.cutsActivations = j.savesByCutting(own)
			first = appendNew(first, own)
		}
	}
	for _, tensor := range divisors(node) {
		add(tensor, node/tensor, batch)
	}
	add(1, 8*node, batch)
	add(node, 1, batch*max(node/2, 1))
	if len(first) == 0 {
		return shapes[:1]
	}
	return first
}

func appendNew[T comparable](list []T, item T) []T {
	if slices.Contains(list, item) {
		return list
	}
	return append(list, item)
}

func (j *job) savesByCutting(own shape) bool {
	return j.hasBackward() && own.sizes[tensorWays] > 1
}

// neighbours returns the shapes that are one step from another in some respect.
func (j *job) neighbours(shapes []shape, from shape) (next []shape) {
	add := func(differs func(shape) bool) {
		if own, found := nearest(shapes, from.sizes, differs); found {
			own.cutsActivations = j.savesByCutting(own) && (from.cutsActivations || !j.savesByCutting(from))
			own.recomputesScores = from.recomputesScores
			next = append(next, own)
		}
	}
	for k, size := range from.sizes {
		add(func(s shape) bool { return s.sizes[k] > size })
		add(func(s shape) bool { return s.sizes[k] < size })
	}
	// The next size of batch may suit only a poor pipeline.
	add(func(s shape) bool { return s.sizes[localBatch] >= 2*from.sizes[localBatch] })
	add(func(s shape) bool { return 2*s.sizes[localBatch] <= from.sizes[localBatch] })
	if own := from; j.savesByCutting(own) {
		own.cutsActivations = !own.cutsActivations
		next = append(next, own)
	}
	if own := from; j.storesScores() {
		own.recomputesScores = !own.recomputesScores
		next = append(next, own)
	}
	return next
}
