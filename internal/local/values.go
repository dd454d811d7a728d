package local

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/memo"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/ops"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file declares values and their types, each when it is first used.

// name returns a value's, or "" for an omitted operand.
func (b *builder) name(value int32) string {
	if value < 0 {
		return ""
	}
	if b.names[value] != "" {
		return b.names[value]
	}
	v, place := b.Program.Values[value].Var, b.Program.Values[value].Place
	name := b.graph.Vars[v].Name
	if b.graph.Vars[v].Nested { // bodies may reuse a name
		name = b.graph.Name(v)
	}
	if !b.Program.IsVar(value) {
		name = b.freeName(name, strconv.Itoa(int(value)-len(b.graph.Vars)))
	}
	if !b.holds(place) {
		b.fail(fmt.Errorf("rank %d reads %q, which is on other ranks and cannot be sent", b.rank, name))
		return name
	}
	declared := &distattrv1.LocalValue{Name: name, Type: b.typeOf(place)}
	if sequence := b.Typed.Sequences[v]; sequence != nil {
		declared.Sequence = b.sequence(sequence, place)
	}
	b.describeRows(declared, value)
	b.names[value] = b.declare(declared)
	return name
}

// freeName returns a name that no variable has, and that differs for different marks.
func (b *builder) freeName(base, mark string) string {
	for name := base + "~" + mark; ; name += "~" {
		if _, taken := b.graph.Find(name); !taken {
			return name
		}
	}
}

func (b *builder) declare(value *distattrv1.LocalValue) string {
	b.work.Hold(budget.Answer, 120+2*len(value.Name))
	b.out.Values = append(b.out.Values, value)
	return value.Name
}

func (b *builder) sequence(whole *ops.Sequence, place int32) *distattrv1.LocalSequence {
	b.work.Hold(budget.Answer, 100+8*len(whole.Sizes))
	msg := &distattrv1.LocalSequence{Axis: int32(whole.Axis), DropsAxis: whole.DropsAxis}
	held := b.shard(place).Dims[whole.Axis]
	var start int64
	for _, size := range whole.Sizes {
		msg.Sizes = append(msg.Sizes, b.countBetween(held, start, start+size))
		start += size
	}
	return msg
}

// standIn returns a value that has the type of the whole of variable v, and no elements.
func (b *builder) standIn(v int32) string {
	place := b.Program.VarPlaces[v]
	if b.standIns[place] == "" {
		b.standIns[place] = b.declareStandIn(b.table.Places[place].Type)
	}
	return b.standIns[place]
}

func (b *builder) declareStandIn(t flat.Type) string {
	name := b.freeName("like", "s"+strconv.Itoa(len(b.out.Values)))
	return b.declare(&distattrv1.LocalValue{Name: name, Type: b.wholeType(t), StandIn: true})
}

// constant returns a value that lists some sizes.
func (b *builder) constant(sizes []int64) string {
	key := string(memo.AppendInts(nil, sizes...))
	if b.constants[key] == "" {
		b.work.Hold(budget.Answer, 100+20*len(sizes))
		b.constants[key] = b.declare(&distattrv1.LocalValue{
			Name:     b.freeName("sizes", "c"+strconv.Itoa(len(b.constants))),
			Type:     b.wholeType(flat.Type{DType: program.Int64, Shape: []int64{int64(len(sizes))}}),
			Constant: &distattrv1.IntList{Values: sizes},
		})
	}
	return b.constants[key]
}

// wholeType returns the index of the type of a tensor that the rank holds all of.
func (b *builder) wholeType(t flat.Type) int32 {
	place, err := b.table.Place(t, int32(slices.Index(b.onMesh, true)), distattr.Replicated(len(t.Shape)))
	b.fail(err)
	return b.typeOf(place)
}

// typeOf returns the index of the rank's type in a place that it holds.
func (b *builder) typeOf(place int32) int32 {
	if id, ok := b.types[place]; ok {
		return id
	}
	p := b.table.Places[place]
	msg := &distattrv1.LocalType{
		Dtype: string(p.DType), Shape: p.Shape, WholeShape: p.Shape, Unranked: p.Unranked, Sharding: p.Text,
	}
	b.work.Hold(budget.Answer, 300+len(p.Text))
	if p.Layout != nil {
		shard, usage := b.shard(place), b.table.Usage(place)
		msg.Shape, msg.Dims, msg.Partial = shard.Shape(), b.rangesMessage(shard.Dims), len(usage.Partial) > 0
		if b.table.Grid(place).All().Minus(usage.Used()).Index(b.coords[p.Mesh]) == 0 {
			msg.Owned = b.firstCopies(place)
		}
	}
	b.types[place] = int32(len(b.out.Types))
	b.out.Types = append(b.out.Types, msg)
	return b.types[place]
}

// firstCopies returns the rank's shard without the copied segments of which it is not the first holder.
func (b *builder) firstCopies(place int32) *distattrv1.Piece {
	shard, coords := b.shard(place), b.coords[b.table.Places[place].Mesh]
	dims := slices.Clone(shard.Dims)
	for _, c := range b.table.Usage(place).Copied {
		if c.Along.Index(coords) != 0 {
			dims[c.Dim] = b.without(dims[c.Dim], c.Range)
		}
	}
	return b.piece(b.rank, shard, dims)
}

// shard returns what the rank holds of a place of known shape.
func (b *builder) shard(place int32) distattr.Shard {
	shard, ok := b.shards[place]
	if !ok {
		shard = b.shardOf(b.table.Places[place].Layout, b.rank)
		b.work.Hold(budget.Answer, 100+16*countRanges(shard.Dims))
		b.shards[place] = shard
	}
	return shard
}

// shardOf returns a shard with no elements, and fails, if the true one is past the limit.
func (b *builder) shardOf(l *distattr.Layout, rank int) distattr.Shard {
	ranges := l.RangeBound()
	if ranges > sharded.MaxRanges {
		b.fail(fmt.Errorf("%w: a shard of %.200s has more than the limit of %d ranges",
			sharded.ErrTooLarge, l, sharded.MaxRanges))
		return distattr.Shard{Rank: rank, Dims: make([][]distattr.Range, len(l.Shape()))}
	}
	b.work.Spend(budget.Shardings, 500+50*int(ranges)*min(metered.Terms(l.Sharding().Dims...), 64))
	shard, _ := l.Shard(rank)
	return shard
}
