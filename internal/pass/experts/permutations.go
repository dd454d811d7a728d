package experts

import "github.com/distattr/distattrd/internal/rule"

// This file has the lookups of a sorted region: those that sort rows, undo that, or pick each row's expert.

// visitLookup reports whether op i is such a lookup.
func (w *walk) visitLookup(i int32, l lookup) bool {
	op := &w.graph.Ops[i]
	indices := w.holds[op.In[l.indices]]
	if indices.dim != 0 || !w.isSameInEachColumn(op.In[l.indices]) {
		return false
	}
	p, size := pinRows(l.rows), w.shape(op.In[0])[0]
	switch {
	case indices.content == experts && w.flow.Weight[op.In[0]] != l.writes && (!l.writes || l.adds):
		w.expectExperts(i, size)
		p.experts = l.table
	case indices.content == tokens && size*w.region.PerToken == w.region.Rows && (!l.writes || l.adds):
		p.tokens = l.table
	case (indices.content == order || indices.content == inverse) && size == w.region.Rows:
		p.also = l.table
	default:
		return false
	}
	follow := w.followRead
	if l.writes {
		follow = w.followWrite
	}
	result, ok := follow(i, l, indices.content)
	if !ok {
		return false
	}
	w.join(i, p)
	if result != shard {
		w.give(op.Out[0], holding{content: result})
	}
	return true
}

// isSameInEachColumn reports whether the indexes in v go by their first dim alone, as those of a gather of whole rows
// do. Those that count among the rank's own rows are views of a vector, and so do.
func (w *walk) isSameInEachColumn(v int32) bool {
	return len(w.shape(v)) == 1 || w.holds[v].content != experts
}

// followRead returns what a read gives, and false if that has no meaning.
func (w *walk) followRead(i int32, l lookup, indices content) (content, bool) {
	table := w.graph.Ops[i].In[0]
	switch {
	case indices == inverse:
		return shard, w.takesRows(i, l.table, 0)
	case indices == order && w.idNames[table]:
		return experts, true
	}
	return data, w.holds[table].content == shard
}

// followWrite returns what a write gives, and false if that has no meaning.
func (w *walk) followWrite(i int32, l lookup, indices content) (content, bool) {
	op := &w.graph.Ops[i]
	last := len(op.In) - 1
	if last == l.indices || w.typed.Rules[i].In[last].DimOf([]int{l.rows}) != 0 {
		return shard, false
	}
	values := op.In[last]
	switch {
	case indices == inverse:
		return data, w.holds[values].content == shard && w.takesRows(i, l.table, 0)
	case w.holds[op.In[0]].content != shard:
		return shard, false
	case indices == order && w.overwrites(i) && w.enumeratesRows(values):
		w.join(w.graph.Vars[values].Writer, pinVectors(0))
		w.holds[values] = holding{content: unread}
		return inverse, true
	}
	return shard, w.takesRows(i, l.rows, last)
}

// overwrites reports whether a write leaves nothing of what was at its indexes.
func (w *walk) overwrites(i int32) bool { return w.typed.Rules[i].Meaning.Does == rule.Overwrites }

// enumeratesRows reports whether v counts from 0 up to the number of rows, for one reader alone.
func (w *walk) enumeratesRows(v int32) bool {
	writer := w.graph.Vars[v].Writer
	return writer > w.sort && w.typed.Rules[writer].Meaning.Does == rule.Enumerates &&
		w.isVector(v, w.region.Rows) && w.flow.Readers[v] == 1
}
