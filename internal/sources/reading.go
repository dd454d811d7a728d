package sources

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
)

// A reading is one way to take the names that the target's entries read.
type reading struct {
	work     *budget.Meter
	from, to *Model
	// lookup finds a name of the target's recipes. It returns a missingError to
	// have the name made by its own rule, if it has one.
	lookup func(*recipe) (*Assembly, error)
}

// tensor carries out the recipe of the target's tensor i.
func (r reading) tensor(i int) (*Assembly, error) {
	root := r.to.recipes[i]
	a, err := r.apply(root)
	// A checkpoint may hold the tensor already joined.
	if IsMissing(err) && root.rule.joins() && !transposes(root.rule) {
		whole, wholeErr := r.lookup(&recipe{names: root.names, tensor: i})
		if !IsMissing(wholeErr) {
			a, err = whole, wholeErr
		}
	}
	if err != nil {
		return nil, err
	}
	return a, r.finish(i, a)
}

// finish casts and pads an assembly as the rule of tensor i says, and checks its shape.
func (r reading) finish(i int, a *Assembly) error {
	rule, shape := r.to.recipes[i].rule, r.to.Tensors[i].Shape
	a.allowCast(rule.Cast)
	found := slices.Clone(a.Shape)
	if err := a.padTo(rule, shape); err != nil {
		return err
	}
	if slices.Equal(shape, a.Shape) {
		return nil
	}
	var hint string
	if rule.Pad {
		hint = fmt.Sprintf("; pad lets it be shorter along dim %d only", rule.Dim)
	}
	return fmt.Errorf("it has shape %v, but its source %s has shape %v%s", shape, r.from.Describe(a), found, hint)
}

// apply makes a name from its operands.
func (r reading) apply(n *recipe) (*Assembly, error) {
	operands := make([]*Assembly, len(n.operands))
	for i, operand := range n.operands {
		a, err := r.resolve(operand)
		if err == nil {
			r.work.Hold(budget.Names, len(a.Parts)*(100+50*len(a.Shape)))
			err = a.asOperand(n.rule)
		}
		if IsMissing(err) || err != nil && n.rule == asItIs {
			return nil, err
		}
		if err != nil {
			return nil, fmt.Errorf("source %q: %w", operand.names[0], err)
		}
		operands[i] = a
	}
	out, err := join(n.rule, operands, n.operands)
	if err != nil {
		return nil, err
	}
	out.Mapped = out.Mapped || n.rule != asItIs
	return out, nil
}

// resolve finds a name in the source, or failing that makes it by its own rule.
func (r reading) resolve(n *recipe) (*Assembly, error) {
	a, err := r.lookup(n)
	if IsMissing(err) && n.rule != nil {
		return r.apply(n)
	}
	// Leaving out an entry that exists only to transpose this name would be silently wrong.
	if rule := n.passedOver; err == nil && rule != nil && transposes(rule) && !r.to.applied[rule] {
		return nil, unsafef("the entry %q is never applied, since %q is read from the source as it is; "+
			"put transpose on the entry that reads it",
			rule.Match, n.names[0])
	}
	return a, err
}

// lookupOwn finds a name among the source's own tensors, whatever they were made from.
func (m *Matcher) lookupOwn(n *recipe) (*Assembly, error) {
	i, ok := m.from.Find(n.names...)
	if !ok && n.parent != nil && !n.isOwnName() {
		i, ok = m.from.stored[n.names[0]]
	}
	if !ok {
		return nil, missingError{n.names[0], m.from}
	}
	theirs, ours := m.from.recipes[i], n
	if n.parent == nil {
		ours = m.to.recipes[n.tensor]
	}
	ours.charge(m.work)
	theirs.charge(m.work)
	bothJoin := ours.has((*Rule).joins) && theirs.has((*Rule).joins)
	if bothJoin && ours.outline() != theirs.outline() {
		return nil, errJoinedOtherwise(n.names[0])
	}
	if m.Carry && n.isOwnName() && transposes(n.parent.rule) && theirs.has(transposes) {
		return nil, unsafef("both plans transpose it, but from different names, " +
			"so it may or may not be transposed already")
	}
	return m.from.Whole(i), nil
}

func errJoinedOtherwise(name string) error {
	return unsafef("the two plans make %q from different parts, so its elements cannot be matched; "+
		"give them the same names under sources", name)
}
