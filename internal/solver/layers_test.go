package solver_test

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/distattr/distattrd/internal/solver"
)

// A model builds a problem shaped like a training step: chains of ops that leave and
// rejoin a residual stream, and a backward op for each that reads what it saved.
// An option is a layout over three mesh axes, and an edge pays for each axis that differs.
type model struct {
	solver.Problem
	random  *rand.Rand
	layouts [][][3]int
}

func (m *model) node(options int) int {
	var layouts [][3]int
	var costs []int64
	work := 1e6 + m.random.Int64N(1e9)
	for _, code := range m.random.Perm(max(options, 40))[:options] {
		layout := [3]int{code % 4, code / 4 % 4, code / 16}
		layouts = append(layouts, layout)
		costs = append(costs, work<<replicas(layout)+work/4*int64(6-layout[0]-layout[1])+m.random.Int64N(100))
	}
	m.layouts = append(m.layouts, layouts)
	m.Costs = append(m.Costs, costs)
	return len(m.Costs) - 1
}

func replicas(layout [3]int) (axes int) {
	for _, dim := range layout {
		if dim == 0 {
			axes++
		}
	}
	return axes
}

func (m *model) connect(a, b int) {
	rate := 1e8 + m.random.Int64N(1e9)
	var table []int64
	for _, from := range m.layouts[a] {
		for _, to := range m.layouts[b] {
			var cost int64
			for axis := range from {
				if from[axis] != to[axis] && from[axis] != 0 {
					cost += rate >> axis
				}
			}
			table = append(table, cost)
		}
	}
	m.Edges = append(m.Edges, solver.Edge{A: a, B: b, Costs: table})
}

func (m *model) hold(node, start, end int) {
	size := 1<<20 + m.random.Int64N(1<<24)
	var bytes []int64
	for _, layout := range m.layouts[node] {
		// The cheapest layouts hold the most, so that a limit has a price.
		bytes = append(bytes, size<<(layout[0]/3+layout[1]/3+replicas(layout)/2))
	}
	m.Loads = append(m.Loads, solver.Load{Node: node, Start: start, End: end, Bytes: bytes})
}

// trainingStep has 2*ops nodes, each with a load in each of the folded layers.
func trainingStep(seed uint64, ops, options, layers int) *solver.Problem {
	m := &model{random: rand.New(rand.NewPCG(seed, 2))}
	for range 2 * ops {
		m.node(options)
	}
	instants := 2 * ops * layers
	for op := range ops {
		backward := 2*ops - 1 - op
		m.connect(op, op+1)
		if op > 0 {
			m.connect(backward, backward+1)
		}
		if op%12 == 0 && op+11 < ops {
			m.connect(op, op+11)
			m.connect(backward-11, backward)
		}
		for layer := range layers {
			now := layer*ops + op
			m.hold(backward, instants-1-now, instants-now)
			switch op % 4 {
			case 0:
				m.hold(op, now, instants-now)
			case 1:
				m.hold(op, 0, instants)
			default:
				m.hold(op, now, now+2)
			}
		}
		if op%4 == 0 {
			m.connect(op, backward)
		}
	}
	return &m.Problem
}

// limitTo sets the limit to a share of the peak of the cheapest choices.
func limitTo(p *solver.Problem, share float64) *solver.Problem {
	p.Limit = int64(share * float64(solver.Solve(nil, p, solver.Options{Gap: 0.0005}).Peak))
	return p
}

func TestTrainingStepsComeCloseToTheirBounds(t *testing.T) {
	const steps = 40_000_000
	for _, share := range []float64{2, 0.9, 0.6} {
		got := solve(t, limitTo(trainingStep(2, 100, 20, 4), share), solver.Options{Steps: steps, Gap: 0.0005})
		if !got.Fits || got.Cost > got.Bound+got.Bound/100 || got.Steps > steps*1.1 {
			t.Errorf("limit at %v of the peak: cost %d, bound %d, fits %t, %d steps", share, got.Cost, got.Bound, got.Fits, got.Steps)
		}
	}
}

func TestALimitThatDoesNotBindCostsNothing(t *testing.T) {
	p := trainingStep(2, 100, 20, 4)
	free := solve(t, p, solver.Options{})
	p.Limit = 2 * free.Peak
	if got := solve(t, p, solver.Options{}); !reflect.DeepEqual(got, free) {
		t.Errorf("got the cost %d in %d steps, want %d in %d", got.Cost, got.Steps, free.Cost, free.Steps)
	}
}

func BenchmarkTrainingStep(b *testing.B) {
	for _, share := range []float64{2, 0.9, 0.7, 0.5} {
		b.Run(fmt.Sprintf("limit=%v", share), func(b *testing.B) {
			p := limitTo(trainingStep(1, 250, 30, 20), share)
			b.ReportAllocs()
			var got solver.Solution
			for b.Loop() {
				got = solver.Solve(nil, p, solver.Options{Gap: 0.0005})
			}
			report(b, got)
		})
	}
}
