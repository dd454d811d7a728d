// Package schedule orders the forward and backward passes of a stage's microbatches.
//
// Microbatches go in rounds of at least one for each stage, if there are so many. A round goes
// forwards through each of the stage's chunks in turn, and backwards from the last. For stage 0
// of 2, with 2 chunks and 2 microbatches a and b:
//
//	forwards   a0 b0 a1 b1
//	backwards  a1 b1 a0 b0
package schedule

import "github.com/distattr/distattrd/internal/planfile"

// A Schedule is one stage's.
type Schedule struct {
	Microbatches, Chunks int
	// RoundSize is how many microbatches a round has. Idle ones fill up the last.
	RoundSize int
	// Warmup is how many forward passes the stage makes before it alternates one forward and one backward.
	Warmup int
	// Turns says that each microbatch starts its backward pass here, straight after its last forward one.
	Turns bool
}

// Of returns a stage's schedule. Without a pipeline, there is one stage.
func Of(file *planfile.File, stage int) Schedule {
	s := Schedule{Microbatches: file.Microbatches, Chunks: 1, RoundSize: file.Microbatches, Turns: true}
	p := file.Pipeline
	if p == nil {
		return s
	}
	s.Chunks, s.Warmup = p.Chunks, p.Stages-1-stage
	s.Turns = stage == p.Stages-1 && (!p.GPipe || s.Microbatches == 1)
	if p.Chunks > 1 && !p.GPipe {
		s.RoundSize = p.Stages
		if rounds := max(s.Microbatches/p.Stages, 1); s.Microbatches%rounds == 0 {
			s.RoundSize = s.Microbatches / rounds
		}
		s.Warmup = 2*s.Warmup + (s.Chunks-1)*s.RoundSize
	}
	if p.GPipe || s.Warmup > s.Passes() {
		s.Warmup = s.Passes()
	}
	return s
}

// Shortened returns the schedule with fewer microbatches, by whole rounds if it has several.
func (s Schedule) Shortened(microbatches int) Schedule {
	s.Microbatches, s.RoundSize = microbatches, min(s.RoundSize, microbatches)
	s.Warmup = min(s.Warmup, s.Passes())
	return s
}

// Passes returns the number of forward passes, the idle ones included.
func (s Schedule) Passes() int {
	rounds := (s.Microbatches + s.RoundSize - 1) / s.RoundSize
	return rounds * s.RoundSize * s.Chunks
}

// InFlight returns the most microbatches that the stage holds at once, where a chunk of one counts as a part.
func (s Schedule) InFlight() int { return min((s.Warmup+s.Chunks)/s.Chunks, s.Microbatches) }

// Pass returns the microbatch and the chunk of forward pass k. Backward pass k has the chunks in reverse.
func (s Schedule) Pass(k int) (microbatch, chunk int) {
	round, within := k/(s.RoundSize*s.Chunks), k%(s.RoundSize*s.Chunks)
	return round*s.RoundSize + within%s.RoundSize, within / s.RoundSize
}

// repeatsWithin is how many times the length of its warmup a stage is followed. By then its rounds only repeat.
const repeatsWithin = 4

// Steps returns about how many passes MostHeld follows.
func (s Schedule) Steps() int {
	if s.Chunks == 1 || s.Warmup == s.Passes() {
		return 0
	}
	return min(repeatsWithin*(s.Warmup+1), s.Passes())
}

// MostHeld returns the most that the stage holds between its passes, given what each chunk keeps of one microbatch.
func (s Schedule) MostHeld(kept []int64) (most int64) {
	if s.Steps() == 0 {
		for _, bytes := range kept {
			most += bytes * int64(s.InFlight())
		}
		return most
	}
	var held int64
	for k := range s.Steps() {
		if microbatch, chunk := s.Pass(k); microbatch < s.Microbatches {
			held += kept[chunk]
		}
		most = max(most, held)
		if microbatch, chunk := s.Pass(max(k-s.Warmup, 0)); k >= s.Warmup && microbatch < s.Microbatches {
			held -= kept[s.Chunks-1-chunk]
		}
	}
	return most
}
