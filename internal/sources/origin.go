package sources

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
)

// An origin is the checkpoint that the source's entries describe, as far as
// the source's tensors still hold it.
type origin struct {
	work     *budget.Meter
	from, to *Model
	carry    bool
	// holders lists, by a name of the checkpoint, where the source's recipes read it.
	holders map[string][]*recipe
	// sizes is worked out when first needed.
	sizes *sizes
}

func newOrigin(work *budget.Meter, from, to *Model, carry bool) *origin {
	o := &origin{work: work, from: from, to: to, carry: carry, holders: map[string][]*recipe{}}
	for i, root := range from.recipes {
		if kind := from.Tensors[i].Kind; kind == Optimizer || kind == Gradient {
			continue
		}
		root.walk(func(n *recipe) bool {
			if n == root {
				return true
			}
			for _, name := range n.names {
				work.Hold(budget.Names, 100)
				o.holders[name] = append(o.holders[name], n)
			}
			return !from.renamesTensor(n)
		})
	}
	return o
}

// renamesTensor reports whether n's rule exists to rename one of the model's tensors that has n's
// name. Such a rule says nothing about the checkpoint's tensor of that name: with "a: b" and "b:
// a", the checkpoint's b is not its a.
func (m *Model) renamesTensor(n *recipe) bool {
	_, isTensor := m.Find(n.names...)
	return isTensor && n.parent != nil && n.rule != nil && !n.rule.joins()
}

// lookup finds a name of the checkpoint in the source.
func (o *origin) lookup(n *recipe) (*Assembly, error) {
	holder, err := o.holder(n)
	if err != nil {
		return nil, err
	}
	ours := n
	if n.parent == nil {
		ours = o.to.recipes[n.tensor]
	}
	ours.charge(o.work)
	holder.charge(o.work)
	// Both plans may have a rule that builds this name from others, and the two rules may differ.
	if ours.rule != nil && holder.rule != nil && !ours.sameSteps(holder) {
		if o.from.renamesTensor(holder) || o.to.renamesTensor(n) {
			return nil, errJoinedOtherwise(n.names[0])
		}
		a, err := reading{o.work, o.from, o.to, o.lookup}.apply(ours)
		if !IsMissing(err) {
			return a, err
		}
		if ours.outline() != holder.outline() {
			return nil, errJoinedOtherwise(n.names[0])
		}
	}
	return o.extract(holder)
}

// holder chooses among the places where the source holds a name. Copies of one
// tensor of the checkpoint may have been trained apart, so not any will do.
func (o *origin) holder(n *recipe) (*recipe, error) {
	var all []*recipe
	for i := 0; i < len(n.names) && len(all) == 0; i++ {
		all = o.holders[n.names[i]]
	}
	if len(all) == 0 {
		return nil, missingError{n.names[0], o.from}
	}
	if len(all) == 1 {
		return all[0], nil
	}
	o.work.Spend(budget.Names, 100*len(all))
	namesake, hasNamesake := o.from.Find(o.to.Tensors[n.tensor].Names...)
	var inNamesake, underOwnName []*recipe
	dropped := false
	for _, holder := range all {
		if hasNamesake && holder.tensor == namesake {
			inNamesake = append(inNamesake, holder)
		}
		if holder.isOwnName() {
			underOwnName = append(underOwnName, holder)
		} else if _, kept := o.to.Find(o.from.Tensors[holder.tensor].Names...); !kept {
			dropped = true
		}
	}
	switch {
	case len(inNamesake) == 1:
		return inNamesake[0], nil
	// A copy that the new version drops may be this very tensor under an older name.
	case len(inNamesake) == 0 && len(underOwnName) > 0 && (!o.carry || !dropped):
		return underOwnName[0], nil
	}
	return nil, unsafef("the source holds %q more than once, in %q and in %q, and the copies may differ",
		n.names[0], o.from.Tensors[all[0].tensor].Name(), o.from.Tensors[all[1].tensor].Name())
}

// extract undoes the source's rules from its tensor down to n.
func (o *origin) extract(n *recipe) (*Assembly, error) {
	if n.parent == nil {
		return o.unpadded(n)
	}
	a, err := o.extract(n.parent)
	if err != nil {
		return nil, err
	}
	rule, count := n.parent.rule, int64(len(n.parent.operands))
	o.work.Spend(budget.Names, 300+100*len(a.Shape)+50*int(count))
	dims, ok := rule.operandDims(len(a.Shape))
	dim, _ := rule.dim(len(a.Shape))
	misfit := !ok || rule.join() == stack && a.Shape[dim] != count ||
		rule.join() == interleave && a.Shape[dim]%count != 0
	if misfit {
		return nil, fmt.Errorf("the source's entry %q cannot have made its %q of shape %v",
			rule.Match, n.parent.names[0], a.Shape)
	}
	switch rule.join() {
	case stack:
		a.narrow(dim, int64(n.index), 1, 1)
	case interleave:
		a.narrow(dim, int64(n.index), a.Shape[dim]/count, count)
	case concat:
		start, size, err := o.solved().operandRange(n, dims[dim], a.Shape[dim])
		if err != nil {
			return nil, err
		}
		a.narrow(dim, start, size, 1)
	}
	var back []int
	for operandDim := range dims {
		if i := slices.Index(dims, operandDim); i >= 0 {
			back = append(back, i)
		}
	}
	a.rearrange(back)
	a.Mapped = a.Mapped || rule.names != nil || transposes(rule)
	return a, nil
}

// unpadded returns a tensor of the source without its padding.
func (o *origin) unpadded(root *recipe) (*Assembly, error) {
	a := o.from.Whole(root.tensor)
	dim, ok := root.rule.dim(len(a.Shape))
	if !root.rule.Pad || !ok {
		return a, nil
	}
	size := o.solved().roots[root][dim]
	if size == unknown {
		return nil, unsafef("the source pads %q, and neither plan shows how much of it is padding", root.names[0])
	}
	if size < a.Shape[dim] {
		a.narrow(dim, 0, size, 1)
		a.Mapped = true
	}
	return a, nil
}

func (o *origin) solved() *sizes {
	if o.sizes == nil {
		o.sizes = solveSizes(o.work, o.from, o.to)
	}
	return o.sizes
}
