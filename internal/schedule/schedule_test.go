package schedule_test

import (
	"slices"
	"testing"

	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/schedule"
)

// A pass is of one part of the model, counted over all stages.
type pass struct {
	microbatch, part int
	backward         bool
}

func passesOf(file *planfile.File, stage int) (passes []pass) {
	s, stages := schedule.Of(file, stage), file.Pipeline.Stages
	all := s.Passes()
	for k := range all + s.Warmup {
		if k < all {
			microbatch, chunk := s.Pass(k)
			passes = append(passes, pass{microbatch, chunk*stages + stage, false})
		}
		if k >= s.Warmup {
			microbatch, chunk := s.Pass(k - s.Warmup)
			passes = append(passes, pass{microbatch, (s.Chunks-1-chunk)*stages + stage, true})
		}
	}
	return slices.DeleteFunc(passes, func(p pass) bool { return p.microbatch >= s.Microbatches })
}

// finished runs each stage's passes as far as those that they wait for allow, and returns how many were run.
func finished(waiting [][]pass, parts int) int {
	done := map[pass]bool{}
	ready := func(p pass) bool {
		if p.backward {
			return done[pass{p.microbatch, p.part, false}] && (p.part == parts-1 || done[pass{p.microbatch, p.part + 1, true}])
		}
		return p.part == 0 || done[pass{p.microbatch, p.part - 1, false}]
	}
	for before := -1; before < len(done); {
		before = len(done)
		for stage := range waiting {
			for ; len(waiting[stage]) > 0 && ready(waiting[stage][0]); waiting[stage] = waiting[stage][1:] {
				done[waiting[stage][0]] = true
			}
		}
	}
	return len(done)
}

func mostHeld(passes []pass, stages int, kept []int64) (most int64) {
	var held int64
	for _, p := range passes {
		if p.backward {
			held -= kept[p.part/stages]
		} else {
			held += kept[p.part/stages]
		}
		most = max(most, held)
	}
	return most
}

func TestEverySmallPipelineEndsAndHoldsWhatItSays(t *testing.T) {
	for n := range 6 * 4 * 30 * 2 {
		p := &planfile.Pipeline{Stages: 1 + n%6, Chunks: 1 + n/6%4, GPipe: n >= 6*4*30}
		file := &planfile.File{Pipeline: p, Microbatches: 1 + n/24%30}
		kept := []int64{3, 1, 7, 20}[:p.Chunks]
		var all [][]pass
		for stage := range p.Stages {
			all = append(all, passesOf(file, stage))
			if got, want := schedule.Of(file, stage).MostHeld(kept), mostHeld(all[stage], p.Stages, kept); got != want {
				t.Errorf("%v with %d microbatches: stage %d holds %d, but says %d", p, file.Microbatches, stage, want, got)
			}
		}
		if got, want := finished(all, p.Stages*p.Chunks), 2*p.Stages*p.Chunks*file.Microbatches; got != want {
			t.Errorf("%v with %d microbatches: only %d of %d passes can run", p, file.Microbatches, got, want)
		}
	}
}
