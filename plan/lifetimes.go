package plan

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// The kinds of buffer, as indexes into bufferKinds.
const (
	activationBuffer = iota
	copyBuffer
	scratchBuffer
	bucketBuffer
)

var bufferKinds = []string{"activation", "copy", "scratch", "bucket"}

// A buffer is alive over the ticks [start, end). Op i reshards its inputs in
// tick 3i, runs in 3i+1 and reshards its outputs in 3i+2.
type buffer struct {
	v, kind, mesh int32
	start, end    int32
	bytes         int64
	// into is the buffer that took this one over, or 0.
	into int32
}

// A location is where a value's elements are. Buffer 0 stands for the variable
// region, and for values that need no device memory.
type location struct {
	buffer int32
	// strided says that the elements are not dense in their own order.
	strided bool
}

// A reuse is an op's output that could be written over one of its inputs.
type reuse struct{ op, in, out int32 }

// A tracer follows the graph to find each buffer and how long it lives.
type tracer struct {
	*draft
	buffers []buffer
	// vars and copies hold the location of each variable and of each reshard's result.
	vars, copies []location
	reuses       []reuse
	firstRead    []int32
	// carried holds the variables that a body reads as its last round left them.
	carried map[int32]bool
	at      int32 // the current op
}

// graphBuffers returns the buffers of all graph regions.
func (d *draft) graphBuffers() []buffer {
	buckets := d.fuse()
	t := &tracer{draft: d, buffers: []buffer{{}}, copies: make([]location, len(d.frozen.Reshards)), carried: map[int32]bool{}}
	end := 3 * int32(len(d.graph.flat.Ops))
	if d.completion != nil && end > 0 {
		t.trace()
	}
	for _, b := range buckets {
		r := d.frozen.Reshards[b.members[0]]
		start, stop := b.first, b.issue+1
		if r.Op < 0 {
			start, stop, end = end, end+1, end+1 // the optimiser's go one at a time
		}
		t.buffers = append(t.buffers, buffer{v: r.Var, kind: bucketBuffer, mesh: d.places[d.frozen.Routes[r.Route].From].mesh, start: start, end: stop, bytes: b.bytes})
		for _, member := range b.members {
			if result := t.copies[member].buffer; result != 0 {
				t.buffers[result].start, t.buffers[result].end = min(t.buffers[result].start, b.issue), max(t.buffers[result].end, stop)
			}
		}
	}
	for v, l := range t.vars {
		if d.graph.flat.Vars[v].Result && !t.keepsGradient(int32(v)) {
			t.keep(l, end)
		}
	}
	if d.cfg.ReuseInputs == nil || *d.cfg.ReuseInputs {
		t.reuseInputs()
	}
	return slices.DeleteFunc(t.buffers, func(b buffer) bool { return b.bytes == 0 || b.into != 0 })
}

func (t *tracer) trace() {
	g := t.graph.flat
	t.vars = make([]location, len(g.Vars))
	t.buffers = slices.Grow(t.buffers, len(g.Ops)/2)
	for v, source := range g.Vars {
		if (source.Role == program.Input || source.Role == program.Activation && source.Writes == 0 && !source.Nested && t.isRead(int32(v))) && !source.Opaque {
			t.vars[v] = t.allocate(int32(v), activationBuffer, t.frozen.VarPlaces[v], 0)
		}
	}
	for i := range int32(len(g.Ops)) {
		t.at = i
		t.run(i)
	}
	for i, op := range g.Ops {
		t.at = int32(i)
		for _, body := range op.Bodies {
			for _, v := range body.Out {
				t.use(t.vars[v], 3*op.End-1)
			}
		}
	}
}

// isRead reports whether any op reads a variable that none writes.
func (t *tracer) isRead(v int32) bool {
	if t.firstRead == nil {
		t.firstRead = t.firstReads()
	}
	return int(t.firstRead[v]) < len(t.graph.flat.Ops)
}

func (t *tracer) allocate(v, kind, place, tick int32) location {
	pl := &t.places[place]
	if pl.layout == nil || pl.dtype.Bits() == 0 {
		t.uncountedTensor(v)
	}
	t.buffers = append(t.buffers, buffer{v: v, kind: kind, mesh: pl.mesh, start: tick, end: tick + 1, bytes: pl.bytes})
	return location{buffer: int32(len(t.buffers) - 1)}
}

func (t *tracer) keep(l location, until int32) {
	t.buffers[l.buffer].end = max(t.buffers[l.buffer].end, until)
}

// use keeps a location alive through a tick of the current op. A body may run
// again, so what it gets from outside lasts as long as its owner.
func (t *tracer) use(l location, tick int32) {
	t.keep(l, tick+1)
	ops := t.graph.flat.Ops
	for owner := ops[t.at].Owner; owner >= 0 && t.buffers[l.buffer].start <= 3*owner+1; owner = ops[owner].Owner {
		t.keep(l, 3*ops[owner].End)
	}
}

// reshard runs a reshard on a location in one tick, and returns where its result is.
func (t *tracer) reshard(index int32, from location, kind, tick int32) location {
	r := t.frozen.Reshards[index]
	route, steps := t.frozen.Routes[r.Route], t.steps(r.Route)
	t.use(from, tick)
	if len(steps) == 0 || len(steps) == 1 && steps[0].Kind == "slice" && !r.Output {
		t.copies[index] = location{from.buffer, from.strided || len(steps) > 0}
		return t.copies[index]
	}
	m := t.places[route.From].mesh
	for _, step := range steps[:len(steps)-1] {
		if step.Kind == "send" {
			m = t.places[route.To].mesh
		}
		t.buffers = append(t.buffers, buffer{v: r.Var, kind: scratchBuffer, mesh: m, start: tick, end: tick + 1, bytes: step.LocalBytes})
	}
	if kind >= 0 {
		t.copies[index] = t.allocate(r.Var, kind, route.To, tick)
	}
	return t.copies[index]
}

func (t *tracer) run(i int32) {
	g, r := t.graph.flat, t.Rules[i]
	op := &g.Ops[i]
	var few [4]location
	inputs := few[:0]
	for k, v := range op.In {
		var l location
		if v >= 0 && (r.In[k].Use != rule.Any || len(op.Bodies) > 0) {
			if op.Owner >= 0 && g.Vars[v].Writer >= i && t.vars[v].buffer == 0 {
				t.carried[v] = true
			}
			if l = t.vars[v]; t.reads[int(op.First)+k] >= 0 {
				index := t.reads[int(op.First)+k]
				if source := t.sources[index]; source >= 0 {
					l = t.copies[source]
				}
				l = t.reshard(index, l, copyBuffer, 3*i)
			}
			t.use(l, 3*i+1)
		}
		inputs = append(inputs, l)
	}
	for k, v := range op.Out {
		if v >= 0 && !g.Vars[v].Opaque && !t.Static[v] {
			t.write(i, k, inputs)
		}
	}
	for _, body := range op.Bodies {
		for _, v := range body.In {
			t.vars[v] = t.allocate(v, activationBuffer, t.frozen.VarPlaces[v], 3*i+1)
			t.keep(t.vars[v], 3*op.End)
		}
	}
}

// write finds the location of op i's output k.
func (t *tracer) write(i int32, k int, inputs []location) {
	g, r := t.graph.flat, t.Rules[i]
	op := &g.Ops[i]
	v, operand := op.Out[k], int(op.First)+len(op.In)+k
	source, index, place := g.Vars[v], t.reads[operand], t.frozen.OperandPlaces[operand]
	// A variable that is written again, from inside a body or for its next round has one home for its whole life.
	fixed := source.Writes > 1 || source.Role != program.Activation || len(op.Bodies) > 0 ||
		op.Owner >= 0 && (v < g.Ops[op.Owner].Bodies[0].Vars || t.carried[v])
	if fixed && t.vars[v].buffer == 0 && !source.Role.Persistent() {
		t.vars[v] = t.allocate(v, activationBuffer, t.frozen.VarPlaces[v], 3*t.outermost(i)+1)
	}
	var made location
	switch views := r.View != rule.Copies && (k == 0 || r.View == rule.Strided) && g.Vars[op.In[0]].SettledBefore(i); {
	case fixed && index < 0:
	case views && (r.View != rule.Reshaped || !inputs[0].strided) && !t.Static[op.In[0]]:
		made = location{inputs[0].buffer, inputs[0].strided || r.View == rule.Strided}
	default:
		made = t.allocate(v, activationBuffer, place, 3*i+1)
		if r.Elementwise && k == 0 {
			t.noteReuses(i, inputs, made)
		}
	}
	switch {
	case fixed && index >= 0:
		t.reshard(index, made, -1, 3*i+2)
		t.use(t.vars[v], 3*i+2)
	case fixed:
		t.use(t.vars[v], max(3*i+1, 3*op.End-2))
	case index >= 0:
		t.vars[v] = t.reshard(index, made, activationBuffer, 3*i+2)
	default:
		t.vars[v] = made
	}
}

// noteReuses records the inputs whose elements line up with the output's.
func (t *tracer) noteReuses(i int32, inputs []location, made location) {
	op := &t.graph.flat.Ops[i]
	places := t.frozen.OperandPlaces[op.First:]
	out := &t.places[places[len(op.In)]]
	linesUp := func(k int) bool {
		in := &t.places[places[k]]
		return !inputs[k].strided && in.bytes == out.bytes && in.dtype.Bits() == out.dtype.Bits() && slices.Equal(in.shape, out.shape)
	}
	t.work.Spend(budget.Program, 10*len(inputs)*len(inputs))
	for _, l := range inputs {
		b := &t.buffers[l.buffer]
		safe := l.buffer != 0 && b.bytes == out.bytes && b.mesh == out.mesh && t.graph.flat.Vars[b.v].Role != program.Input
		for k, other := range inputs {
			safe = safe && (other.buffer != l.buffer || linesUp(k))
		}
		if safe {
			t.reuses = append(t.reuses, reuse{i, l.buffer, made.buffer})
		}
	}
}

// reuseInputs lets each element-wise op write over an input that dies in it.
func (t *tracer) reuseInputs() {
	for _, r := range t.reuses {
		in, out := r.in, &t.buffers[r.out]
		if t.buffers[in].into != 0 {
			in = t.buffers[in].into
		}
		if out.into == 0 && t.buffers[in].end == 3*r.op+2 {
			out.into, t.buffers[in].end = in, out.end
		}
	}
}
