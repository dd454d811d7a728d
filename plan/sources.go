package plan

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/glob"
	"github.com/distattr/distattrd/internal/reshard"
	"github.com/distattr/distattrd/internal/suggest"
	"github.com/distattr/distattrd/program"
)

// maxSourceNames bounds the names that one plan's sources expand to.
const maxSourceNames = 1 << 20

// A sourceRule is an entry of sources, parsed.
type sourceRule struct {
	*Source
	index   int
	pattern glob.Pattern
	// names lists what it reads, with braces expanded; nil stands for the tensor's own name.
	names []string
}

type sourceRules []*sourceRule

func newSourceRules(spec *Spec) (sourceRules, error) {
	var rules sourceRules
	for i, s := range spec.Sources {
		r := &sourceRule{Source: s, index: i}
		if err := r.parse(); err != nil {
			return nil, at(spec, "sources", i, err)
		}
		rules = append(rules, r)
	}
	return rules, nil
}

func (r *sourceRule) parse() (err error) {
	if r.pattern, err = glob.Compile(r.GetMatch()); err != nil {
		return err
	}
	given := slices.DeleteFunc([]bool{r.Rename != "", len(r.Concat) > 0, len(r.Stack) > 0, r.Ignore}, func(set bool) bool { return !set })
	switch {
	case len(given) > 1:
		return fmt.Errorf("%q may have only one of rename, concat, stack and ignore", r.Match)
	case r.Ignore && (r.Cast || len(r.Transpose) > 0):
		return fmt.Errorf("%q is ignored, so it can have no cast or transpose", r.Match)
	case r.Dim != 0 && !r.joins():
		return fmt.Errorf("%q has a dim, which only concat and stack take", r.Match)
	}
	for i, dim := range slices.Sorted(slices.Values(r.Transpose)) {
		if int(dim) != i {
			return fmt.Errorf("%q: transpose %v must list each of the dims 0 to %d once", r.Match, r.Transpose, len(r.Transpose)-1)
		}
	}
	texts := slices.Concat(r.Concat, r.Stack)
	if r.Rename != "" {
		texts = []string{r.Rename}
	}
	stars := len(slices.MinFunc(r.pattern, func(a, b []string) int { return len(a) - len(b) })) - 1
	for _, text := range texts {
		names, err := glob.Expand(text)
		if err != nil {
			return err
		}
		if r.names = append(r.names, names...); len(r.names) > maxSourceNames {
			return fmt.Errorf("%q has more than the limit of %d sources", r.Match, maxSourceNames)
		}
		if slices.ContainsFunc(names, func(name string) bool { return strings.Count(name, "*") > stars }) {
			return fmt.Errorf("%q has more stars than %q, whose matches they repeat", text, r.Match)
		}
	}
	if r.Rename != "" && len(r.names) > 1 {
		return fmt.Errorf("%q is renamed from %d names; use concat or stack to join them", r.Match, len(r.names))
	}
	return nil
}

func (r *sourceRule) joins() bool { return len(r.Concat)+len(r.Stack) > 0 }

// reads returns the names that the rule reads for a name that it matches.
func (r *sourceRule) reads(name string) []string {
	if r.names == nil {
		return []string{name}
	}
	stars, _ := r.pattern.Capture(name)
	names := make([]string, len(r.names))
	for i, text := range r.names {
		pieces := strings.Split(text, "*")
		for k := 1; k < len(pieces); k++ {
			pieces[k] = stars[k-1] + pieces[k]
		}
		names[i] = strings.Join(pieces, "")
	}
	return names
}

// match returns the first rule outside busy that matches one of a tensor's names, and that name.
func (rules sourceRules) match(busy sourceRules, names ...string) (*sourceRule, string) {
	for _, r := range rules {
		if i := slices.IndexFunc(names, r.pattern.Match); i >= 0 && !slices.Contains(busy, r) {
			return r, names[i]
		}
	}
	return nil, ""
}

// sourceNames returns v's original name and aliases. A name that an exporter
// made up is left out, since another export may give it to another tensor.
func (p *Plan) sourceNames(v int32) []string {
	return append([]string{p.name(v)}, p.aliases(v)...)
}

// checkSources refuses entries that are malformed or can never apply.
func (d *draft) checkSources() error {
	rules, err := newSourceRules(d.cfg.Spec)
	if len(rules) == 0 {
		return err
	}
	reached, budget := make([]bool, len(rules)), maxSourceNames
	var visit func(busy sourceRules, names ...string)
	visit = func(busy sourceRules, names ...string) {
		budget--
		for _, r := range rules {
			reached[r.index] = reached[r.index] || slices.ContainsFunc(names, r.pattern.Match)
		}
		if r, name := rules.match(busy, names...); r != nil && r.names != nil && d.ctx.Err() == nil {
			for _, read := range r.reads(name) {
				if budget > 0 {
					visit(append(slices.Clip(busy), r), read)
				}
			}
		}
	}
	for _, v := range d.persistent() {
		visit(nil, d.sourceNames(v)...)
	}
	if budget <= 0 {
		return at(d.cfg.Spec, "sources", -1, fmt.Errorf("they expand to more than the limit of %d names", maxSourceNames))
	}
	if i := slices.Index(reached, false); i >= 0 && d.ctx.Err() == nil {
		hint := suggest.HintWithin(rules[i].pattern.Fragment(), d.allNames())
		return at(d.cfg.Spec, "sources", i, fmt.Errorf("pattern %q matches no persistent tensor and no name that another entry reads%s", rules[i].Match, hint))
	}
	return d.ctx.Err()
}

// A sourcePart is one tensor of the source plan, and where it lies in the target.
type sourcePart struct {
	v      int32
	window reshard.Window
	cast   bool
}

// An assembly is a tensor, in its original dim order, that its parts cover exactly.
type assembly struct {
	shape []int64
	parts []sourcePart
	// mapped says that a rule made it.
	mapped bool
}

// A missingSource is a name that the source lacks.
type missingSource struct {
	name string
	from *Plan
}

func (e missingSource) Error() string {
	return fmt.Sprintf("the source has no tensor %q%s", e.name, suggest.Hint(e.name, e.from.allNames()))
}

// A mapper finds the tensors of one plan in another.
type mapper struct {
	ctx            context.Context
	from, to       *Plan
	rules, earlier sourceRules // those of to and of from
	used           []bool
	// shadowed holds, by rule, a name that it would have mapped had the source not had it.
	shadowed map[int]string
	budget   int
}

func newMapper(ctx context.Context, from, to *Plan) (*mapper, error) {
	rules, err1 := newSourceRules(to.Spec())
	earlier, err2 := newSourceRules(from.Spec())
	return &mapper{ctx, from, to, rules, earlier, make([]bool, len(rules)), map[int]string{}, 2 * maxSourceNames}, errors.Join(err1, err2)
}

// direct returns the source's tensor under the first of the names that it has.
func (m *mapper) direct(names ...string) (*assembly, error) {
	for _, name := range names {
		v, ok := m.from.find(name)
		if !ok || m.from.placeOf(v).layout == nil || m.from.extra(v) == nil && !m.from.variable(v).Role.Persistent() && !m.from.keepsGradient(v) {
			continue
		}
		shape := toOriginal(m.from.placeOf(v).shape, m.from.originalDims(v))
		return &assembly{shape: slices.Clone(shape), parts: []sourcePart{{v: v, window: reshard.Whole(len(shape))}}}, nil
	}
	return nil, missingSource{names[0], m.from}
}

// find returns where v's elements come from, or nil if it is ignored, or
// needs no source and has none.
func (m *mapper) find(v int32) (*assembly, error) {
	names := m.to.sourceNames(v)
	rule, name := m.rules.match(nil, names...)
	a, err := m.direct(names...)
	if rule != nil {
		m.used[rule.index] = true
		switch {
		case err == nil && m.alreadyMapped(a.parts[0].v, rule):
			a.parts[0].cast = rule.Cast
		case rule.Ignore:
			return nil, nil
		default:
			whole := a
			a, err = m.apply(rule, name, names, nil)
			// A checkpoint may hold the tensor already joined.
			if _, missing := errors.AsType[missingSource](err); missing && whole != nil && rule.joins() && len(rule.Transpose) == 0 {
				a, err = whole, nil
				a.parts[0].cast = rule.Cast
			}
		}
	}
	_, missing := errors.AsType[missingSource](err)
	if missing && m.to.role(v) != program.Parameter.String() && (rule == nil || rule.names == nil) {
		return nil, nil
	}
	if err == nil {
		err = m.check(v, a)
	}
	if err != nil {
		return nil, fmt.Errorf("tensor %q: %w", m.to.name(v), err)
	}
	return a, nil
}

// alreadyMapped reports whether the source's own plan file has the same rule
// for its tensor, as two versions of one program do. The rule then describes a
// third party, such as a checkpoint, and must not be applied again.
func (m *mapper) alreadyMapped(source int32, rule *sourceRule) bool {
	earlier, _ := m.earlier.match(nil, m.from.sourceNames(source)...)
	return earlier != nil && !rule.Ignore && proto.Equal(earlier.Source, rule.Source)
}

func (m *mapper) check(v int32, a *assembly) error {
	pl := m.to.placeOf(v)
	if shape := toOriginal(pl.shape, m.to.originalDims(v)); !slices.Equal(shape, a.shape) {
		return fmt.Errorf("it has shape %v, but its source %s has shape %v", shape, m.describe(a), a.shape)
	}
	for _, part := range a.parts {
		if dtype := m.from.placeOf(part.v).dtype; dtype != pl.dtype && !part.cast {
			return fmt.Errorf("it is %s, but its source %q is %s; to convert it, give it cast: true under sources", pl.dtype, m.from.name(part.v), dtype)
		}
	}
	return nil
}

// describe names an assembly's parts, or the first few.
func (m *mapper) describe(a *assembly) string {
	var names []string
	for _, part := range a.parts[:min(len(a.parts), 3)] {
		names = append(names, fmt.Sprintf("%q", m.from.name(part.v)))
	}
	if more := len(a.parts) - len(names); more > 0 {
		names = append(names, fmt.Sprintf("%d more", more))
	}
	return strings.Join(names, " + ")
}

// resolve finds a name that a rule reads: in the source, or failing that through another rule.
func (m *mapper) resolve(name string, busy sourceRules) (*assembly, error) {
	if m.budget--; m.budget < 0 {
		return nil, fmt.Errorf("%w: sources expand to more than the limit of %d names", ErrTooLarge, maxSourceNames)
	}
	a, err := m.direct(name)
	switch rule, _ := m.rules.match(busy, name); {
	case rule == nil || rule.Ignore:
	case err != nil:
		m.used[rule.index] = true
		return m.apply(rule, name, []string{name}, busy)
	default:
		m.shadowed[rule.index] = name
	}
	return a, err
}

// apply carries out a rule that matched name, which is one of own.
func (m *mapper) apply(rule *sourceRule, name string, own []string, busy sourceRules) (*assembly, error) {
	if err := m.ctx.Err(); err != nil {
		return nil, err
	}
	busy = append(slices.Clip(busy), rule)
	var out *assembly
	for _, read := range rule.reads(name) {
		a, err := m.direct(own...)
		if rule.names != nil {
			a, err = m.resolve(read, busy)
		}
		if err == nil {
			err = a.shapeFor(rule)
		}
		if err == nil && out != nil {
			err = out.join(a, int(rule.Dim))
		}
		if _, missing := errors.AsType[missingSource](err); missing {
			return nil, err
		} else if err != nil {
			return nil, fmt.Errorf("source %q: %w", read, err)
		}
		if out == nil {
			out = a
		}
	}
	out.mapped = true
	return out, nil
}

// shapeFor makes an assembly into one of a rule's operands.
func (a *assembly) shapeFor(rule *sourceRule) error {
	if n := len(rule.Transpose); n > 0 && n != len(a.shape) {
		return fmt.Errorf("it has shape %v, but transpose %v has %d dims", a.shape, rule.Transpose, n)
	}
	var order []int
	for _, dim := range rule.Transpose {
		order = append(order, int(dim))
	}
	a.shape = toStored(a.shape, order)
	stacks, rank := len(rule.Stack) > 0, len(a.shape)
	if stacks {
		rank++
	}
	if rule.joins() && (int(rule.Dim) < -rank || int(rule.Dim) >= rank) {
		return fmt.Errorf("it has shape %v, so dim must be from %d to %d, not %d", a.shape, -rank, rank-1, rule.Dim)
	}
	dim := (int(rule.Dim) + rank) % max(rank, 1)
	if stacks {
		a.shape = slices.Insert(a.shape, dim, 1)
	}
	for i := range a.parts {
		part, w := &a.parts[i], &a.parts[i].window
		part.cast, w.Start, w.SourceDims = part.cast || rule.Cast, toStored(w.Start, order), toStored(w.SourceDims, order)
		if stacks {
			w.Start, w.SourceDims = slices.Insert(w.Start, dim, 0), slices.Insert(w.SourceDims, dim, -1)
		}
	}
	return nil
}

// join appends b along a dim, which counts from the end if negative.
func (a *assembly) join(b *assembly, dim int) error {
	dim = (dim + len(a.shape)) % len(a.shape)
	if len(a.shape) != len(b.shape) || !slices.Equal(a.shape[:dim], b.shape[:dim]) || !slices.Equal(a.shape[dim+1:], b.shape[dim+1:]) {
		return fmt.Errorf("its shape %v cannot be joined along dim %d to the %v before it", b.shape, dim, a.shape)
	}
	for _, part := range b.parts {
		part.window.Start[dim] += a.shape[dim]
		a.parts = append(a.parts, part)
	}
	a.shape[dim] += b.shape[dim]
	_, err := distattr.Elements(a.shape)
	return err
}

// checkShadowed refuses a rule that exists only to change a name which the
// source turned out to have, since leaving it out would be silently wrong.
func (m *mapper) checkShadowed() error {
	for _, r := range m.rules {
		if name, ok := m.shadowed[r.index]; ok && !m.used[r.index] && len(r.Transpose) > 0 && r.names == nil {
			return at(m.to.Spec(), "sources", r.index,
				fmt.Errorf("%q is never applied, since %q is read from the source as it is; put transpose on the entry that reads it", r.Match, name))
		}
	}
	return nil
}
