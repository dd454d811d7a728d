package gpu

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestIndexAgreesWithASortedList(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	size := func() int64 { return blockAlignment * (1 + rng.Int64N(1<<rng.IntN(49))) }
	var x index
	var list []*node
	for at := range Ptr(5000) {
		switch rng.IntN(5) {
		case 0:
			want, request := (*node)(nil), size()
			if i := slices.IndexFunc(list, func(n *node) bool { return n.size >= request }); i >= 0 {
				want = list[i]
				list = slices.Delete(list, i, i+1)
			}
			if got := x.takeBestFit(request); got != want {
				t.Fatalf("best fit for %d: got %+v, want %+v", request, got, want)
			}
		case 1:
			if len(list) > 0 {
				i := rng.IntN(len(list))
				x.remove(list[i])
				list = slices.Delete(list, i, i+1)
			}
		default:
			// Addresses rise, so among equal sizes the new node comes last.
			n := &node{at: at, size: size()}
			x.insert(n)
			i := slices.IndexFunc(append(list, n), func(o *node) bool { return o.size > n.size || o == n })
			list = slices.Insert(list, i, n)
		}
	}
	slices.Reverse(list)
	if !slices.Equal(x.largest(len(list)+1), list) || !slices.Equal(x.largest(7), list[:7]) {
		t.Error("the largest nodes are wrong")
	}
}
