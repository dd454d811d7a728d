// Package spmd propagates a few stated shardings to every tensor and op. It
// sees ops only through their rules.
//
// A forward pass lets each op choose how to run on its inputs as they lie.
// Unfinished sums are first carried as far as they can go, and then each is
// reduced where it is smallest. A backward pass moves slices upstream, which
// cuts whatever all its readers want cut and never adds communication.
package spmd

import (
	"context"
	"fmt"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
)

// A Structure is what propagation knows of a graph before any sharding is
// stated. It is immutable, so many problems can share it.
type Structure struct {
	graph *flat.Graph
	rules []*rule.Rule // per op
	count int          // of distinct rules
	// Variables of one type share an index into types.
	typeOf []int32
	types  []rule.Type
	// class holds the variable whose sharding each must share, usually itself.
	class []int32
	// pinned classes are written more than once, so their sharding is never partial or refined.
	pinned []bool
	whole  []bool
	// readers counts the operands that read a variable's elements.
	readers []int32
	// weight marks parameters and views of them.
	weight []bool
	// gradients maps each finished gradient to its parameter.
	gradients map[int32]int32
}

// NewStructure takes a rule per op and a type per variable. Each of ties joins
// two variables that must be sharded alike, and whole lists those that must be
// replicated.
func NewStructure(g *flat.Graph, rules []*rule.Rule, typeOf []int32, types []rule.Type, ties [][2]int32, whole []int32) *Structure {
	n := len(g.Vars)
	s := &Structure{graph: g, rules: rules, typeOf: typeOf, types: types, class: make([]int32, n),
		pinned: make([]bool, n), whole: make([]bool, n), readers: make([]int32, n), weight: make([]bool, n), gradients: map[int32]int32{}}
	for v := range s.class {
		s.class[v] = int32(v)
	}
	root := func(v int32) int32 {
		for s.class[v] != v {
			v, s.class[v] = s.class[v], s.class[s.class[v]]
		}
		return v
	}
	for _, tie := range ties {
		a, b := root(tie[0]), root(tie[1])
		s.class[max(a, b)], s.pinned[min(a, b)] = min(a, b), true
	}
	for i, v := range g.Vars {
		c := root(int32(i))
		s.class[i], s.weight[i] = c, v.Role == program.Parameter
		s.pinned[c] = s.pinned[c] || v.Writes > 1 || v.Writes == 1 && v.Role != program.Activation
		s.whole[c] = s.whole[c] || !types[typeOf[i]].Known
		if p, ok := g.Names[v.GradientOf]; ok && types[typeOf[i]].Known && sameShape(types[typeOf[i]], types[typeOf[p]]) {
			s.gradients[int32(i)] = p
		}
	}
	for v, c := range s.class {
		s.weight[c] = s.weight[c] || s.weight[v]
	}
	for v, c := range s.class {
		s.weight[v] = s.weight[c]
	}
	for _, v := range whole {
		s.whole[s.class[v]] = true
	}
	for i, op := range g.Ops {
		r := rules[i]
		s.count = max(s.count, r.ID+1)
		for k, v := range op.In {
			if v >= 0 && (r.In[k].Use == rule.Data || r.In[k].Use == rule.Size) {
				s.readers[v]++
			}
		}
		if passesOn(r) && len(op.In) > 0 && op.In[0] >= 0 && s.weight[op.In[0]] {
			for _, v := range op.Out {
				if v >= 0 {
					s.weight[v] = true
				}
			}
		}
	}
	return s
}

// passesOn reports whether an op computes nothing with its input.
func passesOn(r *rule.Rule) bool { return r.View != rule.Copies || r.Converts }

// A Statement is a sharding that someone chose, on one of the problem's meshes.
type Statement struct {
	Mesh     int32
	Sharding distattr.Sharding
}

// A StatedOp is an op's stated mesh and entries: inputs, then outputs, nil where there is none.
type StatedOp struct {
	Mesh    int32
	Entries []*distattr.Sharding
}

// A Problem is a graph with what is stated about it.
type Problem struct {
	*Structure
	Meshes []mesh.Mesh
	// Base is the mesh of whatever nothing places elsewhere.
	Base int32
	Vars []*Statement
	Ops  map[int32]*StatedOp
	// FSDP holds, per mesh, a bit for each axis over which weights are gathered for each use.
	FSDP []uint32
	// Rates holds, per mesh, each axis's bytes per second, or nil.
	Rates [][]float64
}

// A Solution gives every variable and operand an index into Layouts.
type Solution struct {
	Layouts []Statement
	Vars    []int32
	// Operands holds each op's inputs and then its outputs; -1 if omitted.
	Operands []int32
	OpMeshes []int32
	Impls    []string
	// Pulled holds, per variable, a bit for each axis that it got from its readers.
	Pulled []uint32
	// Gathered marks the operands that are gathered afresh for one op.
	Gathered []bool
	Findings []Finding
}

// A Finding is a mistake in what was stated.
type Finding struct {
	// Op is the first op that shows it, and Count the number that do.
	Op    int32
	Count int
	Text  string
}

// maxRounds bounds how often propagation starts again with what it has learnt
// about gradients and rewritten variables.
const maxRounds = 4

// Solve completes a problem. Equal problems have equal solutions.
func Solve(ctx context.Context, p *Problem) (_ *Solution, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	e, err := newEngine(work, p)
	if err != nil {
		return nil, err
	}
	best := e.solve(false)
	// Moving a cut to another dim is cheaper than gathering it, but may cost
	// more later. Only the totals can tell.
	if best.couldMove {
		if other := e.solve(true); reshard.Less(other.total(), best.total()) {
			best = other
		}
	}
	return best.solution(), nil
}

// Check returns what is wrong with the stated ops alone.
func Check(ctx context.Context, p *Problem) (_ []Finding, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	e, err := newEngine(work, p)
	if err != nil {
		return nil, err
	}
	s := e.newPass(false, nil)
	for i := range int32(len(p.graph.Ops)) {
		if p.Ops[i] != nil {
			s.visit(i)
		}
	}
	return s.findings(), nil
}

// An engine holds what all passes over one problem share.
type engine struct {
	*Problem
	work *budget.Meter
	layouts
	// stated holds each class's target, with no layout where nothing is stated.
	stated    []target
	decisions map[string]*decision
	refined   map[string]*decision
	fills     map[fillKey]*layout
	key       []byte
}

func newEngine(work *budget.Meter, p *Problem) (*engine, error) {
	e := &engine{Problem: p, work: work, stated: make([]target, len(p.class)), decisions: map[string]*decision{}, refined: map[string]*decision{},
		fills: map[fillKey]*layout{}}
	e.layouts = newLayouts(e)
	type use struct {
		statement *Statement
		kind      int32
	}
	known := map[use]target{}
	by := map[int32]int{}
	for v, st := range p.Vars[:len(p.class)] {
		if st == nil {
			continue
		}
		key := use{st, p.typeOf[v]}
		if known[key].layout == nil {
			known[key] = e.target(st, key.kind)
		}
		t, c := known[key], p.class[v]
		if old := e.stated[c]; old.layout != nil && old != t {
			return nil, fmt.Errorf("tensors %q and %q are one value of a branch or loop, so they cannot be sharded as %s and %s",
				p.graph.Vars[by[c]].Name, p.graph.Vars[v].Name, e.text(old.layout), e.text(t.layout))
		}
		if p.whole[c] && (len(e.spans(t.layout)) > 0 || !p.types[key.kind].Known && cuts(st.Sharding)) {
			return nil, fmt.Errorf("tensor %q must stay whole: its shape is not known, or it steers or leaves a body in a way that no rule covers", p.graph.Vars[v].Name)
		}
		if e.stated[c] = t; p.pinned[c] {
			by[c] = v
		}
	}
	return e, nil
}

func cuts(s distattr.Sharding) bool {
	for _, d := range s.Dims {
		if len(d.Parts()) > 0 {
			return true
		}
	}
	return len(s.Partial) > 0
}

func (e *engine) solve(move bool) *pass {
	hints := map[int32]*layout{}
	for round := 1; ; round++ {
		s := e.newPass(move, hints)
		if s.forward(); s.placeReductions() {
			s.forward()
		}
		s.backward()
		if round == maxRounds || !s.learn(hints) {
			return s
		}
	}
}
