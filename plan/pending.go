package plan

import (
	"context"
	"errors"

	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

var errPending = errors.New("not built yet")

type inference struct{}
type completion struct {
	uncounted      int
	firstUncounted int32
}

var bufferKinds = []string{"activation", "copy", "scratch", "bucket"}

func (d *draft) infer() error { return d.bind() }
func (d *draft) complete() error {
	err := d.placeAsStated()
	f, g := d.frozen, d.graph.flat
	f.VarPulled, f.OpMeshes, f.OpImpls, f.ImplTypes = make([]uint32, len(g.Vars)), make([]int32, len(g.Ops)), make([]int32, len(g.Ops)), []string{"default"}
	for range g.Operands {
		f.OperandPlaces = append(f.OperandPlaces, -1)
	}
	return err
}
func (d *draft) addOptimizer() error { return nil }
func (d *draft) graphBuffers() []int { return nil }
func (d *draft) graphRegion(rankClass, []int, *distattrv1.FrozenStage, *distattrv1.Stage) error {
	return nil
}

// Evaluate plans each spec, several at a time. A spec that fails is a rejected candidate, not an error.
func (g *Graph) Evaluate(ctx context.Context, specs ...*Spec) ([]*Candidate, error) {
	return nil, errPending
}

// Sweep tries every factorisation of devices over spec's axes.
func (g *Graph) Sweep(ctx context.Context, spec *Spec, devices int) ([]*Candidate, error) {
	return nil, errPending
}

// Explain says why a tensor is sharded as it is.
func (p *Plan) Explain(tensor string) (*Explanation, error) { return nil, errPending }

// ExplainCollective says why entry index of Collectives is needed.
func (p *Plan) ExplainCollective(index int) (*Explanation, error) { return nil, errPending }
