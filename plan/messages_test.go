package plan_test

import (
	"strings"
	"testing"
)

func openInputs() graph {
	g := newGraph().input("ids", -1, -1).input("past.0", -1, 8).input("past.1", -1, 8).input("unread", -1)
	g.Var("ids").DimNames = []string{"batch", "seq"}
	return g.op("a = Relu ids").op("past.sum = Add past.0 past.1")
}

func TestAllInputsWithoutAShapeAreReportedAtOnce(t *testing.T) {
	refused(t, openInputs().Program, "mesh: dp=2", "3 input(s)",
		`"past.1" [-1 8]`, `dims: {batch: N, seq: N} and shapes: {"past.0": [SIZES], "past.1": [SIZES]}`)
}

func TestShapesTakePatterns(t *testing.T) {
	p := complete(t, openInputs().Program, `{mesh: dp=2, shapes: {"past.*": [4, 8], past.1: [1, 8], "{ids,past.0}": [2, 3]}}`)
	for name, rows := range map[string]int64{"past.0": 4, "past.1": 1, "ids": 2, "past.sum": 4} {
		expect(t, must(p.Tensor(name)).Shape[0], rows)
	}
	refused(t, openInputs().Program, `{mesh: dp=2, shapes: {"pest.*": [4, 8]}}`, "no input matches")
	refused(t, openInputs().Program, `{mesh: dp=2, shapes: {"past.*": [4, 9]}}`, `"past.0" has shape [-1 8]`)
}

func TestACutBatchOfOneIsAWarning(t *testing.T) {
	g := newGraph().input("x", 1, 8).op("y = Relu x")
	warnings := complete(t, g.Program, `{mesh: dp=2, strict: true, shard: {x: "[dp, _]"}}`).Warnings()
	expect(t, len(warnings), 1, strings.HasPrefix(warnings[0], `tensor "x": dim 0 has size 1`), true)
	for _, spec := range []string{`{mesh: dp=2, shard: {x: "[_, dp]"}}`, `{mesh: dp=1, shard: {x: "[dp, _]"}}`} {
		expect(t, len(complete(t, g.Program, spec).Warnings()), 0)
	}
}

func TestRulesThatAreNotUsedAreWarnings(t *testing.T) {
	g := newGraph().input("x", 4).op("y = my.scan x")
	body := g.Ops[0].AddBlock("body")
	body.Outputs = addOp(body, "z = Relu x").OutputNames()
	p := complete(t, g.Program, `{mesh: dp=2, rules: {Rellu: "a -> a", my.scan: "a -> a"}}`)
	for _, want := range []string{`no op has the type "Rellu"`, `"my.scan" cannot apply to an op with a body`} {
		expect(t, strings.Contains(strings.Join(p.Warnings(), "\n"), want), true)
	}
	refused(t, g.Program, `{mesh: dp=2, rules: {absent: "a b -> a"}}`, "no output has b")
}

func TestACollectiveNamesItsOp(t *testing.T) {
	g := newGraph().input("x", 4, 8).op("y = Hardmax x")
	g.Ops[0].Name = "pick"
	const spec = `{mesh: dp=2, shard: {x: "[_, dp]"}}`
	expect(t, complete(t, g.Program, spec).Collectives()[0].Op, "Hardmax #0 named pick")
	g.Ops[0].Scope = "head"
	expect(t, complete(t, g.Program, spec).Collectives()[0].Op, "Hardmax #0 in head")
}
