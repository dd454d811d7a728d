package spmd

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/rule"
)

// backward cuts each variable further wherever all its readers would only slice it.
func (s *pass) backward() {
	// asked holds the cuts that all of a variable's readers have in common.
	asked := make([]*layout, len(s.of))
	var goals []*layout
	for i := len(s.decided) - 1; i >= 0; i-- {
		op, d := &s.graph.Ops[i], s.decided[i]
		s.work.Spend(budget.Propagation, 20*(len(op.In)+len(op.Out)))
		goals = goals[:0]
		finer := false
		for k, v := range op.Out {
			var goal *layout
			if gives := d.operands[len(op.In)+k]; gives != nil {
				goal = s.goal(v, asked[v])
				finer = finer || goal != nil && goal != gives
			}
			goals = append(goals, goal)
		}
		if finer && s.Ops[int32(i)] == nil {
			d = s.refine(d, goals)
			for k, v := range op.Out {
				if gives := d.operands[len(op.In)+k]; d != s.decided[i] && gives != nil && !s.pinned[s.class[v]] {
					s.pull(v, gives)
				}
			}
			s.decided[i] = d
		}
		for k, v := range op.In {
			if need := d.operands[k]; need != nil && asked[v] == nil {
				asked[v] = need
			} else if need != nil {
				asked[v] = s.meet(asked[v], need)
			}
		}
	}
	for v, source := range s.graph.Vars {
		if source.Writes == 0 && asked[v] != nil && !s.pinned[s.class[v]] {
			s.pull(int32(v), asked[v])
		}
	}
}

// open returns a variable's layout, with the dims that may still be cut further.
func (s *pass) open(v int32) target {
	c := s.class[v]
	t := target{s.of[c], ^uint64(0)}
	if s.stated[c].layout != nil {
		t.open = s.stated[c].open
	}
	if _, isGradient := s.gradients[v]; isGradient || s.pinned[c] || s.whole[c] || s.hints[c] != nil {
		t.open = 0
	}
	return t
}

// goal returns the most that v's writer should cut it, or nil if nothing cares.
func (s *pass) goal(v int32, asked *layout) *layout {
	t := s.open(v)
	switch {
	case t.open == 0 || asked == nil && s.stated[s.class[v]].layout != nil:
		return t.layout
	case asked == nil:
		return nil
	}
	return s.filled(t, asked)
}

// filled is fill, remembered.
func (s *pass) filled(t target, offer *layout) *layout {
	if t.layout == offer {
		return offer
	}
	key := fillKey{t, offer}
	if s.fills[key] == nil {
		s.fills[key] = s.fill(t, offer)
	}
	return s.fills[key]
}

type fillKey struct {
	target
	offer *layout
}

// pull gives v's open dims the cuts of l.
func (s *pass) pull(v int32, l *layout) {
	old := s.of[v]
	if s.of[v] = s.filled(s.open(v), l); s.of[v] != old {
		for _, span := range s.spans(s.of[v]) {
			if !slices.Contains(s.spans(old), span) {
				s.pulled[v] |= 1 << span.Axis
			}
		}
	}
}

// refine returns d with whichever further cuts bring its outputs nearer their
// goals without leaving anything more to reduce.
func (e *engine) refine(d *decision, goals []*layout) *decision {
	key := appendInts(e.key[:0], int64(d.id))
	for _, goal := range goals {
		key = appendInts(key, idOf(goal))
	}
	e.key = key
	if known := e.refined[string(key)]; known != nil {
		return known
	}
	best, inputs := d, len(d.assignment.rule.In)
	for k, goal := range goals {
		if goal == nil {
			continue
		}
		goal = e.on(goal, d.assignment.mesh)
		for i, dim := range d.assignment.rule.Out[k].Dims {
			// Stretches of one dim are cut together or not at all, so offer the dim in every output.
			a := best.assignment.clone()
			for j, other := range goals {
				e.work.Spend(budget.Propagation, 10+10*len(a.rule.Out[j].Dims))
				if other != nil && j != k && sharesStretch(a.rule, dim, j) {
					a.adopt(inputs+j, e.on(other, a.mesh))
				}
			}
			for j, cut := range a.split(dim, goal.dims[i]) {
				a.offer(dim.Factors[j], cut)
			}
			if operands := a.operands(); e.nearer(best, operands, goals) {
				best = &decision{assignment: a, operands: operands, impl: a.impl(), finding: d.finding}
			}
		}
	}
	if best != d {
		best.id = int32(len(e.decisions) + len(e.refined))
	}
	e.refined[string(key)] = best
	return best
}

// sharesStretch reports whether output j has another stretch of the dim that dim's factor is one of.
func sharesStretch(r *rule.Rule, dim rule.Dim, j int) bool {
	return slices.ContainsFunc(r.Out[j].Dims, func(d rule.Dim) bool {
		return len(d.Factors) == 1 && len(dim.Factors) == 1 && d.Factors[0] != dim.Factors[0] &&
			r.Factors[d.Factors[0]].Group == r.Factors[dim.Factors[0]].Group
	})
}

// nearer reports whether operands differ from d's only by cuts that the goals
// have, and that leave no input in unequal segments.
func (e *engine) nearer(d *decision, operands, goals []*layout) bool {
	inputs, changed := len(operands)-len(goals), false
	for k, l := range operands {
		old := d.operands[k]
		if l == nil || l == old {
			continue
		}
		if k < inputs && d.assignment.rule.In[k].Use == rule.Shaped && e.reduced(old) == l {
			operands[k] = old
			continue
		}
		if changed = true; !slices.Equal(l.partial, old.partial) || !e.contains(l, old) {
			return false
		}
		for i, dim := range l.dims {
			if identical(dim, old.dims[i]) {
				continue
			}
			if k < inputs && dim.Odd != nil && !tiles(e.grid(l.mesh), dim.Odd) {
				return false
			}
			if k >= inputs && goals[k-inputs] != nil {
				g, goal, n := e.grid(l.mesh), e.on(goals[k-inputs], l.mesh).dims[i], e.shape(l)[i]
				if !g.Contains(g.Union(old.dims[i], goal, n, nil), dim, n) {
					return false
				}
			}
		}
	}
	return changed
}

// total returns about what the pass's reshards cost in all.
func (s *pass) total() float64 {
	var total float64
	paid := map[[2]int32]bool{}
	for i, op := range s.graph.Ops {
		d := s.decided[i]
		for k, v := range op.In {
			if need := d.operands[k]; need != nil && need != s.of[s.class[v]] && !paid[[2]int32{v, need.id}] {
				paid[[2]int32{v, need.id}] = !s.gathers(int32(i), d.assignment.mesh, v)
				total += s.price(s.of[s.class[v]], need).cost
			}
		}
		for k, v := range op.Out {
			if gives := d.operands[len(op.In)+k]; gives != nil {
				total += s.price(gives, s.of[s.class[v]]).cost
			}
		}
	}
	return total
}

func (s *pass) solution() *Solution {
	out := &Solution{Vars: make([]int32, len(s.of)), Operands: make([]int32, 0, s.graph.Operands), Gathered: make([]bool, s.graph.Operands),
		OpMeshes: make([]int32, len(s.decided)), Impls: make([]string, len(s.decided)), Pulled: s.pulled, Findings: s.findings()}
	for v, c := range s.class {
		out.Vars[v] = s.of[c].id
	}
	for i, op := range s.graph.Ops {
		d := s.decided[i]
		out.OpMeshes[i], out.Impls[i] = d.assignment.mesh, d.impl
		for k, l := range d.operands {
			var v int32
			if k < len(op.In) {
				v = op.In[k]
				out.Gathered[len(out.Operands)] = v >= 0 && s.gathers(int32(i), d.assignment.mesh, v)
			} else {
				v = op.Out[k-len(op.In)]
			}
			if l == nil && v >= 0 {
				if l = s.of[s.class[v]]; l.mesh != d.assignment.mesh {
					l = s.on(l, d.assignment.mesh)
				}
				if stated := s.Ops[int32(i)]; stated != nil && stated.Entries[k] != nil {
					l = s.target(&Statement{stated.Mesh, *stated.Entries[k]}, s.typeOf[v]).layout
				}
				if r := s.rules[i]; r.Impl != "" && d.impl == distattr.Default && s.reduced(l) != s.replicated(l.mesh, l.kind) {
					out.Impls[i] = r.Impl
				}
			}
			out.Operands = append(out.Operands, int32(idOf(l)))
		}
	}
	out.Layouts = make([]Statement, len(s.all))
	for i, l := range s.all {
		out.Layouts[i] = Statement{l.mesh, s.sharding(l)}
	}
	return out
}
