package cost_test

import (
	"slices"
	"testing"

	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/mesh"
)

func TestRatesAreFoundByName(t *testing.T) {
	model := cost.NewModel(mesh.MustParse("pp=2,dp=2,tp=2"), map[int]float64{0: 5, 2: 100}, 3)
	for axes, want := range map[string]cost.Rates{"pp=1,dp=2,tp=2": {5, 3, 100}, "tp=4,other=2": {100, 3, 3}} {
		if got := model.On(mesh.MustParse(axes)); !slices.Equal(got, want) {
			t.Errorf("on %s: got %v, want %v", axes, got, want)
		}
	}
	stage := mesh.MustParse("pp=1,dp=2,tp=2")
	if got := model.On(stage).SendTo(stage); got != 5 {
		t.Errorf("a send between stages has the rate %v, want that of pp", got)
	}
}

func TestWithoutRatesACostIsBytes(t *testing.T) {
	var model cost.Model
	spent := cost.Of(4096, model.On(mesh.MustParse("x=2")).Of(0))
	if spent != 4096 || model.Seconds(spent) != 0 || model.Cost(4096, 0) != spent {
		t.Errorf("4096 bytes cost %v, and take %v seconds", spent, model.Seconds(spent))
	}
}

func TestScoresCompareFieldByField(t *testing.T) {
	ascending := []cost.Score{
		{OutputBytes: 1},
		{OutputBytes: 2},
		{Price: cost.Price{Cost: 1, Calls: 1}, OutputBytes: 1},
		// It costs the same as the one before, but for rounding.
		{Price: cost.Price{Cost: 1 - 1e-15, Calls: 2}},
		{Price: cost.Price{Cost: 2, Calls: 1}},
		{DropsCut: true},
		{Weights: 1},
		{Broken: 1},
	}
	for i, a := range ascending {
		for j, b := range ascending {
			if a.Less(b) != (i < j) {
				t.Errorf("%+v.Less(%+v) is %v", a, b, a.Less(b))
			}
		}
	}
}
