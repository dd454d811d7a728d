// Package dataflow finds how the variables of a typed graph relate, whatever
// their shardings: which are one value, which are weights, and who reads them.
package dataflow

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// A Result holds one entry per variable in each slice, except Mutations.
type Result struct {
	// Class holds the variable whose sharding each must share, which is usually
	// itself. A loop's carried value and a tensor written in place have several names.
	Class []int32
	// Rewritten marks the classes that are written more than once. One layout
	// has to serve all their values, so it is never partial, nor cut further afterwards.
	Rewritten []bool
	// Replicated marks the classes that cannot be cut.
	Replicated []bool
	// Readers counts the operands that read a variable's elements.
	Readers []int32
	// Weight marks parameters, and their views and casts.
	Weight []bool
	// Gradients maps each finished gradient to its parameter.
	Gradients map[int32]int32
	Mutations []Mutation
}

// A Mutation is an op that writes in place into a persistent tensor, or into a view of it.
type Mutation struct{ Op, Tensor int32 }

// Run analyses a graph.
func Run(work *budget.Meter, g *flat.Graph, typed *infer.Result) *Result {
	g.Charge(work)
	n := len(g.Vars)
	r := &Result{
		Class:      make([]int32, n),
		Rewritten:  make([]bool, n),
		Replicated: make([]bool, n),
		Readers:    make([]int32, n),
		Weight:     make([]bool, n),
		Gradients:  map[int32]int32{},
		Mutations:  findMutations(g, typed),
	}
	r.joinClasses(typed.Ties)
	r.describeClasses(g, typed)
	r.describeStorages(typed.Storages)
	r.followOps(g, typed.Rules)
	return r
}

// Gathers reports whether FSDP, if an op's mesh has it, gathers the op's input v for that op alone.
func (r *Result) Gathers(op *flat.Op, of *rule.Rule, v int32) bool {
	return r.Weight[v] && !of.ViewOrCast() && op.Phase != program.Optimizer
}

// joinClasses is a union-find, in which the lowest variable stands for a class.
func (r *Result) joinClasses(ties [][2]int32) {
	for v := range r.Class {
		r.Class[v] = int32(v)
	}
	root := func(v int32) int32 {
		for r.Class[v] != v {
			parent := r.Class[v]
			r.Class[v] = r.Class[parent]
			v = parent
		}
		return v
	}
	for _, tie := range ties {
		a, b := root(tie[0]), root(tie[1])
		r.Class[max(a, b)] = min(a, b)
		r.Rewritten[min(a, b)] = true
	}
	for v := range r.Class {
		r.Class[v] = root(int32(v))
	}
}

func (r *Result) describeClasses(g *flat.Graph, typed *infer.Result) {
	for i, source := range g.Vars {
		v, class := int32(i), r.Class[i]
		if source.Role == program.Parameter {
			r.Weight[class] = true
		}
		if source.Writes > 1 || source.Writes == 1 && source.Role != program.Activation {
			r.Rewritten[class] = true
		}
		t := typed.Type(v)
		if !t.Known() {
			r.Replicated[class] = true
			continue
		}
		p, ok := g.Names[source.GradientOf]
		if ok && typed.Type(p).Known() && slices.Equal(t.Shape, typed.Type(p).Shape) {
			r.Gradients[v] = p
		}
	}
	for v, class := range r.Class {
		r.Weight[v] = r.Weight[class]
	}
	for _, v := range typed.Whole {
		r.Replicated[r.Class[v]] = true
	}
}

// describeStorages keeps a storage whole if any of it must be, or is one value with a variable outside it.
func (r *Result) describeStorages(storages []infer.Storage) {
	if len(storages) == 0 {
		return
	}
	outside := make([]int32, len(r.Class)) // by class
	for _, class := range r.Class {
		outside[class]++
	}
	for _, s := range storages {
		for _, v := range s.Vars {
			outside[r.Class[v]]--
		}
		isBound := func(v int32) bool { return outside[r.Class[v]] > 0 || r.Replicated[r.Class[v]] }
		whole := slices.ContainsFunc(s.Vars, isBound)
		for _, v := range s.Vars {
			outside[r.Class[v]]++
			r.Rewritten[r.Class[v]] = true
			r.Replicated[r.Class[v]] = whole
		}
	}
}

func (r *Result) followOps(g *flat.Graph, rules []*rule.Rule) {
	for i, op := range g.Ops {
		for k, v := range op.In {
			if use := rules[i].In[k].Use; v >= 0 && (use == rule.Data || use == rule.Size) {
				r.Readers[v]++
			}
		}
		if !rules[i].ViewOrCast() || len(op.In) == 0 || op.In[0] < 0 || !r.Weight[op.In[0]] {
			continue
		}
		for _, v := range op.Out {
			if v >= 0 {
				r.Weight[v] = true
			}
		}
	}
}

func findMutations(g *flat.Graph, typed *infer.Result) (mutations []Mutation) {
	if len(typed.Ties) == 0 {
		return nil
	}
	tied := map[[2]int32]bool{}
	for _, tie := range typed.Ties {
		tied[tie] = true
	}
	base := map[int32]int32{} // the persistent tensor whose memory a variable shares
	for _, v := range g.Persistent {
		base[v] = v
	}
	for i, op := range g.Ops {
		if len(op.In) == 0 || len(op.Out) == 0 || len(op.Bodies) > 0 {
			continue
		}
		tensor, ok := base[op.In[0]]
		inPlace := tied[[2]int32{op.In[0], op.Out[0]}] && op.Owner < 0
		if !ok || !inPlace && !typed.Rules[i].SharesMemory() {
			continue
		}
		if inPlace {
			mutations = append(mutations, Mutation{int32(i), tensor})
		}
		for _, out := range op.Out {
			if out >= 0 {
				base[out] = tensor
			}
		}
	}
	return mutations
}
