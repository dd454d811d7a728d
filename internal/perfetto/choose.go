package perfetto

import distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"

// wholeStep is the microbatch of a pass that serves them all.
const wholeStep = -1

// chooseMicrobatches returns those whose events are written, and whether they are all.
// Every stage has the same, so that a microbatch can be followed through the pipeline.
func chooseMicrobatches(t *distattrv1.Timeline, maxEvents int) (chosen map[int32]bool, complete bool) {
	events := map[int32]int{}
	for _, stage := range t.Stages {
		for _, run := range stage.Runs {
			events[run.Microbatch] += len(stage.Passes[run.Pass].Events)
		}
	}
	chosen, complete = map[int32]bool{}, true
	for _, microbatch := range byInterest(t.Microbatches) {
		if events[microbatch] > maxEvents {
			complete = false
			continue
		}
		chosen[microbatch] = true
		maxEvents -= events[microbatch]
	}
	return chosen, complete
}

// byInterest lists the first microbatch, the last and the step's own passes, and then
// the middles of the gaps that are left. For 9 microbatches that is 0 8 -1 4 2 6 1 3 5 7.
func byInterest(count int32) []int32 {
	if count <= 1 {
		return []int32{0, wholeStep}
	}
	order := []int32{0, count - 1, wholeStep}
	for gaps := [][2]int32{{0, count - 1}}; len(gaps) > 0; gaps = gaps[1:] {
		low, high := gaps[0][0], gaps[0][1]
		if middle := low + (high-low)/2; middle > low {
			order = append(order, middle)
			gaps = append(gaps, [2]int32{low, middle}, [2]int32{middle, high})
		}
	}
	return order
}
