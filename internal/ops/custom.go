package ops

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
)

// A Custom is a rule in text, such as "m k, k n -> m n; sum k".
type Custom struct {
	text    string
	in, out []term
	sizes   map[string]int64
	// marks holds, for each factor, the first words of the clauses that name it, such as "sum".
	marks  map[string][]string
	linear [][]int
	// broadcasts lets a named dim have size 1 in some operands.
	broadcasts bool
}

// A term lists an operand's dims, each as the names of its factors.
type term [][]string

const (
	ellipsis = "..."
	wholeDim = "_"

	maxRuleBytes = 4096
)

var (
	ruleToken   = regexp.MustCompile(`\.\.\.|[()]|[\pL_][\pL\pN_]*|\S`)
	factorName  = regexp.MustCompile(`^\pL[\pL\pN_]*$`)
	reduceWords = map[string]distattr.Reduce{"sum": distattr.Sum, "max": distattr.Max, "min": distattr.Min,
		"product": distattr.Product, "avg": distattr.Avg, "any": distattr.Any, "all": distattr.All}
)

// chargeRule pays for a pass that compares each name in a rule with every other.
func chargeRule(work *budget.Meter, text string) {
	work.Spend(budget.Names, 500*len(text)+8*len(text)*len(text))
}

// ParseCustom reads a rule. docs/plan-file.md gives the grammar.
func ParseCustom(work *budget.Meter, text string) (*Custom, error) {
	chargeRule(work, text[:min(len(text), maxRuleBytes)])
	r := &Custom{text: text, sizes: map[string]int64{}, marks: map[string][]string{}}
	if err := r.parse(); err != nil {
		return nil, fmt.Errorf("rule %q: %w", text, err)
	}
	return r, nil
}

func (r *Custom) parse() (err error) {
	clauses := strings.Split(r.text, ";")
	in, out, ok := strings.Cut(clauses[0], "->")
	if !ok || len(r.text) > maxRuleBytes {
		return errors.New("write it as INPUTS -> OUTPUTS in at most 4096 bytes, as in m k, k n -> m n; sum k")
	}
	r.in, err = parseTerms(in)
	if err != nil {
		return err
	}
	r.out, err = parseTerms(out)
	if err != nil {
		return err
	}
	known := factorNames(slices.Concat(r.in, r.out)...)
	for _, clause := range clauses[1:] {
		words := strings.Fields(strings.NewReplacer("=", " = ", ",", " ").Replace(clause))
		if err := r.parseClause(words, known); err != nil {
			return fmt.Errorf("clause %q: %w", strings.TrimSpace(clause), err)
		}
	}
	given := factorNames(r.out...)
	for _, name := range factorNames(r.in...) {
		if !slices.Contains(given, name) && len(r.marks[name]) == 0 {
			return fmt.Errorf(`no output has %s; add "; sum %s" if it is summed, or "; whole %s" if it cannot be cut`,
				name, name, name)
		}
	}
	return nil
}

func (r *Custom) parseClause(words, known []string) error {
	if len(words) == 0 {
		return nil
	}
	_, reduces := reduceWords[words[0]]
	subjects := words[1:]
	switch {
	case len(words) == 3 && words[1] == "=":
		size, err := strconv.ParseInt(words[2], 10, 56)
		if err != nil || size < 1 {
			return errors.New("a factor's size is a number from 1")
		}
		r.sizes[words[0]] = size
		subjects = words[:1]
	case words[0] == "linear" && len(words) > 1:
		return r.parseLinear(subjects)
	case len(words) > 1 && (reduces || words[0] == "whole" || words[0] == "even"):
		for _, name := range subjects {
			r.marks[name] = append(r.marks[name], words[0])
		}
	default:
		return errors.New("use sum, max, min, product, avg, any, all, whole or even before factors; " +
			"linear before inputs; or FACTOR=SIZE")
	}
	for _, name := range subjects {
		if !slices.Contains(known, name) {
			return fmt.Errorf("no operand has a factor %q; the factors are %s", name, strings.Join(known, " "))
		}
	}
	return nil
}

func (r *Custom) parseLinear(inputs []string) error {
	var group []int
	for _, word := range inputs {
		k, err := strconv.Atoi(word)
		if err != nil || k < 0 || k >= len(r.in) {
			return fmt.Errorf("linear takes numbers of inputs, from 0 to %d", len(r.in)-1)
		}
		group = append(group, k)
	}
	r.linear = append(r.linear, group)
	return nil
}

func parseTerms(text string) ([]term, error) {
	if strings.TrimSpace(text) == "" {
		return nil, nil
	}
	var terms []term
	for operand := range strings.SplitSeq(text, ",") {
		t, err := parseTerm(operand)
		if err != nil {
			return nil, err
		}
		terms = append(terms, t)
	}
	return terms, nil
}

func parseTerm(operand string) (term, error) {
	t := term{}
	grouped := false
	for _, token := range ruleToken.FindAllString(operand, -1) {
		isName := factorName.MatchString(token)
		switch {
		case token != wholeDim && slices.Contains(slices.Concat(t...), token):
			return nil, fmt.Errorf("operand %q has %s twice", strings.TrimSpace(operand), token)
		case token == "(" && !grouped:
			t = append(t, nil)
			grouped = true
		case token == ")" && grouped:
			grouped = false
		case isName && grouped:
			t[len(t)-1] = append(t[len(t)-1], token)
		case isName || !grouped && (token == ellipsis || token == wholeDim):
			t = append(t, []string{token})
		default:
			return nil, fmt.Errorf("unexpected %q; a dim is a name, (names in brackets), _ or %s", token, ellipsis)
		}
	}
	if grouped {
		return nil, errors.New("a bracket is not closed")
	}
	if len(t) == 1 && t[0] == nil {
		return term{}, nil // () is a scalar
	}
	return t, nil
}

// factorNames lists the distinct factors of some terms, in order.
func factorNames(terms ...term) []string {
	var list []string
	for _, t := range terms {
		for _, name := range slices.Concat(t...) {
			if name != wholeDim && !slices.Contains(list, name) {
				list = append(list, name)
			}
		}
	}
	return list
}
