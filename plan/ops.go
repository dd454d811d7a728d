package plan

import (
	"sort"

	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/sharded"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// Op describes one op and its reshards. ref is its name, or its index in
// execution order, in which a body's ops follow their owner.
func (p *Plan) Op(ref string) (*OpInfo, error) {
	f := p.frozen
	i, err := f.Flat.FindOp(nil, ref)
	if err != nil {
		return nil, err
	}
	op := f.Flat.Ops[i]
	info := &OpInfo{
		Index:   i,
		Name:    op.Name,
		Type:    op.Type,
		Scope:   op.Scope,
		Inputs:  op.InputNames(),
		Outputs: op.OutputNames(),
		Attr:    p.opAttr(i).Proto(nil),
	}
	first := sort.Search(len(f.Reshards), func(k int) bool {
		return f.Reshards[k].Op >= i || f.Reshards[k].Op == sharded.OptimizerOp
	})
	for _, r := range f.Reshards[first:] {
		if r.Op != i {
			break
		}
		info.Reshards = append(info.Reshards, &distattrv1.OpReshard{
			Tensor:  f.Var(r.Var).Name,
			Output:  r.Output,
			Operand: r.Operand,
			Reshard: frozen.RouteMessage(f.Routes[r.Route]),
		})
	}
	return info, nil
}

// Collectives lists the plan's communication in execution order. Shardings are
// in the stored dim order.
func (p *Plan) Collectives() []*Collective {
	f := p.frozen
	var all []*Collective
	messages := map[*sharded.Step]*distattrv1.Step{}
	for c := range f.Collectives {
		step := c.Step()
		if messages[step] == nil {
			messages[step] = frozen.StepMessage(*step)
		}
		from := c.Route.FromText
		if c.Index > 0 {
			from = c.Route.Steps[c.Index-1].Sharding
		}
		all = append(all, &Collective{
			Index:        int32(len(all)),
			Tensor:       f.Name(c.Var),
			OpIndex:      c.Op,
			Op:           f.Flat.Title(c.Op),
			From:         from,
			Step:         messages[step],
			Seconds:      step.Seconds,
			Bucket:       c.Bucket,
			BucketOffset: c.BucketOffset,
		})
	}
	return all
}
