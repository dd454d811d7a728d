package hf

import (
	"regexp"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
)

const (
	maxWildcards     = 1024
	maxPatternLength = 512
)

// modulePatterns holds a quantiser's list of modules. Each tool has a syntax of its own, and this takes them all:
// a run of whole parts of a path, such as "mlp.gate", with * for any text; or a regular expression.
type modulePatterns struct {
	work      *budget.Meter
	plain     map[string]bool
	wildcards []*regexp.Regexp
	// steps is the cost of trying all of them on one path.
	steps int
	// numbersExperts says that some pattern may tell the experts of a layer apart.
	numbersExperts bool
}

var numberedExpert = regexp.MustCompile(`experts\W+\d`)

func (r reader) readPatterns(keys ...string) *modulePatterns {
	p := &modulePatterns{work: r.work, plain: map[string]bool{}, steps: 2000}
	for _, key := range keys {
		for _, text := range listOf[string](r.settings, key, "texts") {
			p.numbersExperts = p.numbersExperts || numberedExpert.MatchString(text)
			expression := expressionOf(text)
			if expression == "" {
				p.plain[strings.TrimSuffix(text, ".")] = true
				continue
			}
			if len(p.wildcards) == maxWildcards || len(text) > maxPatternLength {
				r.fail("%s%s has too many wildcards; the limit is %d patterns of %d bytes",
					r.path, key, maxWildcards, maxPatternLength)
				return p
			}
			steps := 200 * len(expression)
			if strings.Contains(expression, "{") { // It may repeat a part up to 1,000 times.
				steps *= 1000
			}
			r.work.Hold(budget.Patterns, steps)
			compiled, err := regexp.Compile(expression)
			if err != nil {
				r.fail("%s%s has the pattern %q, which cannot be read (%v); list its modules by name",
					r.path, key, text, err)
				return p
			}
			p.wildcards, p.steps = append(p.wildcards, compiled), p.steps+steps/10
		}
	}
	return p
}

// expressionOf returns a pattern as a regular expression, or "" if it is a plain name.
func expressionOf(text string) string {
	if rest, ok := strings.CutPrefix(text, "re:"); ok {
		return "^(?:" + rest + ")"
	}
	switch {
	case strings.ContainsAny(text, `\([|^$+?`), strings.HasPrefix(text, ".*"):
		return "^(?:" + text + ")"
	case strings.Contains(text, "*"):
		return `(?:^|\.)` + strings.ReplaceAll(regexp.QuoteMeta(text), `\*`, ".*") + `(?:$|\.)`
	}
	return ""
}

// match reports whether some pattern names a module by one of its paths.
func (p *modulePatterns) match(paths []string) bool {
	for _, path := range paths {
		p.work.Spend(budget.Patterns, p.steps)
		for _, wildcard := range p.wildcards {
			if wildcard.MatchString(path) {
				return true
			}
		}
		for rest, more := path, true; more; _, rest, more = strings.Cut(rest, ".") {
			for end := range len(rest) + 1 {
				if (end == len(rest) || rest[end] == '.') && p.plain[rest[:end]] {
					return true
				}
			}
		}
	}
	return false
}

// checkpointPaths returns a module's path, and those that it has in some families' checkpoints.
func checkpointPaths(path string) []string {
	paths := []string{path, "language_model." + path}
	if rest, ok := strings.CutPrefix(path, "model."); ok {
		paths = append(paths, "model.language_model."+rest)
	}
	if path == "lm_head" {
		paths = append(paths, "embed_out")
	}
	if strings.Contains(path, ".experts.") {
		paths = append(paths, mixtralPaths.Replace(path))
	}
	return paths
}

var mixtralPaths = strings.NewReplacer(
	".mlp.", ".block_sparse_moe.", "gate_proj", "w1", "up_proj", "w3", "down_proj", "w2")
