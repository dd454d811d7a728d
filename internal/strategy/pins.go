package strategy

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/convert"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/rule"
)

// Pins holds the cuts that a region gives the pinned factors of its ops. Pins are interned.
type Pins struct {
	ID int32
	// cuts is by rule.Pin.
	cuts [rule.Experts + 1]digit.Dim
}

// Cut returns that of the factors with a pin.
func (p *Pins) Cut(pin rule.Pin) digit.Dim { return p.cuts[pin] }

// Routing is what decides the pins of routed experts.
type Routing struct {
	// IDs is the layout of the rows' experts, and PerToken the number of rows that a token has.
	IDs      *Layout
	PerToken int64
	// Weights is the layout of a weight, or nil, and ExpertsDim its dim for the experts.
	Weights    *Layout
	ExpertsDim int
	// Inside has a bit for each axis that cuts another dim of some weight.
	Inside uint32
	// Experts counts them.
	Experts int64
}

// Pins returns the cuts under which no weight moves, if there are any. The tokens keep
// their cuts, but for those that the weights use inside an expert, and take the experts' too.
func (t *Layouts) Pins(r Routing) *Pins {
	if known := t.pins[r]; known != nil {
		return known
	}
	t.work.Hold(budget.Propagation, 1000)
	g, shape := t.grid(r.IDs.Mesh), t.shape(r.IDs)
	sizes := []int64{digit.Product(shape) / r.PerToken, r.PerToken}
	usable := func(cut digit.Dim, size int64) bool {
		least, _ := g.Bounds(cut, size)
		return least > 0 && (cut.Odd == nil || segmentsCutAlike(g, cut.Odd))
	}
	rows, _ := g.Join(r.IDs.Dims, shape)
	tokens := g.Without(g.Split(rows, sizes)[0], sizes[0], r.Inside)
	if !usable(tokens, sizes[0]) {
		tokens = digit.Dim{}
	}
	p := &Pins{ID: int32(len(t.pins) + 1)}
	if r.Weights != nil && r.Weights.Mesh == r.IDs.Mesh {
		experts := r.Weights.Dims[r.ExpertsDim]
		over := digit.Cover(g.Spans(experts)...)
		finer := alsoCutBy(g, tokens, sizes[0], over)
		if usable(experts, r.Experts) && usable(finer, sizes[0]) && digit.Cover(g.Spans(finer)...).Has(over) {
			tokens, p.cuts[rule.Experts] = finer, experts
		}
	}
	if rows, ok := g.Join([]digit.Dim{tokens, {}}, sizes); ok {
		p.cuts[rule.Tokens], p.cuts[rule.Rows] = tokens, rows
	} else {
		p.cuts[rule.Experts] = digit.Dim{}
	}
	t.pins[r] = p
	return p
}

// alsoCutBy returns a cut of n elements with each rank's piece cut again by those of the digits that it lacks.
// If that is no valid sharding, it returns the cut as it was.
func alsoCutBy(g digit.Grid, cut digit.Dim, n int64, digits digit.Set) digit.Dim {
	lacking := digits.Minus(digit.Cover(g.Spans(cut)...))
	dim := g.Dim(cut, n)
	if len(lacking) == 0 || len(dim.Segments) > 0 {
		return cut
	}
	dim.Cuts = append(slices.Clip(dim.Cuts), distattr.Cut{Axes: convert.Each(lacking, g.Part), Balanced: true})
	if (distattr.Sharding{Dims: []distattr.Dim{dim}}).Check(g.Mesh, []int64{n}) != nil {
		return cut
	}
	return g.Of(dim, n)
}

// InsideExperts returns a bit for each axis that cuts another dim of a weight than the experts'.
func (t *Layouts) InsideExperts(weights *Layout, expertsDim int) uint32 {
	others := slices.Delete(slices.Clone(weights.Dims), expertsDim, expertsDim+1)
	return digit.Cover(spansOf(t.grid(weights.Mesh), others, nil)...).Axes()
}

// pin gives the pinned factors their cuts.
func (a *assignment) pin(p *Pins) {
	for f, factor := range a.rule.Factors {
		if factor.Pin != 0 {
			a.factors[f] = p.cuts[factor.Pin]
		}
	}
}

// summedDigits returns the digits over which a cut factor leaves an operand partial. The rows of one expert
// are all on the ranks that hold it, so what has the experts is not partial along their cut.
func (a *assignment) summedDigits(f int, t *rule.Tensor) []digit.Span {
	g := a.grid(a.mesh)
	spans := g.Spans(a.factors[f])
	if experts := a.rule.Pinned(rule.Experts); a.rule.Factors[f].Pin == rule.Rows && t.Has(experts) {
		return digit.Cover(spans...).Minus(digit.Cover(g.Spans(a.factors[experts])...))
	}
	return spans
}
