// Package explain says why a finished plan shards a tensor as it does, and why
// it needs a collective.
package explain

import (
	"fmt"
	"strings"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/sharded"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// An Explainer answers for one request.
type Explainer struct {
	Work *budget.Meter
	Plan *frozen.Plan
	// HasStatedAttr reports whether the program or an override gives op i an attribute.
	HasStatedAttr func(i int32) bool
}

// Tensor explains tensor v: for each axis that it uses, it gives the shortest
// chain of ops by which that came from an annotation.
func (x *Explainer) Tensor(v int32) *distattrv1.Explanation {
	p := x.Plan
	e := &distattrv1.Explanation{Subject: fmt.Sprintf("%s is %s", p.Name(v), p.ShardingText(v))}
	axes := digit.AxesOf(p.PlaceOf(v).Sharding)
	switch {
	case p.Origins[v] != sharded.ByNobody:
		e.Reason = "it is stated by " + p.OriginText(v)
	case p.Role(v) == flat.RoleGradient || p.Role(v) == flat.RoleOptimizer:
		e.Reason = "it follows its parameter"
	case axes == 0:
		e.Reason = "no annotation reaches it, or not all its readers want the same cut"
	default:
		e.Reason = "it follows from the annotations below"
	}
	e.Chains = x.chains(axes, v, -1)
	return e
}

// Collective explains the collective with an index, and wraps flat.ErrNotFound if there is none.
func (x *Explainer) Collective(index int) (*distattrv1.Explanation, error) {
	x.Work.Spend(budget.Program, 20*len(x.Plan.Reshards))
	count := 0
	for c := range x.Plan.Collectives {
		if count == index {
			return x.collective(c), nil
		}
		count++
	}
	return nil, fmt.Errorf("collective %d %w: the plan has %d, counted from 0", index, flat.ErrNotFound, count)
}

func (x *Explainer) collective(c sharded.Collective) *distattrv1.Explanation {
	p, step := x.Plan, c.Step()
	e := &distattrv1.Explanation{Subject: step.Kind.String() + " of " + p.TensorOf(c.Reshard)}
	if len(step.Axes) > 0 {
		e.Subject += " over " + strings.Join(step.Axes, ", ")
	}
	from, to := c.Route.FromText, c.Route.ToText
	fromMesh, toMesh := p.Places[c.Route.From].Mesh, p.Places[c.Route.To].Mesh
	if fromMesh != toMesh {
		from = fmt.Sprintf("%s on ranks %s", from, brief.IDs(p.IDsText(fromMesh), 60))
		to = fmt.Sprintf("%s on ranks %s", to, brief.IDs(p.IDsText(toMesh), 60))
	}
	e.Reason = p.Reason(c.Reshard, from, to)
	if c.Runs != 1 {
		e.Reason += fmt.Sprintf("; it is in a loop, and runs %d times", c.Runs)
	}
	if c.Cause.SpelledOut() {
		return e // no annotation has caused it
	}
	var axes uint32
	for _, part := range step.Axes {
		name, _, _ := strings.Cut(part, ":")
		for _, m := range []int32{fromMesh, toMesh} {
			if axis, err := p.Meshes[m].Index(name); err == nil {
				axes |= 1 << axis
			}
		}
	}
	through := c.Op
	if c.Cause == sharded.ForGradient && c.Output {
		through = -1 // an output's gradient comes from its readers, not from the op
	}
	e.Chains = x.chains(axes, c.Var, through)
	return e
}

// chains traces each axis from tensor v. If v lacks the axis, the trace starts through op, unless that is -1.
func (x *Explainer) chains(axes uint32, v, op int32) (chains []*distattrv1.Chain) {
	m := x.Plan.Meshes[x.Plan.PlaceOf(v).Mesh]
	for axis := range m.NumAxes() {
		if axes&(1<<axis) == 0 {
			continue
		}
		chain := x.trace(axis, v, op, true)
		if chain == nil {
			chain = x.trace(axis, v, op, false)
		}
		if chain != nil {
			chain.Axis = m.Axis(axis).Name
			chains = append(chains, chain)
		}
	}
	return chains
}
