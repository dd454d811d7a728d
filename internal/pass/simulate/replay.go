package simulate

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/schedule"
	"github.com/distattr/distattrd/internal/sharded"
)

// This file runs the stages' passes in the order of their schedules. A pass starts once its
// stage is free, and the same microbatch has been through the chunk before.

// A step is replayed in full if it has at most maxPasses forward passes, or minRounds rounds of microbatches.
const (
	maxPasses = 1 << 14
	minRounds = 8
)

// maxReplayed bounds the passes of one replay, forwards and backwards.
const maxReplayed = 1 << 22

func replayStep(work *budget.Meter, in *Input, stages []*stage) (*Result, error) {
	orders := make([]schedule.Schedule, len(stages))
	for s := range orders {
		orders[s] = schedule.Of(in.File, s)
	}
	// A long step only repeats its middle, so it takes what a short one does, and as much for each further round.
	count, round := in.File.Microbatches, len(stages)
	if orders[0].Chunks > 1 && orders[0].RoundSize < count {
		round = orders[0].RoundSize
	}
	rounds := max(maxPasses/(len(stages)*orders[0].Chunks*round), minRounds)
	left := max(count/round-rounds, 0)
	result, err := replay(work, stages, orders, count-left*round, in.Detailed)
	if err != nil || left == 0 {
		return result, err
	}
	shorter, err := replay(work, stages, orders, result.Microbatches-rounds/2*round, false)
	if err != nil {
		return nil, err
	}
	times := float64(left) / float64(rounds/2)
	result.Seconds += times * (result.Seconds - shorter.Seconds)
	result.Busy.add(result.Busy, times)
	result.Busy.add(shorter.Busy, -times)
	return result, nil
}

// A runner is one stage during a replay.
type runner struct {
	// stage is a copy, since each replay adds to its reduce pass.
	stage
	schedule.Schedule
	runs []PassRun
	// forwards and backwards count the passes so far.
	forwards, backwards int
	// free is when it can start the next. The sums that it has started end at summed, and the sends at sent.
	free, summed, sent float64
	busy               Split
}

type replayer struct {
	runners  []*runner
	detailed bool
	// arrival holds, by phase, part of the model and microbatch, when what that pass sends has arrived. -1 is not yet.
	arrival [Backward + 1][][]float64
}

// replay runs a step of so many microbatches.
func replay(
	work *budget.Meter, stages []*stage, orders []schedule.Schedule, count int, detailed bool,
) (*Result, error) {
	r := &replayer{detailed: detailed}
	for s, own := range stages {
		r.runners = append(r.runners, &runner{stage: *own, Schedule: orders[s].Shortened(count)})
	}
	parts := len(stages) * orders[0].Chunks
	if passes := 2 * parts * count; passes > maxReplayed {
		return nil, fmt.Errorf("%w: timing this pipeline takes %d passes, over the limit of %d; "+
			"use fewer stages, chunks or microbatches", sharded.ErrTooLarge, passes, maxReplayed)
	}
	work.Hold(budget.Ranks, 64*parts*count)
	work.Spend(budget.Ranks, 100*len(stages)*(r.runners[0].Passes()+len(stages)))
	for phase := range r.arrival {
		for range parts {
			r.arrival[phase] = append(r.arrival[phase], slices.Repeat([]float64{-1}, count))
		}
	}
	for slices.ContainsFunc(r.runners, (*runner).hasMore) {
		work.Spend(budget.Ranks, 20*len(stages))
		advanced := false
		for s, own := range r.runners {
			for own.hasMore() && r.advance(s) {
				advanced = true
			}
		}
		if !advanced {
			return nil, errors.New("internal error: the pipeline's stages wait for each other")
		}
	}
	result := &Result{Microbatches: count, Seconds: r.finish()}
	result.ShownSeconds = result.Seconds
	for _, own := range r.runners {
		result.Busy.add(own.busy, 1/float64(len(stages)))
		result.Stages = append(result.Stages, Stage{Passes: own.passes, Runs: own.runs})
	}
	return result, nil
}

func (r *runner) trains() bool { return r.backward != nil }

func (r *runner) hasMore() bool {
	return r.forwards < r.Passes() || r.trains() && r.backwards < r.Passes()
}

// advance runs stage s's next pass, and reports false if that has to wait.
func (r *replayer) advance(s int) bool {
	own := r.runners[s]
	phase, count := Forward, &own.forwards
	if own.trains() && (own.forwards == own.Passes() || own.forwards-own.backwards > own.Warmup) {
		phase, count = Backward, &own.backwards
	}
	microbatch, chunk := own.Pass(*count)
	if microbatch >= own.Microbatches {
		*count++ // it only fills up the last round
		return true
	}
	passes, toEarlier := own.forward, -1
	if phase == Backward {
		passes, toEarlier, chunk = own.backward, 1, own.Chunks-1-chunk
	}
	if phase == Backward && microbatch == own.Microbatches-1 {
		passes = own.lastBackward
	}
	part, start := chunk*len(r.runners)+s, own.free
	if earlier := part + toEarlier; earlier >= 0 && earlier < len(r.arrival[phase]) {
		arrival := r.arrival[phase][earlier][microbatch]
		if arrival < 0 {
			return false
		}
		start = max(start, arrival)
	}
	pass := r.run(own, PassRun{Pass: passes[chunk], Microbatch: microbatch, Start: start})
	arrival := start + pass.sendsFrom
	if pass.sending > 0 {
		own.sent = max(own.sent, arrival) + pass.sending
		arrival = own.sent
	}
	r.arrival[phase][part][microbatch] = arrival
	if pass.summing > 0 {
		own.summed = max(max(own.summed, start)+pass.summing, own.free+pass.overrun)
	}
	*count++
	return true
}

func (r *replayer) run(own *runner, run PassRun) *Pass {
	pass := &own.passes[run.Pass]
	own.free = run.Start + pass.Total()
	own.busy.add(pass.Split, 1)
	if r.detailed && pass.Total() > 0 {
		own.runs = append(own.runs, run)
	}
	return pass
}

// finish sums the gradients and runs the optimiser, and returns the end of the step.
// No stage updates before all have their gradients, since those are clipped by one norm.
func (r *replayer) finish() (end float64) {
	for _, own := range r.runners {
		if own.trains() {
			own.passes = slices.Clone(own.passes)
			own.passes[own.reduce].Communication += max(own.summed-own.free, 0)
			r.run(own, PassRun{Pass: own.reduce, Microbatch: -1, Start: own.free})
		}
		end = max(end, own.free)
	}
	start := end
	for _, own := range r.runners {
		if own.trains() {
			r.run(own, PassRun{Pass: own.optimizer, Microbatch: -1, Start: start})
		}
		end = max(end, own.free)
	}
	return end
}
