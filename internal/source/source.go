// Package source fills ranks' memory from the three places where weights can
// be: a checkpoint, this agent's own ranks, and another agent's.
package source

import (
	"context"
	"fmt"

	"github.com/distattr/distattrd/internal/peer"
	"github.com/distattr/distattrd/internal/shard"
	"github.com/distattr/distattrd/internal/weights"
	"github.com/distattr/distattrd/plan"
	pb "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Source supplies shards.
type Source interface {
	// Fill writes what is wanted into the ranks' memory. After an error the
	// wanted shards hold unspecified bytes.
	Fill(ctx context.Context, into Targets, wants []Want, progress *weights.Progress) error
}

// Targets is the memory that is being filled, by rank.
type Targets map[int]*shard.Region

// A Want is some of one rank's shard of a tensor.
type Want struct {
	Rank   int
	Tensor *pb.TensorView
	// Box is set for a source that is memory. A checkpoint fills whole shards.
	Box *Box
}

// A Box is one transfer of a list, and the shard that is to send it.
type Box struct {
	List     *plan.TensorTransfers
	Transfer *plan.Transfer
	Rank     int
	Tensor   *pb.TensorView
}

// A move is a piece on its way between two ranks.
type move struct {
	shard.Piece
	from, to int
}

func (t Targets) cut(wants []Want) ([]move, error) {
	var moves []move
	for _, w := range wants {
		pieces, err := shard.Cut(w.Box.List, w.Box.Transfer, w.Box.Tensor, w.Tensor, t[w.Rank].PieceLimit())
		if err != nil {
			return nil, err
		}
		for _, p := range pieces {
			moves = append(moves, move{p, w.Box.Rank, w.Rank})
		}
	}
	return moves, nil
}

// Ranks is a source in this process: an agent's own memory, or a save's files.
type Ranks map[int]shard.Memory

// movesPerRun keeps a lane on neighbouring pieces.
const movesPerRun = 32

// Fill copies boxes.
func (r Ranks) Fill(ctx context.Context, into Targets, wants []Want, progress *weights.Progress) error {
	moves, err := into.cut(wants)
	if err != nil {
		return err
	}
	return shard.Each(ctx, moves, movesPerRun, func(_ context.Context, lane *shard.Lane, run []move) error {
		for _, m := range run {
			if err := lane.Copy(into[m.to], r[m.from], m.Piece); err != nil {
				return err
			}
			progress.Read.Add(m.From().Size())
			progress.Written.Add(m.To().Size())
		}
		return nil
	})
}

// A Peer is another agent.
type Peer struct {
	// Name is for errors.
	Name   string
	Client *peer.Client
}

// movesPerRequest makes the wait between two requests a small part of the whole.
const movesPerRequest = 256

// Fill fetches boxes, over several connections at once.
func (p Peer) Fill(ctx context.Context, into Targets, wants []Want, progress *weights.Progress) error {
	moves, err := into.cut(wants)
	if err != nil {
		return err
	}
	err = shard.Each(ctx, moves, movesPerRequest, func(ctx context.Context, lane *shard.Lane, run []move) error {
		blocks := make([]peer.Block, len(run))
		for i, m := range run {
			blocks[i] = peer.Block{Rank: m.from, Block: m.From()}
		}
		return p.Client.Read(ctx, blocks, func(i int, fill func([]byte) error) error {
			progress.Read.Add(blocks[i].Size())
			progress.Written.Add(run[i].To().Size())
			return lane.Receive(into[run[i].to], run[i].Piece, fill)
		})
	})
	if err != nil {
		return fmt.Errorf("reading from %s: %w", p.Name, err)
	}
	return nil
}

// Zeros is the source of what nothing else supplies, for memory that has been used.
type Zeros struct{}

// Fill clears whole shards.
func (Zeros) Fill(ctx context.Context, into Targets, wants []Want, _ *weights.Progress) error {
	return shard.Each(ctx, wants, 1, func(_ context.Context, lane *shard.Lane, run []Want) error {
		w := run[0]
		for _, p := range shard.Whole(0, w.Tensor.Offset, w.Tensor.Bytes, into[w.Rank].PieceLimit()) {
			err := lane.Receive(into[w.Rank], p, func(packed []byte) error {
				clear(packed)
				return nil
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
}
