package search

import (
	"cmp"
	"math"
	"slices"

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

// listShapes returns, in order, all that can be repeated over so many devices.
func (j *job) listShapes(devices int64) (shapes []shape) {
	batches := localBatches(cmp.Or(j.Spec.GetGlobalBatch(), maxLocalBatch))
	switch {
	case j.batch != 0:
		batches = divisors(j.batch)
	case j.Spec.GlobalBatch == nil && !j.Throughput:
		batches = []int64{1}
	}
	for _, tensor := range divisors(devices) {
		for _, context := range divisors(gcd(devices/tensor, max(j.sequence, 1))) {
			if tensor > maxTensorWays && len(shapes) > 0 || context > 1 && j.sequence/context < minLocalSequence {
				continue
			}
			for _, experts := range divisors(gcd(devices/tensor/context, max(j.experts, 1))) {
				for _, batch := range batches {
					own := shape{sizes: [4]int64{tensor, context, experts, batch}}
					if len(j.stageCounts(own, devices)) > 0 {
						shapes = append(shapes, own)
					}
				}
			}
		}
	}
	return shapes
}

// stageCounts lists the lengths of pipeline with which a shape fills the devices, and its microbatches add up.
func (j *job) stageCounts(own shape, devices int64) (counts []int) {
	for _, stages := range divisors(devices / own.ranks()) {
		if stages > int64(max(len(j.blocks), 1)) {
			break
		}
		batch := own.batchOver(devices / own.ranks() / stages)
		addsUp := (j.batch == 0 || j.batch == batch) && j.microbatches(batch, int(stages)) > 0
		if addsUp && len(j.chunkCounts(int(stages))) > 0 {
			counts = append(counts, int(stages))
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
	return (j.trains || j.joint) && own.sizes[tensorWays] > 1
}

// neighbours returns the shapes that are one step from another in some respect.
func (j *job) neighbours(shapes []shape, from shape) (next []shape) {
	for k, size := range from.sizes {
		for _, sign := range []int{1, -1} {
			differs := func(s shape) bool { return cmp.Compare(s.sizes[k], size) == sign }
			own, found := nearest(shapes, from.sizes, differs)
			if found {
				own.cutsActivations = j.savesByCutting(own) && (from.cutsActivations || !j.savesByCutting(from))
				own.recomputesScores = from.recomputesScores
				next = append(next, own)
			}
		}
	}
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
