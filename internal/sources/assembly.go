package sources

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/reshard"
)

// A Part is a window of one tensor of the source, by its index.
type Part struct {
	Tensor int
	reshard.Window
	// cast says that its dtype may differ from the target's.
	cast bool
}

// An Assembly is a tensor that is made of parts. They do not overlap, and what they leave is padding.
type Assembly struct {
	Shape []int64
	Parts []Part
	// Mapped says that an entry of either plan was carried out.
	Mapped bool
}

func (a *Assembly) equal(b *Assembly) bool {
	return slices.EqualFunc(a.Parts, b.Parts, func(x, y Part) bool { return x.Tensor == y.Tensor && x.Equal(y.Window) })
}

func (a *Assembly) allowCast(allowed bool) {
	for i := range a.Parts {
		a.Parts[i].cast = a.Parts[i].cast || allowed
	}
}

// rearrange makes dim i what was dim dims[i], or a new dim of size 1 for -1.
// A dim that is left out must have size 1.
func (a *Assembly) rearrange(dims []int) {
	a.Shape = pick(a.Shape, dims, 1)
	for i := range a.Parts {
		a.Parts[i].Dims = pick(a.Parts[i].Dims, dims, unitDim(0))
	}
}

func pick[T any](from []T, indexes []int, absent T) []T {
	out := make([]T, len(indexes))
	for i, index := range indexes {
		out[i] = absent
		if index >= 0 {
			out[i] = from[index]
		}
	}
	return out
}

// narrow keeps size indexes of a dim, step apart from start on. a must be one part, with no padding.
func (a *Assembly) narrow(dim int, start, size, step int64) {
	part := &a.Parts[0]
	d := &part.Dims[dim]
	part.SourceStart[d.Source] += start * d.SourceStep
	d.SourceStep *= step
	d.Size, a.Shape[dim] = size, size
}

// asOperand transposes an assembly, and gives it a dim to be stacked along, as a rule says.
func (a *Assembly) asOperand(rule *Rule) error {
	rank := len(a.Shape)
	if n := len(rule.Transpose); n > 0 && n != rank {
		return fmt.Errorf("it has shape %v, but transpose %v has %d dims", a.Shape, rule.Transpose, n)
	}
	if rule.join() == stack {
		rank++
	}
	dims, ok := rule.operandDims(rank)
	if !ok {
		return fmt.Errorf("it has shape %v, so dim must be from %d to %d, not %d", a.Shape, -rank, rank-1, rule.Dim)
	}
	a.rearrange(dims)
	a.allowCast(rule.Cast)
	return nil
}

// join puts a rule's operands together, and uses them up. names is for errors.
func join(rule *Rule, operands []*Assembly, names []*recipe) (*Assembly, error) {
	if !rule.joins() {
		return operands[0], nil
	}
	first := operands[0].Shape
	dim, _ := rule.dim(len(first))
	out := &Assembly{Shape: slices.Clone(first)}
	out.Shape[dim] = 0
	for i, a := range operands {
		if len(a.Shape) != len(first) || !slices.Equal(a.Shape[:dim], first[:dim]) ||
			!slices.Equal(a.Shape[dim+1:], first[dim+1:]) {
			return nil, fmt.Errorf("source %q: its shape %v cannot be joined along dim %d to the %v before it",
				names[i].names[0], a.Shape, dim, out.Shape)
		}
		start, step := out.Shape[dim], int64(1)
		if rule.join() == interleave {
			if a.Shape[dim] != first[dim] {
				return nil, fmt.Errorf("source %q: it has shape %v, but is interleaved with one of shape %v",
					names[i].names[0], a.Shape, first)
			}
			start, step = int64(i), int64(len(operands))
		}
		for _, part := range a.Parts {
			d := &part.Dims[dim]
			d.Start, d.Step = start+d.Start*step, d.Step*step
			out.Parts = append(out.Parts, part)
		}
		out.Shape[dim] += a.Shape[dim]
		if _, err := distattr.Elements(out.Shape); err != nil {
			return nil, err
		}
	}
	return out, nil
}

// padTo lengthens the dim that a rule pads, if it is shorter than in shape.
func (a *Assembly) padTo(rule *Rule, shape []int64) error {
	if !rule.Pad || len(a.Shape) != len(shape) {
		return nil
	}
	dim, ok := rule.dim(len(shape))
	if !ok {
		return fmt.Errorf("it has shape %v, so there is no dim %d to pad", shape, rule.Dim)
	}
	if a.Shape[dim] < shape[dim] {
		a.Shape[dim], a.Mapped = shape[dim], true
	}
	return nil
}
