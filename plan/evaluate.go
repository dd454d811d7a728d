package plan

import (
	"cmp"
	"context"
	"fmt"
	"runtime"

	"golang.org/x/sync/errgroup"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/summary"
)

// Evaluate plans each spec, several at a time, and returns their outcomes in
// order. A spec that fails or does not fit is a rejected candidate, not an error.
func (g *Graph) Evaluate(ctx context.Context, specs ...*Spec) ([]*Candidate, error) {
	candidates := make([]*Candidate, len(specs))
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for i, spec := range specs {
		if ctx.Err() != nil {
			break
		}
		group.Go(func() (err error) {
			// A panic here could not be recovered by the caller, and would end a server.
			defer func() {
				if p := recover(); p != nil {
					err = fmt.Errorf("internal error in planning candidate %d: %v", i, p)
				}
			}()
			candidates[i], err = g.evaluate(ctx, spec)
			return err
		})
	}
	if err := cmp.Or(group.Wait(), ctx.Err()); err != nil {
		return nil, err
	}
	return candidates, nil
}

func (g *Graph) evaluate(ctx context.Context, spec *Spec) (*Candidate, error) {
	ctx, release := budget.Scope(ctx)
	defer release()
	c := &Candidate{Spec: spec}
	p, err := g.Plan(ctx, spec)
	if budget.Exceeded(err) {
		return nil, err
	}
	if err != nil {
		c.Rejected = err.Error()
		return c, nil
	}
	c.Summary = p.Summary()
	c.Warnings = p.Warnings()
	c.Rejected = summary.Shortfall(c.Summary)
	return c, nil
}
