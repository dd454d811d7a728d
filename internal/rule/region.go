package rule

import "slices"

// This file has what rules say for the regions that span several ops, such as routed experts.

// A Meaning is what an op computes, as far as a region is found by that. Its shapes say the rest.
type Meaning struct {
	Does Verb
	// Number and Attr are as each verb says.
	Number int64
	Attr   string
}

// A Verb is a kind of computation.
type Verb uint8

// The verbs.
const (
	// Sorts sorts input 0, ascending. The last output is the order, and the one before it, if any, the elements.
	Sorts Verb = iota + 1
	// FloorDivides divides by Number, and rounds down.
	FloorDivides
	// Caps replaces what is above Number by that, and leaves all other numbers from 0 up as they are.
	Caps
	// AddsZero gives its input as it is, by arithmetic.
	AddsZero
	// Counts counts how often each number from 0 up occurs.
	Counts
	// Accumulates gives running sums.
	Accumulates
	// Enumerates gives the numbers from 0 up to the one in Attr.
	Enumerates
	// Overwrites puts values at some indexes, in place of what was there.
	Overwrites
	// MultipliesGroups is a matrix product for each group of rows. Its last input says where each group ends.
	MultipliesGroups
	// Multiplies is a matrix product of inputs 0 and 1.
	Multiplies
	// Normalizes is a softmax.
	Normalizes
	// Attends is attention in one op. Its first inputs are the queries, keys and values.
	Attends
	// AttendsBackward is its gradient. Its first inputs are the result's gradient, those three, and the result.
	AttendsBackward
)

// A Pin says that a region, and not the op alone, decides how a factor is cut.
type Pin uint8

// The pins of routed experts. A row is one token on its way to one expert.
const (
	Tokens Pin = iota + 1
	Rows
	Experts
)

// Pinned returns the first factor that has a pin, or -1.
func (r *Rule) Pinned(pin Pin) int {
	return slices.IndexFunc(r.Factors, func(f Factor) bool { return f.Pin == pin })
}

// PinnedDim returns the dim of operand k that is a factor with a pin, or -1.
func (r *Rule) PinnedDim(k int, pin Pin) int {
	isPinned := func(d Dim) bool { return len(d.Factors) == 1 && r.Factors[d.Factors[0]].Pin == pin }
	return slices.IndexFunc(r.Operand(k).Dims, isPinned)
}

// CountsRows reports whether a count depends on the number of a rank's rows.
func (r *Rule) CountsRows(c Count) bool {
	rows := r.Pinned(Rows)
	return slices.Contains(c.Dim, rows) && (c.To > c.From || c.Start) || slices.Contains(c.Per, rows)
}

// CountsAllRows reports whether a count is the number of a rank's rows.
func (r *Rule) CountsAllRows(c Count) bool {
	rows := r.Pinned(Rows)
	isPlain := !c.Start && c.Times == 0 && len(c.Per) == 0
	return isPlain && slices.Equal(c.Dim, []int{rows}) && c.From == 0 && c.To == r.Factors[rows].Size
}

// Clone returns a copy whose factors, operands and lookups can be replaced.
func (r *Rule) Clone() *Rule {
	clone := *r
	clone.Factors, clone.Lookups = slices.Clone(r.Factors), slices.Clone(r.Lookups)
	clone.In, clone.Out = slices.Clone(r.In), slices.Clone(r.Out)
	return &clone
}

// Has reports whether some dim of the operand has a factor.
func (t *Tensor) Has(factor int) bool {
	return slices.ContainsFunc(t.Dims, func(d Dim) bool { return slices.Contains(d.Factors, factor) })
}
