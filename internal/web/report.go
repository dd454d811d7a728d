package web

import (
	"context"
	"fmt"
	"slices"

	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/plan"
)

// Each program costs about as much as the plan, in time and in bytes, so a report has only those of its first stages.
const maxStagePrograms = 16

// A Report is a page that shows a plan and needs nothing else.
type Report struct {
	Title string
	Plan  *plan.Plan
	// Rank, if set, is one whose program it has besides that of each stage's first.
	Rank *int32
	// Search, if set, is the one whose first candidate the plan is, and Aim what that looked for.
	Search *plan.SearchResult
	Aim    plan.Aim
}

// Page returns the report as HTML.
func (r Report) Page(ctx context.Context) ([]byte, error) {
	encoded, err := Encode(ctx, r.Plan)
	if err != nil {
		return nil, err
	}
	parts := []part{{"plan", encoded}}
	if r.Plan.Summary().Prediction != nil {
		timeline, err := EncodeTimeline(ctx, r.Plan)
		if err != nil {
			return nil, err
		}
		parts = append(parts, part{"timeline", timeline})
	}
	if r.Search != nil {
		search, err := gzipJSON(newSearchView(r.Search, r.Aim))
		if err != nil {
			return nil, err
		}
		parts = append(parts, part{"search", search})
	}
	for _, rank := range r.listedRanks() {
		program, err := r.program(ctx, rank)
		if err != nil {
			return nil, err
		}
		parts = append(parts, part{fmt.Sprint("program-", rank), program})
	}
	document, _ := page(r.Title, parts)
	return document, nil
}

// program returns a rank's, or the reason why it has none. The rest of such a plan is still worth showing.
func (r Report) program(ctx context.Context, rank int) ([]byte, error) {
	encoded, err := EncodeProgram(ctx, r.Plan, rank)
	if err != nil && ctx.Err() == nil {
		return gzipJSON(programView{Refused: err.Error()})
	}
	return encoded, err
}

// listedRanks returns those whose programs the page has, ascending.
func (r Report) listedRanks() (ranks []int) {
	if r.Rank != nil {
		ranks = append(ranks, int(*r.Rank))
	}
	stages := r.Plan.Summary().Stages
	for _, stage := range stages[:min(len(stages), maxStagePrograms)] {
		if ids, err := mesh.ParseIDs(stage.Ranks); err == nil && len(ids) > 0 {
			ranks = append(ranks, ids[0])
		}
	}
	slices.Sort(ranks)
	return slices.Compact(ranks)
}
