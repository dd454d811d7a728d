package solver_test

import (
	"compress/gzip"
	"encoding/json"
	"os"
	"testing"

	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/solver"
)

// corpusCases have the best known costs, and how far above them a result may be.
var corpusCases = []struct {
	name   string
	best   int64
	margin float64
}{
	{"llama3-8b-2layers", 87_406_745, 0.001},
	{"llama3-8b-32layers", 911_892_845, 0.001},
	{"asplos-2025-iopddl-B", 532_843, 0.05},
	{"asplos-2025-iopddl-G", 217_039, 0.05},
	{"asplos-2025-iopddl-V", 1_617_084, 0.05},
}

var corpusOptions = solver.Options{Steps: 1e9, Gap: 0.0005}

func readProblem(t testing.TB, name string) *solver.Problem {
	t.Helper()
	file, err := os.Open(corpus.Path(t, "solver", name+".json.gz"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	text, err := gzip.NewReader(file)
	if err != nil {
		t.Fatal(err)
	}
	var stored struct {
		Problem struct {
			Nodes struct {
				Costs, Usages [][]int64
				Intervals     [][2]int
			}
			Edges struct {
				Nodes [][2]int
				Costs [][]int64
			}
			Limit int64 `json:"usage_limit"`
		}
	}
	if err := json.NewDecoder(text).Decode(&stored); err != nil {
		t.Fatal(err)
	}
	nodes, edges := stored.Problem.Nodes, stored.Problem.Edges
	p := &solver.Problem{Costs: nodes.Costs, Limit: stored.Problem.Limit}
	for node, span := range nodes.Intervals {
		p.Loads = append(p.Loads, solver.Load{Node: node, Start: span[0], End: span[1], Bytes: nodes.Usages[node]})
	}
	for i, ends := range edges.Nodes {
		p.Edges = append(p.Edges, solver.Edge{A: ends[0], B: ends[1], Costs: edges.Costs[i]})
	}
	return p
}

func TestCorpus(t *testing.T) {
	t.Parallel()
	for _, c := range corpusCases {
		t.Run(c.name, func(t *testing.T) {
			got := solve(t, readProblem(t, c.name), corpusOptions)
			if !got.Fits || float64(got.Cost) > float64(c.best)*(1+c.margin) || got.Bound > c.best {
				t.Errorf("got cost %d, bound %d, fits %t; the best known cost is %d", got.Cost, got.Bound, got.Fits, c.best)
			}
		})
	}
}

func BenchmarkCorpus(b *testing.B) {
	for _, c := range corpusCases {
		b.Run(c.name, func(b *testing.B) {
			p := readProblem(b, c.name)
			var got solver.Solution
			for b.Loop() {
				got = solver.Solve(nil, p, corpusOptions)
			}
			report(b, got)
			b.ReportMetric(float64(got.Cost)/float64(c.best), "cost/best")
			b.ReportMetric(float64(got.Bound)/float64(c.best), "bound/best")
		})
	}
}

func report(b *testing.B, got solver.Solution) {
	b.ReportMetric(100*float64(got.Cost-got.Bound)/float64(got.Bound), "%gap")
	b.ReportMetric(float64(got.Steps)/1e6, "Msteps")
}
