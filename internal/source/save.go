package source

import (
	"context"
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/plan"
)

// addBoxes finds where a save's files store each shard of p.
func (l *Loader) addBoxes(ctx context.Context, p *plan.Plan, views []*plan.RankView) error {
	save, index := l.checkpoint.save, shard.NewIndex(p)
	for _, view := range views {
		rank := int(view.Rank)
		lists, rest, err := p.CarryFrom(ctx, save.Plan, rank)
		if err != nil {
			return err
		}
		for _, name := range slices.Sorted(maps.Keys(rest)) {
			if rest[name] != nil && index.Tensor(name).GetRole() != shard.Gradient {
				return rest[name]
			}
		}
		for _, list := range lists {
			tensor, absent := index.Shard(list.Tensor, rank)
			if absent != nil && len(list.Transfers) > 0 {
				return absent
			}
			if absent != nil || !save.Has(list.Source) {
				continue
			}
			// A shard that is all padding has no box, and is filled all the same.
			key := shardKey{rank, list.Tensor}
			if l.shards[key] == nil {
				l.shards[key] = &load{boxes: []Want{}}
			}
			for _, transfer := range list.Transfers {
				holder, from, err := save.Shard(list.Source, int(transfer.FromRank))
				if err != nil {
					return err
				}
				box := &Box{List: list, Transfer: transfer, Rank: holder, Tensor: from}
				l.shards[key].boxes = append(l.shards[key].boxes, Want{rank, tensor, box})
			}
		}
	}
	return nil
}
