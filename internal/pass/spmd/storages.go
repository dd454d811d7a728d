package spmd

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/strategy"
)

// This file cuts a tensor that is written through one view while another is in use. A write into a
// resharded copy would not reach the others, so every view must take the tensor just as it is cut.

// readStorages gives each storage the layouts that it starts with: those that
// follow from what is stated, or whole ones.
func (p *problem) readStorages() error {
	for k := range p.typed.Storages {
		s := &p.typed.Storages[k]
		root := s.Vars[0]
		if p.flow.Replicated[p.flow.Class[root]] {
			continue
		}
		l, stated := p.layouts.Replicated(p.baseMesh, p.typed.TypeOf[root]), int32(-1)
		for _, v := range s.Vars {
			p.storages[p.flow.Class[v]] = s
			if target := p.targetOf(v); target.Layout != nil && stated < 0 {
				l, stated = p.toRoot(s, v, target.Layout), v
			}
		}
		layouts := p.throughViews(s, l)
		if layouts == nil {
			return fmt.Errorf("tensor %q cannot be sharded as stated: an op writes into it in place while "+
				"another view of it is in use, so each view must take it as it is; "+
				"cut only the dims that all the views keep",
				p.graph.Vars[max(stated, root)].Name)
		}
		maps.Copy(p.firstHints, layouts)
	}
	return nil
}

// toRoot returns the layout of a storage's first variable from which v has as many of l's cuts as it can.
func (p *problem) toRoot(s *infer.Storage, v int32, l *strategy.Layout) *strategy.Layout {
	for v != s.Vars[0] {
		i := p.graph.Vars[v].Writer
		op := &p.graph.Ops[i]
		if _, writes := p.typed.InPlace[i]; !writes {
			l = p.implied(i, len(op.In)+slices.Index(op.Out, v), l)[0]
		}
		v = op.In[0]
	}
	return l
}

// throughViews returns, by class, the layouts of a storage whose first variable has the given one, or nil if it cannot.
// All must use the same digits, and have no copies, so that their gradients need no moves between them either.
func (p *problem) throughViews(s *infer.Storage, root *strategy.Layout) map[int32]*strategy.Layout {
	p.work.Spend(budget.Propagation, 500*len(s.Vars))
	layouts := map[int32]*strategy.Layout{p.flow.Class[s.Vars[0]]: root}
	for _, i := range s.Ops {
		op := &p.graph.Ops[i]
		in := layouts[p.flow.Class[op.In[0]]]
		if _, writes := p.typed.InPlace[i]; writes {
			layouts[p.flow.Class[op.Out[0]]] = in
			continue
		}
		operands := p.implied(i, 0, in)
		if operands[0] != in {
			return nil
		}
		for k, v := range op.Out {
			layouts[p.flow.Class[v]] = operands[len(op.In)+k]
		}
	}
	for class, l := range layouts {
		if len(l.Partial) > 0 || p.layouts.HasCopies(l) || !slices.Equal(p.layouts.Digits(l), p.layouts.Digits(root)) {
			return nil
		}
		if target := p.targets[class]; target.Layout != nil && p.fill(target, l) != l {
			return nil
		}
	}
	return layouts
}

// cutStorage cuts a storage further, as far as it can, like what an op gives for one of its variables.
// The rest of the sweep goes on from that, and the next makes the ops before agree.
func (a *attempt) cutStorage(s *infer.Storage, v int32, gives *strategy.Layout) {
	root := a.hints[a.flow.Class[s.Vars[0]]]
	// Each write may cut only its own segment of a dim, so what they ask for is added up.
	all := strategy.Target{Layout: cmp.Or(a.asked[s], root), Open: math.MaxUint64}
	a.asked[s] = a.fill(all, a.toRoot(s, v, a.layouts.Reduced(gives)))
	for dim := range root.Dims {
		finer := a.layouts.CutFurther(root, dim, a.asked[s])
		if finer == root {
			continue
		}
		for class, l := range a.throughViews(s, finer) {
			root, a.stale = finer, true
			a.hints[class] = l
			if a.current[class] != nil {
				a.current[class] = l
			}
		}
	}
}

// keepView has op i take and give its operands as they are, if it makes a view in a storage.
func (a *attempt) keepView(i int32, operands []strategy.Operand) {
	op := &a.graph.Ops[i]
	if len(a.storages) == 0 || len(op.Out) == 0 || op.Out[0] < 0 || len(op.Bodies) > 0 {
		return
	}
	s := a.storages[a.flow.Class[op.Out[0]]]
	if _, writes := a.typed.InPlace[i]; s == nil || writes || op.Out[0] == s.Vars[0] {
		return
	}
	operands[0].Stated = operands[0].Have
	for k := len(op.In); k < len(operands); k++ {
		operands[k].Stated = operands[k].Want.Layout
	}
}
