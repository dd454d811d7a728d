package web

import (
	"cmp"
	"slices"

	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/plan"
)

// A searchView is what the page shows of a search.
type searchView struct {
	// Candidates has the listed ones in their order, and then the alternatives that are not among those.
	Candidates  []*candidateView `json:"candidates"`
	Planned     int32            `json:"planned"`
	Interrupted bool             `json:"interrupted"`
	// FewestDevices is as in the result.
	FewestDevices int32    `json:"fewestDevices"`
	Warnings      []string `json:"warnings"`

	// flops is the work for which times are compared, or 0 if each is compared as it is.
	flops float64
}

type candidateView struct {
	Mesh        string `json:"mesh"`
	Description string `json:"description"`
	// Seconds is a step's, or a token's if the plan decodes.
	Seconds float64 `json:"seconds"`
	// ComparedSeconds is what the picture has. A search for throughput compares batches of
	// different sizes, and there it is the time for as much work as the first candidate does.
	ComparedSeconds    float64 `json:"comparedSeconds"`
	Tokens             float64 `json:"tokens"`
	TokensPerGPUSecond float64 `json:"tokensPerGpuSecond"`
	Utilisation        float64 `json:"utilisation"`
	PeakBytes          int64   `json:"peakBytes"`
	// Rejected is empty if it fits.
	Rejected string `json:"rejected"`
	// Remarks says which usual layouts it is, and why each lost.
	Remarks  []string `json:"remarks"`
	PlanFile string   `json:"planFile"`
}

func newSearchView(result *plan.SearchResult, aim plan.Aim) *searchView {
	v := &searchView{
		Planned:       result.Planned,
		Interrupted:   result.Interrupted,
		FewestDevices: result.FewestDevices,
		Warnings:      result.Warnings,
	}
	if aim == plan.MostThroughput {
		v.flops = result.Candidates[0].GetSummary().GetFlops()
	}
	for _, c := range result.Candidates {
		if c.GetSummary() != nil {
			v.add(c)
		}
	}
	for _, a := range result.Alternatives {
		if a.Candidate.GetSummary() != nil {
			added := v.add(a.Candidate)
			added.Remarks = append(added.Remarks, a.Name+": "+a.Reason)
		}
	}
	return v
}

// add returns a candidate's entry, which it makes if the plan file is new.
func (v *searchView) add(c *plan.Candidate) *candidateView {
	text := planfile.Format(c.Spec)
	if i := slices.IndexFunc(v.Candidates, func(known *candidateView) bool { return known.PlanFile == text }); i >= 0 {
		return v.Candidates[i]
	}
	prediction := c.Summary.GetPrediction()
	added := &candidateView{
		Mesh:               cmp.Or(c.Spec.GetMesh(), c.Summary.Mesh),
		Description:        c.Description,
		Seconds:            cmp.Or(prediction.GetTokenSeconds(), c.Summary.StepSeconds),
		Tokens:             float64(prediction.GetTokens()),
		TokensPerGPUSecond: prediction.GetTokensPerGpuSecond(),
		Utilisation:        prediction.GetUtilisation(),
		PeakBytes:          c.Summary.PeakBytes,
		Rejected:           c.Rejected,
		PlanFile:           text,
	}
	added.ComparedSeconds = added.Seconds
	if v.flops > 0 && c.Summary.Flops > 0 {
		added.ComparedSeconds = c.Summary.StepSeconds * (v.flops / c.Summary.Flops)
	}
	v.Candidates = append(v.Candidates, added)
	return added
}
