package naming

import (
	"slices"
	"strings"
)

// This file joins patterns into one, as *.q_proj.weight and *.k_proj.weight into *.{q,k}_proj.weight.

// maxJoined is the length up to which patterns are joined, so that an entry fits on a line.
const maxJoined = 90

// bundles parts patterns into those that read well when joined: they speak of the same layers, and are short.
func bundles(patterns []string) (all [][]string) {
	latest := map[string]int{}
	for _, pattern := range patterns {
		if !isJoinable(pattern) {
			all = append(all, []string{pattern})
			continue
		}
		key := layersOf(pattern)
		i, known := latest[key]
		if known && len(join(append(slices.Clone(all[i]), pattern))) <= maxJoined {
			all[i] = append(all[i], pattern)
			continue
		}
		latest[key] = len(all)
		all = append(all, []string{pattern})
	}
	return all
}

// isJoinable reports whether a pattern's text would mean the same between braces.
func isJoinable(pattern string) bool {
	for _, word := range words(pattern) {
		if word[0] != '{' && strings.ContainsAny(word, ", \t\n") {
			return false
		}
	}
	return true
}

// layersOf returns the start of a pattern that chooses layers, such as "*." or "model.layers.{0..7}.", or "".
func layersOf(pattern string) string {
	all := words(pattern)
	for i, word := range all[:len(all)-1] {
		if (word == "*" || word[0] == '{' || isDigit(word[0])) && all[i+1] == "." {
			return strings.Join(all[:i+2], "")
		}
	}
	return ""
}

// words cuts a pattern into separators, pairs of braces with their contents, and the text between those.
func words(pattern string) (all []string) {
	for pattern != "" {
		end := strings.IndexAny(pattern, "._/{")
		switch {
		case end < 0:
			end = len(pattern)
		case pattern[0] == '{':
			end = strings.IndexByte(pattern, '}') + 1
		case end == 0:
			end = 1
		}
		all = append(all, pattern[:end])
		pattern = pattern[end:]
	}
	return all
}

// join returns one pattern for two or more, with the words that all start and end with outside the braces.
func join(patterns []string) string {
	all := make([][]string, len(patterns))
	for i, pattern := range patterns {
		all[i] = words(pattern)
	}
	// shared reports whether all have the same word at some place, and another besides.
	shared := func(at func(own []string) string) bool {
		return !slices.ContainsFunc(all, func(own []string) bool { return len(own) < 2 || at(own) != at(all[0]) })
	}
	var start, end string
	for shared(func(own []string) string { return own[0] }) {
		start += all[0][0]
		for i, own := range all {
			all[i] = own[1:]
		}
	}
	for shared(func(own []string) string { return own[len(own)-1] }) {
		end = all[0][len(all[0])-1] + end
		for i, own := range all {
			all[i] = own[:len(own)-1]
		}
	}
	options := make([]string, len(all))
	for i, own := range all {
		options[i] = strings.Join(own, "")
	}
	return start + "{" + strings.Join(options, ",") + "}" + end
}
