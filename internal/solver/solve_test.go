package solver_test

import (
	"math"
	"math/rand/v2"
	"reflect"
	"testing"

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
	for seed := range uint64(4000) {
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
	for seed := range uint64(2000) {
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
