// Package glob matches tensor names. In a pattern, * matches any text, dots
// too; {a,b}, {0..7} and {3..127..7} are alternatives; all else stands for itself.
package glob

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
)

// maxAlternatives bounds what a pattern's braces expand to.
const maxAlternatives = 4096

// A Pattern is the literal pieces between the stars, for each alternative.
type Pattern [][]string

// Compile reads a pattern.
func Compile(work *budget.Meter, text string) (Pattern, error) {
	alternatives, err := Expand(work, text)
	p := make(Pattern, len(alternatives))
	for i, a := range alternatives {
		work.Hold(budget.Patterns, 100+16*strings.Count(a, "*"))
		p[i] = strings.Split(a, "*")
	}
	return p, err
}

// Expand returns a pattern's alternatives in order, with their stars.
func Expand(work *budget.Meter, text string) ([]string, error) {
	if text == "" || len(text) > 4096 {
		return nil, fmt.Errorf("pattern %.80q must have 1 to 4096 bytes", text)
	}
	var done []string
	for todo := []string{text}; len(todo) > 0; {
		next := todo[len(todo)-1]
		todo = todo[:len(todo)-1]
		head, options, tail, ok := firstBraces(next)
		if !ok {
			return nil, fmt.Errorf("pattern %q has unbalanced braces", text)
		}
		work.Spend(budget.Patterns, 100+2*len(next)+(100+len(next))*len(options))
		if options == nil {
			work.Hold(budget.Patterns, 32+len(next))
			done = append(done, next)
		}
		if len(done)+len(todo)+len(options) > maxAlternatives {
			return nil, fmt.Errorf("pattern %q has more than the limit of %d alternatives", text, maxAlternatives)
		}
		for _, option := range slices.Backward(options) {
			todo = append(todo, head+option+tail)
		}
	}
	return done, nil
}

func firstBraces(text string) (head string, options []string, tail string, ok bool) {
	depth, start := 0, 0
	for i, c := range []byte(text) {
		switch {
		case c == '{':
			depth++
			if depth == 1 {
				head, start = text[:i], i+1
			}
		case c == ',' && depth == 1:
			options, start = appendOption(options, text[start:i]), i+1
		case c == '}':
			depth--
			if depth <= 0 {
				return head, appendOption(options, text[start:i]), text[i+1:], depth == 0
			}
		}
	}
	return "", nil, "", depth == 0
}

func appendOption(options []string, option string) []string {
	option = strings.TrimSpace(option)
	low, rest, _ := strings.Cut(option, "..")
	high, stride, stepped := strings.Cut(rest, "..")
	if !stepped {
		stride = "1"
	}
	first, err1 := strconv.ParseUint(low, 10, 31)
	last, err2 := strconv.ParseUint(high, 10, 31)
	step, err3 := strconv.ParseUint(stride, 10, 31)
	if err1 != nil || err2 != nil || err3 != nil || last < first || step == 0 {
		return append(options, option)
	}
	for n := first; n <= last && len(options) <= maxAlternatives; n += step {
		options = append(options, strconv.FormatUint(n, 10))
	}
	return options
}

// Match reports whether the whole of any of the names matches.
func (p Pattern) Match(work *budget.Meter, names ...string) bool {
	for _, name := range names {
		for _, pieces := range p {
			if match(work, pieces, name, nil) {
				return true
			}
		}
	}
	return false
}

// Capture is Match, and also returns what each star matched.
func (p Pattern) Capture(work *budget.Meter, name string) ([]string, bool) {
	for _, pieces := range p {
		if stars := []string{}; match(work, pieces, name, &stars) {
			return stars, true
		}
	}
	return nil, false
}

func match(work *budget.Meter, pieces []string, name string, stars *[]string) bool {
	work.Spend(budget.Patterns, 15+len(name)/16)
	if len(pieces) == 1 {
		return name == pieces[0]
	}
	name, ok := strings.CutSuffix(name, pieces[len(pieces)-1])
	if !ok {
		return false
	}
	name, ok = strings.CutPrefix(name, pieces[0])
	if !ok {
		return false
	}
	for _, piece := range pieces[1 : len(pieces)-1] {
		work.Spend(budget.Patterns, 20+len(name))
		var before string
		before, name, ok = strings.Cut(name, piece)
		if !ok {
			return false
		}
		if stars != nil {
			*stars = append(*stars, before)
		}
	}
	if stars != nil {
		*stars = append(*stars, name)
	}
	return true
}

// Fragment returns the first alternative's longest literal piece, to search for near misses.
func (p Pattern) Fragment() string {
	return slices.MaxFunc(p[0], func(a, b string) int { return len(a) - len(b) })
}
