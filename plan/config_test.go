package plan_test

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/distattr/distattrd/format"
	"github.com/distattr/distattrd/internal/corpus"
	"github.com/distattr/distattrd/internal/digit"
	"github.com/distattr/distattrd/plan"
	"github.com/distattr/distattrd/program"
)

const (
	smallSizes = `"dtype": "bfloat16", "vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2,
		"num_attention_heads": 4, "num_key_value_heads": 2`
	smallMistral = `{"model_type": "mistral", "sliding_window": 16, ` + smallSizes + `}`
	smallGPT2    = `{"model_type": "gpt2", "dtype": "float32", "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64}`
	tensorCuts   = `"*.{q,k,v,gate,up}_proj.weight": [tp, _], "*.{o,down}_proj.weight": [_, tp]`
)

func fromConfig(t testing.TB, config, spec string) *program.Program {
	t.Helper()
	p, err := format.ReadFor(t.Context(), []byte(config), must(plan.ParseSpec([]byte(spec))))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func planConfig(t testing.TB, config, spec string) *plan.Plan {
	t.Helper()
	return complete(t, fromConfig(t, config, spec), spec)
}

func countOps(p *program.Program, opType string) (n int) {
	for _, op := range p.Ops {
		if op.Type == opType {
			n++
		}
	}
	return n
}

type publishedConfig struct {
	Refused    bool
	Parameters int64
	Shapes     map[string][]int64
	Buffers    map[string][]int64 `json:"saved_buffers"`
	Tied       map[string]string
	Windows    []int64
	FLOPs      struct{ Tokens, Total, Attention float64 }
}

func TestPublishedConfigsGiveWhatTransformersDoes(t *testing.T) {
	expected := corpus.Read[struct{ Models map[string]publishedConfig }](t, "configs", "expected.json")[0]
	for name, want := range expected.Models {
		t.Run(name, func(t *testing.T) {
			folder := corpus.Path(t, "configs", name)
			text := fmt.Sprintf("{mesh: x=1, dims: {batch: 1, seq: %v}, model: {quantised: %%v}}", want.FLOPs.Tokens)
			p, err := format.ReadFileFor(folder, must(plan.ParseSpec(fmt.Appendf(nil, text, false))))
			if want.Refused {
				expect(t, strings.Contains(fmt.Sprint(err), "the known types are"), true)
				return
			}
			want.check(t, must(p, err))
			for quantised, p := range map[bool]*program.Program{false: p, true: must(format.ReadFile(folder))} {
				summary := must(tryPlan(t, p, fmt.Sprintf(text, quantised))).Summary()
				flops, total := float64(summary.Flops), want.FLOPs.Total
				if flops <= total-want.FLOPs.Attention || flops > total || slices.Max(want.Windows) == 0 && flops != total {
					t.Errorf("quantised %v: %v FLOPs, want %+v", quantised, flops, want.FLOPs)
				}
				expect(t, summary.OpsWithoutRule, 0, summary.NotCounted, "[]")
			}
		})
	}
}

func (want publishedConfig) check(t *testing.T, p *program.Program) {
	var elements int64
	tied := map[string]string{}
	for _, v := range p.Vars {
		if v.Role == program.Parameter {
			elements += digit.Product(v.Shape)
		}
		for _, alias := range v.Aliases {
			tied[alias] = v.Name
		}
	}
	expect(t, elements, want.Parameters, tied, want.Tied)
	for role, shapes := range map[program.Role]map[string][]int64{program.Parameter: want.Shapes, program.Buffer: want.Buffers} {
		for name, shape := range shapes {
			if v := p.Var(name); v == nil || v.Role != role || !slices.Equal(v.Shape, shape) {
				t.Errorf("%s is %+v, want a %s of shape %v", name, v, role, shape)
			}
		}
	}
	var windows []int64
	for _, op := range p.Ops {
		if window, _ := op.Attrs["window"].(int64); strings.HasSuffix(op.Scope, ".core") {
			windows = append(windows, window)
		}
	}
	expect(t, windows, want.Windows)
}

func TestAQuantisedConfigHasTheTensorsOfItsCheckpoint(t *testing.T) {
	type index struct {
		Metadata struct {
			Bytes int64 `json:"total_size"`
		}
		Files map[string]string `json:"weight_map"`
	}
	want := corpus.Read[index](t, "configs", "gpt-oss-20b", "model.safetensors.index.json")[0]
	var names []string
	var bytes int64
	for _, v := range must(format.ReadFile(corpus.Path(t, "configs", "gpt-oss-20b"))).Vars {
		if v.Role == program.Parameter {
			names = append(names, v.Name)
			bytes += v.DType.Bytes(digit.Product(v.Shape))
		}
	}
	slices.Sort(names)
	expect(t, names, slices.Sorted(maps.Keys(want.Files)), bytes, want.Metadata.Bytes)
}

// exportedConfig returns the config of an export in the corpus, which has two layers and no quantisation.
func exportedConfig(t *testing.T, name string) []byte {
	var config map[string]any
	if err := json.Unmarshal(must(os.ReadFile(corpus.Path(t, "configs", name, "config.json"))), &config); err != nil {
		t.Fatal(err)
	}
	delete(config, "quantization_config")
	config["num_hidden_layers"], config["first_k_dense_replace"] = 2, 1
	return must(json.Marshal(config))
}

func TestAConfigAndItsExportGiveTheSameCollectives(t *testing.T) {
	configs := map[string]string{"qwen3": "qwen3-8b-fp8", "qwen3moe": "qwen3-30b-a3b-fp8", "dsv3": "deepseek-v3", "phi3": "phi-4"}
	for graph, specs := range map[string]string{
		"qwen3.fwd":      "qwen3.tp qwen3.sp qwen3.cp qwen3.zero1 qwen3.fsdp qwen3.hsdp qwen3.2d",
		"qwen3.joint":    "qwen3.tp qwen3.sp qwen3.cp qwen3.zero1 qwen3.fsdp qwen3.hsdp",
		"qwen3.decode":   "decode.tp",
		"qwen3moe.fwd":   "moe.dp moe.ep qwen3moe.tp",
		"qwen3moe.joint": "moe.dp moe.ep qwen3moe.tp",
		"dsv3.fwd":       "moe.dp moe.ep dsv3.tp",
		"phi3.fwd":       "phi3.tp",
	} {
		family, task, _ := strings.Cut(graph, ".")
		config := exportedConfig(t, configs[family])
		export := must(plan.Prepare(must(format.ReadFile(corpus.Path(t, "torch", graph+".json.gz")))))
		for name := range strings.FieldsSeq(specs) {
			t.Run(graph+" under "+name, func(t *testing.T) {
				text := string(must(os.ReadFile(corpus.Path(t, "torch", name+".yaml")))) + "dims: {batch: 8, seq: 4096}\n"
				text += map[string]string{"fwd": "model: forward", "decode": "model: decode"}[task]
				if task == "joint" && !strings.Contains(text, "optimizer") {
					text += "optimizer: adamw"
				}
				spec := must(plan.ParseSpec([]byte(text)))
				want := must(export.Plan(t.Context(), spec))
				got := must(plan.New(t.Context(), must(format.ReadFor(t.Context(), config, spec)), spec))
				// A backward pass that is derived groups its small collectives otherwise than one that is exported.
				if task != "joint" {
					expect(t, totals(got), totals(want))
				}
				off := map[string]float64{}
				for sign, p := range map[float64]*plan.Plan{1: got, -1: want} {
					for _, total := range p.Summary().Collectives {
						off[total.Kind] += sign * float64(total.RecvBytes) / (1 << 20)
					}
				}
				for kind, mib := range off {
					if math.Abs(mib) > 1 || task != "joint" && math.Abs(mib) > 0.1 {
						t.Errorf("%s receives %.1f MiB more than in the export's plan", kind, mib)
					}
				}
			})
		}
	}
}

func TestAConfigsCacheHoldsItsWindowAndIsCutLikeItsKeys(t *testing.T) {
	const spec = "{mesh: 'dp=2,tp=2', dims: {batch: 4, seq: %d}, model: decode, shard: {input_ids: [dp, _], " + tensorCuts + "}}"
	for seq, held := range map[int]int{8: 8, 100: 16} {
		p := planConfig(t, smallMistral, fmt.Sprintf(spec, seq))
		cache := must(p.Tensor("model.layers.1.self_attn.value_cache"))
		expect(t, cache.Shape, []int{4, 2, held, 64}, cache.Sharding, "[dp, tp, _, _]", cache.Role, "state")
		expect(t, totals(p), "4 all_reduce", p.Warnings(), "[]")
	}
}

func TestTheLogitsStayCutByVocabulary(t *testing.T) {
	const spec = "{mesh: tp=2, dims: {batch: 4, seq: 64}, optimizer: sgd, model: {loss: %s}, shard: {lm_head.weight: [tp, _]}}"
	upcast, fused := planConfig(t, smallMistral, fmt.Sprintf(spec, "float32")), planConfig(t, smallMistral, fmt.Sprintf(spec, "fused"))
	const logits = 4 * 64 * 512 * 2
	for _, p := range []*plan.Plan{upcast, fused} {
		// Only the gradient of the head's input is as large as half of them.
		expect(t, p.Summary().RecvBytes-logits/2 < logits/16, true, len(p.Program().Outputs), 1)
	}
	expect(t, fused.Summary().ActivationBytes < upcast.Summary().ActivationBytes, true)
}

func TestRecomputingTheCoreKeepsNoScores(t *testing.T) {
	activations := func(more string) int64 {
		config := `{"model_type": "llama", ` + smallSizes + `, "num_hidden_layers": 8, "attention_dropout": 0.1}`
		return planConfig(t, config, "{mesh: x=1, dims: {batch: 1, seq: 4096}, optimizer: sgd, "+more+"}").Summary().ActivationBytes
	}
	const scores = 4 * 4096 * 4096 * 2
	fused, unfused := activations(""), activations("model: {attention: unfused}")
	selective := activations("model: {attention: unfused}, recompute: '*.core'")
	// A layer keeps the softmax, its dropout, and the mask of that at half their size.
	expect(t, unfused-fused >= 8*scores*5/2, true, selective-fused < 5*scores, true)
}

func TestOnlyTrainingHasDropout(t *testing.T) {
	for spec, want := range map[string]int{
		"{}": 0, "model: decode": 0, "optimizer: sgd": 5, "model: {task: train, attention: unfused}": 7,
	} {
		expect(t, countOps(fromConfig(t, smallGPT2, spec), "aten.dropout.default"), want)
	}
	expect(t, countOps(fromConfig(t, smallMistral, "model: {task: train, attention: unfused}"), "aten.dropout.default"), 0)
}

func TestAConfigIsBuiltInTheDTypeToComputeIn(t *testing.T) {
	const spec = "{mesh: x=1, dims: {batch: 2, seq: 8}, optimizer: adam, precision: bfloat16}"
	p := planConfig(t, smallGPT2, spec)
	dtype := func(name string) string { return must(p.Tensor(name)).Dtype }
	expect(t, p.Warnings(), "[]", dtype("transformer.wte.weight"), "bfloat16", dtype("transformer.wte.weight.grad"), "float32")
	expect(t, dtype("linear"), "bfloat16", dtype("cross_entropy_loss"), "float32")
	// The completed program needs neither the dims nor the precision.
	again := complete(t, p.Program(), "{optimizer: adam}")
	expect(t, again.Summary().Flops, p.Summary().Flops)
	must(again.Lower(0))
}

func TestAPlanFileMustSuitTheGraphThatWasBuilt(t *testing.T) {
	const base = "mesh: x=1\ndims: {batch: 1, seq: 8}\n"
	forward := fromConfig(t, smallGPT2, "{}")
	refused(t, forward, "mesh: x=1", "dims: {batch: 8, seq: 1024}")
	refused(t, fromConfig(t, smallGPT2, "model: decode"), "{mesh: x=1, dims: {batch: 1}, model: decode}",
		"has no seq", "{batch: 1, seq: 1024}")
	refused(t, forward, "{mesh: x=1, dims: {seq: 4}}", "has no batch", "{batch: 8, seq: 4}")
	refused(t, forward, "{mesh: x=1, dims: {batch: 0, seq: 8}}", "at least 1")
	refused(t, forward, "{mesh: x=1, shapes: {input_ids: [1, 65]}}", "seq is 65", "only 64 positions")
	refused(t, forward, base+"model: {attention: unfused}", "line 3", `built with "fused"`)
	refused(t, forward, base+"model: {task: trian}", `nearest: "train"`)
	refused(t, forward, base+"model: decode\noptimizer: adam", "decoding trains nothing")
	refused(t, fromConfig(t, smallGPT2, "model: decode"), base, "add model: {task: decode}")
	refused(t, fromConfig(t, smallGPT2, "model: decode"), base+"optimizer: adam", "trains nothing; build it again")
	expect(t, strings.Contains(planConfig(t, smallGPT2, base+"model: train").Warnings()[0], "without an optimizer"), true)
	expect(t, planConfig(t, smallGPT2, base+"model: {loss: fused}").Warnings(),
		"[model.loss has no effect: only the task train has a loss]")
	expect(t, strings.Contains(complete(t, forward, base+"optimizer: adam").Warnings()[0], "has no loss"), true)
	expect(t, complete(t, tinyLlama(), "{mesh: x=1, model: {task: decode, loss: fused}}").Warnings(),
		"[model.loss has no effect: the graph does not come from a config.json]")

	// What was chosen survives both of a program's encodings.
	mixed, unpacked := fromConfig(t, smallGPT2, "precision: float16"), &program.Program{}
	if err := unpacked.UnmarshalBinary(must(mixed.MarshalBinary())); err != nil {
		t.Fatal(err)
	}
	for _, p := range []*program.Program{unpacked, must(program.FromProto(mixed.Proto()))} {
		expect(t, *p.Build, *mixed.Build)
		refused(t, p, base, "built with compute: float16")
	}
}

func TestAPatternNamesAQuantisedWeightAsItWouldThePlainOne(t *testing.T) {
	config := func(settings string) string {
		return `{"model_type": "llama", ` + smallSizes + `, "quantization_config": {` + settings + `}}`
	}
	const spec = "{mesh: tp=%d, dims: {batch: 1, seq: 8}, precision: bfloat16, shard: {%s}}"
	const up, down = "model.layers.0.mlp.up_proj.", "model.layers.0.mlp.down_proj."
	gptq := config(`"quant_method": "gptq", "bits": 4, "group_size": 64`)
	p := planConfig(t, gptq, fmt.Sprintf(spec, 2, tensorCuts))
	expect(t, totals(p), "4 all_reduce", p.Warnings(), "[]", must(p.Tensor(up+"scales")).Dtype, "float16")
	expect(t, sharding(p, up+"qweight"), "[_, tp]", sharding(p, up+"qzeros"), "[_, tp]", sharding(p, up+"g_idx"), "[_]")
	expect(t, sharding(p, down+"qweight"), "[tp, _]", sharding(p, down+"scales"), "[tp, _]", sharding(p, down+"g_idx"), "[tp]")

	p = planConfig(t, config(`"quant_method": "gptq", "bits": 4, "desc_act": true`), fmt.Sprintf(spec, 2, tensorCuts))
	expect(t, totals(p), "4 all_reduce", sharding(p, down+"scales"), "[_, _]", sharding(p, down+"g_idx"), "[tp]")

	// The stored name speaks of the stored dims.
	p = planConfig(t, gptq, fmt.Sprintf(spec, 2, "'*.up_proj.qweight': [_, tp]"))
	expect(t, sharding(p, up+"qweight"), "[_, tp]")

	blocks := fromConfig(t, config(`"quant_method": "fp8", "weight_block_size": [128, 128]`), "{}")
	refused(t, blocks, "{mesh: tp=8, dims: {batch: 1, seq: 8}, strict: true, shard: {'*.up_proj.weight': [tp, _]}}",
		"has 4 blocks of 128, cut over 8 ranks", "use 1, 2 or 4 ranks")
}

func TestUnitsAndSegmentsCountAQuantisedWeightsValues(t *testing.T) {
	config := func(modelType, settings string) string {
		return fmt.Sprintf(`{"model_type": %q, %s, "quantization_config": {%s}}`, modelType, smallSizes, settings)
	}
	const spec = "{mesh: tp=%d, dims: {batch: 1, seq: 8}, strict: true, shard: {%s}}"
	const mlp = "'*.{gate,up}_proj.weight': '[tp(unit=64), _]', '*.down_proj.weight': '[_, tp(unit=64)]'"
	const experts = "'*.gate_up_proj': '[_, _, tp(unit=64)]', '*.down_proj': '[_, tp(unit=32), _]'"
	const gptq, awq = `"quant_method": "gptq", "group_size": 64, "bits": `, `"quant_method": "awq", "group_size": 64`
	const packed = `"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"],
		"config_groups": {"g": {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 64}}}`
	for _, c := range []struct {
		config            string
		ranks             int
		shard, name, want string
	}{
		{config("llama", gptq+"4"), 3, mlp, "mlp.down_proj.qweight", "[tp(unit=8), _]"},
		{config("llama", gptq+"3"), 3, mlp, "mlp.down_proj.qweight", "[tp(unit=6), _]"},
		{config("llama", awq), 3, mlp, "mlp.up_proj.qweight", "[_, tp(unit=8)]"},
		{config("llama", packed), 3, mlp, "mlp.down_proj.weight_packed", "[_, tp(unit=8)]"},
		{config("gpt_oss", `"quant_method": "mxfp4"`), 3, experts, "mlp.experts.down_proj_blocks", "[_, _, tp, _]"},
		{config("phi3", awq), 2, "'*.qkv_proj.weight': '[256@tp + 128@tp + 128@tp, _]', '*.o_proj.weight': [_, tp]",
			"self_attn.qkv_proj.qweight", "[_, 32@tp + 16@tp + 16@tp]"},
	} {
		p := planConfig(t, c.config, fmt.Sprintf(spec, c.ranks, c.shard))
		expect(t, sharding(p, "model.layers.0."+c.name), c.want, totals(p), "2 all_reduce")
	}
	refused(t, fromConfig(t, config("llama", gptq+"4"), "{}"), fmt.Sprintf(spec, 2, "'*.down_proj.weight': '[_, tp(unit=20)]'"),
		"packed 8 at a time", "such as 16")
}

// BenchmarkConfig reads and plans Llama-3.1-405B: from its config for training on 16,384 GPUs, and from its forward graph on 16.
func BenchmarkConfig(b *testing.B) {
	training := must(plan.ParseSpec([]byte(`
mesh: pp=16,dp=128,tp=8
cluster: H100
dims: {batch: 128, seq: 8192}
fsdp: [dp]
shard:
  "{input_ids,labels}": [dp, _]
  embedding: [dp, tp, _]
  "*.{q,k,v,gate,up}_proj.weight": [tp/dp, _]
  "*.{o,down}_proj.weight": [dp, tp]
  "*{lm_head,embed_tokens}.weight": [tp/dp, _]
pipeline: {axis: pp, microbatches: 16}
optimizer: adamw`)))
	run := func(path string, spec *plan.Spec) func(*testing.B) {
		return func(b *testing.B) {
			for b.Loop() {
				must(plan.New(b.Context(), must(format.ReadFileFor(path, spec)), spec))
			}
		}
	}
	b.Run("config", run(corpus.Path(b, "configs", "llama-3.1-405b-fp8"), training))
	b.Run("export", run(corpus.Path(b, "models", "llama-3.1-405b.onnx.gz"), must(plan.ReadSpec(corpus.Path(b, "specs", "llama.yaml")))))
}
