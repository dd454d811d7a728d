package memory

import (
	"slices"

	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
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
	// Gradient holds the gradient of an activation, or of a parameter on its way to the variable region.
	Gradient
	// Kinds is the number of kinds.
	Kinds
)

func (k Kind) String() string {
	return [Kinds]string{"activation", "copy", "scratch", "bucket", "gradient"}[k]
}

// A Buffer is a stretch of the graph region that is alive over the ticks [Start, End).
type Buffer struct {
	// Var is the tensor that first occupies it.
	Var           int32
	Kind          Kind
	Start, End    int32
	Bytes, Offset int64
}

func (b Buffer) aligned() int64 { return sharded.Align(b.Bytes, Alignment) }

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

// A tracer follows the code to find each buffer and how long it lives.
type tracer struct {
	*planner
	buffers []lifetime
	// values holds the location of each.
	values []location
	reuses []reuse
	// loopCarried holds the variables that a body reads as its last iteration left them.
	loopCarried map[int32]bool
	// made holds, per section, the first buffer that its forward pass added, and the one after the last.
	made [][2]int32

	// inPlace says that loops, branches and donations are traced as in a module. The rest is for that.
	inPlace bool
	loops   map[int32]bool
	// carries holds, by op, an entry for each result of a loop or a branch, and donations one for each donated slot.
	carries   map[int32][]carry
	donations map[int32]donation
}

// lifetimes returns the buffers of all ranks' graph regions.
func (l *planner) lifetimes() []lifetime {
	t := &tracer{
		planner:     l,
		buffers:     make([]lifetime, 1, 1+len(l.Program.Code)/2),
		values:      make([]location, len(l.Program.Values)),
		loopCarried: map[int32]bool{},
		inPlace:     l.graph.IsModule() && !l.Program.Backward,
		loops:       map[int32]bool{},
		carries:     map[int32][]carry{},
		donations:   map[int32]donation{},
	}
	if len(l.Program.Code) > 0 {
		t.traceForward()
		t.addImbalance(t.values)
	}
	if l.Program.Backward {
		t.traceBackward()
	}
	end := t.addBuckets()
	for _, result := range l.Program.Results {
		if !l.Program.KeepsGradient(l.Program.Values[result.Value].Var) {
			t.keep(t.values[result.Value], end)
		}
	}
	t.takeReuses()
	for slot := range t.donations {
		t.buffers[slot].Bytes = 0 // it is in the variable region
	}
	return slices.DeleteFunc(t.buffers, func(b lifetime) bool { return b.Bytes == 0 || b.mergedInto != 0 })
}

// addImbalance enlarges the buffers that hold the rows of routed experts, given a location for each value.
func (t *tracer) addImbalance(locations []location) {
	enlarged := map[int32]bool{}
	for value := range t.Program.Away {
		if at := locations[value].buffer; !enlarged[at] {
			enlarged[at] = true
			t.buffers[at].Bytes = t.File.Imbalanced(t.buffers[at].Bytes)
		}
	}
}

// addBuckets gives each bucket a buffer, and returns the tick after the optimiser's, which go one at a time.
func (t *tracer) addBuckets() (end int32) {
	end = t.endOfCode()
	for _, b := range t.Buckets {
		tick := b.Tick
		if tick < 0 {
			tick = end
			end++
		}
		t.add(Buffer{Var: b.Var, Kind: Bucket, Start: tick, End: tick + 1, Bytes: b.Bytes}, b.Mesh)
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

// addScratch adds a buffer for what each step of a route leaves, but the last.
func (t *tracer) addScratch(v, route, tick int32) {
	path := &t.Program.Routes[route]
	m := t.Program.Places[path.From].Mesh
	for _, step := range path.Steps[:max(len(path.Steps)-1, 0)] {
		if step.Kind == reshard.Send {
			m = t.Program.Places[path.To].Mesh
		}
		t.add(Buffer{Var: v, Kind: Scratch, Start: tick, End: tick + 1, Bytes: step.LocalBytes}, m)
	}
}
