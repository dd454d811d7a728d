package ops

import (
	"fmt"
	"runtime"
	"slices"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/rule"
)

// A Call is one op as its builder sees it. The builder makes dims out of new
// factors, binds the inputs to them, and gives the outputs theirs, which also
// sets their shapes. An input that it does not mention must be replicated.
//
// Methods take operands by index, where -1 is an omitted one.
type Call struct {
	// Rule is the rule being built.
	*rule.Rule
	Op *flat.Op
	// Opset is the version of the operator set that the op follows; 0 is the newest.
	Opset int
	// Inputs holds what is known of the inputs, and Declared what the program
	// declares of the outputs. Both are nil for an omitted operand, and read-only.
	Inputs, Declared []*Value
	// Outputs holds what the builder has given the outputs so far.
	Outputs []*Value
	// StaleShapes says that the outputs' declared shapes are not to be checked.
	StaleShapes bool

	work *budget.Meter
	// Under Slots, outer is the call with the op's own order of operands, and order holds each input's index in it.
	outer *Call
	order []int
}

// NewCall returns a call with an empty rule, in which every operand is replicated.
func NewCall(work *budget.Meter, op *flat.Op, opset int, inputs, declared []*Value) *Call {
	return &Call{
		Rule:     &rule.Rule{In: make([]rule.Tensor, len(inputs)), Out: make([]rule.Tensor, len(declared))},
		Op:       op,
		Opset:    opset,
		Inputs:   inputs,
		Declared: declared,
		Outputs:  make([]*Value, len(declared)),
		work:     work,
	}
}

// A NoRuleError says why an op that may well be valid has no rule. It is empty if there is nothing to add.
type NoRuleError string

func (e NoRuleError) Error() string { return string(e) }

// A failure carries an error out of a builder.
type failure struct{ error }

// Fail ends the builder with an error: the op contradicts itself.
func (c *Call) Fail(format string, args ...any) { panic(failure{fmt.Errorf(format, args...)}) }

// NoRule ends the builder with a NoRuleError: the op may be valid, but it runs replicated.
func (c *Call) NoRule(reason string) { panic(failure{NoRuleError(reason)}) }

// Run calls a builder and checks its work. An output that the builder does not
// describe gets its entry in Declared.
//
// Builders index operands and attributes freely, so one that panics with a
// run-time error yields a NoRuleError. The op may be malformed, but the builder
// may as well have missed a case.
func (c *Call) Run(b Builder) (err error) {
	defer func() {
		switch p := recover().(type) {
		case nil:
		case failure:
			err = p.error
		case runtime.Error:
			err = NoRuleError(fmt.Sprintf("distattrd's own rule failed (%v), "+
				"which is a bug in distattrd if the op is valid; add a rule under rules:", p))
		default:
			panic(p)
		}
	}()
	b(c)
	for k, declared := range c.Declared {
		if declared != nil {
			c.checkOutput(k, declared)
		}
	}
	c.makeSafe()
	return nil
}

// checkOutput reconciles output k with its declaration.
func (c *Call) checkOutput(k int, declared *Value) {
	out := c.Outputs[k]
	if out == nil {
		// The builder did not describe it, so it is right only if nothing is cut.
		c.Outputs[k] = declared
		return
	}
	if _, err := distattr.Elements(out.Shape); err != nil && out.Known() {
		c.Fail("output %q: %w", c.Op.OutputNames()[k], err)
	}
	agrees := func(want, got int64) bool { return want == -1 || want == got }
	if !declared.Unranked && !c.StaleShapes && out.Known() && !slices.EqualFunc(declared.Shape, out.Shape, agrees) {
		c.Fail("output %q is declared with shape %v, but its inputs give it %v",
			c.Op.OutputNames()[k], declared.Shape, out.Shape)
	}
	if declared.DType != "" && declared.DType != out.DType {
		out.DType = declared.DType
		out.Elements = nil
	}
}

// makeSafe keeps whole each factor that some output neither has nor is reduced over, be it by statistics.
func (c *Call) makeSafe() {
	var active []int
	for k := range c.Out {
		t := &c.Out[k]
		if c.Declared[k] == nil || t.Passive {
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
			if factor := &c.Factors[f]; !groups[factor.Group] && !factor.Reduces && factor.Stats == nil {
				factor.Whole = true
			}
		}
		if !c.Outputs[k].Known() {
			c.NoRule("the shape of an output is not known")
		}
	}
	if !slices.Equal(active, []int{0}) {
		c.Linear = nil
	}
}
