package annotate

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/planfile"
)

// This file lets a pattern name the codes of a config's quantised weight as it would the unquantised weight.

// applyToCodes gives an entry's sharding to the weights that it matches by their own names alone.
// It counts those, and those of them that no earlier entry has matched.
func (a *annotator) applyToCodes(
	weights []flat.PackedWeight, entry planfile.Pattern, pattern glob.Pattern, origin int32,
) (matched, applied int, err error) {
	a.work.Spend(budget.Patterns, 100*len(weights))
	for _, w := range weights {
		stored := a.tensors.Name(w.Codes)
		if !pattern.Match(a.work, w.Name) || pattern.Match(a.work, stored) {
			continue
		}
		matched++
		if a.Tensors[w.Codes] != nil {
			continue
		}
		applied++
		metered.ShardingText(a.work, entry.Sharding)
		s, err := distattr.Parse(entry.Sharding, a.file.Mesh, a.tensors.TypeOf(w.Codes).Rank()-w.Spare)
		if err == nil {
			s, err = a.onCodes(w, s)
		}
		if err == nil {
			err = a.state(w.Codes, &Tensor{Sharding: s}, origin)
		}
		if err != nil {
			return 0, 0, fmt.Errorf("pattern %q, on the quantised weight %q: %w", entry.Match, w.Name, err)
		}
	}
	return matched, applied, nil
}

// onCodes returns the sharding of the codes that cuts the weight as s does. It changes s.
func (a *annotator) onCodes(w flat.PackedWeight, s distattr.Sharding) (distattr.Sharding, error) {
	if last := len(s.Dims) - 1; w.Swapped && last > 0 {
		s.Dims[last-1], s.Dims[last] = s.Dims[last], s.Dims[last-1]
	}
	s.Dims = append(s.Dims, make([]distattr.Dim, w.Spare)...)
	stored := a.tensors.TypeOf(w.Codes).Shape
	if len(s.Dims) != len(stored) {
		return s, fmt.Errorf("its codes have %d dims, not %d", len(stored), len(s.Dims))
	}
	for dim, values := range a.valuesAlong(w.Codes) {
		p := packing{values: values, stored: stored[dim]}
		if err := p.convert(&s.Dims[dim]); err != nil {
			return s, err
		}
	}
	return s, nil
}

// valuesAlong returns how many of a weight's values lie along each dim of its codes, as the op that reads them has it.
func (a *annotator) valuesAlong(codes int32) []int64 {
	g, sizes := a.tensors.Flat, slices.Clone(a.tensors.TypeOf(codes).Shape)
	for _, i := range g.Readers(codes) {
		op := g.Ops[i]
		axes, _ := op.Attrs["axes"].([]string)
		if len(axes) == 0 || len(op.Out) != 1 || min(op.In[0], op.Out[0]) < 0 {
			continue
		}
		// A product goes from [..., k] to [..., n], and dequantize gives [n, k].
		in, out := a.tensors.TypeOf(op.In[0]).Shape, a.tensors.TypeOf(op.Out[0]).Shape
		if op.In[0] == codes && len(out) == 2 {
			in, out = out, out[:1]
		}
		letters := strings.TrimPrefix(axes[0], "weight:")
		stack := len(sizes) - len(letters)
		for letter, shape := range map[string][]int64{"k": in, "n": out} {
			if dim := strings.Index(letters, letter); dim >= 0 && stack >= 0 && len(shape) > 0 {
				sizes[stack+dim] = shape[len(shape)-1]
			}
		}
		break
	}
	return sizes
}

// A packing says that so many values of a weight are in so many stored elements.
type packing struct{ values, stored int64 }

// convert has a dim's segments, units and sizes count stored elements in place of values.
func (p packing) convert(d *distattr.Dim) error {
	if p.stored < 1 || p.values <= p.stored {
		return nil
	}
	common := digit.GCD(p.values, p.stored)
	run, words := p.values/common, p.stored/common // so many values fill so many elements
	for _, n := range countsIn(d) {
		if *n%run != 0 {
			return fmt.Errorf("its values are packed %d at a time, which does not divide %d; use a size such as %d",
				run, *n, max(*n-*n%run, run))
		}
		*n = *n / run * words
	}
	return nil
}

// countsIn returns each number in a dim that counts elements.
func countsIn(d *distattr.Dim) (counts []*int64) {
	addCuts := func(cuts []distattr.Cut) {
		for i := range cuts {
			if cuts[i].Unit > 1 {
				counts = append(counts, &cuts[i].Unit)
			}
			for j := range cuts[i].Sizes {
				counts = append(counts, &cuts[i].Sizes[j])
			}
		}
	}
	addCuts(d.Cuts)
	for i := range d.Segments {
		counts = append(counts, &d.Segments[i].Size)
		addCuts(d.Segments[i].Cuts)
	}
	return counts
}
