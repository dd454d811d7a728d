// Package sources works out which elements of one model's tensors make up
// those of another, from the sources entries of their plan files.
//
// A plan's entries say how its tensors are made from named tensors elsewhere,
// usually in a checkpoint. Two plans are matched through that third party: the
// source's entries are undone, and the target's are applied. A target's entries
// may instead name the source's own tensors, as an engine's name a trainer's;
// [Matcher] says how the two readings are told apart.
package sources

import (
	"bytes"
	"fmt"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/program"
)

// A Kind says whether a tensor needs a source, and how it finds one.
type Kind int

// The kinds.
const (
	// A Parameter must have a source.
	Parameter Kind = iota
	// A Buffer, or other state, is filled if the source has it.
	Buffer
	// A Constant is fixed by its program.
	Constant
	// Optimizer state and a Gradient go wherever their weight goes.
	Optimizer
	Gradient
)

// A Tensor is a persistent tensor, in its original dim order.
type Tensor struct {
	// Names holds its name, and then its aliases.
	Names []string
	// StoredName is what an exporter called it. Only an entry can ask for that name.
	StoredName string
	// FormerName is the name that a weight had before the reader knew its module's, or "". It was then the transpose.
	FormerName string
	Kind       Kind
	DType      program.DType
	Shape      []int64
	// Segments is nil, or holds for each dim the sizes of the segments that its sharding cuts separately.
	Segments [][]int64
	// ScaleBlock and ActOrder are as in program.Var.
	ScaleBlock []int64
	ActOrder   bool
	// Value is the one element of a checkpoint's scale or zero point, and nil for any other tensor.
	Value []byte
	// Weight and Suffix are set for optimiser state and gradients: the name of
	// their weight, and what they are to it, as in "exp_avg" or "grad".
	Weight, Suffix string
}

// Name returns the tensor's name.
func (t *Tensor) Name() string { return t.Names[0] }

// Loadable reports whether t has contents that a checkpoint or another program could supply.
func (t *Tensor) Loadable() bool {
	return t.DType.Bits() > 0 && t.Kind != Constant && t.Kind != Gradient
}

// A Model is the tensors of a plan, and its entries. It is immutable.
type Model struct {
	Tensors []Tensor
	// Weights lists the quantised weights, and codes finds them by the tensor that holds their codes.
	Weights []*quant.Weight
	codes   map[int]*quant.Weight
	rules   Rules
	// recipes holds one for each tensor.
	recipes []*recipe
	named   map[string]int
	stored  map[string]int
	// states finds optimiser state and gradients by their weight and suffix.
	states map[[2]string]int
	// applied marks the rules that are some tensor's own.
	applied map[*Rule]bool
}

// NewModel indexes the tensors, which it keeps.
func NewModel(work *budget.Meter, tensors []Tensor, rules Rules) (*Model, error) {
	m := &Model{Tensors: tensors, rules: rules, named: make(map[string]int, len(tensors)), stored: map[string]int{},
		states: map[[2]string]int{}, applied: map[*Rule]bool{}}
	book := newRulebook(work, rules, 2*maxNames)
	for i, t := range tensors {
		m.named[t.Name()] = i
		if t.StoredName != "" {
			m.stored[t.StoredName] = i
		}
		if t.Weight != "" {
			m.states[[2]string{t.Weight, t.Suffix}] = i
		}
		work.Spend(budget.Program, 1000)
		r := book.recipe(i, t.Names)
		if t.FormerName != "" {
			r = book.formerRecipe(r, t.FormerName)
		}
		m.recipes = append(m.recipes, r)
		m.applied[r.rule] = true
	}
	if len(rules) > 0 && book.namesLeft < 0 {
		return nil, errTooManyNames
	}
	for i, t := range tensors {
		for _, alias := range t.Names[1:] {
			if _, taken := m.named[alias]; !taken {
				m.named[alias] = i
			}
		}
	}
	m.findQuantised()
	return m, nil
}

func (m *Model) findQuantised() {
	tensors := make([]quant.Tensor, len(m.Tensors))
	for i, t := range m.Tensors {
		tensors[i] = quant.Tensor{
			Name:       t.Name(),
			DType:      t.DType,
			Shape:      t.Shape,
			ScaleBlock: t.ScaleBlock,
			ActOrder:   t.ActOrder,
		}
	}
	m.codes = map[int]*quant.Weight{}
	for _, w := range quant.Find(tensors) {
		if kind := m.Tensors[w.Codes()].Kind; kind == Parameter || kind == Buffer {
			m.Weights, m.codes[w.Codes()] = append(m.Weights, w), w
		}
	}
}

// Find returns the tensor under the first of the names that m has.
func (m *Model) Find(names ...string) (int, bool) {
	for _, name := range names {
		if i, ok := m.named[name]; ok {
			return i, true
		}
	}
	return 0, false
}

// sameScalar reports whether two tensors are known to be one element of the same value.
func (m *Model) sameScalar(i, k int) bool {
	a, b := &m.Tensors[i], &m.Tensors[k]
	return len(a.Value) > 0 && a.DType == b.DType && bytes.Equal(a.Value, b.Value)
}

// HasRule reports whether an entry matches tensor i.
func (m *Model) HasRule(i int) bool { return m.recipes[i].rule != asItIs }

// Whole returns tensor i as an assembly of one part.
func (m *Model) Whole(i int) *Assembly {
	shape := m.Tensors[i].Shape
	return &Assembly{Shape: append([]int64{}, shape...), Parts: []Part{{Tensor: i, Window: reshard.Whole(shape)}}}
}

// Describe names the tensors of m that an assembly is made of, or the first few.
func (m *Model) Describe(a *Assembly) string {
	var names []string
	for _, part := range a.Parts[:min(len(a.Parts), 3)] {
		names = append(names, fmt.Sprintf("%q", m.Tensors[part.Tensor].Name()))
	}
	if more := len(a.Parts) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("%d more", more))
	}
	return strings.Join(names, " + ")
}
