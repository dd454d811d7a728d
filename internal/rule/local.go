package rule

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
)

// This file has what a rule says of running its op on shards, and of its backward pass.

// A Count is a number that each rank works out from its own shards: how many of
// the indexes from From up to To it holds of a dim, divided by its size of another.
type Count struct {
	// Dim and Per are the factors of some operands' dims. With no Dim all the indexes count, and with no Per it is 1.
	Dim, Per []int
	From, To int64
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
	Dim     []int
	Indices int
	// Column is where those are in the last dim of that input, or -1 if it holds nothing else.
	Column int
	// PaddingAttr, unless empty, names an attribute that holds one such index, or -1 for none.
	PaddingAttr string
}

// Stats describes the reductions inside an op. Each has some rows, and in each
// row an element for every index of the dims that are not reduced.
type Stats struct {
	Kind       string
	Reductions []Statistic
	// AllDims says that the op also reduces the dims that cannot be cut.
	AllDims bool
	// Wide asks for float64, whatever the input's type. Otherwise it is float32, unless the input has more.
	Wide bool
}

// A Statistic is one reduction.
type Statistic struct {
	Name string
	Rows int64
	Op   distattr.Reduce
	// Differentiated says that ranks use it on different data, so that its gradient has to be summed.
	Differentiated bool
}

// The kinds of statistics.
var (
	MeanLoss = &Stats{
		Kind:       "mean_loss",
		Reductions: []Statistic{{Name: "the sum of the losses, and of the labels' weights", Rows: 2}},
		AllDims:    true,
	}
	// BatchNorm is wide because the variance is a difference of its two rows.
	BatchNorm = &Stats{
		Kind:       "batch_norm",
		Reductions: []Statistic{{Name: "the sum of the elements, and of their squares", Rows: 2, Differentiated: true}},
		Wide:       true,
	}
	BatchNormGradient = &Stats{
		Kind:       "batch_norm_gradient",
		Reductions: []Statistic{{Name: "the sum of the gradient, and of that times the normalised input", Rows: 2}},
	}
	Softmax = &Stats{
		Kind: "softmax",
		Reductions: []Statistic{
			{Name: "the largest score", Rows: 1, Op: distattr.Max},
			{Name: "the sum of the exponentials, and the label's score", Rows: 2},
		},
	}
)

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
