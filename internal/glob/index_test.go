package glob

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestIndexAndSetAgreeWithMatch(t *testing.T) {
	r := rand.New(rand.NewPCG(5, 6))
	text := func(pieces ...string) (s string) {
		for range 1 + r.IntN(4) {
			s += pieces[r.IntN(len(pieces))]
		}
		return s
	}
	names := make([]string, 200)
	for i := range names {
		names[i] = text("a", "b", "ab", "é")
	}
	index := NewIndex(names)
	var set Set
	matchedBy := make([][]int, len(names))
	for k := range 20 * scansBeforeSorting {
		source := text("a", "b", "é", "*", "{a,b}", "{,a*}")
		p, err := Compile(nil, source)
		if err != nil {
			t.Fatal(err)
		}
		set.Add(p)
		var want []int
		for i, name := range names {
			if p.Match(nil, name) {
				want, matchedBy[i] = append(want, i), append(matchedBy[i], k)
			}
		}
		if got := index.Find(nil, p); !slices.Equal(got, want) {
			t.Fatalf("%s finds %v, want %v", source, got, want)
		}
	}
	for i, name := range names {
		if got := set.Find(nil, name); !slices.Equal(got, matchedBy[i]) {
			t.Fatalf("%s is matched by %v, want %v", name, got, matchedBy[i])
		}
	}
}
