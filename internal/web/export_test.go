package web

import (
	"context"

	"github.com/distattr/distattrd/plan"
)

// ReportWith returns p's report with another timeline, and other limits on that.
func ReportWith(ctx context.Context, p *plan.Plan, step *plan.Timeline, mostRuns, mostEvents int) ([]byte, error) {
	encoded, err := Encode(ctx, p)
	if err != nil {
		return nil, err
	}
	timeline, err := gzipJSON(newTimeline(nil, step, mostRuns, mostEvents))
	document, _ := page("", []part{{"plan", encoded}, {"timeline", timeline}})
	return document, err
}
