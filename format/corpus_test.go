package format_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/distattr/distattrd/distattr"
	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/program"
)

type amount struct{ Tensors, Elements, Bytes int64 }

func total(p *program.Program, counts func(*program.Var) bool) (a amount) {
	for b := range p.Blocks() {
		for _, v := range b.Vars {
			if n, _ := distattr.Elements(v.Shape); counts(v) {
				a = amount{a.Tensors + 1, a.Elements + n, a.Bytes + v.DType.Bytes(n)}
			}
		}
	}
	return a
}

func persistent(v *program.Var) bool { return v.Role.Persistent() }

func histogram(ops []*program.Op) map[string]int {
	counts := map[string]int{}
	for _, op := range ops {
		counts[op.Type]++
	}
	return counts
}

func corpusFile(t *testing.T, elem ...string) *program.Program {
	t.Helper()
	p, err := format.ReadFile(corpus.Path(t, elem...))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func same(t *testing.T, what string, want, got any) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s:\n%s", what, diff)
	}
}

func TestModelCounts(t *testing.T) {
	type expected struct {
		File                     string
		Opsets, Ops              map[string]int
		Inputs, Outputs          map[string]any
		Results                  int64 `json:"node_outputs"`
		Shapeless                int64 `json:"node_outputs_without_shape"`
		Initializers, Parameters amount
		Torch                    amount `json:"torch_parameters"`
		Exports                  map[string]struct {
			File    string
			Ops     map[string]int
			Inputs  map[string]int64 `json:"input_specs"`
			Outputs map[string]int64 `json:"output_specs"`
		} `json:"torch_export"`
	}
	for name, want := range corpus.Read[map[string]expected](t, "models", "expected.json")[0] {
		p := corpusFile(t, "models", want.File)
		same(t, name+" ops", want.Ops, histogram(p.Ops))
		same(t, name+" ends", []int{want.Opsets[""], len(want.Inputs), len(want.Outputs)},
			[]int{p.ONNXOpset, len(p.Inputs), len(p.Outputs)})
		same(t, name+" initializers", want.Initializers, total(p, persistent))
		same(t, name+" results", want.Results, total(p, func(v *program.Var) bool { return v.Role == program.Activation }).Tensors)
		same(t, name+" shapeless", want.Shapeless, total(p, func(v *program.Var) bool { return v.Unranked }).Tensors)
		same(t, name+" named parameters", want.Parameters, total(p, func(v *program.Var) bool {
			return v.Role == program.Parameter && strings.Contains(v.Name, ".")
		}))
		if name != "resnet-50.opt" { // whose batch norms are folded away
			same(t, name+" parameters", want.Torch, total(p, func(v *program.Var) bool { return v.Role == program.Parameter }))
		}
		for _, export := range want.Exports {
			p := corpusFile(t, "models", export.File)
			same(t, export.File+" ops", export.Ops, histogram(p.Ops))
			same(t, export.File+" parameters", want.Torch, total(p, func(v *program.Var) bool {
				return v.Role == program.Parameter && strings.Contains(v.Name, ".")
			}))
			same(t, export.File+" inputs", export.Inputs["user_input"], int64(len(p.Inputs)))
			same(t, export.File+" gradients", export.Outputs["gradient_to_parameter"],
				total(p, func(v *program.Var) bool { return v.GradientOf != "" }).Tensors)
		}
	}
}

func TestTiedWeightsKeepBothNames(t *testing.T) {
	for file, want := range map[string][]string{
		"gpt2.opt.onnx": {"transformer.wte.weight"}, "llama-3.2-1b.dynamic.onnx.gz": {"model.embed_tokens.weight"}, "tiny-llama.onnx": nil,
	} {
		same(t, file, want, corpusFile(t, "models", file).Var("lm_head.weight").Aliases)
	}
}

func TestPaddleCounts(t *testing.T) {
	type expected struct {
		Blocks, Ops, Vars, Params int64
		Elements                  int64          `json:"param_elements"`
		Bytes                     int64          `json:"param_bytes"`
		Histogram                 map[string]int `json:"op_histogram"`
		Feeds                     []struct{ Name string }
	}
	asInFile := strings.NewReplacer("builtin.parameter", "p", "builtin.", "0.", "pd_op.", "1.", "cf.", "2.")
	for file, want := range corpus.Read[map[string]expected](t, "paddle", "expected.json")[0] {
		p := corpusFile(t, "paddle", file)
		got := expected{Histogram: map[string]int{}, Feeds: want.Feeds}
		for b := range p.Blocks() {
			got.Blocks, got.Ops, got.Vars = got.Blocks+1, got.Ops+int64(len(b.Ops)), got.Vars+int64(len(b.Vars))
			for _, op := range b.Ops {
				got.Histogram[asInFile.Replace(op.Type)]++
				if op.Attrs["op_callstack"] != nil {
					t.Fatalf("%s keeps its tracebacks", file)
				}
			}
		}
		kept := total(p, persistent)
		got.Params, got.Elements, got.Bytes = kept.Tensors, kept.Elements, kept.Bytes
		same(t, file, want, got)
		if len(want.Feeds) > 0 &&
			!slices.EqualFunc(want.Feeds, p.Inputs, func(f struct{ Name string }, name string) bool { return f.Name == name }) {
			t.Errorf("%s has the inputs %q, not %v", file, p.Inputs, want.Feeds)
		}
	}
}
