package sources

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/glob"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// maxNames bounds the names that one plan's sources expand to.
const maxNames = 1 << 20

// recipeBytes is about what it takes to keep a name that is read, besides its text.
const recipeBytes = 136

var errTooManyNames = fmt.Errorf("they expand to more than the limit of %d names", maxNames)

// A Rule is an entry of sources, parsed.
type Rule struct {
	*distattrv1.Source
	Pattern glob.Pattern
	// names lists what it reads, with braces expanded; nil stands for the tensor's own name.
	names []string
}

// asItIs is the rule of a tensor that no entry matches.
var asItIs = &Rule{Source: &distattrv1.Source{}}

// ParseRule checks an entry of sources.
func ParseRule(work *budget.Meter, s *distattrv1.Source) (*Rule, error) {
	pattern, err := glob.Compile(work, s.GetMatch())
	if err != nil {
		return nil, err
	}
	r := &Rule{Source: s, Pattern: pattern}
	if err := r.checkKeys(); err != nil {
		return nil, err
	}
	texts := slices.Concat(r.Concat, r.Stack, r.Interleave)
	if r.Rename != "" {
		texts = []string{r.Rename}
	}
	stars := len(slices.MinFunc(pattern, func(a, b []string) int { return len(a) - len(b) })) - 1
	for _, text := range texts {
		names, err := glob.Expand(work, text)
		if err != nil {
			return nil, err
		}
		r.names = append(r.names, names...)
		if len(r.names) > maxNames {
			return nil, fmt.Errorf("%q has more than the limit of %d sources", r.Match, maxNames)
		}
		if slices.ContainsFunc(names, func(name string) bool { return strings.Count(name, "*") > stars }) {
			return nil, fmt.Errorf("%q has more stars than %q, whose matches they repeat", text, r.Match)
		}
	}
	if r.Rename != "" && len(r.names) > 1 {
		return nil, fmt.Errorf("%q is renamed from %d names; use concat or stack to join them", r.Match, len(r.names))
	}
	return r, nil
}

func (r *Rule) checkKeys() error {
	given := []bool{r.Rename != "", len(r.Concat) > 0, len(r.Stack) > 0, len(r.Interleave) > 0, r.Ignore}
	given = slices.DeleteFunc(given, func(set bool) bool { return !set })
	switch {
	case len(given) > 1:
		return fmt.Errorf("%q may have only one of rename, concat, stack, interleave and ignore", r.Match)
	case r.Ignore && (r.Cast || r.Pad || len(r.Transpose) > 0):
		return fmt.Errorf("%q is ignored, so it can have no cast, pad or transpose", r.Match)
	case r.Dim != 0 && !r.joins() && !r.Pad:
		return fmt.Errorf("%q has a dim, which only concat, stack, interleave and pad take", r.Match)
	}
	for i, dim := range slices.Sorted(slices.Values(r.Transpose)) {
		if int(dim) != i {
			return fmt.Errorf("%q: transpose %v must list each of the dims 0 to %d once",
				r.Match, r.Transpose, len(r.Transpose)-1)
		}
	}
	return nil
}

// join names the way in which the rule joins its operands, or is "".
func (r *Rule) join() string {
	switch {
	case len(r.Concat) > 0:
		return concat
	case len(r.Stack) > 0:
		return stack
	case len(r.Interleave) > 0:
		return interleave
	}
	return ""
}

const concat, stack, interleave = "concat", "stack", "interleave"

func (r *Rule) joins() bool { return r.join() != "" }

// dim returns the rule's dim in a result with so many dims, if it has that one.
func (r *Rule) dim(rank int) (int, bool) {
	dim := int(r.Dim)
	if dim < 0 {
		dim += rank
	}
	return dim, dim >= 0 && dim < rank
}

// operandDims returns, for each dim of a result, the dim of an operand that
// runs along it, or -1 where they are stacked. It reports false if the rule
// cannot give a result with so many dims.
func (r *Rule) operandDims(rank int) ([]int, bool) {
	dim, ok := r.dim(rank)
	if r.joins() && !ok {
		return nil, false
	}
	if r.join() == stack {
		rank--
	}
	if len(r.Transpose) > 0 && len(r.Transpose) != rank {
		return nil, false
	}
	dims := make([]int, rank)
	for i := range dims {
		dims[i] = i
		if len(r.Transpose) > 0 {
			dims[i] = int(r.Transpose[i])
		}
	}
	if r.join() == stack {
		dims = slices.Insert(dims, dim, -1)
	}
	return dims, true
}

// reads returns the names that the rule reads for a name that it matches.
func (r *Rule) reads(work *budget.Meter, name string) []string {
	if r.names == nil {
		return []string{name}
	}
	stars, _ := r.Pattern.Capture(work, name)
	names := make([]string, len(r.names))
	for i, text := range r.names {
		pieces := strings.Split(text, "*")
		for k := 1; k < len(pieces); k++ {
			pieces[k] = stars[k-1] + pieces[k]
		}
		names[i] = strings.Join(pieces, "")
		work.Hold(budget.Names, recipeBytes+len(names[i]))
		work.Spend(budget.Names, 100+50*len(pieces))
	}
	return names
}

// Rules are the entries of one plan file, in order.
type Rules []*Rule

// A rulebook finds the rules for names, and counts the names that they expand to.
type rulebook struct {
	work     *budget.Meter
	rules    Rules
	patterns glob.Set
	// namesLeft falls below 0 when the rules have expanded to too many.
	namesLeft int
}

func newRulebook(work *budget.Meter, rules Rules, maxNames int) *rulebook {
	b := &rulebook{work: work, rules: rules, namesLeft: maxNames}
	for _, r := range rules {
		b.patterns.Add(r.Pattern)
	}
	return b
}

// match returns the first rule outside busy that matches one of a tensor's names, and that name.
func (b *rulebook) match(busy Rules, names ...string) (*Rule, string) {
	for _, i := range b.patterns.Find(b.work, names...) {
		b.work.Spend(budget.Patterns, len(busy))
		r := b.rules[i]
		if !slices.Contains(busy, r) {
			return r, names[slices.IndexFunc(names, func(name string) bool { return r.Pattern.Match(b.work, name) })]
		}
	}
	return nil, ""
}

// Reached reports, for each rule, whether it matches one of the tensors, given
// by their names, or a name that another rule reads for them.
func (rules Rules) Reached(ctx context.Context, tensors [][]string) (_ []bool, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	defer work.Scratch()()
	reached, b := make([]bool, len(rules)), newRulebook(work, rules, maxNames)
	var visit func(busy Rules, names ...string)
	visit = func(busy Rules, names ...string) {
		b.namesLeft--
		for _, i := range b.patterns.Find(work, names...) {
			reached[i] = true
		}
		r, name := b.match(busy, names...)
		if r == nil || r.names == nil {
			return
		}
		work.Hold(budget.Names, 16*len(busy))
		busy = append(slices.Clip(busy), r)
		for _, read := range r.reads(work, name) {
			if b.namesLeft > 0 {
				visit(busy, read)
			}
		}
	}
	for _, names := range tensors {
		visit(nil, names...)
	}
	if b.namesLeft <= 0 {
		return nil, errTooManyNames
	}
	return reached, nil
}
