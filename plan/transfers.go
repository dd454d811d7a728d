package plan

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// AllRanks asks for the transfers of every rank.
const AllRanks = -1

// Transfers returns what one rank, or AllRanks, sends and receives to take a
// tensor from one layout to another, on any mesh. A rank gets each element once
// (per term, if from is partial), and from itself if it holds it. RecvBytes is
// the busiest rank's, whichever rank asks.
func Transfers(ctx context.Context, from, to *distattr.Layout, dtype program.DType, rank int) (*distattrv1.Reshard, error) {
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
	senders, err1 := reshard.NewSenders(from)
	receivers, err2 := reshard.NewReceivers(to)
	if err := errors.Join(err1, err2); err != nil {
		return nil, tooLarge(err)
	}
	mover := reshard.NewMover(senders, receivers, reshard.Whole(len(to.Shape())))
	list, err := mover.List(ctx, rank, maxRanges)
	if err != nil {
		return nil, tooLarge(err)
	}
	o := reshard.Options{Bits: dtype.Bits()}
	msg := &distattrv1.Reshard{From: from.String(), To: to.String(), Transfers: list, PeakBytes: max(o.LocalBytes(from), o.LocalBytes(to))}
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
// p's persistent tensors from those of source, through p's sources. Parameters
// must be covered exactly, or it fails whichever rank asks. Buffers, declared
// tensors and optimiser state are filled if source has them; constants and
// gradients never are.
//
// Every rank gets the same entries in the same order, some with no transfers.
// Entries whose layouts are equal share one list.
func (p *Plan) TransfersFrom(ctx context.Context, source *Plan, rank int) ([]*TensorTransfers, error) {
	m, err := newMapper(ctx, source, p)
	if err != nil {
		return nil, err
	}
	movers, lists := newMovers(source, p), map[string][]*Transfer{}
	var all []*TensorTransfers
	budget := int64(maxRanges)
	for _, v := range p.persistent() {
		if !p.transferable(v) {
			continue
		}
		a, err := m.find(v)
		if err != nil {
			return nil, err
		}
		for i := 0; a != nil && i < len(a.parts); i++ {
			part := a.parts[i]
			key := movers.key(v, part)
			list, ok := lists[key]
			if !ok {
				mover, err := movers.mover(v, part)
				if err == nil {
					list, err = mover.List(ctx, rank, maxRanges)
				}
				if err != nil {
					return nil, fmt.Errorf("tensor %q: %w", p.name(v), tooLarge(err))
				}
				lists[key] = list
			}
			if budget -= int64(len(list)); budget < 0 {
				return nil, fmt.Errorf("%w: there are more than the limit of %d transfers; ask for one rank at a time", ErrTooLarge, maxRanges)
			}
			all = append(all, &TensorTransfers{Tensor: p.name(v), Source: source.name(part.v), SourceDims: toInt32(part.window.SourceDims),
				Dtype: string(p.placeOf(v).dtype), SourceDtype: string(source.placeOf(part.v).dtype), Transfers: list})
		}
	}
	if rank != AllRanks && p.stageOf(rank) < 0 && source.stageOf(rank) < 0 {
		return nil, fmt.Errorf("rank %d %w: the source has ranks %.200s and the target %.200s", rank, ErrNotFound, source.Mesh().IDsText(), p.Mesh().IDsText())
	}
	if err := m.checkShadowed(); err != nil {
		return nil, err
	}
	return all, nil
}

// transferable reports whether v has contents that another plan could supply.
func (p *Plan) transferable(v int32) bool {
	pl, role := p.placeOf(v), p.role(v)
	return pl.layout != nil && pl.dtype.Bits() > 0 && role != roleGradient && role != program.Const.String()
}

// movers indexes each distinct layout of two plans once.
type movers struct {
	from, to  *Plan
	senders   map[string]*reshard.Senders
	receivers map[string]*reshard.Receivers
}

func newMovers(from, to *Plan) *movers {
	return &movers{from, to, map[string]*reshard.Senders{}, map[string]*reshard.Receivers{}}
}

// layoutKey appends what determines v's layout in its original dim order.
func (p *Plan) layoutKey(key []byte, v int32) []byte {
	order := p.originalDims(v)
	key = binary.AppendUvarint(binary.AppendUvarint(key, uint64(p.frozen.VarPlaces[v])), uint64(len(order)))
	for _, dim := range order {
		key = binary.AppendUvarint(key, uint64(dim))
	}
	return key
}

// key is equal for parts that need the same transfers.
func (m *movers) key(v int32, part sourcePart) string {
	key := m.from.layoutKey(m.to.layoutKey(make([]byte, 0, 64), v), part.v)
	for dim, start := range part.window.Start {
		key = binary.AppendVarint(binary.AppendVarint(key, start), int64(part.window.SourceDims[dim]))
	}
	return string(key)
}

func (m *movers) mover(v int32, part sourcePart) (*reshard.Mover, error) {
	senders, err := indexed(m.senders, m.from, part.v, reshard.NewSenders)
	if err != nil {
		return nil, err
	}
	receivers, err := indexed(m.receivers, m.to, v, reshard.NewReceivers)
	return reshard.NewMover(senders, receivers, part.window), err
}

func indexed[T any](cache map[string]*T, p *Plan, v int32, index func(*distattr.Layout) (*T, error)) (*T, error) {
	key := string(p.layoutKey(nil, v))
	if cache[key] != nil {
		return cache[key], nil
	}
	l, err := p.originalLayout(v)
	if err == nil {
		cache[key], err = index(l)
	}
	return cache[key], err
}
