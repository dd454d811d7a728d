package spmd

import (
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/metered"
	"github.com/distattr/distattrd/internal/rule"
)

// An assignment is one way to run an op: a cut for each factor of its rule,
// and the unfinished reductions that pass through it.
type assignment struct {
	*layouts
	rule    *rule.Rule
	mesh    int32
	kinds   []int32 // of the inputs and then the outputs; -1 if omitted
	factors []digit.Dim
	// passed is partial in each input of through, and in the outputs.
	passed  []distattr.Partial
	through []int
}

func (a *assignment) clone() *assignment {
	a.e.work.Spend(budget.Propagation, 100+20*len(a.factors))
	b := *a
	b.factors = slices.Clone(a.factors)
	return &b
}

// tensor returns operand k, counting the outputs after the inputs.
func (a *assignment) tensor(k int) *rule.Tensor {
	if k < len(a.rule.In) {
		return &a.rule.In[k]
	}
	return &a.rule.Out[k-len(a.rule.In)]
}

func (a *assignment) sizes(d rule.Dim) []int64 {
	sizes := make([]int64, len(d.Factors))
	for i, f := range d.Factors {
		sizes[i] = a.rule.Factors[f].Size
	}
	return sizes
}

// split returns the cut that a dim's sharding gives each of its factors.
func (a *assignment) split(d rule.Dim, cut digit.Dim) []digit.Dim {
	if d.Concat {
		return a.grid(a.mesh).Slice(cut, a.sizes(d))
	}
	return a.grid(a.mesh).Split(cut, a.sizes(d))
}

// adopt adds whichever of l's cuts operand k can take.
func (a *assignment) adopt(k int, l *layout) {
	for i, d := range a.tensor(k).Dims {
		if len(d.Factors) == 0 || l.dims[i].Whole() {
			continue
		}
		for j, cut := range a.split(d, l.dims[i]) {
			a.offer(d.Factors[j], cut)
		}
	}
}

// offer adds as much of a cut to a factor as the rule and the other cuts allow.
func (a *assignment) offer(f int, cut digit.Dim) {
	factor, g, old := a.rule.Factors[f], a.grid(a.mesh), a.factors[f]
	if factor.Whole || cut.Whole() {
		return
	}
	a.e.work.Spend(budget.Propagation, 500+20*len(a.factors))
	taken := spansOf(g, nil, a.passed)
	for other, d := range a.factors {
		if a.rule.Factors[other].Group != factor.Group {
			taken = append(taken, g.Spans(d)...)
		}
	}
	cut = g.Union(old, cut, factor.Size, taken)
	if least, most := g.Bounds(cut, factor.Size); factor.Even && least != most || factor.NonEmpty && least == 0 || g.Equal(cut, old, factor.Size) {
		return
	}
	a.factors[f] = cut
	for k, kind := range a.kinds {
		if kind >= 0 {
			if _, _, ok := a.operand(k); !ok {
				a.factors[f] = old
				return
			}
		}
	}
}

func has(t *rule.Tensor, f int) bool {
	return slices.ContainsFunc(t.Dims, func(d rule.Dim) bool { return slices.Contains(d.Factors, f) })
}

// operand returns how operand k lies, and false if no sharding can say it.
func (a *assignment) operand(k int) (dims []digit.Dim, partial []distattr.Partial, ok bool) {
	t, g := a.tensor(k), a.grid(a.mesh)
	a.e.work.Spend(budget.Propagation, 100+40*len(t.Dims)+len(a.through))
	if t.Dims != nil {
		dims = make([]digit.Dim, len(t.Dims))
	}
	for i, d := range t.Dims {
		a.e.work.Spend(budget.Propagation, 3*len(d.Factors))
		if !slices.ContainsFunc(d.Factors, func(f int) bool { return !a.factors[f].Whole() }) {
			continue
		}
		parts := make([]digit.Dim, len(d.Factors))
		for j, f := range d.Factors {
			parts[j] = a.factors[f]
		}
		join := g.Join
		if d.Concat {
			join = g.Concat
		}
		if dims[i], ok = join(parts, a.sizes(d)); !ok {
			return nil, nil, false
		}
	}
	output := k >= len(a.rule.In)
	if output && !t.Passive || slices.Contains(a.through, k) {
		partial = slices.Clone(a.passed)
	}
	if output && !t.Passive || slices.Contains(a.rule.Addends, k) {
		a.e.work.Spend(budget.Propagation, 5*len(a.factors))
		for f, factor := range a.rule.Factors {
			if factor.Reduces && !a.factors[f].Whole() && !has(t, f) {
				for _, span := range g.Spans(a.factors[f]) {
					partial = append(partial, distattr.Partial{Part: g.Part(span), Op: factor.Op})
				}
				// Segments that some ranks hold alike would be counted more than once.
				if odd := a.factors[f].Odd; odd != nil && !tiles(g, odd) {
					return nil, nil, false
				}
			}
		}
	}
	return dims, partial, !slices.ContainsFunc(partial, func(p distattr.Partial) bool { return p.Op != partial[0].Op })
}

// tiles reports whether every segment of d is cut by the same spans.
func tiles(g digit.Grid, d *distattr.Dim) bool {
	set := func(parts []distattr.Part) []distattr.Partial {
		var list []distattr.Partial
		for _, p := range parts {
			list = append(list, distattr.Partial{Part: p})
		}
		return g.Partials(list)
	}
	metered.Sharding(g.Work, distattr.Sharding{Dims: []distattr.Dim{*d}})
	all := set(d.Parts())
	return !slices.ContainsFunc(d.Segments, func(s distattr.Segment) bool {
		return !slices.Equal(set(distattr.Dim{Cuts: s.Cuts}.Parts()), all)
	})
}

// operands returns how each operand lies; nil for one that is omitted or may lie anyhow.
func (a *assignment) operands() []*layout {
	all := make([]*layout, len(a.kinds))
	for k, kind := range a.kinds {
		if kind >= 0 && a.tensor(k).Use != rule.Any {
			dims, partial, _ := a.operand(k)
			all[k] = a.intern(a.mesh, kind, dims, partial)
		}
	}
	return all
}

// impl returns how the op must be run.
func (a *assignment) impl() string {
	for f, factor := range a.rule.Factors {
		if factor.Impl != "" && !a.factors[f].Whole() {
			return factor.Impl
		}
	}
	return distattr.Default
}
