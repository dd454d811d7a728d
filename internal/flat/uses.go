package flat

import (
	"fmt"
	"slices"
	"sort"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/program"
)

// Charge pays for the few loops over all variables, ops and operands that one pass makes.
func (g *Graph) Charge(work *budget.Meter) {
	work.Spend(budget.Program, 9*(len(g.Vars)+len(g.Ops)+g.Operands))
}

// Operand returns the variable of operand k, counting outputs after inputs.
func (op *Op) Operand(k int) int32 {
	if k < len(op.In) {
		return op.In[k]
	}
	return op.Out[k-len(op.In)]
}

// Operands returns the number of inputs and outputs.
func (op *Op) Operands() int { return len(op.In) + len(op.Out) }

// InputIndex returns the index of input k among the operands of all ops.
// Like Operand, it counts on from the last input into the outputs.
func (op *Op) InputIndex(k int) int { return int(op.First) + k }

// OutputIndex returns the index of output k among the operands of all ops.
func (op *Op) OutputIndex(k int) int { return int(op.First) + len(op.In) + k }

// Outermost returns the op of the outermost block that is, or holds, op i.
func (g *Graph) Outermost(i int32) int32 {
	for g.Ops[i].Owner >= 0 {
		i = g.Ops[i].Owner
	}
	return i
}

// BlockOf returns a number that is equal for the ops of one block.
func (g *Graph) BlockOf(i int32) int32 {
	owner := g.Ops[i].Owner
	if owner < 0 {
		return g.Root.Start
	}
	bodies := g.Ops[owner].Bodies
	return bodies[sort.Search(len(bodies), func(k int) bool { return bodies[k].End > i })].Start
}

// IsReturned reports whether variable v is a result of the program, or of the body that writes it.
func (g *Graph) IsReturned(v int32) bool {
	source := g.Vars[v]
	if source.Result || source.Writer < 0 || g.Ops[source.Writer].Owner < 0 {
		return source.Result
	}
	returns := func(body Block) bool { return slices.Contains(body.Out, v) }
	return slices.ContainsFunc(g.Ops[g.Ops[source.Writer].Owner].Bodies, returns)
}

// Readers returns the ops that have variable v as an input. The result is shared.
func (g *Graph) Readers(v int32) []int32 { return g.readers()[v] }

func (g *Graph) findReaders() [][]int32 {
	readers := make([][]int32, len(g.Vars))
	for i, op := range g.Ops {
		for _, v := range op.In {
			if v >= 0 {
				readers[v] = append(readers[v], int32(i))
			}
		}
	}
	return readers
}

// FirstRead returns the first op of the outermost block that reads variable v,
// itself or in a body, or the number of ops if none does.
func (g *Graph) FirstRead(v int32) int32 { return g.firstReads()[v] }

func (g *Graph) findFirstReads() []int32 {
	first := slices.Repeat([]int32{int32(len(g.Ops))}, len(g.Vars))
	for i, op := range slices.Backward(g.Ops) {
		for _, v := range op.In {
			if v >= 0 {
				first[v] = g.Outermost(int32(i))
			}
		}
		for _, body := range op.Bodies {
			for _, v := range body.Out {
				first[v] = g.Outermost(int32(i))
			}
		}
	}
	return first
}

// CheckOrder reports an activation that is read before anything writes it,
// which is a cycle or ops out of order.
func (g *Graph) CheckOrder() error {
	given := make([]bool, len(g.Vars))
	for _, v := range g.Root.In {
		given[v] = true
	}
	for i, op := range g.Ops {
		for _, v := range op.In {
			if v < 0 || given[v] || g.Vars[v].Role != program.Activation || g.Vars[v].Opaque {
				continue
			}
			// A body may read what its later ops wrote in an earlier iteration.
			if w := g.Vars[v].Writer; w >= int32(i) && op.Owner < 0 && len(op.Bodies) == 0 {
				return fmt.Errorf("%s reads %q before %s writes it: the ops form a cycle or are out of order",
					g.Label(int32(i)), g.Vars[v].Name, g.Label(w))
			}
		}
		for _, b := range op.Bodies {
			for _, v := range b.In {
				given[v] = true
			}
		}
	}
	return nil
}
