package inmesh

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/pass/annotate"
	"github.com/distattr/distattrd/internal/pass/bind"
	"github.com/distattr/distattrd/internal/pass/dataflow"
	"github.com/distattr/distattrd/internal/pass/declare"
	"github.com/distattr/distattrd/internal/pass/infer"
	"github.com/distattr/distattrd/internal/pass/spmd"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/strategy"
	"github.com/distattr/distattrd/mesh"
	"github.com/distattr/distattrd/program"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// problemOf returns that of a graph with all axes free.
func problemOf(p *program.Program, planFile string) *Problem {
	s := spaceOf(p, planFile)
	return must(s.Problem(s.File))
}

func spaceOf(p *program.Program, planFile string) *Space {
	g := flat.New(p)
	file := must(planfile.Check(nil, must(planfile.Parse(nil, []byte(planFile))), mesh.Mesh{}))
	bound := must(bind.Run(nil, g, file))
	typed := must(infer.Run(nil, g, bound.Types, bound.Rules))
	flow := dataflow.Run(nil, g, typed)
	m := must(New(nil, Input{
		Graph: g, Typed: typed, Flow: flow, File: file, IsOnlyMesh: true,
		Stated: must(annotate.Run(nil, must(declare.Run(nil, g, typed.Type, file)), file, true)),
		Propagate: func(stated *annotate.Result, file *planfile.File) (*spmd.Result, error) {
			return spmd.Run(nil, spmd.Input{Graph: g, Typed: typed, Flow: flow, Stated: stated, File: file})
		},
	}))
	return must(m.Space(file, nil, math.MaxUint32))
}

// randomGraph has so many products, sums and activations of square matrices, which may share their inputs.
func randomGraph(random *rand.Rand, ops int) *program.Program {
	p, size := &program.Program{}, int64(256)<<random.IntN(6)
	p.AddVar("v0", program.Input, program.Float32, size, size)
	for i := range ops {
		last, earlier, out := fmt.Sprint("v", i), fmt.Sprint("v", random.IntN(i+1)), fmt.Sprint("v", i+1)
		p.Vars = append(p.Vars, &program.Var{Name: out, Unranked: true})
		switch random.IntN(4) {
		case 0:
			p.AddOp("Add").In("", last, earlier).Out("", out)
		case 1:
			p.AddOp([]string{"Relu", "Softmax", "Transpose"}[random.IntN(3)]).In("", last).Out("", out)
		default:
			p.AddVar("w"+out, program.Parameter, program.Float32, size, size)
			p.AddOp("MatMul").In("", last, "w"+out).Out("", out)
		}
	}
	return p
}

// bruteForce visits the weighed cost and the peak of every choice of options that go together.
func bruteForce(p *Problem, weights Time, visit func(cost float64, peak int64)) {
	choices := make([]int, len(p.nodes))
	tables := make([][]int64, len(p.edges))
	for k, e := range p.edges {
		tables[k] = p.table(e, weights)
	}
	var choose func(n int, cost float64)
	choose = func(n int, cost float64) {
		if n == len(p.nodes) {
			held := make([]int64, 2*len(p.Graph.Ops)+2)
			for _, l := range p.loads {
				for instant := l.Start; instant < l.End; instant++ {
					held[instant] += l.Bytes[choices[l.Node]]
				}
			}
			visit(cost, slices.Max(held))
			return
		}
		for choices[n] = range p.nodes[n].times {
			own := cost + p.nodes[n].times[choices[n]].Weighed(weights)
			for k, e := range p.edges {
				if a, b := e.from.node.index, e.to.node.index; max(a, b) == n {
					own += float64(tables[k][choices[a]*len(e.to.node.times)+choices[b]]) * tick
				}
			}
			if own < maxSeconds {
				choose(n+1, own)
			}
		}
	}
	choose(0, 0)
}

func TestSolveEqualsBruteForce(t *testing.T) {
	random, weights := rand.New(rand.NewPCG(17, 1)), Time{GPU: 0.8, Links: 0.1, Host: 0.1}
	solved, bound := 0, 0
	for range 150 {
		planFile := "cluster: H100\nmesh: x=4\n" + []string{"", "optimizer: sgd\n", "fsdp: [x]\n", "shard: {v0: [_, x]}"}[random.IntN(4)]
		p := problemOf(randomGraph(random, 2+random.IntN(3)), planFile)
		all := 1.0
		for _, n := range p.nodes {
			all *= float64(len(n.times))
		}
		if all > 30_000 {
			continue
		}
		free := p.Solve(Goal{Weights: weights})
		for _, bytes := range []int64{0, free.Peak - 1, free.Peak * 3 / 4} {
			least := math.Inf(1)
			bruteForce(p, weights, func(cost float64, peak int64) {
				if bytes == 0 || peak <= bytes {
					least = min(least, cost)
				}
			})
			got := p.Solve(Goal{Weights: weights, Bytes: bytes})
			if got.Fits == math.IsInf(least, 1) {
				t.Fatalf("%swithin %d: fits is %v, and the least cost %v", planFile, bytes, got.Fits, least)
			}
			if cost := got.Weighed(weights); got.Fits && (math.Abs(cost/least-1) > closeEnough || got.Bound > least) {
				t.Fatalf("%swithin %d: got %v with the bound %v, want %v", planFile, bytes, cost, got.Bound, least)
			}
			solved++
			if got.Fits && got.Weighed(weights) > free.Weighed(weights) {
				bound++
			}
		}
	}
	if solved < 150 || bound < 10 {
		t.Errorf("%d problems were solved, and memory bound %d", solved, bound)
	}
}

func tinyProblems() map[string]*Problem {
	problems := map[string]*Problem{}
	for _, name := range []string{"tiny-llama.onnx.gz", "tiny-llama.joint.json.gz"} {
		problems[name] = problemOf(must(format.ReadFile("../../testdata/"+name)), "{cluster: H100, mesh: 'x=2,y=2'}")
	}
	return problems
}

// Propagation checks each way as it would an attribute that a user has stated.
func TestEveryWayAgreesWithItsRule(t *testing.T) {
	for name, p := range tinyProblems() {
		ways := 0
		for _, own := range p.sites {
			for _, o := range own.options {
				op := strategy.Op{Rule: own.Rule, Mesh: p.mesh}
				for k, l := range o.Operands {
					op.Operands = append(op.Operands, strategy.Operand{Type: own.Types[k], Stated: l})
				}
				for choice := range p.layouts.Choices(op) {
					if choice.Finding != "" {
						t.Errorf("%s: %s: %s", name, p.Graph.Label(own.op), choice.Finding)
					}
					break
				}
				ways++
			}
		}
		if ways < 1000 {
			t.Errorf("%s has only %d ways", name, ways)
		}
	}
}

// The twin searches for each route.
func TestScaledRoutesAreNearlyThoseOfAPlan(t *testing.T) {
	p := problemOf(must(format.ReadFile("../../testdata/tiny-llama.onnx.gz")), "{cluster: H100, mesh: 'x=2,y=2'}")
	random, near := rand.New(rand.NewPCG(17, 2)), 0
	const pairs = 2000
	for tried := 0; tried < pairs; {
		e := p.edges[random.IntN(len(p.edges))]
		from := e.from.ports.values[random.IntN(len(e.from.ports.values))]
		to := e.to.ports.values[random.IntN(len(e.to.ports.values))]
		if got := p.move(from, to); got.calls > 0 {
			var want move
			for _, step := range *p.plan(from, to) {
				step.Seconds *= from.bytes()
				want.add(step)
			}
			tried++
			if math.Abs(got.alone/want.alone-1) < 0.05 {
				near++
			}
		}
	}
	if near < pairs*95/100 {
		t.Errorf("only %d of %d moves are within 5%%", near, pairs)
	}
}

// Each layout is the solution with one statement changed at random.
func TestNoLayoutCostsLessThanTheBound(t *testing.T) {
	const planFile = "{cluster: {gpu: H100, flops: 1TFLOP/s, memory_rate: 10GB/s}, mesh: 'x=2,y=2', optimizer: sgd}"
	p, weights := problemOf(must(format.ReadFile("../../testdata/tiny-llama.onnx.gz")), planFile), Time{GPU: 1}
	solution, random := p.Solve(Goal{Weights: weights}), rand.New(rand.NewPCG(17, 4))
	found := must(p.State(solution, true))
	if own := must(p.Measure(p.file, found, weights)).GPU; math.Abs(own/solution.Bound-1) > 0.002 {
		t.Errorf("the solution's own statements cost %v, and its bound is %v", own, solution.Bound)
	}
	for range 40 {
		statements := slices.Clone(found)
		at := random.IntN(len(statements))
		dims := slices.Repeat([]string{"_"}, len(statements[at].Sharding.Dims))
		dims[random.IntN(len(dims))] = []string{"_", "x", "y", "x*y"}[random.IntN(4)]
		statements[at].Sharding = must(distattr.Parse("["+strings.Join(dims, ",")+"]", p.grid.Mesh, len(dims)))
		if own := must(p.Measure(p.file, statements, weights)).GPU; own < solution.Bound {
			t.Errorf("%s as %v costs %v, below the bound of %v", p.Graph.Name(statements[at].Vars[0]), dims, own, solution.Bound)
		}
	}
}

func TestFold(t *testing.T) {
	run := func(first, length int32) (kinds []int32) {
		for k := range length {
			kinds = append(kinds, first+k)
		}
		return kinds
	}
	dense, sparse := run(100, 20), run(200, 30)
	for name, c := range map[string]struct {
		kinds   []int32
		classes int
	}{
		"no repeats":           {run(0, 50), 50},
		"layers between ends":  {slices.Concat(run(0, 5), slices.Repeat(dense, 30), run(50, 3)), 28},
		"two kinds in turn":    {slices.Repeat(slices.Concat(dense, dense, sparse), 6), 50},
		"one kind, then other": {slices.Concat(slices.Repeat(dense, 3), slices.Repeat(sparse, 9)), 50},
		"short layers":         {slices.Repeat(run(0, 3), 40), 18},
	} {
		first := fold(nil, c.kinds)
		for i, class := range first {
			if c.kinds[class] != c.kinds[i] {
				t.Fatalf("%s: %d and %d differ", name, i, class)
			}
		}
		if got := len(slices.Compact(slices.Sorted(slices.Values(first)))); got != c.classes {
			t.Errorf("%s: %d classes, want %d", name, got, c.classes)
		}
	}
}

func TestLayersAreSolvedOnce(t *testing.T) {
	nodes := func(layers int) int {
		config := fmt.Sprintf(`{"model_type": "llama", "vocab_size": 512, "hidden_size": 256, "intermediate_size": 512,
			"num_hidden_layers": %d, "num_attention_heads": 4}`, layers)
		const planFile = "{cluster: H100, mesh: x=2, dims: {batch: 2, seq: 64}, optimizer: sgd}"
		model := must(format.ReadFor(t.Context(), []byte(config), must(planfile.Parse(nil, []byte(planFile)))))
		return len(problemOf(model, planFile).nodes)
	}
	if few, many := nodes(4), nodes(40); few != many {
		t.Errorf("4 layers have %d nodes, and 40 have %d", few, many)
	}
}

func TestLargerSpacesGetFewerWays(t *testing.T) {
	for _, c := range []struct {
		mesh              string
		hasRarer, isLarge bool
	}{{"x=2", true, false}, {"x=2,y=8", true, false}, {"x=2,y=2,z=2", false, true}} {
		s := spaceOf(must(format.ReadFile("../../testdata/tiny-llama.onnx.gz")), "cluster: H100\nmesh: "+c.mesh)
		if s.hasRarer != c.hasRarer || s.IsLarge() != c.isLarge {
			t.Errorf("%s has %d pairs, and rarer ways: %v", c.mesh, s.pairs(), s.hasRarer)
		}
	}
}
