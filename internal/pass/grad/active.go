package grad

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file finds the values that get a gradient: those that depend on a
// trained parameter, and on which a result depends.

// An edge says that a value depends on another.
type edge struct{ from, to int32 }

func (d *deriver) findActive() {
	edges := d.dependencies()
	var sources, results []int32
	for _, u := range d.Program.Updates {
		if d.Program.IsVar(u.Var) {
			sources = append(sources, u.Var)
		}
	}
	for _, port := range d.Program.Results {
		results = append(results, port.Value)
	}
	d.active = reach(len(d.Program.Values), edges, append(sources, d.Inputs...))
	d.checkUpdates()
	for i, e := range edges {
		edges[i] = edge{e.to, e.from}
	}
	for value, needed := range reach(len(d.Program.Values), edges, results) {
		d.active[value] = d.active[value] && needed
	}
	d.checkHandedOn()
}

// checkUpdates finds the flaw of an op that gives nothing, and writes what has a gradient into its inputs, or
// into a copy of one that has. The backward pass follows only what ops give. active must mark all that may have one.
func (d *deriver) checkUpdates() {
	for i := 0; i < len(d.Program.Code) && len(d.Typed.Updated) > 0; i++ {
		run := &d.Program.Code[i]
		op, r := &d.graph.Ops[run.Op], d.Typed.Rules[run.Op]
		if run.Kind != lowered.Run || len(r.Updates) == 0 || len(op.Out) > 0 || d.isStopped(run.Op) {
			continue
		}
		for k, value := range run.In {
			if d.isActive(value) && (value != op.In[k] || !slices.Contains(r.Updates, k)) {
				d.out.Flaw = cmp.Or(d.out.Flaw, fmt.Errorf("%s would lose the gradient of %q; use each tensor's own "+
					"in-place method", d.graph.Label(run.Op), d.graph.Name(op.In[k])))
			}
		}
	}
}

// isStopped reports whether op i is in a body through which no gradient passes.
func (d *deriver) isStopped(i int32) bool {
	owner := d.graph.Ops[i].Owner
	return owner >= 0 && (d.Typed.Rules[owner].NoGradient || d.isStopped(owner))
}

// checkHandedOn finds the flaw of an op that is to hand on a tensor with its gradient,
// where no move has a backward pass, and that returns a resharded copy instead.
func (d *deriver) checkHandedOn() {
	if len(d.handingOn) == 0 {
		return
	}
	assigned := map[int32]bool{}
	for i := range d.Program.Code {
		if in := &d.Program.Code[i]; in.Kind == lowered.Assign {
			assigned[in.Op] = true
		}
	}
	for _, run := range d.handingOn {
		op := &d.graph.Ops[run.Op]
		moved := run.In[0] != op.In[0] || run.Out[0] != op.Out[0]
		if moved && !assigned[run.Op] && d.isActive(op.Out[0]) && d.out.Flaw == nil {
			d.out.Flaw = fmt.Errorf("%s reshards %q under no_grad, which would lose its gradient; keep it whole",
				d.graph.Label(run.Op), d.graph.Name(op.In[0]))
		}
	}
}

// reach marks, of so many nodes, those that the edges lead to from the starts.
func reach(nodes int, edges []edge, starts []int32) []bool {
	// first and next chain each node's edges, counted from 1.
	first, next := make([]int32, nodes), make([]int32, len(edges)+1)
	for i, e := range edges {
		next[i+1] = first[e.from]
		first[e.from] = int32(i + 1)
	}
	reached := make([]bool, nodes)
	for stack := slices.Clone(starts); len(stack) > 0; {
		node := stack[len(stack)-1]
		stack = stack[:len(stack)-1]
		if reached[node] {
			continue
		}
		reached[node] = true
		for i := first[node]; i > 0; i = next[i] {
			stack = append(stack, edges[i-1].to)
		}
	}
	return reached
}

// continuous reports whether a value's type may have a gradient. An unknown type may.
func (d *deriver) continuous(value int32) bool {
	if value < 0 {
		return false
	}
	t := d.Program.PlaceOfValue(value).DType
	return t == "" || t.IsFloat() || strings.HasPrefix(string(t), "complex")
}

// passesGradient reports whether an op's outputs depend on the elements of its input k.
func (d *deriver) passesGradient(run *lowered.Instruction, k int) bool {
	r, op := d.Typed.Rules[run.Op], &d.graph.Ops[run.Op]
	if r.NoGradient || slices.Contains(r.Updates, k) {
		return false
	}
	// A body with no arguments reads the op's inputs under their own names.
	handsOn := slices.ContainsFunc(op.Bodies, func(b flat.Block) bool { return len(b.In) > 0 })
	return r.In[k].Use == rule.Data || handsOn
}

func (d *deriver) dependencies() []edge {
	edges := make([]edge, 0, d.graph.Operands)
	add := func(from []int32, to []int32) {
		d.work.Hold(budget.Program, 12*len(from)*len(to))
		for _, a := range from {
			for _, b := range to {
				if d.continuous(a) && d.continuous(b) {
					edges = append(edges, edge{a, b})
				}
			}
		}
	}
	var inputs []int32
	stoppedUntil := int32(0)
	for i := range d.Program.Code {
		in := &d.Program.Code[i]
		if in.Op < stoppedUntil {
			d.addSameTensors(in, add)
			continue
		}
		if in.Kind != lowered.Run {
			add(in.In, in.Out)
			continue
		}
		op := &d.graph.Ops[in.Op]
		if d.Typed.Rules[in.Op].NoGradient {
			stoppedUntil = op.End
			d.addSameTensors(in, add)
			continue
		}
		inputs = inputs[:0]
		for k, value := range in.In {
			if d.passesGradient(in, k) {
				inputs = append(inputs, value)
			}
		}
		add(inputs, in.Out)
		for _, body := range op.Bodies {
			if len(body.In) == 0 && len(body.Out) == len(in.Out) {
				for k := range body.Out {
					add(body.Out[k:k+1], in.Out[k:k+1])
				}
				continue
			}
			add(slices.Concat(inputs, body.Out), slices.Concat(in.Out, body.In))
		}
		// Every name of a tensor that is written in place sees what was written.
		if write := d.Typed.InPlace[in.Op]; write.Seen {
			add(op.Out[:1], write.Aliases)
		}
	}
	return edges
}

// addSameTensors adds the edges that remain where no gradient passes. An op in place returns its input
// itself, so a parameter that is written under no_grad is still trained. So may a cast with nothing to do.
func (d *deriver) addSameTensors(in *lowered.Instruction, add func(from, to []int32)) {
	op := &d.graph.Ops[in.Op]
	if in.Kind != lowered.Run {
		return
	}
	r := d.Typed.Rules[in.Op]
	_, inPlace := d.Typed.InPlace[in.Op]
	idle := r.MayAlias || r.Converts && r.View == rule.Same
	if (inPlace || idle) && !r.NoGradient && len(op.In) > 0 && len(op.Out) > 0 {
		add(op.In[:1], op.Out[:1])
		d.handingOn = append(d.handingOn, in)
	}
	for _, body := range op.Bodies {
		for k := range min(len(body.Out), len(in.Out)) {
			add(body.Out[k:k+1], in.Out[k:k+1])
		}
	}
}

// findPinned marks the values that stand for one tensor under several names, or for several
// over time. Their gradients are added up without any move, so all must be of one kind.
func (d *deriver) findPinned() {
	d.pinned = make([]bool, len(d.Program.Values))
	pin := func(values ...int32) {
		for _, value := range values {
			if value >= 0 {
				d.pinned[value] = true
			}
		}
	}
	for v, source := range d.graph.Vars {
		readFirst := source.Writer >= 0 && d.graph.Ops[source.Writer].Owner >= 0 &&
			slices.ContainsFunc(d.graph.Readers(int32(v)), func(reader int32) bool { return reader <= source.Writer })
		rewritten := source.Writes > 1 || source.Writes == 1 && source.Role != program.Activation
		d.pinned[v] = readFirst || rewritten || d.Flow.Replicated[d.Flow.Class[v]]
	}
	for i := range d.Program.Code {
		in := &d.Program.Code[i]
		op := &d.graph.Ops[in.Op]
		if in.Kind == lowered.Assign {
			pin(in.In...)
			pin(in.Out...)
		}
		if in.Kind != lowered.Run {
			continue
		}
		if len(op.Bodies) > 0 {
			pin(in.Out...)
			for k, value := range in.In {
				if d.passesGradient(in, k) {
					pin(value)
				}
			}
		}
		for _, body := range op.Bodies {
			pin(body.In...)
			pin(body.Out...)
		}
		if write := d.Typed.InPlace[in.Op]; write.Seen {
			pin(write.Aliases...)
			pin(op.Out[0])
		}
	}
}
