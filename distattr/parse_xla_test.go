package distattr_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/mesh"
)

// An explicit list of devices is checked one device at a time, so it serves as the reference for
// the arithmetic that reads an iota order.
func TestXLAIotaAgreesWithItsList(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 2))
	factors := func(n, count int) []int {
		sizes := make([]int, count)
		for i := range count - 1 {
			for sizes[i] = 1 + r.IntN(n); n%sizes[i] != 0; {
				sizes[i] = 1 + r.IntN(n)
			}
			n /= sizes[i]
		}
		sizes[count-1] = n
		return sizes
	}
	text := func(list []int) string { return strings.ReplaceAll(strings.Trim(fmt.Sprint(list), "[]"), " ", ",") }
	accepted := 0
	const cases = 5000
	for range cases {
		n := []int{8, 12, 16, 24, 36}[r.IntN(5)]
		sizes, grid, shape := factors(n, 3), factors(n, 3), factors(n, 3)
		m := mesh.MustParse(fmt.Sprintf("a=%d,b=%d,c=%d", sizes[0], sizes[1], sizes[2]))
		order, steps := r.Perm(3), []int{shape[1] * shape[2], shape[2], 1}
		var devices []int
		for i := range shape[order[0]] {
			for j := range shape[order[1]] {
				for k := range shape[order[2]] {
					devices = append(devices, i*steps[order[0]]+j*steps[order[1]]+k*steps[order[2]])
				}
			}
		}
		iota := fmt.Sprintf("{devices=[%s]<=[%s]T(%s) last_tile_dim_replicate}", text(grid), text(shape), text(order))
		got, err := distattr.Parse(iota, m, 2)
		want, listErr := distattr.Parse(fmt.Sprintf("{devices=[%s]%s last_tile_dim_replicate}", text(grid), text(devices)), m, 2)
		if (err == nil) != (listErr == nil) || got.Text(m) != want.Text(m) {
			t.Fatalf("%s on %s: got %s, %v; its list gives %s, %v", iota, m, got.Text(m), err, want.Text(m), listErr)
		}
		if err == nil {
			accepted++
		}
	}
	if accepted < cases/4 || accepted == cases {
		t.Errorf("%d of %d cases are accepted", accepted, cases)
	}
}
