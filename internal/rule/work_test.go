package rule_test

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/rule"
)

// The twin goes through the mask.
func TestSeenShareAgreesWithTheMask(t *testing.T) {
	random := rand.New(rand.NewPCG(16, 2))
	for range 500 {
		queries := 2 + random.Int64N(20)
		a := &rule.Attention{Keys: queries + random.Int64N(10), Causal: true}
		a.Window = random.Int64N(a.Keys)
		split := 1 + random.Int64N(queries-1)
		held := []distattr.Range{{Start: random.Int64N(split), Stop: split}, {Start: split + random.Int64N(queries-split), Stop: queries}}
		var seen, counted float64
		for _, r := range held {
			for query := r.Start; query < r.Stop; query++ {
				position := a.Keys - queries + query
				for key := range a.Keys {
					if key <= position && (a.Window == 0 || key > position-a.Window) {
						seen++
					}
					if a.Window == 0 || key < a.Window {
						counted++
					}
				}
			}
		}
		a.Queries = []int{0}
		r := rule.Rule{Factors: []rule.Factor{{Size: queries}}, Attention: a}
		if got := r.SeenShare(held); math.Abs(got-seen/counted) > 1e-12 {
			t.Fatalf("%+v with %v of %d queries: got %v, want %v", *a, held, queries, got, seen/counted)
		}
	}
}
