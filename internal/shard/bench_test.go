package shard_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/distattr/distattrd/internal/shard"
)

// BenchmarkGPURelayout fills one rank's 512 MiB of a weight that goes from
// [x, _] to [_, x]: within a GPU, from another, and as the two ends of a
// transfer between agents do it, without the network.
func BenchmarkGPURelayout(b *testing.B) {
	rows := 32768
	if testing.Short() {
		rows = 512
	}
	kind := fmt.Sprintf("bf16[%d,16384]", rows)
	old, next := shard.NewIndex(pair(b, kind, "[x, _]")), shard.NewIndex(pair(b, kind, "[_, x]"))
	lists, _, err := next.Plan.CarryFrom(b.Context(), old.Plan, 0)
	must(0, err)
	view := must(next.Shard("w", 0))
	var pieces []shard.Piece
	for _, transfer := range lists[0].Transfers {
		held := must(old.Shard("w", int(transfer.FromRank)))
		pieces = append(pieces, must(shard.Cut(lists[0], transfer, held, view, shard.MaxPiece))...)
	}
	gpus := gpuManagers(b)
	to, from := regionOn(gpus[0], view.Bytes), regionOn(gpus[0], view.Bytes)
	measure := func(name string, move func(*shard.Lane, shard.Piece) error) {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(view.Bytes)
			for b.Loop() {
				must(0, shard.Each(b.Context(), pieces, 1, func(_ context.Context, l *shard.Lane, run []shard.Piece) error {
					return move(l, run[0])
				}))
			}
		})
	}
	measure("within", func(l *shard.Lane, p shard.Piece) error { return l.Copy(to, from, p) })
	if len(gpus) > 1 {
		other := regionOn(gpus[1], view.Bytes)
		measure("across", func(l *shard.Lane, p shard.Piece) error { return l.Copy(to, other, p) })
	}
	measure("send", func(l *shard.Lane, p shard.Piece) error {
		_, err := l.Read(from, p.From())
		return err
	})
	measure("receive", func(l *shard.Lane, p shard.Piece) error { return l.Receive(to, p, func([]byte) error { return nil }) })
}
