package search

import (
	"slices"
	"sort"
)

// This file deals a model's blocks to the parts of a pipeline.

// maxChunks is the most that the search gives a stage.
const maxChunks = 8

// chunkCounts lists the chunks that each of so many stages may have.
func (j *job) chunkCounts(stages int) (counts []int) {
	stated := j.probe.File.Pipeline
	for chunks := 1; chunks <= max(maxChunks, int(j.Spec.Pipeline.GetChunks())); chunks++ {
		isFree := chunks == 1 || stages > 1 && j.trains && !j.joint
		if stated != nil && j.Spec.Pipeline.Chunks != nil {
			isFree = chunks == stated.Chunks
		}
		if j.splits > 0 {
			isFree = stages > 1 && stages*chunks == j.splits+1 && (isFree || j.Spec.Pipeline.Chunks == nil)
		}
		if isFree && stages*chunks <= max(len(j.blocks), 1) {
			counts = append(counts, chunks)
		}
	}
	return counts
}

// split returns the first block of each part, and then the number of blocks, so that the slowest stage is about as fast
// as it can be. Where it can choose, it spares the first stages, which hold the most microbatches.
func split(seconds []float64, stages, chunks int) []int {
	if chunks == 1 {
		return splitEvenly(seconds, stages)
	}
	// The first and the last block are the ends of the first and the last part. The others count as alike.
	parts, last := stages*chunks, len(seconds)-1
	counts, loads := slices.Repeat([]int{1}, parts), make([]float64, stages)
	var usual float64
	for _, own := range seconds[1:last] {
		usual += own / float64(last-1)
	}
	for stage := range loads {
		loads[stage] = float64(chunks) * usual
	}
	loads[0] += seconds[0] - usual
	loads[stages-1] += seconds[last] - usual
	weight := func(part int) float64 {
		switch own := float64(counts[part]) * usual; part {
		case 0:
			return own + seconds[0] - usual
		case parts - 1:
			return own + seconds[last] - usual
		default:
			return own
		}
	}
	for range len(seconds) - parts {
		lightest := parts - 1
		for part := parts - 2; part >= 0; part-- {
			lighter := loads[lightest%stages] - loads[part%stages]
			if lighter > usual/1000 || lighter > -usual/1000 && weight(part) < weight(lightest)-usual/1000 {
				lightest = part
			}
		}
		counts[lightest]++
		loads[lightest%stages] += usual
	}
	starts := []int{0}
	for part, count := range counts {
		starts = append(starts, starts[part]+count)
	}
	return starts
}

// splitEvenly is split for one chunk, and is exact.
func splitEvenly(seconds []float64, stages int) []int {
	const steps = 1 << 20
	var total float64
	for _, own := range seconds {
		total += own
	}
	// fill gives each stage from the last as much as it can take, and leaves a block for each before it.
	fill := func(most float64) (starts []int, ok bool) {
		starts = make([]int, stages+1)
		starts[stages] = len(seconds)
		for stage := stages - 1; stage >= 0; stage-- {
			start := starts[stage+1] - 1
			load := seconds[start]
			for start > stage && load+seconds[start-1] <= most {
				start--
				load += seconds[start]
			}
			starts[stage] = start
			if load > most {
				return nil, false
			}
		}
		return starts, starts[0] == 0
	}
	limit := func(step int) float64 { return total * float64(step+1) / steps }
	starts, _ := fill(limit(sort.Search(steps, func(step int) bool {
		_, ok := fill(limit(step))
		return ok
	})))
	return starts
}
