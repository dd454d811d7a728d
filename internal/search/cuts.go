package search

import (
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/naming"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// This file states the cuts that need no solver: those of data, context and expert parallelism, and of FSDP.

// cutBatch returns the statements that share the inputs' batch along some axes, and their sequences along others.
func (j *job) cutBatch(m mesh.Mesh, batchAxes, sequenceAxes []string) (statements []naming.Statement) {
	if j.Batch.Input < 0 {
		return nil
	}
	batch := j.probe.Typed.Type(j.Batch.Input).Shape[j.Batch.Dim]
	for i, source := range j.Graph.Vars {
		typ := j.probe.Typed.Type(int32(i))
		if source.Role != program.Input || source.Nested || !typ.Known() {
			continue
		}
		dim := slices.Index(source.DimNames, "batch")
		if !j.Batch.Symbolic && typ.Rank() > 0 && typ.Shape[0] == batch {
			dim = 0
		}
		if dim < 0 {
			continue
		}
		s := distattr.Replicated(typ.Rank())
		s.Dims[dim].Cuts = cutBy(m, batchAxes...)
		if typ.Rank() == 2 && dim == 0 && typ.Shape[1] == j.sequence {
			s.Dims[1].Cuts = j.cutSequence(m, sequenceAxes)
		}
		if digit.AxesOf(s) != 0 {
			statements = append(statements, naming.Statement{Vars: []int32{int32(i)}, Sharding: s})
		}
	}
	return statements
}

// cutSequence deals a sequence in blocks, so that each rank has both early and late queries.
func (j *job) cutSequence(m mesh.Mesh, axes []string) []distattr.Cut {
	const mostBlocks = 8
	cuts, local := cutBy(m, axes...), j.sequence/int64(sizeOf(m, axes...))
	if blocks := gcd(gcd(local, mostBlocks), max(2*local/minLocalSequence, 1)); len(cuts) > 0 && blocks > 1 {
		cuts[0].Blocks = blocks
	}
	return cuts
}

// cutExperts returns the statements that share routed experts along their axis.
func (j *job) cutExperts(m mesh.Mesh) (statements []naming.Statement) {
	for _, v := range j.Graph.Persistent {
		if dim, isExpert := j.expertDims[v]; isExpert && sizeOf(m, expertAxis) > 1 {
			s := distattr.Replicated(j.probe.Typed.Type(v).Rank())
			s.Dims[dim].Cuts = cutBy(m, expertAxis)
			statements = append(statements, naming.Statement{Vars: []int32{v}, Sharding: s})
		}
	}
	return statements
}

// storedInParts returns a sharding, which it changes, with each shard cut along a design's axes for FSDP:
// in the first dim that those divide, or else in the longest. local is the shape of a shard.
func storedInParts(s distattr.Sharding, local []int64, d design) distattr.Sharding {
	cutsAlready := func(name string) bool {
		axis, err := d.mesh.Index(name)
		return err == nil && digit.AxesOf(s)&(1<<axis) != 0
	}
	axes := slices.DeleteFunc(slices.Clone(d.state.fsdp), cutsAlready)
	ranks, cuts := int64(sizeOf(d.mesh, axes...)), cutBy(d.mesh, axes...)
	at := slices.IndexFunc(local, func(size int64) bool { return size%ranks == 0 })
	if at < 0 {
		at = slices.Index(local, slices.Max(local))
	}
	s.Dims[at] = digit.CutAgain(s.Dims[at], cuts...)
	return s
}

// cutDeclared returns a pattern for each tensor of the plan file's own that it does not state. No op reads those,
// so they are cut by every axis that divides a dim.
func (j *job) cutDeclared(work *budget.Meter, d design, spec *distattrv1.Spec) (patterns []*distattrv1.ShardPattern) {
	if len(spec.Tensors) == 0 || d.taken == nil {
		return nil
	}
	// Their shapes may follow the design's batch.
	file, err := j.Planner.Read(work, spec)
	if err != nil {
		return nil // planning reports it
	}
	for k, declared := range file.Tensors {
		if d.taken[len(j.Graph.Vars)+k] || strings.ContainsAny(declared.Name, "*{},") {
			continue
		}
		s, local := distattr.Replicated(len(declared.Shape)), slices.Clone(declared.Shape)
		for _, axis := range d.mesh.Axes() {
			size := int64(axis.Size)
			if dim := slices.IndexFunc(local, func(n int64) bool { return n%size == 0 }); dim >= 0 {
				s.Dims[dim].Cuts, local[dim] = append(s.Dims[dim].Cuts, cutBy(d.mesh, axis.Name)...), local[dim]/size
			}
		}
		if digit.AxesOf(s) != 0 {
			patterns = append(patterns, &distattrv1.ShardPattern{Match: declared.Name, Sharding: s.Text(d.mesh)})
		}
	}
	return patterns
}
