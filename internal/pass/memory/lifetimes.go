package memory

import (
	"slices"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// A Kind says what a buffer is for.
type Kind int32

// The kinds. Their numbers are stored.
const (
	Activation Kind = iota
	// Copy holds an input that was resharded for an op.
	Copy
	// Scratch holds a tensor between two steps of a reshard.
	Scratch
	// Bucket holds the tensors of fused collectives.
	Bucket
	// Kinds is the number of kinds.
	Kinds
)

func (k Kind) String() string { return [Kinds]string{"activation", "copy", "scratch", "bucket"}[k] }

// A Buffer is a stretch of the graph region that is alive over the ticks [Start, End).
type Buffer struct {
	// Var is the tensor that first occupies it.
	Var           int32
	Kind          Kind
	Start, End    int32
	Bytes, Offset int64
}

func (b Buffer) aligned() int64 { return sharded.Align(b.Bytes, alignment) }

// A lifetime is a buffer that has no offset yet.
type lifetime struct {
	Buffer
	mesh int32
	// mergedInto is the buffer whose memory this one was given, or 0.
	mergedInto int32
}

// A location is where a value's elements are. Buffer 0 stands for the variable
// region, and for values that need no device memory.
type location struct {
	buffer int32
	// strided says that the elements are not contiguous.
	strided bool
}

// A tracer follows the graph to find each buffer and how long it lives.
type tracer struct {
	*planner
	uses    *sharded.Uses
	buffers []lifetime
	// vars and results hold the location of each variable, and of each reshard's result.
	vars, results []location
	reuses        []reuse
	// loopCarried holds the variables that a body reads as its last iteration left them.
	loopCarried map[int32]bool
}

// lifetimes returns the buffers of all ranks' graph regions.
func (l *planner) lifetimes() []lifetime {
	t := &tracer{
		planner:     l,
		buffers:     []lifetime{{}},
		results:     make([]location, len(l.Program.Reshards)),
		loopCarried: map[int32]bool{},
	}
	if l.Typed != nil && len(l.graph.Ops) > 0 {
		t.traceOps()
	}
	end := t.addBuckets()
	for v, at := range t.vars {
		if l.graph.Vars[v].Result && !l.Program.KeepsGradient(int32(v)) {
			t.keep(at, end)
		}
	}
	if l.File.ReuseInputs {
		t.reuseInputs()
	}
	return slices.DeleteFunc(t.buffers, func(b lifetime) bool { return b.Bytes == 0 || b.mergedInto != 0 })
}

func (t *tracer) traceOps() {
	g := t.graph
	t.uses = t.Program.Uses(t.work)
	t.vars = make([]location, len(g.Vars))
	t.buffers = slices.Grow(t.buffers, len(g.Ops)/2)
	for v := range int32(len(g.Vars)) {
		if t.isFed(v) {
			t.vars[v] = t.allocate(v, Activation, t.Program.VarPlaces[v], 0)
		}
	}
	for i := range int32(len(g.Ops)) {
		t.traceOp(i)
	}
	for i, op := range g.Ops {
		for _, body := range op.Bodies {
			for _, v := range body.Out {
				t.use(int32(i), t.vars[v], sharded.OutputTick(op.End-1))
			}
		}
	}
}

// isFed reports whether the caller supplies variable v: an input, or an activation that is read and never written.
func (t *tracer) isFed(v int32) bool {
	source := t.graph.Vars[v]
	if source.Opaque {
		return false
	}
	unwritten := source.Role == program.Activation && source.Writes == 0 && !source.Nested
	return source.Role == program.Input || unwritten && int(t.graph.FirstRead(v)) < len(t.graph.Ops)
}

// addBuckets gives each bucket a buffer, and returns the tick after the optimiser's, which go one at a time.
func (t *tracer) addBuckets() (end int32) {
	p := &t.Program
	end = sharded.InputTick(int32(len(t.graph.Ops)))
	for _, b := range t.Buckets {
		first := p.Reshards[b.Members[0]]
		buffer := Buffer{Var: first.Var, Kind: Bucket, Start: b.First, End: b.Issue + 1, Bytes: b.Bytes}
		if first.Op == sharded.OptimizerOp {
			buffer.Start, buffer.End = end, end+1
			end++
		}
		t.add(buffer, p.Places[p.Routes[first.Route].From].Mesh)
		// All the members' results arrive when the call is made.
		for _, member := range b.Members {
			if index := t.results[member].buffer; index != 0 {
				result := &t.buffers[index]
				result.Start = min(result.Start, b.Issue)
				result.End = max(result.End, buffer.End)
			}
		}
	}
	return end
}

func (t *tracer) add(b Buffer, m int32) location {
	t.buffers = append(t.buffers, lifetime{Buffer: b, mesh: m})
	return location{buffer: int32(len(t.buffers) - 1)}
}

// allocate adds a buffer for variable v in a place, alive in one tick so far.
func (t *tracer) allocate(v int32, kind Kind, placeID, tick int32) location {
	p := &t.Program.Places[placeID]
	t.noteIfUnsized(v, p)
	return t.add(Buffer{Var: v, Kind: kind, Start: tick, End: tick + 1, Bytes: p.Bytes}, p.Mesh)
}

func (t *tracer) keep(at location, until int32) {
	t.buffers[at.buffer].End = max(t.buffers[at.buffer].End, until)
}

// use keeps a location alive through a tick of op i. A body may run again, so
// what it gets from outside lasts until the op that owns it ends.
func (t *tracer) use(i int32, at location, tick int32) {
	t.keep(at, tick+1)
	all := t.graph.Ops
	for owner := all[i].Owner; owner >= 0; owner = all[owner].Owner {
		if t.buffers[at.buffer].Start > sharded.RunTick(owner) {
			return
		}
		t.keep(at, sharded.InputTick(all[owner].End))
	}
}

// runReshard adds the scratch buffers of a reshard that starts at from, and
// reports whether its result needs memory. If it does not, it is a view of from.
func (t *tracer) runReshard(index int32, from location, tick int32) (copies bool) {
	r := t.Program.Reshards[index]
	path := &t.Program.Routes[r.Route]
	t.use(r.Op, from, tick)
	if len(path.Steps) == 0 || len(path.Steps) == 1 && path.Steps[0].Kind == reshard.Slice && !r.Output {
		t.results[index] = location{from.buffer, from.strided || len(path.Steps) > 0}
		return false
	}
	m := t.Program.Places[path.From].Mesh
	for _, step := range path.Steps[:len(path.Steps)-1] {
		if step.Kind == reshard.Send {
			m = t.Program.Places[path.To].Mesh
		}
		t.add(Buffer{Var: r.Var, Kind: Scratch, Start: tick, End: tick + 1, Bytes: step.LocalBytes}, m)
	}
	return true
}

// reshardToNew is runReshard for a result that gets a new buffer, if it needs one.
func (t *tracer) reshardToNew(index int32, from location, kind Kind, tick int32) location {
	if t.runReshard(index, from, tick) {
		r := t.Program.Reshards[index]
		t.results[index] = t.allocate(r.Var, kind, t.Program.Routes[r.Route].To, tick)
	}
	return t.results[index]
}

func (t *tracer) traceOp(i int32) {
	op := &t.graph.Ops[i]
	var few [4]location
	inputs := few[:0]
	for k := range op.In {
		inputs = append(inputs, t.read(i, k))
	}
	for k, v := range op.Out {
		if v >= 0 && !t.graph.Vars[v].Opaque && !t.Typed.Static[v] {
			t.write(i, k, inputs)
		}
	}
	for _, body := range op.Bodies {
		for _, v := range body.In {
			t.vars[v] = t.allocate(v, Activation, t.Program.VarPlaces[v], sharded.RunTick(i))
			t.keep(t.vars[v], sharded.InputTick(op.End))
		}
	}
}

// read returns the location from which op i reads its input k.
func (t *tracer) read(i int32, k int) location {
	op := &t.graph.Ops[i]
	v := op.In[k]
	if v < 0 || t.Typed.Rules[i].In[k].Use == rule.Any && len(op.Bodies) == 0 {
		return location{}
	}
	at := t.vars[v]
	if op.Owner >= 0 && t.graph.Vars[v].Writer >= i && at.buffer == 0 {
		t.loopCarried[v] = true
	}
	if index := t.uses.ByOperand[op.InputIndex(k)]; index >= 0 {
		if source := t.uses.Sources[index]; source >= 0 {
			at = t.results[source]
		}
		at = t.reshardToNew(index, at, Copy, sharded.InputTick(i))
	}
	t.use(i, at, sharded.RunTick(i))
	return at
}

// write finds the location of op i's output k.
func (t *tracer) write(i int32, k int, inputs []location) {
	op := &t.graph.Ops[i]
	v, index := op.Out[k], t.uses.ByOperand[op.OutputIndex(k)]
	if !t.hasOneHome(op, v) {
		t.vars[v] = t.produce(i, k, inputs)
		if index >= 0 {
			t.vars[v] = t.reshardToNew(index, t.vars[v], Activation, sharded.OutputTick(i))
		}
		return
	}
	if t.vars[v].buffer == 0 && !t.graph.Vars[v].Role.Persistent() {
		t.vars[v] = t.allocate(v, Activation, t.Program.VarPlaces[v], sharded.RunTick(t.graph.Outermost(i)))
	}
	if index < 0 {
		t.use(i, t.vars[v], sharded.RunTick(op.End-1))
		return
	}
	t.runReshard(index, t.produce(i, k, inputs), sharded.OutputTick(i))
	t.use(i, t.vars[v], sharded.OutputTick(i))
}

// hasOneHome reports whether every write of an op's output v goes into the same
// memory. That is so if it is written more than once, is no activation, is the
// result of a loop or branch, or outlives the iteration of the body that writes it.
func (t *tracer) hasOneHome(op *flat.Op, v int32) bool {
	source := t.graph.Vars[v]
	if source.Writes > 1 || source.Role != program.Activation || len(op.Bodies) > 0 {
		return true
	}
	return op.Owner >= 0 && (v < t.graph.Ops[op.Owner].Bodies[0].Vars || t.loopCarried[v])
}

// produce returns where op i leaves its output k: in a view of its first input, or in a new buffer.
func (t *tracer) produce(i int32, k int, inputs []location) location {
	op, r := &t.graph.Ops[i], t.Typed.Rules[i]
	if t.isView(i, k, inputs) {
		return location{inputs[0].buffer, inputs[0].strided || r.View == rule.Strided}
	}
	made := t.allocate(op.Out[k], Activation, t.Program.OperandPlaces[op.OutputIndex(k)], sharded.RunTick(i))
	if r.Elementwise && k == 0 {
		t.noteReuses(i, inputs, made)
	}
	return made
}

func (t *tracer) isView(i int32, k int, inputs []location) bool {
	view := t.Typed.Rules[i].View
	if view == rule.Copies || k > 0 && view != rule.Strided || view == rule.Reshaped && inputs[0].strided {
		return false
	}
	base := t.graph.Ops[i].In[0]
	return t.graph.Vars[base].SettledBefore(i) && !t.Typed.Static[base]
}
