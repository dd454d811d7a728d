package explain

import (
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/sharded"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A hop is how a search got to a tensor: from another, through an op. The op is -1 from a gradient to its parameter.
type hop struct{ from, op int32 }

// A search goes breadth first through the tensors that use an axis, to find an annotation.
type search struct {
	*Explainer
	axis int
	// directed makes it go only against the direction in which the axis was propagated.
	directed bool
	hops     map[int32]hop
	queue    []int32
	// An op's operands are gone through once, however many of them lead to it.
	inputsDone, outputsDone map[int32]bool
}

// trace returns the chain by which an axis came to tensor start, or nil.
func (x *Explainer) trace(axis int, start, firstOp int32, directed bool) *distattrv1.Chain {
	p := x.Plan
	s := &search{
		Explainer:   x,
		axis:        axis,
		directed:    directed,
		hops:        map[int32]hop{start: {-1, -1}},
		queue:       []int32{start},
		inputsDone:  map[int32]bool{},
		outputsDone: map[int32]bool{},
	}
	for ; len(s.queue) > 0; s.queue = s.queue[1:] {
		v := s.queue[0]
		// The start's own annotation is not the cause of an axis that its readers added to an auto dim.
		if s.uses(v) && p.Origins[v] != sharded.ByNobody && (v != start || !s.pulled(v) || !directed) {
			return s.chain(v, p.OriginText(v))
		}
		if parameter, ok := s.parameterOf(v); ok {
			s.reach(v, -1, parameter)
		}
		if p.Extra(v) != nil {
			continue
		}
		next := s.nextOps(v, firstOp)
		x.Work.Spend(budget.Program, 200+150*len(next))
		for _, i := range next {
			if x.HasStatedAttr(i) {
				return s.chain(v, "the attribute stated for "+p.Flat.Title(i))
			}
			s.goThrough(v, i)
		}
	}
	return nil
}

// uses reports whether v is a tensor whose sharding has the axis.
func (s *search) uses(v int32) bool {
	if v < 0 {
		return false
	}
	sharding := s.Plan.PlaceOf(v).Sharding
	s.Work.Spend(budget.Program, 100+30*metered.Terms(sharding.Dims...))
	return digit.AxesOf(sharding)&(1<<s.axis) != 0
}

// pulled reports whether v got the axis from its readers.
func (s *search) pulled(v int32) bool {
	return int(v) < len(s.Plan.Pulled) && s.Plan.Pulled[v]&(1<<s.axis) != 0
}

// parameterOf returns the parameter that v is the gradient or optimiser state of.
func (s *search) parameterOf(v int32) (int32, bool) {
	p := s.Plan
	if extra := p.Extra(v); extra.OfOptimizer() {
		name, _ := extra.Parameter()
		return p.Find(name)
	}
	parameter, ok := p.Flat.Names[p.Var(v).GradientOf]
	return parameter, ok
}

// nextOps returns the ops from which the axis may have come to v.
func (s *search) nextOps(v, firstOp int32) []int32 {
	g := s.Plan.Flat
	switch writer := g.Vars[v].Writer; {
	case !s.uses(v) && firstOp >= 0:
		return []int32{firstOp}
	case !s.directed && writer >= 0:
		return append(slices.Clip(g.Readers(v)), writer)
	case s.pulled(v) || writer < 0:
		return g.Readers(v)
	default:
		return []int32{writer}
	}
}

func (s *search) goThrough(from, i int32) {
	g := s.Plan.Flat
	if !s.inputsDone[i] {
		s.inputsDone[i] = true
		s.reach(from, i, g.Ops[i].In...)
	}
	if !s.outputsDone[i] && (!s.directed || i != g.Vars[from].Writer) {
		s.outputsDone[i] = true
		s.reach(from, i, g.Ops[i].Out...)
	}
}

func (s *search) reach(from, op int32, vars ...int32) {
	s.Work.Spend(budget.Program, 30*len(vars))
	for _, v := range vars {
		if _, seen := s.hops[v]; !seen && s.uses(v) {
			s.hops[v] = hop{from, op}
			s.queue = append(s.queue, v)
		}
	}
}

// chain lists the tensors from the search's start to v.
func (s *search) chain(v int32, origin string) *distattrv1.Chain {
	p := s.Plan
	chain := &distattrv1.Chain{Origin: origin}
	for op := ""; v >= 0; v = s.hops[v].from {
		s.Work.Spend(budget.Answer, 500+len(op))
		s.Work.Hold(budget.Answer, 100+len(op))
		chain.Links = append(chain.Links, &distattrv1.Link{Tensor: p.Name(v), Sharding: p.ShardingText(v), Op: op})
		op = "being trained"
		if through := s.hops[v].op; through >= 0 {
			op = p.Flat.Title(through)
		}
	}
	slices.Reverse(chain.Links)
	return chain
}
