// Package inmesh chooses every op's and tensor's layout on one mesh, for the least time within memory.
//
//	Space     lists each op's ways from its rule, with repeated layers folded into one
//	Problem   prices the ways, and the moves between them, under a plan file's settings
//	Solution  is what package solver makes of that, with a lower bound
//	State     finds the few statements from which propagation arrives at a solution
//
// Its costs add up op by op, which those of the simulator do not. So a solution is only a proposal, to be planned.
package inmesh

import (
	"maps"
	"slices"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/naming"
	"github.com/distattr/distattrd/internal/pass/annotate"
	"github.com/distattr/distattrd/internal/pass/attention"
	"github.com/distattr/distattrd/internal/pass/dataflow"
	"github.com/distattr/distattrd/internal/pass/experts"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/pass/spmd"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/strategy"
)

// An Input is a typed graph on one mesh, with what its plan file states.
type Input struct {
	Graph *flat.Graph
	Typed *infer.Result
	Flow  *dataflow.Result
	// Regions lists the routed experts whose rules Typed has.
	Regions []*experts.Region
	// Attention and Unstored are as package attention finds them.
	Attention map[int32]*attention.Region
	Unstored  map[int32]bool
	// Stated must have no meshes of its own, and File must have a cluster.
	Stated *annotate.Result
	File   *planfile.File
	// IsOnlyMesh says that no other is searched, so that there is time to list rarer ways too.
	IsOnlyMesh bool
	// Routes, unless nil, holds those of an earlier model on the same mesh. They save planning them again.
	Routes Routes
	// Propagate completes other statements, under a file that differs from File at most in its settings for training.
	Propagate func(*annotate.Result, *planfile.File) (*spmd.Result, error)
}

// origin returns the variable that one is a view or a cast of, or else itself.
func (in *Input) origin(v int32) int32 {
	for i := in.Graph.Vars[v].Writer; i >= 0 && in.Typed.Rules[i].ViewOrCast(); i = in.Graph.Vars[v].Writer {
		if !in.Graph.Vars[in.Graph.Ops[i].In[0]].SettledBefore(i) {
			break
		}
		v = in.Graph.Ops[i].In[0]
	}
	return v
}

// A Model holds what all problems on one input share. It is for one goroutine.
type Model struct {
	Input
	*usage
	*forms
	work    *budget.Meter
	layouts *strategy.Layouts
	// mesh is an index into the stated ones. Under a pipeline it is the first stage's.
	mesh int32
	// regionOf holds, by op, the routed experts that it belongs to, and away marks those that run with the experts.
	regionOf map[int32]*experts.Region
	away     map[int32]bool
	// storageRoots holds the first variable of the storage that each is in, if any.
	storageRoots map[int32]int32
	// private marks the variables that a plan file must not name.
	private map[int32]bool
}

// New prepares an input.
func New(work *budget.Meter, in Input) (*Model, error) {
	m := &Model{Input: in, work: work, regionOf: map[int32]*experts.Region{}, away: map[int32]bool{}}
	if stages := in.Stated.StageMeshes; len(stages) > 0 {
		m.mesh = stages[0]
	}
	m.layouts = strategy.NewLayouts(work, in.Stated.Meshes, in.Typed.Types, in.File.Prices)
	m.layouts.FollowRules(in.Typed.Rules)
	m.forms = newForms(work, m.layouts, in.Stated.Meshes[m.mesh], in.Typed.Types, in.File.Prices)
	maps.Copy(m.routes, in.Routes)
	for _, region := range in.Regions {
		for _, member := range region.Members {
			m.regionOf[member.Op], m.away[member.Op] = region, member.Away
		}
	}
	m.private = naming.Private(work, in.Graph)
	m.storageRoots = map[int32]int32{}
	for _, storage := range in.Typed.Storages {
		for _, v := range storage.Vars {
			m.storageRoots[v] = storage.Vars[0]
		}
	}
	var err error
	m.usage, err = findUsage(work, &in)
	return m, err
}

// KnownRoutes returns those that the model has planned so far.
func (m *Model) KnownRoutes() Routes { return maps.Clone(m.routes) }

// IsRough reports whether some reshard has been given a price that may be too high. A Solution's bound then holds
// only for those prices, and Space.Floor gives one that holds for any.
func (m *Model) IsRough() bool { return m.isRough }

// A Time is what a step asks of three things that work at once, in seconds.
type Time struct {
	// GPU is its kernels, the collectives that they wait for, and what they lose to the others.
	GPU float64
	// Links is the weights and gradients that travel beside the kernels.
	Links float64
	// Host is the launches.
	Host float64
}

// Weighed returns the sum under some weights. If those add up to 1, it is at most the longest of the three.
func (t Time) Weighed(weights Time) float64 {
	return t.GPU*weights.GPU + t.Links*weights.Links + t.Host*weights.Host
}

func (t *Time) add(u Time, times float64) {
	t.GPU += times * u.GPU
	t.Links += times * u.Links
	t.Host += times * u.Host
}

// with returns what is stated, with more statements. Those that the plan file makes itself stand.
func (m *Model) with(statements []naming.Statement) *annotate.Result {
	stated := *m.Stated
	stated.Tensors = slices.Clone(stated.Tensors)
	for _, s := range statements {
		shared := &annotate.Tensor{Sharding: s.Sharding}
		for _, v := range s.Vars {
			if stated.Tensors[v] == nil {
				stated.Tensors[v] = shared
			}
		}
	}
	return &stated
}

// A propagated is a complete plan in the model's own layouts.
type propagated struct {
	stated *annotate.Result
	// vars and operands are as in spmd.Result.
	vars, operands []*strategy.Layout
	// findings counts those of the strict check, and the inputs that a plan would refuse.
	findings int
}

func (m *Model) propagate(statements []naming.Statement, file *planfile.File) (*propagated, error) {
	stated := m.with(statements)
	result, err := m.Propagate(stated, file)
	if err != nil {
		return nil, err
	}
	own := make([]*strategy.Layout, len(result.Layouts))
	layoutOf := func(id, v int32) *strategy.Layout {
		if id >= 0 && own[id] == nil {
			own[id] = m.layouts.Target(m.mesh, m.Typed.TypeOf[v], result.Layouts[id].Sharding).Layout
		}
		if id < 0 {
			return nil
		}
		return own[id]
	}
	p := &propagated{
		stated:   stated,
		findings: len(result.Findings),
		vars:     make([]*strategy.Layout, len(result.Vars)),
		operands: make([]*strategy.Layout, len(result.Operands)),
	}
	for v, id := range result.Vars {
		p.vars[v] = layoutOf(id, int32(v))
		if m.splitsBatchUnevenly(int32(v), p.vars[v]) {
			p.findings++
		}
	}
	for i := range m.Graph.Ops {
		op := &m.Graph.Ops[i]
		for k := range op.Operands() {
			if at := int(op.First) + k; m.matters(int32(i), k) {
				p.operands[at] = layoutOf(result.Operands[at], op.Operand(k))
			}
		}
	}
	return p, nil
}

func (p *propagated) operandsOf(op *flat.Op) []*strategy.Layout {
	return p.operands[op.First:][:op.Operands()]
}
