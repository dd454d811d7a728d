// Package accumulate decides in what form a joint graph's gradients wait for the optimiser.
//
// Propagation leaves each gradient sharded like its parameter, with its sum over the ranks
// finished. Here the sum is left to the update, if that can scatter it or do it once for several
// microbatches. At ZeRO's stage 2, it is scattered at once.
package accumulate

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/zero"
)

// An Input is a sharded graph.
type Input struct {
	Graph sharded.Graph
	// Gradients maps each finished gradient to its parameter.
	Gradients map[int32]int32
	File      *planfile.File
}

// Run moves the gradients to their places. One that is stated, or that the graph itself reads, stays as it is.
func Run(work *budget.Meter, in Input) (sharded.Graph, error) {
	settings, g := in.File.Optimizer, in.Graph.Flat
	if settings == nil || len(in.Gradients) == 0 || len(settings.Shard) == 0 && in.File.Microbatches == 1 {
		return in.Graph, nil
	}
	g.Charge(work)
	out, table := in.Graph, in.Graph.Extend(work, in.File.Prices)
	out.VarPlaces = slices.Clone(out.VarPlaces)
	for v := range int32(len(g.Vars)) {
		parameter, isGradient := in.Gradients[v]
		if !isGradient {
			continue
		}
		work.Spend(budget.Reshards, 2000)
		var err error
		switch free := g.Vars[v].Writes == 1 && int(g.FirstRead(v)) == len(g.Ops); {
		case !free && settings.CutsGradients:
			err = fmt.Errorf("stage 2 cannot cut the gradient %q, which the graph's own ops use", g.Name(v))
		case free && in.Graph.Origins[v] == sharded.ByNobody:
			out.VarPlaces[v], err = in.place(table, v, parameter)
		}
		if err != nil {
			return out, in.File.At("optimizer", planfile.Whole, err)
		}
	}
	out.Table = table.Table
	return out, nil
}

// place returns where gradient v is kept.
func (in Input) place(table *sharded.Builder, v, parameter int32) (int32, error) {
	own, g := in.Graph.VarPlaces[v], in.Graph.Flat
	part, further := zero.Part(table, in.Graph.VarPlaces[parameter], in.File.Optimizer.Shard)
	if in.File.Optimizer.CutsGradients && len(further) > 0 {
		return table.With(own, part)
	}
	writer := g.Vars[v].Writer
	given := in.Graph.OperandPlaces[g.Ops[writer].OutputIndex(slices.Index(g.Ops[writer].Out, v))]
	if table.Places[given].Mesh != table.Places[own].Mesh {
		return own, nil
	}
	usage := table.Usage(given)
	var pending digit.Set
	if len(usage.Nonlinear)+len(usage.Averaged) == 0 {
		pending = usage.Partial.Minus(table.Usage(own).Used())
	}
	if in.File.Microbatches == 1 {
		pending = pending.Minus(pending.Minus(further))
	}
	if len(pending) == 0 {
		return own, nil
	}
	terms := table.Grid(own).Pending(pending, distattr.Sum)
	return table.With(own, distattr.Sharding{Dims: table.Places[own].Sharding.Dims, Partial: terms})
}
