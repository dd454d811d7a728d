package plan

import (
	"cmp"
	"context"
	"fmt"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/frozen"
	"github.com/distattr/distattrd/internal/inmesh"
	"github.com/distattr/distattrd/internal/pass/annotate"
	"github.com/distattr/distattrd/internal/pass/simulate"
	"github.com/distattr/distattrd/internal/pass/spmd"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/search"
)

// An Aim says what a search makes least, or most.
type Aim string

// The aims. They differ only where the plan file leaves the size of the batch open.
const (
	// LeastTime is that of a step or, in decoding, of each token. It is the default.
	LeastTime Aim = "time"
	// MostThroughput is in tokens a second for each GPU.
	MostThroughput Aim = "throughput"
)

// SearchOptions say what a search may choose. The zero value keeps the plan file's mesh.
type SearchOptions struct {
	// Devices, unless 0, has the search choose a mesh of so many.
	Devices int
	Aim     Aim
	// Top is the most candidates that are returned. 0 means 5.
	Top int
	// Progress, unless nil, is told how many candidates have been planned, and the best that fits, or nil.
	// It is called from one goroutine at a time.
	Progress func(planned int, best *Candidate)
}

// Search finds the fastest plan that fits, and keeps whatever spec states. Equal input gives an equal result.
//
// That nothing fits is no error: the first candidate is then rejected. If ctx ends once some
// candidate has been planned, Search returns the best so far together with the context's error.
func (g *Graph) Search(ctx context.Context, spec *Spec, options SearchOptions) (*SearchResult, error) {
	if options.Aim != "" && options.Aim != LeastTime && options.Aim != MostThroughput {
		return nil, fmt.Errorf("no aim %.80q; use %s or %s", options.Aim, LeastTime, MostThroughput)
	}
	batch, found := findBatch(g.flat)
	if !found {
		batch.v = -1
	}
	return search.Run(ctx, search.Input{
		Planner: searchPlanner{g}, Graph: g.flat, Spec: cmp.Or(spec, &Spec{}), Mesh: g.firstMesh(),
		Batch:   search.Batch{Input: batch.v, Dim: batch.dim, Symbolic: batch.symbolic},
		Devices: options.Devices, Throughput: options.Aim == MostThroughput,
		Top: options.Top, Progress: options.Progress,
	})
}

// A searchPlanner lets a search use the passes.
type searchPlanner struct{ g *Graph }

func (p searchPlanner) Read(work *budget.Meter, spec *Spec) (*planfile.File, error) {
	return p.g.checkFile(work, spec, p.g.firstMesh())
}

func (p searchPlanner) Open(work *budget.Meter, file *planfile.File) (inmesh.Input, error) {
	if _, err := file.CheckBuild(p.g.flat.Program.Build); err != nil {
		return inmesh.Input{}, err
	}
	known, _, stated, err := p.g.readStatements(work, file)
	if err != nil {
		return inmesh.Input{}, err
	}
	shared := &spmd.Memory{}
	return inmesh.Input{
		Graph: p.g.flat, Typed: known.typed, Flow: known.flow, Regions: known.routed.Regions,
		Attention: known.attention.Regions, Unstored: known.attention.Unstored, Stated: stated, File: file,
		Propagate: func(stated *annotate.Result, file *planfile.File) (*spmd.Result, error) {
			return p.g.propagate(work, known, stated, file, shared)
		},
	}, nil
}

func (p searchPlanner) Try(work *budget.Meter, file *planfile.File, timed *simulate.Result) (*frozen.Plan, error) {
	s, err := p.g.complete(work, file)
	if err != nil {
		return nil, err
	}
	s.timed = timed
	return finish(work, file, s)
}

func (p searchPlanner) Evaluate(ctx context.Context, specs ...*Spec) ([]*Candidate, error) {
	return p.g.Evaluate(ctx, specs...)
}
