package plan

import (
	"context"
	"fmt"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/sharded"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// rangeBytes is about what a range takes as a message.
const rangeBytes = 128

// Rank returns the shard and offset of each persistent tensor that a process holds.
func (p *Plan) Rank(rank int) (*RankView, error) { return p.RankContext(context.Background(), rank) }

// RankContext is Rank, but gives up when ctx ends.
func (p *Plan) RankContext(ctx context.Context, rank int) (_ *RankView, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	f := p.frozen
	stage, err := p.stageOf(rank)
	if err != nil {
		return nil, err
	}
	regions, figures := &f.Regions[stage], f.Summary.Stages[stage]
	var ranges int64
	for _, v := range regions.Vars {
		ranges += f.PlaceOf(v).Layout.RangeBound()
	}
	if ranges > sharded.MaxRanges {
		return nil, fmt.Errorf("%w: rank %d holds more than the limit of %d ranges",
			ErrTooLarge, rank, sharded.MaxRanges)
	}
	view := &RankView{
		Rank:                int32(rank),
		Stage:               int32(stage),
		Tensors:             make([]*distattrv1.TensorView, len(regions.Vars)),
		VariableRegionBytes: figures.VariableRegionBytes,
		GraphRegionBytes:    figures.GraphRegionBytes,
	}
	// One allocation holds all the tensors, and those of one place share their shard.
	tensors := make([]distattrv1.TensorView, len(regions.Vars))
	shards := make([]*distattrv1.Shard, len(f.Places))
	for i, v := range regions.Vars {
		id := f.VarPlaces[v]
		if shards[id] == nil {
			shards[id] = shardOf(work, &f.Places[id], rank)
		}
		view.Tensors[i] = &tensors[i]
		view.Tensors[i].Offset = regions.Offsets[i]
		p.describeShard(view.Tensors[i], v, shards[id])
	}
	return view, nil
}

func (p *Plan) stageOf(rank int) (int, error) {
	stage := p.frozen.StageOf(rank)
	if stage < 0 {
		return 0, fmt.Errorf("rank %d %w: the ranks of mesh %s are %s",
			rank, ErrNotFound, p.Mesh().AxesText(), brief.IDs(p.Mesh().IDsText(), 200))
	}
	return stage, nil
}

func shardOf(work *budget.Meter, at *sharded.Place, rank int) *distattrv1.Shard {
	ranges := int(at.Layout.RangeBound())
	work.Hold(budget.Answer, rangeBytes*ranges)
	work.Spend(budget.Shardings, 50*ranges*min(metered.Terms(at.Sharding.Dims...), 64))
	shard, _ := at.Layout.Shard(rank)
	return shardMessage(shard)
}

// describeShard fills in all but the offset of tensor v's view, in the original dim order.
func (p *Plan) describeShard(view *distattrv1.TensorView, v int32, shard *distattrv1.Shard) {
	f := p.frozen
	at, order := f.PlaceOf(v), f.OriginalDims(v)
	view.Name = f.Name(v)
	view.Role = f.Role(v)
	view.Dtype = string(at.DType)
	view.Bytes = at.DType.Bytes(digit.Product(shard.LocalShape))
	view.Shape = flat.ToOriginal(at.Shape, order)
	view.LocalShape = flat.ToOriginal(shard.LocalShape, order)
	view.Dims = flat.ToOriginal(shard.Dims, order)
	view.Sharding = f.ShardingText(v)
	view.Aliases = f.Aliases(v)
	view.Stored = p.stored(v, shard.LocalShape)
}

func shardMessage(s distattr.Shard) *distattrv1.Shard {
	msg := &distattrv1.Shard{Rank: int32(s.Rank), LocalShape: s.Shape()}
	msg.Dims = make([]*distattrv1.DimRanges, len(s.Dims))
	for i, ranges := range s.Dims {
		msg.Dims[i] = &distattrv1.DimRanges{}
		for _, r := range ranges {
			msg.Dims[i].Ranges = append(msg.Dims[i].Ranges, &distattrv1.Range{Start: r.Start, Stop: r.Stop})
		}
	}
	return msg
}

// Shards lists every rank's shard of a layout, as a message.
func Shards(l *distattr.Layout) (*distattrv1.Shards, error) {
	const limit = 4 * sharded.MaxRanges
	if l.RangeBound()*int64(l.Mesh().Size()) > limit {
		return nil, fmt.Errorf("%w: the shards of %s have more than the limit of %d ranges", ErrTooLarge, l, limit)
	}
	msg := &distattrv1.Shards{Mesh: l.Mesh().String(), Shape: l.Shape(), Sharding: l.String()}
	for _, s := range l.Shards() {
		msg.Shards = append(msg.Shards, shardMessage(s))
	}
	return msg, nil
}
