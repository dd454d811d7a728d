package inmesh

import (
	"iter"
	"math"
	"math/bits"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/strategy"
)

// This file lists each site's options. Along one axis those are its rule's own cuts, and the ones that reach it
// from its neighbours: a flattened sequence, the halves of a fused weight, a partial sum. Then the axes are combined.

// mostForSpan bounds the ways that a site gets from an axis, or from a part of one.
// Those of several axes multiply, so each then gets fewer.
func (s *Space) mostForSpan() int {
	if s.hasRarer && bits.OnesCount32(s.free) == 1 {
		return 40
	}
	return 12
}

// A terminal is one operand of a site.
type terminal struct {
	site    *site
	operand int
}

func (s *Space) listOptions() {
	if s.free != 0 {
		neighbours := s.findNeighbours()
		for axis := range s.ofAxis {
			s.spreadAlong(axis, neighbours)
		}
	}
	routings := map[*site][]*routing{} // by the lead's
	for _, own := range s.sites {
		region := s.regionOf[own.op]
		if region == nil {
			s.addWays(own, nil)
			continue
		}
		lead := s.siteOf[region.Lead().Op]
		if routings[lead] == nil {
			routings[lead] = s.listRoutings(region)
		}
		s.addWays(own, routings[lead])
	}
}

// findNeighbours returns, for each operand of a site, those that some tensor shares with it.
func (s *Space) findNeighbours() map[terminal][]terminal {
	neighbours, seen := map[terminal][]terminal{}, map[[2]terminal]bool{}
	link := func(a, b terminal) {
		if !seen[[2]terminal{a, b}] {
			seen[[2]terminal{a, b}], seen[[2]terminal{b, a}] = true, true
			neighbours[a], neighbours[b] = append(neighbours[a], b), append(neighbours[b], a)
		}
	}
	s.work.Spend(budget.Propagation, 100*s.Graph.Operands)
	first := make([]terminal, len(s.Graph.Vars))
	for i := range int32(len(s.Graph.Ops)) {
		op := &s.Graph.Ops[i]
		for k := range op.Operands() {
			if !s.matters(i, k) {
				continue
			}
			own := terminal{s.siteOf[i], k}
			if v := s.holderOf(op.Operand(k)); first[v].site == nil {
				first[v] = own
			} else {
				link(first[v], own)
			}
		}
	}
	return neighbours
}

// holderOf returns the variable whose layout v shares: its class, or for a finished gradient its parameter's.
func (m *Model) holderOf(v int32) int32 {
	if m.isGradient[v] {
		if parameter, finished := m.Flow.Gradients[v]; finished {
			v = parameter
		}
	}
	return m.Flow.Class[v]
}

// An offer is a layout for an operand.
type offer struct {
	to     terminal
	layout *strategy.Layout
}

// A spreader finds every site's ways to use one axis.
type spreader struct {
	*Space
	axis       int
	neighbours map[terminal][]terminal
	queue      []offer
	seen       map[offer]bool
	// most is how many ways a site may have by now.
	most int
	// ranges holds the layouts in which slices take their inputs, with only their own range cut.
	ranges []offer
}

func (s *Space) spreadAlong(axis int, neighbours map[terminal][]terminal) {
	p := &spreader{Space: s, axis: axis, neighbours: neighbours, seen: map[offer]bool{}}
	for _, own := range s.sites {
		own.alongAxis = append(own.alongAxis, nil)
	}
	if s.free&(1<<axis) == 0 {
		return
	}
	free := slices.DeleteFunc(slices.Clone(s.sites), func(own *site) bool { return own.fixed })
	for _, own := range free {
		for _, i := range own.starts {
			if way := s.startWays[i].Without(^(1 << axis)); way != nil {
				p.add(own, way.Pinned(&strategy.Pins{}))
			}
		}
	}
	for _, span := range s.spansToDeal(axis) {
		p.most, p.ranges = p.most+s.mostForSpan(), nil
		for _, own := range free {
			// A batch that is too small for the span takes part of it, and the other ops follow.
			for _, way := range s.layouts.Dealt(own.Site, span, s.readsInput(own.op)) {
				p.add(own, way)
			}
		}
		p.follow()
		p.joinRanges()
		p.follow()
	}
	if s.hasRarer {
		for _, own := range free {
			p.useRest(own)
		}
		p.follow()
	}
}

// useRest adds, to each of a site's ways that take only a major part of the axis, each cut by the minor part.
func (p *spreader) useRest(own *site) {
	for _, way := range own.alongAxis[p.axis] {
		rest := p.digitsOf(p.ofAxis[p.axis] &^ p.usedBy(own.Rule, way))
		if len(rest) != 1 || rest[0].Lo != 1 {
			continue
		}
		for _, added := range p.layouts.Dealt(own.Site, rest[0], false) {
			p.add(own, way.With(added))
		}
	}
}

// spansToDeal returns a whole axis and, if that reaches beyond a node, its part within one.
func (m *Model) spansToDeal(axis int) []digit.Span {
	whole := m.grid.Span(distattr.Part{Axis: axis})
	stride := 1
	for _, minor := range m.File.Mesh.Axes()[axis+1:] {
		stride *= minor.Size
	}
	near := digit.GCD(whole.Hi, int64(max(m.File.Cluster.GPUsPerNode/stride, 1)))
	if near == 1 || near == whole.Hi {
		return []digit.Span{whole}
	}
	return []digit.Span{whole, {Axis: axis, Lo: 1, Hi: near}}
}

func (p *spreader) follow() {
	for ; len(p.queue) > 0; p.queue = p.queue[1:] {
		o := p.queue[0]
		for _, way := range p.layouts.Following(o.to.site.Site, o.to.operand, o.layout) {
			p.add(o.to.site, way)
		}
	}
}

// add gives a site a way, which may be nil, and offers its layouts to the neighbours.
func (p *spreader) add(own *site, way *strategy.Way) {
	known := own.alongAxis[p.axis]
	isSame := func(other *strategy.Way) bool { return slices.Equal(other.Operands, way.Operands) }
	if way == nil || len(known) >= max(p.most, p.mostForSpan()) || slices.ContainsFunc(known, isSame) {
		return
	}
	if p.usedBy(own.Rule, way) == 0 || !p.isAligned(way) {
		return
	}
	own.alongAxis[p.axis] = append(known, way)
	for k, l := range way.Operands {
		at := terminal{own, k}
		if l != nil && k == 0 && own.Rule.View == rule.Strided && p.layouts.HasCopies(l) {
			p.ranges = append(p.ranges, offer{at, l})
			continue
		}
		for _, next := range p.neighbours[at] {
			p.offer(next, p.offered(l, k >= len(own.Rule.In), next))
		}
	}
}

func (p *spreader) offer(to terminal, l *strategy.Layout) {
	if o := (offer{to, l}); l != nil && !p.seen[o] {
		p.seen[o] = true
		p.queue = append(p.queue, o)
	}
}

// joinRanges offers a tensor that several slices divide, as they do a fused product's, the cuts of all at once.
func (p *spreader) joinRanges() {
	var writers []terminal
	joined, slicers := map[terminal]*strategy.Layout{}, map[terminal][]terminal{}
	for _, o := range p.ranges {
		for _, writer := range p.neighbours[o.to] {
			switch {
			case joined[writer] == nil:
				writers, joined[writer] = append(writers, writer), o.layout
			case slices.Contains(slicers[writer], o.to) || joined[writer].Type != o.layout.Type:
				continue
			default:
				joined[writer] = p.layouts.Fill(strategy.Target{Layout: joined[writer], Open: math.MaxUint64}, o.layout)
			}
			slicers[writer] = append(slicers[writer], o.to)
		}
	}
	for _, writer := range writers {
		if len(slicers[writer]) > 1 {
			p.offer(writer, p.offered(joined[writer], false, writer))
		}
	}
}

// offered returns a layout as a neighbour's operand would have it, or nil if it is nothing to that.
// Partial sums go only from a writer to a reader.
func (s *Space) offered(l *strategy.Layout, fromWriter bool, to terminal) *strategy.Layout {
	switch typeID := to.site.Types[to.operand]; {
	case to.site.fixed || s.formOf(l).used() == 0:
		return nil
	case len(l.Partial) > 0 && (!fromWriter || to.operand >= len(to.site.Rule.In) || typeID != l.Type):
		return nil
	case typeID == l.Type:
		return l
	case slices.Equal(s.Typed.Types[typeID].Shape, s.Typed.Types[l.Type].Shape):
		return s.layouts.CutLike(l, typeID)
	}
	return nil
}

func (s *Space) isAligned(way *strategy.Way) bool {
	return !slices.ContainsFunc(way.Operands, func(l *strategy.Layout) bool { return l != nil && !s.formOf(l).aligned })
}

// addWays gives a site its options: those that it starts with, and then all others.
// routings is nil outside routed experts. Its first is the one at the start.
func (s *Space) addWays(own *site, routings []*routing) {
	type listed struct {
		operands string
		routing  *routing
	}
	seen := map[listed]bool{}
	add := func(way *strategy.Way, through *routing) {
		if key := (listed{string(appendLayouts(nil, way.Operands)), through}); !seen[key] {
			seen[key] = true
			s.addOptions(own, way, through)
		}
	}
	if routings == nil {
		routings = []*routing{nil}
	}
	for _, i := range own.starts {
		add(s.startWays[i], routings[0])
	}
	if own.fixed {
		return
	}
	for _, through := range routings {
		base := s.startWays[own.op].Without(s.free)
		if through != nil {
			base = through.pin(base)
		}
		for _, way := range s.combined(own, base, slices.All) {
			add(way, through)
		}
		// FSDP stores a weight in parts of what a rank uses, so its axis may come after a later one.
		if s.movesWeights(own.op) {
			for _, way := range s.combined(own, base, slices.Backward) {
				add(way, through)
			}
		}
	}
}

// combined returns a way, which may be nil, with each choice of a way along every axis added in some order.
func (s *Space) combined(own *site, base *strategy.Way, order axisOrder) []*strategy.Way {
	if base == nil {
		return nil
	}
	ways := []*strategy.Way{base}
	for _, along := range order(own.alongAxis) {
		for _, before := range ways {
			for _, added := range along {
				if both := before.With(added); both != nil && s.isAligned(both) {
					ways = append(ways, both)
				}
			}
		}
	}
	return ways
}

type axisOrder func([][]*strategy.Way) iter.Seq2[int, []*strategy.Way]
