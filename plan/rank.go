package plan

import (
	"context"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// maxRanges bounds the ranges or transfers in one answer.
const maxRanges = 1 << 22

// rangeBytes is about what a range takes as a message.
const rangeBytes = 128

// membership lists the meshes that hold a rank.
func (p *Plan) membership(rank int) []int32 {
	var in []int32
	for i, m := range p.meshes {
		if _, ok := m.Position(rank); ok {
			in = append(in, int32(i))
		}
	}
	return in
}

// membershipSteps returns about what membership costs.
func (p *Plan) membershipSteps() int { return 100 + len(p.meshes)*(20+10*p.meshes[0].NumAxes()) }

// stageOf returns the index of a rank's stage, or -1.
func (p *Plan) stageOf(rank int) int {
	in := p.membership(rank)
	return slices.IndexFunc(p.frozen.Stages, func(s *distattrv1.FrozenStage) bool { return slices.Equal(s.Meshes, in) })
}

func (p *Plan) noRank(rank int) error {
	return fmt.Errorf("rank %d %w: the ranks of mesh %s are %.200s", rank, ErrNotFound, p.meshes[0].AxesText(), p.meshes[0].IDsText())
}

// Rank returns the shard and offset of each persistent tensor that a process holds.
func (p *Plan) Rank(rank int) (*RankView, error) { return p.RankContext(context.Background(), rank) }

// RankContext is Rank, but gives up when ctx ends.
func (p *Plan) RankContext(ctx context.Context, rank int) (_ *RankView, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	index := p.stageOf(rank)
	if index < 0 {
		return nil, p.noRank(rank)
	}
	stage, figures := p.frozen.Stages[index], p.Summary().Stages[index]
	if p.holdsTooManyRanges(stage) {
		return nil, fmt.Errorf("%w: rank %d holds more than the limit of %d ranges", ErrTooLarge, rank, maxRanges)
	}
	view := &RankView{Rank: int32(rank), Stage: int32(index), Tensors: make([]*distattrv1.TensorView, len(stage.Vars)),
		VariableRegionBytes: figures.VariableRegionBytes, GraphRegionBytes: figures.GraphRegionBytes}
	tensors := make([]distattrv1.TensorView, len(stage.Vars))
	shards := make([]*distattrv1.Shard, len(p.places))
	for i, v := range stage.Vars {
		id := p.frozen.VarPlaces[v]
		pl := &p.places[id]
		if shards[id] == nil {
			work.Hold(budget.Answer, rangeBytes*int(pl.layout.RangeBound()))
			work.Spend(budget.Shardings, 50*int(pl.layout.RangeBound())*min(metered.Terms(pl.sharding.Dims...), 64))
			shard, _ := pl.layout.Shard(rank)
			shards[id] = shardProto(shard)
		}
		t, local, order := &tensors[i], shards[id].LocalShape, p.originalDims(v)
		t.Name, t.Role, t.Dtype, t.Offset, t.Bytes = p.name(v), p.role(v), string(pl.dtype), stage.Offsets[i], pl.dtype.Bytes(product(local))
		t.Shape, t.LocalShape, t.Dims = toOriginal(pl.shape, order), toOriginal(local, order), toOriginal(shards[id].Dims, order)
		t.Sharding, t.Aliases, t.Stored = p.shardingText(v), p.aliases(v), p.stored(v, local)
		view.Tensors[i] = t
	}
	return view, nil
}

func (p *Plan) holdsTooManyRanges(stage *distattrv1.FrozenStage) bool {
	var ranges int64
	for _, v := range stage.Vars {
		ranges += p.placeOf(v).layout.RangeBound()
	}
	return ranges > maxRanges
}

// shardingText returns v's sharding in the original dim order.
func (p *Plan) shardingText(v int32) string {
	pl, order := p.placeOf(v), p.originalDims(v)
	if len(order) == 0 {
		return p.frozen.Places[p.frozen.VarPlaces[v]].Sharding
	}
	return distattr.Sharding{Dims: toOriginal(pl.sharding.Dims, order), Partial: pl.sharding.Partial}.Text(p.meshes[pl.mesh])
}

// aliases returns the other names under which a checkpoint may hold v.
func (p *Plan) aliases(v int32) []string {
	if p.extra(v) != nil {
		return nil
	}
	source := p.variable(v)
	if source.OriginalName != "" && source.OriginalName != p.name(v) {
		return append([]string{source.OriginalName}, source.Aliases...)
	}
	return source.Aliases
}

// stored describes v as the graph has it, or is nil if that is no different.
func (p *Plan) stored(v int32, local []int64) *distattrv1.Stored {
	name, order := p.variable(v).Name, p.originalDims(v)
	if name == p.name(v) && len(order) == 0 {
		return nil
	}
	return &distattrv1.Stored{Name: name, OriginalDims: toInt32(order), LocalShape: local, Sharding: p.frozen.Places[p.frozen.VarPlaces[v]].Sharding}
}

func shardProto(s distattr.Shard) *distattrv1.Shard {
	msg := &distattrv1.Shard{Rank: int32(s.Rank), LocalShape: s.Shape(), Dims: make([]*distattrv1.DimRanges, len(s.Dims))}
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
	if l.RangeBound()*int64(l.Mesh().Size()) > 4*maxRanges {
		return nil, fmt.Errorf("%w: the shards of %s have more than the limit of %d ranges", ErrTooLarge, l, 4*maxRanges)
	}
	msg := &distattrv1.Shards{Mesh: l.Mesh().String(), Shape: l.Shape(), Sharding: l.String()}
	for _, s := range l.Shards() {
		msg.Shards = append(msg.Shards, shardProto(s))
	}
	return msg, nil
}

// Buffers lists the graph region of one of the summary's stages.
func (p *Plan) Buffers(stage int) ([]*Buffer, error) {
	if stage < 0 || stage >= len(p.frozen.Stages) {
		return nil, fmt.Errorf("stage %d %w: the plan has %d", stage, ErrNotFound, len(p.frozen.Stages))
	}
	s := p.frozen.Stages[stage]
	buffers := make([]*Buffer, len(s.BufferVars))
	var v, start int32
	for i := range buffers {
		v, start = v+s.BufferVars[i], start+s.BufferStarts[i]
		buffers[i] = &Buffer{Name: p.name(v), Kind: bufferKinds[s.BufferKinds[i]], Offset: s.BufferOffsets[i],
			Bytes: s.BufferBytes[i], Start: start, End: start + s.BufferLifetimes[i]}
	}
	return buffers, nil
}
