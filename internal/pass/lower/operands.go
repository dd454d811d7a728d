package lower

import (
	"fmt"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// This file finds the cheapest way to bring each operand to its place.

// A heldCopy is the result of a move, and the block in which it was made.
type heldCopy struct {
	value, block int32
	// forwardOnly says that it is freed before the graph's own backward pass.
	forwardOnly bool
}

func (l *lowerer) dropCopies(vars ...int32) {
	for _, v := range vars {
		delete(l.copies, v)
	}
}

// reads reports whether op i needs its input k as a tensor in the operand's place.
func (l *lowerer) reads(i int32, k int) bool {
	op := &l.graph.Ops[i]
	takesAnyPlace := l.Typed.Rules[i].In[k].Use == rule.Any && len(op.Bodies) == 0
	return op.In[k] >= 0 && !takesAnyPlace && !l.graph.Vars[op.In[k]].Opaque
}

// outputRoute returns the route from where op i gives its output k to the tensor's place, or -1 if none is needed.
func (l *lowerer) outputRoute(i int32, k int) (int32, error) {
	op := &l.graph.Ops[i]
	v, gives := op.Out[k], l.Graph.OperandPlaces[op.OutputIndex(k)]
	if v < 0 || gives == l.Graph.VarPlaces[v] || l.graph.Vars[v].Opaque {
		return -1, nil
	}
	id, err := l.table.Route(gives, l.Graph.VarPlaces[v])
	if err != nil || len(l.table.Routes[id].Steps) == 0 {
		return -1, err
	}
	return id, nil
}

// input returns the value that op i takes as its input k. It adds a move, beside the
// given op, from the tensor itself or from an earlier copy, whichever is cheaper.
func (l *lowerer) input(i int32, k int, beside int32) (int32, error) {
	op := &l.graph.Ops[i]
	v, need := op.In[k], l.Graph.OperandPlaces[op.InputIndex(k)]
	if need == l.Graph.VarPlaces[v] {
		return l.onSideOf(i, k, v), nil
	}
	source, from, err := l.nearest(v, l.table.Places[need].Mesh)
	if err != nil {
		return 0, err
	}
	source = l.onSideOf(i, k, source)
	best, err := l.table.Route(from, need)
	if err != nil || len(l.table.Routes[best].Steps) == 0 {
		return source, err
	}
	block, twin := l.graph.BlockOf(beside), l.twin(v)
	for _, earlier := range l.copies[twin] {
		l.work.Spend(budget.Reshards, 200)
		// A copy made in one body is not there in another.
		elsewhere := earlier.block != block || l.out.Away[earlier.value] != l.out.Away[source]
		if elsewhere || earlier.forwardOnly && op.Phase == program.Backward {
			continue
		}
		id, err := l.table.Route(l.out.Values[earlier.value].Place, need)
		if err == nil && l.price(id).Less(l.price(best)) {
			source, best = earlier.value, id
		}
	}
	result := l.out.AddValue(v, need)
	move := &lowered.Move{Reshard: sharded.Reshard{Op: i, Operand: int32(k), Var: v, Route: best}}
	moves := l.table.Routes[best].Moves()
	// What FSDP gathers is freed after its op.
	move.Gathered = moves && beside == i && l.fsdp[l.Graph.OpMeshes[i]] && l.Flow.Gathers(op, l.Typed.Rules[i], v)
	if moves && !move.Gathered {
		l.copies[twin] = append(l.copies[twin], heldCopy{result, block, l.freedAfterForward(i, k, best)})
	}
	l.transfer(beside, sharded.InputTick(beside), source, result, move)
	return result, nil
}

func (l *lowerer) price(id int32) cost.Price { return l.table.Routes[id].Price(l.File.Prices) }

// nearest returns the value and the place from which an op on mesh m starts for variable
// v. A tensor that several stages hold, the op's among them, is taken from the op's own.
func (l *lowerer) nearest(v, m int32) (value, place int32, err error) {
	if copied, ok := l.fetched[v]; ok {
		return copied, l.out.Values[copied].Place, nil
	}
	own := l.Graph.PlaceOf(v)
	if own.Mesh == m || !l.hasStages(own.Mesh, m) {
		return v, l.Graph.VarPlaces[v], nil
	}
	place, err = l.table.PlaceShared(own.Type, m, &own.Sharding)
	return v, place, err
}

// hasStages reports whether there is a pipeline, and mesh a has all the stages of mesh b.
func (l *lowerer) hasStages(a, b int32) bool {
	if l.File.Pipeline == nil {
		return false
	}
	has, known := l.holds[[2]int32{a, b}]
	if known {
		return has
	}
	part, axis := l.table.Meshes[b], l.File.Pipeline.Axis
	stride := 1
	for _, minor := range part.Axes()[axis+1:] {
		stride *= minor.Size
	}
	has = true
	for stage := range part.Axis(axis).Size {
		l.work.Spend(budget.Ranks, 200)
		_, found := l.table.Meshes[a].Position(part.ID(stage * stride))
		has = has && found
	}
	l.holds[[2]int32{a, b}] = has
	return has
}

// fetchForBodies brings over, before op i, what its bodies read from other meshes.
// The ranks that send it cannot know which bodies will run, or how often.
func (l *lowerer) fetchForBodies(i int32) error {
	owner, m := &l.graph.Ops[i], l.Graph.OpMeshes[i]
	if owner.Owner >= 0 || len(owner.Bodies) == 0 {
		return nil
	}
	l.fetched = map[int32]int32{}
	for j := i + 1; j < owner.End; j++ {
		for k, v := range l.graph.Ops[j].In {
			if !l.reads(j, k) || !l.graph.Vars[v].SettledBefore(i) || l.graph.Vars[v].Nested {
				continue
			}
			_, done := l.fetched[v]
			if from := l.Graph.PlaceOf(v).Mesh; done || from == m || l.hasStages(from, m) {
				continue
			}
			value, err := l.input(j, k, i)
			if err != nil {
				return fmt.Errorf("%q, which its body reads: %w", l.graph.Name(v), err)
			}
			l.fetched[v] = value
		}
	}
	return nil
}
