package sources

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/quant"
)

// QuantisedMisfits says, by tensor, why a Matcher would refuse the entries of
// quantised weights, as far as the model shows that without a checkpoint.
func (m *Model) QuantisedMisfits(work *budget.Meter) map[int]error {
	if len(m.rules) == 0 {
		return nil
	}
	misfits := map[int]error{}
	for i := range m.Tensors {
		if err := m.castsOwnCodes(i); err != nil {
			misfits[i] = err
		}
	}
	if len(m.Weights) == 0 {
		return misfits
	}
	known := solveSizes(work, m, &Model{})
	for _, w := range m.Weights {
		for _, member := range w.Members {
			m.recipes[member.Tensor].charge(work)
		}
		if err := m.weightMisfit(w, known); err != nil {
			misfits[w.Codes()] = err
		}
	}
	return misfits
}

// castsOwnCodes refuses a tensor that converts codes whose scales the model keeps. Such codes are not scaled.
func (m *Model) castsOwnCodes(i int) error {
	names, cast := m.Reads(i)
	if !cast || m.Tensors[i].Weight != "" {
		return nil
	}
	t := &m.Tensors[i]
	scale, ok := m.Find(t.Name() + "_scale_inv")
	if ok && t.DType.IsFloat() && t.DType.Bits() >= 16 && !m.recipes[scale].rule.Ignore {
		return fmt.Errorf("it is cast to %s beside its scale %q, so it would be raw codes; "+
			"leave the scale out to have it scaled",
			t.DType, m.Tensors[scale].Name())
	}
	for _, name := range names {
		codes, ok := m.Find(name)
		if ok && m.codes[codes] != nil && !m.HasRule(codes) && m.Tensors[codes].DType != t.DType {
			return fmt.Errorf("it is cast from %q, which the plan keeps quantised, so it would be raw codes", name)
		}
	}
	return nil
}

func (m *Model) weightMisfit(w *quant.Weight, known *sizes) error {
	codes := m.recipes[w.Codes()]
	if codes.rule.Ignore {
		return nil
	}
	_, cast := m.Reads(w.Codes())
	for _, member := range w.Members[1:] {
		if !member.Role.Essential() || member.Role == quant.Groups {
			continue
		}
		own := m.recipes[member.Tensor]
		if own.rule.Ignore && !cast {
			return fmt.Errorf("its %s %q is ignored, so it would be raw codes", member.Role, own.names[0])
		}
		if reorders(codes.parts(), own.parts()) {
			return fmt.Errorf("the entry %q joins its %s in another order than its codes; "+
				"leave that entry out to have it follow them",
				own.rule.Match, member.Role)
		}
		for _, l := range member.Links {
			if l.Dim < 0 || l.Codes == 1 && l.Own == 1 {
				continue
			}
			if err := known.checkBlocks(codes, l); err != nil {
				return fmt.Errorf("%w, so its %s %q cannot follow", err, member.Role, own.names[0])
			}
		}
	}
	return nil
}

// reorders reports whether two lists have the same names in different orders.
func reorders(a, b []string) bool {
	return !slices.Equal(a, b) && slices.Equal(slices.Sorted(slices.Values(a)), slices.Sorted(slices.Values(b)))
}

// checkBlocks refuses a join, in n or below it, whose parts do not keep a link's blocks whole.
func (s *sizes) checkBlocks(n *recipe, l quant.Link) error {
	whole, parts := s.along(n, l.Dim)
	if whole == nil {
		return nil
	}
	rank := len(s.result(n))
	if dim, _ := n.rule.dim(rank); len(parts) > 1 && dim == l.Dim {
		if n.rule.join() == interleave {
			return fmt.Errorf("the entry %q interleaves rows of dim %d that are packed or share a block",
				n.rule.Match, dim)
		}
		for i, size := range parts[:len(parts)-1] {
			if *size != unknown && *size%l.Codes != 0 {
				return fmt.Errorf("its part %q has %d along dim %d, which ends inside a block of %d",
					n.operands[i].names[0], *size, dim, l.Codes)
			}
		}
	}
	dims, _ := n.rule.operandDims(rank)
	l.Dim = dims[l.Dim]
	for _, operand := range n.operands {
		if operand.rule == nil {
			continue
		}
		if err := s.checkBlocks(operand, l); err != nil {
			return err
		}
	}
	return nil
}
