package plan

import (
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/inventory"
	"github.com/distattr/distattrd/internal/summary"
	"github.com/distattr/distattrd/mesh"
)

// A Plan is a finished plan. It is immutable and safe for concurrent use.
type Plan struct {
	graph        *Graph
	frozen       *frozen.Plan
	edits        func() *edits
	reshardsByOp func() map[int32][]int
	// inventory is made by the first caller whose budget covers it.
	inventory atomic.Pointer[inventory.Inventory]
}

func newPlan(g *Graph, finished *frozen.Plan) *Plan {
	return &Plan{
		graph:        g,
		frozen:       finished,
		edits:        sync.OnceValue(func() *edits { return readEdits(finished) }),
		reshardsByOp: sync.OnceValue(func() map[int32][]int { return indexReshards(finished) }),
	}
}

// Graph returns the prepared program that p was made from.
func (p *Plan) Graph() *Graph { return p.graph }

// Spec returns the plan file that reproduces p, edits included.
func (p *Plan) Spec() *Spec { return p.frozen.Spec }

// Completed reports whether p came from Graph.Plan and not Graph.AsStated.
func (p *Plan) Completed() bool { return p.frozen.Completed }

// Summary returns the plan in figures.
func (p *Plan) Summary() *Summary { return p.frozen.Summary }

// Warnings lists what was made safe instead of being refused, and what looks unintended.
func (p *Plan) Warnings() []string { return p.frozen.Warnings }

// Mesh returns the plan file's mesh, or else the program's first.
func (p *Plan) Mesh() mesh.Mesh { return p.frozen.Meshes[0] }

// Ranks returns the process ids of all the plan's meshes, ascending.
func (p *Plan) Ranks() []int { return p.frozen.Ranks(nil) }

// Buffers lists the graph region of one of the summary's stages.
func (p *Plan) Buffers(stage int) ([]*Buffer, error) {
	regions := p.frozen.Regions
	if stage < 0 || stage >= len(regions) {
		return nil, fmt.Errorf("stage %d %w: the plan has %d", stage, ErrNotFound, len(regions))
	}
	return summary.Buffers(p.frozen.Roster, regions[stage].Buffers), nil
}
