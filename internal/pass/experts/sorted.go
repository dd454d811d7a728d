package experts

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// This file follows the results of a sort through the graph, and proves that ranks may each sort their own rows.

// A content says what a variable holds, once each rank has sorted its own rows.
type content uint8

const (
	// shard is the graph's own tensor.
	shard content = iota
	// data, experts, order and tokens have something for each row, in the sorted order: anything; its
	// expert; its place before the sort; and its token. The last two count among the rank's own.
	data
	experts
	order
	tokens
	// inverse holds each row's place after the sort, in the order before it.
	inverse
	// counts holds the number of rows of each expert, and ends their running sums.
	counts
	ends
	// unread has no meaning, and nothing may read it.
	unread
)

// A holding is a variable's content, and the dim of its rows.
type holding struct {
	content
	dim int
}

func (h holding) isSorted() bool { return data <= h.content && h.content <= tokens }

// A walk follows one sort.
type walk struct {
	*finder
	region *Region
	sort   int32
	// holds has the variables that are no shards, and idNames the region's IDs under each of their names.
	holds   map[int32]holding
	idNames map[int32]bool
	// queue holds the ops that are yet to be visited, ascending.
	queue   []int32
	members map[int32]Member
	// fault is the first reason for which the region is none.
	fault error
}

func (f *finder) sortedRegion(sort int32) (*Region, error) {
	ids := f.graph.Ops[sort].In[0]
	if len(f.shape(ids)) != 1 || f.shape(ids)[0] < 2 || f.typed.Type(ids).DType.IsFloat() || !f.canJoin(sort, sort) {
		return nil, nil
	}
	w := &walk{
		finder:  f,
		region:  &Region{Key: -1, Sorted: true, Rows: f.shape(ids)[0], PerToken: 1},
		sort:    sort,
		holds:   map[int32]holding{},
		idNames: map[int32]bool{},
		members: map[int32]Member{},
	}
	w.findIDs(ids)
	w.visitSort(sort, experts, order)
	for len(w.queue) > 0 {
		i := w.queue[0]
		w.queue = w.queue[1:]
		w.visit(i)
	}
	if w.region.Key < 0 {
		return nil, nil
	}
	w.finish()
	if w.fault != nil {
		return nil, w.fault
	}
	return w.region, nil
}

func (w *walk) fail(i int32, reason string) {
	w.fault = cmp.Or(w.fault, fmt.Errorf("%s %s", w.graph.Label(i), reason))
}

// keepsNumbers reports whether op i gives its first input, in any shape and order,
// and in a dtype that holds every count.
func (w *walk) keepsNumbers(i int32) bool {
	return w.typed.Rules[i].ViewOrCast() && w.holdsCounts(w.graph.Ops[i].Out[0])
}

// holdsCounts reports whether v's dtype is wide enough for any number of rows.
func (w *walk) holdsCounts(v int32) bool {
	wide := []program.DType{program.Int32, program.Int64, program.Float32, program.Float64}
	return v >= 0 && slices.Contains(wide, w.typed.Type(v).DType)
}

// keepsOrder is keepsNumbers for an op that also leaves them in their order.
func (w *walk) keepsOrder(i int32) bool {
	return w.keepsNumbers(i) && w.typed.Rules[i].View != rule.Strided
}

// findIDs finds the first name of the sorted experts, and queues the ops that count them under any.
func (w *walk) findIDs(ids int32) {
	for w.hasOneValue(ids) {
		writer := w.graph.Vars[ids].Writer
		if writer < 0 || !w.keepsOrder(writer) || !w.hasOneValue(w.graph.Ops[writer].In[0]) {
			break
		}
		ids = w.graph.Ops[writer].In[0]
	}
	w.region.IDs = ids
	for names := []int32{ids}; len(names) > 0 && w.hasOneValue(ids); names = names[1:] {
		w.idNames[names[0]] = true
		for _, i := range w.graph.Readers(names[0]) {
			w.work.Spend(budget.Program, 100)
			op, r := &w.graph.Ops[i], w.typed.Rules[i]
			if w.keepsOrder(i) && op.In[0] == names[0] && w.hasOneValue(op.Out[0]) {
				names = append(names, op.Out[0])
			}
			if r.Meaning.Does == rule.Counts {
				w.enqueue(i)
			}
		}
	}
}

func (w *walk) enqueue(i int32) {
	w.work.Spend(budget.Program, 200+len(w.queue))
	if at, queued := slices.BinarySearch(w.queue, i); !queued {
		w.queue = slices.Insert(w.queue, at, i)
	}
}

// give notes what a variable holds, and queues its readers.
func (w *walk) give(v int32, h holding) {
	if v < 0 {
		return
	}
	w.work.Hold(budget.Program, 100)
	w.holds[v] = h
	for _, i := range w.graph.Readers(v) {
		w.enqueue(i)
	}
}

func (w *walk) join(i int32, p pins) {
	if !w.canJoin(i, w.sort) {
		w.fail(i, "has no rule, is in another body, or writes into a tensor that is read again")
		return
	}
	w.members[i] = w.member(i, p, w.region.Rows)
}

// visitSort gives a sort's elements and its order their contents.
func (w *walk) visitSort(i int32, elements, permutation content) {
	op := &w.graph.Ops[i]
	w.join(i, pinVectors(0))
	last := len(op.Out) - 1
	w.give(op.Out[last], holding{content: permutation})
	if last > 0 {
		w.give(op.Out[0], holding{content: elements})
	}
}

func (w *walk) visit(i int32) {
	op, r := &w.graph.Ops[i], w.typed.Rules[i]
	w.work.Spend(budget.Program, 500*op.Operands())
	// The first input that the op reads and that is no shard.
	first := 0
	for first < len(op.In) && (!w.reads(i, first) || w.holds[op.In[first]].content == shard) {
		first++
	}
	l, isLookup := lookupOf(r)
	switch {
	case r.Meaning.Does == rule.Counts:
		w.visitCount(i)
	case first == len(op.In):
	case r.Meaning.Does == rule.MultipliesGroups:
		w.visitProduct(i)
	case isLookup && w.visitLookup(i, l):
	case w.holds[op.In[first]].content >= counts:
		w.visitTally(i, first)
	case r.Meaning.Does == rule.Sorts && w.holds[op.In[0]].content == order && len(w.shape(op.In[0])) == 1:
		w.visitSort(i, unread, inverse)
	default:
		w.visitRowWise(i, first)
	}
}

func (w *walk) visitCount(i int32) {
	op := &w.graph.Ops[i]
	ids := op.In[0]
	if (w.idNames[ids] || w.holds[ids].content == experts) && w.isVector(ids, w.region.Rows) {
		w.join(i, pinVectors(0b10))
		w.give(op.Out[0], holding{content: counts})
	} else if !w.idNames[ids] {
		w.fail(i, "counts something else than the rows' experts")
	}
}

// visitTally follows the counts to the offsets. They are terms of the graph's own
// counts, so any other op may read them.
func (w *walk) visitTally(i int32, k int) {
	op, r := &w.graph.Ops[i], w.typed.Rules[i]
	held := w.holds[op.In[k]]
	for j, v := range op.In {
		if c := w.holds[v].content; w.reads(i, j) && c != shard && c != counts && c != ends {
			w.fail(i, "reads the sorted rows together with their counts")
		}
	}
	accumulates := r.Meaning.Does == rule.Accumulates && held.content == counts
	if len(op.In) > 1 || !accumulates && !r.Converts || !w.canJoin(i, w.sort) || !w.holdsCounts(op.Out[0]) {
		return
	}
	if accumulates {
		held.content = ends
	}
	w.join(i, pinVectors(0b11))
	w.give(op.Out[0], held)
}

func (w *walk) visitProduct(i int32) {
	op, r := &w.graph.Ops[i], w.typed.Rules[i]
	a, b, offsets := op.In[0], op.In[1], op.In[2]
	if w.region.Key < 0 {
		w.region.Key = offsets
	}
	if w.holds[offsets].content != ends || offsets != w.region.Key {
		w.fail(i, "has offsets that are not the running sums of a count of the rows' experts")
		return
	}
	w.expectExperts(i, w.shape(offsets)[0])
	// A product with the weights has the rows first. One that gives their gradient sums over the rows.
	dim := 0
	if len(w.shape(b)) == 2 {
		dim = 1
	}
	p := pinRows(soleFactor(&r.In[0], dim))
	p.experts, p.tallies = soleFactor(&r.In[2], 0), 1<<2
	if len(w.shape(a)) != 2 || !w.takesRows(i, p.rows, 0, 1) {
		w.fail(i, "multiplies something else than the sorted rows")
	}
	w.join(i, p)
	if dim == 0 {
		w.give(op.Out[0], holding{content: data})
	}
}

// expectExperts checks that all ops agree on the number of experts.
func (w *walk) expectExperts(i int32, n int64) {
	w.region.Experts = cmp.Or(w.region.Experts, n)
	if n != w.region.Experts {
		w.fail(i, "has another number of experts than the ops before it")
	}
}

// takesRows reports whether, of the given inputs of op i, those that have a factor hold
// rows along it, and the others are shards.
func (w *walk) takesRows(i int32, factor int, inputs ...int) bool {
	for _, k := range inputs {
		if !w.reads(i, k) {
			continue
		}
		v := w.graph.Ops[i].In[k]
		dim, held := w.typed.Rules[i].In[k].DimOf([]int{factor}), w.holds[v]
		switch {
		case held.content == shard && (dim < 0 || w.isUniform(v, dim, maxUniformDepth)):
		case (held.content == data || held.content == experts) && held.dim == dim:
		default:
			return false
		}
	}
	return true
}

// maxUniformDepth bounds the chain of ops that makes a tensor with the same in each row.
const maxUniformDepth = 8

// isUniform reports whether a variable has the same at each index of a dim. The ops that make it then join the region.
func (w *walk) isUniform(v int32, dim, depth int) bool {
	i := w.graph.Vars[v].Writer
	if i < 0 || depth == 0 || !w.hasOneValue(v) || w.typed.Rules[i].Random {
		return false
	}
	op, r := &w.graph.Ops[i], w.typed.Rules[i]
	w.work.Spend(budget.Program, 500*op.Operands())
	factor := soleFactor(&r.Out[slices.Index(op.Out, v)], dim)
	if !isRowWise(r, factor) {
		return false
	}
	for k, input := range op.In {
		inner := r.In[k].DimOf([]int{factor})
		if inner >= 0 && !w.isUniform(input, inner, depth-1) && w.reads(i, k) {
			return false
		}
	}
	if i > w.sort && w.canJoin(i, w.sort) {
		w.join(i, pinRows(factor))
	}
	return true
}

func (w *walk) visitRowWise(i int32, first int) {
	op, r := &w.graph.Ops[i], w.typed.Rules[i]
	held := w.holds[op.In[first]]
	factor := soleFactor(&r.In[first], held.dim)
	alone := len(op.In) == 1 && len(op.Out) == 1
	result := data
	switch {
	case !held.isSorted() || !isRowWise(r, factor):
		result = unread
	case first == 0 && w.keepsNumbers(i):
		result = held.content
	case alone && held.content == experts && r.Meaning.Does == rule.Caps:
		w.expectExperts(i, r.Meaning.Number+1)
		result = experts
	case alone && held.content == order && r.Meaning.Does == rule.FloorDivides && w.setPerToken(r.Meaning.Number):
		result = tokens
	case !w.takesRows(i, factor, ops.Span(0, len(op.In))...):
		result = unread
	}
	if result == unread {
		w.fail(i, "depends on the order of the sorted rows")
		return
	}
	w.join(i, pinRows(factor))
	for k, v := range op.Out {
		if dim := r.Out[k].DimOf([]int{factor}); dim >= 0 {
			w.give(v, holding{result, dim})
		}
	}
}

// setPerToken reports whether each token can have so many rows.
func (w *walk) setPerToken(n int64) bool {
	if w.region.Rows%n != 0 || w.region.PerToken != 1 && w.region.PerToken != n {
		return false
	}
	w.region.PerToken = n
	return true
}

// finish checks that nothing but shards leaves the region, and lists its members.
func (w *walk) finish() {
	region := w.region
	for _, v := range slices.Sorted(maps.Keys(w.holds)) {
		writer := w.graph.Vars[v].Writer
		if w.graph.IsReturned(v) {
			w.fail(writer, "gives a result that depends on the order of the sorted rows")
		}
		if c := w.holds[v].content; c == counts || c == ends {
			region.Tallies = append(region.Tallies, v)
		} else {
			region.Private = append(region.Private, v)
		}
	}
	if w.fault != nil {
		return
	}
	for _, i := range slices.Sorted(maps.Keys(w.members)) {
		region.Members = append(region.Members, w.members[i])
	}
	if region.Lead().Op < w.graph.Vars[region.Key].Writer {
		w.fail(region.Lead().Op, "looks an expert up before the rows are counted")
		return
	}
	w.chooseSides(region)
}
