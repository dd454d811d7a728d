package inmesh

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/memo"
	"github.com/distattr/distattrd/internal/naming"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/strategy"
	"github.com/distattr/distattrd/program"
)

// This file groups a graph's ops: into sites, which have the same options, and into classes, which take the same one.

// A Space holds the layouts that a search chooses from.
type Space struct {
	*Model
	start *propagated
	// free has a bit for each axis that may be used otherwise than at the start.
	free uint32
	// hasRarer says that ways are listed which seldom win.
	hasRarer bool
	// sites is in the order of their first ops. siteOf and classOf hold each op's site, and the first op of its class.
	sites   []*site
	siteOf  []*site
	classOf []int32
	// startWays holds each op's.
	startWays []*strategy.Way
}

// A site is the ops that have the same rule, operands' types and cuts along the axes that are not free.
type site struct {
	strategy.Site
	// op is the first, and ops lists one for each way that they start with.
	op     int32
	starts []int32
	// fixed says that they keep those ways.
	fixed bool
	// alongAxis holds the ways to use each free axis alone.
	alongAxis [][]*strategy.Way
	options   []option
	// ports holds, for each operand that matters, how each option takes or gives it.
	ports []*ports
}

// An option is a way to run an op, and its derived backward pass.
type option struct {
	*strategy.Way
	// spread holds the atoms along which ranks get different gradients from it, as in package grad.
	spread atoms
	// routing is nil outside routed experts.
	routing *routing
}

// ports holds the forms of a value, and of its gradient if it has one, for each option of a node.
type ports struct {
	layouts           []*strategy.Layout
	values, gradients []*form
}

// Space lists the ways that each op has if some axes, a bit each, are free to be used anyhow. The others keep the cuts
// that propagation makes of the statements. With none free, there is only propagation's own plan.
func (m *Model) Space(file *planfile.File, statements []naming.Statement, free uint32) (*Space, error) {
	start, err := m.propagate(statements, file)
	if err != nil {
		return nil, err
	}
	if free != 0 {
		start.stated = m.Stated
	}
	s := m.spaceAround(start, free, false)
	if !m.IsOnlyMesh || s.pairs() > mostPairs {
		return s, nil
	}
	if richer := m.spaceAround(start, free, true); richer.pairs() <= mostPairs {
		return richer, nil
	}
	return s, nil
}

// mostPairs is the size up to which a space gets rarer ways. In a larger one they only keep the solver from the best.
const mostPairs = 1_000_000

// IsLarge reports whether the space's tables would take hundreds of megabytes, and seconds to fill.
func (s *Space) IsLarge() bool { return s.pairs() > 2*mostPairs }

// pairs adds up the squares of the sites' options, as the tables between them do.
func (s *Space) pairs() (sum int) {
	for _, own := range s.sites {
		sum += len(own.options) * len(own.options)
	}
	return sum
}

func (m *Model) spaceAround(start *propagated, free uint32, hasRarer bool) *Space {
	s := &Space{Model: m, start: start, hasRarer: hasRarer}
	for axis, own := range m.ofAxis {
		if own != 0 {
			s.free |= free & (1 << axis)
		}
	}
	s.classOf = fold(m.work, s.findSites())
	s.listOptions()
	for _, own := range s.sites {
		s.addPorts(own)
	}
	return s
}

// isFixed reports whether op i has nothing to choose: it is stated, or it works on shapes or on what must stay whole.
func (s *Space) isFixed(i int32) bool {
	op := &s.Graph.Ops[i]
	if s.free == 0 || s.Stated.Ops[i].HasEntries() || s.Typed.Rules[i].Missing {
		return true
	}
	isComputed := func(v int32) bool { return v >= 0 && !s.Typed.Static[v] }
	return len(op.Out) > 0 && !slices.ContainsFunc(op.Out, isComputed) && s.regionOf[i] == nil
}

// A beginning is what ops have in common that start alike.
type beginning struct {
	way  *strategy.Way
	site *site
}

// findSites fills in the sites, and returns a number for each op that is equal only for those that may share a class.
func (s *Space) findSites() (kinds []int32) {
	g := s.Graph
	s.work.Spend(budget.Propagation, 100*g.Operands)
	s.work.Hold(budget.Propagation, 30*len(g.Ops))
	kinds, s.siteOf = make([]int32, len(g.Ops)), make([]*site, len(g.Ops))
	s.startWays = make([]*strategy.Way, len(g.Ops))
	beginnings, sites, numbers := map[string]beginning{}, map[string]*site{}, map[string]int32{}
	var key []byte
	for i := range int32(len(g.Ops)) {
		op := &g.Ops[i]
		key = s.appendTraits(key[:0], i)
		traits := len(key)
		key = appendLayouts(key, s.start.operandsOf(op))
		b, known := beginnings[string(key)]
		if !known {
			b = s.begin(i, key[:traits:traits], sites)
			beginnings[string(key)] = b
		}
		s.siteOf[i], s.startWays[i] = b.site, b.way
		for k := range op.Operands() {
			if v := op.Operand(k); v >= 0 && s.start.stated.Tensors[v] != nil {
				key = memo.AppendInts(key, int64(k), int64(s.start.vars[v].ID))
			}
		}
		if _, known := numbers[string(key)]; !known {
			numbers[string(key)] = int32(len(numbers))
		}
		kinds[i] = numbers[string(key)]
	}
	return kinds
}

// appendTraits appends all that op i's options depend on, but for how it starts.
func (s *Space) appendTraits(key []byte, i int32) []byte {
	op := &s.Graph.Ops[i]
	key = memo.AppendInts(key, int64(s.Typed.Rules[i].ID), int64(op.Operands()), int64(s.units[i]))
	key = append(key, flags(s.isFixed(i), s.movesWeights(i), s.away[i], s.readsInput(i)))
	if region := s.regionOf[i]; region != nil {
		lead := &s.Graph.Ops[region.Lead().Op]
		key = memo.AppendInts(key, int64(region.Lead().Rule.ID), int64(s.start.vars[region.IDs].ID))
		key = appendLayouts(key, s.start.operandsOf(lead))
	}
	for k := range op.Operands() {
		if v := op.Operand(k); v >= 0 {
			key = append(memo.AppendInts(key, int64(s.Typed.TypeOf[v])), flags(s.hasGradient(i, k), s.Flow.Weight[v]))
		}
	}
	return key
}

// movesWeights reports whether op i only hands on a weight or its gradient, which it does as those are stored.
func (s *Space) movesWeights(i int32) bool {
	op := &s.Graph.Ops[i]
	return s.Typed.Rules[i].ViewOrCast() && op.In[0] >= 0 && (s.Flow.Weight[op.In[0]] || s.isGradient[op.In[0]])
}

// readsInput reports whether op i reads one of the program's inputs.
func (s *Space) readsInput(i int32) bool {
	isInput := func(v int32) bool { return v >= 0 && s.Graph.Vars[v].Role == program.Input }
	return slices.ContainsFunc(s.Graph.Ops[i].In, isInput)
}

func flags(all ...bool) (bits byte) {
	for i, set := range all {
		if set {
			bits |= 1 << i
		}
	}
	return bits
}

func appendLayouts(key []byte, layouts []*strategy.Layout) []byte {
	for _, l := range layouts {
		key = memo.AppendInts(key, int64(strategy.IDOf(l)))
	}
	return key
}

// begin returns how op i starts, and adds it to a site.
func (s *Space) begin(i int32, traits []byte, sites map[string]*site) beginning {
	op := &s.Graph.Ops[i]
	at := strategy.Site{Rule: s.Typed.Rules[i], Mesh: s.mesh, Types: slices.Repeat([]int32{-1}, op.Operands())}
	for k := range at.Types {
		if v := op.Operand(k); v >= 0 {
			at.Types[k] = s.Typed.TypeOf[v]
		}
	}
	for f := range min(len(at.Rule.Factors), 64) {
		if s.units[i]&(1<<f) != 0 {
			at.Units = append(at.Units, f)
		}
	}
	way, fixed := s.layouts.WayOf(at, s.start.operandsOf(op)), s.isFixed(i)
	shared := way
	if !fixed {
		shared = way.Without(s.free)
	}
	if shared == nil {
		shared, fixed = way, true
	}
	key := string(appendLayouts(append(traits, flags(fixed)), shared.Operands))
	if sites[key] == nil {
		sites[key] = &site{Site: at, op: i, fixed: fixed}
		s.sites = append(s.sites, sites[key])
	}
	sites[key].starts = append(sites[key].starts, i)
	return beginning{way, sites[key]}
}

// usedBy returns the atoms along which ranks run an op on different data.
func (s *Space) usedBy(r *rule.Rule, way *strategy.Way) (used atoms) {
	for k, l := range way.Operands {
		if l != nil && r.Operand(k).Use == rule.Data {
			used |= s.formOf(l).used()
		}
	}
	return used
}

// addOptions adds a way to a site. Along an axis that it leaves, a pending sum of gradients may pass through, or not.
func (s *Space) addOptions(own *site, way *strategy.Way, through *routing) {
	first := len(own.options)
	own.options = append(own.options, option{way, s.usedBy(own.Rule, way), through})
	if len(s.differentiated(own.op)) == 0 {
		return
	}
	for _, axis := range s.ofAxis {
		for _, o := range own.options[first:] {
			if axis&^o.spread != 0 {
				own.options = append(own.options, option{way, o.spread | axis, through})
			}
		}
	}
}

func (s *Space) addPorts(own *site) {
	s.work.Hold(budget.Propagation, 60*len(own.options)*len(own.Types))
	own.ports = make([]*ports, len(own.Types))
	for k := range own.ports {
		if !s.matters(own.op, k) {
			continue
		}
		p, hasGradient := &ports{}, s.hasGradient(own.op, k)
		for _, o := range own.options {
			value := s.formOf(o.Operands[k])
			p.layouts, p.values = append(p.layouts, o.Operands[k]), append(p.values, value)
			if !hasGradient {
				continue
			}
			pending := o.spread &^ value.partial
			if k >= len(own.Rule.In) {
				pending &^= s.summedInside(own.Rule, o.Way)
			}
			p.gradients = append(p.gradients, s.withPartial(value, pending))
		}
		own.ports[k] = p
	}
}

// summedInside returns the atoms over which an op takes statistics whose gradient each rank works out alone.
func (s *Space) summedInside(r *rule.Rule, way *strategy.Way) (over atoms) {
	for f, factor := range r.Factors {
		isSummed := func(s rule.Statistic) bool { return s.Differentiated }
		if factor.Stats != nil && !slices.ContainsFunc(factor.Stats.Reductions, isSummed) {
			over |= s.atomsOf(s.grid.Spans(way.Cut(f))...)
		}
	}
	return over
}
