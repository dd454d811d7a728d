package symbols_test

import (
	"math/rand/v2"
	"strconv"
	"testing"

	"github.com/distattr/distattrd/internal/symbols"
)

func TestFindInAnyOrder(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for n := range 40 {
		table := symbols.New(n)
		for i := range n {
			if !table.Add(strconv.Itoa(i)) {
				t.Fatalf("%d is new", i)
			}
		}
		for range 2000 {
			i := rng.IntN(n + 2)
			want := int32(i)
			if i >= n {
				want = -1
			}
			if got := table.Find(strconv.Itoa(i)); got != want {
				t.Fatalf("among %d names, %d was found at %d", n, i, got)
			}
		}
		if n > 0 && table.Add("0") {
			t.Error("a repeated name passed as new")
		}
	}
}
