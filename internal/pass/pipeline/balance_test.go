package pipeline

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func loadsOf(uses []use, firsts []int) []int64 {
	loads := make([]int64, len(firsts)+1)
	for i, u := range uses {
		stage, starts := slices.BinarySearch(firsts, i)
		if starts {
			stage++
		}
		loads[stage] += u.load
	}
	return loads
}

func TestALargeHeadLeavesTheOtherStagesEven(t *testing.T) {
	uses := append(slices.Repeat([]use{{load: 10}}, 8), use{load: 40})
	if got := loadsOf(uses, balance(nil, uses, 5, true)); !slices.Equal(got, []int64{20, 20, 20, 20, 40}) {
		t.Errorf("the stages have the loads %v", got)
	}
}

func TestSpreadingNeverMakesTheHeaviestStageHeavier(t *testing.T) {
	random := rand.New(rand.NewPCG(16, 3))
	for range 2000 {
		uses := make([]use, 1+random.IntN(12))
		for i := range uses {
			uses[i] = use{load: random.Int64N(4) * random.Int64N(30), crossing: random.Int64N(3)}
		}
		stages := 1 + random.IntN(len(uses))
		even, greedy := balance(nil, uses, stages, true), balance(nil, uses, stages, false)
		distinct := slices.Compact(slices.Concat([]int{0}, even, []int{len(uses)}))
		if !slices.IsSorted(distinct) || len(distinct) != stages+1 || slices.Max(loadsOf(uses, even)) > slices.Max(loadsOf(uses, greedy)) {
			t.Fatalf("%+v is split before %v, and greedily before %v", uses, even, greedy)
		}
	}
}
