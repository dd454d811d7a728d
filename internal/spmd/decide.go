package spmd

import (
	"cmp"
	"math"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/internal/rule"
)

// An operand is what an op finds at an input, or must deliver at an output.
// Decisions are remembered by these, since real graphs repeat their layers.
type operand struct {
	kind int32 // -1 if omitted
	// have is how an input lies, and copied how an earlier op left a copy of it.
	have, copied *layout
	// want is an output's target, if it has one.
	want target
	// entry is what a stated op attribute says.
	entry *layout
	flags uint8
}

const (
	isWeight = 1 << iota
	isGathered
	// mustReduce says that an input's partial value goes no further, or that an output's variable cannot hold one.
	mustReduce
)

// factorBytes is what an assignment keeps for each factor.
const factorBytes = 32

// A decision is how an op runs.
type decision struct {
	id         int32
	assignment *assignment
	// operands holds what the op needs of each input and gives each output,
	// and results what each output's variable then is.
	operands, results []*layout
	impl              string
	// couldMove says that moving a cut to another dim would have been cheaper here.
	couldMove bool
	finding   string
}

// A score ranks assignments; its fields are compared in order.
type score struct {
	// broken counts stated entries that do not hold.
	broken int
	// weights is the cost of moving weights.
	weights float64
	// drops says that an input gives up a cut.
	drops bool
	price
	// local is the bytes of the outputs: the less, the more the work is spread.
	local int64
}

func (s score) less(t score) bool {
	switch {
	case s.broken != t.broken:
		return s.broken < t.broken
	case s.weights != t.weights:
		return s.weights < t.weights
	case s.drops != t.drops:
		return t.drops
	case s.price.less(t.price) || t.price.less(s.price):
		return s.price.less(t.price)
	}
	return s.local < t.local
}

func idOf(l *layout) int64 {
	if l == nil {
		return -1
	}
	return int64(l.id)
}

// decide returns the best way to run an op on mesh m.
func (e *engine) decide(r *rule.Rule, m int32, operands []operand, move bool) *decision {
	key := appendInts(e.key[:0], int64(r.ID), int64(m))
	if move {
		key[0] ^= 1 // a rule's id is not negative, so its lowest bit is free
	}
	for i := range operands {
		o := &operands[i]
		key = appendInts(key, int64(o.kind), idOf(o.have), idOf(o.copied), idOf(o.want.layout), idOf(o.entry), int64(o.want.open))
		key = append(key, o.flags)
	}
	e.key = key
	d := e.decisions[string(key)]
	if d == nil {
		e.work.Hold(budget.Propagation, 400+40*len(operands)+factorBytes*len(r.Factors))
		d = (&chooser{engine: e, rule: r, mesh: m, operands: operands, move: move}).choose()
		d.id = int32(len(e.decisions) + len(e.refined))
		e.decisions[string(key)] = d
	}
	return d
}

// A chooser weighs the ways to run one op.
type chooser struct {
	*engine
	rule     *rule.Rule
	mesh     int32
	operands []operand
	move     bool
	// lies holds, per operand, the layouts whose cuts it offers to the op.
	lies [][]*layout
}

func (c *chooser) choose() *decision {
	blank := &assignment{layouts: &c.layouts, rule: c.rule, mesh: c.mesh, factors: make([]digit.Dim, len(c.rule.Factors))}
	c.lies = make([][]*layout, len(c.operands))
	for k, o := range c.operands {
		blank.kinds = append(blank.kinds, o.kind)
		if blank.tensor(k).Use == rule.Any {
			continue
		}
		for _, l := range []*layout{o.entry, o.have, o.copied, o.want.layout} {
			if l != nil && (o.entry == nil || l == o.entry) {
				if l = c.on(l, c.mesh); o.flags&isGathered != 0 && o.entry == nil {
					l = c.without(l, c.FSDP[c.mesh])
				}
				c.lies[k] = append(c.lies[k], l)
			}
		}
	}
	var best *decision
	var bestScore score
	consider := func(a *assignment) bool {
		d, s := c.evaluate(a)
		if best != nil && !s.less(bestScore) {
			return false
		}
		best, bestScore = d, s
		return true
	}
	for _, start := range append(c.passes(blank), blank) {
		c.merges(start, consider)
	}
	if stays := best; bestScore.drops && bestScore.broken == 0 {
		if c.moves(stays.assignment, consider); best != stays && !c.move {
			best, stays.couldMove = stays, true
		}
	}
	if best.finding = cmp.Or(c.rule.Flaw, c.cutUnit(best)); bestScore.broken > 0 || c.rule.Missing {
		c.keepEntries(best)
	}
	return best
}

// passes returns a start for each way in which partial inputs can stay partial.
func (c *chooser) passes(blank *assignment) (starts []*assignment) {
	g := c.grid(c.mesh)
	for _, group := range c.rule.Linear {
		c.work.Spend(budget.Propagation, 20*len(group))
		var partial []distattr.Partial
		for _, k := range group {
			if o := c.operands[k]; len(c.lies[k]) > 0 && (o.flags&mustReduce == 0 || o.entry != nil) {
				partial = append(partial, c.lies[k][0].partial...)
			}
		}
		if len(partial) == 0 {
			continue
		}
		op := partial[0].Op
		if op != distattr.Sum && op != distattr.Avg && c.rule.View == rule.Copies ||
			slices.ContainsFunc(partial, func(p distattr.Partial) bool { return p.Op != op }) {
			continue
		}
		a := blank.clone()
		a.passed, a.through = g.Partials(partial), group
		starts = append(starts, a)
	}
	return starts
}

// merges lets each operand in turn have its way, alone and then with what the others add.
func (c *chooser) merges(start *assignment, consider func(*assignment) bool) {
	var led []*assignment
	for k, lies := range c.lies {
		for _, l := range lies {
			a := start.clone()
			a.adopt(k, l)
			same := func(b *assignment) bool {
				c.work.Spend(budget.Propagation, 10+3*len(a.factors))
				return slices.EqualFunc(a.factors, b.factors, identical)
			}
			if same(start) || slices.ContainsFunc(led, same) {
				continue
			}
			led = append(led, a)
			c.work.Hold(budget.Propagation, factorBytes*len(a.factors))
			all := a.clone()
			// Weights come first, since they are used where they lie.
			for _, flag := range []uint8{isWeight, 0} {
				for j, others := range c.lies {
					if j != k && len(others) > 0 && c.operands[j].flags&isWeight == flag {
						all.adopt(j, others[0])
					}
				}
			}
			if consider(all); !same(all) {
				consider(a)
			}
		}
	}
	c.work.Release(budget.Propagation, factorBytes*len(start.factors)*len(led))
	consider(start)
}

func identical(a, b digit.Dim) bool { return a.Odd == b.Odd && slices.Equal(a.Digits, b.Digits) }

// moves tries the cuts that an input has to give up on its other factors.
func (c *chooser) moves(from *assignment, consider func(*assignment) bool) {
	g := c.grid(c.mesh)
	for k, lies := range c.lies[:len(c.rule.In)] {
		if len(lies) == 0 || c.operands[k].flags&isWeight != 0 {
			continue
		}
		for _, span := range spansOf(g, lies[0].dims, nil) {
			if slices.ContainsFunc(spansOf(g, from.factors, from.passed), span.Overlaps) {
				continue
			}
			base := from
			for _, d := range c.rule.In[k].Dims {
				for _, f := range d.Factors {
					below := c.rule.Factors[f].Size
					if digits := base.factors[f].Digits; len(digits) > 0 {
						below = digits[len(digits)-1].Stride
					}
					if below > 0 && below%span.Size() == 0 && !d.Concat {
						a := base.clone()
						if a.offer(f, digit.Even(digit.Digit{Span: span, Stride: below / span.Size()})); consider(a) {
							from = a
						}
					}
				}
			}
		}
	}
}

func (c *chooser) evaluate(a *assignment) (*decision, score) {
	d := &decision{assignment: a, operands: a.operands(), impl: a.impl()}
	var s score
	inputs := len(c.rule.In)
	for k, need := range d.operands[:inputs] {
		o := c.operands[k]
		if need == nil {
			continue
		}
		if c.rule.In[k].Use == rule.Shaped && len(c.lies[k]) > 0 && c.reduced(c.lies[k][0]) == need {
			need = c.lies[k][0]
			d.operands[k] = need
		}
		if o.entry != nil {
			if need != o.entry {
				s.broken++
			}
			continue
		}
		if o.flags&isGathered != 0 && c.axes(need)&c.FSDP[c.mesh] != 0 && len(need.partial) == 0 {
			s.weights = math.Inf(1)
		}
		p := c.price(c.lies[k][0], need)
		if o.copied != nil && c.price(o.copied, need).less(p) {
			p = c.price(o.copied, need)
		}
		if s.price = s.plus(p); o.flags&isWeight != 0 {
			s.weights += p.cost
		}
		s.drops = s.drops || !slices.ContainsFunc(c.lies[k], func(l *layout) bool { return c.contains(need, l) })
	}
	for k, gives := range d.operands[inputs:] {
		o := c.operands[inputs+k]
		d.results = append(d.results, c.result(o, gives))
		if gives == nil {
			continue
		}
		if o.entry != nil && gives != o.entry {
			s.broken++
		}
		s.local += d.results[k].bytes
		switch {
		case o.want.layout != nil:
			s.price = s.plus(c.price(gives, d.results[k]))
		case len(gives.partial) > 0 && !slices.Equal(gives.partial, a.passed):
			// A new partial value will have to be reduced. One that passes through had to be anyway.
			s.price = s.plus(c.price(gives, c.reduced(gives)))
		}
	}
	return d, s
}

// result returns the layout of an output's variable, given what the op gives.
func (e *engine) result(o operand, gives *layout) *layout {
	switch {
	case gives == nil:
		return nil
	case o.want.layout != nil:
		return e.fill(o.want, gives)
	case o.flags&mustReduce != 0:
		return e.reduced(gives)
	}
	return gives
}

// keepEntries makes a decision say what was stated, and notes how that differs from what the op computes.
func (c *chooser) keepEntries(d *decision) {
	if !c.rule.Missing {
		d.finding = c.disagreement(d)
	}
	for k, o := range c.operands {
		if o.entry == nil {
			continue
		}
		if d.operands[k] = o.entry; k >= len(c.rule.In) {
			d.results[k-len(c.rule.In)] = c.result(o, o.entry)
		}
	}
}
