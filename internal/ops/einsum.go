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
	"github.com/distattr/distattrd/internal/rule"
)

// A term lists an operand's dims, each as the names of its factors.
type term [][]string

const (
	ellipsis = "..."
	wholeDim = "_"
)

// A Custom is a rule in text, such as "m k, k n -> m n; sum k".
type Custom struct {
	text    string
	in, out []term
	sizes   map[string]int64
	// marks holds what each clause says of its factors.
	marks  map[string][]string
	linear [][]int
	// broadcasts lets a named dim have size 1 in some operands.
	broadcasts bool
}

var (
	ruleToken   = regexp.MustCompile(`\.\.\.|[()]|[\pL_][\pL\pN_]*|\S`)
	factorName  = regexp.MustCompile(`^\pL[\pL\pN_]*$`)
	reduceWords = map[string]distattr.Reduce{"sum": distattr.Sum, "max": distattr.Max, "min": distattr.Min,
		"product": distattr.Product, "avg": distattr.Avg, "any": distattr.Any, "all": distattr.All}
)

const maxRuleBytes = 4096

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
	if r.in, err = parseTerms(in); err != nil {
		return err
	}
	if r.out, err = parseTerms(out); err != nil {
		return err
	}
	known := names(slices.Concat(r.in, r.out)...)
	for _, clause := range clauses[1:] {
		if err := r.parseClause(strings.Fields(strings.NewReplacer("=", " = ", ",", " ").Replace(clause)), known); err != nil {
			return fmt.Errorf("clause %q: %w", strings.TrimSpace(clause), err)
		}
	}
	given := names(r.out...)
	for _, name := range names(r.in...) {
		if !slices.Contains(given, name) && len(r.marks[name]) == 0 {
			return fmt.Errorf("no output has %s; add \"; sum %s\" if it is summed, or \"; whole %s\" if it cannot be cut", name, name, name)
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
		if r.sizes[words[0]], subjects = size, words[:1]; err != nil || size < 1 {
			return errors.New("a factor's size is a number from 1")
		}
	case words[0] == "linear" && len(words) > 1:
		var group []int
		for _, word := range subjects {
			k, err := strconv.Atoi(word)
			if group = append(group, k); err != nil || k < 0 || k >= len(r.in) {
				return fmt.Errorf("linear takes numbers of inputs, from 0 to %d", len(r.in)-1)
			}
		}
		r.linear = append(r.linear, group)
		return nil
	case len(words) > 1 && (reduces || words[0] == "whole" || words[0] == "even"):
		for _, name := range subjects {
			r.marks[name] = append(r.marks[name], words[0])
		}
	default:
		return errors.New("use sum, max, min, product, avg, any, all, whole or even before factors; linear before inputs; or FACTOR=SIZE")
	}
	for _, name := range subjects {
		if !slices.Contains(known, name) {
			return fmt.Errorf("no operand has a factor %q; the factors are %s", name, strings.Join(known, " "))
		}
	}
	return nil
}

func parseTerms(text string) ([]term, error) {
	if strings.TrimSpace(text) == "" {
		return nil, nil
	}
	var terms []term
	for operand := range strings.SplitSeq(text, ",") {
		t, grouped := term{}, false
		for _, token := range ruleToken.FindAllString(operand, -1) {
			repeated := token != wholeDim && slices.Contains(slices.Concat(t...), token)
			switch name := factorName.MatchString(token); {
			case repeated:
				return nil, fmt.Errorf("operand %q has %s twice", strings.TrimSpace(operand), token)
			case token == "(" && !grouped:
				t, grouped = append(t, nil), true
			case token == ")" && grouped:
				grouped = false
			case name && grouped:
				t[len(t)-1] = append(t[len(t)-1], token)
			case name || !grouped && (token == ellipsis || token == wholeDim):
				t = append(t, []string{token})
			default:
				return nil, fmt.Errorf("unexpected %q; a dim is a name, (names in brackets), _ or ...", token) //nolint:staticcheck // the dots are the syntax
			}
		}
		if grouped {
			return nil, errors.New("a bracket is not closed")
		}
		if len(t) == 1 && t[0] == nil {
			t = term{} // () is a scalar
		}
		terms = append(terms, t)
	}
	return terms, nil
}

// names lists the distinct factors of some terms, in order.
func names(terms ...term) []string {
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

// equation returns the rule of an einsum in letters, such as "bij,bjk->bik".
func (c *call) equation(text string) *Custom {
	chargeRule(c.work, text)
	r := &Custom{text: text, marks: map[string][]string{}, broadcasts: true}
	letters := func(operand string) term {
		t := term{}
		for _, letter := range strings.ReplaceAll(strings.ReplaceAll(operand, " ", ""), ellipsis, ".") {
			name := strings.Replace(string(letter), ".", ellipsis, 1)
			if slices.ContainsFunc(t, func(d []string) bool { return d[0] == name && name != wholeDim }) {
				r.marks[name] = append(r.marks[name], "whole") // a diagonal
			}
			t = append(t, []string{name})
		}
		return t
	}
	in, out, explicit := strings.Cut(text, "->")
	for operand := range strings.SplitSeq(in, ",") {
		r.linear, r.in = append(r.linear, []int{len(r.in)}), append(r.in, letters(operand))
	}
	for _, name := range slices.Sorted(slices.Values(names(r.in...))) {
		if !explicit && (name == ellipsis || strings.Count(in, name) == 1) {
			out += name
		}
		if !strings.Contains(out, name) {
			r.marks[name] = append(r.marks[name], "sum")
		}
	}
	r.out = []term{letters(out)}
	return r
}

// An application is a Custom being fitted to one op.
type application struct {
	*call
	sizes   map[string]int64
	factors map[string]dim
	batch   []dim
}

// align returns the sizes that each of t's dims stands for in a shape.
func (r *Custom) align(c *call, t term, shape []int64) [][]int64 {
	extra := len(shape) - len(t)
	dots := slices.IndexFunc(t, func(d []string) bool { return slices.Contains(d, ellipsis) })
	if extra != 0 && (dots < 0 || extra < -1) {
		c.fail("rule %q gives an operand %d dims, but it has shape %v; separate the names of dims by spaces", r.text, len(t), shape)
	}
	sizes := make([][]int64, len(t))
	for i := range t {
		n := 1
		if i == dots {
			n += extra
		}
		sizes[i], shape = shape[:n], shape[n:]
	}
	return sizes
}

func (r *Custom) build(c *call) {
	chargeRule(c.work, r.text)
	inputs := c.present()
	if len(inputs) != len(r.in) || len(c.out) != len(r.out) {
		c.fail("rule %q has %d inputs and %d outputs, but the op has %d and %d", r.text, len(r.in), len(r.out), len(inputs), len(c.out))
	}
	a := &application{call: c, sizes: map[string]int64{}, factors: map[string]dim{}}
	terms, shapes := slices.Concat(r.in, r.out), make([][][]int64, len(r.in)+len(r.out))
	for i, k := range inputs {
		shapes[i] = r.align(c, r.in[i], c.shape(k))
	}
	for k, declared := range c.declared {
		if declared != nil && declared.Known() {
			shapes[len(inputs)+k] = r.align(c, r.out[k], declared.Shape)
		}
	}
	a.measure(r, terms, shapes)
	for i, k := range inputs {
		c.bind(k, a.dims(r, r.in[i], shapes[i], true)...)
	}
	for k, t := range r.out {
		if c.declared[k] == nil {
			continue
		}
		dtype := c.declared[k].DType
		if dtype == "" && len(inputs) > 0 {
			dtype = c.dtype(inputs[0])
		}
		c.give(k, dtype, a.dims(r, t, shapes[len(inputs)+k], false)...)
	}
	for name, marks := range r.marks {
		dims := []dim{a.factors[name]}
		if name == ellipsis {
			dims = a.batch
		}
		for _, mark := range marks {
			if op, reduces := reduceWords[mark]; reduces {
				c.reduceOver(op, dims...)
			}
			c.each(dims, func(f *rule.Factor) { f.Whole, f.Even = f.Whole || mark == "whole", f.Even || mark == "even" })
		}
	}
	for _, group := range r.linear {
		var operands []int
		for _, i := range group {
			operands = append(operands, inputs[i])
		}
		c.linear(operands...)
	}
}

// measure finds the size of every factor that the shapes determine.
func (a *application) measure(r *Custom, terms []term, shapes [][][]int64) {
	var batches [][]int64
	for name, size := range r.sizes {
		a.sizes[name] = size
	}
	for round, progress := 0, true; progress; round++ {
		progress = false
		for i, t := range terms {
			for j, sizes := range shapes[i] {
				if slices.Contains(t[j], ellipsis) && round == 0 {
					batches = append(batches, sizes)
				}
				if slices.Contains(t[j], ellipsis) || slices.Contains(t[j], wholeDim) {
					continue
				}
				rest, free := sizes[0], []string(nil)
				for _, name := range t[j] {
					if size, ok := a.sizes[name]; ok && (size != 1 || !r.broadcasts || sizes[0] == 1) {
						rest /= max(size, 1)
					} else {
						free = append(free, name)
					}
				}
				if len(free) == 1 {
					a.sizes[free[0]], progress = rest, true
				}
			}
		}
	}
	a.batch = a.call.factors(a.common(batches...))
}

func (a *application) dims(r *Custom, t term, sizes [][]int64, input bool) []dim {
	var dims []dim
	for i, names := range t {
		switch {
		case slices.Contains(names, ellipsis) && input:
			for j, size := range sizes[i] {
				if dims = append(dims, a.batch[len(a.batch)-len(sizes[i])+j]); size == 1 {
					dims[len(dims)-1] = nil
				}
			}
		case slices.Contains(names, ellipsis):
			dims = append(dims, a.batch...)
		case slices.Contains(names, wholeDim) && sizes != nil:
			dims = append(dims, a.whole(sizes[i][0]))
		case input && r.broadcasts && sizes[i][0] == 1:
			dims = append(dims, nil)
		default:
			var d dim
			for _, name := range names {
				size, known := a.sizes[name]
				if !known {
					a.fail("rule %q leaves the size of %s open; declare the output's shape, or add a clause such as NAME=4", r.text, name)
				}
				if a.factors[name] == nil {
					a.factors[name] = a.factor(size)
				}
				d = append(d, a.factors[name]...)
			}
			dims = append(dims, d)
		}
	}
	return dims
}
