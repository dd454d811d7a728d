package local

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file works out who sends what to whom in one step.

// An exchange is a step between two places of one type.
type exchange struct {
	*builder
	msg      *distattrv1.LocalStep
	from, to sharded.Place
	usage    *digit.Usage // of from
	// replicated holds the digits along which ranks have the same to send.
	replicated digit.Set
	// filled counts the elements that the rank gets, from itself too.
	filled int64
}

func (b *builder) step(s sharded.Step, from, to int32) *distattrv1.LocalStep {
	result := to
	if !b.holds(to) {
		result = from
	}
	x := &exchange{builder: b, msg: b.localStep(s.Kind.String(), result), usage: b.table.Usage(from)}
	x.from, x.to = b.table.Places[from], b.table.Places[to]
	x.msg.Axes, x.msg.Reduce = s.Axes, s.Reduce
	grid := b.table.Grid(from)
	x.replicated = grid.All().Minus(x.usage.Used())
	if x.from.Layout == nil {
		x.sendWhole()
		return x.msg
	}
	if b.holds(from) && b.holds(to) {
		x.msg.Dims = changedDims(b.shard(from), b.shard(to))
	}
	digits, terms := b.digitsOf(grid, s.Axes), int64(1)
	switch s.Kind {
	case reshard.AllReduce:
		x.msg.Group = int32s(b.group(grid, digits))
		x.msg.RecvBytes = cost.AllReduceBytes(bytesOf(x.msg), digits.Size())
		return x.msg
	case reshard.ToPartial:
		x.toPartial(digits, grid)
		return x.msg
	case reshard.Slice:
		x.pair(b.rank, b.rank, b.rank)
	case reshard.Permute:
		x.permute(b.group(grid, digits))
	case reshard.Send:
		x.send()
	case reshard.ReduceScatter:
		x.within(b.group(grid, digits))
		terms = digits.Size()
	default:
		x.within(b.group(grid, digits.Plus(x.usage.Cut.Minus(b.table.Usage(to).Cut))))
	}
	if b.holds(to) && x.filled != terms*digit.Product(x.msg.Shape) {
		b.fail(fmt.Errorf("internal error: the %s from %s to %s does not fill rank %d's shard",
			s.Kind, x.from.Text, x.to.Text, b.rank))
	}
	return x.msg
}

// pair adds what a source sends to a receiver, one of which is this rank. Of the ranks
// that hold an element, the one that sends it is the one whose coordinates are most like near's.
func (x *exchange) pair(source, receiver, near int) {
	m := x.table.Meshes[x.from.Mesh]
	x.work.Spend(budget.Ranks, 200+50*m.NumAxes())
	at, _ := m.Coords(source)
	wanted, _ := m.Coords(near)
	if x.replicated.Index(at) != x.replicated.Index(wanted) {
		return
	}
	has, needs := x.shardOf(x.from.Layout, source), x.shardOf(x.to.Layout, receiver)
	dims := make(box, len(has.Dims))
	for d := range dims {
		dims[d] = x.intersect(has.Dims[d], needs.Dims[d])
	}
	for _, c := range x.usage.Copied {
		if c.Along.Index(at) != c.Along.Index(wanted) {
			dims[c.Dim] = x.without(dims[c.Dim], c.Range)
		}
	}
	if source == x.rank {
		x.msg.Sends = append(x.msg.Sends, pieces(x.piece(receiver, has, dims))...)
	}
	if receiver != x.rank {
		return
	}
	x.msg.Receives = append(x.msg.Receives, pieces(x.piece(source, needs, dims))...)
	x.filled += elements(dims)
	if source != x.rank {
		x.msg.RecvBytes += x.from.DType.Bytes(elements(dims))
	}
}

// within has each rank of a group take what it needs from the others.
func (x *exchange) within(group []int) {
	x.msg.Group = int32s(group)
	for _, peer := range group {
		x.pair(peer, x.rank, x.rank)
		if peer != x.rank {
			x.pair(x.rank, peer, peer)
		}
	}
}

// permute pairs the ranks of a group that need a shard with those that have it and need another.
func (x *exchange) permute(group []int) {
	x.msg.Group = int32s(group)
	has, needs := map[int]string{}, map[int]string{}
	for _, rank := range group {
		has[rank] = fmt.Sprint(x.shardOf(x.from.Layout, rank).Dims)
		needs[rank] = fmt.Sprint(x.shardOf(x.to.Layout, rank).Dims)
		x.work.Hold(budget.Ranks, 100+len(has[rank])+len(needs[rank]))
	}
	holders := map[string][]int{}
	for _, rank := range group {
		if has[rank] != needs[rank] {
			holders[has[rank]] = append(holders[has[rank]], rank)
		}
	}
	for _, receiver := range group {
		source := receiver
		if free := holders[needs[receiver]]; has[receiver] != needs[receiver] && len(free) > 0 {
			source, holders[needs[receiver]] = free[0], free[1:]
		}
		if source == x.rank || receiver == x.rank {
			x.pair(source, receiver, source)
		}
	}
}

// toPartial makes terms of a value. For a sum or a product, only the first of them is the value itself.
func (x *exchange) toPartial(digits digit.Set, grid digit.Grid) {
	op := distattr.Sum
	for _, p := range x.to.Sharding.Partial {
		if slices.ContainsFunc(digits, grid.Span(p.Part).Overlaps) {
			op = p.Op
		}
	}
	if op == distattr.Product {
		x.msg.Number = 1
	}
	if op != distattr.Sum && op != distattr.Product || digits.Index(x.coords[x.from.Mesh]) == 0 {
		x.pair(x.rank, x.rank, x.rank)
	}
}

// counterpart returns the rank of the source's mesh from which a receiver had best take what that holds.
func (x *exchange) counterpart(receiver int) int {
	from, to := x.table.Meshes[x.from.Mesh], x.table.Meshes[x.to.Mesh]
	x.work.Spend(budget.Ranks, 200+50*to.NumAxes())
	if _, holds := from.Position(receiver); holds && !reshard.SameGrid(from, to) {
		return receiver
	}
	if coords, _ := to.Coords(receiver); len(coords) == from.NumAxes() {
		return rankAt(from, coords)
	}
	position, _ := to.Position(receiver)
	return from.ID(position % from.Size())
}

// eachPair visits, with peers ascending, the sources and receivers of a send among which this rank is.
func (x *exchange) eachPair(visit func(source, receiver, near int)) {
	from, to := x.table.Meshes[x.from.Mesh], x.table.Meshes[x.to.Mesh]
	sources := func(near int) []int { return []int{near} }
	if !reshard.SameGrid(from, to) && len(x.usage.Cut) > 0 {
		x.work.Spend(budget.Ranks, 100*from.Size())
		all := slices.Sorted(slices.Values(from.ProcessIDs()))
		sources = func(int) []int { return all }
	}
	if x.onMesh[x.to.Mesh] {
		near := x.counterpart(x.rank)
		for _, source := range sources(near) {
			visit(source, x.rank, near)
		}
	}
	if !x.onMesh[x.from.Mesh] {
		return
	}
	if coords := x.coords[x.from.Mesh]; reshard.SameGrid(from, to) {
		if receiver := rankAt(to, coords); receiver != x.rank {
			visit(x.rank, receiver, x.rank)
		}
		return
	}
	x.work.Spend(budget.Ranks, 100*to.Size())
	for _, receiver := range to.ProcessIDs() {
		near := x.counterpart(receiver)
		if _, sends := slices.BinarySearch(sources(near), x.rank); sends && receiver != x.rank {
			visit(x.rank, receiver, near)
		}
	}
}

func (x *exchange) send() {
	x.eachPair(x.pair)
	slices.SortFunc(x.msg.Sends, func(a, b *distattrv1.Piece) int { return cmp.Compare(a.Peer, b.Peer) })
}

// sendWhole sends a tensor whose shape is known only when it runs. Its pieces have no dims.
func (x *exchange) sendWhole() {
	if !slices.Contains(x.msg.Shape, -1) { // it would pass for a scalar, or for a tensor of known size
		x.msg.Shape = []int64{-1}
	}
	x.eachPair(func(source, receiver, _ int) {
		x.work.Hold(budget.Answer, 100)
		if source == x.rank {
			x.msg.Sends = append(x.msg.Sends, &distattrv1.Piece{Peer: int32(receiver)})
		}
		if receiver == x.rank {
			x.msg.Receives = append(x.msg.Receives, &distattrv1.Piece{Peer: int32(source)})
		}
	})
}
