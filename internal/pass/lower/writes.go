package lower

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/sharded"
)

// This file looks after ops that write into an input. If the op does not have the
// tensor itself, it writes into a copy of its own, which is then copied back.

// protectWrites gives an op a copy of each input that it writes into, unless it has the tensor as it is.
func (l *lowerer) protectWrites(run *lowered.Instruction) error {
	i, op := run.Op, &l.graph.Ops[run.Op]
	for j, k := range l.Typed.Rules[i].Updates {
		l.prepareWrite(i, op.In[k], l.Typed.Updated[i][j])
		if run.In[k] != op.In[k] {
			if err := l.copyInput(run, k); err != nil {
				return err
			}
		}
	}
	write, inPlace := l.Typed.InPlace[i]
	if !inPlace {
		return nil
	}
	if write.Seen {
		l.prepareWrite(i, op.In[0], write)
	}
	if run.In[0] == op.In[0] && run.Out[0] == op.Out[0] {
		return nil
	}
	if write.Seen && run.Out[0] == op.Out[0] {
		run.Out = replace(run.Out, op.Out, 0, l.out.AddValue(op.Out[0], l.Graph.VarPlaces[op.Out[0]]))
	}
	if write.Seen && !l.Graph.TypeOf(op.In[0]).Equal(l.Graph.TypeOf(op.Out[0])) {
		l.flaw(i, "changes the type of %q in place, so it must take that as it is sharded", l.graph.Name(op.In[0]))
	} else if write.Seen && !l.isPlacedAlike(op.In[0], op.Out[0]) {
		l.flaw(i, "writes into %q, but returns it sharded otherwise; plan the program again", l.graph.Name(op.In[0]))
	}
	return l.copyInput(run, 0)
}

// isPlacedAlike reports whether two variables have the same shards.
func (l *lowerer) isPlacedAlike(a, b int32) bool {
	if l.Graph.VarPlaces[a] == l.Graph.VarPlaces[b] {
		return true
	}
	route, err := l.table.Route(l.Graph.VarPlaces[a], l.Graph.VarPlaces[b])
	return err == nil && len(l.table.Routes[route].Steps) == 0
}

// prepareWrite drops the copies that op i's write into variable v makes stale, and notes a flaw if the write would
// miss a name that is read afterwards. Propagation avoids that, but a stored plan may be older than its checks.
func (l *lowerer) prepareWrite(i, v int32, write infer.Write) {
	l.work.Spend(budget.Program, 30*len(write.Aliases)+50*len(write.Live))
	l.checkReach(i, write.Aliases...)
	l.dropCopies(write.Aliases...)
	for _, other := range write.Live {
		if l.parted[other] != l.parted[v] {
			l.flaw(i, "writes into %q, which a reshard has parted from its view %q; plan the program again, "+
				"and state nothing for the ops between them", l.graph.Name(v), l.graph.Name(other))
		}
	}
}

// followViews notes which of an op's outputs no longer have the memory that they have in the graph.
func (l *lowerer) followViews(run *lowered.Instruction) {
	op := &l.graph.Ops[run.Op]
	for k, v := range op.Out {
		source, shares := l.Typed.Sources[v]
		if !shares {
			continue
		}
		l.work.Spend(budget.Program, 50+len(op.In))
		in := slices.Index(op.In, source)
		copied := len(op.Bodies) == 0 && in >= 0 && run.In[in] != source || run.Out[k] != v
		l.parted[v] = l.parted[source]
		if copied && !l.assignsResult(run) {
			l.parted[v] = v + 1
		}
	}
}

// checkViews notes a flaw if a view that is written through would be one of a copy. Only what is stated can cause that.
func (l *lowerer) checkViews() error {
	for _, s := range l.Typed.Storages {
		for _, i := range s.Ops {
			if _, writes := l.Typed.InPlace[i]; writes {
				continue
			}
			for k := range l.graph.Ops[i].Operands() {
				v := l.graph.Ops[i].Operand(k)
				if k > 0 && k < len(l.graph.Ops[i].In) || l.Graph.PlaceOf(v).Mesh != l.Graph.OpMeshes[i] {
					continue
				}
				route, err := l.table.Route(l.Graph.VarPlaces[v], l.Graph.OperandPlace(i, k))
				if err != nil {
					return err
				}
				if len(l.table.Routes[route].Steps) > 0 {
					l.flaw(i, "reshards %q, which is written in place through a view", l.graph.Name(v))
				}
			}
		}
	}
	return nil
}

// checkReach notes a write by op i that some holders of the variables would not see.
func (l *lowerer) checkReach(i int32, vars ...int32) {
	for _, v := range vars {
		if l.Graph.PlaceOf(v).Mesh != l.Graph.OpMeshes[i] {
			l.flaw(i, "writes into %q, which other ranks hold too; put all its uses on one stage", l.graph.Name(v))
		}
	}
}

func (l *lowerer) copyInput(run *lowered.Instruction, k int) error {
	op := &l.graph.Ops[run.Op]
	place := l.Graph.OperandPlaces[op.InputIndex(k)]
	route, err := l.table.Route(place, place)
	if err != nil {
		return err
	}
	private := l.out.AddValue(op.In[k], place)
	reshard := sharded.Reshard{Op: run.Op, Operand: int32(k), Var: op.In[k], Route: route}
	l.transfer(run.Op, sharded.InputTick(run.Op), run.In[k], private, &lowered.Move{Reshard: reshard, Copies: true})
	run.In = replace(run.In, op.In, k, private)
	return nil
}

// assignsResult reports whether an op in place has written into a copy of a tensor that is read again.
func (l *lowerer) assignsResult(run *lowered.Instruction) bool {
	return l.Typed.InPlace[run.Op].Seen && run.In[0] != l.graph.Ops[run.Op].In[0]
}

func (l *lowerer) assign(i, source, target int32, names ...int32) {
	l.out.Code = append(l.out.Code, lowered.Instruction{
		Kind: lowered.Assign, Op: i, Tick: sharded.OutputTick(i), In: []int32{source, target}, Out: names,
	})
}

// writeBack takes the copies that an op has updated back into their tensors.
func (l *lowerer) writeBack(run *lowered.Instruction) error {
	i, op := run.Op, &l.graph.Ops[run.Op]
	for _, k := range l.Typed.Rules[i].Updates {
		v := op.In[k]
		l.dropCopies(v)
		if run.In[k] == v {
			continue
		}
		route, err := l.table.Route(l.out.Values[run.In[k]].Place, l.Graph.VarPlaces[v])
		if err != nil {
			return fmt.Errorf("writing back %q: %w", l.graph.Name(v), err)
		}
		result := l.out.AddValue(v, l.Graph.VarPlaces[v])
		reshard := sharded.Reshard{Op: i, Operand: int32(k), Var: v, Route: route, Cause: sharded.ForWrite}
		l.transfer(i, sharded.OutputTick(i), run.In[k], result, &lowered.Move{Reshard: reshard})
		l.assign(i, result, v)
	}
	return nil
}
