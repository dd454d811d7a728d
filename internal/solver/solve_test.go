package solver_test

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/distattr/distattrd/internal/budget"
	"github.com/distattr/distattrd/internal/solver"
)

// randomProblem has forbidden pairs, parallel and self edges, ties, huge costs and limits that bind or cannot be met.
func randomProblem(r *rand.Rand) *solver.Problem {
	largest := []int64{3, 100, 1e6, 1e15, solver.Forbidden / 8, solver.Forbidden}[r.IntN(6)]
	forbidden := []float64{0, 0, 0.1, 0.4}[r.IntN(4)]
	costs := func(n int, forbidden float64) []int64 {
		table := make([]int64, n)
		for i := range table {
			table[i] = r.Int64N(largest) >> r.IntN(4)
			if r.Float64() < forbidden {
				table[i] = []int64{solver.Forbidden, 1e18, math.MaxInt64}[r.IntN(3)]
			}
		}
		return table
	}
	p := &solver.Problem{}
	nodes := 1 + r.IntN(8)
	for range nodes {
		p.Costs = append(p.Costs, costs(1+r.IntN(4), forbidden/4))
	}
	for range r.IntN(4 * nodes) {
		a, b := r.IntN(nodes), r.IntN(nodes)
		p.Edges = append(p.Edges, solver.Edge{A: a, B: b, Costs: costs(len(p.Costs[a])*len(p.Costs[b]), forbidden*r.Float64())})
	}
	mostBytes := []int64{4, 100, 1 << 50}[r.IntN(3)]
	spacing := []int{1, 1, 1e6}[r.IntN(3)]
	for range r.IntN(3 * nodes) {
		start := r.IntN(6) - r.IntN(2)
		l := solver.Load{Node: r.IntN(nodes), Start: start * spacing, End: (start + r.IntN(7) - r.IntN(2)) * spacing}
		for range p.Costs[l.Node] {
			l.Bytes = append(l.Bytes, r.Int64N(mostBytes))
		}
		p.Loads = append(p.Loads, l)
	}
	if r.IntN(5) > 0 {
		_, peak := p.Evaluate(randomChoices(r, p))
		p.Limit = peak - r.Int64N(peak/4+1)
	}
	return p
}

func randomChoices(r *rand.Rand, p *solver.Problem) []int {
	choices := make([]int, len(p.Costs))
	for node, own := range p.Costs {
		choices[node] = r.IntN(len(own))
	}
	return choices
}

// naiveEvaluate is the slow twin of Evaluate.
func naiveEvaluate(p *solver.Problem, choices []int) (cost, peak int64) {
	pay := func(c int64) { cost = min(cost+min(c, solver.Forbidden), solver.Forbidden) }
	for node, own := range p.Costs {
		pay(own[choices[node]])
	}
	for _, e := range p.Edges {
		pay(e.Costs[choices[e.A]*len(p.Costs[e.B])+choices[e.B]])
	}
	for _, at := range p.Loads {
		var held int64
		for _, l := range p.Loads {
			if l.Start <= at.Start && at.Start < l.End {
				held += l.Bytes[choices[l.Node]]
			}
		}
		peak = max(peak, held)
	}
	return cost, peak
}

// bruteForce returns the cost and peak of the cheapest choices that fit, or else of the cheapest with the least peak.
func bruteForce(p *solver.Problem) solver.Solution {
	limit := p.Limit
	if limit == 0 {
		limit = math.MaxInt64
	}
	best := solver.Solution{Cost: solver.Forbidden, Peak: math.MaxInt64, Bound: solver.Forbidden}
	choices := make([]int, len(p.Costs))
	for {
		cost, peak := naiveEvaluate(p, choices)
		over, bestOver := max(peak, limit), max(best.Peak, limit)
		if cost < solver.Forbidden && (over < bestOver || over == bestOver && cost < best.Cost) {
			best.Cost, best.Peak, best.Fits = cost, peak, peak <= limit
		}
		node := 0
		for node < len(choices) && choices[node] == len(p.Costs[node])-1 {
			choices[node] = 0
			node++
		}
		if node == len(choices) {
			break
		}
		choices[node]++
	}
	if best.Fits {
		best.Bound = best.Cost
	}
	return best
}

// solve checks that the solution's figures are those of its choices.
func solve(t testing.TB, p *solver.Problem, o solver.Options) solver.Solution {
	t.Helper()
	got := solver.Solve(nil, p, o)
	cost, peak := p.Evaluate(got.Choices)
	fits := cost < solver.Forbidden && (p.Limit == 0 || peak <= p.Limit)
	if got.Cost != cost || got.Peak != peak || got.Fits != fits {
		t.Fatalf("got %+v, but its choices have cost %d, peak %d, fits %t", got, cost, peak, fits)
	}
	return got
}

func TestSmallProblemsAreSolvedExactly(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3000) {
		p := randomProblem(rand.New(rand.NewPCG(seed, 0)))
		want := bruteForce(p)
		got := solve(t, p, solver.Options{})
		if got.Cost != want.Cost || got.Fits != want.Fits || got.Bound != want.Bound {
			t.Fatalf("seed %d: got %+v, want %+v", seed, got, want)
		}
		if !want.Fits && want.Cost < solver.Forbidden && got.Peak != want.Peak {
			t.Fatalf("seed %d: got the peak %d, want %d", seed, got.Peak, want.Peak)
		}
		if !reflect.DeepEqual(p, randomProblem(rand.New(rand.NewPCG(seed, 0)))) {
			t.Fatalf("seed %d: the problem was changed", seed)
		}
	}
}

func TestFewStepsKeepTheBoundSoundAndTheStart(t *testing.T) {
	t.Parallel()
	for seed := range uint64(1500) {
		r := rand.New(rand.NewPCG(seed, 1))
		p := randomProblem(r)
		want := bruteForce(p)
		for range 4 {
			o := solver.Options{Start: randomChoices(r, p), Steps: 1 + r.Int64N(1<<r.IntN(19)), Gap: []float64{0, 0.1}[r.IntN(2)]}
			got := solve(t, p, o)
			if got.Bound > want.Bound {
				t.Fatalf("seed %d, %+v: the bound %d is above the optimum %d", seed, o, got.Bound, want.Bound)
			}
			cost, peak := p.Evaluate(o.Start)
			if cost < solver.Forbidden && (p.Limit == 0 || peak <= p.Limit) && (!got.Fits || got.Cost > cost) {
				t.Fatalf("seed %d, %+v: got %+v from a start that costs %d", seed, o, got, cost)
			}
			if again := solver.Solve(nil, p, o); !reflect.DeepEqual(got, again) {
				t.Fatalf("seed %d, %+v: got %+v, then %+v", seed, o, got, again)
			}
		}
	}
}

// Dense graphs leave nothing to eliminate, so these rest on messages and branching.
func TestDenseProblemsAreSolvedExactly(t *testing.T) {
	t.Parallel()
	for seed := range uint64(60) {
		r := rand.New(rand.NewPCG(seed, 3))
		p := &solver.Problem{}
		values := func(n int) (table []int64) {
			for range n {
				table = append(table, r.Int64N(1000))
			}
			return table
		}
		shared := values(9)
		for node := range 8 {
			p.Costs = append(p.Costs, values(3))
			p.Loads = append(p.Loads, solver.Load{Node: node, Start: r.IntN(3), End: 2 + r.IntN(3), Bytes: values(3)})
			for other := range node {
				p.Edges = append(p.Edges, solver.Edge{A: node, B: other, Costs: [][]int64{shared, values(9)}[r.IntN(2)]})
			}
		}
		p.Limit = r.Int64N(2) * (1500 + r.Int64N(1500))
		want := bruteForce(p)
		if got := solve(t, p, solver.Options{}); got.Cost != want.Cost || got.Bound != want.Bound {
			t.Fatalf("seed %d: got %+v, want %+v", seed, got, want)
		}
	}
}

func TestEvaluateMatchesItsTwin(t *testing.T) {
	r := rand.New(rand.NewPCG(0, 4))
	for range 2000 {
		p := randomProblem(r)
		choices := randomChoices(r, p)
		cost, peak := p.Evaluate(choices)
		if wantCost, wantPeak := naiveEvaluate(p, choices); cost != wantCost || peak != wantPeak {
			t.Fatalf("%+v at %v: got %d and %d, want %d and %d", p, choices, cost, peak, wantCost, wantPeak)
		}
	}
}

func TestNoNodes(t *testing.T) {
	if got := solve(t, &solver.Problem{Limit: 1}, solver.Options{}); !got.Fits || got.Cost != 0 || got.Bound != 0 {
		t.Errorf("got %+v", got)
	}
}

func TestTiesKeepTheStart(t *testing.T) {
	equal := []int64{0, solver.Forbidden, solver.Forbidden, 0}
	// Node 0 gains by leaving its start. Nodes 1 and 2 could only move together, and node 3 alone, for nothing.
	p := &solver.Problem{
		Costs: [][]int64{{1, 9}, {5, 5}, {5, 5}, {2, 2}},
		Edges: []solver.Edge{{A: 1, B: 2, Costs: equal}, {A: 0, B: 3, Costs: []int64{0, 0, 0, 0}}},
	}
	o := solver.Options{Start: []int{1, 1, 1, 1}}
	if got, want := solve(t, p, o).Choices, []int{0, 1, 1, 1}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	p.Loads = []solver.Load{{Node: 1, End: 1, Bytes: []int64{1, 2}}}
	p.Limit = 1
	if got, want := solve(t, p, o).Choices, []int{0, 0, 0, 1}; !slices.Equal(got, want) {
		t.Errorf("with a limit: got %v, want %v", got, want)
	}
}

// Any one price makes all of these layers choose alike, but the best is a mixture.
func TestIdenticalLayersAreMixed(t *testing.T) {
	p := &solver.Problem{Limit: 40*10 + 13*90}
	for layer := range 40 {
		p.Costs = append(p.Costs, []int64{1000e6, 1300e6})
		p.Loads = append(p.Loads, solver.Load{Node: layer, Start: layer, End: 80 - layer, Bytes: []int64{100, 10}})
	}
	got := solve(t, p, solver.Options{Gap: 0.0005})
	if want := int64(13*1000e6 + 27*1300e6); !got.Fits || got.Cost != want || got.Bound < want-want/2000 {
		t.Errorf("got %+v, want the cost %d", got, want)
	}
}

func TestCancellationStopsTheSearch(t *testing.T) {
	p := trainingStep(1, 50, 30, 2)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	err := budget.Run(ctx, func(work *budget.Meter) {
		solver.Solve(work, p, solver.Options{})
		t.Error("the search went on to its end")
	})
	if !errors.Is(err, context.Canceled) {
		t.Errorf("got the error %v", err)
	}
}
