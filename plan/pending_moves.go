package plan

import (
	"context"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// AllRanks asks for the transfers of every rank.
const AllRanks = -1

func (d *draft) checkSources() error { return nil }

// Diff says what changes from one plan to another, and how many bytes must move.
func Diff(ctx context.Context, from, to *Plan) (*distattrv1.Diff, error) { return nil, errPending }

// Transfers returns what one rank, or AllRanks, sends and receives to take a tensor from one layout to another.
func Transfers(ctx context.Context, from, to *distattr.Layout, dtype program.DType, rank int) (*distattrv1.Reshard, error) {
	return nil, errPending
}

// TransfersFrom returns what one rank, or AllRanks, sends and receives to fill p's parameters and buffers from those of source, through p's sources.
func (p *Plan) TransfersFrom(ctx context.Context, source *Plan, rank int) ([]*TensorTransfers, error) {
	return nil, errPending
}
