// Package pipeline splits a graph into stages, and moves each tensor to the
// mesh of the stages that hold it.
//
// Most ops and tensors are on one stage. Weights and inputs are on each stage
// that uses them. So are weight-only ops, such as the transpose of a weight,
// which every stage runs for itself.
package pipeline

import (
	"fmt"
	"slices"

	"github.com/distattr/distattrd/internal/brief"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/pass/annotate"
	"github.com/distattr/distattrd/internal/pass/dataflow"
	"github.com/distattr/distattrd/internal/pass/experts"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/internal/sharded"
	"github.com/distattr/distattrd/mesh"
)

// An Input is placed tensors, all on the first stage's mesh.
type Input struct {
	Tensors sharded.Tensors
	// Rules holds each op's rule.
	Rules     []*rule.Rule
	Mutations []dataflow.Mutation
	Writes    infer.Writes
	// Regions lists the routed experts, each of which stays on one stage.
	Regions []*experts.Region
	Stated  *annotate.Result
	File    *planfile.File
}

// A Result is the tensors on their stages.
type Result struct {
	Tensors sharded.Tensors
	// Stages is nil if the plan file has no pipeline.
	Stages   *Stages
	Warnings []string
}

// Stages says where a pipeline puts each op and tensor.
type Stages struct {
	// Ops and Vars hold the stages of each. An empty set stands for the first.
	Ops, Vars []Set
	// OpMeshes holds each op's mesh, as an index into the table's.
	OpMeshes []int32
	// WeightOnly marks the ops that depend only on weights and constants.
	WeightOnly []bool
	// ChunkStarts holds the first op of each chunk after the first.
	ChunkStarts []int32
}

// Holds reports whether tensor v is on every stage of op i.
func (s *Stages) Holds(v, i int32) bool { return s.Vars[v].includes(s.Ops[i]) }

// A Set lists stages in ascending order. It is immutable.
type Set []int

func (s Set) union(t Set) Set {
	if len(s) == 0 {
		return t
	}
	if s.includes(t) {
		return s
	}
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(s, t))))
}

func (s Set) includes(t Set) bool {
	return !slices.ContainsFunc(t, func(stage int) bool {
		_, found := slices.BinarySearch(s, stage)
		return !found
	})
}

// Run assigns the stages. Without a pipeline it gives the tensors back as they are.
func Run(work *budget.Meter, in Input) (*Result, error) {
	if in.File.Pipeline == nil {
		return &Result{Tensors: in.Tensors}, nil
	}
	g := in.Tensors.Flat
	g.Charge(work)
	s := &stager{
		Input:  in,
		Stages: &Stages{Ops: make([]Set, len(g.Ops)), Vars: make([]Set, in.Tensors.Count())},
		work:   work,
		graph:  g,
		count:  in.File.Pipeline.Stages,
		parts:  in.File.Pipeline.Stages * in.File.Pipeline.Chunks,
		table:  in.Tensors.Extend(work, in.File.Prices),
		unions: map[string]int32{},
	}
	assign := s.assignOps
	if len(g.Ops) == 0 {
		assign = s.assignLayers
	}
	if err := assign(); err != nil {
		return nil, in.File.At("pipeline", planfile.Whole, err)
	}
	moved, err := s.moveToStages()
	if err != nil {
		return nil, err
	}
	s.warnOfOverruledMeshes(&moved)
	return &Result{Tensors: moved, Stages: s.Stages, Warnings: s.warnings}, nil
}

type stager struct {
	Input
	*Stages
	work  *budget.Meter
	graph *flat.Graph
	// count is the number of stages, and parts that of all their chunks.
	count, parts int
	table        *sharded.Builder
	// parameters lists, for a parameter or the output of a weight-only op, the parameters that it is made from.
	parameters [][]int32
	// heedsUpdates says that the ops of Writes.Updated limit the stages, as those in place always do.
	heedsUpdates bool
	// unions holds the mesh of each set of several stages.
	unions   map[string]int32
	warnings []string
}

func (s *stager) warn(format string, args ...any) {
	s.warnings = append(s.warnings, fmt.Sprintf(format, args...))
}

// meshOf returns the index of the mesh of some stages.
func (s *stager) meshOf(set Set) int32 {
	switch len(set) {
	case 0:
		return s.Stated.StageMeshes[0]
	case 1:
		return s.Stated.StageMeshes[set[0]]
	}
	s.work.Spend(budget.Program, 100*len(set))
	key := fmt.Sprint(set)
	if _, ok := s.unions[key]; !ok {
		m, _ := s.File.StageMesh(s.work, set...) // the axis and the stages exist
		s.unions[key] = s.table.Mesh(m)
	}
	return s.unions[key]
}

// moveToStages returns the tensors on their stages' meshes, and gives the ops theirs.
func (s *stager) moveToStages() (sharded.Tensors, error) {
	moved := s.Tensors
	moved.VarPlaces = slices.Clone(moved.VarPlaces)
	for v := range moved.Count() {
		if !moved.Staged(v) {
			continue
		}
		old := s.Tensors.PlaceOf(v)
		id, err := s.table.PlaceShared(old.Type, s.meshOf(s.Vars[v]), &old.Sharding)
		if err != nil {
			return moved, fmt.Errorf("tensor %q: %w", moved.Name(v), err)
		}
		moved.VarPlaces[v] = id
	}
	s.OpMeshes = make([]int32, len(s.Ops))
	for i, set := range s.Ops {
		s.OpMeshes[i] = s.meshOf(set)
	}
	moved.Table = s.table.Table
	return moved, nil
}

// warnOfOverruledMeshes reports the tensors that name one stage's mesh and are put on another's.
func (s *stager) warnOfOverruledMeshes(moved *sharded.Tensors) {
	meshOf := func(v int32) mesh.Mesh { return moved.Meshes[moved.PlaceOf(v).Mesh] }
	var overruled []int32
	for v, stated := range s.Stated.Tensors {
		if stated == nil || stated.NamedMesh.IsZero() || stated.NamedMesh.Equal(s.File.Mesh) {
			continue
		}
		if !stated.NamedMesh.Equal(meshOf(int32(v))) {
			overruled = append(overruled, int32(v))
		}
	}
	if len(overruled) > 0 {
		v := overruled[0]
		s.warn("the pipeline moves %d tensor(s) off their stated meshes, such as %q from ranks %s to %s",
			len(overruled), moved.Name(v),
			brief.IDs(s.Stated.Tensors[v].NamedMesh.IDsText(), 60), brief.IDs(meshOf(v).IDsText(), 60))
	}
}
