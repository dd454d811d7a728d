package experts

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/rule"
)

// This file makes a member's rule from the op's own.

// pins says which factors of an op's rule are what. -1 is none.
type pins struct {
	// rows and also are two factors that run over the rows, as those of a permutation do.
	rows, also      int
	tokens, experts int
	// tallies has a bit for each operand that counts the rank's own rows.
	tallies uint8
}

func pinRows(factor int) pins { return pins{rows: factor, also: -1, tokens: -1, experts: -1} }

// pinVectors is for an op whose own rule keeps the rows whole, and each of whose
// operands is a vector of rows or a tally.
func pinVectors(tallies uint8) pins {
	return pins{rows: -1, also: -1, tokens: -1, experts: -1, tallies: tallies}
}

type ruleKey struct {
	rule *rule.Rule
	pins pins
	rows int64
}

// member returns op i with a rule whose factors are pinned, in a region of so many rows.
func (f *finder) member(i int32, p pins, rows int64) Member {
	key := ruleKey{f.typed.Rules[i], p, rows}
	if f.rules[key] == nil {
		f.work.Hold(budget.Program, 500+100*(len(key.rule.Factors)+f.graph.Ops[i].Operands()))
		f.rules[key] = pinned(key.rule, p, rows)
		f.rules[key].ID = f.nextRuleID
		f.nextRuleID++
	}
	return Member{Op: i, Rule: f.rules[key]}
}

func pinned(own *rule.Rule, p pins, rows int64) *rule.Rule {
	r := own.Clone()
	if p.rows < 0 {
		p.rows = 0
		r = &rule.Rule{Meaning: own.Meaning, Converts: own.Converts, View: own.View}
		r.Factors = []rule.Factor{{Size: rows}}
		vector := []rule.Tensor{{Dims: []rule.Dim{{Factors: []int{0}}}}}
		r.In, r.Out = slices.Repeat(vector, len(own.In)), slices.Repeat(vector, len(own.Out))
	}
	// Only what is summed into the experts, or by the op's own rule, is left partial.
	permutes := p.also >= 0 || p.tokens >= 0
	pin := func(factor int, pin rule.Pin, reduces bool) {
		if factor >= 0 {
			size := r.Factors[factor].Size
			r.Factors[factor] = rule.Factor{Size: size, Pin: pin, Impl: rule.Routed, Group: p.rows, Reduces: reduces}
		}
	}
	pin(p.rows, rule.Rows, !permutes && r.Factors[p.rows].Reduces)
	pin(p.also, rule.Rows, false)
	pin(p.tokens, rule.Tokens, false)
	pin(p.experts, rule.Experts, false)
	if permutes {
		r.Lookups = nil // the indexes are the rank's own
	}
	for k := range len(r.In) + len(r.Out) {
		if p.tallies&(1<<k) != 0 {
			*r.Operand(k) = rule.Tensor{Tally: true}
		}
	}
	if r.Meaning.Does == rule.Enumerates {
		size := rule.Count{Dim: []int{p.rows}, To: rows}
		r.Arguments = []rule.Argument{{Change: rule.SetScalarAttr, Name: r.Meaning.Attr, Sizes: []rule.Count{size}}}
	}
	return r
}

// soleFactor returns the one factor of a dim of an operand, or -1.
func soleFactor(t *rule.Tensor, dim int) int {
	if dim < 0 || dim >= len(t.Dims) || len(t.Dims[dim].Factors) != 1 || t.Dims[dim].Concat {
		return -1
	}
	return t.Dims[dim].Factors[0]
}

// isRowWise reports whether an op treats each index of a factor alone and alike, but
// for summing over them. It then gives the same, whichever rank has a row and in whatever order.
func isRowWise(r *rule.Rule, factor int) bool {
	if factor < 0 {
		return false
	}
	f := r.Factors[factor]
	if f.Whole || f.Even || f.Contiguous || f.Impl != "" || f.Reduces && f.Op != distattr.Sum {
		return false
	}
	for k := range len(r.In) + len(r.Out) {
		t := r.Operand(k)
		if t.Has(factor) && soleFactor(t, t.DimOf([]int{factor})) < 0 {
			return false
		}
	}
	return !slices.ContainsFunc(r.Lookups, func(l rule.Lookup) bool { return slices.Contains(l.Dim, factor) })
}

// A lookup is an op that reads or writes whole rows of input 0, at the indexes in another.
type lookup struct {
	// table is the factor of the first dim of input 0, and rows that of the first dim of the indexes.
	table, rows int
	indices     int
	// writes says that the op writes its last input there, and adds that it adds it.
	writes, adds bool
}

// lookupOf reports whether an op is a lookup.
func lookupOf(r *rule.Rule) (lookup, bool) {
	if len(r.Lookups) != 1 || len(r.Out) != 1 || r.Lookups[0].Column >= 0 || r.Lookups[0].Indices < 0 {
		return lookup{}, false
	}
	own := r.Lookups[0]
	l := lookup{table: soleFactor(&r.In[0], 0), rows: soleFactor(&r.In[own.Indices], 0), indices: own.Indices}
	if l.table < 0 || l.rows < 0 || l.table == l.rows || !slices.Equal(own.Dim, []int{l.table}) {
		return lookup{}, false
	}
	l.writes, l.adds = own.Writes, own.Writes && r.Factors[l.rows].Reduces
	return l, true
}
