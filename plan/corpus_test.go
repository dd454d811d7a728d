package plan_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
	distattrv1 "github.com/distattr/distattrd/proto/distattr/v1"
)

func corpusModel(t testing.TB, name string) *program.Program {
	return must(format.ReadFile(corpus.Path(t, "models", name)))
}

func corpusSpec(t testing.TB, name string) string {
	return string(must(os.ReadFile(corpus.Path(t, "specs", name+".yaml"))))
}

func checkComplete(t *testing.T, p *plan.Plan) {
	t.Helper()
	s := p.Summary()
	if s.OpsWithoutRule != 0 || len(s.NotCounted) > 0 || s.ActivationBytes*100 > s.ActivationLowerBound*101 {
		t.Errorf("%v\n%q", s, p.Warnings())
	}
	for b := range p.Program().Blocks() {
		for _, v := range b.Vars {
			if !v.Opaque && (v.Unranked || v.DType == "" || slices.Contains(v.Shape, -1)) {
				t.Fatalf("%q has no shape", v.Name)
			}
		}
	}
}

func TestEveryONNXModel(t *testing.T) {
	cases := []struct {
		prefix, spec, collectives string
		parameters                int64
	}{
		{"llama-3-8b", "llama", "64 all_reduce", 2_927_370_240},
		{"llama-3-8b", "llama-fsdp", "226 all_gather", 0},
		{"llama-3.1-405b", "llama", "252 all_reduce", 105_147_957_248},
		{"llama-3.1-405b", "llama-tp16", "252 all_reduce", 0},
		{"llama-3.2-1b", "llama-dynamic", "33 all_reduce", 309_071_872},
		{"gpt2", "gpt2", "24 all_reduce", 0},
		{"mixtral", "mixtral", "64 all_reduce", 11_907_375_104},
		{"bert-base", "bert", "24 all_reduce; 1 all_gather", 0},
		{"bert-mini", "bert-dynamic", "8 all_reduce", 0},
		{"resnet", "resnet", "", 0},
		{"tiny-llama", "llama", "", 0},
	}
	for _, path := range must(filepath.Glob(corpus.Path(t, "models", "*.onnx*"))) {
		name, planned := filepath.Base(path), false
		model := corpusModel(t, name)
		for _, c := range cases {
			if !strings.HasPrefix(name, c.prefix) {
				continue
			}
			planned = true
			t.Run(name+"/"+c.spec, func(t *testing.T) {
				p := complete(t, model, corpusSpec(t, c.spec))
				s := p.Summary()
				checkComplete(t, p)
				if c.prefix == "tiny-llama" {
					return // the plan file is too wide for its heads
				}
				expect(t, totals(p), c.collectives)
				if c.parameters > 0 {
					expect(t, s.ParameterBytes, c.parameters)
				}
				switch c.prefix + " " + c.spec {
				case "llama-3-8b llama":
					expect(t, s.RecvBytes, 7_516_192_768, s.Fits, "yes")
				case "llama-3.1-405b llama":
					expect(t, s.Fits, "no")
				case "llama-3-8b llama-fsdp":
					for _, tensor := range p.Activations() {
						if len(tensor.Shape) == 3 && tensor.Shape[0] == 8 && tensor.Shape[2] >= 1024 {
							expect(t, tensor.Sharding, "[dp, _, _]")
						}
					}
				}
			})
		}
		if !planned {
			t.Errorf("no case for %s", name)
		}
	}
}

func TestRenamedWeightsGiveTheSameView(t *testing.T) {
	parameters := func(file string) []*distattrv1.TensorView {
		view := must(complete(t, corpusModel(t, file), corpusSpec(t, "llama")).Rank(11))
		return slices.DeleteFunc(view.Tensors, func(v *distattrv1.TensorView) bool { return v.Role != "parameter" })
	}
	plain, renamed := parameters("llama-3-8b.onnx.gz"), parameters("llama-3-8b.opt.onnx.gz")
	if diff := cmp.Diff(plain, renamed, protocmp.Transform(), protocmp.IgnoreFields(&distattrv1.TensorView{}, "stored")); diff != "" {
		t.Error(diff)
	}
	k := renamed[slices.IndexFunc(renamed, func(v *distattrv1.TensorView) bool { return v.Stored.GetName() == "val_100" })]
	expect(t, k.Name, "model.layers.0.self_attn.k_proj.weight", k.LocalShape, "[128 4096]",
		k.Stored.LocalShape, "[4096 128]", k.Stored.Sharding, "[_, tp]")
}

func TestLlamaInAPipeline(t *testing.T) {
	model := corpusModel(t, "llama-3-8b.onnx.gz")
	spec := strings.Replace(corpusSpec(t, "llama"), "dp=2", "pp=4,dp=2", 1)
	for _, splits := range []string{"", `, split_before: ["*.8.*", "*.16.*", "*.24.*"]`} {
		p := complete(t, model, spec+"pipeline: {axis: pp"+splits+"}")
		checkComplete(t, p)
		// One hidden state of [4, 2048, 4096] crosses each cut.
		expect(t, totals(p), "64 all_reduce; 3 send", p.Summary().Collectives[1].RecvBytes, 3*64*mib)
	}
}

// BenchmarkPlan goes from a program in memory to its whole plan: checks, shapes, propagation and packing.
func BenchmarkPlan(b *testing.B) {
	model, spec := corpusModel(b, "llama-3.1-405b.onnx.gz"), must(plan.ParseSpec([]byte(corpusSpec(b, "llama"))))
	for b.Loop() {
		must(plan.New(b.Context(), model, spec))
	}
	b.ReportMetric(float64(len(model.Ops)), "ops")
}

// BenchmarkPlanTraining also derives a backward pass, and packs its memory.
func BenchmarkPlanTraining(b *testing.B) {
	model, spec := corpusModel(b, "llama-3.1-405b.onnx.gz"), must(plan.ParseSpec([]byte(corpusSpec(b, "llama")+"optimizer: adamw")))
	for b.Loop() {
		must(plan.New(b.Context(), model, spec))
	}
}

// BenchmarkLower makes one rank's program of BenchmarkPlan's plan. A restored plan has to work out its graph's types first.
func BenchmarkLower(b *testing.B) {
	fresh := complete(b, corpusModel(b, "llama-3.1-405b.onnx.gz"), corpusSpec(b, "llama"))
	parts := must(fresh.Parts())
	for _, backward := range []bool{false, true} {
		options := plan.LowerOptions{Backward: backward}
		b.Run(fmt.Sprint("fresh/backward=", backward), func(b *testing.B) {
			for b.Loop() {
				must(fresh.LowerContext(b.Context(), 3, options))
			}
		})
		b.Run(fmt.Sprint("restored/backward=", backward), func(b *testing.B) {
			for b.Loop() {
				b.StopTimer()
				restored := must(plan.FromParts(parts))
				b.StartTimer()
				must(restored.LowerContext(b.Context(), 3, options))
			}
		})
	}
}

// BenchmarkRanks plans a batch that both meshes divide.
func BenchmarkRanks(b *testing.B) {
	model, spec := corpusModel(b, "llama-3.2-1b.dynamic.onnx.gz"), must(plan.ParseSpec([]byte(corpusSpec(b, "llama"))))
	spec.Dims = []*plan.DimValue{{Name: "batch", Value: 4096}, {Name: "seq", Value: 512}}
	for _, dp := range []int{2, 2048} {
		spec.Mesh = fmt.Sprintf("dp=%d,tp=8", dp)
		b.Run(fmt.Sprint(8*dp), func(b *testing.B) {
			for b.Loop() {
				must(plan.New(b.Context(), model, spec))
			}
		})
	}
}

// copies returns a program of n copies of p that share nothing.
func copies(p *program.Program, n int) *program.Program {
	out := &program.Program{ONNXOpset: p.ONNXOpset}
	for i := range n {
		rename := func(names []string) (renamed []string) {
			for _, name := range names {
				renamed = append(renamed, fmt.Sprint(i, ".", name))
			}
			return renamed
		}
		for _, v := range p.Vars {
			out.Vars = append(out.Vars, new(*v))
			out.Vars[len(out.Vars)-1].Name = rename([]string{v.Name})[0]
		}
		for _, op := range p.Ops {
			out.AddOp(op.Type).In("", rename(op.InputNames())...).Out("", rename(op.OutputNames())...).Attrs = op.Attrs
		}
		out.Outputs = append(out.Outputs, rename(p.Outputs)...)
	}
	return out
}

func BenchmarkScaling(b *testing.B) {
	model := corpusModel(b, "llama-3.1-405b.onnx.gz")
	inEveryCopy := strings.NewReplacer("input_ids", `"*input_ids"`, "lm_head.weight", `"*lm_head.weight"`)
	spec := must(plan.ParseSpec([]byte(inEveryCopy.Replace(corpusSpec(b, "llama")))))
	for _, n := range []int{1, 10} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			p := copies(model, n)
			for b.Loop() {
				must(plan.New(b.Context(), p, spec))
			}
		})
	}
}

func BenchmarkEvaluate500(b *testing.B) {
	g := must(plan.Prepare(corpusModel(b, "llama-3-8b.onnx.gz")))
	var specs []*plan.Spec
	options := []string{"[tp, _]", "[_, tp]", "[_, _]", "[dp, _]", "[dp*tp, _]"}
	for i := range 500 {
		axes := fmt.Sprintf("dp=%d,tp=%d", 1<<(i%4), 8>>(i/4%3))
		specs = append(specs, &plan.Spec{Mesh: axes, Memory: "80GiB", Shard: []*plan.ShardPattern{
			{Match: "input_ids", Sharding: "[dp, _]"},
			{Match: "*.{q,k,v}_proj.weight", Sharding: options[i/12%2*2]},
			{Match: "*.{gate,up}_proj.weight", Sharding: options[i/24%5]},
			{Match: "*.{o,down}_proj.weight", Sharding: options[i/120%5]},
		}})
	}
	for b.Loop() {
		for _, c := range must(g.Evaluate(b.Context(), specs...)) {
			if c.Summary == nil {
				b.Fatal(c.Rejected)
			}
		}
	}
}
