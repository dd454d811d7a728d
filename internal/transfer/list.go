package transfer

import (
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/sources"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// AllRanks asks for the transfers of every rank.
const AllRanks = -1

// maxShared bounds the transfers that Received gives, counting a shared list each time.
const maxShared = 64 * sharded.MaxRanges

func noRank(rank int, from, to mesh.Mesh) error {
	return fmt.Errorf("rank %d %w: the source has ranks %s and the target %s",
		rank, flat.ErrNotFound, brief.IDs(from.IDsText(), 200), brief.IDs(to.IDsText(), 200))
}

// Tensor lists what a rank sends and receives to take one tensor from one layout to another.
func Tensor(
	work *budget.Meter, from, to *distattr.Layout, dtype program.DType, rank int,
) (*distattrv1.Reshard, error) {
	if dtype.Bits() == 0 {
		return nil, fmt.Errorf("transfers need a dtype of fixed width, not %q", dtype)
	}
	if !slices.Equal(from.Shape(), to.Shape()) {
		return nil, fmt.Errorf("the source has shape %v, but the target %v", from.Shape(), to.Shape())
	}
	_, sends := from.Mesh().Position(rank)
	_, receives := to.Mesh().Position(rank)
	if rank != AllRanks && !sends && !receives {
		return nil, noRank(rank, from.Mesh(), to.Mesh())
	}
	senders, errFrom := reshard.NewSenders(work, from)
	receivers, errTo := reshard.NewReceivers(work, to)
	if err := errors.Join(errFrom, errTo); err != nil {
		return nil, tooLarge(err)
	}
	mover := reshard.NewMover(work, senders, receivers, reshard.Whole(to.Shape()))
	list, err := mover.List(rank, sharded.MaxRanges)
	if err != nil {
		return nil, tooLarge(err)
	}
	o := reshard.Options{Bits: dtype.Bits()}
	msg := &distattrv1.Reshard{From: from.String(), To: to.String(), Transfers: list}
	msg.PeakBytes = max(o.LocalBytes(work, from), o.LocalBytes(work, to))
	mover.Missing(func(_ int, elements int64) { msg.RecvBytes = max(msg.RecvBytes, dtype.Bytes(elements)) })
	return msg, nil
}

// Exchanged lists what a rank sends and receives to fill all the target's tensors.
func Exchanged(work *budget.Meter, from, to Side, rank int) ([]*distattrv1.TensorTransfers, error) {
	l, err := newLister(work, from, to, rank, sources.Options{})
	if err != nil {
		return nil, err
	}
	all, err := l.all()
	if err != nil {
		return nil, err
	}
	if rank != AllRanks && to.Plan.StageOf(rank) < 0 && from.Plan.StageOf(rank) < 0 {
		return nil, noRank(rank, from.Plan.Meshes[0], to.Plan.Meshes[0])
	}
	return all, nil
}

// Received is Exchanged without the sends, and with a higher limit.
func Received(work *budget.Meter, from, to Side, rank int) ([]*distattrv1.TensorTransfers, error) {
	l, err := newLister(work, from, to, rank, sources.Options{})
	if err != nil {
		return nil, err
	}
	l.receivedOnly = true
	l.left = maxShared
	return l.all()
}

// A lister turns the parts of tensors into one rank's transfers.
type lister struct {
	*movers
	// parted holds why some tensors of the target must not be filled in the shardings that they have.
	parted map[int]error
	rank   int
	// receivedOnly leaves out sends.
	receivedOnly bool
	lists        map[string][]*distattrv1.Transfer
	// left bounds the transfers of all entries, and made counts those of the distinct lists.
	left, made int64
}

func newLister(work *budget.Meter, from, to Side, rank int, o sources.Options) (*lister, error) {
	m, err := newMovers(work, from, to, o)
	if err != nil {
		return nil, err
	}
	return &lister{
		movers:       m,
		parted:       m.partedWeights(),
		rank:         rank,
		receivedOnly: o.Carry,
		lists:        map[string][]*distattrv1.Transfer{},
		left:         sharded.MaxRanges,
	}, nil
}

// all lists every tensor of the target, and fails if one cannot be filled.
func (l *lister) all() (all []*distattrv1.TensorTransfers, err error) {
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
func (l *lister) appendLists(
	all []*distattrv1.TensorTransfers, i int, a *sources.Assembly,
) ([]*distattrv1.TensorTransfers, error) {
	for _, part := range a.Parts {
		l.work.Hold(budget.Transfers, 200+4*len(part.Dims))
		list, err := l.list(i, part)
		if err != nil {
			return nil, err
		}
		l.left -= int64(len(list))
		if l.left < 0 || l.made > sharded.MaxRanges {
			return nil, fmt.Errorf("%w: there are more than the limit of %d transfers; ask for one rank at a time",
				sharded.ErrTooLarge, sharded.MaxRanges)
		}
		// The answer has the list again for each entry that shares it.
		l.work.Spend(budget.Transfers, 200*len(list))
		target, source := &l.to.Tensors[i], &l.from.Tensors[part.Tensor]
		entry := &distattrv1.TensorTransfers{
			Tensor:      target.Name(),
			Dtype:       string(target.DType),
			Transfers:   list,
			Source:      source.Name(),
			SourceDtype: string(source.DType),
		}
		for _, d := range part.Dims {
			entry.SourceDims = append(entry.SourceDims, int32(d.Source))
		}
		all = append(all, entry)
	}
	return all, nil
}

func (l *lister) list(i int, part sources.Part) ([]*distattrv1.Transfer, error) {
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
	list, err := enumerate(l.rank, sharded.MaxRanges)
	if err == nil {
		l.lists[key] = list
		l.made += int64(len(list))
	}
	return list, err
}
