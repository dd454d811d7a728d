package plan

import (
	"fmt"
	"slices"
	"strings"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/sources"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/program"
)

// maxBlocks bounds the blocks of a cut that are taken for the parts of a joined tensor.
const maxBlocks = 4096

func sourceRules(work *budget.Meter, spec *Spec) (sources.Rules, error) {
	var rules sources.Rules
	for i, s := range spec.Sources {
		r, err := sources.ParseRule(work, s)
		if err != nil {
			return nil, at(spec, "sources", i, err)
		}
		rules = append(rules, r)
	}
	return rules, nil
}

// sourceNames returns v's original name and aliases. A name that an exporter
// made up is left out, since another export may give it to another tensor.
func (p *Plan) sourceNames(v int32) []string {
	return append([]string{p.name(v)}, p.aliases(v)...)
}

// checkSources refuses entries that are malformed or can never apply.
func (d *draft) checkSources() error {
	rules, err := sourceRules(d.work, d.cfg.Spec)
	if len(rules) == 0 {
		return err
	}
	var names [][]string
	for _, v := range d.persistent() {
		names = append(names, d.sourceNames(v))
	}
	reached, err := rules.Reached(d.work.Context(), names)
	if err != nil {
		return at(d.cfg.Spec, "sources", -1, err)
	}
	if i := slices.Index(reached, false); i >= 0 {
		hint := suggest.HintWithin(d.work, rules[i].Pattern.Fragment(), d.allNames())
		err := fmt.Errorf("pattern %q matches no persistent tensor and no name that another entry reads%s", rules[i].Match, hint)
		return at(d.cfg.Spec, "sources", i, err)
	}
	return nil
}

// A model is a plan's persistent tensors of known shape, as package sources sees them.
type model struct {
	*sources.Model
	plan *Plan
	// vars holds each tensor's variable.
	vars []int32
}

func (m *model) place(i int) *place { return m.plan.placeOf(m.vars[i]) }

// sourcesModel returns the model of a finished plan.
func (p *Plan) sourcesModel(work *budget.Meter) (*model, error) {
	if m := p.model.Load(); m != nil {
		return m, nil
	}
	m, err := p.newModel(work)
	p.model.CompareAndSwap(nil, m)
	return m, err
}

func (p *Plan) newModel(work *budget.Meter) (*model, error) {
	rules, err := sourceRules(work, p.Spec())
	if err != nil {
		return nil, err
	}
	m := &model{plan: p}
	var tensors []sources.Tensor
	for _, v := range p.persistent() {
		if p.placeOf(v).layout != nil {
			m.vars = append(m.vars, v)
			t := p.sourcesTensor(v)
			work.Hold(budget.Program, 600+8*len(slices.Concat(t.Segments...)))
			tensors = append(tensors, t)
		}
	}
	m.Model, err = sources.NewModel(work, tensors, rules)
	if err != nil {
		return nil, fmt.Errorf("%w: sources: %w", ErrTooLarge, err)
	}
	return m, nil
}

func (p *Plan) sourcesTensor(v int32) sources.Tensor {
	pl, order := p.placeOf(v), p.originalDims(v)
	t := sources.Tensor{Names: p.sourceNames(v), Kind: sources.Buffer, DType: pl.dtype, Shape: toOriginal(pl.shape, order)}
	t.ScaleBlock, t.ActOrder = p.variable(v).ScaleBlock, p.variable(v).ActOrder
	if p.variable(v).Role == program.Parameter && !slices.ContainsFunc(t.Shape, func(size int64) bool { return size != 1 }) {
		t.Value = p.variable(v).Value
	}
	if stored := p.variable(v).Name; stored != t.Name() {
		t.StoredName = stored
	}
	for dim, d := range toOriginal(pl.sharding.Dims, order) {
		if sizes := segmentSizes(d, t.Shape[dim]); sizes != nil {
			if t.Segments == nil {
				t.Segments = make([][]int64, len(t.Shape))
			}
			t.Segments[dim] = sizes
		}
	}
	switch p.role(v) {
	case program.Parameter.String():
		t.Kind = sources.Parameter
	case program.Const.String():
		t.Kind = sources.Constant
	case roleOptimizer:
		t.Kind = sources.Optimizer
		t.Weight, t.Suffix = p.weightOf(v)
	case roleGradient:
		t.Kind = sources.Gradient
		t.Weight, t.Suffix = p.weightOf(v)
	}
	return t
}

// weightOf returns the name of the weight that a gradient or optimiser state
// belongs to, element for element, and what it is to that weight.
func (p *Plan) weightOf(v int32) (weight, suffix string) {
	if p.extra(v) != nil {
		dot := strings.LastIndexByte(p.name(v), '.')
		return p.name(v)[:max(dot, 0)], p.name(v)[dot+1:]
	}
	w, ok := p.find(p.variable(v).GradientOf)
	if !ok || !slices.Equal(p.originalDims(v), p.originalDims(w)) {
		return "", ""
	}
	return p.name(w), "grad"
}

// segmentSizes returns the stretches of a dim that are cut one by one, or nil if it is cut as a whole.
func segmentSizes(d distattr.Dim, size int64) (sizes []int64) {
	for _, s := range d.Segments {
		sizes = append(sizes, s.Size)
	}
	if len(d.Cuts) > 0 {
		if blocks := d.Cuts[0].Blocks; blocks > 1 && blocks <= maxBlocks && size%blocks == 0 {
			return slices.Repeat([]int64{size / blocks}, int(blocks))
		}
	}
	return sizes
}
