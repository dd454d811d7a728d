package lower

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// addStatistics plans the reductions inside op i, if ranks hold different parts of what it reduces.
func (l *lowerer) addStatistics(i int32) error {
	for _, x := range l.Typed.Rules[i].Exchanges() {
		if err := l.addExchange(i, x); err != nil {
			return fmt.Errorf("its statistics: %w", err)
		}
	}
	return nil
}

func (l *lowerer) addExchange(i int32, x rule.Exchange) error {
	id := l.Graph.OperandPlace(i, x.Input)
	input, usage := l.table.Places[id], l.table.Usage(id)
	var over digit.Set
	for _, d := range x.Dims {
		over = over.Plus(usage.Dims[d])
	}
	if len(over) == 0 {
		return nil
	}
	if slices.ContainsFunc(usage.Copied, func(c digit.Copied) bool { return slices.Contains(x.Dims, c.Dim) }) {
		l.flaw(i, "takes statistics over a dim of %s in which some segments are copied; plan it again", input.Text)
	}
	stats := l.out.Statistics[i]
	if stats == nil {
		l.work.Hold(budget.Reshards, 300)
		stats = &lowered.Statistics{Kind: x.Kind, Input: x.Input, Dims: x.Dims}
		l.out.Statistics[i] = stats
	}
	stats.Over = stats.Over.Plus(over)
	for _, reduction := range x.Reductions {
		route, err := l.statisticRoute(id, x, reduction, over)
		if err != nil {
			return err
		}
		stats.Reductions = append(stats.Reductions, reduction)
		stats.Routes = append(stats.Routes, route)
	}
	return nil
}

// statisticRoute returns the route of one reduction of an input in a place. It has
// the reduction's rows, and then the dims of the input that are not reduced.
func (l *lowerer) statisticRoute(
	place int32, x rule.Exchange, reduction rule.Statistic, over digit.Set,
) (int32, error) {
	input, grid := l.table.Places[place], l.table.Grid(place)
	t := flat.Type{DType: program.Float32, Shape: []int64{reduction.Rows}}
	if x.ElementBytes(input.DType.Bits()) == 8 {
		t.DType = program.Float64
	}
	total := distattr.Sharding{Dims: []distattr.Dim{{}}}
	for d, size := range input.Shape {
		if !x.AllDims && !slices.Contains(x.Dims, d) {
			t.Shape = append(t.Shape, size)
			total.Dims = append(total.Dims, input.Sharding.Dims[d])
		}
	}
	terms := distattr.Sharding{Dims: total.Dims, Partial: grid.Pending(over, reduction.Op)}
	if reduction.Gathered {
		t.Shape[0] *= over.Size()
		byRank := distattr.Dim{Cuts: []distattr.Cut{{Axes: convert.Each(over, grid.Part)}}}
		terms = distattr.Sharding{Dims: slices.Concat([]distattr.Dim{byRank}, total.Dims[1:])}
	}
	from, errFrom := l.table.Place(t, input.Mesh, terms)
	to, errTo := l.table.Place(t, input.Mesh, total)
	if err := cmp.Or(errFrom, errTo); err != nil {
		return 0, err
	}
	return l.table.Route(from, to)
}
