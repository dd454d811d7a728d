package local

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file has the instructions that send rows to routed experts, and back.

// findAway returns the values that are away. Later passes have added some, at the ends of their moves.
func findAway(p *lowered.Program) map[int32]lowered.Away {
	away := maps.Clone(p.Away)
	for i := 0; i < len(p.Code) && len(away) > 0; i++ {
		in := &p.Code[i]
		if in.Kind != lowered.Transfer || in.Move.Exchange != nil {
			continue
		}
		if rows := cmp.Or(away[in.In[0]], away[in.Out[0]]); rows.Routing != nil {
			away[in.In[0]], away[in.Out[0]] = rows, rows
		}
	}
	return away
}

// describeRows says of a value that belongs to routed experts how it differs from a shard.
func (b *builder) describeRows(msg *distattrv1.LocalValue, value int32) {
	msg.OwnOrder = b.Program.Private[b.Program.Values[value].Var]
	if rows := b.away[value]; rows.Routing != nil {
		msg.Away = &distattrv1.Away{Routing: b.name(rows.Value), Dim: int32(rows.Dim)}
	}
}

func (b *builder) exchange(in *lowered.Instruction) *distattrv1.Instruction {
	x, cause := in.Move.Exchange, b.cause(in.Move)
	b.work.Hold(budget.Answer, 300+len(cause))
	group := b.groupByCoords(b.table.Grid(b.Program.Values[x.Value].Place), x.Over)
	if x.Direction == lowered.Count {
		return &distattrv1.Instruction{Kind: &distattrv1.Instruction_Routing{Routing: b.routing(in, group)}}
	}
	msg := &distattrv1.Exchange{
		Routing:   b.name(x.Value),
		Input:     b.name(in.In[0]),
		Output:    b.name(in.Out[0]),
		Dim:       int32(x.Dim),
		Home:      x.Direction == lowered.Combine,
		RecvBytes: b.exchangeBytes(in, group, x.Direction),
		Cause:     cause,
	}
	if in.Move.Differentiated {
		msg.BackwardRecvBytes = new(b.exchangeBytes(in, group, x.Direction.Reverse()))
	}
	b.countBytes(msg.RecvBytes + msg.GetBackwardRecvBytes())
	return &distattrv1.Instruction{Kind: &distattrv1.Instruction_Exchange{Exchange: msg}}
}

func (b *builder) routing(in *lowered.Instruction, group []int) *distattrv1.Routing {
	x := in.Move.Exchange
	place := b.Program.Values[x.Value].Place
	offsets := b.table.Places[place]
	msg := &distattrv1.Routing{
		Input:   b.name(in.In[0]),
		Sorted:  x.Sorted,
		Output:  b.name(x.Value),
		Experts: offsets.Shape[0],
		Rows:    b.shard(x.Rows).Shape()[x.RowsDim],
		Group:   int32s(group),
	}
	// The rank with the last expert is also told of the rows that have none.
	held := b.shard(place).Dims
	counts := elements(held) + b.countBetween(held[0], msg.Experts-1, msg.Experts)
	msg.RecvBytes = offsets.DType.Bytes(counts) * int64(len(group)-1)
	for _, peer := range group {
		msg.Held = append(msg.Held, b.rangesMessage(b.shardOf(offsets.Layout, peer).Dims)...)
	}
	b.countBytes(msg.RecvBytes)
	return msg
}

// exchangeBytes returns what the rank receives if every rank has as many rows for each expert, times the imbalance.
func (b *builder) exchangeBytes(in *lowered.Instruction, group []int, direction lowered.Direction) int64 {
	offsets := b.Program.Values[in.Move.Exchange.Value].Place
	rows := b.table.Places[b.Program.Values[in.In[0]].Place]
	all, held := float64(b.table.Places[offsets].Shape[0]), float64(elements(b.shard(offsets).Dims))
	var sum float64
	for _, peer := range group {
		bytes := float64(rows.DType.Bytes(elements(b.shardOf(rows.Layout, peer).Dims)))
		switch {
		case direction == lowered.Dispatch && peer != b.rank:
			sum += bytes * held
		case direction == lowered.Combine && peer == b.rank:
			sum += bytes * (all - held)
		}
	}
	return b.File.Imbalanced(int64(sum / all))
}

// checkRows fails if a move would cut the rows that are away, whose number is not known.
func (b *builder) checkRows(move *distattrv1.Move, rows lowered.Away) {
	steps := b.out.Routes[move.Route].Steps
	if move.Backward != nil {
		steps = slices.Concat(steps, b.out.Routes[*move.Backward].Steps)
	}
	cutsRows := func(s *distattrv1.LocalStep) bool {
		return slices.Contains(s.Dims, int32(rows.Dim)) || s.Kind == reshard.Send.String()
	}
	if slices.ContainsFunc(steps, cutsRows) {
		b.fail(fmt.Errorf("the plan cannot be run: %q would be cut by its rows while they are with their experts: %s",
			move.Input, move.Cause))
	}
}

// describeRowCounts names the attributes of an op that runs away in which it needs
// the number of its rows, and puts -1 there.
func (b *builder) describeRowCounts(msg *distattrv1.LocalOp, op *program.Op, i int32) {
	routing, r := b.Program.RunsAway[i], b.Typed.Rules[i]
	if routing == nil {
		return
	}
	msg.Routing = b.name(routing.Value)
	for _, a := range r.Arguments {
		k := slices.IndexFunc(a.Sizes, r.CountsAllRows)
		if k < 0 {
			continue
		}
		msg.RowAttrs = append(msg.RowAttrs, a.Name)
		if sizes, isList := op.Attrs[a.Name].([]int64); isList {
			sizes[k] = -1
		} else {
			op.Attrs[a.Name] = int64(-1)
		}
	}
}
