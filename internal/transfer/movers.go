// Package transfer works out how one plan's persistent tensors are filled from
// another's: the point-to-point lists, and what changes between the two.
package transfer

import (
	"errors"
	"fmt"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/inventory"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/sources"
)

// A Side is the source or the target of transfers.
type Side struct {
	Plan *frozen.Plan
	*inventory.Inventory
}

// movers indexes each distinct layout of two plans once.
type movers struct {
	work      *budget.Meter
	from, to  Side
	matcher   *sources.Matcher
	senders   map[string]*reshard.Senders
	receivers map[string]*reshard.Receivers
	// dropPartial treats the terms of a partial tensor as replicas.
	dropPartial bool
}

func newMovers(work *budget.Meter, from, to Side, o sources.Options) (*movers, error) {
	matcher, err := sources.NewMatcher(work.Context(), from.Model, to.Model, o)
	if err != nil {
		return nil, err
	}
	return &movers{
		work:        work,
		from:        from,
		to:          to,
		matcher:     matcher,
		senders:     map[string]*reshard.Senders{},
		receivers:   map[string]*reshard.Receivers{},
		dropPartial: o.Carry,
	}, nil
}

// key is equal for parts, of the target's tensor i, that need the same transfers.
func (m *movers) key(i int, part sources.Part) string {
	m.work.Spend(budget.Transfers, 300+50*len(part.Dims))
	key := m.to.AppendLayoutKey(make([]byte, 0, 64), i)
	key = m.from.AppendLayoutKey(key, part.Tensor)
	return string(part.AppendKey(key))
}

func (m *movers) mover(i int, part sources.Part) (*reshard.Mover, error) {
	senders, err := indexed(m, m.senders, m.from, part.Tensor, reshard.NewSenders)
	if err != nil {
		return nil, err
	}
	receivers, err := indexed(m, m.receivers, m.to, i, reshard.NewReceivers)
	return reshard.NewMover(m.work, senders, receivers, part.Window), err
}

type indexer[T any] func(*budget.Meter, *distattr.Layout) (*T, error)

// indexed returns the index of a side's tensor i, which it makes and caches if need be.
func indexed[T any](m *movers, cache map[string]*T, side Side, i int, index indexer[T]) (*T, error) {
	key := string(side.AppendLayoutKey(nil, i))
	if cache[key] != nil {
		return cache[key], nil
	}
	l, err := side.Layout(i)
	if err == nil && m.dropPartial {
		l, err = distattr.NewLayout(l.Mesh(), l.Shape(), distattr.Sharding{Dims: l.Sharding().Dims})
	}
	if err == nil {
		cache[key], err = index(m.work, l)
	}
	return cache[key], err
}

// tooLarge makes a list that is over its limit wrap sharded.ErrTooLarge.
func tooLarge(err error) error {
	if errors.Is(err, reshard.ErrTooMany) {
		return fmt.Errorf("%w: %w", sharded.ErrTooLarge, err)
	}
	return err
}
