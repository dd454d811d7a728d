package plan_test

import (
	"testing"

	"github.com/distattr/distattrd/plan"
)

func TestAPlanFromBeforeAnOpHadARuleStillLowers(t *testing.T) {
	parts := func(activation string) [][]byte {
		g := newGraph().input("x", 4, 8).weight("w", 8, 8).ints("rows", 1, 0).ints("sizes", 2, 16)
		g.op("h = MatMul x w").op("a = " + activation + " h").op("b = Softmax a").op("c = Reshape b sizes").op("y = Gather c rows")
		return must(complete(t, g.Program, "{mesh: dp=2, optimizer: {kind: adam}, shard: {x: [dp, _]}}").Parts())
	}
	// The program has an op with a rule, and the plan is that of one without.
	p := must(plan.FromParts([][]byte{parts("com.microsoft.Gelu")[0], parts("my.gelu")[1]}))
	ops := 0
	for _, instruction := range must(p.Lower(1)).Instructions {
		if op := instruction.GetOp(); op != nil {
			ops++
			expect(t, len(op.Lookups), 0, op.Statistics == nil, true)
		}
	}
	expect(t, ops, 7, p.Summary().OpsWithoutRule, 4)
}
