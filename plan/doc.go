// Package plan turns a program and a plan file into a [Plan]: a sharding for
// every tensor, an attribute for every op, the communication that follows, and
// each rank's memory layout.
//
// Planning is a pure function: it needs no server or device, and equal input
// gives a byte-identical plan. [Prepare] a program once, then call
// [Graph.Plan] for each plan file, from any number of goroutines.
//
// The plan file and the reports are plain data, so they are the API's messages
// under shorter names. Those that a Plan returns may be shared with it, and
// must not be changed.
package plan

import (
	"errors"

	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/sharded"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// Any other error from this package is a context's, or describes bad input.
var (
	// ErrNotFound is wrapped when a plan has no such rank, tensor, op or collective.
	ErrNotFound = flat.ErrNotFound
	// ErrCorrupt is wrapped when stored parts cannot be read.
	ErrCorrupt = errors.New("stored plan is damaged")
	// ErrTooLarge is wrapped when an answer would pass a stated limit.
	ErrTooLarge = sharded.ErrTooLarge
)

// The plan file and its sections.
type (
	Spec           = distattrv1.Spec
	DimValue       = distattrv1.DimValue
	InputShape     = distattrv1.InputShape
	ShardPattern   = distattrv1.ShardPattern
	Pipeline       = distattrv1.Pipeline
	Optimizer      = distattrv1.Optimizer
	Precision      = distattrv1.Precision
	DeclaredTensor = distattrv1.DeclaredTensor
	Source         = distattrv1.Source
	OpRule         = distattrv1.OpRule
	Bandwidth      = distattrv1.Bandwidth
	Edit           = distattrv1.Edit
	Cluster        = distattrv1.Cluster
	Framework      = distattrv1.Framework
	Overlap        = distattrv1.Overlap
)

// Reports on a plan.
type (
	Summary         = distattrv1.Summary
	Timeline        = distattrv1.Timeline
	RankView        = distattrv1.RankView
	RankProgram     = distattrv1.RankProgram
	TensorInfo      = distattrv1.TensorInfo
	OpInfo          = distattrv1.OpInfo
	Collective      = distattrv1.Collective
	Buffer          = distattrv1.Buffer
	Explanation     = distattrv1.Explanation
	Candidate       = distattrv1.Candidate
	SearchResult    = distattrv1.SearchResult
	Transfer        = distattrv1.Transfer
	TensorTransfers = distattrv1.TensorTransfers
)
