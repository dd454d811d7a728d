package plan

import (
	"bytes"
	"fmt"

	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/program"
)

// Parts returns the plan as bytes that FromParts restores without planning
// again. The first part is the submitted program, which plans of one Graph
// share. The parts must not be changed.
func (p *Plan) Parts() ([][]byte, error) {
	graph, err := p.graph.packed()
	if err != nil {
		return nil, err
	}
	result, err := frozen.Encode(p.frozen)
	return [][]byte{graph, result}, err
}

// FromParts restores a plan. If one of the known graphs has the same first
// part, the plan shares it. Errors wrap ErrCorrupt.
func FromParts(parts [][]byte, known ...*Graph) (*Plan, error) {
	if len(parts) != 2 {
		return nil, fmt.Errorf("%w: it has %d parts, not 2", ErrCorrupt, len(parts))
	}
	g, err := graphFromPart(parts[0], known)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	finished, err := frozen.Decode(g.flat, parts[1])
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return newPlan(g, finished), nil
}

func graphFromPart(part []byte, known []*Graph) (*Graph, error) {
	for _, g := range known {
		if g == nil {
			continue
		}
		if packed, err := g.packed(); err == nil && bytes.Equal(packed, part) {
			return g, nil
		}
	}
	prog := &program.Program{}
	if err := prog.UnmarshalBinary(part); err != nil {
		return nil, err
	}
	g, err := Prepare(prog)
	if err != nil {
		return nil, err
	}
	g.packed = func() ([]byte, error) { return part, nil }
	return g, nil
}
