package web

import (
	"context"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/listing"
	"github.com/distattr/distattrd/plan"
)

// A programView is the lines of a rank's listing, by column.
type programView struct {
	Texts       []string   `json:"texts"`
	Sections    []string   `json:"sections"`
	Ops         []int32    `json:"ops"`
	Moved       []string   `json:"moved"`
	Collectives [][]string `json:"collectives"`
	// Refused says why there are no lines.
	Refused string `json:"refused,omitempty"`
}

// EncodeProgram returns what the page needs to list one rank's program, as gzipped JSON.
func EncodeProgram(ctx context.Context, p *plan.Plan, rank int) (_ []byte, err error) {
	own, err := p.LowerContext(ctx, rank, plan.LowerOptions{})
	if err != nil {
		return nil, err
	}
	work := budget.Open(ctx)
	defer work.Close(&err)
	var v programView
	for _, line := range listing.Lines(work, own) {
		work.Hold(budget.Answer, 100+2*(len(line.Text)+len(line.Moved)))
		work.Spend(budget.Answer, 500+30*(len(line.Text)+len(line.Moved)))
		v.Texts = append(v.Texts, line.Text)
		v.Sections = append(v.Sections, line.Section)
		v.Ops = append(v.Ops, line.Op)
		v.Moved = append(v.Moved, line.Moved)
		v.Collectives = append(v.Collectives, line.Collectives)
	}
	return gzipJSON(v)
}
