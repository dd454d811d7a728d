package inmesh

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/naming"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/strategy"
)

// This file finds a few statements from which propagation makes a plan as good as a solution. It states the
// weights and inputs, then the tensors where the layout changes, then any that still come out otherwise.
// Last it takes back all that it can do without.

const (
	// tolerance is the share of the cost that a shorter plan file may lose.
	tolerance = 3e-4
	// maxMendings bounds the rounds that add statements.
	maxMendings = 8
	// maxSuspects is how many of the largest stated tensors may be what keeps a plan from its solution.
	maxSuspects = 8
	// maxTrials bounds the propagations that take statements back.
	maxTrials = 64
)

// Measure returns the cost of the plan that propagation makes of some statements.
func (m *Model) Measure(file *planfile.File, statements []naming.Statement, weights Time) (Cost, error) {
	defer m.work.Scratch()()
	plan, err := m.propagate(statements, file)
	if err != nil {
		return Cost{}, err
	}
	return m.measure(file, plan, Goal{Weights: weights})
}

func (m *Model) measure(file *planfile.File, plan *propagated, goal Goal) (Cost, error) {
	p, err := m.spaceAround(plan, 0, false).Problem(file)
	if err != nil {
		return Cost{}, err
	}
	goal.Bytes = 0
	return p.Solve(goal).Cost, nil
}

// A stater works towards one solution.
type stater struct {
	*Problem
	*Solution
	trials int
	// reference is the best cost that statements have led to.
	reference Cost
}

// A trial is some tensors to be stated, and what comes of that.
type trial struct {
	stated []*tensor
	plan   *propagated
	Cost
}

// State returns statements that lead to a solution, or as near to it as propagation comes.
// Most of its time goes into making them few, which it does only if asked.
func (p *Problem) State(solution *Solution, few bool) ([]naming.Statement, error) {
	s := &stater{Problem: p, Solution: solution}
	sources := s.choose(func(t *tensor, v int32) bool { return p.Graph.Vars[v].Writer < 0 && s.isCut(t) })
	best, err := s.try(sources, nil)
	if err != nil {
		return nil, err
	}
	for round, last := 0, best; round < maxMendings && !s.isAsGood(best.Cost, solution.Cost); round++ {
		added := s.mendings(last, round)
		if len(added) == 0 {
			break
		}
		last, err = s.try(slices.Concat(last.stated, added), last)
		if err != nil {
			break // propagation cannot follow such statements, so the best so far stands
		}
		if s.isAsGood(last.Cost, best.Cost) {
			best = last
		}
	}
	s.reference = best.Cost
	// Small tensors seldom matter, and so can go together.
	others := slices.SortedStableFunc(slices.Values(best.stated[len(sources):]), func(a, b *tensor) int {
		return cmp.Compare(s.bytesOf(b.vars[0]), s.bytesOf(a.vars[0]))
	})
	best = s.withoutHarmful(best, others[:min(len(others), maxSuspects)])
	if !few {
		return s.statements(best.stated), nil
	}
	// The first often settles all the rest.
	if len(best.stated) > len(sources)+2 {
		if shorter, err := s.try(best.stated[:len(sources)+1], best); err == nil && s.accepts(shorter) {
			return s.statements(s.withoutFollowers(shorter, sources).stated), nil
		}
	}
	best = s.without(best, others)
	return s.statements(s.withoutFollowers(best, sources).stated), nil
}

// mendings returns the tensors to state next. At first those are where the solution reshards. Then they are
// where a trial starts to stray from it, and when that is no help or the rounds run out, all that stray.
func (s *stater) mendings(last *trial, round int) (added []*tensor) {
	strays := func(v int32) bool { return s.strays(last.plan, v) }
	startsStraying := func(v int32) bool {
		follows := func(input int32) bool { return input >= 0 && 8*s.bytesOf(input) >= s.bytesOf(v) && strays(input) }
		writer := s.Graph.Vars[v].Writer
		return strays(v) && (writer < 0 || !slices.ContainsFunc(s.Graph.Ops[writer].In, follows))
	}
	tests := []func(v int32) bool{s.changes, startsStraying, strays}[min(round, 1):]
	if round >= maxMendings-2 {
		tests = tests[1:]
	}
	for _, test := range tests {
		if len(added) == 0 {
			added = s.choose(func(t *tensor, v int32) bool { return test(v) && !slices.Contains(last.stated, t) })
		}
	}
	return added
}

func (s *stater) isAsGood(a, b Cost) bool {
	fits := s.Goal.Bytes == 0 || a.Peak <= max(s.Goal.Bytes, b.Peak)
	return fits && s.Goal.worth(a) <= s.Goal.worth(b)+tolerance*b.Weighed(s.Goal.Weights)
}

// accepts reports whether a trial is about as good as the solution, or as the best so far.
func (s *stater) accepts(t *trial) bool {
	if !s.isAsGood(t.Cost, s.reference) && !s.isAsGood(t.Cost, s.Cost) {
		return false
	}
	if s.Goal.worth(t.Cost) < s.Goal.worth(s.reference) {
		s.reference = t.Cost
	}
	return true
}

// try propagates. It does not measure a plan again that it has just seen.
func (s *stater) try(stated []*tensor, before *trial) (*trial, error) {
	defer s.work.Scratch()()
	s.trials++
	plan, err := s.propagate(s.statements(stated), s.file)
	if err != nil {
		return nil, err
	}
	// The strict check would refuse it, though further statements may mend that.
	if plan.findings > s.start.findings {
		return &trial{stated, plan, Cost{Time: Time{GPU: maxSeconds, Links: maxSeconds, Host: maxSeconds}}}, nil
	}
	if before != nil && plan.findings == before.plan.findings && slices.Equal(plan.operands, before.plan.operands) &&
		slices.Equal(plan.vars, before.plan.vars) {
		return &trial{stated, plan, before.Cost}, nil
	}
	own, err := s.measure(s.file, plan, s.Goal)
	return &trial{stated, plan, own}, err
}

// withoutHarmful takes back each of some statements that only costs a move, since its op does not follow it.
func (s *stater) withoutHarmful(best *trial, suspects []*tensor) *trial {
	for _, t := range suspects {
		if s.isAsGood(best.Cost, s.Cost) {
			break
		}
		shorter, err := s.try(except(best.stated, t), best)
		if err == nil && s.accepts(shorter) {
			best = shorter
		}
	}
	return best
}

func except(all []*tensor, some ...*tensor) []*tensor {
	return slices.DeleteFunc(slices.Clone(all), func(t *tensor) bool { return slices.Contains(some, t) })
}

// without takes back as many of some statements as it can, by halves, and the later ones first.
func (s *stater) without(best *trial, some []*tensor) *trial {
	rest := except(best.stated, some...)
	if len(rest) == len(best.stated) || s.trials > maxTrials {
		return best
	}
	if shorter, err := s.try(rest, best); err == nil && s.accepts(shorter) {
		return shorter
	}
	if len(some) == 1 {
		return best
	}
	half := len(some) / 2
	return s.without(s.without(best, some[half:]), some[:half])
}

// withoutFollowers takes back the statements on vectors and caches, if the rest does as well.
func (s *stater) withoutFollowers(best *trial, sources []*tensor) *trial {
	rest := slices.DeleteFunc(slices.Clone(best.stated), func(t *tensor) bool {
		v := t.vars[0]
		isMinor := s.Typed.Type(v).Rank() < 2 || !s.Flow.Weight[v]
		return isMinor && s.Graph.Vars[v].Role.Persistent() && slices.Contains(sources, t)
	})
	if len(rest) == len(best.stated) {
		return best
	}
	if shorter, err := s.try(rest, best); err == nil && s.accepts(shorter) {
		return shorter
	}
	return best
}

// choose lists, in the order of the variables, the tensors that can be stated and have one that passes a test.
func (s *stater) choose(test func(t *tensor, v int32) bool) (chosen []*tensor) {
	s.work.Spend(budget.Propagation, 100*len(s.tensors))
	tested := map[*tensor]bool{}
	for v, t := range s.tensors {
		// The first and the last layer are where a class differs, if it does.
		isEnd := int32(v) == t.vars[0] || int32(v) == t.vars[len(t.vars)-1]
		if isEnd && !tested[t] && s.canState(int32(v)) && len(s.layoutOf(t).Partial) == 0 && test(t, int32(v)) {
			tested[t] = true
			chosen = append(chosen, t)
		}
	}
	return chosen
}

func (m *Model) canState(v int32) bool {
	source := m.Graph.Vars[v]
	if m.Stated.Tensors[v] != nil || source.Nested || source.Opaque || m.holderOf(v) != v || m.Flow.Replicated[v] {
		return false
	}
	if m.private[v] {
		return false
	}
	if source.Writer < 0 {
		return !m.Typed.Static[v]
	}
	region := m.regionOf[source.Writer]
	isRouted := region != nil && (slices.Contains(region.Private, v) || slices.Contains(region.Tallies, v))
	// What a loop carries is read under other names, and can be stated only where it enters.
	isUsed := m.readers[v] > 0 || source.Result || m.Graph.Repeats && m.Flow.Rewritten[v]
	root, isStored := m.storageRoots[v]
	return isUsed && !isRouted && (!isStored || root == v) && !m.Typed.Static[v]
}

func (s *stater) at(e end) *strategy.Layout { return e.ports.layouts[s.choices[e.node.index]] }

// layoutOf returns a tensor's in the solution. One that is only an edge is stated as its reader takes it.
func (s *stater) layoutOf(t *tensor) *strategy.Layout {
	switch {
	case t.node != nil:
		return t.layouts[s.choices[t.index]]
	case t.reader.node != nil:
		return s.at(t.reader)
	}
	return s.at(s.writerOf(t.vars[0]))
}

func (s *stater) isCut(t *tensor) bool { return s.formOf(s.layoutOf(t)).cut != 0 }

// operandsOf returns op i's in the solution.
func (s *stater) operandsOf(i int32) []*strategy.Layout {
	return s.siteOf[i].options[s.choices[s.opNodes[i].index]].Operands
}

// changes reports whether the solution reshards an activation, or an input of the op that writes it.
func (s *stater) changes(v int32) bool {
	i := s.Graph.Vars[v].Writer
	if i < 0 || s.Flow.Weight[v] {
		return false
	}
	op := &s.Graph.Ops[i]
	for k, l := range s.operandsOf(i) {
		isLooked := k < len(op.In) || op.Operand(k) == v
		if l != nil && isLooked && !s.Flow.Weight[op.Operand(k)] && l != s.layoutOf(s.tensors[op.Operand(k)]) {
			return true
		}
	}
	return false
}

// strays reports whether a plan has a variable otherwise than the solution does.
func (s *stater) strays(plan *propagated, v int32) bool {
	return s.formOf(plan.vars[v]) != s.formOf(s.layoutOf(s.tensors[v]))
}

func (s *stater) statements(stated []*tensor) []naming.Statement {
	statements := make([]naming.Statement, len(stated))
	for k, t := range stated {
		statements[k].Sharding = s.layouts.Sharding(s.layoutOf(t))
		for _, v := range t.vars {
			if s.canState(v) {
				statements[k].Vars = append(statements[k].Vars, v)
			}
		}
	}
	return statements
}
