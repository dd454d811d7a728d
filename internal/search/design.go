package search

import (
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/naming"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/mesh"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file writes a search's choices into the plan file, around all that it states.

// A design is all that a search chooses. It is a value: its slices are never changed.
type design struct {
	mesh mesh.Mesh
	// statements follow the plan file's own, which are on the tensors that taken marks.
	// That is nil if nothing is to be added.
	statements []naming.Statement
	taken      []bool
	// batch is a microbatch's size over all ranks.
	batch int64
	// stages is 1 without a pipeline. starts lists the first block of each part after the first, or leaves that open.
	stages, chunks int
	starts         []int
	// keepsBalance leaves an open split to the plan file's default.
	keepsBalance bool
	state        state
	// recomputed lists blocks, and recomputesScores asks for attention's alone in all the others.
	recomputed       []int
	recomputesScores bool
}

// A state says along which axes parameters, and what trains them, are stored in parts.
type state struct {
	fsdp, zero    []string
	cutsGradients bool
}

// attentionCore names the modules of a config that keep attention's scores.
const attentionCore = "*.core"

// spec returns a design's plan file.
func (j *job) spec(work *budget.Meter, d design) *distattrv1.Spec {
	spec := proto.CloneOf(j.Spec)
	if j.mesh.IsZero() {
		spec.Mesh = d.mesh.String()
	}
	if j.batch == 0 {
		spec.Dims = append(spec.Dims, &distattrv1.DimValue{Name: planfile.BatchDim, Value: d.batch})
	}
	if count := j.microbatches(d.batch, d.stages); count > 1 && spec.GlobalBatch == nil && j.statedMicrobatches() == 0 {
		spec.Microbatches = new(int32(count))
	}
	j.addPipeline(spec, d)
	if len(spec.Fsdp) == 0 {
		spec.Fsdp = d.state.fsdp
	}
	if o := spec.Optimizer; o != nil && len(o.Shard) == 0 {
		o.Shard = d.state.zero
	}
	if o := spec.Optimizer; o != nil && o.Stage == nil && len(o.Shard) > 0 && d.state.cutsGradients {
		o.Stage = new(int32(2))
	}
	spec.Recompute = append(spec.Recompute, j.blocks.patterns(d.recomputed, "")...)
	if d.recomputesScores && len(d.recomputed) < len(j.blocks.modules()) {
		spec.Recompute = append(spec.Recompute, attentionCore)
	}
	spec.Shard = append(spec.Shard, j.cutDeclared(work, d, spec)...)
	if len(d.statements) == 0 {
		return spec
	}
	rank := func(v int32) int { return j.probe.Typed.Type(v).Rank() }
	// A tensor that no pattern can name is left to propagation.
	declared := convert.Each(spec.Tensors, (*distattrv1.DeclaredTensor).GetName)
	patterns, _ := naming.Patterns(work, j.Graph, d.mesh, d.statements, d.taken[:len(j.Graph.Vars)], rank, declared...)
	for _, p := range patterns {
		spec.Shard = append(spec.Shard, &distattrv1.ShardPattern{Match: p.Match, Sharding: p.Sharding})
	}
	return spec
}

func (j *job) addPipeline(spec *distattrv1.Spec, d design) {
	if d.stages <= 1 {
		return
	}
	if spec.Pipeline == nil {
		spec.Pipeline = &distattrv1.Pipeline{Axis: stageAxis}
	}
	p := spec.Pipeline
	if p.Chunks == nil && d.chunks > 1 {
		p.Chunks = new(int32(d.chunks))
	}
	switch {
	case len(p.SplitBefore) > 0 || p.Balance != "" || d.keepsBalance:
	case len(d.starts) > 0:
		p.SplitBefore = j.blocks.patterns(d.starts, ".*")
	default:
		p.Balance = "flops"
	}
}

// newMesh returns the mesh with some axes in order. Those of size 1 are left out, unless the plan file mentions them.
func (j *job) newMesh(order []string, sizes map[string]int) mesh.Mesh {
	var axes []string
	for _, name := range order {
		if sizes[name] > 1 || slices.Contains(j.mentioned, name) {
			axes = append(axes, name+"="+strconv.Itoa(max(sizes[name], 1)))
		}
	}
	if len(axes) == 0 {
		axes = []string{dataAxis + "=1"}
	}
	return mesh.MustParse(strings.Join(axes, ","))
}

// sizeOf returns the ranks along some of a mesh's axes. It may lack any of them.
func sizeOf(m mesh.Mesh, names ...string) int {
	size := 1
	for _, axis := range m.Axes() {
		if slices.Contains(names, axis.Name) {
			size *= axis.Size
		}
	}
	return size
}

// digitsOf returns all of some of a mesh's axes. It may lack any of them.
func digitsOf(m mesh.Mesh, names ...string) digit.Set {
	var spans []digit.Span
	for i, axis := range m.Axes() {
		if slices.Contains(names, axis.Name) {
			spans = append(spans, digit.Grid{Mesh: m}.Span(distattr.Part{Axis: i}))
		}
	}
	return digit.Cover(spans...)
}

// present returns those of the names that are axes of a mesh, with more than one rank.
func present(m mesh.Mesh, names ...string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return sizeOf(m, name) == 1 })
}

// cutBy returns the cut by those of some axes that are present, if there are any.
func cutBy(m mesh.Mesh, names ...string) []distattr.Cut {
	var parts []distattr.Part
	for _, name := range present(m, names...) {
		axis, _ := m.Index(name) // it is present
		parts = append(parts, distattr.Part{Axis: axis})
	}
	if parts == nil {
		return nil
	}
	return []distattr.Cut{{Axes: parts}}
}

// translated returns statements for another mesh, which has axes of the same names, or lacks them.
// What the data axis cuts, the replicas' cuts first.
func translated(statements []naming.Statement, from, to mesh.Mesh) (moved []naming.Statement) {
	move := func(cuts []distattr.Cut) (kept []distattr.Cut) {
		for _, c := range cuts {
			var parts []distattr.Part
			for _, part := range c.Axes {
				names := []string{from.Axis(part.Axis).Name}
				if names[0] == dataAxis && sizeOf(from, replicaAxis) == 1 {
					names = []string{replicaAxis, dataAxis}
				}
				for _, name := range present(to, names...) {
					part.Axis, _ = to.Index(name) // it is present
					parts = append(parts, part)
				}
			}
			c.Axes = parts
			if len(parts) > 0 {
				kept = append(kept, c)
			}
		}
		return kept
	}
	for _, s := range statements {
		wasCut := digit.AxesOf(s.Sharding) != 0
		s.Sharding = s.Sharding.Clone()
		for i := range s.Sharding.Dims {
			dim := &s.Sharding.Dims[i]
			dim.Cuts = move(dim.Cuts)
			for k := range dim.Segments {
				dim.Segments[k].Cuts = move(dim.Segments[k].Cuts)
			}
		}
		if digit.AxesOf(s.Sharding) != 0 || !wasCut {
			moved = append(moved, s)
		}
	}
	return moved
}
