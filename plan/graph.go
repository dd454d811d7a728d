package plan

import (
	"bytes"
	"cmp"
	"context"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/memo"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
)

// maxAnalyses is how many choices of dims, shapes and rules a graph remembers the analysis of.
const maxAnalyses = 4

// A Graph is a program made ready for planning. It is safe for concurrent use,
// and remembers the work that plan files have in common.
type Graph struct {
	flat     *flat.Graph
	packed   func() ([]byte, error)
	analyses memo.Map[*analysis]
}

// Prepare verifies a program, which must not be changed afterwards. Nil is a
// program with nothing in it, for plan files that declare their own tensors.
func Prepare(p *program.Program) (*Graph, error) {
	if p == nil {
		p = &program.Program{}
	}
	if err := p.Verify(); err != nil {
		return nil, err
	}
	g := &Graph{flat: flat.New(p), packed: sync.OnceValues(p.MarshalBinary)}
	g.analyses.Limit = maxAnalyses
	return g, nil
}

// New prepares a program and plans it.
func New(ctx context.Context, p *program.Program, spec *Spec) (*Plan, error) {
	g, err := Prepare(p)
	if err != nil {
		return nil, err
	}
	return g.Plan(ctx, spec)
}

// Program returns the program as it was submitted. It must not be changed.
func (g *Graph) Program() *program.Program { return g.flat.Program }

// Plan completes the program: it infers every shape, propagates the stated
// shardings to every tensor and op, and lays out memory. The mesh may be left
// to the program, and spec may then be nil.
func (g *Graph) Plan(ctx context.Context, spec *Spec) (*Plan, error) { return g.build(ctx, spec, true) }

// AsStated checks the attributes that the program and spec state, and fills in
// nothing. Tensors with none count as replicated, and activations are not
// counted. spec may be nil.
func (g *Graph) AsStated(ctx context.Context, spec *Spec) (*Plan, error) {
	return g.build(ctx, spec, false)
}

func (g *Graph) build(ctx context.Context, spec *Spec, completing bool) (_ *Plan, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	work.Spend(budget.Program, 20_000+100*proto.Size(spec))
	work.Check()
	spec = proto.CloneOf(cmp.Or(spec, &Spec{}))
	fallback := g.firstMesh()
	if fallback.IsZero() && !completing {
		fallback = mesh.MustParse("ranks=1")
	}
	file, err := g.checkFile(work, spec, fallback)
	if err != nil {
		return nil, err
	}
	notes, err := file.CheckBuild(g.flat.Program.Build)
	if err != nil {
		return nil, err
	}
	finished, err := g.runPasses(work, file, completing)
	if err != nil {
		return nil, err
	}
	finished.Warnings = append(notes, finished.Warnings...)
	if err := g.addLargestBatch(work, file, finished); err != nil {
		return nil, err
	}
	// Line numbers serve only the errors above, and would make equal plans differ.
	spec.Lines = nil
	finished.Spec = spec
	chargeForReports(work, finished)
	return newPlan(g, finished), nil
}

// firstMesh returns the first mesh that the program lists or uses.
func (g *Graph) firstMesh() mesh.Mesh {
	if meshes := g.flat.Program.Meshes; len(meshes) > 0 {
		return meshes[0]
	}
	for _, v := range g.flat.Vars {
		if v.DistAttr != nil && !v.DistAttr.Mesh.IsZero() {
			return v.DistAttr.Mesh
		}
	}
	for _, op := range g.flat.Ops {
		if op.DistAttr != nil && !op.DistAttr.Mesh().IsZero() {
			return op.DistAttr.Mesh()
		}
	}
	return mesh.Mesh{}
}

// sameProgram reports whether two graphs have equal programs.
func (g *Graph) sameProgram(other *Graph) bool {
	if g == other {
		return true
	}
	a, errA := g.packed()
	b, errB := other.packed()
	return errA == nil && errB == nil && bytes.Equal(a, b)
}
