package grad

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/lowered"
	"github.com/distattr/distattrd/internal/memo"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
)

// This file takes a gradient from one form to another.

// A form says how ranks hold the gradient of a value. It is cut as the value is.
//
// If the value is a pending sum, each rank has the whole gradient, and if it is a pending mean,
// that divided by the number of terms. If it awaits another reduction, each has that of its own term.
type form struct {
	// place is the value's.
	place int32
	// pending holds digits along which the value is replicated, and the gradient is the sum of the ranks'.
	pending digit.Set
	// summed says that every holder of a copied segment has all its gradient, and not a share.
	summed bool
}

type formKey struct {
	place   int32
	pending string
}

type legsKey struct {
	from, to             formKey
	fromSummed, toSummed bool
	route                int32
}

func keyOf(place int32, pending digit.Set) formKey {
	var key []byte
	for _, span := range pending {
		key = memo.AppendInts(key, int64(span.Axis), span.Lo, span.Hi)
	}
	return formKey{place, string(key)}
}

// placeOf returns the place of a tensor that is cut like another, and is a pending sum over some digits.
func (d *deriver) placeOf(like int32, pending digit.Set) int32 {
	key := keyOf(like, pending)
	id, ok := d.forms[key]
	if ok {
		return id
	}
	p := &d.table.Places[like]
	s := distattr.Sharding{Dims: p.Sharding.Dims, Partial: d.table.Grid(like).Pending(pending, distattr.Sum)}
	// A cut of an empty dim leaves no trace, so its axis may be among the pending ones.
	if p.Sized() && p.Bytes == 0 {
		s = distattr.Replicated(len(s.Dims))
	}
	id, err := d.table.With(like, s)
	d.fail(err)
	d.forms[key] = id
	return id
}

func (d *deriver) route(from, to int32) int32 {
	if d.err != nil {
		return 0
	}
	id, err := d.table.Route(from, to)
	d.fail(err)
	return id
}

func (d *deriver) fail(err error) {
	if err != nil && d.err == nil {
		d.err = fmt.Errorf("the backward pass: %w", err)
	}
}

// convert returns the legs between two forms of a gradient. forward is the route
// from to's place to from's, or -1 if it is no matter. The result is shared.
func (d *deriver) convert(from, to form, forward int32) []lowered.Leg {
	if from.place == to.place && from.summed == to.summed && slices.Equal(from.pending, to.pending) {
		return nil
	}
	d.work.Spend(budget.Reshards, 500)
	key := legsKey{keyOf(from.place, from.pending), keyOf(to.place, to.pending), from.summed, to.summed, forward}
	legs, ok := d.legs[key]
	if !ok && d.err == nil {
		d.work.Hold(budget.Reshards, 500)
		legs = d.findLegs(from, to, forward)
		d.legs[key] = legs
	}
	return legs
}

// convertOf is convert for the gradient of variable v. That of a weight is summed in the plan file's dtype for that.
func (d *deriver) convertOf(v int32, from, to form, forward int32) []lowered.Leg {
	legs, dtype := d.convert(from, to, forward), d.File.Precision.Reduce
	if dtype == "" || d.Program.IsVar(v) && d.Flow != nil && !d.Flow.Weight[v] {
		return legs
	}
	reduces := func(leg lowered.Leg) bool { return leg.Route >= 0 && d.table.Routes[leg.Route].Reduces() }
	if !slices.ContainsFunc(legs, reduces) {
		return legs
	}
	var errFrom, errTo error
	from.place, errFrom = d.table.As(from.place, dtype)
	to.place, errTo = d.table.As(to.place, dtype)
	d.fail(cmp.Or(errFrom, errTo))
	return d.convert(from, to, forward)
}

var errUnsizedSum = errors.New("the gradient of a tensor of unknown shape would have to be summed; declare its shape")

// A journey is the legs so far, and the place at which they end.
type journey struct {
	*deriver
	legs []lowered.Leg
	at   int32
}

func (j *journey) add(kind lowered.LegKind, to, route int32) {
	j.legs = append(j.legs, lowered.Leg{Kind: kind, From: j.at, To: to, Route: route})
	j.at = to
}

func (j *journey) goTo(place int32) {
	if route := j.route(j.at, place); j.err == nil && len(j.table.Routes[route].Steps) > 0 {
		j.add(lowered.Routed, place, route)
	}
	j.at = place
}

func (d *deriver) findLegs(from, to form, forward int32) []lowered.Leg {
	source, target := d.table.Usage(from.place), d.table.Usage(to.place)
	if d.table.Places[from.place].Layout == nil && len(from.pending)+len(to.pending) > 0 {
		d.out.Flaw = cmp.Or(d.out.Flaw, errUnsizedSum)
		return nil
	}
	// kept holds the terms of a maximum or a product that the forward route leaves as they are.
	var kept digit.Set
	if source.NonlinearOp == target.NonlinearOp {
		kept = source.Nonlinear.Minus(source.Nonlinear.Minus(target.Nonlinear))
	}
	j := &journey{deriver: d, at: d.placeOf(from.place, from.pending.Plus(source.Nonlinear))}
	if source.NonlinearOp == distattr.Product {
		// The route made the terms itself, and only the first is the value. Its gradient alone counts.
		j.at = d.placeOf(from.place, from.pending.Plus(kept))
		j.goTo(d.placeOf(from.place, from.pending.Plus(source.Nonlinear)))
	}
	stays := forward >= 0 && len(d.table.Routes[forward].Steps) == 0
	cutAlike := stays || d.placeOf(from.place, nil) == d.placeOf(to.place, nil)
	if len(source.Copied) > 0 && !from.summed && (to.summed || !cutAlike) {
		j.add(lowered.Summed, j.at, d.sumOfCopies(j.at))
	}
	if forward >= 0 {
		if sliced := d.sliced(forward); len(sliced) > 0 && to.pending.Has(sliced) {
			staying := from.pending.Minus(from.pending.Minus(to.pending)).Plus(kept)
			j.goTo(d.placeOf(from.place, staying))
			j.add(lowered.Padded, d.placeOf(to.place, staying.Plus(sliced)), -1)
		}
	}
	j.goTo(d.placeOf(to.place, to.pending.Plus(kept)))
	if len(target.Copied) > 0 && !to.summed && (from.summed || !cutAlike) {
		j.add(lowered.Shared, j.at, -1)
	}
	if ratio := float64(source.Averaged.Size()) / float64(target.Averaged.Size()); ratio != 1 {
		j.add(lowered.Scaled, j.at, -1)
		j.legs[len(j.legs)-1].Scale = ratio
	}
	if reduced := target.Nonlinear.Minus(kept); len(reduced) > 0 {
		j.add(lowered.Weighed, j.at, d.gatherOfTerms(j.at, reduced, target.NonlinearOp))
	}
	return j.legs
}

// sumOfCopies adds a route with an all-reduce for each copied segment of a place.
func (d *deriver) sumOfCopies(place int32) int32 {
	p := d.table.Places[place]
	_, most := metered.Bounds(d.work, p.Layout)
	var steps []sharded.Step
	var groups []digit.Set
	for _, c := range d.table.Usage(place).Copied {
		shape := slices.Clone(most)
		shape[c.Dim] = c.Most
		bytes := cost.AllReduceBytes(p.DType.Bytes(digit.Product(shape)), c.Along.Size())
		steps = append(steps, sharded.Step{
			Kind: reshard.AllReduce, Reduce: distattr.Sum.String(), RecvBytes: bytes, LocalBytes: p.Bytes,
		})
		groups = append(groups, c.Along)
	}
	return d.table.AddRound(place, steps, groups)
}

// gatherOfTerms adds a route in which each rank gets the others' terms of a reduction.
func (d *deriver) gatherOfTerms(place int32, over digit.Set, op distattr.Reduce) int32 {
	bytes := d.table.Places[place].Bytes
	all := min(bytes, sharded.MaxBytes/over.Size()) * over.Size()
	step := sharded.Step{Kind: reshard.AllGather, Reduce: op.String(), RecvBytes: all - bytes, LocalBytes: all}
	return d.table.AddRound(place, []sharded.Step{step}, []digit.Set{over})
}
