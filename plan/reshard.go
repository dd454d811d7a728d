package plan

import (
	"context"
	"fmt"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// Reshard returns the collectives that take a tensor from one layout to another
// with the fewest bytes received. maxPeak caps the local tensor's bytes at
// every point, unless it is 0. Between meshes, one of the steps is a send.
func Reshard(ctx context.Context, from, to *distattr.Layout, dtype program.DType, maxPeak int64) (_ *distattrv1.Reshard, err error) {
	if dtype.Bits() == 0 || maxPeak < 0 {
		return nil, fmt.Errorf("a reshard needs a dtype of fixed width and a cap of 0 or more, not %q and %d", dtype, maxPeak)
	}
	work := budget.Open(ctx)
	defer work.Close(&err)
	msg, _, err := planReshard(work, from, to, reshard.Options{Bits: dtype.Bits(), MaxPeak: maxPeak, Borrow: true})
	return msg, err
}

func planReshard(work *budget.Meter, from, to *distattr.Layout, o reshard.Options) (*distattrv1.Reshard, []reshard.Step, error) {
	steps, err := reshard.Plan(work.Context(), from, to, o)
	if err != nil {
		return nil, nil, fmt.Errorf("from %s to %s: %w", from, to, err)
	}
	msg := &distattrv1.Reshard{From: from.String(), To: to.String(), PeakBytes: o.LocalBytes(work, from)}
	for _, s := range steps {
		step := &distattrv1.Step{Kind: s.Kind.String(), Sharding: s.Sharding.Text(s.Mesh), RecvBytes: s.Recv, GroupSize: int32(s.Group), LocalBytes: s.Local}
		for _, p := range s.Parts {
			step.Axes = append(step.Axes, p.Text(s.Mesh))
		}
		switch s.Kind {
		case reshard.AllReduce, reshard.ReduceScatter:
			step.Reduce = s.Reduce.String()
		case reshard.Send:
			metered.Mesh(work, s.Mesh)
			step.ToMesh = s.Mesh.String()
		}
		msg.Steps, msg.RecvBytes, msg.PeakBytes = append(msg.Steps, step), msg.RecvBytes+s.Recv, max(msg.PeakBytes, s.Local)
	}
	return msg, steps, nil
}
