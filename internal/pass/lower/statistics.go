package lower

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// addStatistics plans the reductions inside op i, if ranks hold different parts of what it reduces.
func (l *lowerer) addStatistics(i int32) error {
	op, r := &l.graph.Ops[i], l.Typed.Rules[i]
	if r.Stats == nil {
		return nil
	}
	isReduced := func(d rule.Dim) bool {
		return slices.ContainsFunc(d.Factors, func(f int) bool { return r.Factors[f].Impl == rule.GlobalStats })
	}
	k := slices.IndexFunc(r.In, func(t rule.Tensor) bool { return slices.ContainsFunc(t.Dims, isReduced) })
	if k < 0 {
		return nil
	}
	id := l.Graph.OperandPlaces[op.InputIndex(k)]
	input, usage := l.table.Places[id], l.table.Usage(id)
	stats := &lowered.Statistics{Stats: r.Stats, Input: k}
	// Each reduction has its rows, and then the dims of the input that are not reduced.
	shape, dims := []int64{0}, []distattr.Dim{{}}
	for d, dim := range r.In[k].Dims {
		if isReduced(dim) {
			stats.Dims = append(stats.Dims, d)
			stats.Over = stats.Over.Plus(usage.Dims[d])
		} else if !r.Stats.AllDims {
			shape = append(shape, input.Shape[d])
			dims = append(dims, input.Sharding.Dims[d])
		}
	}
	if len(stats.Over) == 0 {
		return nil
	}
	if slices.ContainsFunc(usage.Copied, func(c digit.Copied) bool { return slices.Contains(stats.Dims, c.Dim) }) {
		l.flaw(i, "takes statistics over a dim of %s in which some segments are copied; plan it again", input.Text)
	}
	t := flat.Type{DType: program.Float32}
	if r.Stats.Wide || input.DType == program.Float64 {
		t.DType = program.Float64
	}
	for _, reduction := range r.Stats.Reductions {
		t.Shape = slices.Concat([]int64{reduction.Rows}, shape[1:])
		terms := distattr.Sharding{Dims: dims, Partial: l.table.Grid(id).Pending(stats.Over, reduction.Op)}
		from, errFrom := l.table.Place(t, input.Mesh, terms)
		to, errTo := l.table.Place(t, input.Mesh, distattr.Sharding{Dims: dims})
		if err := cmp.Or(errFrom, errTo); err != nil {
			return fmt.Errorf("its statistics: %w", err)
		}
		route, err := l.table.Route(from, to)
		if err != nil {
			return fmt.Errorf("its statistics: %w", err)
		}
		stats.Routes = append(stats.Routes, route)
	}
	l.work.Hold(budget.Reshards, 300)
	l.out.Statistics[i] = stats
	return nil
}
