package plan_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func tryPlan(t testing.TB, p *program.Program, spec string) (*plan.Plan, error) {
	parsed, err := plan.ParseSpec([]byte(spec))
	if err != nil {
		return nil, err
	}
	return plan.New(t.Context(), p, parsed)
}

// complete plans a program, and checks what must hold of every plan.
func complete(t testing.TB, p *program.Program, spec string) *plan.Plan {
	t.Helper()
	result, err := tryPlan(t, p, spec)
	if err != nil {
		t.Fatal(err)
	}
	checkMemory(t, result)
	return result
}

func refused(t testing.TB, p *program.Program, spec string, texts ...string) {
	t.Helper()
	_, err := tryPlan(t, p, spec)
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%s\ngot %v, want %q", spec, err, text)
		}
	}
}

func tinyLlama() *program.Program { return must(format.ReadFile("../testdata/tiny-llama.onnx.gz")) }

const tensorParallel = `
  "*.{q,k,v,gate,up}_proj.weight": [tp, _]
  "*.{o,down}_proj.weight": [_, tp]
  lm_head.weight: [tp, _]
`

// A graph builds a program of ONNX ops.
type graph struct{ *program.Program }

func newGraph() graph { return graph{&program.Program{}} }

func (g graph) input(name string, shape ...int64) graph {
	g.AddVar(name, program.Input, program.Float32, shape...)
	return g
}

func (g graph) weight(name string, shape ...int64) graph {
	g.AddVar(name, program.Parameter, program.Float32, shape...)
	return g
}

// ints declares a constant list.
func (g graph) ints(name string, values ...int64) graph {
	g.Vars = append(g.Vars, &program.Var{Name: name, Unranked: true})
	g.AddOp("Constant").Out("", name).Set("value_ints", values)
	return g
}

// op adds "out, ... = Type in ...", with attributes as name, value pairs.
func (g graph) op(text string, attrs ...any) graph {
	addOp(&g.Block, text, attrs...)
	return g
}

func addOp(b *program.Block, text string, attrs ...any) *program.Op {
	left, right, _ := strings.Cut(text, "=")
	outputs, words := strings.Fields(strings.ReplaceAll(left, ",", " ")), strings.Fields(right)
	for _, name := range outputs {
		if b.Var(name) == nil {
			b.Vars = append(b.Vars, &program.Var{Name: name, Unranked: true})
		}
	}
	op := b.AddOp(words[0]).In("", words[1:]...).Out("", outputs...)
	for i := 0; i < len(attrs); i += 2 {
		op.Set(attrs[i].(string), attrs[i+1])
	}
	return op
}

// communication writes a plan's collectives as "kind tensor; ...".
func communication(p *plan.Plan) string {
	var parts []string
	for _, c := range p.Collectives() {
		parts = append(parts, c.Step.Kind+" "+c.Tensor)
	}
	return strings.Join(parts, "; ")
}

// totals writes a plan's collectives as "count kind; ...".
func totals(p *plan.Plan) string {
	var parts []string
	for _, c := range p.Summary().Collectives {
		parts = append(parts, fmt.Sprint(c.Count, " ", c.Kind))
	}
	return strings.Join(parts, "; ")
}

// expect compares got with want, given in turn.
func expect(t testing.TB, pairs ...any) {
	t.Helper()
	for i := 0; i < len(pairs); i += 2 {
		if got, want := fmt.Sprint(pairs[i]), fmt.Sprint(pairs[i+1]); got != want {
			t.Errorf("value %d: got %s, want %s", i/2, got, want)
		}
	}
}

func sharding(p *plan.Plan, name string) string { return must(p.Tensor(name)).Sharding }

// checkMemory looks for overlaps in both regions, knowing nothing of the packer.
func checkMemory(t testing.TB, p *plan.Plan) {
	t.Helper()
	for i, stage := range p.Summary().Stages {
		starting := map[int32][]*plan.Buffer{}
		var last int32
		for _, b := range must(p.Buffers(i)) {
			starting[b.Start], last = append(starting[b.Start], b), max(last, b.Start)
		}
		var alive []*plan.Buffer
		for tick := range last + 1 {
			for _, b := range starting[tick] {
				still := alive[:0]
				for _, a := range alive {
					if a.End <= tick {
						continue
					}
					still = append(still, a)
					if a.Offset < b.Offset+b.Bytes && b.Offset < a.Offset+a.Bytes {
						t.Fatalf("%v overlaps %v", a, b)
					}
				}
				alive = append(still, b)
				if b.Offset%512 != 0 || b.Offset+b.Bytes > stage.GraphRegionBytes || b.End <= b.Start {
					t.Fatalf("%v is misplaced in %d bytes", b, stage.GraphRegionBytes)
				}
			}
		}
	}
	ranks := p.Ranks()
	for _, rank := range []int{ranks[0], ranks[len(ranks)-1]} {
		view := must(p.Rank(rank))
		var end int64
		for _, tensor := range view.Tensors {
			if tensor.Offset < end || tensor.Offset%512 != 0 || tensor.Offset+tensor.Bytes > view.VariableRegionBytes {
				t.Fatalf("rank %d: %v is misplaced", rank, tensor)
			}
			end = tensor.Offset + tensor.Bytes
		}
	}
}
