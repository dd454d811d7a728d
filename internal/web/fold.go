package web

import (
	"cmp"
	"strings"
)

// split cuts a name at its runs of digits. There is one more text than numbers.
func split(name string) (texts, numbers []string) {
	for {
		start := strings.IndexAny(name, "0123456789")
		if start < 0 {
			return append(texts, name), numbers
		}
		rest := strings.TrimLeft(name[start:], "0123456789")
		texts, numbers = append(texts, name[:start]), append(numbers, name[start:len(name)-len(rest)])
		name = rest
	}
}

// pattern is equal for names that differ only in their numbers.
func pattern(name string) string {
	texts, _ := split(name)
	return strings.Join(texts, "0")
}

// fold writes names of one pattern as one, with the least and the greatest of
// each number that varies: "layers.{0…31}.w2".
func fold(names []string) string {
	texts, least := split(names[0])
	_, most := split(names[0])
	compare := func(a, b string) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) }
	for _, name := range names[1:] {
		_, numbers := split(name)
		for i, n := range numbers {
			if compare(n, least[i]) < 0 {
				least[i] = n
			} else if compare(n, most[i]) > 0 {
				most[i] = n
			}
		}
	}
	label := texts[0]
	for i, n := range least {
		if n != most[i] {
			n = "{" + n + "…" + most[i] + "}"
		}
		label += n + texts[i+1]
	}
	return label
}
