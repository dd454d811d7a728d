package infer

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/rule"
)

// A Write is an op's write into its first input.
type Write struct {
	// Seen says that the write can be seen under another name than the op's output, or after the program.
	Seen bool
	// Aliases lists the variables that share the input's memory by then, the input included.
	Aliases []int32
}

// A storage is the variables that share memory: a tensor, its views, and the results of in-place ops on them.
type storage struct {
	Storage
	// written is what it had at the last write that can be seen, and shared says that another view saw one.
	written Storage
	shared  bool
}

// A Storage is a tensor, and the results of the ops that take views of it or write into those.
type Storage struct{ Vars, Ops []int32 }

// guardInPlaceOps looks after ops that write into their first input and return it
// under a new name. If the write can be seen, the two names are tied. A write to a resharded
// copy would not reach other views of the storage, so if one is used afterwards,
// they are all cut together, or stay whole.
func (n *inferrer) guardInPlaceOps() {
	g := n.graph
	updates := slices.ContainsFunc(n.Rules, func(r *rule.Rule) bool { return len(r.Updates) > 0 })
	if !updates && !slices.ContainsFunc(g.Ops, func(op flat.Op) bool { return n.dialects.inPlace(op.Type) }) {
		return
	}
	n.InPlace, n.Updated = map[int32]Write{}, map[int32][]int32{}
	lastRead := lastReads(g)
	live := func(v int32, op int) bool { return lastRead[v] > op || g.Vars[v].Result || g.Vars[v].Writes == 0 }
	storageOf := map[int32]*storage{}
	// firstName maps a variable to the name that its tensor had before any in-place op.
	firstName := map[int32]int32{}
	// share adds some outputs to the storage of an input, and returns that.
	share := func(i int, in int32, outs []int32) *storage {
		if storageOf[in] == nil {
			storageOf[in] = &storage{Storage: Storage{Vars: []int32{in}}}
			firstName[in] = in
		}
		s := storageOf[in]
		for _, v := range outs {
			storageOf[v] = s
			firstName[v] = v
		}
		s.Vars, s.Ops = append(s.Vars, outs...), append(s.Ops, int32(i))
		return s
	}
	for i, op := range g.Ops {
		for _, k := range n.Rules[i].Updates {
			aliases := op.In[k : k+1]
			if s := storageOf[op.In[k]]; s != nil {
				aliases = s.Vars
			}
			n.work.Hold(budget.Program, 30*len(aliases))
			n.Updated[int32(i)] = append(n.Updated[int32(i)], aliases...)
			if slices.ContainsFunc(aliases, func(v int32) bool { return v != op.In[k] && live(v, i) }) {
				n.Whole = append(n.Whole, aliases...)
			}
		}
		// An op with an argument out returns that.
		if len(op.Out) > 0 && len(n.Rules[i].Updates) == len(op.Out) && !slices.Contains(op.Out, -1) {
			for j, k := range n.Rules[i].Updates {
				share(i, op.In[k], op.Out[j:j+1])
			}
			continue
		}
		if len(op.In) == 0 || len(op.Out) == 0 || op.In[0] < 0 || slices.Contains(op.Out, -1) {
			continue
		}
		inPlace := n.dialects.inPlace(op.Type)
		if !inPlace && !n.Rules[i].SharesMemory() {
			continue
		}
		if n.Rules[i].MayAlias && len(op.In) == len(op.Out) && !slices.Contains(op.In, -1) {
			for k, in := range op.In {
				share(i, in, op.Out[k:k+1])
			}
			continue
		}
		in, out := op.In[0], op.Out[0]
		s := share(i, in, op.Out)
		if !inPlace {
			continue
		}
		before := slices.Clip(s.Vars[:len(s.Vars)-len(op.Out)])
		n.work.Spend(budget.Program, 30*len(before))
		s.shared = s.shared || slices.ContainsFunc(before, func(v int32) bool {
			return live(v, i) && firstName[v] != firstName[in]
		})
		seen := slices.ContainsFunc(before, func(v int32) bool { return live(v, i) })
		n.InPlace[int32(i)] = Write{Seen: seen, Aliases: before}
		firstName[out] = firstName[in]
		if seen {
			s.written = s.Storage
		}
		if seen && n.sameType(in, out) {
			n.Ties = append(n.Ties, [2]int32{in, out})
		}
	}
	for v := range int32(len(g.Vars)) {
		switch s := storageOf[v]; {
		case s == nil || !s.shared || v != s.Vars[0]:
		case slices.ContainsFunc(s.written.Ops, n.mayCopyAShard):
			n.keepWhole(s.written)
		default:
			n.Storages = append(n.Storages, s.written)
		}
	}
}

// keepWhole keeps a storage's variables whole. A view of several inputs then runs
// whole, or it might follow another's cut.
func (n *inferrer) keepWhole(s Storage) {
	n.Whole = append(n.Whole, s.Vars...)
	for _, i := range s.Ops {
		op, r := &n.graph.Ops[i], n.Rules[i]
		if r.MayAlias && !r.Missing && len(op.In) > 1 && len(op.In) == len(op.Out) {
			n.Rules[i] = n.replicatedRule(op)
			n.Rules[i].MayAlias = true
		}
	}
}

// mayCopyAShard reports whether op i of a storage might give other memory than it takes, if that were cut.
// A reshape goes by strides, and a shard need not have the whole tensor's.
func (n *inferrer) mayCopyAShard(i int32) bool {
	op, r := &n.graph.Ops[i], n.Rules[i]
	if _, writes := n.InPlace[i]; writes {
		return len(op.Out) > 1 || !n.sameType(op.In[0], op.Out[0])
	}
	changesType := func(a rule.Argument) bool { return a.Change == rule.SetType }
	return r.Missing || r.View != rule.Strided && (r.View != rule.Same || slices.ContainsFunc(r.Arguments, changesType))
}

// lastReads returns the index of the last op that reads each variable, or 0.
func lastReads(g *flat.Graph) []int {
	last := make([]int, len(g.Vars))
	for i, op := range g.Ops {
		for _, v := range op.In {
			if v >= 0 {
				last[v] = max(last[v], i)
			}
		}
		for _, body := range op.Bodies {
			for _, v := range body.Out {
				last[v] = max(last[v], int(body.End))
			}
		}
	}
	return last
}
