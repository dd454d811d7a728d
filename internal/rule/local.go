package rule

import "slices"

// This file has what a rule says of running its op on shards, and of its backward pass.

// A Count is a number that each rank works out from its own shards: how many of
// the indexes from From up to To it holds of a dim, divided by its size of another.
type Count struct {
	// Dim and Per are the factors of some operands' dims. With no Dim all the indexes count, and with no Per it is 1.
	Dim, Per []int
	From, To int64
	// Start makes it the first index that the rank holds of Dim.
	Start bool
	// Times, unless 0, multiplies it.
	Times int64
}

// An Argument is one change to an op.
type Argument struct {
	Change Change
	// Name is an attribute's or a slot's, or the new type. Input is an index.
	Name  string
	Input int
	Sizes []Count
}

// A Change says what an Argument does.
type Change uint8

// The changes. An input or a slot that is set holds one constant, which lists the sizes.
const (
	SetAttr Change = iota
	SetScalarAttr
	// SetSumAttr puts the sum of the sizes in an attribute.
	SetSumAttr
	RemoveAttr
	SetInput
	SetSlot
	// SetSlotShape puts a tensor in the slot whose shape is the sizes, and whose elements are not read.
	SetSlotShape
	RemoveSlot
	SetType
)

// A Lookup says that an input holds indexes into a dim of another.
type Lookup struct {
	Dim []int
	// Indices is that input, or -1 if the attribute IndexAttr holds one index instead.
	Indices   int
	IndexAttr string
	// Column is where those are in the last dim of that input, or -1 if it holds nothing else.
	Column int
	// PaddingAttr, unless empty, names an attribute that holds one such index, or -1 for none.
	PaddingAttr string
	// Writes says that the op writes at the indexes, where another would read.
	Writes bool
}

// Keeps says what an op's backward pass reads.
type Keeps uint8

// What can be kept.
const (
	// KeepsInputs is all inputs but those that linearity makes needless. A view keeps none.
	KeepsInputs Keeps = iota
	// KeepsOutput is the first output alone.
	KeepsOutput
	KeepsInputsAndOutput
	KeepsNothing
	// KeepsMask is a byte for each element of the first output.
	KeepsMask
	// KeepsSoftmax is as much as KeepsInputs. On the way back, the op also needs the gradient of a softmax of input 0.
	KeepsSoftmax
)

// KeepsOutput reports whether the backward pass reads the first output.
func (r *Rule) KeepsOutput() bool { return r.Keeps == KeepsOutput || r.Keeps == KeepsInputsAndOutput }

// GradientNeeds reports whether working out the gradient of input k reads the elements of input j.
func (r *Rule) GradientNeeds(k, j int) bool {
	keepsInputs := r.Keeps == KeepsInputs || r.Keeps == KeepsInputsAndOutput || r.Keeps == KeepsSoftmax
	if !keepsInputs || r.ViewOrCast() || r.In[j].Use != Data {
		return false
	}
	return !slices.ContainsFunc(r.Linear, func(group []int) bool {
		return slices.Contains(group, k) && slices.Contains(group, j)
	})
}

// Find returns the first operand, counting outputs after inputs, that has a dim
// of exactly these factors, and that dim. It reports false if there is none.
func (r *Rule) Find(factors []int) (operand, dim int, found bool) {
	for k := range len(r.In) + len(r.Out) {
		if dim := r.Operand(k).DimOf(factors); dim >= 0 {
			return k, dim, true
		}
	}
	return 0, 0, false
}

// DimOf returns the index of the dim that has exactly these factors, or -1. It is -1 for no factors.
func (t *Tensor) DimOf(factors []int) int {
	if len(factors) == 0 {
		return -1
	}
	return slices.IndexFunc(t.Dims, func(d Dim) bool { return slices.Equal(d.Factors, factors) })
}
