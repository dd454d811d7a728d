package plan

import (
	"context"
	"fmt"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/cost"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/inventory"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/internal/transfer"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// AllRanks asks for the transfers of every rank.
const AllRanks = transfer.AllRanks

// Reshard returns the collectives that take a tensor from one layout to another
// with the fewest bytes received. maxPeak caps the local tensor's bytes at
// every point, unless it is 0. Between meshes, one of the steps is a send.
func Reshard(
	ctx context.Context, from, to *distattr.Layout, dtype program.DType, maxPeak int64,
) (_ *distattrv1.Reshard, err error) {
	if dtype.Bits() == 0 || maxPeak < 0 {
		return nil, fmt.Errorf("a reshard needs a dtype of fixed width and a cap of 0 or more, not %q and %d",
			dtype, maxPeak)
	}
	work := budget.Open(ctx)
	defer work.Close(&err)
	options := reshard.Options{Bits: dtype.Bits(), MaxPeak: maxPeak, Borrow: true}
	r, err := sharded.NewRoute(work, from, to, options, cost.Model{})
	if err != nil {
		return nil, err
	}
	return frozen.RouteMessage(r), nil
}

// Transfers returns what one rank, or AllRanks, sends and receives to take a
// tensor from one layout to another, on any mesh. A rank gets each element once
// (per term, if from is partial), and from itself if it holds it. RecvBytes is
// the busiest rank's, whichever rank asks.
func Transfers(
	ctx context.Context, from, to *distattr.Layout, dtype program.DType, rank int,
) (_ *distattrv1.Reshard, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	return transfer.Tensor(work, from, to, dtype, rank)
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
	from, to, err := sides(work, source, p)
	if err != nil {
		return nil, err
	}
	return transfer.Exchanged(work, from, to, rank)
}

// LoadFrom is TransfersFrom for a caller that reads the source itself, as from a
// checkpoint. The lists hold only what rank receives, and one that entries share
// counts once towards the limit, so it may be far too much to send.
func (p *Plan) LoadFrom(ctx context.Context, source *Plan, rank int) (_ []*TensorTransfers, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	from, to, err := sides(work, source, p)
	if err != nil {
		return nil, err
	}
	return transfer.Received(work, from, to, rank)
}

// CarryFrom is TransfersFrom for a new version p that is filled from the memory
// of a running one, or from a saved copy of that memory. It differs as follows.
//
//   - The lists hold only what rank receives. A rank that p lacks receives nothing.
//   - They cover all that workers may have written: also gradients, constants
//     that are surely the same, and tensors that both plans ignore.
//   - A tensor whose layout is unchanged goes from each rank to itself, even if
//     it is partial. No transfer has a reduction.
//   - Where two dtypes differ, a plain cast of each element is right.
//   - A tensor that running cannot supply has no list, and is a key of rest.
//     Its value is nil if a checkpoint need not supply it either. It is the
//     reason otherwise, and also where running has the elements but they cannot
//     be taken safely.
func (p *Plan) CarryFrom(
	ctx context.Context, running *Plan, rank int,
) (lists []*TensorTransfers, rest map[string]error, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	from, to, err := sides(work, running, p)
	if err != nil {
		return nil, nil, err
	}
	return transfer.Carry(work, from, to, rank, func() bool { return p.graph.sameProgram(running.graph) })
}

// Diff says what changes from one plan to another, how many bytes must move
// between ranks, and how much memory a rank needs while it holds both.
// Persistent tensors match by name, or through their sources. One that is
// cast travels in the narrower dtype, unless it has yet to be reduced.
func Diff(ctx context.Context, from, to *Plan) (_ *distattrv1.Diff, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	before, after, err := sides(work, from, to)
	if err != nil {
		return nil, err
	}
	return transfer.Diff(work, before, after)
}

func sides(work *budget.Meter, source, target *Plan) (from, to transfer.Side, err error) {
	from, err = source.side(work)
	if err == nil {
		to, err = target.side(work)
	}
	return from, to, err
}

func (p *Plan) side(work *budget.Meter) (transfer.Side, error) {
	if p.inventory.Load() == nil {
		rules, err := planfile.SourceRules(work, p.Spec())
		if err != nil {
			return transfer.Side{}, err
		}
		held, err := inventory.New(work, &p.frozen.Tensors, rules, p.Spec().Fsdp)
		if err != nil {
			return transfer.Side{}, err
		}
		p.inventory.CompareAndSwap(nil, held)
	}
	return transfer.Side{Plan: p.frozen, Inventory: p.inventory.Load()}, nil
}
