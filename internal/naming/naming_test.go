package naming_test

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/flat"
	"github.com/distattr/distattrd/internal/naming"
	"github.com/distattr/distattrd/internal/pass/annotate"
	"github.com/distattr/distattrd/internal/pass/declare"
	"github.com/distattr/distattrd/internal/planfile"
	"github.com/distattr/distattrd/internal/plantest"
	"github.com/distattr/distattrd/program"
)

const (
	planFile = "mesh: dp=2,tp=2\ndims: {batch: 4, seq: 16}\n"
	llama    = "../../examples/llama/config.json"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A model is a graph with the ranks that its file gives, or 3 where that gives none.
type model struct {
	*flat.Graph
	file *planfile.File
}

func read(t testing.TB, path string) model {
	t.Helper()
	spec, err := planfile.Parse(nil, []byte(planFile))
	check(t, err)
	p, err := format.ReadFileFor(path, spec)
	check(t, err)
	return model{flat.New(p), plantest.File(t, planFile)}
}

func (m model) rank(v int32) int {
	if m.Vars[v].Unranked {
		return 3
	}
	return len(m.Vars[v].Shape)
}

// annotate returns what some patterns state, by variable.
func (m model) annotate(t testing.TB, patterns []planfile.Pattern) []*annotate.Tensor {
	t.Helper()
	file := *m.file
	file.Shard = patterns
	typeOf := func(v int32) flat.Type { return flat.Type{Shape: slices.Repeat([]int64{64}, m.rank(v))} }
	tensors, err := declare.Run(nil, m.Graph, typeOf, &file)
	check(t, err)
	stated, err := annotate.Run(nil, tensors, &file, true)
	check(t, err)
	if len(stated.Warnings) > 0 {
		t.Fatal(stated.Warnings)
	}
	return stated.Tensors
}

func (m model) statementsOf(t testing.TB, entries []string) (statements []naming.Statement) {
	t.Helper()
	for v, stated := range m.annotate(t, plantest.File(t, planFile+"shard:\n  "+strings.Join(entries, "\n  ")).Shard) {
		if stated != nil {
			statements = append(statements, naming.Statement{Vars: []int32{int32(v)}, Sharding: stated.Sharding})
		}
	}
	return statements
}

// comesBack checks that what some entries state is written as those entries.
func (m model) comesBack(t *testing.T, entries ...string) {
	t.Helper()
	patterns, unnamed := naming.Patterns(nil, m.Graph, m.file.Mesh, m.statementsOf(t, entries), nil, m.rank)
	var got []string
	for _, p := range patterns {
		got = append(got, fmt.Sprintf("%q: %s", p.Match, p.Sharding))
	}
	if !slices.Equal(got, entries) || len(unnamed) > 0 {
		t.Errorf("got\n%s\nand %d unnamed, want\n%s", strings.Join(got, "\n"), len(unnamed), strings.Join(entries, "\n"))
	}
}

func TestPatternsOfAConfig(t *testing.T) {
	m := read(t, llama)
	m.comesBack(t,
		`"input_ids": [dp, _]`,
		`"{model.embed_tokens,lm_head}.weight": [tp/dp, _]`,
		`"*.{q,k,v,gate,up}_proj.weight": [tp, _]`,
		`"*.{o,down}_proj.weight": [_, tp]`,
		`"model.layers.*:input": [dp, tp, _]`)
	m.comesBack(t, `"model.layers.{0..15}.mlp.{gate,up}_proj.weight": [tp, _]`, `"*.{gate,up}_proj.weight": [dp, _]`)
	m.comesBack(t, `"*.{self_attn,mlp}:output": [dp, tp, _]`)
	m.comesBack(t, `"model.layers.{1..31..2}.mlp:output": [dp, _, _]`)
}

func TestPatternsOfNumberedActivations(t *testing.T) {
	p := &program.Program{}
	for i := range 10_000 {
		p.AddVar(fmt.Sprint("add_", i), program.Activation, program.Float32, 8)
		p.AddVar(fmt.Sprint("mul_", i), program.Activation, program.Float32, 8)
	}
	m := model{flat.New(p), plantest.File(t, planFile)}
	m.comesBack(t, `"add_{3..122..7,5..124..7,500}": [dp]`)
	m.comesBack(t, `"{mul_*,add_{1,2}}": [dp]`)
	m.comesBack(t, `"add_{0..2499}": [dp]`, `"add_{2500..4999}": [dp]`)
}

func TestDeclaredTensorsAreNotMatched(t *testing.T) {
	m := read(t, llama)
	statements := m.statementsOf(t, []string{`"*.q_proj.weight": [tp, _]`})
	patterns, _ := naming.Patterns(nil, m.Graph, m.file.Mesh, statements, nil, m.rank, "draft.q_proj.weight")
	if len(patterns) != 1 || patterns[0].Match != "*.self_attn.q_proj.weight" {
		t.Errorf("got %v", patterns)
	}
}

var digits = regexp.MustCompile(`\d+`)

// randomStatements chooses some families of names, and in each states all, a run or a scattering.
func (m model) randomStatements(r *rand.Rand, families [][]int32) (statements []naming.Statement) {
	for range 1 + r.IntN(12) {
		vars := families[r.IntN(len(families))]
		switch r.IntN(3) {
		case 0:
			vars = vars[r.IntN(len(vars)):]
		case 1:
			vars = slices.DeleteFunc(slices.Clone(vars), func(int32) bool { return r.IntN(2) == 0 })
		}
		axis, dim := r.IntN(2), r.IntN(2)
		for _, v := range vars {
			mapping := slices.Repeat([]int{-1}, m.rank(v))
			if dim < len(mapping) {
				mapping[dim] = axis
			}
			statements = append(statements, naming.Statement{Vars: []int32{v}, Sharding: distattr.FromDimsMapping(mapping...)})
		}
	}
	return statements
}

// families groups the variables that have one name but for its numbers, and that one module writes.
func (m model) families() (families [][]int32) {
	places := map[string]int{}
	for v, source := range m.Vars {
		key := m.Name(int32(v))
		if source.Writer >= 0 {
			key += " " + m.Ops[source.Writer].Scope
		}
		key = digits.ReplaceAllString(key, "#")
		if _, known := places[key]; !known {
			places[key] = len(families)
			families = append(families, nil)
		}
		families[places[key]] = append(families[places[key]], int32(v))
	}
	return families
}

// statesExactly names random statements twice, so that the second patterns follow the first.
func (m model) statesExactly(t *testing.T, seeds uint64, allNamed bool) {
	t.Helper()
	families := m.families()
	for seed := range seeds {
		r := rand.New(rand.NewPCG(seed, 0))
		want, taken := make([]*distattr.Sharding, len(m.Vars)), make([]bool, len(m.Vars))
		var all []planfile.Pattern
		for range 2 {
			statements := m.randomStatements(r, families)
			patterns, unnamed := naming.Patterns(nil, m.Graph, m.file.Mesh, statements, taken, m.rank)
			if again, _ := naming.Patterns(nil, m.Graph, m.file.Mesh, statements, taken, m.rank); !slices.Equal(again, patterns) {
				t.Fatalf("seed %d: got %v, and then %v", seed, patterns, again)
			}
			if allNamed && len(unnamed) > 0 {
				t.Fatalf("seed %d: %q is unnamed", seed, m.Name(unnamed[0]))
			}
			for _, s := range statements {
				if v := s.Vars[0]; !taken[v] && !slices.Contains(unnamed, v) {
					want[v], taken[v] = &s.Sharding, true
				}
			}
			all = append(all, patterns...)
		}
		for v, got := range m.annotate(t, all) {
			if (got == nil) != (want[v] == nil) || got != nil && !got.Sharding.Equal(*want[v]) {
				t.Fatalf("seed %d: %q gets %v, want %v, under %v", seed, m.Name(int32(v)), got, want[v], all)
			}
		}
	}
}

func TestRandomStatementsOnAConfig(t *testing.T) { read(t, llama).statesExactly(t, 60, true) }

func TestRandomStatementsOnTheCorpus(t *testing.T) {
	for path, allNamed := range map[string]bool{
		"models/llama-3-8b.joint.json.gz": true, "models/llama-3-8b.forward.json.gz": true, "models/gpt2.opt.onnx": false,
		"models/bert-base.named.onnx": true, "models/resnet-50.onnx": true, "models/tiny-llama.opt.onnx": false,
		"configs/qwen3-32b-awq": true, "configs/gpt-oss-20b": true, "paddle/slanet_while.pdmodel": false,
	} {
		t.Run(path, func(t *testing.T) { read(t, corpus.Path(t, path)).statesExactly(t, 15, allNamed) })
	}
}

func TestRandomStatementsOnOddNames(t *testing.T) {
	pieces := []string{"a", "b", ".", ".", "_", "*", "{", "}", ",", " ", "\u00a0", "..", "0", "1", "2", "07", ":input", ":output"}
	for seed := range uint64(200) {
		r := rand.New(rand.NewPCG(seed, 1))
		name := func() (text string) {
			for range 1 + r.IntN(4) {
				text += pieces[r.IntN(len(pieces))]
			}
			return text
		}
		p, seen := &program.Program{}, map[string]bool{}
		for len(p.Vars) < 60 {
			own := name()
			if seen[own] {
				continue
			}
			seen[own] = true
			if len(p.Vars) < 20 {
				v := p.AddVar(own, program.Parameter, program.Float32, 8, 8)
				if r.IntN(2) == 0 {
					v.OriginalName, v.OriginalDims = name(), []int{1, 0}
				}
				continue
			}
			op := p.AddOp("Add").In("", p.Vars[len(p.Vars)-1].Name, p.Vars[r.IntN(len(p.Vars))].Name).Out("", own)
			op.Scope = name()
			p.AddVar(own, program.Activation, program.Float32, []int64{8, 8, 8}[r.IntN(2):]...)
		}
		model{flat.New(p), plantest.File(t, planFile)}.statesExactly(t, 5, false)
	}
}

func BenchmarkPatterns(b *testing.B) {
	for _, path := range []string{"models/llama-3-8b.joint.json.gz", "models/llama-3.1-405b.onnx.gz", "configs/llama-3.1-405b-fp8"} {
		b.Run(path, func(b *testing.B) {
			m := read(b, corpus.Path(b, path))
			r, families := rand.New(rand.NewPCG(1, 0)), m.families()
			statements := slices.Concat(m.randomStatements(r, families), m.randomStatements(r, families))
			for b.Loop() {
				naming.Patterns(nil, m.Graph, m.file.Mesh, statements, nil, m.rank)
			}
		})
	}
}
