// Package ops knows what ops compute: for each op type, one function gives the
// shapes of the outputs and the sharding rule. The tables of all frameworks are
// made from the same builders, and their names do not collide.
package ops

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/rule"
	"github.com/distattr/distattrd/program"
)

// A builder describes one op type. It must depend only on the call.
type builder func(*call)

// table holds every op type that has no bodies.
var table = map[string]builder{}

// define adds the builder under each of the space-separated op types.
func define(opTypes string, b builder) {
	for _, t := range fields(opTypes) {
		if table[t] != nil {
			panic("ops: " + t + " is defined twice")
		}
		table[t] = b
	}
}

// A Type is the one tensor type.
type Type = flat.Type

// A Result holds the types and rules of a whole graph.
type Result struct {
	// TypeOf holds an index into Types for each variable.
	TypeOf []int32
	Types  []Type
	// Static marks the small values that are known without running anything.
	Static []bool
	// Rules holds one per op. Ops that are alike share it.
	Rules []*rule.Rule
	// Reasons says, for a missing rule, why the op's builder could give none.
	Reasons map[*rule.Rule]string
	// Ties pairs the variables that a branch or loop needs sharded alike, and
	// Whole lists those that it needs replicated.
	Ties  [][2]int32
	Whole []int32
	// Loops lists the ops whose bodies may run more than once.
	Loops []int32
}

// Infer works out every variable's type from the declared ones, and every op's
// rule. Custom rules replace the tables' for their op types.
func Infer(ctx context.Context, g *flat.Graph, declared []Type, custom map[string]*Custom) (_ *Result, err error) {
	work := budget.Open(ctx)
	defer work.Close(&err)
	n := &inferrer{work: work, graph: g, custom: custom, values: make([]*value, len(g.Vars)), declared: make([]*value, len(g.Vars)),
		interned: map[string]*value{}, outcomes: map[string]*outcome{}, visitsLeft: 8*len(g.Ops) + 1000,
		Result: &Result{Rules: make([]*rule.Rule, len(g.Ops)), Reasons: map[*rule.Rule]string{}}}
	for v, t := range declared {
		n.declared[v] = n.intern(&value{Type: t})
		if source := g.Vars[v]; len(source.Value) > 0 && source.Writes == 0 && source.Role == program.Const {
			n.values[v] = n.intern(&value{Type: t, nums: decode(t, source.Value)})
		}
	}
	if err := n.block(g.Root); err != nil {
		return nil, err
	}
	n.dropStaleRules()
	n.guardMutations()
	n.TypeOf, n.Static = make([]int32, len(g.Vars)), make([]bool, len(g.Vars))
	index := map[*value]int32{}
	for v := range g.Vars {
		val := n.value(int32(v))
		if _, seen := index[val.plain]; !seen {
			index[val.plain], n.Types = int32(len(n.Types)), append(n.Types, val.Type)
		}
		n.TypeOf[v], n.Static[v] = index[val.plain], val.nums != nil
	}
	return n.Result, nil
}

// dropStaleRules takes the rule from each op that gave a shape to a variable which, in the end, has none.
func (n *inferrer) dropStaleRules() {
	for i := range n.graph.Ops {
		op := &n.graph.Ops[i]
		for k, v := range op.Out {
			if v >= 0 && n.Rules[i].Out[k].Dims != nil && !n.value(v).Known() {
				n.Rules[i] = n.number(n.newCall(op).Rule)
				n.Rules[i].Missing = true
			}
		}
	}
}

type inferrer struct {
	*Result
	work             *budget.Meter
	graph            *flat.Graph
	custom           map[string]*Custom
	values, declared []*value
	interned         map[string]*value
	// outcomes remembers what builders did, since real graphs repeat their layers.
	outcomes map[string]*outcome
	rules    int
	// visitsLeft bounds the visits to ops, since loops may be gone through again.
	visitsLeft    int
	key, valueKey []byte
}

type outcome struct {
	out  []*value
	rule *rule.Rule
}

func (n *inferrer) value(v int32) *value {
	switch {
	case v < 0:
		return nil
	case n.values[v] != nil:
		return n.values[v]
	}
	return n.declared[v]
}

func (n *inferrer) block(b flat.Block) error {
	for i := b.Start; i < b.End; i = n.graph.Ops[i].End {
		n.visitsLeft--
		if n.visitsLeft < 0 {
			return errors.New("loops whose values change shape are nested too deep")
		}
		visit := n.plainOp
		if len(n.graph.Ops[i].Bodies) > 0 {
			visit = n.controlOp
		}
		if err := visit(i); err != nil {
			return err
		}
	}
	return nil
}

func (n *inferrer) plainOp(i int32) error {
	op := &n.graph.Ops[i]
	key := append(n.key[:0], op.Type...)
	for side, vars := range [][]int32{op.In, op.Out} {
		key = appendInts(append(key, 0), int64(len(vars)))
		for _, v := range vars {
			switch {
			case v < 0:
				key = appendInts(key, -1)
			case side == 0:
				key = appendInts(key, n.value(v).id)
			default:
				key = appendInts(key, n.declared[v].id)
			}
		}
	}
	for _, slots := range [][]program.Slot{op.Inputs, op.Outputs} {
		for _, s := range slots {
			key = appendInts(appendText(key, s.Name), int64(len(s.Vars)))
		}
	}
	if len(op.Attrs) > 0 {
		for _, name := range slices.Sorted(maps.Keys(op.Attrs)) {
			key = appendAttr(appendText(key, name), op.Attrs[name])
		}
	}
	// An op in a body may be on a branch that is never taken, so nothing there is an error.
	if op.Owner >= 0 {
		key = append(key, 1)
	}
	n.key = key
	n.work.Spend(budget.Program, 300+200*len(op.Attrs)+10*len(key))
	o := n.outcomes[string(key)]
	if o == nil {
		var err error
		if o, err = n.build(op); err != nil {
			return fmt.Errorf("%s: %w", n.graph.Label(i), err)
		}
		n.work.Hold(budget.Program, len(key))
		n.outcomes[string(key)] = o
	}
	n.Rules[i] = o.rule
	for k, v := range op.Out {
		if err := n.write(v, o.out[k]); err != nil {
			return fmt.Errorf("%s: %w", n.graph.Label(i), err)
		}
	}
	return nil
}

// write records what an op puts in a variable.
func (n *inferrer) write(v int32, val *value) error {
	if v < 0 {
		return nil
	}
	source := n.graph.Vars[v]
	if source.Writes > 1 || source.Role != program.Activation {
		val = val.plain
		old := n.values[v]
		if old == nil && source.Role != program.Activation {
			old = n.declared[v]
		}
		if old != nil && (!old.Known() || !val.Known()) {
			val = old
		} else if old != nil && !slices.Equal(old.Shape, val.Shape) {
			return fmt.Errorf("it writes %q with shape %v, but that has shape %v; a variable keeps one shape", source.Name, val.Shape, old.Shape)
		}
	}
	n.values[v] = val
	return nil
}

func (n *inferrer) newCall(op *flat.Op) *call {
	n.work.Hold(budget.Program, 400+100*(len(op.In)+len(op.Out)))
	c := &call{work: n.work, op: op, opset: n.graph.Program.ONNXOpset, out: make([]*value, len(op.Out)),
		Rule: &rule.Rule{In: make([]rule.Tensor, len(op.In)), Out: make([]rule.Tensor, len(op.Out))}}
	for _, v := range op.In {
		c.in = append(c.in, n.value(v))
	}
	for _, v := range op.Out {
		if c.declared = append(c.declared, nil); v >= 0 {
			c.declared[len(c.declared)-1] = n.declared[v]
		}
	}
	return c
}

func (n *inferrer) number(r *rule.Rule) *rule.Rule {
	r.ID = n.rules
	n.rules++
	return r
}

func (n *inferrer) build(op *flat.Op) (*outcome, error) {
	c, b := n.newCall(op), table[op.Type]
	if custom := n.custom[op.Type]; custom != nil {
		b = custom.build
	} else if b == nil {
		b = atenBuilder(op.Type)
	}
	var err error = unknown("")
	if b != nil {
		err = c.run(b)
	}
	var reason unknown
	if err != nil && !errors.As(err, &reason) {
		if op.Owner < 0 {
			return nil, err
		}
		reason = unknown(err.Error())
	}
	if err != nil {
		c = n.newCall(op)
		c.Missing, c.out = true, c.declared
		n.Reasons[c.Rule] = string(reason)
	}
	for k, val := range c.out {
		if val != nil {
			c.out[k] = n.intern(val)
		}
	}
	return &outcome{c.out, n.number(c.Rule)}, nil
}

// unknown is why a builder has no rule for an op that may well be right.
type unknown string

func (u unknown) Error() string { return string(u) }

// A failure carries an error out of a builder.
type failure struct{ error }

// run calls a builder and checks its work. Builders index operands and
// attributes freely, so one that trips yields no rule. The op may be malformed,
// but the builder may as well have missed a case.
func (c *call) run(b builder) (err error) {
	defer func() {
		switch p := recover().(type) {
		case nil:
		case failure:
			err = p.error
		case runtime.Error:
			err = unknown(fmt.Sprintf("distattrd's own rule failed (%v), which is a bug in distattrd if the op is valid; add a rule under rules:", p))
		default:
			panic(p)
		}
	}()
	b(c)
	for k, declared := range c.declared {
		if declared != nil {
			c.settle(k, declared)
		}
	}
	c.close()
	return nil
}

// settle reconciles output k with its declaration.
func (c *call) settle(k int, declared *value) {
	out := c.out[k]
	if out == nil {
		// The builder did not describe it, so it is right only if nothing is cut.
		c.out[k] = declared
		return
	}
	if _, err := distattr.Elements(out.Shape); err != nil && out.Known() {
		c.fail("output %q: %w", c.op.OutputNames()[k], err)
	}
	agrees := func(want, got int64) bool { return want == -1 || want == got }
	if !declared.Unranked && !c.looseShapes && out.Known() && !slices.EqualFunc(declared.Shape, out.Shape, agrees) {
		c.fail("output %q is declared with shape %v, but its inputs give it %v", c.op.OutputNames()[k], declared.Shape, out.Shape)
	}
	if declared.DType != "" && declared.DType != out.DType {
		out.DType, out.nums = declared.DType, nil
	}
}

// close makes the rule safe: a factor that an output neither has nor is reduced over stays whole.
func (c *call) close() {
	var active []int
	for k := range c.Out {
		t := &c.Out[k]
		if c.declared[k] == nil || t.Passive {
			continue
		}
		c.work.Spend(budget.Program, 20*len(c.Factors))
		active = append(active, k)
		groups := map[int]bool{}
		for _, d := range t.Dims {
			for _, f := range d.Factors {
				groups[c.Factors[f].Group] = true
			}
		}
		for f := range c.Factors {
			if factor := &c.Factors[f]; !groups[factor.Group] && !factor.Reduces {
				factor.Whole = true
			}
		}
		if !c.out[k].Known() {
			c.unknown("the shape of an output is not known")
		}
	}
	if !slices.Equal(active, []int{0}) {
		c.Linear = nil
	}
}
