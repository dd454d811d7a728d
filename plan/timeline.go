package plan

import (
	"context"
	"errors"

	"github.com/distattr/distattrd/internal/budget"
)

// Timeline predicts one step in detail: each stage's passes, and the kernels and collectives in those.
// The plan file must have a cluster. Unlike the summary, it is not stored, so a later release may predict otherwise.
func (p *Plan) Timeline(ctx context.Context) (_ *Timeline, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	if p.Summary().Prediction == nil {
		return nil, errors.New("the plan has no predicted time; that needs a model's graph, " +
			"and a line in the plan file such as cluster: {gpu: H100}")
	}
	return p.simulateAgain(work)
}
