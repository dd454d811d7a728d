package infer

import (
	"github.com/distattr/distattrd/internal/budget"
)

// Writes says which ops write into memory that has a value already, and which variables that changes.
type Writes struct {
	// InPlace has the ops that write into their first input, and return it under a new name.
	InPlace map[int32]Write
	// Updated has the ops that write into other inputs or give nothing, with an entry for each of their rules' Updates.
	Updated map[int32][]Write
	// Overwritten has every variable that those write into under any name, or that ops give a second value.
	Overwritten map[int32]Overwrite
	// Sources maps an op's output to the input, or the body's result, whose memory it is. Roots maps it
	// to the first variable that has the memory. Both are empty if no op writes into an input.
	Sources, Roots map[int32]int32
}

// A Write is an op's write into one input.
type Write struct {
	// Seen says that the write can be seen, later or after the program, under a second name. The first
	// is the output of an op of InPlace, and the input of an op of Updated.
	Seen bool
	// Aliases lists the variables that share the input's memory by then, the input included. The first is their root.
	Aliases []int32
	// Live lists those of them that can be read afterwards.
	Live []int32
}

// An Overwrite sums up the writes into one variable's memory.
type Overwrite struct {
	// First and Last are ops.
	First, Last int32
	// InPlace and Updated say which of those have such a write, and Seen that one of theirs is Seen.
	InPlace, Updated, Seen bool
}

// Changes reports whether a later op may find other elements in the variable than it was given.
func (o Overwrite) Changes() bool { return o.Seen || o.Updated }

// listOverwritten fills in the result's Overwritten.
func (n *inferrer) listOverwritten() {
	g := n.graph
	g.Charge(n.work)
	n.Overwritten = map[int32]Overwrite{}
	for i := range int32(len(g.Ops)) {
		if write, ok := n.InPlace[i]; ok {
			n.overwrite(i, Overwrite{InPlace: true, Seen: write.Seen}, write.Aliases...)
		}
		for _, write := range n.Updated[i] {
			n.overwrite(i, Overwrite{Updated: true, Seen: write.Seen}, write.Aliases...)
		}
		for _, v := range g.Ops[i].Out {
			if v >= 0 && (g.Vars[v].Writer != i || g.Vars[v].Role.Persistent()) {
				n.overwrite(i, Overwrite{}, v)
			}
		}
	}
}

// overwrite adds a write by op i, of the kind that how's flags say, to the entries of some variables.
func (n *inferrer) overwrite(i int32, how Overwrite, vars ...int32) {
	n.work.Spend(budget.Program, 50*len(vars))
	for _, v := range vars {
		o, known := n.Overwritten[v]
		if !known {
			n.work.Hold(budget.Program, 40)
			o.First = i
		}
		o.Last = i
		o.InPlace = o.InPlace || how.InPlace
		o.Updated = o.Updated || how.Updated
		o.Seen = o.Seen || how.Seen
		n.Overwritten[v] = o
	}
}
