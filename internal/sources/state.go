package sources

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/budget"
)

// master is the suffix of the float32 copy that an optimiser keeps of a narrower weight.
const master = "master"

// ownRule returns the sources entry that is meant for the target's state tensor i, or nil. An entry
// that also matches the state's weight is taken to be meant for the weight.
func (m *Matcher) ownRule(i int) *Rule {
	rule := m.to.recipes[i].rule
	weight, ok := m.to.Find(m.to.Tensors[i].Weight)
	if rule == asItIs || ok && rule.Pattern.Match(m.work, m.to.Tensors[weight].Names...) {
		return nil
	}
	return rule
}

// matchState matches optimiser state or a gradient, once the weights are matched.
func (m *Matcher) matchState(i int) result {
	rule := m.ownRule(i)
	if rule == nil {
		return m.followWeight(i, m.to.recipes[i].rule.Cast)
	}
	// An entry that the source plan also has describes a checkpoint, and not the source plan's tensors.
	shared := slices.ContainsFunc(m.from.rules, func(r *Rule) bool {
		m.work.Spend(budget.Patterns, 20)
		return r.Match == rule.Match && proto.Equal(r.Source, rule.Source)
	})
	if rule.Ignore && (!shared || !m.Carry) {
		return m.freshState(i)
	}
	if shared || rule.names == nil && !transposes(rule) {
		return m.followWeight(i, rule.Cast)
	}
	a, err := reading{m.work, m.from, m.to, m.lookupOwn}.tensor(i)
	if IsMissing(err) && m.Carry {
		return m.followWeight(i, rule.Cast)
	}
	return result{a, err}
}

// freshState matches optimiser state that is not to be read from the source. A float32 master copy
// still starts equal to its weight, or the first step would overwrite the weight with zeros.
func (m *Matcher) freshState(i int) result {
	weight, ok := m.to.Find(m.to.Tensors[i].Weight)
	if !ok || m.to.Tensors[i].Suffix != master || m.results[weight].Assembly == nil {
		return result{}
	}
	found := m.results[weight]
	a := &Assembly{Shape: found.Shape, Parts: slices.Clone(found.Parts), Mapped: true}
	a.allowCast(true)
	for _, part := range a.Parts {
		if m.from.codes[part.Tensor] != nil {
			return result{err: errMasterOfCodes(m.from.Tensors[part.Tensor].Name())}
		}
	}
	return result{Assembly: a}
}

func errMasterOfCodes(codes string) error {
	return unsafef("it would start as the raw codes of %q, which is quantised", codes)
}

// followWeight takes state from the same places as its weight: each part of
// the weight is swapped for that part's state. A master that the source lacks
// is the weight itself.
func (m *Matcher) followWeight(i int, cast bool) result {
	t := &m.to.Tensors[i]
	weight, ok := m.to.Find(t.Weight)
	if !ok {
		return result{}
	}
	found := m.results[weight]
	if found.Assembly == nil && t.Suffix == master {
		return found
	}
	if found.Assembly == nil || !slices.Equal(t.Shape, found.Shape) {
		return result{}
	}
	m.work.Hold(budget.Names, 100*len(found.Parts))
	if a := m.joinedState(i, weight); a != nil {
		a.allowCast(cast)
		return result{Assembly: a}
	}
	a := &Assembly{Shape: found.Shape, Mapped: found.Mapped}
	var lacking string
	for _, part := range found.Parts {
		source := &m.from.Tensors[part.Tensor]
		part.cast = part.cast || cast
		state, ok := m.from.stateOf(part.Tensor, t.Suffix)
		switch {
		case ok && !slices.Equal(m.from.Tensors[state].Shape, source.Shape):
			return result{err: fmt.Errorf("its source %q has shape %v, but the weight %q has shape %v",
				m.from.Tensors[state].Name(), m.from.Tensors[state].Shape, source.Name(), source.Shape)}
		case ok:
			part.Tensor = state
		case t.Suffix == master && m.from.codes[part.Tensor] != nil:
			return result{err: errMasterOfCodes(source.Name())}
		case t.Suffix == master:
			part.cast, a.Mapped = true, true
		default:
			lacking = source.Name()
			continue
		}
		a.Parts = append(a.Parts, part)
	}
	if len(a.Parts) == 0 {
		return result{}
	}
	if lacking != "" {
		return result{err: unsafef("the source has %s, but no %s for %q, which is joined into the same weight",
			m.from.Describe(a), t.Suffix, lacking)}
	}
	return result{Assembly: a}
}

// joinedState returns optimiser state that the source holds under the target's name and shape,
// although it holds the weight only under other names. It returns nil for any other state.
func (m *Matcher) joinedState(i, weight int) *Assembly {
	t := &m.to.Tensors[i]
	state, hasState := m.from.Find(t.Name())
	_, hasWeight := m.from.Find(m.to.Tensors[weight].Names...)
	if !hasState || hasWeight || !slices.Equal(t.Shape, m.from.Tensors[state].Shape) {
		return nil
	}
	return m.from.Whole(state)
}

// stateOf finds a weight's state. A checkpoint has it under the weight's name and the suffix.
func (m *Model) stateOf(weight int, suffix string) (int, bool) {
	names := m.Tensors[weight].Names
	if i, ok := m.states[[2]string{names[0], suffix}]; ok {
		return i, true
	}
	for _, name := range names {
		if i, ok := m.Find(name + "." + suffix); ok {
			return i, true
		}
	}
	return 0, false
}
