package optimizer

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/rule"
)

// findDataAxes returns, per parameter, the axes or parts of axes along which
// ranks use it on different data, so that their gradients must be summed. A use
// of what is made from parameters and constants alone counts as a use of them.
func findDataAxes(work *budget.Meter, in Input) map[int32][]digit.Span {
	f := &axisFinder{Input: in, work: work, graph: in.Program.Flat, axes: map[int32][]digit.Span{}}
	if in.Typed == nil {
		return f.axes
	}
	independent := f.independentOfInputs()
	for i, op := range slices.Backward(f.graph.Ops) {
		for k, v := range op.In {
			if v >= 0 && independent[v] && in.Typed.Rules[i].In[k].Use == rule.Data {
				f.noteUse(&f.graph.Ops[i], k)
			}
		}
	}
	for _, v := range f.graph.Persistent {
		// Each stage that holds a tied weight computes a term of its gradient.
		if in.Stages != nil && len(in.Stages.Vars[v]) > 1 {
			grid := digit.Grid{Mesh: in.Program.Meshes[in.Program.PlaceOf(v).Mesh]}
			f.axes[v] = append(f.axes[v], grid.Span(distattr.Part{Axis: in.File.Pipeline.Axis}))
		}
	}
	return f.axes
}

type axisFinder struct {
	Input
	work  *budget.Meter
	graph *flat.Graph
	axes  map[int32][]digit.Span
}

// independentOfInputs marks the variables whose elements depend only on persistent tensors and shapes.
func (f *axisFinder) independentOfInputs() []bool {
	independent := make([]bool, len(f.graph.Vars))
	for _, v := range f.graph.Persistent {
		independent[v] = true
	}
	for i, op := range f.graph.Ops {
		all := len(op.Bodies) == 0
		for k, v := range op.In {
			all = all && (v < 0 || independent[v] || f.Typed.Rules[i].In[k].Use != rule.Data)
		}
		for _, v := range op.Out {
			if v >= 0 && all {
				independent[v] = true
			}
		}
	}
	return independent
}

// noteUse adds the axes that follow from an op's use of its input k.
func (f *axisFinder) noteUse(op *flat.Op, k int) {
	p := &f.Program
	v, usedAt := op.In[k], p.OperandPlaces[op.InputIndex(k)]
	if !f.sameAxes(usedAt, p.VarPlaces[v]) {
		return
	}
	// Ranks that use slices of what they all hold each get a part of its gradient.
	cutInUse := f.cuts(usedAt)
	f.add(v, cutInUse, f.cuts(p.VarPlaces[v]))
	for j, out := range op.Out {
		if out < 0 {
			continue
		}
		f.add(v, f.cuts(p.OperandPlaces[op.OutputIndex(j)]), cutInUse)
		if f.sameAxes(usedAt, p.VarPlaces[out]) {
			f.add(v, f.axes[out], nil)
		}
	}
}

// sameAxes reports whether an axis's index means the same in two places.
func (f *axisFinder) sameAxes(a, b int32) bool {
	return f.Stages != nil || f.Program.Places[a].Mesh == f.Program.Places[b].Mesh
}

// add gives v those of the spans that overlap none of except.
func (f *axisFinder) add(v int32, spans, except []digit.Span) {
	f.work.Spend(budget.Propagation, 20+5*len(spans)*(len(except)+len(f.axes[v])))
	for _, span := range spans {
		if span.Size() > 1 && !slices.ContainsFunc(except, span.Overlaps) && !slices.Contains(f.axes[v], span) {
			f.axes[v] = append(f.axes[v], span)
		}
	}
}

// cuts lists the spans that cut a place.
func (f *axisFinder) cuts(id int32) (spans []digit.Span) {
	p := &f.Program.Places[id]
	f.work.Spend(budget.Propagation, 50*metered.Terms(p.Sharding.Dims...))
	for _, dim := range p.Sharding.Dims {
		for _, part := range dim.Parts() {
			spans = append(spans, digit.Grid{Mesh: f.Program.Meshes[p.Mesh]}.Span(part))
		}
	}
	return spans
}
