package plan

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sources"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// AllRanks asks for the transfers of every rank.
const AllRanks = -1

// Transfers returns what one rank, or AllRanks, sends and receives to take a
// tensor from one layout to another, on any mesh. A rank gets each element once
// (per term, if from is partial), and from itself if it holds it. RecvBytes is
// the busiest rank's, whichever rank asks.
func Transfers(ctx context.Context, from, to *distattr.Layout, dtype program.DType, rank int) (_ *distattrv1.Reshard, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	if dtype.Bits() == 0 {
		return nil, fmt.Errorf("transfers need a dtype of fixed width, not %q", dtype)
	}
	if !slices.Equal(from.Shape(), to.Shape()) {
		return nil, fmt.Errorf("the source has shape %v, but the target %v", from.Shape(), to.Shape())
	}
	_, sends := from.Mesh().Position(rank)
	if _, receives := to.Mesh().Position(rank); rank != AllRanks && !sends && !receives {
		return nil, fmt.Errorf("rank %d %w: the source has ranks %.200s and the target %.200s", rank, ErrNotFound, from.Mesh().IDsText(), to.Mesh().IDsText())
	}
	senders, err1 := reshard.NewSenders(work, from)
	receivers, err2 := reshard.NewReceivers(work, to)
	if err := errors.Join(err1, err2); err != nil {
		return nil, tooLarge(err)
	}
	mover := reshard.NewMover(work, senders, receivers, reshard.Whole(to.Shape()))
	list, err := mover.List(rank, maxRanges)
	if err != nil {
		return nil, tooLarge(err)
	}
	o := reshard.Options{Bits: dtype.Bits()}
	msg := &distattrv1.Reshard{From: from.String(), To: to.String(), Transfers: list, PeakBytes: max(o.LocalBytes(work, from), o.LocalBytes(work, to))}
	mover.Missing(func(_ int, elements int64) { msg.RecvBytes = max(msg.RecvBytes, dtype.Bytes(elements)) })
	return msg, nil
}

func tooLarge(err error) error {
	if errors.Is(err, reshard.ErrTooMany) {
		return fmt.Errorf("%w: %w", ErrTooLarge, err)
	}
	return err
}

// TransfersFrom returns what one rank, or AllRanks, sends and receives to fill
// p's persistent tensors from those of source, through the sources of both.
// Parameters must be covered exactly, or it fails whichever rank asks. Buffers,
// declared tensors and optimiser state are filled if source has them; constants
// and gradients never are. What no transfer covers of a padded tensor is zero.
//
// Every rank gets the same entries in the same order, some with no transfers.
// Entries whose layouts are equal share one list.
func (p *Plan) TransfersFrom(ctx context.Context, source *Plan, rank int) (_ []*TensorTransfers, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	l, err := newLister(work, source, p, rank, sources.Options{})
	if err != nil {
		return nil, err
	}
	all, err := l.all()
	if err != nil {
		return nil, err
	}
	if rank != AllRanks && p.stageOf(rank) < 0 && source.stageOf(rank) < 0 {
		return nil, fmt.Errorf("rank %d %w: the source has ranks %.200s and the target %.200s", rank, ErrNotFound, source.Mesh().IDsText(), p.Mesh().IDsText())
	}
	return all, nil
}

// LoadFrom is TransfersFrom for a caller that reads the source itself, as from a
// checkpoint. The lists hold only what rank receives, and one that entries share
// counts once towards the limit, so it may be far too much to send.
func (p *Plan) LoadFrom(ctx context.Context, source *Plan, rank int) (_ []*TensorTransfers, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	l, err := newLister(work, source, p, rank, sources.Options{})
	if err != nil {
		return nil, err
	}
	l.receivedOnly, l.left = true, maxShared
	return l.all()
}

// maxShared bounds the transfers of LoadFrom, counting a shared list each time.
const maxShared = 64 * maxRanges

// A lister turns the parts of tensors into one rank's transfers.
type lister struct {
	*movers
	matcher *sources.Matcher
	// parted holds why some tensors of the target must not be filled as they lie.
	parted map[int]error
	rank   int
	// receivedOnly leaves out sends.
	receivedOnly bool
	lists        map[string][]*Transfer
	// left bounds the transfers of all entries, and made counts those of the distinct lists.
	left, made int64
}

func newLister(work *budget.Meter, from, to *Plan, rank int, o sources.Options) (*lister, error) {
	m, err := newMovers(work, from, to)
	if err != nil {
		return nil, err
	}
	m.dropPartial = o.Carry
	matcher, err := sources.NewMatcher(work.Context(), m.from.Model, m.to.Model, o)
	if err != nil {
		return nil, err
	}
	return &lister{movers: m, matcher: matcher, parted: partedWeights(work, m.from, m.to, matcher), rank: rank,
		receivedOnly: o.Carry, lists: map[string][]*Transfer{}, left: maxRanges}, nil
}

// all lists every tensor of the target, and fails if one cannot be filled.
func (l *lister) all() (all []*TensorTransfers, err error) {
	for i, t := range l.to.Tensors {
		a, err := l.find(i)
		if err == nil && a != nil {
			all, err = l.appendLists(all, i, a)
		}
		if err != nil {
			return nil, fmt.Errorf("tensor %q: %w", t.Name(), tooLarge(err))
		}
	}
	return all, nil
}

// find is the matcher's, but refuses a quantised weight that the target parts from its scales.
func (l *lister) find(i int) (*sources.Assembly, error) {
	a, err := l.matcher.Find(i)
	if a != nil && l.parted[i] != nil {
		return nil, l.parted[i]
	}
	return a, err
}

// appendLists appends an entry for each part of the target's tensor i.
func (l *lister) appendLists(all []*TensorTransfers, i int, a *sources.Assembly) ([]*TensorTransfers, error) {
	for _, part := range a.Parts {
		l.work.Hold(budget.Transfers, 200+4*len(part.Dims))
		list, err := l.list(i, part)
		if err != nil {
			return nil, err
		}
		l.left -= int64(len(list))
		if l.left < 0 || l.made > maxRanges {
			return nil, fmt.Errorf("%w: there are more than the limit of %d transfers; ask for one rank at a time", ErrTooLarge, maxRanges)
		}
		// The answer has the list again for each entry that shares it.
		l.work.Spend(budget.Transfers, 200*len(list))
		target, source := &l.to.Tensors[i], &l.from.Tensors[part.Tensor]
		entry := &TensorTransfers{Tensor: target.Name(), Dtype: string(target.DType), Transfers: list,
			Source: source.Name(), SourceDtype: string(source.DType)}
		for _, d := range part.Dims {
			entry.SourceDims = append(entry.SourceDims, int32(d.Source))
		}
		all = append(all, entry)
	}
	return all, nil
}

func (l *lister) list(i int, part sources.Part) ([]*Transfer, error) {
	key := l.key(i, part)
	if list, ok := l.lists[key]; ok {
		return list, nil
	}
	mover, err := l.mover(i, part)
	if err != nil {
		return nil, err
	}
	enumerate := mover.List
	if l.receivedOnly {
		enumerate = mover.Received
	}
	list, err := enumerate(l.rank, maxRanges)
	if err == nil {
		l.lists[key] = list
		l.made += int64(len(list))
	}
	return list, err
}

// movers indexes each distinct layout of two plans once.
type movers struct {
	work      *budget.Meter
	from, to  *model
	senders   map[string]*reshard.Senders
	receivers map[string]*reshard.Receivers
	// dropPartial treats the terms of a partial tensor as replicas.
	dropPartial bool
}

func newMovers(work *budget.Meter, from, to *Plan) (*movers, error) {
	source, err := from.sourcesModel(work)
	if err != nil {
		return nil, err
	}
	target, err := to.sourcesModel(work)
	if err != nil {
		return nil, err
	}
	return &movers{work: work, from: source, to: target, senders: map[string]*reshard.Senders{}, receivers: map[string]*reshard.Receivers{}}, nil
}

// layoutKey appends what determines the layout of tensor i in its original dim order.
func (m *model) layoutKey(key []byte, i int) []byte {
	v := m.vars[i]
	order := m.plan.originalDims(v)
	key = binary.AppendUvarint(key, uint64(m.plan.frozen.VarPlaces[v]))
	key = binary.AppendUvarint(key, uint64(len(order)))
	for _, dim := range order {
		key = binary.AppendUvarint(key, uint64(dim))
	}
	return key
}

// key is equal for parts that need the same transfers.
func (m *movers) key(i int, part sources.Part) string {
	m.work.Spend(budget.Transfers, 300+50*len(part.Dims))
	key := m.to.layoutKey(make([]byte, 0, 64), i)
	key = m.from.layoutKey(key, part.Tensor)
	return string(part.AppendKey(key))
}

func (m *movers) mover(i int, part sources.Part) (*reshard.Mover, error) {
	senders, err := indexed(m.work, m.senders, m.from, part.Tensor, m.dropPartial, reshard.NewSenders)
	if err != nil {
		return nil, err
	}
	receivers, err := indexed(m.work, m.receivers, m.to, i, m.dropPartial, reshard.NewReceivers)
	return reshard.NewMover(m.work, senders, receivers, part.Window), err
}

func indexed[T any](work *budget.Meter, cache map[string]*T, m *model, i int, dropPartial bool, index func(*budget.Meter, *distattr.Layout) (*T, error)) (*T, error) {
	key := string(m.layoutKey(nil, i))
	if cache[key] != nil {
		return cache[key], nil
	}
	l, err := m.plan.originalLayout(m.vars[i])
	if err == nil && dropPartial {
		l, err = distattr.NewLayout(l.Mesh(), l.Shape(), distattr.Sharding{Dims: l.Sharding().Dims})
	}
	if err == nil {
		cache[key], err = index(work, l)
	}
	return cache[key], err
}
