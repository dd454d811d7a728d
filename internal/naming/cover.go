package naming

import (
	"slices"
	"strconv"
	"strings"
)

// This file finds patterns for names that differ only in their numbers.

// A numbered name is text and numbers in turn: layers.3.w is "layers.", 3 and ".w".
type numbered struct {
	// texts has one more entry than numbers.
	texts   []string
	numbers []int
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

func isLetter(c byte) bool { return 'a' <= c && c <= 'z' || 'A' <= c && c <= 'Z' }

// split finds the numbers that count layers or ops. Those in conv2d and in w1.weight are part of a word.
func split(name string) numbered {
	var out numbered
	text := 0
	for start := 0; start < len(name); start++ {
		end := start
		for end < len(name) && isDigit(name[end]) {
			end++
		}
		if end == start {
			continue
		}
		inWord := start > 0 && isLetter(name[start-1]) && (end < len(name) || strings.Contains(name, "."))
		spelledPlainly := end-start <= 9 && (name[start] != '0' || end-start == 1)
		if spelledPlainly && !inWord {
			number, _ := strconv.Atoi(name[start:end])
			out.texts = append(out.texts, name[text:start])
			out.numbers = append(out.numbers, number)
			text = end
		}
		start = end
	}
	out.texts = append(out.texts, name[text:])
	return out
}

// template returns the name with a star for each number.
func (n numbered) template() string { return strings.Join(n.texts, "*") }

// cover returns patterns that pass a trial, and that match as many of the names as can be.
// One that matches names by their ends has at least so many of their dotted parts, if they have so many.
func cover(names []string, parts int, try trial) (patterns []string) {
	var templates []string
	families := map[string][]numbered{}
	for _, name := range names {
		if strings.ContainsAny(name, "{}*") {
			continue
		}
		n := split(name)
		template := n.template()
		if families[template] == nil {
			templates = append(templates, template)
		}
		families[template] = append(families[template], n)
	}
	seen := map[string]bool{}
	for _, template := range templates {
		for _, pattern := range coverFamily(families[template], parts, try) {
			if !seen[pattern] {
				seen[pattern] = true
				patterns = append(patterns, pattern)
			}
		}
	}
	return patterns
}

// coverFamily is cover for the names of one template.
func coverFamily(family []numbered, parts int, try trial) []string {
	for _, pattern := range starred(family, parts) {
		if len(try(pattern)) > 0 {
			return []string{pattern}
		}
	}
	slices.SortFunc(family, func(a, b numbered) int { return slices.Compare(a.numbers, b.numbers) })
	return coverExactly(family, try)
}

// starred returns a family's patterns with stars, the shortest first:
// *.q_proj.weight, *.self_attn.q_proj.weight and model.layers.*.self_attn.q_proj.weight.
func starred(family []numbered, parts int) (patterns []string) {
	first := family[0]
	if len(first.numbers) == 0 {
		return nil
	}
	end := first.texts[len(first.numbers)]
	parts = min(parts, strings.Count(end, "."))
	for i := len(end) - 1; i >= 0; i-- {
		if end[i] != '.' {
			continue
		}
		parts--
		if parts <= 0 && (i > 0 || len(patterns) > 0 || !isGeneric(end)) {
			patterns = append(patterns, "*"+end[i:])
		}
	}
	if len(family) > 1 {
		patterns = append(patterns, first.template())
	}
	return patterns
}

// isGeneric reports whether the end of a name would tell a reader nothing of which tensors are meant.
func isGeneric(end string) bool { return end == ".weight" || end == ".bias" }

// coverExactly lists a sorted family's numbers. It halves the family until a
// pattern is within glob's limits, and leaves out the names that fail their trials.
func coverExactly(family []numbered, try trial) []string {
	patterns := listed(family, 0)
	if !slices.ContainsFunc(patterns, func(pattern string) bool { return len(try(pattern)) == 0 }) {
		return patterns
	}
	if len(family) == 1 {
		return nil
	}
	half := len(family) / 2
	return append(coverExactly(family[:half], try), coverExactly(family[half:], try)...)
}

// listed returns patterns for exactly what follows number i-1 in a sorted family's names.
func listed(family []numbered, i int) (patterns []string) {
	text := family[0].texts[i]
	if i == len(family[0].numbers) {
		return []string{text}
	}
	var ends []string
	numbers := map[string][]int{}
	for len(family) > 0 {
		number, count := family[0].numbers[i], 1
		for count < len(family) && family[count].numbers[i] == number {
			count++
		}
		for _, end := range listed(family[:count], i+1) {
			if numbers[end] == nil {
				ends = append(ends, end)
			}
			numbers[end] = append(numbers[end], number)
		}
		family = family[count:]
	}
	for _, end := range ends {
		patterns = append(patterns, text+ranges(numbers[end])+end)
	}
	return patterns
}

// stepsTried is how many of the following numbers are tried as the second of a range. So many ranges can interleave.
const stepsTried = 32

// ranges writes distinct, ascending numbers as in 5, {0..15} or {3..127..7,5..129..7,200}.
func ranges(numbers []int) string {
	if len(numbers) == 1 {
		return strconv.Itoa(numbers[0])
	}
	used := make([]bool, len(numbers))
	// run returns the places of the unused numbers that go up by step from place i.
	run := func(i, step int, places []int) []int {
		for found := true; found && !used[i]; {
			places = append(places, i)
			next, ok := slices.BinarySearch(numbers[i:], numbers[i]+step)
			i, found = i+next, ok
		}
		return places
	}
	var options []string
	var best, tried []int
	for i, first := range numbers {
		if used[i] {
			continue
		}
		best = append(best[:0], i)
		for _, second := range numbers[i+1 : min(i+1+stepsTried, len(numbers))] {
			tried = run(i, second-first, tried[:0])
			if len(tried) > max(len(best), 2) {
				best, tried = tried, best
			}
		}
		for _, place := range best {
			used[place] = true
		}
		options = append(options, rangeText(first, numbers[best[len(best)-1]], len(best)))
	}
	return "{" + strings.Join(options, ",") + "}"
}

// InOrder writes numbers as alternatives that come in the same order, as in 5 or {1,2..14..4}.
func InOrder(numbers []int) string {
	if len(numbers) == 1 {
		return strconv.Itoa(numbers[0])
	}
	var options []string
	for len(numbers) > 0 {
		count := 1
		for count < len(numbers) && numbers[count]-numbers[count-1] == max(numbers[1]-numbers[0], 1) {
			count++
		}
		if count == 2 {
			count = 1
		}
		options, numbers = append(options, rangeText(numbers[0], numbers[count-1], count)), numbers[count:]
	}
	return "{" + strings.Join(options, ",") + "}"
}

// rangeText writes count numbers that are evenly spaced from first to last.
func rangeText(first, last, count int) string {
	text := strconv.Itoa(first)
	if count > 1 {
		text += ".." + strconv.Itoa(last)
	}
	if last-first >= count {
		text += ".." + strconv.Itoa((last-first)/(count-1))
	}
	return text
}
