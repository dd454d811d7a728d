package plan

import (
	"context"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/explain"
)

// Explain says why a tensor is sharded as it is: for each axis that it uses, the
// shortest chain of ops by which that came from an annotation.
func (p *Plan) Explain(tensor string) (*Explanation, error) {
	return p.ExplainContext(context.Background(), tensor)
}

// ExplainContext is Explain, but gives up when ctx ends.
func (p *Plan) ExplainContext(ctx context.Context, tensor string) (_ *Explanation, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	v, err := p.frozen.Lookup(nil, tensor)
	if err != nil {
		return nil, err
	}
	return p.explainer(work).Tensor(v), nil
}

// ExplainCollective says why entry index of Collectives is needed.
func (p *Plan) ExplainCollective(index int) (*Explanation, error) {
	return p.ExplainCollectiveContext(context.Background(), index)
}

// ExplainCollectiveContext is ExplainCollective, but gives up when ctx ends.
func (p *Plan) ExplainCollectiveContext(ctx context.Context, index int) (e *Explanation, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	return p.explainer(work).Collective(index)
}

func (p *Plan) explainer(work *budget.Meter) *explain.Explainer {
	hasAttr := func(i int32) bool { return p.statedOpAttr(i) != nil }
	return &explain.Explainer{Work: work, Plan: p.frozen, HasStatedAttr: hasAttr}
}
