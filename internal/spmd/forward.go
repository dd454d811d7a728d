package spmd

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// A pass is one attempt at a whole solution.
type pass struct {
	*engine
	move bool
	// hints holds layouts that an earlier round found for some classes.
	hints map[int32]*layout
	// of holds each class's layout, or nil until it is first met.
	of      []*layout
	copies  []copyOf
	decided []*decision
	// reduce marks the variables whose partial value goes no further.
	reduce []bool
	// finer holds, for a rewritten class, a cut that one of its writes had to give up.
	finer     map[int32]*layout
	pulled    []uint32
	couldMove bool
	scratch   []operand
}

// A copyOf is the last resharded copy of a variable, and the block that made it.
type copyOf struct {
	*layout
	owner int32
}

func (e *engine) newPass(move bool, hints map[int32]*layout) *pass {
	n := len(e.class)
	s := &pass{engine: e, move: move, hints: hints, of: make([]*layout, n), copies: make([]copyOf, n), reduce: make([]bool, n),
		decided: make([]*decision, len(e.rules)), pulled: make([]uint32, n), finer: map[int32]*layout{}}
	for v, readers := range e.readers {
		s.reduce[v] = readers > 1
	}
	return s
}

func (s *pass) forward() {
	clear(s.of)
	clear(s.copies)
	clear(s.finer)
	for i := range int32(len(s.rules)) {
		s.visit(i)
	}
	for v := range int32(len(s.of)) {
		s.read(v, s.Base)
	}
}

// wanted returns the target of a variable's class, which may have no layout.
func (s *pass) wanted(v int32) target {
	c := s.class[v]
	if l := s.hints[c]; l != nil {
		return target{layout: l}
	}
	if s.stated[c].layout == nil && s.whole[c] {
		return target{layout: s.replicated(s.Base, s.typeOf[v])}
	}
	if p, isGradient := s.gradients[v]; isGradient && s.stated[c].layout == nil {
		l := s.read(p, s.Base)
		return target{layout: s.intern(l.mesh, s.typeOf[v], slices.Clone(l.dims), nil)}
	}
	return s.stated[c]
}

// read returns how a variable lies. One that nothing has placed goes on mesh m, replicated.
func (s *pass) read(v, m int32) *layout {
	c := s.class[v]
	if s.of[c] == nil {
		if s.of[c] = s.stated[c].layout; s.hints[c] != nil {
			s.of[c] = s.hints[c]
		}
		if s.of[c] == nil {
			s.of[c] = s.replicated(m, s.typeOf[v])
		}
	}
	return s.of[c]
}

// meshOf returns the mesh that an op runs on: its own, its output's, its weight's or its first input's.
func (s *pass) meshOf(i int32) int32 {
	if stated := s.Ops[i]; stated != nil {
		return stated.Mesh
	}
	op := &s.graph.Ops[i]
	for _, v := range op.Out {
		if v >= 0 && s.stated[s.class[v]].layout != nil {
			return s.stated[s.class[v]].mesh
		}
	}
	m := int32(-1)
	for _, v := range op.In {
		if v < 0 {
			continue
		}
		l := s.of[s.class[v]]
		if l == nil {
			l = s.stated[s.class[v]].layout
		}
		if l != nil && s.weight[v] {
			return l.mesh
		}
		if l != nil && m < 0 {
			m = l.mesh
		}
	}
	if m < 0 {
		return s.Base
	}
	return m
}

// gathers reports whether op i, on mesh m, gathers its input v for itself alone.
func (s *pass) gathers(i, m, v int32) bool {
	return s.weight[v] && s.FSDP[m] != 0 && !passesOn(s.rules[i]) && s.graph.Ops[i].Phase != program.Optimizer
}

func (s *pass) visit(i int32) {
	op, r, m := &s.graph.Ops[i], s.rules[i], s.meshOf(i)
	s.work.Spend(budget.Propagation, 100+60*(len(op.In)+len(op.Out)))
	operands := s.scratch[:0]
	for _, v := range op.In {
		o := operand{kind: -1}
		if v >= 0 {
			o = operand{kind: s.typeOf[v], have: s.read(v, m)}
			if c := s.copies[v]; c.owner == op.Owner {
				o.copied = c.layout
			}
			if s.weight[v] {
				o.flags |= isWeight
			}
			if s.gathers(i, m, v) {
				o.flags |= isGathered
			}
			if s.reduce[v] && len(o.have.partial) > 0 {
				o.flags |= mustReduce
			}
		}
		operands = append(operands, o)
	}
	for _, v := range op.Out {
		o := operand{kind: -1}
		if v >= 0 {
			c := s.class[v]
			if o = (operand{kind: s.typeOf[v], want: target{layout: s.of[c]}}); s.of[c] == nil {
				o.want = s.wanted(v)
			}
			if s.pinned[c] || s.graph.Vars[v].Result {
				o.flags |= mustReduce
			}
		}
		operands = append(operands, o)
	}
	if stated := s.Ops[i]; stated != nil {
		s.addEntries(stated, r, operands)
	}
	s.scratch = operands
	d := s.decide(r, m, operands, s.move)
	s.decided[i], s.couldMove = d, s.couldMove || d.couldMove
	for k, v := range op.In {
		if need := d.operands[k]; need != nil && need != operands[k].have && operands[k].flags&isGathered == 0 &&
			!s.pinned[s.class[v]] && s.price(operands[k].have, need).calls > 0 && len(need.partial) == 0 {
			if old := s.copies[v]; old.layout == nil || old.owner != op.Owner || s.price(old.layout, need).calls > 0 {
				s.copies[v] = copyOf{need, op.Owner}
			}
		}
	}
	for k, v := range op.Out {
		if result := d.results[k]; result != nil {
			c, gives := s.class[v], d.operands[len(op.In)+k]
			if s.of[c] != nil && gives != result && s.contains(gives, result) {
				s.finer[c] = s.reduced(gives)
			}
			s.of[c] = result
		}
	}
}

// addEntries records a stated attribute. With no rule to fill them in, missing
// entries take the variables' stated shardings.
func (s *pass) addEntries(stated *StatedOp, r *rule.Rule, operands []operand) {
	partly := slices.ContainsFunc(stated.Entries, func(e *distattr.Sharding) bool { return e != nil })
	for k := range operands {
		o := &operands[k]
		switch entry := stated.Entries[k]; {
		case entry != nil:
			o.entry = s.target(&Statement{stated.Mesh, *entry}, o.kind).layout
		case partly && r.Missing && o.want.layout != nil:
			o.entry = s.on(o.want.layout, stated.Mesh)
		}
	}
}

// placeReductions finds where each partial value is cheapest to reduce, and
// reports whether that is anywhere earlier than it could go. A partial value
// passes only to a sole reader, so its ways form trees, and this is exact.
func (s *pass) placeReductions() (changed bool) {
	// best holds the fewest bytes that reduce a variable, at it or before it.
	best := make([]int64, len(s.of))
	before := make([]int64, len(s.decided))
	carried := func(i int) (inputs []int32) {
		if a := s.decided[i].assignment; len(a.passed) > 0 && s.Ops[int32(i)] == nil {
			for _, k := range a.through {
				if v := s.graph.Ops[i].In[k]; v >= 0 && len(s.of[s.class[v]].partial) > 0 && !s.reduce[v] {
					inputs = append(inputs, v)
				}
			}
		}
		return inputs
	}
	for v, c := range s.class {
		best[v] = s.of[c].bytes
	}
	for i, op := range s.graph.Ops {
		for _, v := range carried(i) {
			before[i] += best[v]
		}
		if gives := s.firstOutput(i); before[i] > 0 && slices.Equal(gives.partial, s.decided[i].assignment.passed) {
			best[op.Out[0]] = min(gives.bytes, before[i])
		}
	}
	// goesOn marks values that stay partial in their reader, and late those that end in a result.
	goesOn, late := make([]bool, len(s.of)), make([]bool, len(s.of))
	for i, op := range slices.Backward(s.graph.Ops) {
		inputs := carried(i)
		if len(inputs) == 0 {
			continue
		}
		out, gives := op.Out[0], s.firstOutput(i)
		result := s.of[s.class[out]]
		// A result is reduced last on a tie, so that it can wait for others in a bucket.
		late[out] = late[out] || s.graph.Vars[out].Result
		needed := !goesOn[out] && (s.readers[out] > 0 || len(result.partial) == 0) && len(s.stated[s.class[out]].partialAxes()) == 0
		early := needed && (before[i] < gives.bytes || before[i] == gives.bytes && !late[out])
		for _, v := range inputs {
			s.reduce[v], goesOn[v], late[v], changed = early, !early, late[out], changed || early
		}
	}
	return changed
}

func (s *pass) firstOutput(i int) *layout {
	if op := s.graph.Ops[i]; len(op.Out) > 0 {
		return s.decided[i].operands[len(op.In)]
	}
	return nil
}

func (t target) partialAxes() []distattr.Partial {
	if t.layout == nil {
		return nil
	}
	return t.partial
}

// learn adds to hints what this round found too late to use, and reports whether there was any.
func (s *pass) learn(hints map[int32]*layout) (learnt bool) {
	for c, l := range s.finer {
		if s.stated[c].layout == nil && !s.whole[c] && l != s.of[c] {
			hints[c], learnt = l, true
		}
	}
	for gradient, p := range s.gradients {
		gradient, p = s.class[gradient], s.class[p]
		if s.stated[gradient].layout == nil && !slices.EqualFunc(s.of[gradient].dims, s.of[p].dims, identical) {
			hints[p], learnt = s.of[p], true
		}
	}
	return learnt
}
