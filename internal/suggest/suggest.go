// Package suggest finds the names nearest to a misspelt one, for error messages.
package suggest

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
)

// These bound the cost of a hint: the bytes of a name that count, and the names that are looked at.
const (
	compared   = 96
	considered = 30_000
)

// Hint returns ` (nearest: "a", "b")`, or "" if there are no names.
func Hint(wanted string, names []string) string {
	return hint(nil, wanted, names, false)
}

// HintAmong is Hint for as many names as a program has.
func HintAmong(work *budget.Meter, wanted string, names []string) string {
	return hint(work, wanted, names, false)
}

// HintWithin is HintAmong for a fragment that may stand anywhere in a name.
func HintWithin(work *budget.Meter, fragment string, names []string) string {
	return hint(work, fragment, names, true)
}

func hint(work *budget.Meter, wanted string, names []string, within bool) string {
	type scored struct {
		name string
		cost int
	}
	if len(names) == 0 {
		return ""
	}
	names = names[:min(len(names), considered)]
	all := make([]scored, len(names))
	row := make([]int, compared+1)
	for i, name := range names {
		work.Spend(budget.Names, 200+2*len(tail(wanted))*len(tail(name)))
		all[i] = scored{name, distance(tail(wanted), tail(name), within, row)}
	}
	slices.SortStableFunc(all, func(a, b scored) int { return cmp.Compare(a.cost, b.cost) })
	var best []string
	for _, s := range all[:min(3, len(all))] {
		if s.cost <= all[0].cost+1 {
			best = append(best, strconv.Quote(s.name))
		}
	}
	return " (nearest: " + strings.Join(best, ", ") + ")"
}

func tail(s string) string { return s[max(0, len(s)-compared):] }

// distance is the edit distance from a to b, or if within, to b's closest substring.
func distance(a, b string, within bool, row []int) int {
	row = row[:len(b)+1]
	for j := range row {
		row[j] = j
		if within {
			row[j] = 0
		}
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	if within {
		return slices.Min(row)
	}
	return row[len(b)]
}
