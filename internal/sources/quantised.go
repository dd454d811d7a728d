package sources

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/quant"
	"github.com/distattr/distattrd/internal/reshard"
)

// matchQuantised makes scales and zero points go wherever their codes go, and
// refuses codes that would arrive without them. A quantised weight is matched
// with all its tensors, or refused with all of them.
func (m *Matcher) matchQuantised() {
	if len(m.from.Weights) == 0 && len(m.to.Weights) == 0 {
		return
	}
	for _, w := range m.to.Weights {
		if m.results[w.Codes()].Assembly != nil {
			m.refuse(w.Codes(), m.followCodes(w))
		}
	}
	taken := map[int]bool{}
	for _, r := range m.results {
		for _, part := range r.parts() {
			taken[part.Tensor] = true
		}
	}
	for _, w := range m.to.Weights {
		m.markShared(w, taken)
	}
	for i, r := range m.results {
		for _, part := range r.parts() {
			m.refuse(i, m.checkCodes(i, part, taken))
		}
	}
}

// markShared handles a fused weight that takes one scalar scale for several source weights. It
// marks as taken every source scalar that equals the one it took.
func (m *Matcher) markShared(w *quant.Weight, taken map[int]bool) {
	for _, source := range m.WeightsFor(w) {
		for _, theirs := range source.Members {
			ours := w.Member(theirs.Role)
			if ours == nil {
				continue
			}
			equal := func(part Part) bool { return m.from.sameScalar(part.Tensor, theirs.Tensor) }
			if slices.ContainsFunc(m.results[ours.Tensor].parts(), equal) {
				taken[theirs.Tensor] = true
			}
		}
	}
}

func (r result) parts() []Part {
	if r.Assembly == nil {
		return nil
	}
	return r.Parts
}

// refuse fails tensor i, and the rest of its weight if it holds codes. It does nothing for a nil error.
func (m *Matcher) refuse(i int, err error) {
	if err == nil || m.results[i].err != nil {
		return
	}
	m.results[i] = result{err: unsafef("%v", err)}
	if w := m.to.codes[i]; w != nil {
		for _, member := range w.Members[1:] {
			m.results[member.Tensor] = result{
				err: unsafef("it is the %s of %q: %v", member.Role, m.to.Tensors[i].Name(), err),
			}
		}
	}
}

// WeightsFor returns the quantised weights of the source whose codes a weight of the target takes.
func (m *Matcher) WeightsFor(w *quant.Weight) (weights []*quant.Weight) {
	for _, part := range m.results[w.Codes()].parts() {
		if source := m.from.codes[part.Tensor]; source != nil {
			weights = append(weights, source)
		}
	}
	return weights
}

// actOrder reports whether the target's weight takes codes whose inputs are not in the order of their groups.
func (m *Matcher) actOrder(w *quant.Weight) bool {
	return slices.ContainsFunc(m.WeightsFor(w), func(source *quant.Weight) bool { return source.ActOrder })
}

// checkCodes refuses a part of tensor i that is raw codes: converted, or without what gives them meaning.
func (m *Matcher) checkCodes(i int, part Part, taken map[int]bool) error {
	w, source := m.from.codes[part.Tensor], &m.from.Tensors[part.Tensor]
	if w == nil {
		return nil
	}
	if dtype := m.to.Tensors[i].DType; dtype != source.DType {
		return fmt.Errorf("its source %q is quantised, with scales in %q, "+
			"so a cast from %s to %s would give raw codes; "+
			"keep its dtype and its scales, "+
			"or load it from a checkpoint with cast: true into a float of 16 bits or more that has no scales",
			source.Name(), m.from.Tensors[w.Member(quant.Scale).Tensor].Name(), source.DType, dtype)
	}
	for _, member := range w.Members {
		needed := member.Role.Essential() && (member.Role != quant.Groups || w.ActOrder && m.to.codes[i] == nil)
		if needed && !taken[member.Tensor] {
			return fmt.Errorf("its source %q is quantised, but no tensor takes its %s %q, so it would be raw codes",
				source.Name(), member.Role, m.from.Tensors[member.Tensor].Name())
		}
	}
	return nil
}

// followCodes matches the other members of a weight of the target, once its codes are matched.
func (m *Matcher) followCodes(w *quant.Weight) error {
	codes, dtype := m.results[w.Codes()].Assembly, m.to.Tensors[w.Codes()].DType
	for _, part := range codes.Parts {
		source := &m.from.Tensors[part.Tensor]
		if m.from.codes[part.Tensor] == nil && source.DType != dtype &&
			!m.to.recipes[w.Member(quant.Scale).Tensor].rule.Ignore {
			return fmt.Errorf("it is quantised, but its source %q is not, and a cast works out no scales",
				source.Name())
		}
	}
	if m.actOrder(w) && w.Member(quant.Groups) == nil {
		return errors.New("the inputs of its source are not in the order of their groups, so it needs a g_idx too")
	}
	for i := range w.Members[1:] {
		member := &w.Members[i+1]
		if !member.Role.Essential() {
			continue
		}
		if err := m.followMember(w, member, codes); err != nil {
			return fmt.Errorf("its %s %q: %w", member.Role, m.to.Tensors[member.Tensor].Name(), err)
		}
	}
	return nil
}

func (m *Matcher) followMember(w *quant.Weight, member *quant.Member, codes *Assembly) error {
	i := member.Tensor
	own, rule := m.results[i], m.to.recipes[i].rule
	var theirs []*quant.Member
	for _, part := range codes.Parts {
		if source := m.from.codes[part.Tensor]; source != nil && source.Member(member.Role) != nil {
			theirs = append(theirs, source.Member(member.Role))
		}
	}
	switch {
	case rule.Ignore && own.Assembly == nil && len(theirs) > 0 && member.Role != quant.Groups:
		return errors.New("it is ignored, so the weight would be raw codes")
	case rule.Ignore && own.Assembly == nil && !m.actOrder(w):
		return nil
	case len(theirs) == 0:
		// The source may store this tensor under an unusual name, which only a sources entry can give.
		if own.Assembly == nil && own.err == nil {
			return errors.New("the source has none")
		}
		return own.err
	case len(theirs) < len(codes.Parts):
		return errors.New("the source has one for only some of the parts that are joined")
	}
	derived, err := m.derive(w, member, codes, theirs)
	// The member cannot be derived from the codes, so trust its sources entry, provided that it
	// rearranges the tensor or the tensor is a group index.
	if errors.Is(err, errUnrelated) && own.Assembly != nil &&
		(!m.isWhole(own.Assembly) || member.Role == quant.Groups) {
		return nil
	}
	if err != nil {
		return err
	}
	if own.Assembly != nil && (own.sameElements(derived) || m.sameScalars(own.Assembly, derived)) {
		return m.checkMemberCast(member, own.Assembly)
	}
	// Only an entry meant for this member can conflict with the codes. One that also matches the
	// codes, or that both plans have, says nothing about how the member moves.
	ownEntry := own.Assembly != nil && own.Mapped &&
		(rule.names != nil || transposes(rule)) && rule != m.to.recipes[w.Codes()].rule
	if ownEntry && member.Role != quant.Groups {
		return fmt.Errorf("its entry %q takes %s, but the codes go with %s, or with other elements of it; "+
			"leave the entry out to have it follow them",
			rule.Match, m.from.Describe(own.Assembly), m.from.Describe(derived))
	}
	derived.allowCast(rule.Cast || m.to.recipes[w.Codes()].rule.Cast)
	m.results[i] = m.checked(i, result{Assembly: derived})
	if m.results[i].err != nil {
		return m.results[i].err
	}
	return m.checkMemberCast(member, derived)
}

// checkMemberCast refuses to convert packed zero points or exponents, whose bits would change meaning.
func (m *Matcher) checkMemberCast(member *quant.Member, a *Assembly) error {
	dtype := m.to.Tensors[member.Tensor].DType
	for _, part := range a.Parts {
		from := m.from.Tensors[part.Tensor].DType
		if from != dtype && member.Role != quant.Groups && (!from.IsFloat() || !dtype.IsFloat() || dtype.Bits() < 16) {
			return fmt.Errorf("it cannot be cast from %s to %s", from, dtype)
		}
	}
	return nil
}

// sameElements reports whether two assemblies take the same elements to the same places, however
// their dims of size 1 are written.
func (a *Assembly) sameElements(b *Assembly) bool {
	return slices.EqualFunc(a.Parts, b.Parts, samePart)
}

// sameScalars reports whether two assemblies of one shape are each a single element, of equal value.
func (m *Matcher) sameScalars(a, b *Assembly) bool {
	return digit.Product(a.Shape) == 1 && len(a.Parts) == 1 && len(b.Parts) == 1 &&
		m.from.sameScalar(a.Parts[0].Tensor, b.Parts[0].Tensor)
}

func samePart(a, b Part) bool {
	sameDim := func(x, y reshard.WindowDim) bool { return x == y || x.Size == 1 && y.Size == 1 && x.Start == y.Start }
	return a.Tensor == b.Tensor && slices.Equal(a.SourceStart, b.SourceStart) &&
		slices.EqualFunc(a.Dims, b.Dims, sameDim)
}
