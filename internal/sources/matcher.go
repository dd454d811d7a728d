package sources

import (
	"context"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
)

// Options say which tensors a Matcher looks for.
type Options struct {
	// Carry says that the source is a running version of the target, whose
	// workers may have written to anything. Gradients are then matched too, and
	// so are tensors that both plans ignore.
	Carry bool
	// SameConstant reports whether a constant of the target is surely the
	// source's tensor of that name. If it is nil, no constant is matched.
	SameConstant func(target, source int) bool
}

// A Matcher finds the tensors of one model in another.
//
// Where the source has entries of its own, a name that the target reads could
// be the checkpoint's or the source's. Usually only one reading fits, or both
// give the same elements. They can differ, as for a square matrix that only the
// source transposes. The other tensors then decide: the checkpoint is meant,
// unless some tensor fits only the source's own names and shapes. If tensors
// point both ways, the doubtful ones are refused.
type Matcher struct {
	Options
	from, to *Model
	results  []result
	// work is set only while the tensors are being matched.
	work *budget.Meter
}

type result struct {
	*Assembly
	err error
}

// NewMatcher matches every tensor. It fails only if ctx ends, or its budget does.
func NewMatcher(ctx context.Context, from, to *Model, o Options) (_ *Matcher, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	m := &Matcher{Options: o, work: work, from: from, to: to, results: make([]result, len(to.Tensors))}
	m.matchWeights()
	m.matchQuantised()
	for i, t := range to.Tensors {
		work.Spend(budget.Program, 500)
		if t.Weight != "" && (t.Kind == Optimizer || m.Carry) {
			m.results[i] = m.checked(i, m.matchState(i))
		}
	}
	m.work = nil
	return m, nil
}

// Find returns where the elements of the target's tensor i come from. It
// returns neither that nor an error for a tensor that is ignored, or that needs
// no source and has none.
func (m *Matcher) Find(i int) (*Assembly, error) {
	r := m.results[i]
	if IsMissing(r.err) && !m.Required(i) {
		return nil, nil
	}
	return r.Assembly, r.err
}

// Required reports whether a checkpoint has to supply the target's tensor i.
func (m *Matcher) Required(i int) bool {
	t, rule := &m.to.Tensors[i], m.to.recipes[i].rule
	if !t.Loadable() || rule.Ignore && t.Kind != Optimizer {
		return false
	}
	if t.Kind != Optimizer {
		return !m.to.recipes[i].optional && (t.Kind == Parameter || rule.names != nil)
	}
	weight, ok := m.to.Find(t.Weight)
	if own := m.ownRule(i); own != nil && (own.Ignore || own.names != nil) {
		return !own.Ignore
	}
	return ok && t.Suffix == master && m.Required(weight)
}

// matchWeights matches all but optimiser state and gradients.
func (m *Matcher) matchWeights() {
	own := reading{m.work, m.from, m.to, m.lookupOwn}
	var checkpoint reading
	if len(m.from.rules) > 0 {
		checkpoint = reading{m.work, m.from, m.to, newOrigin(m.work, m.from, m.to, m.Carry).lookup}
	}
	// A source name can be read as the checkpoint's or as the source plan's own (see Matcher).
	// doubtful holds the second reading of each tensor for which both work. ownOnly and
	// checkpointOnly each name a tensor for which only that reading works.
	doubtful := map[int]*Assembly{}
	var ownOnly, checkpointOnly string
	for i, t := range m.to.Tensors {
		m.to.recipes[i].charge(m.work)
		if t.Kind == Optimizer || t.Kind == Gradient || t.DType.Bits() == 0 {
			continue
		}
		if t.Kind == Constant || m.to.recipes[i].rule.Ignore {
			m.results[i] = m.matchUnloaded(i)
			continue
		}
		if err := m.checkTied(i); err != nil {
			m.results[i].err = err
			continue
		}
		if same, ok := m.madeAlike(i); ok {
			m.results[i] = same
			if root := m.to.recipes[i]; root.rule.names != nil || transposes(root.rule) {
				checkpointOnly = t.Name()
			}
			continue
		}
		var direct, through result
		direct.Assembly, direct.err = own.tensor(i)
		m.results[i] = direct
		if checkpoint.lookup == nil {
			continue
		}
		through.Assembly, through.err = checkpoint.tensor(i)
		switch {
		case through.err == nil && direct.err != nil:
			m.results[i], checkpointOnly = through, t.Name()
		case through.err == nil && !through.equal(direct.Assembly):
			m.results[i], doubtful[i] = through, direct.Assembly
		case through.err == nil:
		case IsUnsafe(through.err) || direct.err != nil && !IsMissing(through.err):
			m.results[i] = through
		case direct.err == nil && t.Kind == Parameter:
			ownOnly = t.Name()
		}
	}
	for i, direct := range doubtful {
		if ownOnly != "" && checkpointOnly == "" {
			m.results[i].Assembly = direct
		} else if ownOnly != "" {
			m.results[i].err = unsafef("its elements depend on whether sources describes the source plan, "+
				"as it does for %q, or that plan's checkpoint, as it does for %q; "+
				"give both plans the same entry for it",
				ownOnly, checkpointOnly)
		}
	}
	for i := range m.results {
		m.results[i] = m.checked(i, m.results[i])
	}
}

// checkTied refuses to carry a tensor with two names from a version in which they are two tensors.
func (m *Matcher) checkTied(i int) error {
	names := m.to.recipes[i].names
	first, ok := m.from.Find(names...)
	if !ok || !m.Carry || m.to.recipes[i].rule.names != nil {
		return nil
	}
	for _, name := range names {
		if other, ok := m.from.Find(name); ok && other != first {
			return unsafef("it is both %q and %q of the source, which may differ; name one of them under sources",
				m.from.Tensors[first].Name(), m.from.Tensors[other].Name())
		}
	}
	return nil
}

// madeAlike matches a tensor that both plans have, and make by the same steps,
// as two versions of one program usually do. Only its padding may differ.
func (m *Matcher) madeAlike(i int) (result, bool) {
	t := &m.to.Tensors[i]
	old, ok := m.from.Find(m.to.recipes[i].names...)
	if !ok || !m.to.recipes[i].sameSteps(m.from.recipes[old]) {
		return result{}, false
	}
	a, rule := m.from.Whole(old), m.from.recipes[old].rule
	dim, ok := rule.dim(len(a.Shape))
	if ok && rule.Pad && len(t.Shape) == len(a.Shape) && t.Shape[dim] < a.Shape[dim] {
		a.narrow(dim, 0, t.Shape[dim], 1)
		a.Mapped = true
	}
	a.allowCast(m.to.recipes[i].has(func(r *Rule) bool { return r.Cast }))
	return result{a, reading{from: m.from, to: m.to}.finish(i, a)}, true
}

// matchUnloaded matches a constant or an ignored tensor, which only workers can have written.
func (m *Matcher) matchUnloaded(i int) result {
	t := &m.to.Tensors[i]
	old, ok := m.from.Find(t.Names...)
	if !ok || !m.Carry {
		return result{}
	}
	ours, theirs := m.to.recipes[i].rule, m.from.recipes[old].rule
	switch {
	case t.Kind == Constant && (m.SameConstant == nil || !m.SameConstant(i, old)):
		return result{}
	case ours.Ignore && !theirs.Ignore:
		return result{}
	case !slices.Equal(t.Shape, m.from.Tensors[old].Shape):
		return result{}
	}
	return result{Assembly: m.from.Whole(old)}
}

// checked refuses a result whose parts have a dtype that tensor i may not be cast from.
func (m *Matcher) checked(i int, r result) result {
	if r.err != nil || r.Assembly == nil {
		return result{err: r.err}
	}
	dtype := m.to.Tensors[i].DType
	for _, part := range r.Parts {
		if source := &m.from.Tensors[part.Tensor]; source.DType != dtype && !part.cast {
			return result{err: fmt.Errorf("it is %s, but its source %q is %s; "+
				"to convert it, give it cast: true under sources",
				dtype, source.Name(), source.DType)}
		}
	}
	return r
}
