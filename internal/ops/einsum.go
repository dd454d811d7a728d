package ops

import (
	"slices"
	"strings"
)

// Einsum describes an op by an equation in NumPy's notation, such as "bij,bjk->bik".
func (c *Call) Einsum(equation string) {
	chargeRule(c.work, equation)
	r := &Custom{text: equation, marks: map[string][]string{}, broadcasts: true}
	in, out, explicit := strings.Cut(equation, "->")
	for operand := range strings.SplitSeq(in, ",") {
		r.linear = append(r.linear, []int{len(r.in)})
		r.in = append(r.in, r.parseLetters(operand))
	}
	for _, name := range slices.Sorted(slices.Values(factorNames(r.in...))) {
		if !explicit && (name == ellipsis || strings.Count(in, name) == 1) {
			out += name
		}
		if !strings.Contains(out, name) {
			r.marks[name] = append(r.marks[name], "sum")
		}
	}
	r.out = []term{r.parseLetters(out)}
	r.Build(c)
}

// parseLetters reads one operand of an equation. A letter that it repeats is a diagonal, which is marked whole.
func (r *Custom) parseLetters(operand string) term {
	t := term{}
	for _, letter := range strings.ReplaceAll(strings.ReplaceAll(operand, " ", ""), ellipsis, ".") {
		name := strings.Replace(string(letter), ".", ellipsis, 1)
		if slices.ContainsFunc(t, func(d []string) bool { return d[0] == name && name != wholeDim }) {
			r.marks[name] = append(r.marks[name], "whole")
		}
		t = append(t, []string{name})
	}
	return t
}
