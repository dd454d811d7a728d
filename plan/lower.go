package plan

import (
	"context"
	"errors"
	"fmt"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/local"
	"github.com/distattr/distattrd/program"
)

// LowerOptions ask [Plan.LowerContext] for more than the plan file does.
type LowerOptions struct {
	// Backward derives a backward pass even if the plan file has no optimizer.
	Backward bool
	// InputGradients names the inputs that need a gradient too. Naming one implies Backward.
	InputGradients []string
}

// Lower returns what one process runs: its local ops and collectives, in order.
// The result shares some of its parts with p, and must not be changed.
func (p *Plan) Lower(rank int) (*RankProgram, error) {
	return p.LowerContext(context.Background(), rank, LowerOptions{})
}

// LowerContext is Lower with options, and gives up when ctx ends.
func (p *Plan) LowerContext(ctx context.Context, rank int, o LowerOptions) (_ *RankProgram, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	if !p.Completed() {
		return nil, errors.New("the program is stored as stated, so nothing says how its ops run; " +
			"push it with a plan file")
	}
	if _, err := p.stageOf(rank); err != nil {
		return nil, err
	}
	inputs, err := p.inputsNamed(work, o.InputGradients)
	if err != nil {
		return nil, err
	}
	code, err := p.lowerAgain(work, o.Backward || len(inputs) > 0, inputs)
	if err != nil {
		return nil, err
	}
	own, err := local.Program(work, code, rank)
	if err != nil {
		return nil, err
	}
	own.Spec, own.Warnings = p.Spec(), p.Warnings()
	if own.Backward {
		own.Warnings = withoutIdleKeys(own.Warnings)
	}
	return own, nil
}

func (p *Plan) inputsNamed(work *budget.Meter, names []string) (vars []int32, err error) {
	for _, name := range names {
		v, err := p.frozen.Lookup(work, name)
		if err != nil {
			return nil, err
		}
		if role := p.frozen.Role(v); role != program.Input.String() {
			return nil, fmt.Errorf("tensor %q is no input: its role is %s", name, role)
		}
		vars = append(vars, v)
	}
	return vars, nil
}
