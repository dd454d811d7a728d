package plan

import (
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/rule"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// route returns the index of the reshard between two places of one type.
func (d *draft) route(from, to int32) (int32, error) {
	if id, ok := d.routeIDs[[2]int32{from, to}]; ok {
		return id, nil
	}
	a, b := &d.places[from], &d.places[to]
	route := &distattrv1.FrozenRoute{From: from, To: to}
	if a.layout == nil {
		// Whole on both sides, and of no known size.
		text := d.frozen.Places[to].Sharding
		if route.Reshard = (&distattrv1.Reshard{From: text, To: text}); a.mesh != b.mesh {
			route.Reshard.Steps, route.Seconds = []*distattrv1.Step{{Kind: "send", Sharding: text, GroupSize: 2, ToMesh: d.meshes[b.mesh].String()}}, []float64{0}
		}
	} else {
		msg, steps, err := planReshard(d.work, a.layout, b.layout, reshard.Options{Bits: a.dtype.Bits(), Rates: d.cfg.ratesOn(d.meshes[a.mesh])})
		if err != nil {
			return 0, err
		}
		route.Reshard, route.Seconds = msg, make([]float64, len(steps))
		for k := 0; d.cfg.rates != nil && k < len(steps); k++ {
			route.Seconds[k] = steps[k].Cost
		}
	}
	d.work.Hold(budget.Reshards, 500+4*proto.Size(route))
	d.routeIDs[[2]int32{from, to}], d.frozen.Routes = int32(len(d.frozen.Routes)), append(d.frozen.Routes, route)
	return int32(len(d.frozen.Routes) - 1), nil
}

// cheaper reports whether route a costs less than route b.
func (d *draft) cheaper(a, b int32) bool {
	cost := func(id int32) (total float64) {
		route := d.frozen.Routes[id]
		for _, seconds := range route.Seconds {
			total += seconds
		}
		if d.cfg.rates == nil {
			return float64(route.Reshard.RecvBytes)
		}
		return total
	}
	return reshard.Less(cost(a), cost(b)) || !reshard.Less(cost(b), cost(a)) && len(d.steps(a)) < len(d.steps(b))
}

func (p *Plan) steps(route int32) []*distattrv1.Step { return p.frozen.Routes[route].Reshard.Steps }

// placeReshards lists the reshards wherever an op and a variable differ. A
// copy that took communication serves later ops too, until the variable changes.
func (d *draft) placeReshards() error {
	f, g := d.frozen, d.graph.flat
	d.reads = slices.Repeat([]int32{-1}, g.Operands)
	copies := map[int32][]int32{} // per variable, the reshards that left one
	inLoop, loops := false, map[int32]bool{}
	for _, i := range d.Loops {
		loops[i] = true
	}
	for index, op := range g.Ops {
		i, before := int32(index), len(f.Reshards)
		if len(op.Bodies) > 0 {
			for _, inner := range g.Ops[i:op.End] {
				for _, v := range inner.Out {
					delete(copies, v)
				}
			}
		}
		for k, v := range op.In {
			if v < 0 || f.OperandPlaces[int(op.First)+k] == f.VarPlaces[v] || g.Vars[v].Opaque || d.Rules[i].In[k].Use == rule.Any && len(op.Bodies) == 0 {
				continue
			}
			if err := d.reshardInput(i, k, copies); err != nil {
				return fmt.Errorf("%s: input %q: %w", op.Label(index), d.name(v), err)
			}
		}
		for k, v := range op.Out {
			if len(copies) > 0 {
				delete(copies, v)
			}
			operand := int(op.First) + len(op.In) + k
			if v < 0 || f.OperandPlaces[operand] == f.VarPlaces[v] || g.Vars[v].Opaque {
				continue
			}
			route, err := d.route(f.OperandPlaces[operand], f.VarPlaces[v])
			if err != nil {
				return fmt.Errorf("%s: output %q: %w", op.Label(index), d.name(v), err)
			}
			if len(d.steps(route)) > 0 {
				d.reads[operand] = d.addReshard(&distattrv1.FrozenReshard{Op: i, Operand: int32(k), Output: true, Var: v, Route: route}, -1)
			}
		}
		for _, r := range f.Reshards[before:] {
			for owner := op.Owner; owner >= 0 && !inLoop; owner = g.Ops[owner].Owner {
				inLoop = loops[owner] && slices.ContainsFunc(d.steps(r.Route), moves)
			}
		}
	}
	if inLoop {
		d.warn("collectives inside a loop are counted for one round")
	}
	d.warnOfWritesToCopies()
	return nil
}

func (d *draft) addReshard(r *distattrv1.FrozenReshard, source int32) int32 {
	d.work.Spend(budget.Reshards, 1000)
	d.frozen.Reshards = append(d.frozen.Reshards, r)
	if d.completion != nil {
		d.sources = append(d.sources, source)
	}
	return int32(len(d.frozen.Reshards) - 1)
}

func (d *draft) reshardInput(i int32, k int, copies map[int32][]int32) error {
	f, op := d.frozen, &d.graph.flat.Ops[i]
	v, operand := op.In[k], int(op.First)+k
	from, need := f.VarPlaces[v], f.OperandPlaces[operand]
	var err error
	if d.stages != nil && d.places[from].mesh != d.places[need].mesh && d.stages.holds(v, i) {
		if from, err = d.placeLayout(v, d.solution.Vars[v], d.places[need].mesh); err != nil {
			return err
		}
	}
	best, err := d.route(from, need)
	if err != nil || len(d.steps(best)) == 0 {
		return err
	}
	source := int32(-1)
	for _, earlier := range copies[v] {
		d.work.Spend(budget.Reshards, 200)
		// A copy made in one body is not there in another.
		if maker := f.Reshards[earlier].Op; d.graph.flat.Ops[maker].Owner != op.Owner || op.Owner >= 0 && !d.sameBody(maker, i) {
			continue
		}
		route, err := d.route(f.Routes[f.Reshards[earlier].Route].To, need)
		if err == nil && d.cheaper(route, best) {
			best, source = route, earlier
		}
	}
	d.reads[operand] = d.addReshard(&distattrv1.FrozenReshard{Op: i, Operand: int32(k), Var: v, Route: best}, source)
	if slices.ContainsFunc(d.steps(best), moves) && !d.solution.Gathered[operand] {
		copies[v] = append(copies[v], d.reads[operand])
	}
	return nil
}

// sameBody reports whether two ops of one owner are in the same one of its bodies.
func (d *draft) sameBody(a, b int32) bool {
	g := d.graph.flat
	for _, body := range g.Ops[g.Ops[a].Owner].Bodies {
		d.work.Spend(budget.Program, 5)
		if body.Start <= a && a < body.End {
			return body.Start <= b && b < body.End
		}
	}
	return false
}
