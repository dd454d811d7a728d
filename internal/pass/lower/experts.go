package lower

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/pass/experts"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
)

// This file sends the rows of routed experts to the ranks that hold those, and back.

// A sentRegion is a region whose experts are cut.
type sentRegion struct {
	*experts.Region
	*lowered.Routing
	// place is that of the routing's value.
	place int32
}

// An exchangeKey is a value that has been sent to a routing's experts, or home for none, in a block.
type exchangeKey struct {
	value, block int32
	to           *lowered.Routing
}

// planRegions checks that the members of each region cut the rows alike, and notes those that run away.
func (l *lowerer) planRegions() error {
	for _, region := range l.Regions {
		lead := region.Lead()
		for _, v := range region.Private {
			l.out.Private[v] = true
		}
		for _, m := range region.Members {
			l.checkMember(m.Op, lead.Op, region)
		}
		place, dim := l.pinnedDim(lead.Op, rule.Experts)
		over := l.table.Usage(place).Dims[dim]
		if len(over) == 0 {
			continue
		}
		sent := &sentRegion{Region: region, Routing: &lowered.Routing{Value: -1, Sorted: region.Sorted, Over: over}}
		if err := l.placeRouting(sent); err != nil {
			return fmt.Errorf("%s: %w", l.graph.Label(lead.Op), err)
		}
		l.sent[sent.Routing] = sent
		for _, m := range region.Members {
			if m.Away {
				l.out.RunsAway[m.Op] = sent.Routing
			}
		}
	}
	return nil
}

// pinnedDim returns the place and the dim of the first operand of op i that has a pin, or -1.
func (l *lowerer) pinnedDim(i int32, pin rule.Pin) (place int32, dim int) {
	r := l.Typed.Rules[i]
	for k := range l.graph.Ops[i].Operands() {
		if dim := r.PinnedDim(k, pin); dim >= 0 {
			return l.Graph.OperandPlace(i, k), dim
		}
	}
	return -1, -1
}

// checkMember notes a flaw if op i cannot run with the lead of its region. Only a
// pipeline, or what is stated, can cause one.
func (l *lowerer) checkMember(i, lead int32, region *experts.Region) {
	op, r := &l.graph.Ops[i], l.Typed.Rules[i]
	l.work.Spend(budget.Program, 300*op.Operands())
	if l.Graph.OpMeshes[i] != l.Graph.OpMeshes[lead] && len(op.In) > 0 && r.In[0].Use == rule.Data {
		l.flaw(i, "is on other ranks than the routed experts that it belongs to; put them on one stage")
		return
	}
	for k := range op.Operands() {
		place := l.Graph.OperandPlace(i, k)
		agrees := !r.Operand(k).Tally || place == l.Graph.VarPlaces[op.Operand(k)]
		for _, pin := range []rule.Pin{rule.Tokens, rule.Rows, rule.Experts} {
			if dim := r.PinnedDim(k, pin); dim >= 0 {
				agrees = agrees && l.cutsAsLead(place, dim, pin, lead, region)
			}
		}
		if !agrees {
			l.flaw(i, "has %q cut otherwise than the routed experts that it belongs to; state nothing for it",
				l.graph.Name(op.Operand(k)))
		}
	}
}

func (l *lowerer) cutsAsLead(place int32, dim int, pin rule.Pin, lead int32, region *experts.Region) bool {
	g := l.table.Grid(place)
	cutOf := func(place int32, dim int) (digit.Dim, int64) {
		p := &l.table.Places[place]
		return g.Of(p.Sharding.Dims[dim], p.Shape[dim]), p.Shape[dim]
	}
	own, _ := cutOf(place, dim)
	if pin == rule.Tokens {
		own, _ = g.Join([]digit.Dim{own, {}}, []int64{region.Rows / region.PerToken, region.PerToken})
		pin = rule.Rows
	}
	wanted, size := cutOf(l.pinnedDim(lead, pin))
	return g.Equal(own, wanted, size)
}

// placeRouting finds the place of the offsets on the experts' ranks. Along the rows' other cuts, each has its own.
func (l *lowerer) placeRouting(sent *sentRegion) (err error) {
	lead := sent.Lead().Op
	weights, expertsDim := l.pinnedDim(lead, rule.Experts)
	rows, rowsDim := l.pinnedDim(lead, rule.Rows)
	sent.Routing.Rows, sent.RowsDim = rows, rowsDim
	rowDigits := l.table.Usage(rows).Dims[rowsDim]
	if !rowDigits.Has(sent.Over) {
		l.flaw(lead, "has its experts cut by an axis that does not cut the tokens; state nothing for it")
	}
	t := flat.Type{DType: program.Int32, Shape: []int64{sent.Experts}}
	if sent.Region.Sorted {
		t.DType = l.Graph.TypeOf(sent.Key).DType
	}
	sent.place, err = l.table.Place(t, l.Graph.OpMeshes[lead], distattr.Sharding{
		Dims:    l.table.Places[weights].Sharding.Dims[expertsDim : expertsDim+1],
		Partial: l.table.Grid(rows).Pending(rowDigits.Minus(sent.Over), distattr.Sum),
	})
	return err
}

// operand returns the value that op i takes as its input k, with its rows on the op's side.
func (l *lowerer) operand(i int32, k int) (int32, error) {
	routing, r := l.out.RunsAway[i], l.Typed.Rules[i]
	if routing == nil {
		return l.input(i, k, i)
	}
	if r.In[k].Tally {
		return routing.Value, nil
	}
	value, err := l.input(i, k, i)
	dim := r.PinnedDim(k, rule.Rows)
	if err != nil || dim < 0 || l.out.Away[value].Routing != nil {
		return value, err
	}
	listed := sharded.Reshard{Op: i, Operand: int32(k), Var: l.graph.Ops[i].In[k]}
	return l.exchanged(value, listed, lowered.Away{Routing: routing, Dim: dim}, lowered.Dispatch), nil
}

// onSideOf returns a value as it is, or brought home unless op i takes its rows where they are.
func (l *lowerer) onSideOf(i int32, k int, value int32) int32 {
	away := l.out.Away[value]
	if away.Routing == nil {
		return value
	}
	if l.out.RunsAway[i] == away.Routing && l.Typed.Rules[i].PinnedDim(k, rule.Rows) == away.Dim {
		return value
	}
	return l.exchanged(value, sharded.Reshard{Op: i, Operand: int32(k), Var: value}, away, lowered.Combine)
}

// exchanged returns an op's input after an exchange, which is made only once.
func (l *lowerer) exchanged(
	value int32, listed sharded.Reshard, away lowered.Away, direction lowered.Direction,
) int32 {
	key := exchangeKey{value: value, block: l.graph.BlockOf(listed.Op)}
	if direction == lowered.Dispatch {
		key.to = away.Routing
	}
	result, done := l.exchanges[key]
	if !done {
		result = l.out.AddValue(listed.Var, l.out.Values[value].Place)
		l.exchange(value, result, listed, &lowered.Exchange{Away: away, Direction: direction})
		l.exchanges[key] = result
	}
	return result
}

// exchange adds an all-to-all. It is counted as if the busiest rank had its even
// share of the rows, times the imbalance.
func (l *lowerer) exchange(from, to int32, listed sharded.Reshard, x *lowered.Exchange) {
	place, ranks := l.out.Values[to].Place, x.Over.Size()
	bytes := l.table.Places[place].Bytes
	step := sharded.Step{Kind: reshard.AllToAll, LocalBytes: bytes}
	step.RecvBytes = (bytes + l.table.Places[place].DType.Bytes(1)) * (ranks - 1)
	if x.Direction != lowered.Count {
		step.LocalBytes = l.File.Imbalanced(bytes)
		step.RecvBytes = l.File.Imbalanced(bytes - bytes/ranks)
	}
	key := roundKey{place, fmt.Sprint(x.Over), x.Direction == lowered.Count}
	if _, known := l.rounds[key]; !known {
		l.rounds[key] = l.table.AddRound(place, []sharded.Step{step}, []digit.Set{x.Over})
	}
	listed.Route = l.rounds[key]
	tick := sharded.InputTick(listed.Op)
	if listed.Output {
		tick = sharded.OutputTick(listed.Op)
	}
	l.transfer(listed.Op, tick, from, to, &lowered.Move{Reshard: listed, Exchange: x})
	if x.Direction == lowered.Count {
		return
	}
	added := &l.out.Code[len(l.out.Code)-1]
	added.In = append(added.In, x.Value)
	if x.Direction == lowered.Dispatch {
		l.out.Away[to] = x.Away
	}
}

type roundKey struct {
	place  int32
	over   string
	counts bool
}

// count adds the exchange of counts, if op i is the first that runs away in its region.
func (l *lowerer) count(i int32) error {
	sent := l.sent[l.out.RunsAway[i]]
	if sent == nil || sent.Value >= 0 {
		return nil
	}
	key, k := sent.Key, slices.Index(l.graph.Ops[i].In, sent.Key)
	if !sent.Region.Sorted {
		var err error
		key, err = l.input(i, k, i)
		if err != nil {
			return err
		}
	}
	sent.Value = l.out.AddValue(sent.Key, sent.place)
	x := &lowered.Exchange{Away: lowered.Away{Routing: sent.Routing}, Direction: lowered.Count}
	l.exchange(key, sent.Value, sharded.Reshard{Op: i, Operand: int32(max(k, 0)), Var: sent.Key}, x)
	return nil
}

// giveAway marks the outputs of an op that runs away. One that is a result gets a value of its own, to be brought home.
func (l *lowerer) giveAway(run *lowered.Instruction) {
	routing, op := l.out.RunsAway[run.Op], &l.graph.Ops[run.Op]
	if routing == nil {
		return
	}
	for k, v := range op.Out {
		dim := l.Typed.Rules[run.Op].PinnedDim(len(op.In)+k, rule.Rows)
		if dim < 0 {
			continue
		}
		if run.Out[k] == v && l.graph.IsReturned(v) {
			run.Out = replace(run.Out, op.Out, k, l.out.AddValue(v, l.Graph.VarPlaces[v]))
		}
		l.out.Away[run.Out[k]] = lowered.Away{Routing: routing, Dim: dim}
	}
}

// bringHome returns the value that an op gave as its output k, at home unless it is the variable itself.
// If no move follows, that is the variable.
func (l *lowerer) bringHome(run *lowered.Instruction, k int, moves bool) int32 {
	given, v := run.Out[k], l.graph.Ops[run.Op].Out[k]
	away := l.out.Away[given]
	if away.Routing == nil || given == v {
		return given
	}
	result := v
	if moves {
		result = l.out.AddValue(v, l.out.Values[given].Place)
	}
	listed := sharded.Reshard{Op: run.Op, Operand: int32(k), Output: true, Var: v}
	l.exchange(given, result, listed, &lowered.Exchange{Away: away, Direction: lowered.Combine})
	return result
}
