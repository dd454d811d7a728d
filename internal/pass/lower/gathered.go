package lower

import (
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file looks after the inputs that sequence parallelism gathers. An exporter may give
// each of q, k and v a reshape of its own, and one gather must serve them all. In a
// graph with its own backward pass, the result is freed, and gathered again for that.

// A reshaping is a variable's elements, in their order, as a kind of op gives them a type.
type reshaping struct {
	opType         string
	source, typeID int32
}

// twin returns the variable under which the copies of v are held: the first that is the same reshape of one tensor.
func (l *lowerer) twin(v int32) int32 {
	if l.Graph.FirstRevision || l.Flow.Weight[v] || !l.isReshape(v) {
		return v
	}
	op := &l.graph.Ops[l.graph.Vars[v].Writer]
	key := reshaping{op.Type, op.In[0], l.Typed.TypeOf[v]}
	if l.twins == nil {
		l.twins = map[reshaping]int32{}
	}
	for _, either := range []int32{v, key.source} {
		if _, written := l.Typed.Overwritten[either]; written || l.Flow.Rewritten[l.Flow.Class[either]] {
			return v
		}
	}
	if _, known := l.twins[key]; !known {
		l.work.Hold(budget.Reshards, 50)
		l.twins[key] = v
	}
	return l.twins[key]
}

// isReshape reports whether variable v is all of another's elements, in the outermost block, with their gradient.
func (l *lowerer) isReshape(v int32) bool {
	writer := l.graph.Vars[v].Writer
	if writer < 0 || l.Typed.Sequences[v] != nil { // lists of one type may be split differently
		return false
	}
	op, r := &l.graph.Ops[writer], l.Typed.Rules[writer]
	if r.View != rule.Reshaped && r.View != rule.Same || r.NoGradient || op.Owner >= 0 || op.Out[0] != v {
		return false
	}
	return l.Typed.Type(v).Known() && l.Typed.Type(v).DType == l.Typed.Type(op.In[0]).DType
}

// freedAfterForward reports whether a graph's own backward pass must not use the copy that op i takes as its input k.
func (l *lowerer) freedAfterForward(i int32, k int, route int32) bool {
	op := &l.graph.Ops[i]
	if l.Graph.FirstRevision || op.Phase != program.Forward || l.Flow.Weight[op.In[k]] {
		return false
	}
	along := lowered.GatheredRows(l.table, route)
	return len(along) > 0 && l.out.WeightCuts(l.table, l.Flow.Weight, l.Typed.Rules[i], i, k).Has(along)
}
