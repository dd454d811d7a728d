package inmesh

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/modules"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/solver"
	"github.com/distattr/distattrd/internal/strategy"
	"github.com/distattr/distattrd/program"
)

// This file turns a space into nodes and edges. Each class of ops is a node. So is each class of tensors
// that has a layout of its own: one that several ops read is resharded once for all of them.
// Any other tensor is only an edge from its writer to its reader.

// A Problem is a space with its prices.
type Problem struct {
	*Space
	settings
	nodes []*node
	edges []*edge
	loads []solver.Load
	// opNodes holds each op's node, and tensors each variable's class.
	opNodes []*node
	tensors []*tensor
}

// A node has a time for each of its options.
type node struct {
	index int
	times []Time
	// state and kept are as in a Cost.
	state, kept []int64
	// start is the option that propagation took.
	start int
}

// A tensor is a class of variables.
type tensor struct {
	vars []int32
	// node is nil if it has no layout of its own. reader is then the only operand that reads it, if any.
	*node
	reader end
	// offers holds its writers' and readers' ports.
	offers []*ports
	// layouts and pending hold each option's layout, and the atoms along which its gradient is still to be summed.
	layouts []*strategy.Layout
	pending []atoms
	// ports holds those of its variables, by their type and whether they are a gradient as it is written.
	ports map[[2]int32]*ports
}

// An end is where an edge meets a node.
type end struct {
	node  *node
	ports *ports
}

// An edge stands for so many uses of tensors, of which some run again in the backward pass.
type edge struct {
	edgeKey
	count, again float64
}

type edgeKey struct {
	from, to end
	carries  carriage
}

// A carriage says what an edge carries, and how.
type carriage struct {
	lane lane
	// stays forbids moves that would send a weight. gathered makes an exception for FSDP's axes,
	// and isStated for a layout that the op cannot take as it is.
	stays, gathered, isStated bool
	// regathers says that the backward pass gathers it again, and backward that the edge is in a graph's own.
	regathers, backward bool
	// exposed says that nothing hides the sum of its gradient.
	exposed bool
	// parts is the traffic that a collective would add by parting a fused kernel there, on all ranks together.
	parts float32
	// asItIs forbids any move, since a write through a view of a copy would be lost.
	asItIs bool
	// unread says that only its shape counts, so that it need not be reduced.
	unread bool
	// agrees says that it carries nothing, and only makes two ops of a region take the same routing.
	agrees [2]*site
}

// Problem prices a space under a file's settings for FSDP, the optimiser, microbatches and recomputation.
func (s *Space) Problem(file *planfile.File) (*Problem, error) {
	p := &Problem{Space: s, settings: s.settingsOf(file)}
	s.work.Spend(budget.Propagation, 400*s.Graph.Operands)
	s.work.Hold(budget.Propagation, 50*s.Graph.Operands)
	for _, pattern := range file.Recompute {
		calls, err := modules.Find(s.work, s.Graph, pattern)
		if err != nil {
			return nil, err
		}
		for _, call := range calls {
			for i := call.Start; i < call.End && s.derives; i++ {
				p.section[i] = call.Start + 1
			}
		}
	}
	p.addOps()
	if s.derives || len(s.Flow.Gradients) > 0 {
		for k := range p.nodes[0].times {
			p.nodes[0].times[k].add(Time{GPU: 1, Links: 1, Host: 1}, file.Framework.StepTime) // nothing runs beside it
		}
	}
	p.addTensors()
	p.addEdges()
	p.addLoads()
	return p, nil
}

func (p *Problem) addNode(options, start int) *node {
	p.work.Hold(budget.Propagation, 150+40*options)
	n := &node{index: len(p.nodes), times: make([]Time, options), start: start}
	n.state, n.kept = make([]int64, options), make([]int64, options)
	p.nodes = append(p.nodes, n)
	return n
}

func (p *Problem) addOps() {
	p.opNodes = make([]*node, len(p.Graph.Ops))
	members := make([][]int32, len(p.Graph.Ops))
	for i, class := range p.classOf {
		members[class] = append(members[class], int32(i))
	}
	for class, ops := range members {
		if len(ops) == 0 {
			continue
		}
		own := p.siteOf[class]
		isStart := func(o option) bool { return slices.Equal(o.Operands, p.startWays[class].Operands) }
		n := p.addNode(len(own.options), slices.IndexFunc(own.options, isStart))
		for _, i := range ops {
			p.opNodes[i] = n
		}
		p.priceOps(n, ops)
	}
}

// A tensorKey is equal for the variables of a class: the first operand that each is, of a class of ops.
type tensorKey struct {
	op      int32
	operand int
	// stated is the layout of one that is, and role the variable's.
	stated *strategy.Layout
	role   program.Role
	// isShared says that several operands read it.
	isShared bool
	// alone is the variable, if nothing uses it.
	alone int32
}

func (p *Problem) addTensors() {
	g := p.Graph
	p.tensors = make([]*tensor, len(g.Vars))
	byKey := map[tensorKey]*tensor{}
	var all []*tensor
	join := func(v int32, key tensorKey) *tensor {
		holder := p.holderOf(v)
		if p.tensors[holder] == nil {
			key.role, key.isShared = g.Vars[holder].Role, p.readers[holder] > 1
			if p.start.stated.Tensors[holder] != nil {
				key.stated = p.start.vars[holder]
			}
			if byKey[key] == nil {
				byKey[key] = &tensor{}
				all = append(all, byKey[key])
			}
			p.tensors[holder] = byKey[key]
			byKey[key].vars = append(byKey[key].vars, holder)
		}
		if p.tensors[v] == nil {
			p.tensors[v] = p.tensors[holder]
			p.tensors[v].vars = append(p.tensors[v].vars, v)
		}
		return p.tensors[v]
	}
	for i := range int32(len(g.Ops)) {
		op := &g.Ops[i]
		for k, own := range p.siteOf[i].ports {
			if own == nil {
				continue
			}
			t := join(op.Operand(k), tensorKey{op: p.classOf[i], operand: k})
			if !slices.Contains(t.offers, own) {
				t.offers = append(t.offers, own)
			}
			if k < len(op.In) {
				t.reader = end{p.opNodes[i], own}
			}
		}
	}
	for v := range int32(len(g.Vars)) {
		join(v, tensorKey{op: -1, alone: v})
	}
	for _, t := range all {
		if slices.ContainsFunc(t.vars, p.hasOwnLayout) {
			p.addLayouts(t)
		}
	}
}

// hasOwnLayout reports whether a variable is more than the way from one op to another.
func (p *Problem) hasOwnLayout(v int32) bool {
	source, class := p.Graph.Vars[v], p.Flow.Class[v]
	if source.Writer < 0 || source.Result || p.readers[v] > 1 || p.holderOf(v) != v {
		return true
	}
	op := &p.Graph.Ops[source.Writer]
	isGiven := p.matters(source.Writer, len(op.In)+slices.Index(op.Out, v))
	return !isGiven || p.start.stated.Tensors[v] != nil || p.Flow.Rewritten[class] || p.Flow.Replicated[class]
}

// addLayouts makes a tensor a node.
func (p *Problem) addLayouts(t *tensor) {
	v := t.vars[0]
	hasGradient := p.trained[v] || slices.ContainsFunc(t.vars, func(v int32) bool { return p.active[v] })
	for _, l := range p.candidates(t) {
		first := len(t.layouts)
		t.layouts, t.pending = append(t.layouts, l), append(t.pending, 0)
		for _, axis := range p.ofAxis {
			left := axis &^ p.formOf(l).used()
			for k, end := first, len(t.layouts); k < end && left != 0 && hasGradient; k++ {
				t.layouts, t.pending = append(t.layouts, l), append(t.pending, t.pending[k]|left)
			}
		}
	}
	t.node, t.ports = p.addNode(len(t.layouts), 0), map[[2]int32]*ports{}
	p.priceUpdates(t)
}

// candidates lists the layouts that a tensor may have, starting with propagation's.
func (p *Problem) candidates(t *tensor) []*strategy.Layout {
	v := t.vars[0]
	layouts := []*strategy.Layout{p.start.vars[v]}
	target := strategy.Target{}
	for _, member := range t.vars {
		if stated := p.start.stated.Tensors[member]; stated != nil && !p.isGradient[member] {
			target = p.layouts.Target(p.mesh, p.Typed.TypeOf[v], stated.Sharding)
		}
	}
	// With nothing free, an activation still takes the best of its ops' layouts, since those share their copies of it.
	isSettled := p.free == 0 && (p.Graph.Vars[v].Writer < 0 || target.Layout != nil || p.outlastsPhase(v))
	if isSettled || p.Flow.Replicated[p.Flow.Class[v]] || len(t.offers) == 0 {
		return layouts
	}
	mustReduce := slices.ContainsFunc(t.vars, p.mustReduce)
	add := func(l *strategy.Layout) {
		if target.Layout != nil {
			l = p.layouts.Fill(target, l)
		} else if mustReduce {
			l = p.formOf(l).layout
		}
		// Ranks must share a stated global batch evenly.
		isRefused := p.Graph.Vars[v].Role == program.Input && p.file.GlobalBatch > 0 && p.formOf(l).uneven != 0
		if !isRefused && !slices.Contains(layouts, l) {
			layouts = append(layouts, l)
		}
	}
	isStored := p.fsdp != 0 && p.Graph.Vars[v].Role == program.Parameter && target.Layout == nil
	for _, offer := range t.offers {
		p.work.Spend(budget.Propagation, len(offer.layouts)*(20+len(layouts)))
		for _, l := range offer.layouts {
			if l.Type == p.Typed.TypeOf[v] && (!isStored || p.formOf(l).cut&p.fsdp == 0) {
				add(l)
			}
		}
	}
	for _, used := range layouts {
		if !isStored || p.formOf(used).cut&p.fsdp != 0 {
			continue
		}
		if stored := p.cutFurther(used, p.fsdp); stored != used {
			add(stored)
		}
	}
	return layouts
}

// outlastsPhase reports whether a graph's own backward pass reads what its forward pass has made.
func (m *Model) outlastsPhase(v int32) bool {
	readers := m.Graph.Readers(v)
	return len(readers) > 0 && m.Graph.Ops[readers[len(readers)-1]].Phase != m.Graph.Ops[m.Graph.Vars[v].Writer].Phase
}

// mustReduce mirrors propagation, in which a partial value passes only to a sole reader.
func (m *Model) mustReduce(v int32) bool {
	source := m.Graph.Vars[v]
	isShared := m.Flow.Readers[v] > 1 && m.regionOf[source.Writer] == nil
	return isShared || source.Writer < 0 || source.Result || m.Flow.Rewritten[m.Flow.Class[v]]
}

// cutFurther returns a layout with each shard cut along some more atoms, in the first dim that they divide.
// Where none does, each axis takes its own, if it can.
func (m *Model) cutFurther(l *strategy.Layout, along atoms) *strategy.Layout {
	nested := func(l *strategy.Layout, spans ...digit.Span) *strategy.Layout {
		for dim := range l.Dims {
			finer := l
			for k := 0; k < len(spans) && finer != nil; k++ {
				finer = m.layouts.Nested(finer, dim, spans[k])
			}
			if finer != nil {
				return finer
			}
		}
		return nil
	}
	spans := m.digitsOf(along)
	if finer := nested(l, spans...); finer != nil {
		return finer
	}
	for _, span := range spans {
		l = cmp.Or(nested(l, span), l)
	}
	return l
}

// endAt returns a variable's end at its tensor's node. A finished gradient is written with its sum pending.
func (p *Problem) endAt(v int32, written bool) end {
	t := p.tensors[v]
	key := [2]int32{p.Typed.TypeOf[v], int32(flags(written && p.isGradient[v]))}
	if t.ports[key] != nil {
		return end{t.node, t.ports[key]}
	}
	own := &ports{}
	for k, l := range t.layouts {
		if l.Type != key[0] {
			l = p.layouts.CutLike(l, key[0])
		}
		value := p.formOf(l)
		if key[1] != 0 {
			value = p.withPartial(value, value.partial|t.pending[k])
		}
		own.layouts, own.values = append(own.layouts, l), append(own.values, value)
		own.gradients = append(own.gradients, p.withPartial(value, t.pending[k]))
	}
	t.ports[key] = own
	return end{t.node, own}
}

func (p *Problem) addEdges() {
	g := p.Graph
	byKey := map[edgeKey]*edge{}
	// last holds, by variable, the last edge that it took. Readers that are alike share one copy.
	last := make([]*edge, len(g.Vars))
	add := func(i, v int32, key edgeKey) {
		e := byKey[key]
		if e == nil {
			e = &edge{edgeKey: key}
			byKey[key] = e
			p.edges = append(p.edges, e)
		}
		if v >= 0 && last[v] == e && !key.carries.gathered {
			return
		}
		if v >= 0 {
			last[v] = e
		}
		e.count++
		if p.section[i] != 0 {
			e.again++
		}
	}
	for i := range int32(len(g.Ops)) {
		op := &g.Ops[i]
		for k, own := range p.siteOf[i].ports {
			v, at := op.Operand(k), end{p.opNodes[i], own}
			switch {
			case own == nil:
			case k < len(op.In):
				add(i, v, edgeKey{p.sourceOf(v), at, p.carriageTo(i, k)})
			case p.tensors[v].node != nil:
				add(i, -1, edgeKey{at, p.endAt(v, true), p.carriageOf(i, v)})
			}
		}
	}
	for _, region := range p.Regions {
		for k := 1; k < len(region.Members); k++ {
			a, b := region.Members[k-1].Op, region.Members[k].Op
			agree := carriage{agrees: [2]*site{p.siteOf[a], p.siteOf[b]}}
			add(b, -1, edgeKey{end{node: p.opNodes[a]}, end{node: p.opNodes[b]}, agree})
		}
	}
}

// sourceOf returns where a variable's readers take it from.
func (p *Problem) sourceOf(v int32) end {
	if p.tensors[v].node != nil {
		return p.endAt(v, false)
	}
	return p.writerOf(v)
}

func (p *Problem) writerOf(v int32) end {
	i := p.Graph.Vars[v].Writer
	op := &p.Graph.Ops[i]
	return end{p.opNodes[i], p.siteOf[i].ports[len(op.In)+slices.Index(op.Out, v)]}
}

// carriageOf describes a move of variable v beside op i.
func (p *Problem) carriageOf(i, v int32) carriage {
	op := &p.Graph.Ops[i]
	c := carriage{backward: op.Phase == program.Backward}
	if _, isStored := p.storageRoots[v]; isStored && p.isView[i] && !p.siteOf[i].fixed && op.Out[0] >= 0 {
		_, c.asItIs = p.storageRoots[op.Out[0]]
	}
	switch {
	case p.isGradient[v]:
		c.lane = gradientsLane
	case p.Flow.Weight[v]:
		c.exposed, c.stays, c.isStated = i <= p.early, !p.siteOf[i].fixed, p.isStatedWeight(v)
		if p.Graph.Vars[v].Role == program.Parameter {
			c.lane = weightsLane
		}
	default:
		c.regathers = p.regathered[p.base[v]] && p.section[i] == 0
		c.parts = p.partingBeside(i, v)
	}
	return c
}

// carriageTo is carriageOf for op i's input k.
func (p *Problem) carriageTo(i int32, k int) carriage {
	op, r := &p.Graph.Ops[i], p.Typed.Rules[i]
	v := op.In[k]
	c := p.carriageOf(i, v)
	c.unread = r.In[k].Use == rule.Shaped
	if p.fsdp != 0 && p.Flow.Gathers(op, r, v) {
		c.lane, c.gathered = weightsLane, true
		c.regathers = p.kept[op.InputIndex(k)] && p.section[i] == 0
	}
	return c
}

// isStatedWeight reports whether the plan file states a weight, or one that it is a view or a cast of.
func (m *Model) isStatedWeight(v int32) bool {
	for m.Stated.Tensors[v] == nil && m.Graph.Vars[v].Writer >= 0 && m.Typed.Rules[m.Graph.Vars[v].Writer].ViewOrCast() {
		v = m.Graph.Ops[m.Graph.Vars[v].Writer].In[0]
	}
	return m.Stated.Tensors[v] != nil
}
