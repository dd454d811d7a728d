package plan

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// Explain says why a tensor is sharded as it is: for each axis that it uses, the
// shortest chain of ops by which that came from an annotation.
func (p *Plan) Explain(tensor string) (*Explanation, error) {
	return p.ExplainContext(context.Background(), tensor)
}

// ExplainContext is Explain, but gives up when ctx ends.
func (p *Plan) ExplainContext(ctx context.Context, tensor string) (_ *Explanation, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	v, err := p.lookup(nil, tensor)
	if err != nil {
		return nil, err
	}
	e := &Explanation{Subject: fmt.Sprintf("%s is %s", p.name(v), p.shardingText(v))}
	axes := axesOf(p.placeOf(v).sharding)
	switch {
	case p.frozen.VarOrigins[v] != byNobody:
		e.Reason = "it is stated by " + p.origin(v)
	case p.role(v) == roleGradient || p.role(v) == roleOptimizer:
		e.Reason = "it follows its parameter"
	case axes == 0:
		e.Reason = "no annotation reaches it, or not all its readers want the same cut"
	default:
		e.Reason = "it follows from the annotations below"
	}
	e.Chains = p.chains(work, axes, v, -1)
	return e, nil
}

// ExplainCollective says why entry index of Collectives is needed.
func (p *Plan) ExplainCollective(index int) (*Explanation, error) {
	return p.ExplainCollectiveContext(context.Background(), index)
}

// ExplainCollectiveContext is ExplainCollective, but gives up when ctx ends.
func (p *Plan) ExplainCollectiveContext(ctx context.Context, index int) (e *Explanation, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	work.Spend(budget.Program, 20*len(p.frozen.Reshards))
	count := 0
	p.eachCollective(func(r *distattrv1.FrozenReshard, route *distattrv1.FrozenRoute, k int) {
		if count++; count-1 == index {
			e = p.explainStep(work, r, route, route.Reshard.Steps[k])
		}
	})
	if e == nil {
		return nil, fmt.Errorf("collective %d %w: the plan has %d, counted from 0", index, ErrNotFound, count)
	}
	return e, nil
}

func (p *Plan) explainStep(work *budget.Meter, r *distattrv1.FrozenReshard, route *distattrv1.FrozenRoute, step *distattrv1.Step) *Explanation {
	name, op, from, to := p.name(r.Var), p.opTitle(r.Op), route.Reshard.From, route.Reshard.To
	e := &Explanation{Subject: step.Kind + " of " + name}
	if len(step.Axes) > 0 {
		e.Subject += " over " + strings.Join(step.Axes, ", ")
	}
	if a, b := p.places[route.From].mesh, p.places[route.To].mesh; a != b {
		from, to = fmt.Sprintf("%s on ranks %.60s", from, p.idsText(a)), fmt.Sprintf("%s on ranks %.60s", to, p.idsText(b))
	}
	switch {
	case r.Op < 0:
		e.Reason = fmt.Sprintf("the optimizer has it as %s and needs it as %s", from, to)
	case r.Output:
		e.Reason = fmt.Sprintf("%s gives it as %s, but it must be %s", op, from, to)
	default:
		e.Reason = fmt.Sprintf("it lies as %s, but %s needs it as %s", from, op, to)
	}
	var axes uint32
	for _, text := range step.Axes {
		axis, _, _ := strings.Cut(text, ":")
		for _, id := range []int32{route.From, route.To} {
			if a, err := p.meshes[p.places[id].mesh].Index(axis); err == nil {
				axes |= 1 << a
			}
		}
	}
	e.Chains = p.chains(work, axes, r.Var, r.Op)
	return e
}

// chains traces each axis from v, going first through op unless that is -1 or v has the axis itself.
func (p *Plan) chains(work *budget.Meter, axes uint32, v, op int32) []*distattrv1.Chain {
	m := p.meshes[p.placeOf(v).mesh]
	p.readersOnce.Do(p.findReaders)
	var chains []*distattrv1.Chain
	for axis := range m.NumAxes() {
		if axes&(1<<axis) == 0 {
			continue
		}
		chain := p.trace(work, axis, v, op, true)
		if chain == nil {
			chain = p.trace(work, axis, v, op, false)
		}
		if chain != nil {
			chain.Axis = m.Axis(axis).Name
			chains = append(chains, chain)
		}
	}
	return chains
}

func (p *Plan) findReaders() {
	p.readers = make([][]int32, len(p.graph.flat.Vars))
	for i, op := range p.graph.flat.Ops {
		for _, v := range op.In {
			if v >= 0 {
				p.readers[v] = append(p.readers[v], int32(i))
			}
		}
	}
}

// A hop is how a search got to a variable: from another, through an op (-1 from a gradient to its parameter).
type hop struct{ from, op int32 }

// trace searches breadth first for an annotation. If directed, it goes only
// against the way that propagation went.
func (p *Plan) trace(work *budget.Meter, axis int, start, first int32, directed bool) *distattrv1.Chain {
	g := p.graph.flat
	p.editsOnce.Do(p.readEdits)
	has := func(v int32) bool {
		if v < 0 {
			return false
		}
		s := p.placeOf(v).sharding
		work.Spend(budget.Program, 100+30*metered.Terms(s.Dims...))
		return axesOf(s)&(1<<axis) != 0
	}
	// An op's operands are gone through once, however many of them lead to it.
	inputsDone, outputsDone := map[int32]bool{}, map[int32]bool{}
	hops, queue := map[int32]hop{start: {-1, -1}}, []int32{start}
	for ; len(queue) > 0; queue = queue[1:] {
		v := queue[0]
		if has(v) && p.frozen.VarOrigins[v] != byNobody && (v != start || !p.pulled(v, axis) || !directed) {
			return p.chain(work, hops, v, p.origin(v))
		}
		reach := func(op int32, vars ...int32) {
			work.Spend(budget.Program, 30*len(vars))
			for _, next := range vars {
				if _, seen := hops[next]; !seen && has(next) {
					hops[next], queue = hop{v, op}, append(queue, next)
				}
			}
		}
		if parameter, ok := p.parameterOf(v); ok {
			reach(-1, parameter)
		}
		if p.extra(v) != nil {
			continue
		}
		var ops []int32
		switch writer := g.Vars[v].Writer; {
		case !has(v) && first >= 0:
			ops = []int32{first}
		case !directed && writer >= 0:
			ops = append(slices.Clip(p.readers[v]), writer)
		case p.pulled(v, axis) || writer < 0:
			ops = p.readers[v]
		default:
			ops = []int32{writer}
		}
		work.Spend(budget.Program, 200+150*len(ops))
		for _, i := range ops {
			if g.Ops[i].DistAttr != nil || p.opEdits[i] != nil {
				return p.chain(work, hops, v, "the attribute stated for "+p.opTitle(i))
			}
			if !inputsDone[i] {
				inputsDone[i] = true
				reach(i, g.Ops[i].In...)
			}
			if !outputsDone[i] && (!directed || i != g.Vars[v].Writer) {
				outputsDone[i] = true
				reach(i, g.Ops[i].Out...)
			}
		}
	}
	return nil
}

func (p *Plan) pulled(v int32, axis int) bool {
	return int(v) < len(p.frozen.VarPulled) && p.frozen.VarPulled[v]&(1<<axis) != 0
}

// parameterOf returns the parameter that v is the gradient or optimiser state of.
func (p *Plan) parameterOf(v int32) (int32, bool) {
	if e := p.extra(v); e != nil && (e.Role == roleGradient || e.Role == roleOptimizer) {
		return p.find(e.Name[:max(strings.LastIndexByte(e.Name, '.'), 0)])
	}
	parameter, ok := p.graph.flat.Names[p.variable(v).GradientOf]
	return parameter, ok
}

func (p *Plan) chain(work *budget.Meter, hops map[int32]hop, v int32, origin string) *distattrv1.Chain {
	chain := &distattrv1.Chain{Origin: origin}
	for op := ""; v >= 0; v = hops[v].from {
		work.Spend(budget.Answer, 500+len(op))
		work.Hold(budget.Answer, 100+len(op))
		chain.Links = append(chain.Links, &distattrv1.Link{Tensor: p.name(v), Sharding: p.shardingText(v), Op: op})
		if op = "being trained"; hops[v].op >= 0 {
			op = p.opTitle(hops[v].op)
		}
	}
	slices.Reverse(chain.Links)
	return chain
}
