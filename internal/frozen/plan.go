// Package frozen has the finished plan, and is the one place that writes and
// reads its stored message.
package frozen

import (
	"slices"
	"strings"
	"sync"

	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/pass/memory"
	"github.com/distattr/distattrd/internal/sharded"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

// A Plan is all that is stored of a finished plan, but for its program. It is
// immutable, and safe for concurrent use.
type Plan struct {
	sharded.Program
	// Spec is the plan file that reproduces it.
	Spec *distattrv1.Spec
	// Completed is false for a plan that is as stated.
	Completed bool
	Summary   *distattrv1.Summary
	Warnings  []string
	// Pulled holds, per variable of a completed plan, a bit for each axis that it got from its readers.
	Pulled []uint32
	// Regions holds the memory of each of the summary's stages.
	Regions []memory.Regions

	meshTextsOnce sync.Once
	meshTexts     []string
}

// MeshText returns a mesh as text. It is remembered, since it grows with the ranks unless they count up.
func (p *Plan) MeshText(index int32) string {
	p.meshTextsOnce.Do(func() {
		for _, m := range p.Meshes {
			p.meshTexts = append(p.meshTexts, m.String())
		}
	})
	return p.meshTexts[index]
}

// IDsText returns a mesh's process ids as text.
func (p *Plan) IDsText(index int32) string {
	if _, ids, listed := strings.Cut(p.MeshText(index), "@"); listed {
		return ids
	}
	return p.Meshes[index].IDsText()
}

// StageOf returns the index of a rank's stage, or -1 if the plan has no such rank.
func (p *Plan) StageOf(rank int) int {
	meshes := p.MeshesOf(rank)
	return slices.IndexFunc(p.Regions, func(r memory.Regions) bool { return slices.Equal(r.Meshes, meshes) })
}

// OriginText says who chose tensor v's sharding.
func (p *Plan) OriginText(v int32) string {
	switch origin := p.Origins[v]; {
	case origin >= sharded.ByPattern:
		return "shard: " + p.Spec.Shard[origin-sharded.ByPattern].Match
	case origin == sharded.ByOverride:
		return "override"
	case origin == sharded.ByProgram:
		return "program"
	case p.Completed && digit.AxesOf(p.PlaceOf(v).Sharding) != 0:
		return "propagation"
	}
	return "default"
}
