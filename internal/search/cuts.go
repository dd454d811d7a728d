package search

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/naming"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
)

// This file states the cuts that data, context and expert parallelism start from.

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
